"""Backwards that Hopper makes in one pass: with deterministic=False, and just enough keys."""

import numpy as np
from backward_cases import backward_of, everything_summed
from backward_cases import plain_case as ordered_case
from option_cases import plain_case as forward_case

from attncc.core import dtypes


def plain_case(queries, keys, size, heads=(1, 1), **more):
    shapes = [(1, count, length, size) for count, length in zip(heads, (queries, keys), strict=True)]
    return ordered_case(*shapes, shapes[1], "bf16", deterministic=False, **more)


def transposed_boxes(dtype):
    rng = np.random.default_rng(0)
    bias, mask = rng.standard_normal((72, 272)).astype(dtypes.NUMPY[dtype]), rng.random((72, 272)) < 0.8
    return plain_case(72, 272, 128, arrays={"bias": bias, "mask": mask})


def packed():
    case = everything_summed("f16", packed=True)
    case.options["deterministic"] = False
    return case


def padding_under_low_scores():
    """A key past the length scores 0, so its weight overflows where every real score is far below that."""
    case = forward_case((1, 1, 70, 64), (1, 1, 260, 64), (1, 1, 260, 64), "bf16", deterministic=False)
    case.arrays["q"][..., 0], case.arrays["k"][..., 0] = 32, -32
    return backward_of(case)


ONE_PASS = {
    "head-64": lambda: plain_case(150, 260, 64, heads=(2, 1), causal=True, align="bottom_right"),
    "head-128": lambda: plain_case(70, 1030, 128),
    "head-256": lambda: plain_case(70, 520, 256),
    "narrow-boxes": lambda: transposed_boxes("bf16"),
    "wide-boxes": lambda: transposed_boxes("f32"),
    "packed-with-a-table": packed,
    "padding-under-low-scores": padding_under_low_scores,
    "dropout": lambda: plain_case(70, 260, 64, dropout=0.3, seed=5),
}
