"""`ring_attention`: its argument checks and its autograd function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.torch.autograd import align_gradients, forbid_second_derivative, wanted_names
from attncc.torch.dispatch import autocast, check_differentiable, check_tensors
from attncc.torch.launching import dense_gradients, torch_dtype
from attncc.torch.static_args import Options, join, split

from . import rotation
from .blocks import MAX_TOKENS
from .layouts import check_layout, spans_of
from .ring import RankRing
from .schedule import KeyBand, steps_of
from .settings import resolve_options


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: rotation.RingPlan, static_args: Options, out_dtype: torch.dtype, *inputs: Tensor
    ) -> Any:
        q, k, v, *tensors = inputs
        out, statistics = rotation.forward(plan, q, k, v, join(static_args, tensors))
        if out_dtype.itemsize == 1:  # rounding to fp8 saturates
            out.clamp_(-torch.finfo(out_dtype).max, torch.finfo(out_dtype).max)
        out = out.to(out_dtype)
        ctx.plan, ctx.static_args, ctx.inputs = plan, static_args, len(inputs)
        ctx.save_for_backward(out, *inputs, *[x for pair in statistics for x in pair])
        ctx.set_materialize_grads(False)
        return out, statistics[0].lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        ring, names = ctx.plan.ring, wanted_names(ctx.static_args, ctx.needs_input_grad[3:])
        with ring.deferring_errors():
            out, *saved = ctx.saved_tensors
            inputs, pairs = saved[: ctx.inputs], saved[ctx.inputs :]
            statistics = list(map(rotation.RowStatistics, pairs[::2], pairs[1::2]))
            d_out, d_lse = dense_gradients(d_out, d_lse, out)
        ring.synchronise("the backward of ring_attention", {})
        q, k, v, *tensors = inputs
        wanted = {name: x for name, x in zip(names, inputs, strict=True) if name}
        with torch.no_grad():
            options = join(ctx.static_args, tensors)
            found = rotation.backward(ctx.plan, (d_out, d_lse, q, out), statistics, k, v, options, wanted)
        gradients = forbid_second_derivative([found[x] for x in wanted], d_out, d_lse, *inputs)
        return None, None, None, *align_gradients(gradients, names)


def _check_shards(ring: RankRing, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Any]:
    """Checks this rank's q, k and v. Returns the properties that must be equal on every rank."""
    invariants: dict[str, Any] = {"the device of q": q.device.type}
    ring.check_device("q", q)
    if (dtype := dtypes.canonical(q.dtype, "the type of q")) not in dtypes.FLOATS:
        raise ArgumentTypeError(f"q has type {q.dtype}; it must be a float type")
    narrow = [torch_dtype(x) for x in dtypes.NARROW_CACHES if dtype in dtypes.WIDE_QUERIES]
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 4 or x.shape[0] != q.shape[0]:
            raise ArgumentError(
                f"{name} has shape {tuple(x.shape)}; it must be [batch, heads, seq, dim], with q's batch"
            )
        if x.dtype not in (q.dtype, *narrow) or x.device != q.device:
            allowed = f"like q, {q.dtype} on {q.device}" + ", or a narrow cache there, of fp8 or int8" * bool(narrow)
            raise ArgumentTypeError(f"{name} is {x.dtype} on {x.device}; it must be {allowed}")
        invariants[f"the type of {name}"] = x.dtype
        invariants[f"the shape of {name}"] = [*x.shape[:2], "S", x.shape[3]]
    if k.shape[2] != v.shape[2]:
        raise ArgumentError(f"k has {k.shape[2]} tokens and v {v.shape[2]}; they must match")
    return invariants


@torch.compiler.disable  # type: ignore[untyped-decorator]
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, group: Any = None, *, layout: str = "contiguous", **options: Any
) -> Any:
    """This rank's rows of `attncc.torch.attention` over a sequence that the ranks of `group` hold between them.

    `q`, `k` and `v` are this rank's shards, [batch, heads, seq, dim], in `layout`: "contiguous", or "zigzag", which
    balances causal work. The options, their tensors and the positions that mods see are those of the whole sequence.
    Every rank must make the call, and its backward. Gradients of the options' tensors are this rank's share.
    """
    ring, lengths = RankRing(group, q), (0, 0)
    invariants: dict[str, Any] = {}
    with ring.deferring_errors():
        check_layout(layout)
        check_tensors(q=q, k=k, v=v)
        q, k, v = autocast(q, k, v)
        invariants = {"layout": layout} | _check_shards(ring, q, k, v)
        lengths = q.shape[2], k.shape[2]
    len_q, len_kv = ring.synchronise("ring_attention", invariants, lengths)
    if (longest := max(sum(len_q), sum(len_kv))) > MAX_TOKENS:
        raise ArgumentError(f"the ranks hold {longest} tokens between them; it must be at most {MAX_TOKENS}")
    with ring.deferring_errors():
        settings = resolve_options(q, sum(len_q), sum(len_kv), options)
        static_args, tensors, _ = split(settings.options)
        needed = [torch.is_grad_enabled() and x.requires_grad for x in (q, k, v, *tensors)]
        names = [name for name in wanted_names(static_args, needed) if name]
        if names:
            check_differentiable(static_args)
        invariants = settings.invariants | {"the need for gradients": names}
    ring.synchronise("ring_attention", invariants)
    steps = steps_of(ring.rank, layout, len_q, len_kv, settings.band or KeyBand())
    plan = rotation.RingPlan(ring, steps, spans_of("q", layout, len_q)[ring.rank], len_kv, settings.band is not None)
    out, lse = _RingAttention.apply(plan, static_args, settings.out_dtype, q, k, v, *tensors)
    return (out, lse) if settings.return_lse else out
