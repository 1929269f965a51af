"""Graphs of several nodes. Each case takes a graph and a function that declares an input, and gives its outputs."""

import numpy as np

import attncc
from attncc.accuracy import check
from attncc.random_inputs import random_inputs, symbols_of

DIMS = {"B": 2, "H": 3, "Sq": 37, "Skv": 70}
Q, KV = ("B", "H", "Sq", 32), ("B", "H", "Skv", 32)


def qkv(t, q=Q, k=KV, v=KV):
    return t("q", q), t("k", k), t("v", v)


def plain(g, t):
    q, k, v = qkv(t)
    return {"o": g.matmul(g.softmax(g.matmul(q, g.transpose(k)) / 32**0.5), v)}


def biased_and_masked(g, t):
    q, k, v = qkv(t)
    s = 3 * np.tanh(((q * 0.25) @ g.transpose(k / 2) + t("bias", ("H", 1, "Skv"))) / 3)
    keep = (t("i", ("Sq", 1), "i32") > t("j", ("Skv",), "i32")) & g.transpose(t("mask", ("Skv", "Sq"), "bool"))
    return {"o": g.softmax(np.where(keep, s, -np.inf)) @ v}


def added_mask_and_casts(g, t):
    q, k, v = qkv(t)
    hidden = t("query_document", ("B", 1, "Sq", 1), "i64") != t("key_document", ("B", 1, 1, "Skv"), "i64")
    s = (q.astype("f32") @ g.transpose(k).astype("f32")) * 0.2 + np.where(hidden, -np.inf, 0.0)
    return {"o": g.softmax(s).astype(v.dtype) @ v}


def shared_and_transposed_keys(g, t):
    q, k, v = qkv(t, k=(1, 32, "Skv"), v=("B", 1, "Skv", 24))
    return {"o": g.transpose(g.softmax((q * t("gain", ("H", 1, 1))) @ k * 0.1) @ v)}


def one_head(g, t):
    q, k, v = qkv(t, ("Sq", 20), ("Skv", 20), ("Skv", 7))
    return {"o": g.softmax(q @ g.transpose(k) * 0.2) @ v}


def mixed_types(g, t):
    q, k, v = qkv(t)
    return {"o": g.softmax(q @ g.transpose(k) * 0.2 + t("bias", ("Sq", "Skv"), "f32")) @ v}


def weights_wanted(g, t):
    q, k, v = qkv(t)
    p = g.softmax(np.where(t("i", ("Sq", 1), "i32") > t("j", ("Skv",), "i32"), q @ g.transpose(k) * 0.2, -np.inf))
    return {"o": p @ v, "p": p}


def five_axes(g, t):
    q, k, v = qkv(t, ("B", 2, "H", "Sq", 16), ("B", 2, 1, "Skv", 16), (2, 1, "Skv", 16))
    return {"o": g.softmax(q @ g.transpose(k) * 0.2) @ v}


def layer(g, t):
    x = t("x", ("B", 1, "Sq", 40))
    q, k, v = (x @ t(name, ("H", 40, 16)) * 0.15 for name in ("wq", "wk", "wv"))
    r = g.sdpa(q, k, v, causal=True)
    return {"y": r.o @ t("wo", (16, 40)) + x, "heads": r.o, "likelihood": np.exp(-r.lse)}


def results_as_options(g, t):
    q, k, v = qkv(t)
    first = g.sdpa(q, k, v)
    table, keep = np.sin(t("table", ("H", "Skv"))), t("noise", ("Sq", "Skv")) > -1
    second = g.sdpa(
        first.o,
        k,
        v,
        bias=g.transpose(t("bias", ("Skv", "Sq"))),
        mask=keep,
        scale=first.amax_s * 0.2,
        sinks=t("sinks", ("H",)) + 1,
        score_mod=lambda s, b, h, i, j: s + table[h, j] * first.lse[b, h, i] / 4,
    )
    return {"o": second.o}


def transposes(g, t):
    x = t("x", ("B", "Sq", "Skv"))
    y = abs(x)
    return {"x.T": g.transpose(x), "y": y, "y.T": g.transpose(y), "z.T": g.transpose(g.transpose(x) @ y)}


def integers_and_bools(g, t):
    a, b, c = t("a", ("Sq", 1), "i32") - 3, t("b", ("Skv",), "u8"), t("c", ("Sq", "Skv"), "i64")
    return {"quotient": a // b + c % 3, "wrapped": b * 100, "same": (a == c) | (b > 5), "power": 2.0**a}


def few_axes(g, t):
    number, row = t("number", ()) * 2, t("row", ("Skv",))
    return {"twice": number, "weights": g.softmax(row * number), "narrow": (row * 500).astype("f8e4m3")}


def wide_matmul(g, t):
    a, b = t("a", (2, 1, 140, 150)), t("b", (2, 150, 135))
    return {"ab": a @ b, "aa": a @ g.transpose(a), "column": a @ t("c", (150, 1))}


FUSED = [plain, biased_and_masked, added_mask_and_casts, shared_and_transposed_keys, one_head, mixed_types]
UNFUSED = [weights_wanted, five_axes, transposes, integers_and_bools, few_axes, wide_matmul]
CHAINED = [layer, results_as_options]


def build(case, dtype, sizes=None):
    """`sizes` stand in for the symbols."""
    g = attncc.Graph(case.__name__, io_dtype=dtype)

    def declare(name, shape, dtype=None):
        return g.tensor(name, [(sizes or {}).get(size, size) for size in shape], dtype=dtype)

    for name, result in case(g, declare).items():
        g.output(result, name)
    return g


def assert_right(g, run, dims=DIMS, seed=0):
    inputs = random_inputs(g, {name: dims[name] for name in symbols_of(g)}, seed)
    measured = check(g, inputs, run(inputs))
    assert all(x.passes for x in measured.values()), measured
