"""Snapshots a mask mod's closure and globals when its block mask is made, to detect late binding.

A block mask holds its mod, and Python looks a function's outer names up only as it runs. So these would be one mask:

    masks = [block_mask(lambda b, h, i, j: i - j < w, ...) for w in (64, 128)]

A mask records `w`, and is refused once `w` is something else. A tensor may still change in place.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from attncc.core.errors import ArgumentError

from .traced import Captured

Values: TypeAlias = dict[str, Any]
Path: TypeAlias = tuple[str, tuple[tuple[bool, Any], ...]]  # a name, then (whether it is an attribute, key) pairs
_NUMBERS = (bool, int, float, str)
_LIBRARIES = ("torch", "numpy", "attncc")  # whose globals are no part of a user's mask
_MAX_DEPTH = 16


def _keys(steps: Sequence[dis.Instruction]) -> Iterator[tuple[bool, Any]]:
    """The attributes and constant subscripts that these instructions begin with."""
    if steps[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        yield True, steps[0].argval
        yield from _keys(steps[1:])
    elif steps[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(steps[0].argval) in (int, str):
        is_subscript = steps[1].opname == "BINARY_SUBSCR" or steps[1].argrepr == "[]"  # a BINARY_OP from 3.14 on
        if is_subscript:
            yield False, steps[0].argval
            yield from _keys(steps[2:])


def _paths(code: CodeType, outer: frozenset[str]) -> Iterator[Path]:
    """Each `name`, `name.attribute` and `name[constant]` that the code reads from its globals or from `outer`."""
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    written = {x.argval for x in steps if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for n, step in enumerate(steps):
        is_local = "LOAD_DEREF" in step.opname or "LOAD_FAST" in step.opname
        name = step.argval[-1] if is_local and isinstance(step.argval, tuple) else step.argval  # 3.13 fuses two loads
        if ((is_local and name in outer) or step.opname == "LOAD_GLOBAL") and name not in written:
            yield name, tuple(_keys(steps[n + 1 :]))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _paths(inner, outer.intersection(inner.co_freevars))


@lru_cache(maxsize=256)
def _read(code: CodeType, is_method: bool) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(_paths(code, frozenset((*code.co_freevars, *code.co_varnames[:is_method])))))


def _is_array(x: Any) -> bool:
    return hasattr(x, "__dlpack__")


def _add_function(found: Values, prefix: str, function: Any, owner: tuple[Any, ...], depth: int) -> None:
    code = found[f"{prefix}its code"] = function.__code__
    is_users = str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES
    for name, keys in _read(code, bool(owner)):
        try:
            if name in code.co_freevars:
                x = function.__closure__[code.co_freevars.index(name)].cell_contents
            elif owner and name == code.co_varnames[0]:
                x = owner[0]
            elif is_users and name in function.__globals__:
                x = function.__globals__[name]
            else:
                continue
            for is_attribute, key in keys:
                if isinstance(x, (Captured, *_NUMBERS)) or (not isinstance(x, type) and _is_array(x)):
                    break
                x, name = (getattr(x, key), f"{name}.{key}") if is_attribute else (x[key], f"{name}[{key!r}]")
        except (AttributeError, LookupError, TypeError, ValueError):  # not there yet, or on a branch that is not taken
            continue
        _add(found, prefix + name, x, depth + 1)


def _add(found: Values, name: str, x: Any, depth: int) -> None:
    if depth > _MAX_DEPTH or isinstance(x, type):
        return
    prefix = f"{name}, " if name else ""
    if isinstance(x, Captured):
        found[name] = x.array
    elif x is None or isinstance(x, (np.generic, *_NUMBERS)) or _is_array(x):
        found[name] = x
    elif isinstance(x, FunctionType):
        _add_function(found, prefix, x, (), depth)
    elif isinstance(x, MethodType):
        _add_function(found, prefix, x.__func__, (x.__self__,), depth)
    elif isinstance(x, partial):
        _add(found, name, (x.func, *x.args, *x.keywords.values()), depth + 1)
    elif isinstance(x, (tuple, list)):
        for n, item in enumerate(x if isinstance(x, tuple) else [item for item in x if callable(item)]):
            _add(found, f"{name}[{n}]", item, depth + 1)
    elif callable(x):
        method = getattr(type(x), "forward", None) or type(x).__call__
        if isinstance(method, FunctionType):
            _add_function(found, prefix, method, (x,), depth)


def _values_in(mod: Any) -> Values:
    """The numbers, arrays and code that it refers to, through the functions that it calls too."""
    found: Values = {}
    _add(found, "", mod, 0)
    return found


def _is_same(then: Any, now: Any, reads_arrays: bool) -> bool:
    if then is now:
        return True
    if not (_is_array(then) and _is_array(now)):
        return not _is_array(then) and not _is_array(now) and (then == now or (then != then and now != now))
    if then.shape != now.shape:
        return False
    was_moved = type(then) is not type(now) or then.dtype != now.dtype or then.device != now.device  # as by `model.to`
    return was_moved or (reads_arrays and bool((then == now).all()))


def _first_change(mod: Any, recorded: Values, reads_arrays: bool) -> str:
    """Empty if there is none. With `reads_arrays`, an equal copy of an array is no change."""
    for name, now in _values_in(mod).items():
        if not _is_same(then := recorded.get(name, now), now, reads_arrays):
            is_number = isinstance(now, _NUMBERS)
            return f"{name} was {then!r:.40} and is now {now!r:.40}" if is_number else f"{name} has been replaced"
    return ""


class Closure:
    """A mod, and the values that it referred to when this was made.

    Compiled code checks a mask only as it is compiled. So a new mask marks the last one of the same code if that has
    changed, and a guard on the mark makes Dynamo compile, and check, again.
    """

    _latest: ClassVar[WeakValueDictionary[object, Closure]] = WeakValueDictionary()

    def __init__(self, mod: Any) -> None:
        values = _values_in(mod)
        self.mod, self.values, self.is_marked = mod, values, False
        # Not a method: Dynamo guards on a function's code, but on an object's identity.
        self.change = lambda: _first_change(mod, values, reads_arrays=True)
        if last := self._latest.get(code := values.get("its code")):
            last.is_marked = last.is_marked or bool(_first_change(last.mod, last.values, reads_arrays=False))
        self._latest[code] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Closure, (self.mod,)


def _is_in_dynamo() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def closure_of(mod: Any) -> Closure | None:
    """None in compiled code, which cannot look into a closure."""
    return None if _is_in_dynamo() else Closure(mod)


def _ask(change: Callable[[], str], is_marked: bool) -> str:
    return change()


_ask._dynamo_marked_constant = True  # type: ignore[attr-defined]  # as by torch.compiler.assume_constant_result


def check_closure(mod: Any, closure: Closure | None) -> None:
    """A mod that has been put in the place of the mask's first is the caller's choice."""
    if closure is not None and closure.mod is mod and (change := _ask(closure.change, bool(closure.is_marked))):
        raise ArgumentError(
            f"block_mask's mod has changed since the mask was made: {change}. Give each mask values of its own, as in "
            "`lambda b, h, i, j, w=w`, or keep one that changes in a tensor and change that in place"
        )
