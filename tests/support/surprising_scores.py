"""Scores whose maximum turns up late, or where a kernel that skips the search for it would not expect it."""

import numpy as np
from option_cases import plain_case, score_mod

KEYS = 1100
_KEY = np.arange(KEYS)
BIASES = {
    "climbing": 0.06 * _KEY,
    "falling": -0.06 * _KEY,
    "a-step-within-the-slack": np.where(_KEY > 300, 7.5, 0),
    "a-spike-that-overflows": np.where(_KEY == 700, 200, 0),
    "a-spike-that-cannot-be-folded": np.where(_KEY % 400 == 300, 3000, 0),
    "far-below-zero": np.full(KEYS, -85),
    "hidden-at-first": np.where(_KEY < 500, -np.inf, -30),
    "a-sink-and-a-long-tail": np.where(_KEY == 0, 9, 0),
    "flat-then-a-faint-tail": np.where(_KEY < 128, 0, -7),
}


def biased(name, dtype, **options):
    """Every third row has the bias, so its neighbours meet no surprise."""
    case = plain_case((1, 1, 70, 128), *[(1, 1, KEYS, 128)] * 2, dtype, **options)
    case.add("bias", np.where(np.arange(70)[:, None] % 3 == 0, BIASES[name], 0).astype(np.float32))
    case.outputs = ("o",)  # with lse, fp8 would be multiplied as f16
    if dtype.startswith("f8"):
        case.options["out_dtype"] = "bf16"
    return case


def in_the_products(name, **options):
    """The same scores without a bias, from the first column of q and k."""
    case = plain_case((1, 1, 70, 128), *[(1, 1, KEYS, 128)] * 2, "f16", scale=0.125, **options)
    case.arrays["q"][..., 0], case.arrays["k"][..., 0] = 8 * (np.arange(70) % 3 == 0), BIASES[name]
    case.outputs = ("o",)
    return case


def alibi(queries, keys, size, **options):
    """The first head's slope is so gentle that every tile counts."""
    shapes = (1, 2, queries, size), *[(1, 2, keys, size)] * 2
    return plain_case(*shapes, "f16", score_mod=score_mod("s - (0.001 + 0.3 * h) * abs(i - j)"), **options)
