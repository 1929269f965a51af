"""The custom ops, for whatever looks at a call in place of running it: torch.compile, export and dispatch modes.

`recipe` is the options as JSON, the mods' code included. It refers to `tensors` and `numbers` by position.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncc.core import dtypes
from attncc.frontend.layouts import ResultLayout

from . import launching
from .autograd import refuse_second_derivative, spread, wanted_names
from .recipes import from_text, gradient_names, join

_CALL = "Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] numbers, str recipe, str layout"
_RESULTS = "Tensor out, Tensor lse, Tensor? d_out, Tensor? d_lse"


def _forward(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], numbers: list[int], recipe: str, layout: ResultLayout
) -> list[Tensor]:
    """Gives out, lse and perhaps max."""
    return list(launching.forward(q, k, v, join(from_text(recipe), tensors, numbers) | {"return_lse": True}, layout))


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    numbers: list[int],
    recipe: str,
    layout: ResultLayout,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    needed: list[bool],
) -> list[Tensor]:
    """Gives the gradient of each of q, k, v and `tensors` that is `needed`."""
    options, wanted = from_text(recipe), [name for name in wanted_names(from_text(recipe), needed) if name]
    return launching.backward(d_out, d_lse, (q, k, v, out, lse), join(options, tensors, numbers), layout, wanted)


attention_op = torch.library.custom_op("attncc::attention", _forward, mutates_args=(), schema=f"({_CALL}) -> Tensor[]")
backward_op = torch.library.custom_op(
    "attncc::attention_backward", _backward, mutates_args=(), schema=f"({_CALL}, {_RESULTS}, bool[] needed) -> Tensor[]"
)


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype, layout: ResultLayout) -> Tensor:
    order = (0, 2, 1, 3) if layout == "bshd" and len(shape) == 4 else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _fake_forward(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], numbers: list[int], recipe: str, layout: ResultLayout
) -> list[Tensor]:
    options, dtype = from_text(recipe), q.dtype
    if options.get("out_dtype") is not None:
        dtype = getattr(torch, dtypes.NUMPY[dtypes.canonical(options["out_dtype"], "out_dtype")].name)
    rows = q.shape[:3] if q.ndim == 4 else (q.shape[1], q.shape[0])
    real = torch.float64 if q.dtype == torch.float64 else torch.float32
    statistics = [q.new_empty(rows, dtype=real) for _ in range(2 if options.get(launching.WITH_MAX) else 1)]
    return [_empty(q, (*q.shape[:-1], v.shape[-1]), dtype, layout), *statistics]


def _fake_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    numbers: list[int],
    recipe: str,
    layout: ResultLayout,
    *rest: Any,
) -> list[Tensor]:
    inputs = zip((q, k, v, *tensors), wanted_names(from_text(recipe), rest[-1]), strict=True)
    return [_empty(q, x.shape, x.dtype, layout if n < 3 else "dense") for n, (x, name) in enumerate(inputs) if name]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    q, k, v, tensors, ctx.numbers, ctx.recipe, ctx.layout = inputs
    names = gradient_names(from_text(ctx.recipe), len(tensors))
    ctx.names = [name if x.requires_grad else None for name, x in zip(names, (q, k, v, *tensors), strict=True)]
    ctx.save_for_backward(q, k, v, *output[:2], *tensors)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[2:])


def _differentiate(ctx: Any, given: list[Tensor | None]) -> tuple[Any, ...]:
    q, k, v, out, lse, *tensors = ctx.saved_tensors
    needed = [name is not None for name in ctx.names]
    call = (q, k, v, tensors, ctx.numbers, ctx.recipe, ctx.layout)
    dq, dk, dv, *others = spread(backward_op(*call, out, lse, *given[:2], needed) if any(needed) else [], ctx.names)
    # PyTorch takes an empty list for one of tensors, and wants a list back.
    return dq, dk, dv, others, None if ctx.numbers else [], None, None


attention_op.register_fake(_fake_forward)
backward_op.register_fake(_fake_backward)
attention_op.register_autograd(_differentiate, setup_context=_save)
backward_op.register_autograd(refuse_second_derivative)
