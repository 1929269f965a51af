import math
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from mod_cases import EXPRESSIONS, operands, value_of

import attncc
from attncc.frontend.tracer import trace


def graph_of(queries=4, keys=4, heads=1, **options):
    g = attncc.Graph(io_dtype="f64")
    shapes = {"q": (1, heads, queries, 1), "k": (1, 1, keys, 1), "v": (1, 1, keys, 1)}
    g.output(g.sdpa(*(g.tensor(name, shape) for name, shape in shapes.items()), **options).lse, "lse")
    return g, {name: np.zeros(shape) for name, shape in shapes.items()}


def scores(function, count):
    """`function(i)` for each i: with one key, a row's lse is its score. The graph goes through its text."""
    g, inputs = graph_of(count, 1, score_mod=lambda s, b, h, i, j: function(i))
    return attncc.reference(attncc.Graph.from_mlir(g.to_mlir()), **inputs, **g.captured)["lse"][0, 0]


def traced(function, values):
    tables = {name: attncc.capture(x) for name, x in values.items()}
    return scores(lambda i: function({name: table[i] for name, table in tables.items()}), len(values["x"]))


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression_agrees_with_numpy(expression):
    values = operands()
    found = traced(lambda scalars: value_of(expression, scalars), values)
    np.testing.assert_allclose(found, value_of(expression, values).astype(np.float64), rtol=1e-13, atol=1e-15)


TORCH_EXPRESSIONS = [
    "torch.where(m > 0, x, y)", "torch.where(m > 0, x, -float('inf'))", "x.where(m > 0, y)", "x.masked_fill(m > 0, 2)",
    "torch.abs(m)", "x.abs()", "torch.clamp(x, min=-1, max=1)", "m.clamp(-2, 5)", "x.clamp(max=0.5)", "x.clamp_min(0)",
    "torch.minimum(x, y)", "x.maximum(y)", "torch.min(x, y)", "torch.max(m, n)", "torch.exp(x)", "x.exp2()",
    "x.abs().log()", "torch.log2(x.abs())", "torch.tanh(x)", "torch.sigmoid(x)", "x.abs().sqrt()", "x.abs().rsqrt()",
    "x.sin() * torch.cos(y)", "x.floor()", "torch.logical_and(m > 0, n > 0)", "(m > 0).logical_or(n > 0)",
    "torch.logical_not(m > 0)", "torch.full_like(x, -2.0)", "torch.zeros_like(m) + torch.ones_like(x)", "x.float()",
    "x.long()", "x.int()", "m.bool()", "x.to(torch.bfloat16)", "x.to(x.device)", "m.to(x.dtype) / 3", "x.to('cpu')",
    "x.to(device=x.device, dtype=torch.int32)", "m.new_ones((), dtype=torch.bool) & (m > 0)", "x.new_zeros(()) + y",
    "torch.div(m, 4, rounding_mode='floor')", "torch.div(m, 4, rounding_mode='trunc')", "torch.add(x, y, alpha=2)",
    "torch.pow(x, 2)", "torch.remainder(m, 4)", "torch.relu(x)", "torch.nn.functional.relu(x)", "torch.special.exp2(x)",
    "torch.nn.functional.softplus(x)", "m.ge(n)", "torch.tensor(0.5) * x", "x + torch.tensor(2)", "torch.tensor(3) - m",
    "torch.tensor(3) / x", "torch.tensor(7) // (m.abs() + 1)", "torch.tensor(7) % (m.abs() + 1)", "torch.tensor(3) < m",
    "torch.tensor(3) == m", "torch.tensor(True) & (m > 0)", "torch.tensor(False) | (m > 0)", "torch.tensor(2.0) ** x",
    "torch.tensor(1) << n.abs()", "torch.tensor(5) ^ m", "torch.tensor(1.0).double().where(m > 0, x)",
    "torch.where(m > 0, x, torch.tensor(-1.0))", "torch.arange(100.0)[m]", "torch.arange(99).view(9, 11)[n, 2]",
    "torch.arange(99).view(9, 11)[n][3] if m.ndim == 0 else torch.arange(99).view(9, 11)[n, 3]",
    "torch.arange(99).view(9, 11)[1, n]", "torch.nn.Parameter(torch.arange(9.0).bfloat16())[n]",
]  # fmt: skip


@pytest.mark.parametrize("expression", TORCH_EXPRESSIONS)
def test_expression_agrees_with_pytorch(expression):
    torch = pytest.importorskip("torch")
    values = {name: torch.from_numpy(x) for name, x in operands().items()}
    found = scores(lambda i: eval(expression, {"torch": torch}, {name: x[i] for name, x in values.items()}), 64)
    np.testing.assert_allclose(found, eval(expression, {"torch": torch}, values).detach().double(), rtol=1e-13)


def test_flex_attention_combinators():
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    either = flex.or_masks(lambda b, h, i, j: j == 0, lambda b, h, i, j: i - j < 2)
    g, inputs = graph_of(6, 6, mask_mod=flex.and_masks(either, lambda b, h, i, j: j <= i, flex.noop_mask))
    np.testing.assert_allclose(np.exp(attncc.reference(g, **inputs)["lse"][0, 0]), [1, 2, 3, 3, 3, 3])


def test_augmented_assignment_leaves_other_names_alone():
    def mod(i):
        total = i
        total += 1
        total *= 2.0
        return total - i

    assert scores(mod, 4).tolist() == [2, 3, 4, 5]


def test_augmented_assignment_to_a_pytorch_tensor():
    torch = pytest.importorskip("torch")

    def mod(i):
        total, keep = torch.ones(()), torch.tensor(True)
        total += i
        keep &= i > 0
        return total * keep

    assert scores(mod, 3).tolist() == [0, 2, 3]


def test_an_integer_to_a_negative_power_is_a_float_as_in_python():
    assert scores(lambda i: 2 ** -(i + 1), 3).tolist() == [0.5, 0.25, 0.125]
    assert scores(lambda i: 2 ** np.maximum(i * 80 - 10, 0), 2).tolist() == [1, 2.0**70]
    assert scores(lambda i: (i + 1) ** -1, 2).tolist() == [1, 0.5]
    assert scores(lambda i: (-1) ** (i - 2), 4).tolist() == [1, -1, 1, -1]


def test_a_cast_to_an_integer_is_defined_for_every_float():
    table = attncc.capture(np.array([np.nan, np.inf, -np.inf, 1e300, -2.9]))
    assert scores(lambda i: np.clip(table[i].astype(int), -9, 9), 5).tolist() == [0, 9, -9, 9, -2]


def test_indices_count_from_the_end():
    table = attncc.capture(np.array([10.0, 20, 30]))
    assert scores(lambda i: table[i - 3], 6).tolist() == [10, 20, 30, 10, 20, 30]


def test_ways_to_index():
    array = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    t, order, one = attncc.capture(array), attncc.capture(np.array([2, 0, 1], np.uint8)), attncc.capture(np.array(0.5))
    ways = [
        (lambda i: t[i, 1, -1], array[:, 1, -1]),
        (lambda i: t[i][np.int64(1)][-1], array[:, 1, -1]),
        (lambda i: t[:, 1][i, 2], array[:, 1, 2]),
        (lambda i: t[..., i][0, 1], array[0, 1, :3]),
        (lambda i: t[order[i], i, 0], array[[2, 0, 1], [0, 1, 2], 0]),
        (lambda i: one[()] * i + one, [0.5, 1, 1.5]),
        (lambda i: t[i, 0].sum(), array[:, 0].sum(1)),
        (lambda i: np.sum(t[i, 0] > 21), (array[:, 0] > 21).sum(1)),
        (lambda i: ((t[i, 0] - t[0, i]) ** 2).sum(axis=-1), ((array[:, 0] - array[0, :3]) ** 2).sum(1)),
        (lambda i: np.dot(t[i, 0], t[1, 1]) + t[i, 1] @ t[0, 0], array[:, 0] @ array[1, 1] + array[:, 1] @ array[0, 0]),
    ]
    for function, expected in ways:
        np.testing.assert_array_equal(scores(function, 3), expected)


def test_rows_of_pytorch_tensors():
    torch = pytest.importorskip("torch")
    a, w = torch.arange(12.0).view(3, 4), torch.tensor([1.0, -2, 3, 0])
    np.testing.assert_array_equal(scores(lambda i: torch.dot(a[i], w) + (w * a[i]).sum(dim=-1), 3), 2 * a @ w)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.uint8, np.int32, bool])
def test_captures_of_every_type_are_read_by_value(dtype):
    array = np.array([0, 1, 208]).astype(dtype)
    table = attncc.capture(array)
    np.testing.assert_array_equal(scores(lambda i: table[i] * 2.0, 3), array.astype(np.float64) * 2)


def test_a_capture_is_one_input_and_is_read_at_each_run():
    array = np.zeros(4)
    g, inputs = graph_of(4, 1, score_mod=lambda s, b, h, i, j: attncc.capture(array)[i] + attncc.capture(array)[0])
    assert list(g.captured) == ["capture0"]
    array[:] = [1, 2, 3, 4]
    assert attncc.reference(g, **inputs)["lse"].ravel().tolist() == [2, 3, 4, 5]
    assert attncc.reference(g, **inputs, capture0=np.ones(4))["lse"].ravel().tolist() == [2, 2, 2, 2]
    with pytest.raises(attncc.ArgumentError, match="needs the input capture0"):
        attncc.reference(attncc.Graph.from_mlir(g.to_mlir()), **inputs)


def test_structure_tells_constants_apart_and_functions_not():
    def structure(c):
        return trace("score_mod", lambda s, b, h, i, j: s + i * c, "f32").structure

    assert structure(math.nan) == structure(float("nan"))
    assert len({structure(c) for c in (0, 0.0, -0.0, 1, 1.0, -1, -2, 1 + 2**-52, 1)}) == 8


def test_shared_values_are_recorded_once():
    def doubling(s, b, h, i, j):
        for _ in range(200):
            s = s + s
        return s

    assert graph_of(score_mod=doubling)[0].to_mlir().count("arith.addf") == 200


def test_ops_point_at_the_line_and_column_that_made_them():
    text = graph_of(score_mod=lambda s, b, h, i, j: 1 + np.tanh(s))[0].to_mlir()
    alias = re.search(r"math.tanh .* loc\((#\w+)\)", text)[1]
    file, line, column = re.search(rf'{alias} = loc\("(.*)":(\d+):(\d+)\)', text).groups()
    assert file == Path(__file__).name
    assert Path(__file__).read_text().splitlines()[int(line) - 1][int(column) - 1 :].startswith("np.tanh(s)")


TABLE = np.arange(4.0)
CAPTURED = attncc.capture(np.zeros((4, 4)))


@pytest.mark.parametrize(
    ("mod", "advice"),
    [
        (lambda s, b, h, i, j: s if i > j else 0.0, "np.where"),
        (lambda s, b, h, i, j: (i > j) and (j > 0), "& | ~"),
        (lambda s, b, h, i, j: 0 < i < 3, "a < b < c"),
        (lambda s, b, h, i, j: max(s, 0), "np.maximum"),
        (lambda s, b, h, i, j: np.max(s, 0), "np.maximum"),
        (lambda s, b, h, i, j: math.tanh(s), "np.tanh"),
        (lambda s, b, h, i, j: int(s), ".astype(int)"),
        (lambda s, b, h, i, j: np.float32(i), ".astype("),
        (lambda s, b, h, i, j: s + TABLE[i], "attncc.capture(array)[i]"),
        (lambda s, b, h, i, j: s + TABLE.reshape(2, 2)[i, j], "attncc.capture(array)[i]"),
        (lambda s, b, h, i, j: s + TABLE, "attncc.capture(array)"),
        (lambda s, b, h, i, j: s + [1, 2][h], "attncc.capture(array)"),
        (lambda s, b, h, i, j: s + {0: 1}[h], "attncc.capture(array)"),
        (lambda s, b, h, i, j: np.arcsin(s), "calls arcsin"),
        (lambda s, b, h, i, j: np.cumsum(s), "calls cumsum"),
        (lambda s, b, h, i, j: s.softmax(), "uses .softmax"),
        (lambda s, b, h, i, j: np.add(s, 1, dtype=np.float16), "calls add with arguments"),
        (lambda s, b, h, i, j: np.round(s, 2), "calls round with arguments"),
        (lambda s, b, h, i, j: s.item(), ".item()"),
        (lambda s, b, h, i, j: s * len(attncc.capture(np.ones((2, 3)))[b]), "write .shape[0]"),
        (lambda s, b, h, i, j: s & 1, "float in a bit operation"),
        (lambda s, b, h, i, j: s + "1", "computes with '1'"),
        (lambda s, b, h, i, j: s + 1j, "computes with 1j"),
        (lambda s, b, h, i, j: i + 2**64, "65 bits"),
        (lambda s, b, h, i, j: s.astype(np.complex64), "casts to complex64"),
        (lambda s, b, h, i, j: CAPTURED[i / 2, j], "divide with //"),
        (lambda s, b, h, i, j: CAPTURED[i, j, 0], "3 indices"),
        (lambda s, b, h, i, j: CAPTURED[i, 1:3], "as an index"),
        (lambda s, b, h, i, j: s + CAPTURED, "index every axis"),
        (lambda s, b, h, i, j: s + CAPTURED[i], "never summed"),
        (lambda s, b, h, i, j: CAPTURED, "returned <captured"),
        (lambda s, b, h, i, j: sum(s * n for n in range(9999)), "more than"),
        (lambda s, b, h, i, j: None, "returned None"),
        (lambda b, h, i, j: i, "must take (score, b, h, i, j)"),
    ],
)
def test_refusals_name_the_line_and_the_way_to_write_it(mod, advice):
    with pytest.raises(attncc.TraceError) as refusal:
        graph_of(score_mod=mod)
    assert str(refusal.value).startswith(f"{__file__}:{mod.__code__.co_firstlineno}:")
    assert advice in str(refusal.value)


def test_refusals_from_pytorch():
    torch = pytest.importorskip("torch")
    for function, message in ((torch.tensor, "makes a tensor of a traced value"), (torch.erf, "calls erf")):
        with pytest.raises(attncc.TraceError, match=f"test_tracer.py.*{message}"):
            graph_of(score_mod=lambda s, b, h, i, j, f=function: f(s))


def test_other_refusals():
    with pytest.raises(attncc.TraceError, match="must return a bool"):
        graph_of(mask_mod=lambda b, h, i, j: i - j)
    with pytest.raises(attncc.ArgumentTypeError, match="score_mod was int"):
        graph_of(score_mod=3)
    with pytest.raises(attncc.TraceError, match="only inside a mod"):
        CAPTURED[0, 0]
    with pytest.raises(attncc.ArgumentTypeError, match="capture was given list"):
        attncc.capture([1, 2])
    with pytest.raises(attncc.ArgumentTypeError, match="int16"):
        attncc.capture(np.zeros(2, np.int16))
    kept = []
    graph_of(score_mod=lambda s, b, h, i, j: kept.append(s) or s)
    with pytest.raises(attncc.TraceError, match="another call"):
        graph_of(score_mod=lambda s, b, h, i, j: s + kept[0])
