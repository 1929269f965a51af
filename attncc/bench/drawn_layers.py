"""Layers drawn from a seed, to find the shapes and options that fall off a performance cliff."""

from __future__ import annotations

import math
import random
from dataclasses import replace
from typing import Any, NamedTuple

from .layers import Layer
from .storage import Packed
from .workloads import log_uniform


class Size(NamedTuple):
    """How large a target's layers are."""

    dtypes: tuple[str, ...]
    longest: int  # sequence
    operations: float  # of a forward: enough to hide the host's time
    most_elements: int  # of q


FULL, SMALL = Size(("bf16", "bf16", "f16"), 16_384, 4e11, 1 << 27), Size(("f32",), 2048, 4e9, 1 << 21)
_HEADS = ((32, 32), (40, 40), (72, 72), (80, 80), (96, 96), (112, 112), (160, 160), (192, 128), (192, 192), (512, 512))
_USUAL_HEADS = ((64, 64), (64, 64), (128, 128), (128, 128), (128, 128), (256, 256))


def drawn(size: Size, seed: int, number: int) -> Layer:
    """Layer `number` of a seed is the same however many are drawn."""
    rng = random.Random(f"layer {seed} {number}")
    dim, value_dim = rng.choice(rng.choice((_HEADS, _USUAL_HEADS)))
    group = rng.choice((1, 1, 1, 2, 3, 4, 4, 5, 7, 8, 16))
    heads = group * max(1, rng.choice((4, 8, 12, 16, 32)) // group)

    def length() -> int:
        """A backward's check takes every score of a GQA group, which bounds it. Long ones are likelier."""
        most = int(size.longest / math.sqrt(max(1, group / 2)))
        n = max(log_uniform(rng, size.longest // 128, most) for _ in range(2))
        return rng.choice((n, 1 << n.bit_length() - 1))

    keys, causal, packed = length(), rng.random() < 0.65, rng.random() < 0.25
    queries = length() if not (causal or packed) and rng.random() < 0.4 else keys
    options: dict[str, Any] = {"name": f"layer-{seed}-{number}", "group": group, "value_dim": value_dim}
    options["window"] = log_uniform(rng, keys // 16 + 1, keys) if causal and rng.random() < 0.3 else None
    options |= {"sinks": rng.random() < 0.15, "softcap": 30.0 if rng.random() < 0.15 else None}
    options |= {"shortest": max(1, keys // rng.choice((2, 64)))} if packed else {"order": rng.choice(("BHSD", "BSHD"))}
    one = (Packed if packed else Layer)(rng.choice(size.dtypes), 1, heads, queries, keys, dim, causal, **options)
    batch = min(size.operations // one.operations, size.most_elements // (heads * max(queries, keys) * dim))
    return replace(one, batch=max(1, int(batch)))
