"""Guarded traces: straight-line Python that repeats a function's arithmetic on other numbers, as in TorchDynamo.

Checking and sizing a call is arithmetic on shapes and strides, spread over many small functions. They run once on
`SymbolicNumber`s. Each branch on a value adds a guard to the trace, which is valid wherever its guards hold:

    lambda n, d: (n * d, "long") if n > 64 else ...        def replay(v0, v1):
                                                               if not v0 > 64: return None
    traced with n = 100                                        v2 = v0 * v1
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
        """Source text for a value. Only integers are written as literals; other constants are bound to names."""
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
        trace = self.trace
        return trace.variable(f"{trace.text(a)} {symbol} {trace.text(b)}", function(_value(a), _value(b)))

    return method


def _comparison(symbol: str, function: Callable[[Any, Any], Any]) -> Any:
    def method(self: SymbolicNumber, other: object) -> bool:
        condition = f"{self.name} {symbol} {self.trace.text(other)}"
        return self.trace.guard(condition, bool(function(self.value, _value(other))))

    return method


def _specialising(function: Callable[..., Any]) -> Any:
    """For a use that exposes the whole value: the trace is then specialised to that value."""

    def method(self: SymbolicNumber, *arguments: object) -> Any:
        self.trace.guard(f"{self.name} == {self.trace.text(self.value)}", True)
        return function(self.value, *arguments)

    return method


class SymbolicNumber:
    """Acts as a number. It does not subclass one, so nothing can read its value without leaving a guard."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: _GuardedTrace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, True)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv), _arithmetic("//", operator.floordiv, True)
    __rshift__ = _arithmetic(">>", operator.rshift)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __index__, __hash__ = _specialising(operator.index), _specialising(hash)
    __repr__, __format__ = _specialising(repr), _specialising(format)

    def __neg__(self) -> SymbolicNumber:
        return self.trace.variable(f"-{self.name}", -self.value)

    def __abs__(self) -> Any:
        return apply(abs, self)

    def __bool__(self) -> bool:
        return self.trace.guard(self.name, bool(self.value))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks for."""
        self.trace.guard(f"type({self.name}) is {self.trace.text(type(self.value))}", True)
        return type(self.value)


def apply(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a pure function. A trace records the call itself, and so needs no guards for its branches."""
    for x in arguments:
        if type(x) is SymbolicNumber:
            call = f"{x.trace.text(function)}({', '.join(map(x.trace.text, arguments))})"
            result: Any = x.trace.variable(call, function(*map(_value, arguments)))
            return result
    return function(*arguments)


def trace_with_guards(function: Callable[[Sequence[Any]], T], numbers: Sequence[object]) -> Callable[..., T | None]:
    """`replay(*others)` is `function(others)`, or None if that might take another path than `function(numbers)`.

    `function` must depend on nothing else that changes. Its result may hold numbers in tuples and dataclasses.
    """
    trace = _GuardedTrace()
    given = [SymbolicNumber(trace, f"v{n}", number) for n, number in enumerate(numbers)]
    result = function(given)
    lines = [*trace.lines, f"return {trace.rebuilt(result) or trace.text(result)}"]
    namespace: dict[str, Any] = dict(trace.constants)
    exec("\n    ".join([f"def replay({', '.join(x.name for x in given)}):", *lines]), namespace)
    replay: Callable[..., T | None] = namespace.pop("replay")  # no cycle, so it is freed as soon as it is dropped
    return replay
