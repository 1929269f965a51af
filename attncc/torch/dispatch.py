"""The path that all of `attncc.torch` shares: it normalises the options, and picks the cheapest route to the kernel."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError, GradientError, TraceError
from attncc.core.options import MODS, AttentionOptions, shows_options
from attncc.frontend.layouts import ResultLayout
from attncc.frontend.traced import Captured
from attncc.frontend.tracer import Mod, trace

from . import launching
from .autograd import Attention
from .block_masks import lower_block_mask
from .dynamo import Subgraph, capture_mod
from .ops import attention_op, attention_out_op
from .seeds import draw_seed
from .static_args import PLAIN, Options, split, to_text
from .transforms import TransformedAttention

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_ORDINARY = (Tensor, torch.nn.Parameter)


@shows_options
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    target: str | None = None,
    out: Tensor | None = None,
    **options: Unpack[AttentionOptions],
) -> Any:
    """`attncc.attention` with autograd, for `q`, `k`, `v`, `bias`, `sinks` and the tensors that `score_mod` reads.

    `lse` is differentiable too. Without a `seed`, dropout draws one from PyTorch's generator for the device.
    As in PyTorch, a call with `out` has no derivative, and autocast leaves it alone.
    """
    given: Options = options if target is None else {**options, "target": target}  # type: ignore[assignment]
    return attend(q, k, v, given if out is None else {**given, "out": out}, "dense")


def attend_uncast(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """For `attncc.attention`, whose results have the same type whether or not they need a gradient."""
    if not _is_any_autocast_enabled() or q.is_meta:
        return attend(q, k, v, options, "dense")
    with torch.autocast(q.device.type, enabled=False):
        return attend(q, k, v, options, "dense")


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, layout: ResultLayout) -> Any:
    """`layout` says how out and the gradients lie in memory. `options`, which may be changed, may hold "out"."""
    if is_dynamo_compiling():
        return _attend_in_dynamo(q, k, v, options, layout)
    is_ordinary = type(q) is type(k) is type(v) is Tensor and not q.is_meta
    if is_ordinary and not (_needs_custom_op() or _is_any_autocast_enabled() or options.get("dropout")):
        # The fast path: common calls have nothing to normalise.
        grad_enabled = is_grad_enabled()
        if grad_enabled and (q.requires_grad or k.requires_grad or v.requires_grad):
            if PLAIN.issuperset(map(type, options.values())) and options.keys().isdisjoint(MODS):
                results = Attention.apply(dict(options), layout, q, k, v)
                return results if options.get("return_lse") else results[0]
        else:
            for x in options.values():
                if type(x) not in PLAIN and not _is_constant(x, grad_enabled):
                    break
            else:
                return launching.forward(q, k, v, options, layout)
    return _attend_eagerly(q, k, v, options, layout)


def check_tensors(**named: object) -> None:
    for name, x in named.items():
        if not isinstance(x, Tensor):
            raise ArgumentTypeError(f"{name} was of type {type(x).__name__}; it must be a PyTorch tensor")
        if x.is_nested:
            raise ArgumentTypeError(f"{name} is a nested tensor; it must be an ordinary one")


def check_differentiable(options: Options) -> None:
    """Raises if the traced score mod has no derivative."""
    if (mod := options.get("score_mod")) is not None and mod.no_backward:
        raise TraceError(mod.no_backward)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if _is_any_autocast_enabled() and not q.is_meta and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = [x.to(dtype) if x.dtype in _AUTOCAST_TYPES else x for x in (q, k, v)]
    return q, k, v


def _needs_custom_op() -> bool:
    """Whether a dispatch mode, forward AD, a functorch transform or the JIT tracer must see the call as an op."""
    has_mode = _len_torch_dispatch_stack() > 0 or forward_ad._current_level >= 0
    return has_mode or _are_functorch_transforms_active() or _is_tracing()


def _is_compiled_inference() -> bool:
    """torch.compile traces again when the grad mode changes. An exported program may be differentiated later."""
    compiles = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return compiles and not is_grad_enabled() and not _are_functorch_transforms_active()


def _is_constant(x: Any, grad_enabled: bool) -> bool:
    if type(x) is tuple:
        return PLAIN.issuperset(map(type, x))
    return not (grad_enabled and x.requires_grad) if type(x) in _ORDINARY else type(x) is Mod and not grad_enabled


def _normalise(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor, str]:
    """Applies autocast, draws dropout's seed and lowers the block mask. Also returns the mods' float type."""
    check_tensors(q=q, k=k, v=v)
    if options.get("out") is None:
        q, k, v = autocast(q, k, v)
    else:
        check_tensors(out=options["out"])
    if options.get("block_mask") is not None:
        lower_block_mask(q, k, v, options)
    if options.get("dropout") and options.get("seed") is None:
        options["seed"] = draw_seed(q)
    asked = options.get("compute_dtype")
    is_wide = q.dtype == torch.float64 or (asked is not None and dtypes.canonical(asked, "compute_dtype") == "f64")
    return q, k, v, "f64" if is_wide else "f32"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_eagerly(q: Tensor, k: Tensor, v: Tensor, options: Options, layout: ResultLayout) -> Any:
    q, k, v, real = _normalise(q, k, v, options)
    # Traced here, outside autograd's function: what PyTorch itself evaluates in a mod, such as t[2], joins its graph.
    for name in MODS:
        if options.get(name) is not None:
            options[name] = trace(name, options[name], real, q, fold=False)
    return _run(q, k, v, options, layout)


def _attend_in_dynamo(q: Tensor, k: Tensor, v: Tensor, options: Options, layout: ResultLayout) -> Any:
    q, k, v, real = _normalise(q, k, v, options)
    given = {name: x.array if isinstance(x, Captured) else x for name, x in options.items() if x is not None}
    mods, like = {}, q
    for x in (k, given.get("bias")):
        like = x if isinstance(x, Tensor) and x.requires_grad else like
    for name in MODS:
        if name in given:
            mods[name] = capture_mod(name, given.pop(name), torch.float64 if real == "f64" else torch.float32, like)
            if mods[name][0] is None:
                return _attend_eagerly(q, k, v, options, layout)
    return _attend_in_graph(q, k, v, given, mods, real, layout)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend_in_graph(
    q: Tensor, k: Tensor, v: Tensor, options: Options, mods: Options, real: str, layout: ResultLayout
) -> Any:
    options = dict(options)
    for name, (mod, placeholders) in mods.items():
        if isinstance(mod, Subgraph):
            options[name] = trace(name, mod.as_mod(placeholders), real, q, fold=False)
        elif name == "score_mod":  # Dynamo asks only for shapes, and whether there will be a gradient
            options["bias"] = mod if mod.requires_grad else options.get("bias")
    return _run(q, k, v, options, layout)


def _run(q: Tensor, k: Tensor, v: Tensor, options: Options, layout: ResultLayout) -> Any:
    out = options.pop("out", None)
    static_args, tensors, numbers = split(options)
    inputs = (q, k, v, *tensors) if out is None else (q, k, v, *tensors, out)
    needs_grad = is_grad_enabled() and any(x.requires_grad for x in inputs)
    if out is not None and (needs_grad or _are_functorch_transforms_active()):
        if needs_grad:
            raise GradientError(
                "a tensor requires a gradient, but a call with out= has no derivative; drop out, or use torch.no_grad()"
            )
        raise ArgumentError("out was given inside a torch.func transform, which cannot write in place; drop out")
    if needs_grad:
        check_differentiable(options)
    if _needs_custom_op() or q.is_meta or not all(type(x) in _ORDINARY for x in inputs):
        if any(forward_ad.unpack_dual(x).tangent is not None for x in inputs):
            raise ArgumentError("a tensor has a tangent, but there is no forward-mode derivative; use backward()")
        if layout == "inputs":  # a fake kernel must know the strides
            layout = "bshd" if q.ndim == 4 and q.stride(1) < q.stride(2) else "dense"
        if out is not None:
            results = (out, attention_out_op(q, k, v, tensors, numbers, to_text(static_args), out))
        elif _are_functorch_transforms_active() and not numbers:
            results = TransformedAttention.apply(to_text(static_args), layout, *inputs)
        else:
            if _is_compiled_inference() and not (options.get("return_lse") or options.get(launching.WITH_MAX)):
                static_args[launching.NO_LSE] = True  # the kernel of an eager call, and so of a warm-up
            results = tuple(attention_op(q, k, v, tensors, numbers, to_text(static_args), layout))
    elif needs_grad:
        results = Attention.apply(static_args, layout, *inputs)
    else:
        return launching.forward(q, k, v, options | {"out": out}, layout)
    return results if options.get("return_lse") else results[0]
