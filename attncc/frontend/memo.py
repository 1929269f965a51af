"""Remembers what `attention` and its backward have worked out, so that a warm call only allocates and launches.

    the call                                            is served by
    has the layouts and options of an earlier one       that one's `Repeat`
    differs from earlier ones in sizes or numbers       a recording of the general path, if its guards hold
    is new                                              the general path, on stand-ins for the arrays
    needs copies, or has arrays of another library      the general path, on the arrays, every time

No table holds an array, and every value that the general path reads is part of a key or is guarded.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attncc.errors import ArgumentError, ArgumentTypeError
from attncc.runtime.arrays import BASE_ALIGNMENT, HOST, describe, numpy_address
from attncc.runtime.direct import DirectCall, Layout, Repeat
from attncc.runtime.replay import record
from attncc.runtime.runner import Runner, remember

from .block_masks import ModMask
from .options import BY_VALUE, parse_options
from .traced import Captured
from .tracer import Mod, trace

MAX_CALLS, MAX_FORMS, MAX_RECORDINGS = 1024, 256, 16  # the last is for one form


class Bound(NamedTuple):
    """A kernel with its inputs, and the strides of those outputs that are not dense."""

    runner: Runner
    inputs: Mapping[str, Any]
    strides: Mapping[str, tuple[int, ...]]


# The general path: from the arrays (q first), the options, the traced mods and a request that may be part of a key.
Bind: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any], Sequence[Mod], Any], Bound]

_MOD_OPTIONS = frozenset(("score_mod", "mask_mod", "block_mask"))
_CALLS: dict[object, Repeat | None] = {}  # None: only the general path serves it
_FORMS: dict[object, tuple[Callable[..., Any], ...]] = {}


def forget_calls() -> None:
    _CALLS.clear()
    _FORMS.clear()


os.register_at_fork(after_in_child=forget_calls)  # they hold programs, which belong to a process


def serve(bind: Bind, arrays: tuple[Any, ...], options: Mapping[str, Any], request: Hashable) -> dict[str, Any]:
    """The outputs of the kernel that `bind` gives, by name."""
    mods: Sequence[Mod] = ()
    sources: Sequence[Any] = ()
    code = None
    if not _MOD_OPTIONS.isdisjoint(options):
        options, mods = _traced(arrays[0], options)
        sources, code = _sources(mods)
    parts: list[Any] = [bind, request, code, *options]
    addresses: list[int] = []
    try:
        for x in (*arrays, *sources, *options.values()):
            _READERS[type(x)](x, parts, addresses)
        repeat = _CALLS.get(key := tuple(parts), _UNKNOWN)
    except (KeyError, TypeError, ValueError, RuntimeError):  # not ours to judge: the general path does that
        repeat = None
    if repeat is _UNKNOWN:
        planned = _plan(bind, arrays, options, mods, sources, request, code)
        repeat = remember(_CALLS, key, planned.repeater(arrays[0]) if planned else None, MAX_CALLS)
    if repeat:
        return repeat(addresses)
    runner, inputs, strides = bind(arrays, options, mods, request)
    return runner.call(inputs, strides)


_UNKNOWN: Any = object()


def _traced(q: Any, options: Mapping[str, Any]) -> tuple[dict[str, Any], list[Mod]]:
    """The other options, and the mods. They are traced on every call, since their constants may have changed."""
    others = {name: x for name, x in options.items() if name not in _MOD_OPTIONS}
    given = {name: x for name in _MOD_OPTIONS if (x := options.get(name)) is not None}
    if not given:
        return others, []
    parsed = parse_options(given | {"compute_dtype": options.get("compute_dtype")})
    if (mask := parsed.mod_mask or parsed.block_mask) is not None:
        others["block_mask"] = mask.array if isinstance(mask, Captured) else mask
    real = parsed.accumulator(describe("q", q).dtype)
    functions = (("score_mod", parsed.score_mod), ("mask_mod", parsed.mask_mod))
    return others, [trace(name, f, real, like=q) for name, f in functions if f is not None]


def _sources(mods: Sequence[Mod]) -> tuple[list[Any], Hashable]:
    """The arrays that mods read, each once; and the mods' code, with the array that each read is from."""
    found = {id(x): x for mod in mods for x in mod.reads.values()}
    numbers = {identity: n for n, identity in enumerate(found)}
    code = [(mod.option, mod.structure, *[numbers[id(x)] for x in mod.reads.values()]) for mod in mods]
    return list(found.values()), tuple(code)


def _read_plain(x: Any, parts: list[Any], addresses: list[int]) -> None:
    parts += type(x), x or repr(x)  # 1 equals True, and 0.0 equals -0.0


def _read_tuple(x: tuple[Any, ...], parts: list[Any], addresses: list[int]) -> None:
    parts += tuple, len(x)
    for item in x:
        _READERS[type(item)](item, parts, addresses)


def _read_mod_mask(x: ModMask, parts: list[Any], addresses: list[int]) -> None:
    parts += ModMask, x.sizes


def _read_numpy(x: Any, parts: list[Any], addresses: list[int]) -> None:
    addresses.append(address := numpy_address(x))
    parts += x.dtype, x.shape, x.strides, address % BASE_ALIGNMENT
    if x.size == 1:
        _read_plain(x.item(), parts, addresses)


def _read_torch(x: Any, parts: list[Any], addresses: list[int]) -> None:
    addresses.append(address := x.data_ptr())
    parts += x.dtype, x.shape, x.stride(), x.device, x.is_neg(), address % BASE_ALIGNMENT if address else None
    if x.is_cpu and x.numel() == 1 and address:
        _read_plain(x.item(), parts, addresses)


class _Readers(dict[type, Callable[[Any, list[Any], list[int]], None]]):
    """Each adds to a key all that the general path can learn from a value of its type."""

    def __missing__(self, kind: type) -> Callable[[Any, list[Any], list[int]], None]:
        torch = sys.modules.get("torch")
        if torch and kind in (torch.Tensor, torch.nn.Parameter):
            return self.setdefault(kind, _read_torch)
        if (torch and kind is torch.dtype) or (kind.__module__.startswith("numpy") and issubclass(kind, _NUMPY_PLAIN)):
            return self.setdefault(kind, _read_plain)
        raise KeyError(kind)


_NUMPY_PLAIN = (np.integer, np.floating, np.bool_, np.dtype)
_READERS = _Readers({np.ndarray: _read_numpy, tuple: _read_tuple, ModMask: _read_mod_mask})
_READERS |= dict.fromkeys((bool, int, float, str, type(None), type), _read_plain)


class _Form:
    """Takes a call apart into `numbers`, which may change without a new kernel, and a description of the rest."""

    def __init__(self) -> None:
        self.numbers: list[Any] = []
        self.arrays = 0

    def of(self, x: Any, by_value: bool = False) -> tuple[Any, ...]:
        reader = _READERS[type(x)]
        if reader is _read_plain:
            if by_value and isinstance(x, int | float | np.number):
                self.numbers.append(x)
                return ("number",)
            return "constant", type(x), x
        if reader is _read_mod_mask:
            return "sizes", self.of(x.sizes, by_value=True)
        if reader is _read_tuple:
            if not by_value:
                raise ArgumentTypeError("a tuple of lengths becomes an array that no caller holds")
            return "tuple", *[self.of(item, by_value) for item in x]
        array = describe("an array", x)
        value = x.item() if array.device == HOST and array.size == 1 else None
        self.numbers += array.address % BASE_ALIGNMENT, value, *array.shape, *array.strides
        self.arrays += 1
        return "array", self.arrays - 1, len(array.shape), array.dtype, array.device


def _traced_already(*indices: Any) -> Any:
    raise AssertionError("a mod is traced once a call")


def _stand_in(form: tuple[Any, ...], numbers: Iterator[Any]) -> Any:
    """The inverse of `_Form.of`."""
    match form:
        case ("number",):
            return next(numbers)
        case "constant", _, x:
            return x
        case "sizes", sizes:
            return ModMask(_traced_already, _stand_in(sizes, numbers))
        case "array", position, rank, dtype, device:
            address, value, *sizes = [next(numbers) for _ in range(2 + 2 * rank)]
            return Layout(address, tuple(sizes[:rank]), tuple(sizes[rank:]), dtype, device, position, False, value)
    return tuple(_stand_in(item, numbers) for item in form[1:])


def _plan(
    bind: Bind,
    arrays: Sequence[Any],
    options: Mapping[str, Any],
    mods: Sequence[Mod],
    sources: Sequence[Any],
    request: Hashable,
    code: Hashable,
) -> DirectCall | None:
    """None leaves the call to the general path, whose refusals then show the caller's own values."""

    def plan(numbers: Sequence[Any]) -> tuple[DirectCall | None]:
        rest = iter(numbers)
        given = [_stand_in(x, rest) for x in forms]
        read = dict(zip(map(id, sources), given[len(arrays) :], strict=False))
        laid = [Mod(x.option, x.nodes, x.result, {n: read[id(source)] for n, source in x.reads.items()}) for x in mods]
        named = dict(zip(options, given[len(arrays) + len(sources) :], strict=True))
        runner, inputs, strides = bind(given[: len(arrays)], named, laid, request)
        return (runner.plan(inputs, strides),)

    try:
        form = _Form()
        forms = [form.of(x) for x in (*arrays, *sources)] + [
            form.of(x, name in BY_VALUE) for name, x in options.items()
        ]
        recordings = _FORMS.get(key := (bind, request, code, *options, *forms))
        if recordings is None:  # most calls never change their sizes, so the first is not worth recording
            (planned,) = plan(form.numbers)
            remember(_FORMS, key, (), MAX_FORMS)
            return planned
        for replay in recordings:
            if found := replay(*form.numbers):
                return found[0]
        _FORMS[key] = (replay := record(plan, form.numbers), *recordings[: MAX_RECORDINGS - 1])
        return (replay(*form.numbers) or plan(form.numbers))[0]
    except (ArgumentError, ArgumentTypeError):
        return None
