"""The custom ops, for whatever traces a call: torch.compile, export and dispatch modes.

`static_args` is the options as JSON, the mods' code included. It refers to `tensors` and `numbers` by position.
The schema calls it `recipe`, and saved exported programs name their arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncc.core import dtypes
from attncc.frontend.layouts import ResultLayout

from . import launching
from .autograd import align_gradients, refuse_second_derivative, wanted_names
from .static_args import from_text, join

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] numbers, str recipe"
_CALL = f"{_INPUTS}, str layout"
_RESULTS = "Tensor out, Tensor lse, Tensor? d_out, Tensor? d_lse"


def _forward(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], numbers: list[int], static_args: str, layout: ResultLayout
) -> list[Tensor]:
    """Gives out, and unless the call says NO_LSE, lse and perhaps max."""
    options = join(from_text(static_args), tensors, numbers)
    if options.pop(launching.NO_LSE, False):
        return [launching.forward(q, k, v, options, layout)]
    return list(launching.forward(q, k, v, options | {"return_lse": True}, layout))


def _forward_into(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], numbers: list[int], static_args: str, out: Tensor
) -> Tensor:
    """Gives lse, or an empty tensor if the call does not ask for it."""
    found = launching.forward(q, k, v, join(from_text(static_args), tensors, numbers) | {"out": out}, "dense")
    return q.new_empty(0) if found is out else found[1]


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    numbers: list[int],
    static_args: str,
    layout: ResultLayout,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    needed: list[bool],
) -> list[Tensor]:
    """Gives the gradient of each of q, k, v and `tensors` that is `needed`."""
    options = from_text(static_args)
    wanted = [name for name in wanted_names(options, needed) if name]
    return launching.backward(d_out, d_lse, (q, k, v, out, lse), join(options, tensors, numbers), layout, wanted)


attention_op = torch.library.custom_op("attncc::attention", _forward, mutates_args=(), schema=f"({_CALL}) -> Tensor[]")
attention_out_op = torch.library.custom_op(
    "attncc::attention_out", _forward_into, mutates_args=("out",), schema=f"({_INPUTS}, Tensor(a!) out) -> Tensor"
)
backward_op = torch.library.custom_op(
    "attncc::attention_backward", _backward, mutates_args=(), schema=f"({_CALL}, {_RESULTS}, bool[] needed) -> Tensor[]"
)


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype, layout: ResultLayout) -> Tensor:
    order = (0, 2, 1, 3) if layout == "bshd" and len(shape) == 4 else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _fake_forward(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], numbers: list[int], static_args: str, layout: ResultLayout
) -> list[Tensor]:
    options, dtype = from_text(static_args), q.dtype
    if options.get("out_dtype") is not None:
        dtype = launching.torch_dtype(dtypes.canonical(options["out_dtype"], "out_dtype"))
    rows = q.shape[:3] if q.ndim == 4 else (q.shape[1], q.shape[0])
    real = launching.accumulator_of(q)
    count = 0 if options.get(launching.NO_LSE) else 2 if options.get(launching.WITH_MAX) else 1
    statistics = [q.new_empty(rows, dtype=real) for _ in range(count)]
    return [_empty(q, (*q.shape[:-1], v.shape[-1]), dtype, layout), *statistics]


def _fake_forward_into(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], numbers: list[int], static_args: str, out: Tensor
) -> Tensor:
    if not from_text(static_args).get("return_lse"):
        return q.new_empty(0)
    return _fake_forward(q, k, v, tensors, numbers, static_args, "dense")[1]


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    _, static_args, layout, *_, needed = rest
    inputs = zip((q, k, v, *tensors), wanted_names(from_text(static_args), needed), strict=True)
    return [
        _empty(q, x.shape, *((q.dtype, layout) if n < 3 else (x.dtype, "dense")))  # autograd rounds a narrow cache's
        for n, (x, name) in enumerate(inputs)
        if name
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    q, k, v, tensors, ctx.numbers, ctx.static_args, ctx.layout = inputs
    ctx.names = wanted_names(from_text(ctx.static_args), [x.requires_grad for x in (q, k, v, *tensors)])
    ctx.save_for_backward(q, k, v, *output[:2], *tensors)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[2:])


def _differentiate(ctx: Any, given: list[Tensor | None]) -> tuple[Any, ...]:
    q, k, v, out, lse, *tensors = ctx.saved_tensors
    needed = [name is not None for name in ctx.names]
    call = (q, k, v, tensors, ctx.numbers, ctx.static_args, ctx.layout)
    gradients = backward_op(*call, out, lse, *given[:2], needed) if any(needed) else []
    dq, dk, dv, *others = align_gradients(gradients, ctx.names)
    # PyTorch takes an empty list for one of tensors, and wants a list back.
    return dq, dk, dv, others, None if ctx.numbers else [], None, None


attention_op.register_fake(_fake_forward)
attention_out_op.register_fake(_fake_forward_into)
backward_op.register_fake(_fake_backward)
attention_op.register_autograd(_differentiate, setup_context=_save)
backward_op.register_autograd(refuse_second_derivative)
