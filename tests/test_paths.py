"""Where things lie on a machine changes nothing: any folder's name works, and none reaches a file that is shared."""

import tempfile

import pytest
from iree.compiler.tools.binaries import find_tool

import attncc
from attncc import backend
from attncc.building import Builder
from attncc.targets import find_target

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
