"""Traces a score mod or mask mod: runs it on symbolic values, and records what it computes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any
from weakref import WeakSet

from attncc.core import dtypes
from attncc.core.errors import ArgumentTypeError, TraceError
from attncc.runtime.arrays import is_torch

from .gradient_rules import following_autograd
from .numbers import MAX_VALUES, as_source, is_symbolic_number
from .promotion import ELEMENT_OF, TYPES, Typed, convert, rounded, type_of
from .scalars import promote
from .tape import ARGUMENT, BOOL, ELEMENT, INT, READ, REAL, RECORDING, Expr, Tape, current_tape, needed_by, record
from .traced import Traced, TracedRow, as_term

_INDICES = dict.fromkeys("bhij", INT)
_TAKES = {"score_mod": {"score": REAL} | _INDICES, "mask_mod": _INDICES}
_ARGUMENTS: dict[str, dict[Hashable, Expr]] = {
    option: {name: Expr(n, ARGUMENT, element, (), name, None) for n, (name, element) in enumerate(takes.items())}
    for option, takes in _TAKES.items()
}
_FOREIGN: WeakSet[CodeType] = WeakSet()  # mods last seen to use NumPy with a PyTorch q, or the reverse


@dataclass(frozen=True, slots=True)
class Mod:
    """A traced mod. `reads` gives the tensor or array behind each of its reads, in order of first use."""

    option: str
    nodes: Mapping[Hashable, Expr]
    result: Expr
    reads: Mapping[Expr, Any]
    no_backward: str | None = None  # why the mod has no backward, if it has none

    @property
    def structure(self) -> Hashable:
        """Equal for two mods that compile to the same code, constants included, given tensors of the same types."""
        return tuple(self.nodes), self.result.number

    @property
    def trainable(self) -> list[Any]:
        """The tensors that get a gradient, in the order of a backward's `captures`."""
        floats = (x for read, x in self.reads.items() if dtypes.FROM_MLIR[read.element] in dtypes.FLOATS)
        return list({id(x): x for x in floats}.values()) if self.option == "score_mod" else []

    def reading(self, replace: Callable[[Any], Any]) -> Mod:
        """The same code, over `replace(x)` in place of each tensor `x`. A Python number stands for a 0-d array."""
        reads = {read: as_source(replace(x), read.element) for read, x in self.reads.items()}
        return Mod(self.option, self.nodes, self.result, reads, self.no_backward)

    def __call__(self, *given: Any) -> Traced:
        """Replays the trace inside another mod that is being traced."""
        tape, takes = current_tape(), _ARGUMENTS[self.option].values()
        values = {x: _as_node(as_term(tape, y), x.element) for x, y in zip(takes, given, strict=True)}
        for node in needed_by(self.nodes, self.result):
            if node not in values:
                tape.site = node.site
                detail = tape.source_number(self.reads[node]) if node.op == READ else node.detail
                values[node] = record(node.op, node.element, *[values[x] for x in node.operands], detail=detail)
        tape.no_backward = tape.no_backward or self.no_backward
        return _traced(tape, values[self.result])


def _traced(tape: Tape, node: Expr) -> Traced:
    return Traced(tape, Typed(node, {BOOL: "bool", INT: "i64", REAL: tape.accumulator}[node.element]))


def _as_node(x: Any, element: str) -> Expr:
    return promote(x.term if type(x) is Typed else x, element)


@cache
def _library_types(for_torch: bool) -> dict[str, object]:
    return {name: getattr(sys.modules["torch"], x.name) if for_torch else x for name, x in TYPES.items()}


def _defined_at(function: object) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}: " if code else ""


def _check_signature(option: str, function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function).bind(*_TAKES[option])
    except (TypeError, ValueError) as error:
        takes = ", ".join(_TAKES[option])
        raise TraceError(f"{_defined_at(function)}{option} must take ({takes}), but: {error}") from None


def _check_callable(option: str, function: object) -> None:
    if not callable(function):
        takes = ", ".join(_TAKES[option])
        raise ArgumentTypeError(f"{option} was {type(function).__name__}; it must be a function of ({takes})")


def check_function(option: str, function: Any) -> None:
    """Checks a mod that will only be traced from inside another."""
    _check_callable(option, function)
    _check_signature(option, function)


def trace(option: str, function: Any, accumulator: str, like: Any = None, *, fold: bool = True) -> Mod:
    """The score's `.dtype` will be `accumulator`. If `like` is a PyTorch tensor, types and devices are PyTorch's.

    Types promote as in the library of `like`, unless the mod uses only the other's functions and arrays. That shows
    only once it has run, so it may run twice. Without `fold`, only literals are compiled in, and other Python numbers
    are read like 0-d arrays.
    """
    if type(function) is Mod and function.option == option:
        return function
    _check_callable(option, function)
    native, code = is_torch(like), getattr(function, "__code__", None)
    was_foreign = bool(_FOREIGN) and code is not None and code in _FOREIGN
    for is_last, for_torch in enumerate((native != was_foreign, native == was_foreign)):
        tape = Tape(option, _library_types(native), like.device if native else "cpu", _ARGUMENTS[option].copy())
        tape.runtime_slots, tape.accumulator, tape.for_torch = 0 if fold else MAX_VALUES, accumulator, for_torch
        try:
            result = _run(tape, function)
        except Exception:  # which the wrong library's types may have caused
            if is_last or was_foreign == (tape.uses == {not native}):
                raise
        else:
            if is_last or was_foreign == (tape.uses == {not native}):
                break
        if code is not None:
            (_FOREIGN.discard if was_foreign else _FOREIGN.add)(code)
    reads: dict[Expr, Any] = {}
    if tape.sources:
        for node in needed_by(tape.nodes, result):
            if node.op == READ:
                assert isinstance(node.detail, int)
                reads[node] = tape.sources[node.detail]
    return Mod(option, tape.nodes, result, reads, tape.no_backward)


def _run(tape: Tape, function: Any) -> Expr:
    option, token = tape.option, RECORDING.set(tape)
    try:
        inputs = [_traced(tape, node) for node in tape.nodes.values()]
        try:
            returned = following_autograd(tape, function, inputs) if option == "score_mod" else function(*inputs)
        except TypeError as error:
            _check_signature(option, function)
            if f"'{Traced.__name__}' object is not subscriptable" not in str(error):
                raise
            raise TraceError(f"{_defined_at(function)}{option} indexes one value; it has no axes") from error
        except RuntimeError as error:
            if Traced.__name__ not in str(error):  # torch.tensor and its kin ask nothing of their argument
                raise
            advice = "makes a tensor of a traced value; use the value as it is, or cast it with .to(dtype)"
            raise TraceError(f"{_defined_at(function)}{option} {advice}") from error
        is_whole = type(returned) is not TracedRow and any(size != 1 for size in getattr(returned, "shape", ()))
        term = None if is_whole else as_term(tape, returned)
        term = convert(term, "f64") if is_symbolic_number(term) else term
        if not isinstance(term, Typed | Expr | int | float) or (option == "mask_mod" and not _is_bool(term)):
            shown = "a row that was never summed" if isinstance(term, TracedRow) else f"{returned!r:.60}"
            needed = "a bool, such as a comparison" if option == "mask_mod" else "a score"
            raise TraceError(f"{_defined_at(function)}{option} returned {shown}; it must return {needed}")
        return _as_node(term, BOOL if option == "mask_mod" else REAL)
    finally:
        RECORDING.reset(token)


def _is_bool(x: Any) -> bool:
    return not isinstance(x, Expr) and type_of(x) == "bool"


def mod_to_data(mod: Mod) -> dict[str, Any]:
    """The mod as JSON-ready data, apart from the tensors that it reads. Source locations are left out."""
    steps = [(x.op, x.element, x.detail, [y.number for y in x.operands]) for x in mod.nodes.values()]
    reads = [(read.number, x) for read, x in mod.reads.items()]
    del steps[: len(_TAKES[mod.option])]
    data = {"option": mod.option, "steps": steps, "result": mod.result.number, "reads": reads}
    return data | ({"no_backward": mod.no_backward.partition(": ")[2]} if mod.no_backward else {})


def mod_from_data(
    option: str, steps: Sequence[Any], result: int, reads: Sequence[Any], no_backward: str | None = None
) -> Mod:
    nodes = _ARGUMENTS[option].copy()
    listed = list(nodes.values())
    for op, element, detail, operands in steps:
        listed.append(Expr(len(listed), op, element, tuple(listed[n] for n in operands), detail, None))
        nodes[op, element, detail, *operands] = listed[-1]
    sources = {listed[n]: as_source(x, listed[n].element) for n, x in reads}
    return Mod(option, nodes, listed[result], sources, no_backward)


def trace_elements(option: str, function: Callable[..., Traced], takes: Sequence[str]) -> Mod:
    """Traces an elementwise function whose operands have the MLIR types `takes`, widened to i64 or at least f32."""
    kinds = [ELEMENT_OF[dtypes.FROM_MLIR[x]] for x in takes]
    nodes: dict[Hashable, Expr] = {n: Expr(n, ELEMENT, x, (), n, None) for n, x in enumerate(kinds)}
    tape = Tape(option, _library_types(False), "cpu", nodes)
    token = RECORDING.set(tape)
    try:
        inputs = [_traced(tape, node) for node in nodes.values()]
        for x, element, kind in zip(inputs, takes, kinds, strict=True):
            if kind == REAL:
                dtype = "f64" if element == "f64" else "f32"
                x.typed = Typed(rounded(_as_node(x.typed, REAL), dtype), dtype)
        found = function(*inputs).typed
        return Mod(option, nodes, _as_node(found, ELEMENT_OF[found.dtype]), {})
    finally:
        RECORDING.reset(token)
