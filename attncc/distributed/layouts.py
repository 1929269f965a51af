"""Which tokens each rank holds. Of 8 tokens on 2 ranks:

contiguous    0 1 2 3 | 4 5 6 7
zigzag        0 1 6 7 | 2 3 4 5        an early chunk with a late one, so causal work is the same on every rank
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from attncc.core.errors import ArgumentError

LAYOUTS = ("contiguous", "zigzag")


class TokenSpan(NamedTuple):
    """Tokens `start` to `stop` of the whole sequence, which their rank stores from `local_start` on."""

    start: int
    stop: int
    local_start: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def positions(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def local(self) -> slice:
        return slice(self.local_start, self.local_start + self.size)

    def within(self, start: int, stop: int) -> TokenSpan:
        start = max(start, self.start)
        return TokenSpan(start, max(min(stop, self.stop), start), self.local_start + start - self.start)


def check_layout(layout: object) -> None:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ArgumentError(f"layout was {layout!r:.60}; it must be {' or '.join(map(repr, LAYOUTS))}")


def split(layout: str, length: int, ranks: int) -> list[list[TokenSpan]]:
    """Splits `length` tokens as evenly as possible, and returns each rank's spans."""
    count = ranks if layout == "contiguous" else 2 * ranks
    chunks = list(pairwise(n * length // count for n in range(count + 1)))
    if layout == "contiguous":
        return [[TokenSpan(*chunk, 0)] for chunk in chunks]
    return [
        [TokenSpan(a, d, 0)] if b == c else [TokenSpan(a, b, 0), TokenSpan(c, d, b - a)]
        for (a, b), (c, d) in zip(chunks[:ranks], chunks[::-1], strict=False)
    ]


def spans_of(name: str, layout: str, lengths: Sequence[int]) -> list[list[TokenSpan]]:
    """Each rank's spans, given how many tokens of the tensor `name` each holds."""
    if layout == "contiguous":
        return [[TokenSpan(*chunk, 0)] for chunk in pairwise(accumulate(lengths, initial=0))]
    spans = split(layout, sum(lengths), len(lengths))
    if (expected := [sum(span.size for span in each) for each in spans]) != list(lengths):
        raise ArgumentError(
            f"the ranks hold {list(lengths)} tokens of {name}; in the layout {layout!r} it must be {expected}, "
            "as attncc.distributed.shard deals them"
        )
    return spans
