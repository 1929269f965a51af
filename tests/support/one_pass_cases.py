"""Backwards that Hopper makes in one pass, with just enough keys: with deterministic=False, and in order."""

import numpy as np
from backward_cases import backward_of, everything_summed
from backward_cases import plain_case as ordered_case
from bounds_cases import mask_mod, stored
from option_cases import plain_case as forward_case

from attncc.core import dtypes


def plain_case(queries, keys, size, heads=(1, 1), **more):
    shapes = [(1, count, length, size) for count, length in zip(heads, (queries, keys), strict=True)]
    return ordered_case(*shapes, shapes[1], "bf16", **{"deterministic": False} | more)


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
    "head-96": lambda: plain_case(140, 1030, 96, heads=(3, 1), causal=True, align="bottom_right"),
    "head-192": lambda: plain_case(70, 520, 192),
    "head-256": lambda: plain_case(70, 520, 256),
    "narrow-boxes": lambda: transposed_boxes("bf16"),
    "wide-boxes": lambda: transposed_boxes("f32"),
    "packed-with-a-table": packed,
    "padding-under-low-scores": padding_under_low_scores,
    "grouped-window": lambda: plain_case(520, 520, 64, heads=(3, 1), window=(140, 0)),
    "dropout": lambda: plain_case(70, 260, 64, dropout=0.3, seed=5),
}


def in_order(*sizes, **options):
    return plain_case(*sizes, deterministic=None, **options)


def other_heads_of_v():
    return ordered_case((1, 4, 130, 64), (1, 1, 260, 64), (1, 2, 260, 64), "bf16", causal=True, align="bottom_right")


# Under these masks, blocks skip tiles, start late, end early or have no tile at all.
IN_ORDER = {
    "causal, grouped": lambda: in_order(400, 400, 64, heads=(6, 2), causal=True),
    "queries before the first key": lambda: in_order(500, 300, 32, causal=True, align="bottom_right"),
    "window": lambda: in_order(600, 600, 64, heads=(2, 1), window=(70, 3)),
    "keys before every window": lambda: in_order(130, 1100, 128, window=(300, 0), align="bottom_right"),
    "later blocks end later": lambda: in_order(520, 520, 64, mask_mod=mask_mod("i + j >= 500")),
    "sparse": lambda: in_order(520, 650, 64, heads=(2, 1), mask_mod=mask_mod("(i // 128 + j // 128) % 3 != 1")),
    "a mask by head": lambda: in_order(300, 400, 64, heads=(4, 2), mask_mod=mask_mod("j <= i + 100 * h - 150")),
    "packed": lambda: backward_of(stored("packed", [200, 0, 70, 300], [300, 50, 0, 260], "bf16", causal=True)),
    "paged": lambda: backward_of(stored(16, [150, 3], [400, 270], "bf16")),
    "other heads of v": other_heads_of_v,
    "head-96": lambda: in_order(140, 1030, 96, heads=(2, 2)),
    "head-192": lambda: in_order(140, 520, 192),
}
