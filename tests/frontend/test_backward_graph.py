"""The backward node of a graph: what it gives, what it refuses, and its text."""

import numpy as np
import pytest
from backward_cases import by_name, plain_case
from fuzz.options import small_case

import attncc
from attncc.accuracy import check, low_precision_baseline
from attncc.random_inputs import random_inputs


def declared(dtype="f16", **changed):
    g = attncc.Graph(io_dtype=dtype)
    shapes = {"d_o": (2, 4, 9, 6), "q": (2, 4, 9, 8), "k": (2, 2, 7, 8), "v": (2, 1, 7, 6), "o": (2, 4, 9, 6)}
    kinds = {name: (shape, None) for name, shape in shapes.items()} | {"lse": ((2, 4, 9), "f32")} | changed
    return g, [g.tensor(name, shape, dtype=dtype) for name, (shape, dtype) in kinds.items()]


def test_each_gradient_has_the_shape_and_type_of_its_input():
    g, main = declared()
    bias, sinks = g.tensor("bias", (9, 1), dtype="bf16"), g.tensor("sinks", (1, 4, 1, 1), dtype="f32")
    first, second, index = np.ones(5, np.float32), g.tensor("second", ()), g.tensor("index", (9,), dtype="i32")
    table, hidden = attncc.capture(first), attncc.capture(np.ones(7))
    gradients = g.sdpa_backward(
        *main,
        bias=bias,
        sinks=sinks,
        score_mod=lambda s, b, h, i, j: s + table[index[i]] * second[()] + table[j],
        mask_mod=lambda b, h, i, j: hidden[j] > 0,
    )
    assert [(x.shape, x.dtype) for x in by_name(gradients).values()] == [
        *((x.shape, x.dtype) for x in (*main[1:4], bias, sinks)),
        ((5,), "f32"),
        ((), "f16"),
    ]


def test_without_their_options_there_are_no_other_gradients():
    g, main = declared()
    gradients = g.sdpa_backward(*main, alibi=True, softcap=3.0)
    assert (gradients.dbias, gradients.dsinks, gradients.captures) == (None, None, [])
    with pytest.raises(attncc.Error, match="there is no result dscale"):
        _ = gradients.dscale


def test_nodes_read_a_backward_back():
    g, main = declared(d_lse=((2, 4, 9), "f32"))
    g.sdpa_backward(*main, name="back", causal=True)
    g.sdpa(*main[1:4], bias=g.tensor("late", (7,)))
    back, forward = attncc.Graph.from_mlir(g.to_mlir()).nodes
    assert [x.name for x in (back.d_o, back.o, back.lse, back.options["d_lse"])] == ["d_o", "o", "lse", "d_lse"]
    assert (back.name, back.options["causal"], forward.d_o) == ("back", True, None)
    assert back.options.keys() - forward.options.keys() == {"d_lse"}


@pytest.mark.parametrize("seed", range(6))
def test_text_round_trip(seed):
    text = small_case(seed, "backward").graph().to_mlir()
    assert attncc.Graph.from_mlir(text).to_mlir() == text


@pytest.mark.parametrize(
    ("changed", "options", "message"),
    [
        ({"dtype": "f8e4m3"}, {}, "the backward takes f64, f32, f16 or bf16"),
        ({"d_o": ((2, 4, 9, 8), None)}, {}, r"d_o has shape \(2, 4, 9, 8\); it must be \(2, 4, 9, 6\)"),
        ({"o": ((2, 4, 9, 6), "i32")}, {}, "o has type i32"),
        ({"lse": ((2, 4, 9), "f16")}, {}, "lse has type f16; it must be f32"),
        ({"d_lse": ((2, 4, 7), "f32")}, {}, "d_lse has shape"),
        ({"k": ((7, 8), None)}, {}, "k has shape"),
        ({}, {"dropout": 0.1}, "there is no seed"),
        ({}, {"out_dtype": "f32"}, "out_dtype was f32; it must be that of o, f16"),
        ({}, {"seq_len_q": [9, 3]}, "both sides or neither"),
    ],
)
def test_a_graph_refuses(changed, options, message):
    g, main = declared(**changed)
    before = g.to_mlir()
    with pytest.raises(attncc.Error, match=message):
        g.sdpa_backward(*main, **options)
    assert g.to_mlir() == before


@pytest.mark.parametrize(
    ("changed", "options", "message"),
    [
        ({"d_o": np.zeros((1, 2, 5, 4), np.float32)}, {}, r"d_out has shape \(1, 2, 5, 4\); it must be \(1, 2, 5, 3\)"),
        ({"o": None}, {}, "out was"),
        ({"lse": np.zeros((1, 2, 5), np.int32)}, {}, "lse has type i32"),
        ({"d_lse": np.zeros((1, 2), np.float32)}, {}, "d_lse has shape"),
        ({}, {"dropout": 0.5}, "the backward needs the forward's"),
        ({}, {"bias": np.zeros((3, 7), np.float32)}, "it must broadcast"),
        ({}, {"casual": True}, "did you mean causal"),
    ],
)
def test_a_call_refuses(changed, options, message):
    case = plain_case((1, 2, 5, 4), (1, 2, 7, 4), (1, 2, 7, 3))
    with pytest.raises(attncc.Error, match=message):
        case.backward(case.arrays | changed, **options)


def test_random_inputs_hold_the_results_of_the_forward():
    g, main = declared()
    g.output(g.sdpa_backward(*main, causal=True).dq, "dq")
    forward, qkv = declared()
    results = forward.sdpa(*qkv[1:4], causal=True)
    forward.output(results.o, "true_o")
    forward.output(results.lse, "true_lse")
    inputs = random_inputs(g)
    expected = attncc.reference(forward, **inputs)
    assert np.array_equal(inputs["o"], expected["true_o"].astype(np.float16))
    assert np.array_equal(inputs["lse"], expected["true_lse"].astype(np.float32))


def test_the_accuracy_rule_passes_rounding_and_fails_one_percent():
    case = plain_case(*[(1, 2, 60, 16)] * 3, "f16", "per-head", d_lse=True)
    graph = case.graph()
    rounded = low_precision_baseline(graph, case.arrays)
    assert all(x.passes for x in check(graph, case.arrays, rounded).values())
    assert not any(x.passes for x in check(graph, case.arrays, {n: 1.01 * x for n, x in rounded.items()}).values())
