"""Records what a function does with its numbers, as straight-line Python that repeats it on other numbers.

Checking and sizing a call is arithmetic on shapes and strides, spread over many small functions. They run once on
`SymbolicNumber`s. Each look at a value adds a guard to the trace, which therefore holds wherever its guards do:

    lambda n, d: (n * d, "long") if n > 64 else ...        def replay(v0, v1):
                                                               if not v0 > 64: return None
    recorded with n = 100                                      v2 = v0 * v1
                                                               return (v2, c0)
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

T = TypeVar("T")


class _GuardedTrace:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._variables: dict[str, SymbolicNumber] = {}
        self._guards: set[str] = set()

    def text(self, x: object) -> str:
        """Only integers are ever written out. Any other constant is known by a name."""
        if type(x) is SymbolicNumber:
            return x.name
        if type(x) is int:
            return f"({x})"
        name = self._names.setdefault(id(x), f"c{len(self._names)}")
        self.constants[name] = x
        return name

    def variable(self, expression: str, value: object) -> SymbolicNumber:
        if expression not in self._variables:
            new = self._variables[expression] = SymbolicNumber(self, f"t{len(self._variables)}", value)
            self.lines.append(f"{new.name} = {expression}")
        return self._variables[expression]

    def guard(self, condition: str, holds: bool) -> bool:
        if condition not in self._guards:
            self._guards.add(condition)
            self.lines.append(f"if {'not ' * holds}{condition}: return None")
        return holds

    def rebuilt(self, x: Any) -> str | None:
        """An expression for tuples and dataclasses with variables in them, and None for a constant."""
        if type(x) is SymbolicNumber:
            return x.name
        if type(x) is tuple:
            parts = x
        elif is_dataclass(x):
            parts = tuple(getattr(x, field.name) for field in fields(x))
        else:
            return None
        found = [self.rebuilt(part) for part in parts]
        if not any(found):
            return None
        listed = "".join(f"{text or self.text(part)}, " for text, part in zip(found, parts, strict=True))
        return f"({listed})" if type(x) is tuple else f"{self.text(type(x))}({listed})"


def _value(x: object) -> Any:
    return x.value if type(x) is SymbolicNumber else x


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: SymbolicNumber, other: object) -> SymbolicNumber:
        a, b = (other, self) if reflected else (self, other)
        recording = self.recording
        return recording.variable(f"{recording.text(a)} {symbol} {recording.text(b)}", function(_value(a), _value(b)))

    return method


def _comparison(symbol: str, function: Callable[[Any, Any], Any]) -> Any:
    def method(self: SymbolicNumber, other: object) -> bool:
        condition = f"{self.name} {symbol} {self.recording.text(other)}"
        return self.recording.guard(condition, bool(function(self.value, _value(other))))

    return method


def _pinning(function: Callable[..., Any]) -> Any:
    """For a use that shows the whole value: the recording then holds for that value alone."""

    def method(self: SymbolicNumber, *arguments: object) -> Any:
        self.recording.guard(f"{self.name} == {self.recording.text(self.value)}", True)
        return function(self.value, *arguments)

    return method


class SymbolicNumber:
    """Passes for a number. It is no subclass of one, so that nothing can read its value unrecorded."""

    __slots__ = ("name", "recording", "value")

    def __init__(self, recording: _GuardedTrace, name: str, value: Any) -> None:
        self.recording, self.name, self.value = recording, name, value

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, True)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv), _arithmetic("//", operator.floordiv, True)
    __rshift__ = _arithmetic(">>", operator.rshift)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __index__, __hash__ = _pinning(operator.index), _pinning(hash)
    __repr__, __format__ = _pinning(repr), _pinning(format)

    def __neg__(self) -> SymbolicNumber:
        return self.recording.variable(f"-{self.name}", -self.value)

    def __abs__(self) -> Any:
        return apply(abs, self)

    def __bool__(self) -> bool:
        return self.recording.guard(self.name, bool(self.value))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks for."""
        self.recording.guard(f"type({self.name}) is {self.recording.text(type(self.value))}", True)
        return type(self.value)


def apply(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a pure function. A recording repeats the call, and so needs no guard for what happens inside it."""
    for x in arguments:
        if type(x) is SymbolicNumber:
            call = f"{x.recording.text(function)}({', '.join(map(x.recording.text, arguments))})"
            result: Any = x.recording.variable(call, function(*map(_value, arguments)))
            return result
    return function(*arguments)


def trace_with_guards(function: Callable[[Sequence[Any]], T], numbers: Sequence[object]) -> Callable[..., T | None]:
    """`replay(*others)` is `function(others)`, or None if that might take another path than `function(numbers)`.

    `function` must depend on nothing else that changes. Its result may hold numbers in tuples and dataclasses.
    """
    recording = _GuardedTrace()
    given = [SymbolicNumber(recording, f"v{n}", number) for n, number in enumerate(numbers)]
    result = function(given)
    lines = [*recording.lines, f"return {recording.rebuilt(result) or recording.text(result)}"]
    namespace: dict[str, Any] = dict(recording.constants)
    exec("\n    ".join([f"def replay({', '.join(x.name for x in given)}):", *lines]), namespace)
    replay: Callable[..., T | None] = namespace.pop("replay")  # no cycle, so it is freed as soon as it is dropped
    return replay
