"""Locations in the user's source. Recording a site is cheap; its line and column are computed on demand."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import NamedTuple

from iree.compiler import ir

_NOT_THE_USERS = (
    "attncc.api.", "attncc.frontend.", "contextlib", "numpy.", "torch._tensor", "torch.overrides",
    "torch.nn.functional", "torch.utils._device", "torch.autograd.function",
)  # fmt: skip
_LOADS_LITERAL = ("LOAD_CONST", "LOAD_SMALL_INT")
_TAKES_OPERANDS = ("BINARY_", "COMPARE_OP", "CALL")


class SourceSite(NamedTuple):
    code: CodeType
    instruction: int

    def position(self) -> tuple[str, int, int]:
        """The file, line and column, counted from 1."""
        line, _, column, _ = next(islice(self.code.co_positions(), self.instruction // 2, None))
        file = self.code.co_filename.encode(errors="backslashreplace").decode()
        return file, line or self.code.co_firstlineno, (column or 0) + 1

    def location(self) -> ir.Location:
        return ir.Location.file(*self.position())

    def __str__(self) -> str:
        return ":".join(map(str, self.position()))


@lru_cache(maxsize=4096)
def literals_at(site: SourceSite) -> frozenset[object]:
    """The numbers that the source spells out as operands of the operator or call at `site`.

    In `i - j + 1 < w`, that is 1 for the addition and nothing for the comparison.
    """
    wanted = next(islice(site.code.co_positions(), site.instruction // 2, None))
    pending: list[tuple[tuple[int, int], object]] = []
    for instruction in dis.get_instructions(site.code):
        line, _, column, _ = span = tuple(instruction.positions or (None,) * 4)
        start = (line or 0, column or 0)
        if instruction.opname in _LOADS_LITERAL and isinstance(instruction.argval, int | float):
            pending.append((start, instruction.argval))
        elif instruction.opname.startswith(_TAKES_OPERANDS):
            if span == wanted:
                return frozenset(number for where, number in pending if where >= start)
            pending = [(where, number) for where, number in pending if where < start]
    return frozenset()


def user_site() -> SourceSite:
    """The innermost call that is outside this package and the dispatchers of NumPy and PyTorch."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return SourceSite(frame.f_code, frame.f_lasti)
