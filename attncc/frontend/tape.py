"""What a mod computes, as a list of scalar instructions in plain Python.

`attncc.attention` traces on every call and keys its cache on the tape, so nothing here touches MLIR.

    lambda s, b, h, i, j: s + (j - i)        5: arith.subi   i64 (4, 3)
                                             6: arith.sitofp f64 (5,)
    0 to 4: the arguments                    7: arith.addf   f64 (0, 6)
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import attrgetter

from attncc.core.errors import TraceError
from attncc.dialects.graph import MAX_MOD_OPS

from .source_sites import SourceSite, user_site

BOOL, INT, REAL = "i1", "i64", "f64"
ARGUMENT, CONSTANT, READ, DETACH = "argument", "arith.constant", "attn.read", "attn.detach"
# Precision annotations on a float. They emit no op unless the rounding is observable.
SINGLE = "single"  # it has type f32, and is rounded to f32 if it feeds a comparison, rounding or integer
DOUBLE = "double"  # it was made f64 on purpose, so what is computed from it stays f64
SEED = "seed"  # the gradient that a user's backward is given, taken to be 1
ELEMENT = "element"  # an argument of pointwise code: unlike an index, it may be negative


@dataclass(slots=True, eq=False)
class Expr:
    """`detail` is an argument's name, a constant (a float in hex), a predicate, a source's number, or a TIE."""

    number: int
    op: str
    element: str
    operands: tuple[Expr, ...]
    detail: Hashable
    site: SourceSite | None

    @property
    def argument(self) -> str:
        """The name of the mod's argument that this is, if it is one."""
        return str(self.detail) if self.op == ARGUMENT else ""


@dataclass(slots=True, eq=False)
class Tape:
    """`dtypes` and `device` are what `.dtype` and `.device` answer, in the terms of the caller's array library."""

    option: str
    dtypes: dict[str, object]
    device: object
    nodes: dict[Hashable, Expr]  # the arguments first; keyed by content, which gives CSE
    sources: list[object] = field(default_factory=list)  # the tensors and arrays that are read
    site: SourceSite | None = None  # of the user's expression that is being recorded
    runtime_slots: int = 0  # how many more of the mod's Python numbers may become launch arguments
    accumulator: str = "f32"  # the score's type
    for_torch: bool = False  # types promote by PyTorch's rules, and not by NumPy's
    uses: set[bool] = field(default_factory=set)  # `for_torch`, for each library whose functions or arrays it uses
    notes: int = 0  # how many of the nodes are SINGLE annotations
    records_gradients: Callable[[], bool] | None = None  # `torch.is_grad_enabled`, while a score_mod is traced
    no_backward: str | None = None  # why the mod has no backward, if it has none

    def source_number(self, source: object) -> int:
        for number, known in enumerate(self.sources):
            if known is source:
                return number
        self.sources.append(source)
        return len(self.sources) - 1


_NUMBER = attrgetter("number")
RECORDING: ContextVar[Tape | None] = ContextVar("tape", default=None)


def current_tape() -> Tape:
    tape = RECORDING.get()
    if tape is None:
        raise refusal("tensors can be indexed, and traced values computed with, only inside a mod")
    return tape


def record(op: str, element: str, *operands: Expr, detail: Hashable = None) -> Expr:
    tape = RECORDING.get() or current_tape()
    key = (op, element, detail, *map(_NUMBER, operands))
    node = tape.nodes.get(key)
    if node is None:
        if len(tape.nodes) - tape.notes >= MAX_MOD_OPS:
            raise refusal(f"has more than {MAX_MOD_OPS} operations; put long tables in an array and index that")
        node = tape.nodes[key] = Expr(len(tape.nodes), op, element, operands, detail, tape.site)
        tape.notes += op == SINGLE
    return node


def needed_by(nodes: Mapping[Hashable, Expr], result: Expr) -> list[Expr]:
    """What `result` depends on, in order."""
    needed = {result}
    for node in reversed(list(nodes.values())):
        if node in needed:
            needed.update(node.operands)
    return [node for node in nodes.values() if node in needed]


def refusal(message: str) -> TraceError:
    tape = RECORDING.get()
    return TraceError(f"{user_site()}: {f'{tape.option} ' if tape else ''}{message}")
