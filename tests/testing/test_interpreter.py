"""The tile interpreter: against the reference on whole graphs, and its reports on programs that break the rules."""

from dataclasses import replace

import numpy as np
import pytest
from tile_programs import indices, load, program, store

import attncc
from attncc import accuracy
from attncc.dialects import tile
from attncc.interpreter import interpret
from attncc.passes.target import Schedule, Target, TileRule, Tiling
from attncc.random_inputs import random_inputs

# Small tiles, padded heads, split values and narrow operands: all that the cpu target does not ask for.
NARROW = Target(
    name="narrow",
    driver="none",
    schedule=Schedule.SERIAL,
    elements=("f64", "f32", "f16", "bf16"),
    rules=(TileRule(Tiling(block_m=16, block_n=8, block_dv=16)),),
    alignment=16,
    head_multiple=8,
)


def graph_of(dtype, strides=None, **options):
    graph = attncc.Graph(io_dtype=dtype)
    q, k = graph.tensor("q", (2, 4, "Sq", 12)), graph.tensor("k", (2, 2, "Skv", 12))
    v = graph.tensor("v", (2, 1, "Skv", 20))
    results = graph.sdpa(q, k, v, **{name: x(graph) if callable(x) else x for name, x in options.items()})
    graph.output(results.o, "o", strides=strides)
    graph.output(results.lse, "lse")
    return graph


def relative_bias(graph):
    table = graph.tensor("table", (4, 7))
    return lambda s, b, h, i, j: s + table[h, np.clip(i - j, -7, 6)]


OPTIONS = {
    "plain": {},
    "window": {"window": (9, 3), "align": "bottom_right", "scale": -0.4},
    "capped": {"bias": lambda graph: graph.tensor("bias", (2, 1, "Sq", "Skv")), "softcap": 1.5},
    "gather": {"score_mod": relative_bias, "mask": lambda graph: graph.tensor("mask", (1, "Skv"), dtype="bool")},
}


@pytest.mark.parametrize("target", [NARROW, "cpu"], ids=["narrow", "cpu"])
@pytest.mark.parametrize("dtype", ["f64", "f32", "bf16"])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.sampled(8)
def test_agrees_with_the_reference(target, dtype, options):
    graph = graph_of(dtype, **OPTIONS[options])
    for queries, keys in ((37, 21), (3, 0)):
        inputs = random_inputs(graph, {"Sq": queries, "Skv": keys})
        inputs["k"] = inputs["k"][:, ::-1, :, ::-1]
        measured = accuracy.check(graph, inputs, interpret(graph, target, inputs))
        assert all(x.passes for x in measured.values()), measured


def test_values_are_rounded_to_their_types():
    """Weights in bf16 give other bits than weights in f32."""
    graph = graph_of("bf16")
    inputs = random_inputs(graph, {"Sq": 16, "Skv": 8})
    wide = replace(attncc.targets.find_target("cpu"), rules=NARROW.rules)
    assert (interpret(graph, NARROW, inputs)["o"] != interpret(graph, wide, inputs)["o"]).any()


def test_outputs_have_the_declared_strides():
    graph = graph_of("f32", strides=(80, 20, 160, 1))
    inputs = random_inputs(graph, {"Sq": 5, "Skv": 9})
    outputs = interpret(graph, NARROW, inputs)
    assert outputs["o"].strides == (320, 80, 640, 4)
    assert accuracy.check(graph, inputs, outputs)["o"].passes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda inputs: inputs.pop("v"), "inputs lacks v"),
        (lambda inputs: inputs.update(v=inputs["v"][:, :, 1:]), r"v is float32 of shape \(2, 1, 8, 20\)"),
        (lambda inputs: inputs.update(v=inputs["v"].astype(float)), "v is float64 .* must be float32"),
    ],
)
def test_inputs_must_fit_the_graph(change, message):
    graph = graph_of("f32")
    inputs = random_inputs(graph, {"Sq": 5, "Skv": 9})
    change(inputs)
    with pytest.raises(attncc.Error, match=message):
        interpret(graph, NARROW, inputs)


def test_a_box_has_zeros_past_the_end_and_a_store_is_cut_there():
    source, storage = np.arange(1.0, 13).reshape(3, 4), np.full((4, 5), -1.0)
    with program() as kernel:
        with kernel.grid():
            box = load(kernel.tensor(source), (1, 2), (1, 0), (4, 4))
            store(box, kernel.tensor(storage[:3, :3], written=True), (0, 0), (0, 1))
        kernel.interpret()
    np.testing.assert_array_equal(storage, [[7, 11, 0, -1, -1], [8, 12, 0, -1, -1], [0, 0, 0, -1, -1], [-1] * 5])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: load(x, (3, 0), (0, 1), (2, 2)), r"the origin \(3, 0\) is outside its tensor, of shape \(3, 4\)"),
        (lambda x: load(x, (0, -1), (0, 1), (2, 2)), r"the origin \(0, -1\) is outside"),
        (lambda x: tile.GatherOp.build(x, indices(0, tile.IotaOp.build(1, 5))), "axis 1 has 4 .* from 0 to 4"),
        (lambda x: tile.GatherOp.build(x, indices(-1, 0)), "axis 0 has 3 elements; its indices run from -1 to -1"),
    ],
)
def test_what_is_out_of_range_is_reported(build, message):
    with program() as kernel:
        with kernel.grid():
            build(kernel.tensor(np.zeros((3, 4))))
        with pytest.raises(attncc.IRError, match=message):
            kernel.interpret()


def test_a_broken_promise_of_alignment_is_reported():
    with program() as kernel:
        with kernel.grid():
            kernel.tensor(np.zeros((3, 5), np.float32), alignment=16)
        with pytest.raises(attncc.IRError, match="t0 is not dense and aligned to 16 bytes"):
            kernel.interpret()
