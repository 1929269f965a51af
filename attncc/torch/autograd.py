"""Autograd for eager calls. It goes round the custom op, whose dispatch alone costs as much as a whole call."""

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
from .recipes import Options, gradient_names, join


def wanted_names(recipe: Options, needed: Sequence[bool]) -> list[str | None]:
    """`needed` is for q, k, v and each tensor of the recipe."""
    return [name if need else None for name, need in zip(gradient_names(recipe, len(needed) - 3), needed, strict=True)]


def spread(gradients: Sequence[Tensor], names: Sequence[str | None]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if name else None for name in names]


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise GradientError(NO_SECOND_DERIVATIVE)


def last_derivative(gradients: Sequence[Tensor], *sources: Tensor | None) -> Sequence[Tensor]:
    """Under `create_graph`, ties them to all that they depend on. `once_differentiable` would leave them constants."""
    forbid_derivative(NO_SECOND_DERIVATIVE, gradients, sources)
    return gradients


class Attention(torch.autograd.Function):
    """Gives out, lse and perhaps max. The recipe holds the mods as they were traced, and none of their tensors."""

    @staticmethod
    def forward(
        ctx: Any, recipe: Options, layout: ResultLayout, q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor
    ) -> Any:
        results = launching.forward(q, k, v, join(recipe, tensors) | {"return_lse": True}, layout)
        ctx.recipe, ctx.layout = recipe, layout
        ctx.save_for_backward(q, k, v, *results[:2], *tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[2:])
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        saved, names = ctx.saved_tensors, wanted_names(ctx.recipe, ctx.needs_input_grad[2:])
        wanted, options = [name for name in names if name], join(ctx.recipe, saved[5:])
        gradients = launching.backward(d_out, d_lse, saved[:5], options, ctx.layout, wanted) if wanted else []
        return None, None, *spread(last_derivative(gradients, d_out, d_lse, *saved), names)
