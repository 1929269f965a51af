"""The dropout mask, from Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from attncc.testing.scalar_ops import Array

_LOW = 0xFFFFFFFF


def philox(key: Sequence[Any], counter: Sequence[Any]) -> list[Array]:
    """Four 32-bit words from two of key and four of counter. Each may be an array; all are held in uint64."""
    words: list[Array] = [np.asarray(x).astype(np.uint64) for x in (*key, *counter)]
    k0, k1, c0, c1, c2, c3 = words
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & _LOW, (p0 >> 32) ^ c3 ^ k1, p0 & _LOW
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return [c0, c1, c2, c3]


def draws(seed: int, offset: int, b: Array, h: Array, i: Array, j: Array) -> Array:
    """16 random bits for each score."""
    u = philox((seed & _LOW, seed >> 32 & _LOW), (offset & _LOW, offset >> 32 & _LOW, b, h))
    w = philox(u[:2], (j & ~9, i & ~8, u[2], u[3]))
    return np.choose((j >> 3 & 1) + 2 * (i >> 3 & 1), w).astype(np.int64) >> 16 * (j & 1) & 0xFFFF


def threshold(dropout: float) -> int:
    """The least 16-bit draw that is not dropped."""
    return math.floor(dropout * 65536 + 0.5)
