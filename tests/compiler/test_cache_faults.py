"""The cache and the files that we write, under load and when processes and disks fail."""

import errno
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import OrderedDict
from pathlib import Path

import pytest
from released_files import FORMATS, assert_as_released, case_of

import attncc
from attncc.compiler import backend, cache_key
from attncc.runtime import cache
from attncc.targets import TARGET_NAMES
from attncc.tools.cli.arguments import write_file

PATH = FORMATS / "1/nodes.mlir"
GRAPH = attncc.Graph.load(PATH)
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def compile_and_check():
    cache._memory.clear()
    assert_as_released(PATH, attncc.compile(GRAPH))


@pytest.fixture(scope="module")
def binary():
    source = attncc.compile(GRAPH)._source
    return source.binary(source.variants[0])


@pytest.fixture(autouse=True)
def folder(binary, monkeypatch):
    """An empty cache, which another user could reach."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        monkeypatch.setenv("ATTNCC_CACHE_DIR", name)
        monkeypatch.setattr(cache, "_memory", OrderedDict())
        yield Path(name)


@pytest.fixture
def compiles(binary, monkeypatch):
    """Counts, over all processes, the runs of IREE's compiler, and gives its real result at no cost."""
    count = FORK.Value("i")

    def compile_binary(*arguments):
        with count.get_lock():
            count.value += 1
        return binary

    monkeypatch.setattr(backend, "compile_binary", compile_binary)
    return count


def in_children(function, count=1):
    children = [FORK.Process(target=function, daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(300)
    return [child.exitcode for child in children]


def test_8_processes_share_one_compile(monkeypatch):
    start, count, real = FORK.Barrier(8), FORK.Value("i"), backend.compile_binary

    def counted(*arguments):
        count.value += 1
        return real(*arguments)

    monkeypatch.setattr(backend, "compile_binary", counted)
    assert in_children(lambda: (start.wait(), compile_and_check()), 8) == [0] * 8
    assert count.value == len(cache.entries()) == 1


def test_8_processes_write_read_trim_and_clear_at_once(binary, monkeypatch):
    cache.find_or_build("first", lambda: binary)
    monkeypatch.setattr(cache, "MAX_DISK_BYTES", 4 * cache.entries()[0][1].st_size)

    def churn():
        rng = random.Random(os.getpid())
        for _ in range(40):
            cache._memory.clear()
            assert cache.find_or_build(f"{rng.randrange(12):05}"[::-1], lambda: binary).vmfb == binary.vmfb
            if rng.random() < 0.05:
                cache.clear()

    assert in_children(churn, 8) == [0] * 8
    assert len(cache.entries()) <= 4


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_process_killed_while_writing_leaves_no_lock_and_no_entry(compiles, folder, step):
    attncc.compile(GRAPH, lazy=True)

    def die_writing():
        setattr(os, step, lambda *arguments: os.kill(os.getpid(), signal.SIGKILL))
        attncc.compile(GRAPH)

    assert in_children(die_writing) == [-signal.SIGKILL]
    (draft,) = folder.glob(".*draft")
    assert not cache.entries()
    os.utime(draft, (0, 0))
    compile_and_check()
    assert compiles.value == 2 and len(cache.entries()) == 1 and not draft.exists()


def fill_the_disk():
    """Writes past 100 bytes fail from now on."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def test_a_full_cache(compiles):
    assert in_children(lambda: (fill_the_disk(), attncc.compile(GRAPH))) == [0]
    assert compiles.value == 1 and not cache.all_files()


def test_a_full_temporary_folder_is_an_error_and_nothing_is_kept():
    def attempt():
        fill_the_disk()
        with pytest.raises(attncc.CompileError):
            attncc.compile(GRAPH)

    assert in_children(attempt) == [0] and not cache.entries()


def test_a_temporary_folder_that_does_not_exist(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "gone"))
    compile_and_check()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 0)])
def test_code_that_iree_failed_to_write_is_not_kept(monkeypatch, damage):
    def run(text, flags, folder, real=backend._run):
        vmfb = real(text, flags, folder)
        damage(next(Path(folder).glob("*.so")))
        return vmfb

    monkeypatch.setattr(backend, "_run", run)
    with pytest.raises(attncc.CompileError, match="did not write all of attncc_kernel"):
        attncc.compile(GRAPH)
    assert not cache.entries()


@pytest.mark.parametrize("filled", [False, True])
def test_a_read_only_cache(compiles, folder, filled):
    compile_and_check()  # which imports all that the other user cannot read
    if not filled:
        cache.clear()
    for path in (folder / "locks", folder):
        path.chmod(0o555)

    def as_another_user():
        if os.getuid() == 0:
            os.setuid(65534)
        assert not os.access(folder, os.W_OK)
        cache._memory.clear()
        attncc.compile(GRAPH)

    assert in_children(as_another_user) == [0]
    assert (compiles.value, len(cache.entries())) == ((1, 1) if filled else (2, 0))


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_file_system_without_locks(compiles, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    compile_and_check()
    assert len(cache.entries()) == 1


def swap(path):
    """Another key's entry under this one's name."""
    cache.store_metadata("other", {"signature": None})
    next(path.parent.glob("other.*")).replace(path)


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 30),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "a bit flipped": lambda path: path.write_bytes(bytes(x ^ (n == 300) for n, x in enumerate(path.read_bytes()))),
    "swapped": swap,
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a dangling link": lambda path: (path.unlink(), path.symlink_to(path.parent / "gone" / "x")),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_cache(compiles, folder, how):
    attncc.compile(GRAPH)
    for path, _ in cache.all_files():
        DAMAGE[how](path)
    shutil.rmtree(folder / "locks")
    (folder / "locks").write_text("not a folder")
    compile_and_check()
    assert compiles.value == 2


def test_ctrl_c_at_any_moment_of_a_compile(tmp_path, monkeypatch):
    """The process goes on to compile the same graph rightly, with no child, lock or temporary file left."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def interrupted_compiles():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupts, delay = 0, 0.001
        while not cache.entries():
            try:
                signal.setitimer(signal.ITIMER_REAL, delay := delay * 1.3)
                attncc.compile(GRAPH)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
        assert interrupts > 5
        compile_and_check()

    assert in_children(interrupted_compiles) == [0]
    assert not any(tmp_path.iterdir()) and len(cache.entries()) == 1


def test_ctrl_c_ends_the_command_and_keeps_the_old_file(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (output := tmp_path / "k.attn").write_text("old")
    command = [sys.executable, "-m", "attncc", "compile", FORMATS / "1/backward.mlir", "-o", output]
    with subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # which a background job ignores
    ) as process:
        while not any(scratch.glob("attncc-*")) and process.poll() is None:
            time.sleep(0.005)
        time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert (process.stderr.read().strip(), process.wait()) == (b"Aborted!", 1)
    assert output.read_text() == "old" and not any(scratch.iterdir())


@pytest.mark.parametrize(
    "write",
    [GRAPH.save, attncc.load(FORMATS / "2/forward.cpu.attn").save, lambda path: write_file(path, bytes(1000))],
    ids=["graph", "kernel", "command"],
)
def test_a_file_is_replaced_whole_or_not_at_all(write, tmp_path):
    (path := tmp_path / "file").write_text("old")
    (link := tmp_path / "link").symlink_to(path)
    path.chmod(0o600)

    def attempt():
        fill_the_disk()
        with pytest.raises((attncc.ArgumentError, OSError), match="link"):
            write(str(link))

    assert in_children(attempt) == [0] and path.read_text() == "old"
    write(str(link))
    assert path.stat().st_size >= 1000 and path.stat().st_mode & 0o777 == 0o600
    assert link.is_symlink() and len(list(tmp_path.iterdir())) == 2


def test_a_hit_needs_no_pipeline(compiles):
    attncc.compile(GRAPH)
    script = "import sys, attncc; attncc.compile(attncc.Graph.load(sys.argv[1])); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, PATH], capture_output=True, text=True, check=True).stdout
    assert "attncc.compiler.builder" in modules and not {"attncc.compiler.pipeline", "attncc.compiler.backend"} & set(
        modules.split()
    )


def test_the_key_covers_every_module_that_makes_code():
    script = f"""
import sys, attncc.compiler.backend, attncc.compiler.builder, attncc.compiler.pipeline, attncc.targets
list(map(attncc.targets.find_target, {TARGET_NAMES}))
print(*(x.__file__ for name, x in sys.modules.items() if name.startswith("attncc.")), sep="\\n")
"""
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    left_out = set(imported.splitlines()) - set(map(str, cache_key.compiler_sources()))
    assert {Path(path).parent.name for path in left_out} == {"runtime"}


def test_nothing_is_stored_once_the_source_has_changed(compiles, monkeypatch):
    monkeypatch.setattr(cache_key, "_digest_of_source", lambda: "upgraded meanwhile")
    compile_and_check()
    assert not cache.all_files()


def test_cached_metadata_is_what_the_passes_derived(monkeypatch):
    for path in FORMATS.glob("1/*.mlir"):
        first = attncc.compile(case_of(path)[0], lazy=True)._source
        with monkeypatch.context() as patch:
            patch.delattr(type(first), "_derive_metadata")
            again = attncc.compile(case_of(path)[0], lazy=True)._source
        assert (again.signature, again.variants) == (first.signature, first.variants)
