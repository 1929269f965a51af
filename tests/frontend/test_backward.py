"""Backward kernels against the reference, where the fuzzer and the known faults do not reach."""

import json
import zipfile

import numpy as np
import pytest
from backward_cases import EDGES, everything_summed, plain_case
from click.testing import CliRunner
from fuzz.options import small_case

import attncc
from attncc.compiler.builder import Builder
from attncc.frontend.attention import _kernel_for
from attncc.frontend.call_cache import clear_call_cache
from attncc.interpreter import interpret
from attncc.runtime.vulkan_device import find_device
from attncc.simulator import simulate
from attncc.targets import find_target
from attncc.tools.cli import main

SMALL = (2, 2, 40, 16), (2, 2, 56, 16), (2, 2, 56, 16)


@pytest.mark.parametrize("seed", range(4, 11))
@pytest.mark.sampled(3)
def test_tile_programs(seed):
    """The interpreter needs no binary, so it covers more options in the time."""
    case = small_case(seed, "backward")
    case.assert_right(interpret(case.graph(), "cpu", case.arrays))


@pytest.mark.parametrize("target", ["cuda:sm_86", "rocm:gfx90a", "rocm:gfx1100", "vulkan:intel-xe", "vulkan:generic"])
@pytest.mark.parametrize(("dtype", "size"), [("f16", 128), ("f32", 256)])
def test_large_heads_fit_the_shared_memory(target, dtype, size):
    builder = Builder(plain_case(*[(1, 1, 70, size)] * 3, dtype).graph().to_mlir(), find_target(target))
    assert "sched.pipeline" in builder.text(builder.variants[0], "scheduled")


def test_the_options_of_a_composite_forward_are_taken():
    case = plain_case(*SMALL, implementation="composite")
    case.assert_right(interpret(case.graph(), "cpu", case.arrays))


def test_small_gradients_survive_a_matrix_unit_that_flushes_subnormal_f16():
    case = plain_case((1, 1, 20, 16), (1, 1, 70, 16), (1, 1, 70, 16), "f16")
    case.arrays["d_o"] = np.sign(case.arrays["d_o"]) * np.float16(2**-10)
    case.assert_right(simulate(case.graph(), "rocm:gfx90a", case.arrays))


@pytest.mark.parametrize("target", ["vulkan:generic", "vulkan"])
@pytest.mark.sampled(1)
def test_on_vulkan(target):
    try:
        find_device()
    except attncc.DeviceError as error:
        pytest.skip(str(error))
    case = plain_case(*SMALL, "f16", "relative", d_lse=True, causal=True)
    case.assert_right(attncc.compile(case.graph(), target, lazy=True)(**case.arrays))


@pytest.mark.parametrize("name", EDGES)
def test_edges(name):
    case = EDGES[name]()
    case.assert_right(interpret(case.graph(), "cpu", case.arrays))


def test_with_one_visible_key_dq_and_dk_are_zero_but_for_the_rounding_of_two_dot_products():
    case = plain_case(*SMALL, window=(0, 0))
    found, (q, k, v, d_o) = case.backward(), (abs(case.arrays[name]) for name in ("q", "k", "v", "d_o"))
    rounding = np.finfo(np.float32).eps * d_o.sum(-1).max() * v.max() * q.shape[-1] ** -0.5
    assert abs(found["dq"]).max() <= rounding * k.max()
    assert abs(found["dk"]).max() <= rounding * q.max()


def test_a_kernel_with_nothing_to_add_is_not_launched():
    case = EDGES["capture-without-a-gradient"]()
    found = case.backward()
    case.assert_right(found)
    assert not found["dcapture0"].any()


def test_every_run_writes_the_same_bits_over_poisoned_memory():
    case = everything_summed("f32", packed=True)
    graph, results = case.graph(), set()
    kernel = attncc.compile(graph)
    for _ in range(20):
        outputs = {x.name: np.full(x.shape, np.nan, np.float32) for x in graph.tensors if x.is_output}
        kernel.execute(case.arrays | outputs, np.full(kernel.workspace_size, 0xFF, np.uint8))
        results.add(b"".join(x.tobytes() for x in outputs.values()))
    assert len(results) == 1
    case.assert_right(outputs)


def test_a_batch_of_one_shares_the_kernel_of_a_bias_whether_or_not_that_broadcasts():
    counts = set()
    for batch, own in ((1, 1), (3, 1), (3, 3)):
        bias = np.random.default_rng(0).standard_normal((own, 2, 40, 56), np.float32)
        case = plain_case(*((batch, *shape[1:]) for shape in SMALL), arrays={"bias": bias})
        case.assert_right(case.backward())
        counts.add(_kernel_for.cache_info().misses)
    assert len(counts) == 1


def test_all_masks_share_one_binary_whose_slots_are_in_the_manifest(tmp_path, monkeypatch):
    kernels = []

    def compile(graph, **keywords):
        kernels.append(attncc.compile(graph, **keywords))
        return kernels[-1]

    monkeypatch.setattr("attncc.frontend.attention.compile", compile)
    _kernel_for.cache_clear()
    clear_call_cache()
    for mask in ({"causal": True}, {"causal": True, "align": "bottom_right"}, {"window": (5, 2)}, {"window": (-1, 9)}):
        case = plain_case(*SMALL, **mask)
        case.assert_right(case.backward())
    (kernel,) = kernels
    assert len(kernel._source._binaries) == 1
    kernel.save(tmp_path / "backward.attn")
    with zipfile.ZipFile(tmp_path / "backward.attn") as archive:
        plan = json.loads(archive.read("manifest.json"))["variants"][0]["plan"]

    def arguments(kind):
        return sorted((x["name"], x["bits"]) for x in plan["arguments"] if x["kind"] == kind)

    written = {x.get("name") or "the workspace": x["written"] for x in plan["buffers"]}
    assert written == dict.fromkeys(("d_out", "q", "k", "v", "out", "lse"), False) | dict.fromkeys(
        ("dq", "dk", "dv", "the workspace"), True
    )
    assert arguments("value") == [("align", 32), ("left", 32), ("right", 32)]
    assert arguments("dim") == [("B", 32), ("Hq", 32), ("Skv", 32), ("Sq", 32)]
    assert {x["name"] for x in plan["arguments"] if x["kind"] in ("offset", "stride")} < written.keys()

    case = plain_case(*SMALL)
    case.assert_right(case.backward())
    unmasked = kernels[1]._source.plan(kernels[1]._source.variants[0])
    assert {x.name or "the workspace" for x in unmasked.buffers} == written.keys()


def test_only_what_is_output_is_computed():
    case = plain_case(*SMALL)
    kernels = [attncc.compile(case.graph(outputs), lazy=True) for outputs in (["dq"], ["dv"], ["dq", "dk", "dv"])]
    dq, dv, whole = (len(x._source.plan(x._source.variants[0]).launches) for x in kernels)
    assert dq == dv == whole - 1
    for output in ("dq", "dk", "dv"):
        case.assert_right(interpret(case.graph([output]), "cpu", case.arrays))


def test_a_graph_takes_the_lse_as_a_column():
    case = plain_case(*SMALL, d_lse=True)
    for name in ("lse", "d_lse"):
        case.add(name, case.arrays[name][..., None])
    case.assert_right(interpret(case.graph(), "cpu", case.arrays))


def test_a_bias_that_repeats_by_strides_gets_a_whole_gradient():
    row = np.random.default_rng(0).standard_normal(56, np.float32)
    case = plain_case(*SMALL, arrays={"bias": np.broadcast_to(row, (40, 56))})
    case.assert_right(case.backward())


def test_gradients_match_pytorch():
    torch = pytest.importorskip("torch")
    shapes = [*[(2, 2, 30, 8)] * 3, (30,), (), (2, 2, 30, 8), (2, 2, 30)]
    generator = torch.Generator().manual_seed(0)
    q, k, v, table, gain, d_out, d_lse = (torch.randn(x, dtype=torch.float64, generator=generator) for x in shapes)
    leaves = [x.requires_grad_() for x in (q, k, v, gain, table)]
    scores = gain * (q @ k.mT / 8**0.5) + table[:, None] * table
    out, lse = scores.softmax(-1) @ v, scores.logsumexp(-1)
    expected = torch.autograd.grad([out, lse], leaves, [d_out, d_lse])
    found = attncc.attention_backward(
        d_out,
        *(x.detach() for x in (q, k, v, out, lse)),
        d_lse,
        score_mod=lambda s, b, h, i, j: gain * s + table[i] * table[j],
    )
    torch.testing.assert_close([found.dq, found.dk, found.dv, *found.captures], list(expected))


@pytest.mark.parametrize("sizes", [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
@pytest.mark.sampled(1)
def test_nothing_to_attend_gives_zeros(sizes):
    batch, queries, keys = sizes
    case = plain_case((batch, 2, queries, 16), *[(batch, 2, keys, 16)] * 2, learned="scalar")
    assert not any(x.any() for x in case.backward().values())


def test_run_checks_a_backward_graph(tmp_path):
    case = plain_case(*SMALL)
    case.graph().save(tmp_path / "backward.mlir")
    np.save(tmp_path / "q.npy", case.arrays["q"])
    done = CliRunner().invoke(main, ["run", f"{tmp_path}/backward.mlir", "--input", f"q={tmp_path}/q.npy", "--check"])
    assert (done.exit_code, done.output.count(": ok")) == (0, 3), done.output
