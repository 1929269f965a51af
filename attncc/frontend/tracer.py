"""Runs a mod on traced values, and later writes what it did into a region."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from iree.compiler import ir

from attncc import dtypes
from attncc.dialects.control import arguments
from attncc.dialects.graph import SdpaOp, YieldOp
from attncc.dialects.types import parse_type
from attncc.dialects.values import FLOAT_PREDICATES, INTEGER_PREDICATES, Val, constant, emit
from attncc.errors import ArgumentTypeError, TraceError
from attncc.runtime.arrays import is_torch

from .functions import element_of, promote
from .numbers import MAX_VALUES, as_source
from .places import Place
from .tape import ARGUMENT, BOOL, CONSTANT, ELEMENT, INT, READ, REAL, RECORDING, Node, Tape, current_tape, record
from .traced import Row, Traced, as_term

_INDICES = dict.fromkeys("bhij", INT)
_TAKES = {"score_mod": {"score": REAL} | _INDICES, "mask_mod": _INDICES}
_ARGUMENTS: dict[str, dict[Hashable, Node]] = {
    option: {name: Node(n, ARGUMENT, element, (), name, None) for n, (name, element) in enumerate(takes.items())}
    for option, takes in _TAKES.items()
}


@dataclass(frozen=True, slots=True)
class Mod:
    """A traced mod. `reads` gives the tensor or array behind each of its reads, in order of first use."""

    option: str
    nodes: Mapping[Hashable, Node]
    result: Node
    reads: Mapping[Node, Any]
    cut_at: Place | None = None  # where it detaches a value that has a gradient, which no kernel can do

    @property
    def structure(self) -> Hashable:
        """Equal for two mods that compile to the same code, constants included, if they read alike tensors."""
        return tuple(self.nodes), self.result.number

    @property
    def learned(self) -> list[Any]:
        """The tensors that get a gradient, in the order of a backward's `captures`."""
        floats = (x for read, x in self.reads.items() if dtypes.FROM_MLIR[read.element] in dtypes.FLOATS)
        return list({id(x): x for x in floats}.values()) if self.option == "score_mod" else []

    def reading(self, replace: Callable[[Any], Any]) -> Mod:
        """The same code, over `replace(x)` in place of each tensor `x`. A Python number stands for a 0-d array."""
        reads = {read: as_source(replace(x), read.element) for read, x in self.reads.items()}
        return Mod(self.option, self.nodes, self.result, reads, self.cut_at)

    def __call__(self, *given: Any) -> Traced:
        """Inside another mod, does again what the function did when it was traced."""
        tape, takes = current_tape(), _ARGUMENTS[self.option].values()
        values = {x: promote(as_term(tape, y), x.element) for x, y in zip(takes, given, strict=True)}
        for node in _needed(self.nodes, self.result):
            if node not in values:
                tape.place = node.place
                detail = tape.source_number(self.reads[node]) if node.op == READ else node.detail
                values[node] = record(node.op, node.element, *[values[x] for x in node.operands], detail=detail)
        if self.cut_at:
            tape.detached.append((values[self.result], self.cut_at))
        return Traced(tape, values[self.result])


@cache
def _library_types(real: str, for_torch: bool) -> dict[str, object]:
    types = {BOOL: dtypes.NUMPY["bool"], INT: dtypes.NUMPY["i64"], REAL: dtypes.NUMPY[real]}
    return {key: getattr(sys.modules["torch"], x.name) if for_torch else x for key, x in types.items()}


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
    """For a mod that will be traced from inside another."""
    _check_callable(option, function)
    _check_signature(option, function)


def trace(option: str, function: Any, accumulator: str, like: Any = None, *, fold: bool = True) -> Mod:
    """A float's `.dtype` will be `accumulator`. If `like` is a PyTorch tensor, types and devices are PyTorch's.

    Without `fold`, only literals are compiled in, and other Python numbers are read like 0-d arrays.
    """
    if type(function) is Mod and function.option == option:
        return function
    _check_callable(option, function)
    for_torch = is_torch(like)
    device = like.device if for_torch else "cpu"
    tape = Tape(option, _library_types(accumulator, for_torch), device, _ARGUMENTS[option].copy())
    tape.spare_values, tape.accumulator = 0 if fold else MAX_VALUES, accumulator
    token = RECORDING.set(tape)
    try:
        inputs = [Traced(tape, node) for node in tape.nodes.values()]
        try:
            returned = function(*inputs)
        except TypeError:
            _check_signature(option, function)
            raise
        except RuntimeError as error:
            if Traced.__name__ not in str(error):  # torch.tensor and its kin ask nothing of their argument
                raise
            advice = "makes a tensor of a traced value; use the value as it is, or cast it with .to(dtype)"
            raise TraceError(f"{_defined_at(function)}{option} {advice}") from error
        is_whole = any(size != 1 for size in getattr(returned, "shape", ()))
        term = None if is_whole else as_term(tape, returned)
        if not isinstance(term, Node | int | float) or (option == "mask_mod" and element_of(term) != BOOL):
            shown = "a row that was never summed" if isinstance(term, Row) else f"{returned!r:.60}"
            needed = "a bool, such as a comparison" if option == "mask_mod" else "a score"
            raise TraceError(f"{_defined_at(function)}{option} returned {shown}; it must return {needed}")
        result = promote(term, BOOL if option == "mask_mod" else REAL)
    finally:
        RECORDING.reset(token)
    reads: dict[Node, Any] = {}
    if tape.sources:
        for node in _needed(tape.nodes, result):
            if node.op == READ:
                assert isinstance(node.detail, int)
                reads[node] = tape.sources[node.detail]
    cuts = [place for node, place in tape.detached if _has_gradient(tape, node)]
    return Mod(option, tape.nodes, result, reads, cuts[0] if cuts else None)


def _has_gradient(tape: Tape, value: Node) -> bool:
    def is_learned(x: Node) -> bool:
        return isinstance(x.detail, int) and getattr(tape.sources[x.detail], "requires_grad", False)

    leaves = _needed(tape.nodes, value) if tape.option == "score_mod" and value.element == REAL else []
    return any(x.argument == "score" or (x.op == READ and is_learned(x)) for x in leaves)


def mod_to_data(mod: Mod) -> dict[str, Any]:
    """For JSON, if the sources are. It leaves out where in the source each operation was."""
    steps = [(x.op, x.element, x.detail, [y.number for y in x.operands]) for x in mod.nodes.values()]
    reads = [(read.number, x) for read, x in mod.reads.items()]
    del steps[: len(_TAKES[mod.option])]
    return {"option": mod.option, "steps": steps, "result": mod.result.number, "reads": reads}


def mod_from_data(option: str, steps: Sequence[Any], result: int, reads: Sequence[Any]) -> Mod:
    nodes = _ARGUMENTS[option].copy()
    listed = list(nodes.values())
    for op, element, detail, operands in steps:
        listed.append(Node(len(listed), op, element, tuple(listed[n] for n in operands), detail, None))
        nodes[op, element, detail, *operands] = listed[-1]
    return Mod(option, nodes, listed[result], {listed[n]: as_source(x, listed[n].element) for n, x in reads})


def trace_elements(option: str, function: Callable[..., Traced], takes: Sequence[str]) -> Mod:
    """For a function of one element of each of some tensors."""
    nodes: dict[Hashable, Node] = {n: Node(n, ELEMENT, x, (), n, None) for n, x in enumerate(takes)}
    tape = Tape(option, _library_types("f32", False), "cpu", nodes)
    token = RECORDING.set(tape)
    try:
        return Mod(option, nodes, function(*[Traced(tape, node) for node in nodes.values()]).node, {})
    finally:
        RECORDING.reset(token)


def _needed(nodes: Mapping[Hashable, Node], result: Node) -> list[Node]:
    """What `result` depends on, in order."""
    needed = {result}
    for node in reversed(list(nodes.values())):
        if node in needed:
            needed.update(node.operands)
    return [node for node in nodes.values() if node in needed]


def _emit_node(node: Node, inputs: list[Val]) -> Val:
    detail: Any = node.detail
    if node.op == CONSTANT:
        return constant(float.fromhex(detail) if node.element == REAL else detail, node.element)
    predicates = {"arith.cmpi": INTEGER_PREDICATES, "arith.cmpf": FLOAT_PREDICATES}.get(node.op)
    attributes = {"predicate": predicates.index(detail)} if predicates else {}
    return emit(node.op, inputs, [parse_type(node.element)], **attributes)[0]


def emit_region(sdpa: SdpaOp, mod: Mod, tensors: Mapping[Node, Val]) -> None:
    """Fills the mod's region of `sdpa`. `tensors` gives the input that each read is from."""
    block = sdpa.add_block(mod.option, [parse_type(element) for element in _TAKES[mod.option].values()])
    emit_body(block, mod, tensors)


def emit_body(block: ir.Block, mod: Mod, tensors: Mapping[Node, Val]) -> None:
    values = dict(zip(mod.nodes.values(), arguments(block), strict=False))
    with ir.InsertionPoint(block):
        for node in _needed(mod.nodes, mod.result):
            if node not in values:
                inputs = [tensors[node]] if node.op == READ else []
                with node.place.location() if node.place else block.owner.location:
                    values[node] = _emit_node(node, inputs + [values[x] for x in node.operands])
        YieldOp.create([values[mod.result]])
