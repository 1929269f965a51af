"""Attention on the cpu target, for every instruction set that this machine runs, against the float64 reference."""

import re
from functools import cache

import numpy as np
import pytest
from tile_programs import every_isa, fenced

import attncc
from attncc import accuracy
from attncc.compiler import pipeline
from attncc.compiler.builder import Builder
from attncc.dialects.core.types import ir_context
from attncc.passes.cpu.codegen.isa import SCRATCH_BYTES
from attncc.passes.cpu.codegen.matmul import UNROLL
from attncc.random_inputs import random_inputs
from attncc.runtime import iree_devices
from attncc.targets.cpu import AVX2, AVX512, ISAS, NEON, cpu_target, host_target

HOST = host_target().isa


def symbolic(dtype, d_qk, d_v, options=lambda graph: {}):
    graph = attncc.Graph(io_dtype=dtype)
    q, k = graph.tensor("q", ("B", "H", "Sq", d_qk)), graph.tensor("k", ("B", "Hk", "Skv", d_qk))
    results = graph.sdpa(q, k, graph.tensor("v", ("B", "Hk", "Skv", d_v)), **options(graph))
    graph.output(results.o, "o")
    graph.output(results.lse, "lse")
    return graph


def biased(graph):
    return {"bias": graph.tensor("bias", ("B", 1, "Sq", "Skv"))}


@cache
def compiled(isa, *arguments):
    graph = symbolic(*arguments)
    return graph, attncc.compile(graph, cpu_target(isa), lazy=True)


def inputs_for(graph, queries, keys):
    return random_inputs(graph, {"B": 2, "H": 2, "Hk": 1, "Sq": queries, "Skv": keys}, seed=queries + keys)


def assert_accurate(graph, inputs, outputs):
    measured = accuracy.check(graph, inputs, outputs)
    assert all(x.passes for x in measured.values()), measured


def unscaled(graph):
    return {"scale": 1.0}


def capped(graph):
    return biased(graph) | {"softcap": 2.0, "causal": True, "align": "bottom_right"}


@every_isa
@pytest.mark.parametrize(("dtype", "d_qk", "d_v"), [("f32", 64, 37), ("bf16", 19, 80), ("f16", 40, 1), ("f64", 1, 24)])
@pytest.mark.sampled(2)
def test_ragged_lengths_stay_inside_their_arrays(isa, dtype, d_qk, d_v):
    """Every array touches a page that would fault, first at its start and then at its end."""
    graph, kernel = compiled(isa, dtype, d_qk, d_v, capped)
    for queries, keys in ((65, 0), (65, 1), (128, 128), (65, 63), (131, 200)):
        for side in (0, 1):
            inputs = {name: fenced(x, side) for name, x in inputs_for(graph, queries, keys).items()}
            outputs = {name: fenced(np.full_like(x, np.nan), side) for name, x in kernel(**inputs).items()}
            kernel.execute(inputs | outputs)
            assert_accurate(graph, inputs, outputs)


@every_isa
@pytest.mark.sampled(1)
def test_few_queries(isa):
    graph, kernel = compiled(isa, "f32", 64, 37, capped)
    for queries, keys in ((0, 5), (1, 1), (1, 333), (7, 70), (16, 70)):
        inputs = {name: fenced(x, 1) for name, x in inputs_for(graph, queries, keys).items()}
        assert_accurate(graph, inputs, kernel(**inputs))


def scattered(array, order, steps, fill=0):
    """A copy whose axes lie in `order`, with `steps`, at an odd address; and the bytes that hold it."""
    shape = [array.shape[axis] * abs(steps[axis]) + 1 for axis in order]
    storage = np.full(np.prod(shape) * array.itemsize + 1, fill, np.uint8)
    view = storage[1:].view(array.dtype).reshape(shape).transpose(np.argsort(order))
    view = view[tuple(slice(1, None) for _ in order)][tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view, storage


@pytest.mark.parametrize(("dtype", "queries"), [("f32", 70), ("bf16", 70), ("f32", 3)])
@pytest.mark.sampled(1)
def test_strides_change_no_bit_and_gaps_in_outputs_survive(dtype, queries):
    graph, kernel = compiled(HOST, dtype, *{"f32": (64, 37), "bf16": (19, 80)}[dtype], capped)
    dense = inputs_for(graph, queries, 90)
    expected = kernel(**dense)
    for order, steps in (((2, 0, 1, 3), (1, 1, 1, 1)), ((0, 1, 3, 2), (1, -1, 1, 1)), ((0, 1, 2, 3), (1, 1, -1, -2))):
        inputs = {name: scattered(x, order, steps)[0] for name, x in dense.items()}
        out, storage = scattered(np.zeros_like(expected["o"]), order, steps, fill=0xA5)
        kernel.execute(inputs | {"o": out, "lse": np.empty_like(expected["lse"])})
        np.testing.assert_array_equal(storage, scattered(expected["o"], order, steps, fill=0xA5)[1])


def masked(graph):
    return biased(graph) | {"mask": graph.tensor("mask", ("Sq", "Skv"), dtype="bool")}


@every_isa
@pytest.mark.sampled(1)
def test_infinite_lowest_and_nan_scores(isa):
    graph, kernel = compiled(isa, "f32", 8, 8, masked)
    inputs = inputs_for(graph, 40, 200)
    bias, mask = inputs["bias"], inputs["mask"]
    mask[:6] = True
    mask[0] = False
    bias[:, :, 1] = -np.inf
    bias[:, :, 2] = np.finfo(np.float32).min
    bias[:, :, 3, :150] = -np.inf
    bias[:, :, 4, 70] = np.nan
    bias[:, :, 5, 70], mask[5, 70] = np.nan, False
    outputs = kernel(**inputs)
    out, lse = outputs["o"], outputs["lse"]
    assert (out[:, :, :2] == 0).all() and (lse[:, :, :2] == -np.inf).all()
    np.testing.assert_allclose(out[:, 0, 2], inputs["v"].mean(2)[:, 0], atol=1e-6)
    assert np.isnan(out[:, :, 4]).all() and np.isfinite(np.delete(out, 4, axis=2)).all()
    assert_accurate(graph, inputs, outputs)


def test_gathers_and_vectors_in_a_mod():
    def options(graph):
        table = graph.tensor("table", ("H", 9), dtype="bf16")
        by_row, by_key = graph.tensor("by_row", ("Sq",), dtype="f64"), graph.tensor("by_key", ("Skv",), dtype="i64")
        turned = graph.tensor("turned", ("Skv", "Sq"), dtype="f16")
        return {
            "score_mod": lambda s, b, h, i, j: s * np.cos(by_row[i]) + table[h, (i - j) // 16] + turned[j, i],
            "mask_mod": lambda b, h, i, j: (by_key[j] + i) % 5 != 2,
        }

    graph = symbolic("f32", 16, 16, options)
    inputs = inputs_for(graph, 75, 140)
    assert_accurate(graph, inputs, attncc.compile(graph)(**inputs))


def test_a_long_sum_does_not_drift():
    graph, kernel = compiled(HOST, "f32", 8, 8, masked)
    inputs = random_inputs(graph, {"B": 1, "H": 1, "Hk": 1, "Sq": 17, "Skv": 30000})
    inputs["v"][...] = 0.1
    assert_accurate(graph, inputs, kernel(**inputs))


@pytest.mark.parametrize("queries", [4, 70])
@pytest.mark.sampled(1)
def test_deep_products_of_large_scores_are_summed_in_runs(queries):
    graph, kernel = compiled(HOST, "f32", 1001, 8, unscaled)
    for keys in range(300, 304):
        inputs = inputs_for(graph, queries, keys)
        assert_accurate(graph, inputs, kernel(**inputs))


def computed_in_f64(graph):
    return masked(graph) | {"compute_dtype": "f64"}


@pytest.mark.parametrize(("dtype", "options"), [("bf16", computed_in_f64), ("f64", biased)])
@pytest.mark.sampled(1)
def test_the_widest_head(dtype, options):
    graph, kernel = compiled(HOST, dtype, 1024, 1024, options)
    inputs = inputs_for(graph, 19, 45)
    assert_accurate(graph, inputs, kernel(**inputs))


def test_every_rule_fits_in_scratch_at_its_widest_head():
    target = host_target()
    assert SCRATCH_BYTES <= iree_devices._WORKER_SCRATCH_BYTES
    for head in {rule.head for rule in target.rules if rule.head <= 1024}:  # wider rules serve the backward
        for dtype in ("bf16", "f64"):
            text = symbolic(dtype, head, head, computed_in_f64).to_mlir()
            with ir_context():
                module = pipeline.lower(text, target, pipeline.variants_of(text, target)[0], "scheduled")
                assert "scratch.buffer" in str(module)


@pytest.mark.parametrize(
    ("isa", "multiply_add"), [(AVX512, r"vfmadd\w+ps.*zmm"), (AVX2, r"vfmadd\w+ps.*ymm"), (NEON, r"fmla\s+v\d+\.4s")]
)
def test_the_matmuls_keep_their_sums_in_registers(isa, multiply_add):
    """Cross-compiled, so every host checks every instruction set."""
    builder = Builder(symbolic("f32", 64, 64).to_mlir(), cpu_target(isa))
    (listing,) = builder.listings(builder.variants[0]).values()
    blocks = re.split(r"^\.LBB\w+:", listing.decode(), flags=re.MULTILINE)
    loops = [re.split(r"\n\s+(?:j\w+|b\.\w+|cbn?z)\s", block)[0] for block in blocks]
    kernels = [x for x in loops if len(re.findall(multiply_add, x)) == UNROLL * isa.panel_vectors * isa.block_columns]
    assert sum(not re.search(r"mm\d+, -?\d*\(|\bst[rp]\s+q", x) for x in kernels) >= 2


def test_each_instruction_set_is_a_target_of_its_own():
    assert len({repr(cpu_target(isa)) for isa in ISAS}) == len(ISAS)
    assert all(feature in repr(host_target()) for feature in HOST.features)
