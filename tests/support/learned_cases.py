"""Learned mods of each kind whose gradient a GPU reduces in registers, and Toeplitz reads of each type."""

import numpy as np
from backward_cases import plain_case
from option_cases import score_mod

from attncc.core import dtypes

QUERIES, KEYS, HEADS = 150, 270, 2
T5 = "np.where(n < 8, n, np.minimum(8 + (np.log(np.maximum(n, 1).astype(np.float32) / 8) * 4).astype(int), 15))"

# The shapes and types of the tensors that each mod reads, and the mod.
KINDS = {
    "scalar": ([((), "f32")], "s * capture0[()]"),
    "head": ([((HEADS,), "bf16")], "-np.logaddexp(capture0[h] - s, 0)"),
    "token": ([((1, HEADS, KEYS), "f32")], "s + capture0[b, h, i] - 0.5 * capture0[b, h, j]"),
    "runs-of-tokens": ([((KEYS // 8 + 1, 2), "f32")], "s * capture0[i // 8, 0] * capture0[j // 50, 1]"),
    "relative": ([((HEADS, QUERIES + KEYS), "f32")], f"s + capture0[h, i - j + {KEYS}]"),
    "clamped": ([((41, HEADS), "f16")], "s + capture0[np.clip(i - j, -20, 20) + 20, h]"),
    "buckets": ([((16, HEADS), "f32")], f"s * capture0[(lambda n: {T5})(abs(i - j)), h]"),
    "segments": ([((3, 2), "f32")], "s * capture0[np.minimum(i // 70, 2), (i // 100 == j // 100).astype(int)]"),
    "two-tables": (
        [((KEYS,), "f32"), ((7, 5), "f32")],
        "s + capture0[abs(j - i)] * np.log1p(abs(i - j).astype(np.float32)) + capture1[i % 7, j % 5]",
    ),
}


def learned_case(kind, dtype="bf16", size=64, **options):
    reads, body = KINDS[kind]
    rng, shapes = np.random.default_rng(0), [(1, HEADS, QUERIES, size), *[(1, 1, KEYS, size)] * 2]
    tables = [np.array(rng.uniform(0.4, 1.2, shape), dtypes.NUMPY[type]) for shape, type in reads]
    arrays = {f"capture{n}": table for n, table in enumerate(tables)}
    return plain_case(*shapes, dtype, arrays=arrays, score_mod=score_mod(body), **options)


# Each function that has a quick form on a GPU: a mod whose factor magnifies an absolute error, or meets an edge.
FUNCTIONS = {
    "log1p": "1000 * np.log1p(s / 1000) + np.log1p(s * s)",
    "expm1": "1000 * np.expm1(s / 1000) - np.expm1(s / 4)",
    "log": "s + np.log(1 + s * s) + (i - j) * np.log(capture0[h] / 1000 + 0.999)",
    "power": "(s * s + 1) ** capture0[h] / 4 + (capture0[h] / 1000 + 0.998) ** abs(i - j)",
    "quotient": "s / capture0[h] + np.exp(s + 87.5 - abs(s)) / (1 + np.exp(s + 87.5 - abs(s)))",
    "sine": "100 * np.sin(s / 100) + capture0[h] * np.cos(3 * s)",
    "large-angle": "s + np.sin((i * j * 13).astype(np.float32)) * capture0[h] + np.cos((i * j).astype(np.float32))",
    "remainder": "s + (capture0[h] * (i - j).astype(np.float32) ** 3) % 3 + np.fmod(i.astype(np.float32), capture0[h])",
    "softplus": "np.logaddexp(s, capture0[h]) - np.logaddexp(-8 * s, 0)",
}
KINDS |= {name: ([((HEADS,), "f32")], body) for name, body in FUNCTIONS.items()}
