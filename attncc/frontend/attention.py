"""One call of attention, run by a graph with symbolic shapes that is built and compiled once for each `_Structure`.

Batch, heads, lengths and strides are symbols, and the scale, window, seed and fp8 factors are launch arguments, so none
of them causes a recompile. Mods are traced on every call, since their constants are compiled in. This is the slow
path: the call cache skips it on a warm call.
"""

from __future__ import annotations

import secrets
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.options import LARGEST_FACTOR, OPTIONS, SCALARS, SCORE_SHAPED, TENSOR_OPTIONS, GivenAs, check_value
from attncc.core.variant import MAX_DIM
from attncc.runtime.arrays import Array, check_writeable, default_target, describe
from attncc.runtime.autograd import mark_written
from attncc.runtime.binary import CPU_DRIVER
from attncc.targets import find_target

from .call import CallInputs, Input, checked_scalar, is_per_head
from .call_cache import BoundKernel, cached_call
from .graph import Graph
from .kernel import Kernel, compile
from .layouts import ResultLayout, result_strides
from .options import ParsedOptions, is_tensor, parse_options
from .tracer import Mod

Request: TypeAlias = tuple[ResultLayout, str | None, frozenset[str] | None]  # with the target, and the outputs' names

UNROUNDED = "unrounded"  # in a backward's `wanted`: return every gradient in at least f32, for further sums
MAX_KERNELS = 256  # kept in memory; one that is dropped comes back from the disk cache
_STATIC = tuple(name for name, option in OPTIONS.items() if option.static)
_FACTOR_LIMITS = {name: x.limits for name, x in OPTIONS.items() if x.limits and x.limits.is_factor}
_CONDITIONAL = ("left", "right", "align", "seed", "offset")  # inputs only where another option gives them an effect
_RESULTS = {"out": "o", "lse": "lse", "max": "max", "sum_exp": "sum_exp"}  # the call's names, and the node's
_OUT, _OUT_AND_LSE = frozenset(("out",)), frozenset(("out", "lse"))
_SAVED = {"d_o": "d_out", "o": "out", "lse": "lse", "d_lse": "d_lse"}  # the backward node's names, and the call's


@dataclass(frozen=True)
class _Structure:
    """The kernel cache's key: all that the code depends on. It holds no array: its mods read inputs by name."""

    target: str
    inputs: tuple[Input, ...]
    settings: tuple[tuple[str, Any], ...]
    code: Hashable
    wanted: frozenset[str] | None
    mods: list[Mod] = field(compare=False)


class PreparedCall(NamedTuple):
    """A `BoundKernel` whose kernel has not been looked up yet."""

    structure: _Structure
    inputs: Mapping[str, Any]
    strides: Mapping[str, tuple[int, ...]]
    into: Sequence[Array] = ()

    def bound(self) -> BoundKernel:
        return BoundKernel(kernel_for(self.structure)._runner, self.inputs, self.strides, self.into)


WARM: dict[_Structure, Kernel] = {}  # those that `warm_up` has compiled whole. They are never dropped


def kernel_for(structure: _Structure) -> Kernel:
    return WARM.get(structure) or _kernel_for(structure)


@lru_cache(maxsize=MAX_KERNELS)
def _kernel_for(structure: _Structure) -> Kernel:
    graph = Graph()
    tensors = {
        x.name: graph._declare_value(x.name, x.dtype) if x.by_value else graph.tensor(x.name, x.shape, dtype=x.dtype)
        for x in structure.inputs
    }
    like_scores = (x for x in structure.inputs if x.name in SCORE_SHAPED)
    own = [size for x in like_scores for size in x.shape[-2:] if str(size).startswith(x.name)]
    if own:
        with graph._building():
            graph._op.bounds = dict.fromkeys(
                map(str, own), (2, MAX_DIM)
            )  # they never broadcast, so tiles can be loaded
    given: dict[str, Any] = {name: tensors[name] for name in TENSOR_OPTIONS if name in tensors}
    options = parse_options(dict(structure.settings))
    vars(options).update(given)
    mods = [replace(mod, reads={read: tensors[name] for read, name in mod.reads.items()}) for mod in structure.mods]
    main = {name: tensors[name] for name in "qkv"}
    if "d_out" in tensors:
        saved = {name: tensors[x] for name, x in _SAVED.items() if x in tensors}
        outputs = graph._add_sdpa_backward(main | saved, options, mods, UNROUNDED in (structure.wanted or ()))
    else:
        node = graph._add_sdpa(main, options, mods)
        outputs = {name: getattr(node, x) for name, x in _RESULTS.items() if name in (structure.wanted or ())}
    for name, result in outputs.items():
        if structure.wanted is None or name in structure.wanted:
            graph.output(result, name)
    return compile(graph, target=structure.target, lazy=True)


def _outgrows_f32(options: ParsedOptions) -> bool:
    """Whether a scale, factor or softcap is outside the range that f32 accumulators allow."""
    largest = LARGEST_FACTOR["f32"]
    for name, limits in _FACTOR_LIMITS.items():
        given = getattr(options, name)
        x = None if given is None or is_per_head(name, given) else checked_scalar(name, given)
        if isinstance(x, float) and (abs(x) > largest or (limits.least == 0 and x < 1 / largest)):
            return True
    return False


def _add_scalars(call: CallInputs, options: ParsedOptions, has_window: bool, real: str) -> None:
    for name in SCALARS:
        x = None if name in _CONDITIONAL else getattr(options, name)
        if x is not None and (is_tensor(x) or not OPTIONS[name].static):
            call.add_scalar(name, x, real if OPTIONS[name].attribute is float else "i64")
            setattr(options, name, None)
    for name in ("right", "align"):  # a wrong one is refused even where it would have no effect
        checked_scalar(name, getattr(options, name))
    if options.causal or has_window:
        call.add_scalar("left", options.left, "i32")
        call.add_scalar("right", 0 if options.causal else options.right, "i32")  # causal is a right window of 0
    if options.causal or has_window or options.alibi is not False:
        call.add_scalar("align", options.align, "i32")
    if options.dropout:
        call.add_scalar("seed", options.seed, "i64")
        call.add_scalar("offset", 0 if options.offset is None else options.offset, "i64")


def _add_arrays(call: CallInputs, options: ParsedOptions) -> None:
    adders = {GivenAs.SCORES: call.add_score_shaped, GivenAs.BLOCK_BITS: call.add_bits,
              GivenAs.PER_HEAD: call.add_per_head, GivenAs.SLOPES: call.add_slopes}  # fmt: skip
    for kind, add in adders.items():
        for name, option in OPTIONS.items():
            if option.kind is kind and is_tensor(x := getattr(options, name)):
                add(name, x)
                setattr(options, name, option.default)
    if mask := options.mod_mask:
        for axis, size in mask.built_for(*(len(call.bound[name].shape) == 3 for name in "qk")).items():
            if call.scores[axis] != size:
                raise mask.misfit(axis, call.scores[axis])


def prepare_call(
    call: CallInputs, options: ParsedOptions, has_window: bool, mods: Sequence[Mod], request: Request
) -> PreparedCall:
    """Adds the options to the call."""
    layout, target, wanted = request
    if not isinstance(target, str | None):
        raise ArgumentTypeError(f'target was {target!r:.60}; it must be a name such as "cpu" or "cuda"')
    target = default_target(call.q) if target is None else target
    if _outgrows_f32(options) and find_target(target).driver == CPU_DRIVER:
        options.compute_dtype = "f64"
    _add_scalars(call, options, has_window, options.accumulator(call.q.dtype))
    _add_arrays(call, options)
    mods = [call.add_reads(mod) for mod in mods]
    settings = tuple((name, getattr(options, name)) for name in _STATIC)
    code = tuple((mod.option, mod.structure, *mod.reads.values()) for mod in mods)
    structure = _Structure(target, tuple(call.inputs), settings, code, wanted, mods)
    q, k, v = (call.bound[name] for name in "qkv")
    shapes = (
        {"dq": q.shape, "dk": k.shape, "dv": v.shape}
        if "d_out" in call.bound
        else {"out": (*q.shape[:-1], v.shape[-1])}
    )
    laid_out = zip(shapes.items(), (q, k, v), strict=False) if layout != "dense" else ()
    return PreparedCall(
        structure, call.bound, {name: result_strides(layout, shape, x.strides) for (name, shape), x in laid_out}
    )


def _check_out(out: Array, call: CallInputs, options: ParsedOptions) -> None:
    """Also takes its type for `out_dtype`."""
    if out.shape != (shape := (*call.q.shape[:-1], call.bound["v"].shape[-1])):
        raise ArgumentError(f"out has shape {out.shape}; it must be {shape}")
    if out.dtype not in (allowed := (options.out_dtype,) if options.out_dtype else dtypes.FLOATS):
        rule = f"{options.out_dtype}, as out_dtype says" if options.out_dtype else f"one of {', '.join(allowed)}"
        raise ArgumentTypeError(f"out has type {out.dtype}; it must be {rule}")
    if out.dtype != call.q.dtype:
        options.out_dtype = out.dtype


def _bind(arrays: Sequence[Any], keywords: Mapping[str, Any], mods: Sequence[Mod], request: Request) -> BoundKernel:
    call = prepare_forward(arrays, keywords, mods, request)
    if WARM and call.structure not in WARM:
        general = prepare_forward(arrays, keywords, mods, request, general=True)
        call = general if general.structure in WARM else call
    return call.bound()


def prepare_forward(
    arrays: Sequence[Any], keywords: Mapping[str, Any], mods: Sequence[Mod], request: Request, general: bool = False
) -> PreparedCall:
    """`arrays` are q, k, v and perhaps out."""
    options, (layout, target, wanted), (q, k, v, *outs) = parse_options(keywords), request, arrays
    if options.dropout and options.seed is None:
        raise ArgumentError(f"dropout is {options.dropout} and there is no seed; deterministic=True needs one")
    request = (layout, target, wanted or (_OUT_AND_LSE if options.return_lse else _OUT))
    call, into = CallInputs(q, k, v, options, general), [describe("out", x) for x in outs]
    for out in into:
        _check_out(out, call, options)
    return prepare_call(call, options, keywords.get("window") is not None, mods, request)._replace(into=into)


def draws_seed(options: Mapping[str, Any]) -> bool:
    """Whether the call has dropout and no seed, so that one must be drawn."""
    if options.get("dropout") is None or options.get("seed") is not None:
        return False
    if not check_value("dropout", options["dropout"]):
        return False
    return parse_options({"deterministic": options.get("deterministic")}).deterministic is not True


def results(
    q: Any,
    k: Any,
    v: Any,
    options: Mapping[str, Any],
    wanted: frozenset[str] | None = None,
    layout: ResultLayout = "dense",
    target: str | None = None,
    out: Any = None,
) -> dict[str, Any]:
    """For adapters: those of "out", "lse", "max" and "sum_exp" that are `wanted`, or else what `attention` gives."""
    if "dropout" in options and draws_seed(options):  # before the call cache, which must not keep a drawn seed
        options = {**options, "seed": secrets.randbits(63)}
    if out is None:
        return cached_call(_bind, (q, k, v), options, (layout, target, wanted))
    check_writeable("out", out)
    outputs = cached_call(_bind, (q, k, v, out), options, (layout, target, wanted))
    mark_written((out,))
    outputs["out"] = out
    return outputs


def attend(
    q: Any,
    k: Any,
    v: Any,
    options: Mapping[str, Any],
    layout: ResultLayout = "dense",
    target: str | None = None,
    out: Any = None,
) -> Any:
    """`attncc.attention` without autograd, with a choice of `out`'s memory layout."""
    outputs = results(q, k, v, options, None, layout, target, out)
    return (outputs["out"], outputs["lse"]) if "lse" in outputs else outputs["out"]
