"""The dropout generator: Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"), as hook code."""

from __future__ import annotations

from collections.abc import Sequence

from attncc.dialects.core.values import Val, apply, where

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10


def _halves(x: Val) -> list[Val]:
    return [x.to("i32"), (x >> 32).to("i32")]


def _philox(key: Sequence[Val], counter: Sequence[Val]) -> Sequence[Val]:
    for _ in range(ROUNDS):
        (low0, high0), (low1, high1) = (
            _halves(apply("arith.extui", word, element="i64") * multiplier)
            for word, multiplier in zip(counter[::2], MULTIPLIERS, strict=True)
        )
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [word + step for word, step in zip(key, KEY_STEPS, strict=True)]
    return counter


def draw(seed: Val, offset: Val, b: Val, h: Val, i: Val, j: Val) -> Val:
    """16 random bits for one score. The eight that one lane holds in an MMA accumulator share one Philox call."""
    b, h, i, j = (x.to("i32") for x in (b, h, i, j))
    head = _philox(_halves(seed), [*_halves(offset), b, h])
    words = _philox(head[:2], [j & ~9, i & ~8, *head[2:]])
    right, lower = (j & 8).ne(0), (i & 8).ne(0)
    word = where(lower, where(right, words[3], words[2]), where(right, words[1], words[0]))
    return where((j & 1).ne(0), word >> 16, word & 0xFFFF)
