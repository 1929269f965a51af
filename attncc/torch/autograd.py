"""Autograd for eager calls. It bypasses the custom op, whose dispatch alone costs as much as a whole call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attncc.core.errors import GradientError
from attncc.frontend.backward import NO_SECOND_DERIVATIVE
from attncc.frontend.layouts import ResultLayout
from attncc.runtime.autograd import forbid_derivative

from . import launching
from .static_args import Options, gradient_names, join


def wanted_names(static_args: Options, needed: Sequence[bool]) -> list[str | None]:
    """The name of each needed gradient, or None. `needed` is for q, k, v and the options' tensors."""
    return [
        name if need else None for name, need in zip(gradient_names(static_args, len(needed) - 3), needed, strict=True)
    ]


def align_gradients(gradients: Sequence[Tensor], names: Sequence[str | None]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if name else None for name in names]


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise GradientError(NO_SECOND_DERIVATIVE)


def forbid_second_derivative(gradients: Sequence[Tensor], *sources: Tensor | None) -> Sequence[Tensor]:
    """Makes differentiating the gradients raise. `once_differentiable` could silently leave them constants."""
    forbid_derivative(NO_SECOND_DERIVATIVE, gradients, sources)
    return gradients


class Attention(torch.autograd.Function):
    """Returns out, lse and perhaps max. `static_args` holds the traced mods, but none of their tensors."""

    @staticmethod
    def forward(
        ctx: Any, static_args: Options, layout: ResultLayout, q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor
    ) -> Any:
        results = launching.forward(q, k, v, join(static_args, tensors) | {"return_lse": True}, layout)
        ctx.static_args, ctx.layout = static_args, layout
        ctx.save_for_backward(q, k, v, *results[:2], *tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[2:])
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        saved, names = ctx.saved_tensors, wanted_names(ctx.static_args, ctx.needs_input_grad[2:])
        wanted, options = [name for name in names if name], join(ctx.static_args, saved[5:])
        gradients = launching.backward(d_out, d_lse, saved[:5], options, ctx.layout, wanted) if wanted else []
        return None, None, *align_gradients(forbid_second_derivative(gradients, d_out, d_lse, *saved), names)
