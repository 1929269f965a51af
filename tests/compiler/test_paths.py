"""Where things lie on a machine changes nothing: any folder's name works, and none reaches a file that is shared."""

import io
import pickle
import runpy
import sys
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from iree.compiler.tools.binaries import find_tool
from released_files import FORMATS

import attncc
from attncc.compiler import backend
from attncc.compiler.builder import Builder
from attncc.frontend.kernel import read_saved
from attncc.targets import find_target
from attncc.tools.cli import main

AWKWARD = 'My Project\'s (2) "größe" $HOME; `touch ran` & *'


def doubling():
    g = attncc.Graph()
    g.output(g.tensor("x", (2, 8)) * 2, "y")
    return g


@pytest.mark.parametrize("target", ["cpu", "rocm:gfx942"])  # those that IREE links
def test_iree_and_the_temporary_folder_may_have_any_path(target, tmp_path, monkeypatch):
    builder = Builder(doubling().to_mlir(), find_target(target))
    text, plan = builder.text(builder.variants[0], "kernel"), builder.plan(builder.variants[0])
    expected = backend.compile_binary(text, plan, builder.target)
    (folder := tmp_path / AWKWARD).mkdir()
    for tool in ("iree-compile", "iree-lld"):
        (folder / tool).symlink_to(find_tool(tool))
    monkeypatch.setenv("IREE_TOOL_PATH", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert backend.compile_binary(text, plan, builder.target).vmfb == expected.vmfb
    assert sorted(x.name for x in tmp_path.rglob("*")) == [AWKWARD, "iree-compile", "iree-lld"]


SCRIPT = """import attncc, numpy as np
graph = attncc.Graph('loc("/kept/name":1:2)', "f16")
x = graph.tensor("x", (2, 8))
graph.output(np.tanh(x), ":3/y")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    (folder := tmp_path / "home/alice" / AWKWARD).mkdir(parents=True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    (folder / "model.py").write_text(SCRIPT)
    return folder / "model.py"


def assert_names_no_folder(data):
    for folder in ("alice", Path(attncc.__file__).parent, sys.prefix):
        assert str(folder).encode() not in data
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                assert_names_no_folder(archive.read(name))


def test_a_saved_graph_has_the_files_name_and_line_but_not_its_folder(script):
    graph = runpy.run_path(str(script))["graph"]
    graph.save(path := script.with_suffix(".mlir"))
    for data in (path.read_bytes(), pickle.dumps(graph), pickle.dumps(attncc.compile(graph, lazy=True))):
        assert_names_no_folder(data)
        assert b'loc("model.py":4:14)' in data
    loaded = attncc.Graph.load(path)
    assert (loaded.name, loaded.tensors[1].name) == ('loc("/kept/name":1:2)', ":3/y")


def test_messages_point_at_the_users_line(script):
    script.write_text(SCRIPT + 'graph.output(x.astype("f64"), "z")\n')
    with pytest.raises(attncc.Error, match=r"^model\.py:5:14: .*f64"):
        attncc.compile(runpy.run_path(str(script))["graph"], "cuda:sm_80")


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a", "rocm:gfx942", "vulkan:generic"])
@pytest.mark.sampled(2)
def test_nothing_that_is_emitted_names_a_folder(target, script):
    for level in (None, "graph", "tile", "scheduled", "kernel", "asm", "vmfb"):
        arguments = ["compile", str(script), "--target", target, "-o", str(path := script.with_name("out"))]
        done = CliRunner().invoke(main, arguments + ["--emit", level] * bool(level), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        assert_names_no_folder(path.read_bytes())


@pytest.mark.parametrize("folder", ["/home/alice/", r"C:\\Users\\alice\\"])
def test_an_older_files_folders_are_not_passed_on(folder, tmp_path):
    stored = read_saved(FORMATS / "1/forward.cpu.attn")
    text = stored.graph_text.replace("write.py", f"{folder}write.py")
    assert attncc.Graph.from_mlir(text).to_mlir() == stored.graph_text
    attncc.Kernel(replace(stored, graph_text=text), stored.target, stored.captured).save(tmp_path / "k.attn")
    assert read_saved(tmp_path / "k.attn").graph_text == stored.graph_text
    assert "alice" not in CliRunner().invoke(main, ["opt", "-", "--locations"], input=text).stdout
