"""fp8 on the GPU targets: simulated against the float64 reference, and compiled by IREE."""

import itertools

import numpy as np
import pytest

import attncc
from attncc import accuracy
from attncc.compiler.builder import Builder
from attncc.core import dtypes
from attncc.dialects.gpu.layouts import TransposedVLayout
from attncc.random_inputs import random_inputs
from attncc.simulator import Statistics, simulate
from attncc.targets import TARGET_NAMES, find_target
from attncc.targets.rocm import resources

HOPPER, E4M3, E5M2 = "cuda:sm_90a", "f8e4m3", "f8e5m2"
GPUS = [name for name in TARGET_NAMES if name.startswith(("cuda:", "rocm:", "vulkan:"))]


def build(dtype, queries, keys, d_qk, d_v, outputs=("o",), out_dtype="bf16", bias=None, **options):
    graph = attncc.Graph(io_dtype=dtype)
    q, k = graph.tensor("q", (1, 1, queries, d_qk)), graph.tensor("k", (1, 1, keys, d_qk))
    if bias:
        options["bias"] = graph.tensor("bias", (1, 1, queries, keys), dtype=bias)
    results = graph.sdpa(q, k, graph.tensor("v", (1, 1, keys, d_v)), out_dtype=out_dtype, **options)
    for name in outputs:
        graph.output(getattr(results, name), name)
    return graph


def paged(page, queries, outputs=("o",)):
    """Two sequences in shuffled pages, with NaN past their lengths."""
    graph, pages, lengths = attncc.Graph(io_dtype=E4M3), 160 // page, np.array([150, 37], np.int32)
    q, table = graph.tensor("q", (2, 2, queries, 64)), graph.tensor("table", (2, pages), dtype="i32")
    k, v = (graph.tensor(name, (2 * pages, 1, page, 64)) for name in "kv")
    sides = {f"seq_len_{side}": graph.tensor(f"len_{side}", (2,), dtype="i32") for side in ("q", "kv")}
    results = graph.sdpa(q, k, v, page_table_k=table, page_table_v=table, out_dtype="bf16", **sides)
    for name in outputs:
        graph.output(getattr(results, name), name)
    inputs = random_inputs(graph)
    inputs["table"][...] = np.random.default_rng(0).permutation(2 * pages).reshape(2, -1)
    inputs["len_q"][...], inputs["len_kv"][...] = queries, lengths
    for batch, length in enumerate(lengths):
        rows = np.arange(length, pages * page)
        for name in "kv":
            inputs[name][inputs["table"][batch, rows // page], :, rows % page] = np.nan
    return graph, inputs


def check(graph, target, inputs=None):
    inputs, statistics = inputs or random_inputs(graph), Statistics()
    measured = accuracy.check(graph, inputs, simulate(graph, target, inputs, statistics=statistics))
    assert all(x.passes for x in measured.values()), measured
    return statistics


def lowered(graph, target, stage):
    builder = Builder(graph.to_mlir(), find_target(target))
    return builder.text(builder.variants[0], stage)


def listing(graph, target):
    builder = Builder(graph.to_mlir(), find_target(target))
    (text,) = builder.listings(builder.variants[0]).values()
    return text.decode()


@pytest.mark.parametrize(
    ("target", "dtype", "shape", "options"),
    [
        (HOPPER, E4M3, (70, 400, 96, 96), {"causal": True, "align": "bottom_right"}),
        (HOPPER, E5M2, (66, 140, 72, 7), {"softcap": 3.0, "out_dtype": E5M2}),
        (HOPPER, E4M3, (2, 600, 32, 160), {"out_dtype": E4M3, "scale_o": 2000.0}),
        (HOPPER, E4M3, (70, 96, 64, 32), {"bias": E4M3, "outputs": ("o", "lse", "amax_s")}),
        ("cuda:sm_80", E5M2, (20, 41, 20, 7), {"bias": E5M2, "out_dtype": E4M3}),
        ("rocm:gfx942", E4M3, (7, 40, 19, 96), {"causal": True, "outputs": ("o", "lse")}),
        ("rocm:gfx950", E5M2, (40, 100, 96, 32), {"bias": "f32"}),
        ("rocm:gfx1201", E4M3, (20, 40, 72, 40), {"mma_dtype": "f32"}),
    ],
)
@pytest.mark.sampled(3)
def test_simulated_kernels_are_accurate(target, dtype, shape, options):
    check(build(dtype, *shape, **options), target)


@pytest.mark.parametrize(("target", "page", "queries"), [(HOPPER, 16, 70), (HOPPER, 1, 1), ("rocm:gfx942", 4, 3)])
@pytest.mark.sampled(1)
def test_pages_and_lengths(target, page, queries):
    graph, inputs = paged(page, queries)
    check(graph, target, inputs)


@pytest.mark.parametrize("target", [HOPPER, "rocm:gfx942", "rocm:gfx950"])
@pytest.mark.sampled(1)
def test_turning_v_over_has_no_bank_conflicts(target):
    assert check(build(E4M3, 65, 100, 128, 128), target).bank_conflicts == 0


def every_number(dtype, out_dtype, queries=1, **options):
    """With one key, whose score is 0, the output is v."""
    graph = build(dtype, queries, 1, 32, 256, out_dtype=out_dtype, **options)
    inputs = random_inputs(graph)
    inputs["q"][...] = 0
    inputs["v"][...] = np.arange(256, dtype=np.uint8).view(dtypes.NUMPY[dtype])
    return graph, inputs


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize(
    ("target", "queries"), [(HOPPER, 1), (HOPPER, 65), ("cuda:sm_80", 1), ("rocm:gfx942", 1), ("vulkan:generic", 1)]
)
@pytest.mark.sampled(4)
def test_every_number_is_read_exactly(target, queries, dtype):
    """On Hopper, only many queries and a 16-bit output take fp8 matmuls."""
    graph, inputs = every_number(dtype, "f16" if target == HOPPER else "f32", queries)
    np.testing.assert_array_equal(simulate(graph, target, inputs)["o"][:, :, -1:], inputs["v"].astype(np.float32))


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (E5M2, 57344)])
@pytest.mark.parametrize("target", [HOPPER, "rocm:gfx1201"])
@pytest.mark.sampled(2)
def test_outputs_round_to_even_saturate_and_keep_nan(target, dtype, largest):
    graph = build("f16", 1, 1, 32, 256, out_dtype=dtype)
    inputs, numbers = random_inputs(graph), np.arange(124, dtype=np.uint8).view(dtypes.NUMPY[dtype]).astype(np.float64)
    ties = (numbers[1:] + numbers[:-1]) / 2
    values = np.concatenate([ties, -ties * 1.01, [np.nan, np.inf, -np.inf, 65504, -65504, 0, largest, 1e-7, 1, -1]])
    inputs["v"][...] = values
    expected = inputs["v"].astype(np.float32).clip(-largest, largest).astype(dtypes.NUMPY[dtype])
    np.testing.assert_array_equal(simulate(graph, target, inputs)["o"].astype("f4"), expected.astype("f4"))


def test_a_long_sum_keeps_its_small_terms_on_hopper():
    """All terms are positive, so whatever wgmma cuts off would add up."""
    graph = build(E4M3, 65, 2048, 32, 32, out_dtype="f16")
    inputs = random_inputs(graph)
    inputs["v"][...] = inputs["v"].astype(np.float32) / 4 + 2
    check(graph, HOPPER, inputs)


@pytest.mark.parametrize(
    ("target", "dtype", "options", "operands"),
    [
        (HOPPER, E5M2, {"outputs": ("o", "amax_o")}, "f8E5M2 f16"),
        (HOPPER, E4M3, {"softcap": 5.0, "alibi": True}, "f8E4M3FN f16"),
        (HOPPER, E4M3, {"score_mod": lambda s, b, h, i, j: np.floor(s)}, "f16"),
        (HOPPER, E4M3, {"out_dtype": "f32"}, "f16"),
        (HOPPER, E4M3, {"deterministic": True}, "f16"),
        (HOPPER, E4M3, {"outputs": ("o", "lse")}, "f16"),
        (HOPPER, E4M3, {"mma_dtype": "f16"}, "f16"),
        ("cuda:sm_89", E4M3, {}, "f16"),
        ("rocm:gfx942", E4M3, {"outputs": ("o", "lse")}, "f8E4M3FN"),
        ("rocm:gfx942", E5M2, {}, "f16"),
        ("rocm:gfx950", E5M2, {}, "f8E5M2"),
        ("vulkan:intel-xe2", E4M3, {}, "f16"),
        ("vulkan:generic", E4M3, {}, "f32"),
    ],
)
def test_the_type_that_matmuls_take(target, dtype, options, operands):
    text = lowered(build(dtype, 65, 32, 32, 32, **options), target, "tile")
    matmuls = [line for line in text.splitlines() if "tile.matmul" in line]
    expected = np.repeat(operands.split(), 2)
    assert all(line.count(f"x{operand}>") >= 2 for line, operand in zip(matmuls, expected, strict=True))


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.sampled(3)
def test_every_type_takes_heads_up_to_576(target):
    for dtype in ("f32", "bf16", E4M3):
        assert "sched.pipeline" in lowered(build(dtype, 100, 100, 576, 512), target, "scheduled")
    with pytest.raises(attncc.Error, match=f"the head size 577 is more than {target} takes for f8E4M3FN"):
        lowered(build(E4M3, 100, 100, 577, 8), target, "tile")


@pytest.mark.parametrize("target", [HOPPER, "rocm:gfx942"])
@pytest.mark.sampled(1)
def test_every_rule_for_fp8_fits_at_its_largest_head(target):
    for rule in find_target(target).rules:
        if rule.itemsize == 1:
            graph = build(E4M3, min(rule.queries, 200), min(rule.keys, 600), rule.head, rule.head)
            assert "sched.pipeline" in lowered(graph, target, "scheduled")


@pytest.mark.parametrize(("target", "dtype", "name"), [("rocm:gfx942", E4M3, "fp8"), ("rocm:gfx950", E5M2, "bf8")])
@pytest.mark.sampled(1)
def test_amd_kernels_use_the_matrix_units_without_spills(target, dtype, name):
    text = listing(build(dtype, 2048, 2048, 128, 128), target)
    assert f"v_mfma_f32_32x32x16_{name}_{name}" in text
    assert resources(text)["spills"] == resources(text)["scratch_bytes"] == 0


def test_the_transposed_v_layout_makes_a_lanes_columns_contiguous():
    layout = TransposedVLayout(64, swizzled=True, columns=32)
    assert [layout.offset(128, row, 0) for row in (0, 1, 8, 9, 2, 3, 10, 11)] == list(range(8))
    assert sorted(layout.offset(128, *place) for place in itertools.product(range(128), range(32))) == list(range(4096))
