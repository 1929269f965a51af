"""A few small graphs that the runtime's tests share, so that each is compiled once."""

from dataclasses import replace
from functools import cache

import numpy as np

import attncc
from attncc.accuracy import check
from attncc.targets import find_target

D = 8


def symbolic_graph(dtype="f32"):
    """Any sizes and strides."""
    g = attncc.Graph("symbolic", io_dtype=dtype)
    q = g.tensor("q", ("B", "Hq", "Sq", D), uid=1)
    k, v = (g.tensor(name, ("B", "Hk", "Skv", D), uid=uid) for uid, name in ((2, "k"), (3, "v")))
    r = g.sdpa(q, k, v, causal=True)
    g.output(r.o, "o", uid=4)
    g.output(r.lse, "lse", uid=5)
    return g


def static_graph():
    """Fixed strides, an output with gaps, a captured array and options that are tensors."""
    g = attncc.Graph("static", io_dtype="f32")
    q, k, v = (g.tensor(name, (2, 3, 5, D), uid=uid) for uid, name in enumerate("qkv", 1))
    gain = attncc.capture(np.array([0.5, 1, 2], np.float32))
    options = {"scale": g.tensor("scale", (1,)), "softcap": g.tensor("softcap", (1,))}
    options |= {"window": (g.tensor("left", (1,), dtype="i32"), 2), "align": g.tensor("align", (1,), dtype="i32")}
    r = g.sdpa(q, k, v, score_mod=lambda s, b, h, i, j: s * gain[h], **options)
    g.output(r.o, "o", uid=4, strides=(3 * 16, 16, 2 * 3 * 16, 1))
    return g


def many_buffers_graph(dtype, count):
    """Its mod reads `count` captured arrays, and no two of them can change places unnoticed."""
    g = attncc.Graph("many", io_dtype=dtype)
    q, k, v = (g.tensor(name, (1, 2, 16, D)) for name in "qkv")
    tables = [attncc.capture(x) for x in np.random.default_rng(0).standard_normal((count, 2), np.float32)]

    def score_mod(s, b, h, i, j):
        gain = sum(table[h] * ((n + 1) / count) for n, table in enumerate(tables))
        return s + gain * (j / 16)

    g.output(g.sdpa(q, k, v, score_mod=score_mod).o, "o")
    return g


@cache
def symbolic_kernel():
    return attncc.compile(symbolic_graph(), lazy=True)


@cache
def spilling_kernel():
    """So few push constants that two set-up kernels write the rest to the workspace."""
    return attncc.compile(symbolic_graph(), replace(find_target("cpu"), max_constants=16), lazy=True)


def qkv(batch=2, heads=4, kv_heads=2, queries=5, keys=7):
    rng, kv = np.random.default_rng(0), (batch, kv_heads, keys, D)
    shapes = {"q": (batch, heads, queries, D), "k": kv, "v": kv}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def poisoned_outputs(inputs):
    shape = inputs["q"].shape
    return {"o": np.full(shape, np.nan, np.float32), "lse": np.full(shape[:3], np.nan, np.float32)}


def misaligned(x, pad=1):
    """The same values at an odd address, in rows that are `pad` bytes too long."""
    row = x.shape[-1] * x.itemsize + pad
    strides = [row * int(np.prod(x.shape[axis + 1 : -1])) for axis in range(x.ndim - 1)] + [x.itemsize]
    copy = np.ndarray(x.shape, x.dtype, np.zeros(x.size // x.shape[-1] * row + 1, np.uint8), 1, strides)
    copy[...] = x
    return copy


def assert_accurate(graph, inputs, outputs):
    measured = check(graph, inputs, outputs)
    assert all(x.passes for x in measured.values()), measured


class Foreign:
    """An array of a library that attncc knows only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
