"""Inputs beyond the range in which some matrix unit is accurate, each as a graph and its inputs."""

import numpy as np
from option_cases import plain_case

import attncc
from attncc.core import dtypes
from attncc.random_inputs import random_inputs


def _times(factor):
    def change(q, k):
        q *= factor
        k *= factor

    return change


def _cancelling(q, k):
    """Every score stays small."""
    q[..., :2], k[..., :2] = (192, 192), (192, -192)


def _far_below_zero(q, k):
    q[..., 0], k[..., 0] = 192, -192


def _one_late_query(q, k):
    q[:, -1, -1, 0], k[..., 0] = 448, 16


# How q and k are changed, and the options. A tuple stands for a tensor that holds its number.
LARGE_SCORES = {
    "large": (_times(18), {}),
    "cancelling": (_cancelling, {}),
    "far-below-zero": (_far_below_zero, {"causal": True, "align": "bottom_right"}),
    "one-late-query": (_one_late_query, {}),
    "descales-in-tensors": (_times(1), {"descale_q": (18.0,), "descale_k": (-18.0,)}),
    "capped": (_cancelling, {"softcap": 30.0}),
    "mod-by-head": (_times(1), {"score_mod": lambda s, b, h, i, j: s * (1 + 300 * h) - abs(i - j)}),
    "mod-by-key": (_times(1), {"score_mod": lambda s, b, h, i, j: s * (300 + j)}),
    "composite": (_cancelling, {"implementation": "composite"}),
}


def large_scores(name, heads, queries, keys, d_v=128):
    """In fp8, whose sums have 14 bits on Hopper."""
    (change, options), graph = LARGE_SCORES[name], attncc.Graph(io_dtype="f8e4m3")
    numbers = {name: x[0] for name, x in options.items() if isinstance(x, tuple)}
    q, k = graph.tensor("q", (1, heads, queries, 128)), graph.tensor("k", (1, 1, keys, 128))
    options = options | {name: graph.tensor(name, (1,), dtype="f32") for name in numbers}
    graph.output(graph.sdpa(q, k, graph.tensor("v", (1, 1, keys, d_v)), out_dtype="bf16", **options).o, "o")
    inputs = random_inputs(graph)
    wide = [inputs[name].astype(np.float32) for name in "qk"]
    change(*wide)
    for name, x in (numbers | dict(zip("qk", wide, strict=True))).items():
        inputs[name][...] = x
    return graph, inputs


def ordinary_fp8(heads, queries, keys, size, **options):
    graph = attncc.Graph(io_dtype="f8e4m3")
    tensors = (graph.tensor(name, (1, heads, n, size)) for name, n in zip("qkv", (queries, keys, keys), strict=True))
    graph.output(graph.sdpa(*tensors, out_dtype="bf16", **options).o, "o")
    return graph, random_inputs(graph)


def extreme_f32(name):
    """Infinities, or numbers that are nearer to infinity than to any tf32. Each leaves most results finite."""
    case, largest = plain_case(*[(1, 1, 20, 32)] * 3), np.finfo(np.float32).max
    q, k, v = (case.arrays[x][0, 0] for x in "qkv")
    if name == "infinite-keys":
        q[:, 3], k[[2, 11], 3] = -abs(q[:, 3]), np.inf
        q[0, 3] = -1  # its low part is 0
    elif name == "infinite-query":
        q[5, 3], k[:, 3] = -np.inf, abs(k[:, 3])
    elif name == "infinite-values":
        v[4, 1], v[7, 2] = np.inf, -np.inf
    elif name == "largest-keys":
        q[:, 3], k[:, 3] = 2.0**-110 * q[:, 3], largest * np.sign(k[:, 3])
    else:
        q[:] *= 4
        v[4, 1] = -largest
    return case.graph(), case.arrays


EXTREME_F32 = ("infinite-keys", "infinite-query", "infinite-values", "largest-keys", "largest-value")


def scaled(dtype, queries=20, **powers):
    """Each named tensor is multiplied by that power of two."""
    case = plain_case((1, 2, queries, 32), (1, 1, 40, 32), (1, 1, 40, 32), dtype)
    for name in powers.keys() & case.arrays.keys():
        case.arrays[name] = np.ldexp(case.arrays[name].astype(np.float64), powers[name]).astype(dtypes.NUMPY[dtype])
    return case


def assert_close_however_small(case, found, tolerance):
    """Relative to each output's largest value."""
    for name, exact in attncc.reference(case.graph(), **case.arrays).items():
        assert np.abs(found[name].astype(np.float64) - exact).max() <= tolerance * np.abs(exact).max(), name
