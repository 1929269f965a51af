"""`torch.func`: `grad` and `vjp` need autograd functions with `setup_context`, and `vmap` a rule for each op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from attncc.core.errors import ArgumentError

from .autograd import align_gradients, refuse_second_derivative, wanted_names
from .ops import attention_op, backward_op
from .static_args import from_text


class TransformedAttention(torch.autograd.Function):
    """Takes the op's `static_args` and `layout`, then q, k, v and its `tensors`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(static_args: str, layout: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(attention_op(*inputs[:3], list(inputs[3:]), [], static_args, layout))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.static_args, ctx.layout = inputs[:2]
        ctx.save_for_backward(*output[:2], *inputs[2:])
        ctx.mark_non_differentiable(*output[2:])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        names = wanted_names(from_text(ctx.static_args), ctx.needs_input_grad[2:])
        needed = "".join("y" if name else "n" for name in names)  # a list would be taken apart
        given = (d_out, d_lse, *ctx.saved_tensors)
        found = _Backward.apply(ctx.static_args, ctx.layout, needed, *given) if any(names) else ()
        return None, None, *align_gradients(found, names)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(static_args: str, layout: str, needed: str, *given: Tensor) -> tuple[Tensor, ...]:
        d_out, d_lse, out, lse, q, k, v, *tensors = given
        flags = [x == "y" for x in needed]
        return tuple(backward_op(q, k, v, tensors, [], static_args, layout, out, lse, d_out, d_lse, flags))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        """There is nothing to save."""

    backward = staticmethod(refuse_second_derivative)


def _call_for_each(op: Callable[..., list[Tensor]], info: Any, axes: Any, *inputs: Any) -> tuple[list[Tensor], Any]:
    """Loops over the mapped axis. It cannot be folded into the batch, whose index mods and dropout see."""
    if not info.batch_size:
        raise ArgumentError("vmap's axis has size 0; attention is mapped one call at a time, so it needs at least 1")

    def pick(n: int, x: Any, axis: int | None) -> Any:
        return x if axis is None else x.select(axis, n)

    found = [op(*tree_map(partial(pick, n), inputs, tuple(axes))) for n in range(info.batch_size)]
    return [torch.stack(parts) for parts in zip(*found, strict=True)], [0] * len(found[0])


attention_op.register_vmap(partial(_call_for_each, attention_op))
backward_op.register_vmap(partial(_call_for_each, backward_op))
