"""The reference against the formula written as loops, and the accuracy rule against planted errors."""

import math

import numpy as np
import pytest

import attncc
from attncc.accuracy import check, low_precision_baseline, measure
from attncc.random_inputs import random_inputs
from attncc.testing import reference


def build(shape=(2, 6, 5, 7), heads=(2, 3), dtype="f64", tensors=None, **options):
    batch, query_heads, queries, keys = shape
    g = attncc.Graph(io_dtype=dtype)
    q = g.tensor("q", (batch, query_heads, queries, 8))
    k, v = g.tensor("k", (batch, heads[0], keys, 8)), g.tensor("v", (batch, heads[1], keys, 3))
    given = {name: g.tensor(name, shape, dtype=dtype) for name, (shape, dtype) in (tensors or {}).items()}
    if "left" in given:
        given["window"] = given.pop("left"), given.pop("right")
    r = g.sdpa(q, k, v, **options, **given)
    g.output(r.o, "o")
    g.output(r.lse, "lse")
    return g


def by_loops(q, k, v, scale=8**-0.5, bias=0.0, mask=True, softcap=None, score_mod=None, mask_mod=None, causal=False,
             window=(None, None), align="top_left"):  # fmt: skip
    heads, queries, keys = q.shape[1], q.shape[2], k.shape[2]
    bias, mask = (np.broadcast_to(x, (*q.shape[:3], keys)) for x in (bias, mask))
    left, right = (math.inf if bound is None else bound for bound in window)
    out, lse = np.zeros((*q.shape[:3], v.shape[3])), np.full(q.shape[:3], -np.inf)
    for b, h, i in np.ndindex(lse.shape):
        p, weights = i + (keys - queries) * (align == "bottom_right"), np.zeros(keys)
        for j in range(keys):
            s = q[b, h, i] @ k[b, h // (heads // k.shape[1]), j] * scale + bias[b, h, i, j]
            s = softcap * math.tanh(s / softcap) if softcap else s
            s = score_mod(s, b, h, i, j) if score_mod else s
            keep = p - left <= j <= p + (0 if causal else right) and mask[b, h, i, j]
            weights[j] = math.exp(s) if keep and (not mask_mod or mask_mod(b, h, i, j)) else 0
        if weights.any():
            out[b, h, i] = weights / weights.sum() @ v[b, h // (heads // v.shape[1])]
            lse[b, h, i] = math.log(weights.sum())
    return {"o": out, "lse": lse}


def assert_same(found, expected):
    for name in ("o", "lse"):
        assert found[name].dtype == np.float64
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("shape", [(2, 6, 5, 7), (1, 6, 37, 4), (0, 6, 2, 2), (1, 6, 0, 3), (1, 6, 3, 0)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.0},
        {"scale": -0.3, "causal": True},
        {"causal": True, "align": "bottom_right", "window": (2, 3)},
        {"window": (0, 0)},
        {"window": (None, 1), "align": "bottom_right"},
        {
            "softcap": 0.7,
            "score_mod": lambda s, b, h, i, j: s * (h + 1) - abs(i - j) / (b + 2),
            "mask_mod": lambda b, h, i, j: (j - i - h) % 3 != b,
            "align": "bottom_right",
        },
    ],
)
def test_reference_follows_the_formula(shape, options, monkeypatch):
    monkeypatch.setattr(reference.formula, "_BLOCK_ELEMENTS", 130)
    g = build(shape, tensors={"bias": ((shape[0], 1, 1, shape[3]), "f64"), "mask": (shape[1:], "bool")}, **options)
    inputs = random_inputs(g)
    assert_same(attncc.reference(g, **inputs), by_loops(**inputs, **options))


def test_options_may_be_tensors():
    kinds = {"scale": "f64", "softcap": "f32", "left": "i32", "right": "i64", "align": "i32"}
    g = build(tensors={name: ((1,), dtype) for name, dtype in kinds.items()})
    inputs = {name: x for name, x in random_inputs(g).items() if name in "qkv"}
    values = {"scale": 0.4, "softcap": 0.0, "left": 1, "right": -1, "align": 1}
    expected = by_loops(**inputs, scale=0.4, window=(1, None), align="bottom_right")
    assert_same(attncc.reference(g, **inputs, **{name: np.array([x]) for name, x in values.items()}), expected)
    for name, bad in (("softcap", -1.0), ("left", -2), ("align", 2)):
        with pytest.raises(attncc.ArgumentError, match=str(bad)):
            attncc.reference(g, **inputs, **values | {name: bad})


def test_scores_that_are_not_ordinary():
    g = build((1, 1, 4, 3), (1, 1), tensors={"bias": ((4, 3), "f64"), "mask": ((4, 3), "bool")})
    inputs = random_inputs(g)
    inputs["bias"][:] = [[-np.inf] * 3, [np.finfo(np.float64).min] * 3, [0, np.nan, 0], [np.nan, 0, -np.inf]]
    inputs["mask"][:] = True
    inputs["mask"][3, 0] = False
    found, v = attncc.reference(g, **inputs), inputs["v"][0, 0]
    np.testing.assert_allclose(found["o"][0, 0], [np.zeros(3), v.mean(0), np.full(3, np.nan), v[1]])
    assert found["lse"][0, 0, 0] == -np.inf and np.isnan(found["lse"][0, 0, 2])


def test_reference_agrees_with_pytorch_and_takes_its_tensors():
    torch = pytest.importorskip("torch")
    g = build(heads=(2, 2), dtype="bf16", causal=True)
    inputs = {name: torch.from_numpy(x.astype(np.float32)).bfloat16() for name, x in random_inputs(g).items()}
    doubles = [x.double() for x in inputs.values()]
    expected = torch.nn.functional.scaled_dot_product_attention(*doubles, is_causal=True, enable_gqa=True)
    np.testing.assert_allclose(attncc.reference(g, **inputs)["o"], expected, atol=1e-13)


def test_bad_inputs_are_refused():
    g = build(("B", 6, "Sq", "Skv"), ("Hk", 3))
    inputs = random_inputs(g, {"B": 2, "Sq": 3, "Skv": 4, "Hk": 2})
    changes = {
        "has no input w": {"w": 1},
        "v has shape \\(2, 3, 5, 3\\); it must be \\(2, 3, 4, 3\\)": {"v": np.zeros((2, 3, 5, 3))},
        "k has 4 heads": {"k": np.zeros((2, 4, 4, 8))},
        "q has type int64": {"q": np.zeros((2, 6, 3, 8), np.int64)},
        "q was list": {"q": [1]},
    }
    for message, change in changes.items():
        with pytest.raises(attncc.Error, match=message):
            attncc.reference(g, **inputs | change)
    with pytest.raises(attncc.ArgumentError, match="dimension Sq needs a size"):
        random_inputs(g, {"B": 2})


def test_random_inputs_are_seeded_and_have_the_graphs_strides():
    g = attncc.Graph(io_dtype="f16")
    g.tensor("reversed", (3, 4), strides=(-10, 2))
    g.tensor("broadcast", (3, 4), strides=(0, 1))
    g.tensor("mixed", ("N", 2, 4), strides=("row", 8, 1))
    g.tensor("free", ("N", 2), dtype="i32")
    first, again, other = (random_inputs(g, {"N": 3}, seed) for seed in (0, 0, 1))
    assert [x.strides for x in first.values()] == [(-20, 4), (0, 2), (32, 16, 2), (8, 4)]
    assert all((first[name] == again[name]).all() and (first[name] != other[name]).any() for name in first)


@pytest.mark.parametrize(
    ("dtype", "options", "least", "most"),
    [("f64", {}, 1e-6, 1e-4), ("f32", {}, 1e-6, 1e-4), ("f32", {"mma_dtype": "tf32"}, 3e-4, 1e-2),
     ("f16", {}, 3e-4, 1e-2), ("bf16", {}, 3e-3, 5e-2)],
)  # fmt: skip
def test_the_allowed_error_follows_the_types(dtype, options, least, most):
    g = build(dtype=dtype, score_mod=lambda s, b, h, i, j: np.tanh(s) + 0.1 * j, **options)
    inputs = random_inputs(g)
    measured = check(g, inputs, low_precision_baseline(g, inputs))
    assert all(x.passes for x in measured.values())
    assert least < measured["o"].allowed < most


@pytest.mark.parametrize(
    ("name", "place", "change"),
    [("o", (1, 5, 6, 2), 1e-3), ("o", (0, 0, 3, 0), np.nan), ("o", (0, 0, 0, 0), np.inf), ("lse", (0, 0, 0), np.nan)],
)
def test_one_wrong_element_fails(name, place, change):
    g = build((2, 6, 7, 5), dtype="f32", causal=True, align="bottom_right")
    inputs = random_inputs(g)
    outputs = low_precision_baseline(g, inputs)
    outputs[name][place] += change
    assert {key for key, x in check(g, inputs, outputs).items() if not x.passes} == {name}


@pytest.mark.parametrize(("true", "passes"), [(66300.0, True), (-66300.0, False), (65000.0, False)])
def test_an_infinity_is_right_only_where_the_true_value_rounds_to_it(true, passes):
    found = np.array([np.inf, 1], np.float16)
    assert measure(found, np.array([true, 1]), found).passes == passes
