"""The call cache of `attention` and its backward, by which a warm call only allocates and launches.

    the call                                            is served by
    has the layouts and options of an earlier one       that one's `WarmCall`
    differs from earlier ones in sizes or scalars       a guarded trace of the general path, if its guards hold
    is new                                              the general path, which then plans it on fake tensors
    needs copies, or has arrays of another library      the general path, on the real arrays, every time

The general path is the uncached one: parse the options, find the kernel, check and size the call. Every value that it
reads is part of a key or is guarded, and no table holds an array.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.runtime.arrays import Array, describe
from attncc.runtime.planned_call import PlannedCall, WarmCall
from attncc.runtime.replay import trace_with_guards
from attncc.runtime.runner import Runner, first_at_each, remember

from .call_keys import READERS, NotSymbolic, SymbolicSignature, fake_argument
from .options import BY_VALUE, parse_options
from .traced import Captured
from .tracer import Mod, trace

MAX_CALLS, MAX_SIGNATURES, MAX_TRACES = 1024, 256, 16  # the last is for each symbolic signature


class BoundKernel(NamedTuple):
    """A kernel with its inputs, the strides of new outputs that are not dense, and arrays for the first outputs."""

    runner: Runner
    inputs: Mapping[str, Any]
    strides: Mapping[str, tuple[int, ...]]
    into: Sequence[Array] = ()


class _Arguments(NamedTuple):
    """`sources` are the arrays that the mods read, each once."""

    arrays: Sequence[Any]
    options: Mapping[str, Any]
    mods: Sequence[Mod]
    sources: Sequence[Any]


# The uncached (slow) path: maps arrays (q first), options, traced mods and the requested outputs to a kernel.
Bind: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any], Sequence[Mod], Any], BoundKernel]

_MOD_OPTIONS = dict.fromkeys(("score_mod", "mask_mod", "block_mask")).keys()  # a set with an order
_DEFAULTS = parse_options({})
_UNKNOWN: Any = object()
_CALLS: dict[object, WarmCall | None] = {}  # None: only the general path serves it
_TRACES: dict[object, tuple[Callable[..., Any], ...]] = {}


def clear_call_cache() -> None:
    _CALLS.clear()
    _TRACES.clear()


os.register_at_fork(after_in_child=clear_call_cache)  # they hold launchers, which belong to a process


def cached_call(bind: Bind, arrays: tuple[Any, ...], options: Mapping[str, Any], request: Hashable) -> dict[str, Any]:
    """Runs the kernel that `bind` gives, and returns its new outputs by name.

    The keys do not say whether a NumPy array is writeable, so the caller checks that of those that are written.
    """
    mods: Sequence[Mod] = ()
    sources: Sequence[Any] = ()
    code = None
    if not _MOD_OPTIONS.isdisjoint(options):
        options, mods = split_mods(arrays[0], options)
        sources, code = _sources(mods)
    parts: list[Any] = [bind, request, code, *options]
    addresses: list[int] = []
    try:
        for x in (*arrays, *sources, *options.values()):
            READERS[type(x)](x, parts, addresses)
        if len(set(addresses)) < len(addresses):  # v may be a view of k, which some variants assume
            parts.append(first_at_each(addresses))
        warm = _CALLS.get(key := tuple(parts), _UNKNOWN)
    except (
        KeyError,
        TypeError,
        ValueError,
        RuntimeError,
    ):  # no key can be made, so the general path runs it or refuses it
        warm = None
    if warm is None:
        return _run(bind, _Arguments(arrays, options, mods, sources), request)
    if warm is _UNKNOWN:
        return _on_miss(bind, _Arguments(arrays, options, mods, sources), request, code, key, addresses)
    return warm(addresses)


def _run(bind: Bind, call: _Arguments, request: Hashable) -> dict[str, Any]:
    runner, inputs, strides, into = bind(call.arrays, call.options, call.mods, request)
    return runner.call(inputs, strides, into)


def _on_miss(
    bind: Bind, call: _Arguments, request: Hashable, code: Hashable, key: Hashable, addresses: list[int]
) -> dict[str, Any]:
    """Serves a cache miss, and caches its plan. Errors are left to the general path, which shows the real values."""
    outputs = planned = None
    try:
        planner = _Planner(bind, call, request, code)
        if (traces := _TRACES.get(planner.key)) is not None:
            planned = planner.replay(traces)
    except (NotSymbolic, ArgumentError, ArgumentTypeError):
        traces = ()
    if traces is None:  # most calls never change their sizes, so the first is not worth tracing
        outputs, (planned,) = _run(bind, call, request), planner.plan(planner.numbers)
        remember(_TRACES, planner.key, (), MAX_SIGNATURES)
    warm = planned.warm_call(call.arrays[0]) if planned else None
    if outputs is None:
        outputs = warm(addresses) if warm else _run(bind, call, request)
    remember(_CALLS, key, warm, MAX_CALLS)
    return outputs


def split_mods(q: Any, options: Mapping[str, Any]) -> tuple[dict[str, Any], list[Mod]]:
    """Splits off the mods and traces them. That is done on every call, since their constants may have changed."""
    others = {name: x for name, x in options.items() if name not in _MOD_OPTIONS}
    given = {name: x for name in _MOD_OPTIONS if (x := options.get(name)) is not None}
    if "block_mask" not in given and all(type(x) is Mod and x.option == name for name, x in given.items()):
        return others, list(given.values())  # none, or an adapter has traced them
    parsed = parse_options(given | {"compute_dtype": options.get("compute_dtype")})
    if (mask := parsed.mod_mask or parsed.block_mask) is not None:
        others["block_mask"] = mask.array if isinstance(mask, Captured) else mask
    real = parsed.accumulator(describe("q", q).dtype)
    functions = (("score_mod", parsed.score_mod), ("mask_mod", parsed.mask_mod))
    return others, [trace(name, f, real, like=q) for name, f in functions if f is not None]


def trace_score_mod(q: Any, options: Mapping[str, Any]) -> Mod:
    """Traces it as `cached_call` would, which accepts the result in place of the function."""
    asked = options.get("compute_dtype")
    parsed = _DEFAULTS if asked is None else parse_options({"compute_dtype": asked})
    return trace("score_mod", options["score_mod"], parsed.accumulator(describe("q", q).dtype), like=q)


def arrays_in(options: Mapping[str, Any]) -> list[Any]:
    """The options' values. A capture or a traced score mod is replaced by the arrays that it holds."""
    found: list[Any] = []
    for x in options.values():
        if type(x) is Mod:
            found += x.reads.values() if x.option == "score_mod" else ()
        else:
            found.append(x.array if type(x) is Captured else x)
    return found


def _sources(mods: Sequence[Mod]) -> tuple[list[Any], Hashable]:
    """The arrays that mods read, each once; and the mods' code, with the array that each read is from."""
    found = {id(x): x for mod in mods for x in mod.reads.values()}
    numbers = {identity: n for n, identity in enumerate(found)}
    code = [(mod.option, mod.structure, mod.no_backward, *[numbers[id(x)] for x in mod.reads.values()]) for mod in mods]
    return list(found.values()), tuple(code)


class _Planner:
    """Plans one call on fake tensors, as a function of its sizes and scalars."""

    def __init__(self, bind: Bind, call: _Arguments, request: Hashable, code: Hashable) -> None:
        self.bind, self.call, self.request = bind, call, request
        signature = SymbolicSignature()
        self.parts = [signature.of(x) for x in (*call.arrays, *call.sources)]
        self.parts += [signature.of(x, name in BY_VALUE) for name, x in call.options.items()]
        self.numbers, self.key = signature.numbers, (bind, request, code, *call.options, *self.parts)

    def plan(self, numbers: Sequence[Any]) -> tuple[PlannedCall | None]:
        """Wrapped in a tuple, since a guarded trace returns None when a guard fails."""
        (arrays, options, mods, sources), rest = self.call, iter(numbers)
        given = [fake_argument(x, rest) for x in self.parts]
        read = dict(zip(map(id, sources), given[len(arrays) :], strict=False))
        named = dict(zip(options, given[len(arrays) + len(sources) :], strict=True))
        faked = [mod.reading(lambda source: read[id(source)]) for mod in mods]
        runner, inputs, strides, into = self.bind(given[: len(arrays)], named, faked, self.request)
        return (runner.plan(inputs, strides, into),)

    def replay(self, traces: tuple[Callable[..., Any], ...]) -> PlannedCall | None:
        for guarded in traces:
            if found := guarded(*self.numbers):
                return found[0]
        guarded = trace_with_guards(self.plan, self.numbers)
        _TRACES[self.key] = (guarded, *traces[: MAX_TRACES - 1])
        return (guarded(*self.numbers) or self.plan(self.numbers))[0]
