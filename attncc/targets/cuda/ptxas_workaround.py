"""Keeps ptxas from fusing two signed minima or maxima into Hopper's and Blackwell's three-input VIMNMX3.

ptxas 12.8 to 13.3, and the JIT of their drivers, drop a negation when they fuse (pytorch/pytorch#190973):

    neg.s32 n, b;  max.s32 x, a, n;  max.s32 z, x, c;        becomes        VIMNMX3 z, a, b, c

LLVM builds such chains from combined comparisons, and ptxas infers negations that are not in the PTX. So the fix
edits the final PTX and breaks the chain: it adds an opaque zero to the inner result.
"""

from __future__ import annotations

import re
from collections import defaultdict

_INSTRUCTION = re.compile(r"^\t(?:@\S+ )?(\w+)(\.\S+)\s+(%\w+),([^;]*);", re.MULTILINE)


def fusable(ptx: str) -> list[re.Match[str]]:
    """The signed min and max instructions whose result goes to another of their kind, or to a compare and select."""
    instructions, users = list(_INSTRUCTION.finditer(ptx)), defaultdict(list)
    for instruction in instructions:
        for register in re.findall(r"%\w+", instruction[4]):
            users[register].append(instruction)

    def uses(result: str) -> set[str]:
        copies = [result]
        for register in copies:
            copies += [x[3] for x in users[register] if x[1] == "mov" and x[3] not in copies]
        return {x[1] for register in copies for x in users[register]}

    extremes = (x for x in instructions if x[1] in ("min", "max") and x[2] in (".s16", ".s32"))
    return [x for x in extremes if x[1] in (found := uses(x[3])) or {"setp", "selp"} <= found]


def keep_apart(ptx: str) -> str:
    inner = {x.start() for x in fusable(ptx)}
    return _INSTRUCTION.sub(lambda x: x[0] + _plus_zero(x[3], x[2][2:]) if x.start() in inner else x[0], ptx)


def _plus_zero(register: str, bits: str) -> str:
    """Grids are 1-D, so %ctaid.y is 0."""
    return f" {{ .reg .b{bits} zero; mov.u{bits} zero, %ctaid.y; add.s{bits} {register}, {register}, zero; }}"
