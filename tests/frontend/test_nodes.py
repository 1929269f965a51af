"""Graphs of several nodes: building them, fusing attention, the unfused kernels, and composite attention."""

import runpy
from pathlib import Path

import node_cases as cases
import numpy as np
import option_cases
import pytest
import torch
from fuzz.options import small_case
from node_cases import CHAINED, DIMS, FUSED, UNFUSED, assert_right, build

import attncc
from attncc.compiler import pipeline
from attncc.dialects.core.types import ir_context
from attncc.dialects.tile import KernelOp
from attncc.interpreter import interpret
from attncc.random_inputs import random_inputs
from attncc.simulator import simulate
from attncc.targets import find_target


def name_of(x):
    return getattr(x, "__name__", None)


def kernels_of(g):
    text, target = g.to_mlir(), find_target("cpu")
    variant = pipeline.variants_of(text, target)[0]
    with ir_context():
        module = pipeline.lower(text, target, variant, "tile")
        return [kernel.name.rstrip("0123456789") for kernel in KernelOp.all_in(module.operation)]


def on_cpu(g):
    kernel = attncc.compile(g, lazy=True)
    return lambda inputs: kernel(**inputs)


def test_the_reference_agrees_with_pytorch():
    g = build(cases.biased_and_masked, "f64")
    inputs = random_inputs(g, DIMS)
    q, k, v, bias, i, j, mask = (torch.from_numpy(inputs[x]) for x in ("q", "k", "v", "bias", "i", "j", "mask"))
    s = (3 * torch.tanh((q @ k.mT / 8 + bias) / 3)).masked_fill(~((i > j) & mask.T), -torch.inf)
    assert s.isinf().all(-1).any(), "some row must be empty"
    expected = s.softmax(-1).nan_to_num(0) @ v
    np.testing.assert_allclose(attncc.reference(g, **inputs)["o"], expected, rtol=0, atol=1e-14)


def test_the_reference_computes_with_integers_as_numpy_does():
    g = build(cases.integers_and_bools, "f32")
    inputs = random_inputs(g, DIMS)
    with np.errstate(divide="ignore"):
        expected = cases.integers_and_bools(None, lambda name, *_: inputs[name])
    for name, found in attncc.reference(g, **inputs).items():
        np.testing.assert_array_equal(found, expected[name], strict=True)


@pytest.mark.parametrize("case", FUSED + UNFUSED + CHAINED, ids=name_of)
def test_each_case_survives_its_text_and_is_right_in_tiles(case):
    text = build(case, "f16").to_mlir()
    g = attncc.Graph.from_mlir(text)
    assert g.to_mlir() == text
    assert_right(g, lambda inputs: interpret(g, "cuda:sm_90a", inputs))


@pytest.mark.parametrize(
    ("case", "dtype", "sizes"),
    [
        (cases.biased_and_masked, "bf16", DIMS),
        (cases.shared_and_transposed_keys, "f64", DIMS),
        (cases.few_axes, "f16", None),
        (cases.wide_matmul, "f8e4m3", None),
    ],
    ids=name_of,
)
@pytest.mark.sampled(2)
def test_on_the_cpu(case, dtype, sizes):
    g = build(case, dtype, sizes)
    assert_right(g, on_cpu(g))


@pytest.mark.parametrize(
    ("case", "target"),
    [
        (cases.five_axes, "cuda:sm_90a"),
        (cases.integers_and_bools, "rocm:gfx942"),
        (cases.transposes, "vulkan:intel-xe2"),
    ],
    ids=name_of,
)
@pytest.mark.sampled(1)
def test_in_the_simulator(case, target):
    g = build(case, "f16")
    assert_right(g, lambda inputs: simulate(g, target, inputs), DIMS | {"B": 1, "H": 1})


def test_a_saved_kernel_takes_any_sizes(tmp_path):
    g = build(lambda g, t: {"y": g.softmax(g.transpose(t("x", ("B", "Sq", "Skv")))) @ t("w", ("Sq", "Skv"))}, "f32")
    attncc.compile(g, lazy=True).save(tmp_path / "k.attn")
    kernel = attncc.load(tmp_path / "k.attn")
    for sizes in ((2, 65, 33), (1, 1, 1), (2, 0, 5), (2, 5, 0), (0, 3, 3)):
        assert_right(g, lambda inputs: kernel(**inputs), dict(zip(("B", "Sq", "Skv"), sizes, strict=True)))


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (cases.biased_and_masked, "summarise classify list forward"),
        (cases.added_mask_and_casts, "summarise classify list forward"),
        (cases.shared_and_transposed_keys, "pointwise forward"),
        (cases.one_head, "forward"),
        (cases.transposes, "pointwise matmul copy copy"),
    ],
    ids=name_of,
)
def test_kernels(case, kernels):
    assert kernels_of(build(case, "bf16", DIMS | {"Sq": 600, "Skv": 600})) == kernels.split()


def test_only_an_unfused_workspace_holds_the_scores():
    length = 8192

    def workspace(case):
        sizes = {"B": 1, "H": 1, "Sq": length, "Skv": length}
        return attncc.compile(build(case, "bf16", sizes), lazy=True).workspace_size

    def composite(g, t):
        return {"o": g.sdpa(*cases.qkv(t), implementation="composite").o}

    assert workspace(cases.plain) == 0
    assert workspace(cases.biased_and_masked) < length**2 // 100
    assert workspace(composite) > 4 * length**2


def test_an_unused_node_is_not_computed():
    def case(g, t):
        outputs = cases.weights_wanted(g, t)
        outputs["p"] * 2
        return {"o": outputs["o"]}

    assert kernels_of(build(case, "f32", DIMS)) == ["forward"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.sampled(2)
def test_composite_with_every_option(seed):
    case = small_case(seed, "forward", target="cuda:sm_80", without=("lengths",))
    case.options["implementation"] = "composite"
    case.assert_right(interpret(case.graph(), "cuda:sm_80", case.arrays))


def test_composite_in_one_call():
    case = option_cases.nan_past_the_lengths(16)
    case.options |= {"causal": True, "align": "bottom_right", "dropout": 0.2, "seed": 3, "implementation": "composite"}
    case.assert_right(case.attention())
    assert kernels_of(case.graph()) == ["scores", "softmax", "forward"]


@pytest.mark.parametrize("dtype", ["bf16", "f8e4m3"])
@pytest.mark.sampled(1)
def test_composite_in_the_simulator(dtype):
    case = option_cases.plain_case((1, 1, 40, 64), (1, 1, 70, 64), (1, 1, 70, 64), dtype, implementation="composite")
    case.outputs = ("o",)
    case.assert_right(simulate(case.graph(), "cuda:sm_90a", case.arrays))


def test_composite_refuses_cumulative_lengths():
    with pytest.raises(attncc.Error, match="'composite' does not take cu_seq_len_q"):
        option_cases.empty_sequences().attention(implementation="composite")


def test_types_of_results():
    g = attncc.Graph(io_dtype="bf16")
    t = {name: g.tensor(name, (2, 2), dtype=name) for name in ("f16", "bf16", "f8e4m3", "i32", "u8", "bool")}
    results = {
        "f16": [t["f16"] * 2, t["f16"] + t["i32"], t["f8e4m3"] @ t["f16"], t["i32"].half(), t["bf16"].to(t["f16"])],
        "bf16": [t["i32"] / 2, np.where(t["bool"], 0.0, 1), g.softmax(t["f8e4m3"]), torch.tanh(t["bf16"])],
        "f32": [t["f16"] + t["bf16"], t["f16"] * attncc.capture(np.ones(2, np.float32))],
        "f64": [t["f16"].astype(float)],
        "i32": [t["i32"] + t["u8"], t["f16"].astype(np.int32)],
        "i64": [t["bool"] + 1],
        "bool": [t["f16"] < 1, t["i32"] == t["u8"], ~t["bool"]],
    }
    assert {name: {x.dtype for x in found} for name, found in results.items()} == {name: {name} for name in results}


def test_nodes_read_back():
    g = attncc.Graph.from_mlir(build(cases.layer, "f32").to_mlir())
    assert [node.kind for node in g.nodes[5:]] == ["pointwise", "sdpa", "matmul"] + ["pointwise"] * 3
    product, scaled, attention = g.nodes[0], g.nodes[1], g.nodes[6]
    assert [x.name for x in product.inputs] == ["x", "wq"] and "arith.mulf" in scaled.options["body"]
    assert attention.q.shape == scaled.result.shape == ("B", "H", "Sq", 16) and attention.options["causal"]


def test_a_refusal_leaves_the_graph_as_it_was():
    g = attncc.Graph()
    x, row, whole = g.tensor("x", (2, "S")), g.tensor("row", (3,)), g.tensor("whole", (1,), dtype="i32")
    q, stranger = g.tensor("q", (1, 1, 4, 8)), attncc.Graph().tensor("x", (2, "S"))
    lengths, positive = whole + 1, x > 0
    before = g.to_mlir()
    attempts = {
        r"\(2, 'S'\) and \(3,\) do not broadcast": lambda: x + row,
        "b must have S rows": lambda: x @ x,
        "must have at least 2 axes": lambda: g.transpose(row),
        "x has type i32; it must be a float": lambda: g.softmax(whole),
        "b was ndarray": lambda: g.matmul(x, np.ones((2, 2))),
        "an operand of add was Tensor.*this graph": lambda: x + stranger,
        "attncc.capture": lambda: np.ones(3) * row,
        "sum was called on a graph's tensor": lambda: x.sum(),
        "max was called on a graph's tensor": lambda: x.max(-1),
        "uses a float in a bit operation": lambda: x & 1,
        "computes with 'a'": lambda: x + "a",
        "the type given to astype was 'f17'": lambda: x.astype("f17"),
        "only inside a mod": lambda: x[0],
        "write np.where": lambda: bool(positive),
        "seq_len_q must be one of the graph's inputs": lambda: g.sdpa(q, q, q, seq_len_q=lengths, seq_len_kv=whole),
    }
    for message, attempt in attempts.items():
        with pytest.raises(attncc.Error, match=message):
            attempt()
    assert x in [row, 1, None, x] and x != row
    assert g.to_mlir() == before


def test_a_gpu_refuses_f64():
    with pytest.raises(attncc.Error, match="has a tensor of type f64; cuda:sm_80 takes"):
        attncc.compile(build(cases.plain, "f64"), "cuda:sm_80", lazy=True)


def test_too_many_rows_are_refused():
    g = attncc.Graph()
    g.output(g.tensor("a", ("N", 1, 1)) + g.tensor("b", ("N", 1)), "sum")
    ones = np.broadcast_to(np.float32(1), (2**16, 1, 1))
    with pytest.raises(attncc.Error, match="fewer than 2\\^31 rows"):
        attncc.compile(g, lazy=True)(a=ones, b=ones[:, 0])


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/spelled_out.py"))["main"]()
    assert "largest error" in capsys.readouterr().out
