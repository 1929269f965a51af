"""What each rank computes at each step. Every rank derives the whole schedule locally, without communication.

At the step of distance n, rank r holds the keys of rank r - n. Each pair of a query span and a key span is a block.
A block is trimmed to the rows and columns that the causal or sliding-window band reaches, and the band becomes the
block's own `window`. With queries 4-7, keys 0-3 and window (2, 0):

        0 1 2 3
    4   . . x x        queries 4-5, keys 2-3, window (0, 2)
    5   . . . x
    6   . . . .
    7   . . . .
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from attncc.core.variant import MAX_DIM

from .layouts import TokenSpan, spans_of

UNBOUNDED = 4 * MAX_DIM  # still beyond any key after a block's offset is taken off


class KeyBand(NamedTuple):
    """Query i sees the keys from i + first to i + last."""

    first: int = -UNBOUNDED
    last: int = UNBOUNDED


class ScoreBlock(NamedTuple):
    queries: TokenSpan
    keys: TokenSpan
    window: tuple[int, int]


class RingStep(NamedTuple):
    distance: int
    blocks: tuple[ScoreBlock, ...]


def _visible_part(queries: TokenSpan, keys: TokenSpan, band: KeyBand) -> ScoreBlock | None:
    queries = queries.within(keys.start - band.last, keys.stop - band.first)
    keys = keys.within(queries.start + band.first, queries.stop + band.last)
    if not queries.size or not keys.size:
        return None
    shift = queries.start - keys.start
    return ScoreBlock(queries, keys, (-band.first - shift, band.last + shift))


@lru_cache(maxsize=64)
def steps_of(
    rank: int, layout: str, len_q: tuple[int, ...], len_kv: tuple[int, ...], band: KeyBand
) -> tuple[RingStep, ...]:
    """Skips each distance at which no rank has a visible block. The first step is always at distance 0."""
    queries, keys, ranks = spans_of("q", layout, len_q), spans_of("k", layout, len_kv), len(len_q)

    def blocks(rank: int, distance: int) -> tuple[ScoreBlock, ...]:
        parts = (_visible_part(q, k, band) for q in queries[rank] for k in keys[(rank - distance) % ranks])
        return tuple(part for part in parts if part)

    used = (n for n in range(ranks) if not n or any(blocks(other, n) for other in range(ranks)))
    return tuple(RingStep(distance, blocks(rank, distance)) for distance in used)
