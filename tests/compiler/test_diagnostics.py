"""The log of compiles, and the dumps of their IR."""

import logging
import os
import re
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import attncc
from attncc.compiler import backend, diagnostics, pipeline
from attncc.compiler.builder import Builder
from attncc.runtime import cache
from attncc.runtime.binary import Binary
from attncc.targets import find_target

SCRIPT = """import attncc, numpy as np
g = attncc.Graph()
g.output(g.tensor("x", (2, 8), dtype="f32") * 2, "y")
assert attncc.compile(g)(x=np.ones((2, 8), "f4"))["y"].sum() == 32
"""


def scaled(factor=2.0):
    g = attncc.Graph()
    g.output(g.tensor("x", ("N", 8), dtype="f32") * factor, "y")
    return g


@pytest.fixture
def log(monkeypatch, tmp_path, caplog):
    """An empty cache and history, without IREE's compiler. Gives the messages since it was last asked."""
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_memory", OrderedDict())
    monkeypatch.setattr(backend, "compile_binary", lambda text, plan, target: Binary(plan, b"vmfb", {}))
    diagnostics.RECENT.clear()
    caplog.set_level(logging.INFO, "attncc")

    def messages():
        found = [x.getMessage() for x in caplog.records if (x.name, x.levelname) == ("attncc", "INFO")]
        caplog.clear()
        return found

    return messages


def test_a_compile_says_what_why_and_how_long_and_a_cache_hit_is_silent(log):
    attncc.compile(scaled())
    (message,) = log()
    what = re.escape("(x: f32[N, 8]) -> (y: f32[N, 8]) for cpu")
    assert re.match(rf"compiled {what}\S*, variant \S+, in \d+\.\d\d s: the cache in .* has no such graph", message)
    cache._memory.clear()
    attncc.compile(scaled())
    assert log() == []


def test_a_changed_constant_is_named(log):
    attncc.compile(scaled(2.0))
    attncc.compile(scaled(3.0))
    assert re.search(r"it has arith.constant 3\.0\S+, and lacks arith.constant 2\.0\S+$", log()[1])


def test_another_variant_is_told_from_another_graph(log):
    builder = Builder(scaled().to_mlir(), find_target("cpu"))
    first, second = builder.variants[:2]
    builder.binary(first), builder.binary(second)
    assert f"other variants ({first.name}) serve other sizes or alignments" in log()[1]


@pytest.mark.parametrize(("harm", "why"), [(Path.unlink, "did not keep it"), (lambda x: x.write_text("?"), "damaged")])
def test_a_lost_entry_is_named(log, harm, why):
    attncc.compile(scaled())
    harm(cache.entries()[0][0])
    cache._memory.clear()
    attncc.compile(scaled())
    assert why in log()[1]


def test_a_saved_kernel_says_why_it_is_rebuilt(log):
    attncc.load(Path(__file__).parents[1] / "formats/1/backward.cpu.attn")
    assert re.fullmatch(r".*backward\.cpu\.attn was built .*, so it is rebuilt from its graph", log()[0])


def test_the_dump_holds_what_emit_prints_and_survives_a_failure(log, monkeypatch, tmp_path):
    def fail(*arguments):
        raise attncc.CompileError("no")

    monkeypatch.setenv("ATTNCC_DUMP", str(tmp_path / "new/dump"))
    monkeypatch.setattr(backend, "compile_binary", fail)
    builder = Builder(scaled().to_mlir(), find_target("cuda:sm_80"))
    for variant in builder.variants[:2]:
        with pytest.raises(attncc.CompileError):
            builder.binary(variant)
        (folder,) = (tmp_path / "new/dump").glob(f"cuda_sm_80-*-{variant.name}")
        dumped = {path.name: path.read_text() for path in folder.iterdir()}
        assert dumped == {f"{level}.mlir": builder.text(variant, level) for level in pipeline.LEVELS}


def test_a_dump_that_cannot_be_written_is_refused(log, monkeypatch):
    monkeypatch.setenv("ATTNCC_DUMP", __file__)
    with pytest.raises(attncc.ArgumentError, match="ATTNCC_DUMP must name a folder"):
        attncc.attention(*[np.zeros((1, 1, 2, 24), "f4")] * 3, softcap=1.2345)


def stderr_of_script(tmp_path, **variables):
    kept = {name: x for name, x in os.environ.items() if name not in ("ATTNCC_LOG", "ATTNCC_DUMP")}
    environment = kept | {"ATTNCC_CACHE_DIR": str(tmp_path / "cache")} | variables
    return subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True).stderr


def test_the_variables_reach_a_real_compile(tmp_path):
    printed = stderr_of_script(tmp_path, ATTNCC_LOG="info", ATTNCC_DUMP=str(tmp_path / "dump"))
    assert re.fullmatch(r"attncc: compiled \(x: f32\[2, 8\]\) .*\n", printed)
    assert {path.name for path in tmp_path.glob("dump/*/*")} > {"graph.mlir", "kernel.mlir", "attncc_kernel_0.so"}


def test_nothing_is_printed_unless_asked(tmp_path):
    assert stderr_of_script(tmp_path) == ""


def test_an_unknown_level_is_refused(tmp_path):
    assert "ATTNCC_LOG was 'loud'; it must be one of debug, info" in stderr_of_script(tmp_path, ATTNCC_LOG="loud")
