"""`attncc explain`, and through it that the capped graph spills nothing."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import attncc
from attncc.compiler.builder import Builder
from attncc.targets import TARGET_NAMES, find_target
from attncc.tools.cli import main
from attncc.tools.cli.compile import choose
from attncc.tools.explain import explain, registers
from attncc.tools.explain.report import work_of
from attncc.tools.explain.roofline import PEAKS

EXAMPLES = Path(__file__).parents[2] / "examples"
FULL_SIZE = f"{EXAMPLES}/capped.py:full_size"


def facts(*arguments):
    done = CliRunner().invoke(main, ["explain", *arguments])
    assert done.exit_code == 0, done.output
    return {line[:20].strip(): line[21:] for line in done.output.splitlines() if line.startswith(" ")}


@pytest.mark.parametrize("target", [name for name in TARGET_NAMES if name.startswith("cuda")] + ["rocm:gfx942"])
@pytest.mark.sampled(2)
def test_the_capped_graph_spills_nothing(target):
    if target.startswith("cuda") and not registers.find_ptxas():
        pytest.skip("needs ptxas: pip install nvidia-cuda-nvcc")
    found = facts(FULL_SIZE, "--target", target)
    assert found["spills"] == "none"
    assert "ptxas warns" not in found
    assert 64 < int(found["registers"].split()[0]) <= 512


def test_the_roofline_and_pipelines_of_the_capped_graph(monkeypatch):
    monkeypatch.setattr(registers, "find_ptxas", lambda: None)
    found = facts(FULL_SIZE, "--target", "cuda:sm_90a")
    assert "pip install nvidia-cuda-nvcc" in found["registers, spills"]
    assert found["schedule"].startswith("warp-specialised")
    assert re.fullmatch(r"\w+: \d of \d+ x 128 bf16, \d+ KiB", found["pipelines"])
    moved = 2 * (4 * 16 * 32 * 2048 * 128 + 16 * 2048 * 2048) + 4 * 16 * 32 * 2048
    assert found["least bytes"].startswith(f"{moved / 1e9:.4g} GB")
    assert found["floor"].startswith(f"{4 * 16 * 32 * 2048**2 * 128 / 989e6:,.1f} µs, set by arithmetic")


def test_every_chip_has_its_peak():
    assert set(TARGET_NAMES) - set(PEAKS) == {"cpu", "vulkan:generic"}


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({}, lambda h, i, j: j >= 0),
        ({"causal": True}, lambda h, i, j: j <= i),
        ({"window": (200, 70), "align": "bottom_right"}, lambda h, i, j: (j >= i + 150 - 200) & (j <= i + 150 + 70)),
        ({"mask_mod": lambda b, h, i, j: j <= i + 100 * h}, lambda h, i, j: j <= i + 100 * h),
    ],
)
def test_tile_counts_agree_with_the_whole_mask(options, visible):
    batch, heads, queries, keys = 2, 3, 500, 650
    graph = attncc.Graph()
    q, k, v = (graph.tensor(name, (batch, heads, n, 32)) for name, n in (("q", "Sq"), ("k", keys), ("v", keys)))
    graph.output(graph.sdpa(q, k, v, **options).o, "o")
    builder, dims = Builder(graph.to_mlir(), find_target("cpu")), {"Sq": queries}
    sections = explain(builder, choose(builder.variants, None, dims), dims)
    found = sections["kernel forward0"] | sections["work"]
    rows, columns = map(int, re.findall(r"\d+", found["tile"])[:2])
    mask = np.broadcast_to(visible(*np.ogrid[:heads, :queries, :keys]), (heads, queries, keys))
    tiles = [
        x[i : i + rows, j : j + columns] for x in mask for i in range(0, queries, rows) for j in range(0, keys, columns)
    ]
    skipped, full = sum(not x.any() for x in tiles), sum(x.all() and x.shape[1] == columns for x in tiles)
    counts = [int(count) for count in re.findall(r"(\d+) [a-z]", found["key tiles"])]
    assert counts == [batch * skipped, batch * (len(tiles) - skipped - full), batch * full]
    (drawn,) = work_of(builder, choose(builder.variants, None, dims), dims).tiles
    expected = [int(x.any()) + (x.all() and x.shape[1] == columns) for x in tiles[: len(tiles) // heads]]
    assert drawn.kinds.ravel().tolist() == expected


@pytest.mark.parametrize(("target", "size"), [("vulkan:intel-xe2", 3000), ("cpu", 100), ("vulkan:intel-xe2", 0)])
@pytest.mark.sampled(1)
def test_the_plot(tmp_path, target, size):
    pytest.importorskip("matplotlib")
    arguments = [f"{EXAMPLES}/mods.py:sliding_window", "--target", target, "--plot", str(tmp_path / "tiles.png")]
    assert "--plot needs the size of every" in CliRunner().invoke(main, ["explain", *arguments]).output
    assert "skipped" in facts(*arguments, "--dim", f"S={size}")["key tiles"]
    assert (tmp_path / "tiles.png").read_bytes().startswith(b"\x89PNG")


def test_a_graph_of_many_kernels():
    graph = attncc.Graph(io_dtype="f16")
    q, k, v = (graph.tensor(name, (1, heads, n, 32)) for name, heads, n in (("q", 4, 1), ("k", 1, 900), ("v", 1, 900)))
    forward = graph.sdpa(q, k, v)
    graph.output(graph.sdpa_backward(q, q, k, v, forward.o, forward.lse).dk, "dk")
    builder = Builder(graph.to_mlir(), find_target("cpu"))
    sections = explain(builder, builder.variants[0], {})
    assert sections["kernel forward0"]["tile"].endswith("pack GQA, split-KV")
    assert sections["kernels without matmuls"] == {"in order": "combine1, preprocess2"}
    assert re.match(r"\d+ keys x \d+ queries", sections["kernel backward_dkdv4"]["tile"])
    assert "classify" in facts(f"{EXAMPLES}/spelled_out.py")["in order"]


def test_what_cannot_be_known_is_said():
    found = facts(f"{EXAMPLES}/mods.py:sliding_window", "--target", "vulkan:intel-xe2")
    assert found["key tiles"] == "not counted: give --dim S=SIZE"
    assert found["registers, spills"] == "the device's driver decides"
    assert "more than" in facts(f"{EXAMPLES}/mods.py:sliding_window", "--dim", "S=1000000000")["key tiles"]
    assert facts(f"{EXAMPLES}/mods.py:sliding_window", "--dim", "S=0")["key tiles"].startswith("0 skipped")


@pytest.mark.parametrize("target", ["cuda:sm_90a", "rocm:gfx942"])
@pytest.mark.sampled(1)
def test_a_combine_that_is_never_launched_has_no_code_to_describe(tmp_path, target):
    g = attncc.Graph(io_dtype="f16")
    q, k = g.tensor("q", (64, 64, 1, 64)), g.tensor("k", (64, 64, 600, 64))
    g.output(g.sdpa(q, k, k).o, "o")
    g.save(tmp_path / "g.mlir")
    assert "registers" in " ".join(facts(str(tmp_path / "g.mlir"), "--target", target))


@pytest.mark.parametrize("form", ["plain", "causal", "capped"])
@pytest.mark.sampled(1)
def test_hopper_uses_wgmma_and_tma_without_spills_or_serialisation(form):
    if not registers.find_ptxas():
        pytest.skip("needs ptxas: pip install nvidia-cuda-nvcc")
    if form == "capped":
        g = runpy.run_path(f"{EXAMPLES}/capped.py")["full_size"]
    else:
        g = attncc.Graph(form, io_dtype="bf16")
        q, k, v = (g.tensor(name, (4, 16, 4096, 128)) for name in "qkv")
        g.output(g.sdpa(q, k, v, causal=form == "causal").o, "o")
    builder = Builder(g.to_mlir(), find_target("cuda:sm_90a"))
    (ptx,) = builder.binary(builder.variants[0]).code.values()
    assert b"wgmma.mma_async" in ptx and b"cp.async.bulk.tensor" in ptx and b"mma.sync" not in ptx
    (found,) = registers.registers_of(builder, builder.variants[0]).values()
    assert found["spills"] == "none" and "ptxas warns" not in found
