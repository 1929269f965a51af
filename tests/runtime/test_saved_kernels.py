"""`.attn` files and the cache."""

import json
import subprocess
import sys
import zipfile
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest
from runtime_cases import assert_accurate, static_graph

import attncc
from attncc.compiler import backend, cache_key
from attncc.frontend.kernel import read_saved
from attncc.random_inputs import random_inputs
from attncc.runtime import archive, cache
from attncc.targets import find_target

GRAPH = static_graph()
INPUTS = {name: x for name, x in random_inputs(GRAPH).items() if name not in GRAPH.captured}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "a kernel.attn"
    attncc.compile(GRAPH).save(path)
    return path


def rewritten(path, folder, name, change):
    """A valid zip, in which one file differs."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / "changed.attn", "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return folder / "changed.attn"


def test_a_saved_kernel_runs_without_the_compiler(saved, tmp_path):
    np.savez(tmp_path / "inputs.npz", **INPUTS)
    script = """
import sys
sys.modules["iree.compiler"] = sys.modules["attncc.targets"] = None
import attncc, numpy as np
kernel = attncc.load(sys.argv[1])
assert (kernel.workspace_size, kernel.target) == (0, "cpu")
np.savez("outputs.npz", **kernel(**np.load("inputs.npz")))
"""
    subprocess.run([sys.executable, "-c", script, saved], cwd=tmp_path, check=True, timeout=120)
    assert_accurate(GRAPH, INPUTS, np.load(tmp_path / "outputs.npz"))


def test_saving_again_gives_the_same_file(saved, tmp_path):
    attncc.load(saved).save(tmp_path / "again.attn")
    assert (tmp_path / "again.attn").read_bytes() == saved.read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["again.attn"]


def test_damage_is_refused_or_harmless(saved, tmp_path):
    data, path, rng, refused = saved.read_bytes(), tmp_path / "damaged.attn", np.random.default_rng(0), 0
    good = read_saved(saved)
    for place in [*rng.integers(len(data), size=100), *range(40), *range(len(data) - 200, len(data))]:
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << rng.integers(8)]) + data[place + 1 :])
        try:
            found = read_saved(path)
        except attncc.FormatError:
            refused += 1
        else:
            assert found.signature == good.signature
            assert [x.vmfb for x in found.binaries.values()] == [x.vmfb for x in good.binaries.values()]
    assert refused > 100


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("variants/0/module.vmfb", lambda data: data[:-1] + b"\1", "module.vmfb does not match its checksum"),
        ("manifest.json", lambda data: data.replace(b'"f32"', b'"f16"'), "manifest.json does not match"),
        ("manifest.json", lambda data: json.dumps({"format_version": 99}), "format_version 99.*newer attncc"),
        ("manifest.json", lambda data: "[]", "format_version None"),
        ("manifest.json", lambda data: "[" * 10**5, "is damaged"),
        ("manifest.json", lambda data: " " * (17 << 20), "16 MiB for the manifest"),
    ],
)
def test_refusals(saved, tmp_path, name, change, message):
    with pytest.raises(attncc.FormatError, match=message):
        attncc.load(rewritten(saved, tmp_path, name, change))


def test_paths_that_cannot_be_used(saved, tmp_path):
    with pytest.raises(attncc.ArgumentError, match="cannot be read"):
        attncc.load(tmp_path / "missing.attn")
    with pytest.raises(attncc.ArgumentError, match="cannot be written"):
        attncc.load(saved).save(tmp_path / "missing" / "kernel.attn")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: replace(x, iree_version="3.1.0"), "built by IREE 3.1.0"),
        (lambda x: replace(x, target=replace(x.target, cpu_features=("AVX1024",))), "CPU with AVX1024"),
        (lambda x: replace(x, target=replace(x.target, machine="riscv64")), "CPU with riscv64"),
    ],
)
def test_a_kernel_for_another_machine_is_rebuilt_or_refused(saved, tmp_path, monkeypatch, change, message):
    stale = change(read_saved(saved))
    useless = {variant: replace(binary, vmfb=b"") for variant, binary in stale.binaries.items()}
    replace(stale, binaries=useless).write(tmp_path / "stale.attn")
    assert_accurate(GRAPH, INPUTS, attncc.load(tmp_path / "stale.attn")(**INPUTS))
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    with pytest.raises(attncc.FormatError, match=f"{message}.*install iree-base-compiler"):
        attncc.load(tmp_path / "stale.attn")


def test_a_refusal_names_all_that_a_rebuild_needs(saved, tmp_path, monkeypatch):
    replace(read_saved(saved), iree_version="3.1.0").write(tmp_path / "stale.attn")
    for module, wanted in [
        ("filelock", "filelock"),
        ("iree.compiler", f"iree-base-compiler=={metadata.version('iree-base-compiler')} filelock"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(attncc.FormatError, match=f"install {wanted},"):
            attncc.load(tmp_path / "stale.attn")


@pytest.fixture
def compiles(saved, tmp_path, monkeypatch):
    """An empty cache, and a list that grows each time IREE's compiler would run."""
    calls, binary = [], next(iter(read_saved(saved).binaries.values()))
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_memory", OrderedDict())
    monkeypatch.setattr(backend, "compile_binary", lambda *arguments: calls.append(arguments) or binary)
    return calls


def test_the_cache_serves_from_memory_then_from_disk(compiles):
    attncc.compile(GRAPH, lazy=True)
    assert not compiles
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(attncc.compile, [GRAPH] * 4))
    cache._memory.clear()
    without_locations = attncc.Graph.from_mlir(GRAPH.to_mlir(locations=False))
    assert_accurate(GRAPH, INPUTS, attncc.compile(without_locations)(**INPUTS, **GRAPH.captured))
    assert len(compiles) == 1


def test_the_key_covers_graph_target_and_source(compiles, monkeypatch):
    attncc.compile(GRAPH)
    attncc.compile(attncc.Graph.from_mlir(GRAPH.to_mlir().replace("right = 2", "right = 3")))
    attncc.compile(GRAPH, replace(find_target("cpu"), iree_flags=("--another",)))
    monkeypatch.setattr(cache_key, "_digest_of_source", lambda: cache_key.SOURCE_DIGEST)
    for name in ("SOURCE_DIGEST", "IREE_VERSION"):
        monkeypatch.setattr(cache_key, name, "another")
        attncc.compile(GRAPH)
    assert len(compiles) == len(cache.entries()) == 5


def test_a_damaged_entry_costs_one_compile(compiles):
    attncc.compile(GRAPH)
    ((path, _),) = cache.entries()
    path.write_bytes(path.read_bytes()[:1000])
    for _ in range(2):
        cache._memory.clear()
        attncc.compile(GRAPH)
    assert len(compiles) == 2 and archive.read_archive(path)


def test_a_cache_that_cannot_be_written_is_no_error(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert_accurate(GRAPH, INPUTS, attncc.compile(GRAPH)(**INPUTS))


def test_the_cache_drops_its_oldest_entries_and_only_its_own(compiles, saved, monkeypatch):
    binary = next(iter(read_saved(saved).binaries.values()))
    cache.find_or_build("old", lambda: binary)
    (cache.directory() / "notes.txt").write_text("someone else's")
    monkeypatch.setattr(cache, "MAX_DISK_BYTES", cache.entries()[0][1].st_size * 3 // 2)
    cache.find_or_build("new", lambda: binary)
    assert [path.stem for path, _ in cache.entries()] == ["new"]
    cache.clear()
    assert not cache.entries() and (cache.directory() / "notes.txt").exists()


def test_a_failure_of_irees_compiler_is_reported():
    with pytest.raises(attncc.CompileError, match=r"(?s)IREE's compiler failed.*no-such-flag"):
        attncc.compile(GRAPH, replace(find_target("cpu"), iree_flags=("--no-such-flag",)))
