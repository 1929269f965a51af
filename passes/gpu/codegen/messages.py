"""Lowers `sched.send` and `sched.receive` to lists of words. What all lanes of a row hold alike is sent once.

A fragment goes column by column, which is the order of an MMA's operand registers, so none has to be moved.
"""

from __future__ import annotations

from collections.abc import Sequence

from attncc.dialects.core.values import Val

from .fragments import Fragment, is_sub_word
from .walker import Walker


def _by_kind(values: Sequence[Val]) -> tuple[list[Val], list[Val]]:
    """The values that differ along a row, and the others."""
    return [x for x in values if x.shape[1:] > (1,)], [x for x in values if x.shape[1:] <= (1,)]


def send(walker: Walker, values: Sequence[Val]) -> None:
    def words(kind: Sequence[Val]) -> list[Val]:
        return [word for x in kind for column in zip(*walker.whole(x).rows, strict=True) for word in column]

    walker.thread.send(*map(words, _by_kind(values)))


def receive(walker: Walker, values: Sequence[Val]) -> list[Fragment]:
    def types(x: Val) -> list[str]:
        rows, columns = walker.extent(x)
        return ["i32" if is_sub_word(x.element) else x.element] * (rows * columns)

    kinds, found = _by_kind(values), dict[Val, Fragment]()
    received = walker.thread.receive(*([type for x in kind for type in types(x)] for kind in kinds))
    for kind, words in zip(kinds, received, strict=True):
        for x in kind:
            rows, columns = walker.extent(x)
            found[x] = Fragment([words[row : rows * columns : rows] for row in range(rows)])
            words = words[rows * columns :]
            if str(x.type) == "i1":  # the vote shows ptxas that a branch on it cannot diverge
                found[x] = Fragment.of(walker.thread.any_lane(found[x].scalar))
    return [found[x] for x in values]
