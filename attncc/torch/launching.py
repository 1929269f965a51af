"""The two calls into the front end, which eager autograd and the custom ops share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncc.core import dtypes
from attncc.frontend.attention import results
from attncc.frontend.backward import gradients
from attncc.frontend.layouts import ResultLayout

from .static_args import Options

WITH_MAX = "with max"  # a private options key: also return the row max, which only FlexAttention exposes
NO_LSE = "no lse"  # another: the custom op may leave out lse, since no backward can follow
_ALL = ("out", "lse", "max")


def torch_dtype(dtype: str) -> Any:
    return getattr(torch, dtypes.NUMPY[dtype].name)


def accumulator_of(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options, layout: ResultLayout) -> Any:
    """Gives out, or a tuple of out, lse and perhaps max. `options` may be changed."""
    wanted = frozenset(_ALL) if options.pop(WITH_MAX, False) else None
    found = results(q, k, v, options, wanted, layout, options.pop("target", None), options.pop("out", None))
    return found["out"] if len(found) == 1 else tuple([found[name] for name in _ALL[: len(found)]])


def _materialised(gradient: Tensor | None) -> Tensor | None:
    """Autograd may hand over zeros that have no memory, or a negation that it has not yet applied."""
    return None if gradient is None or gradient._is_zerotensor() else gradient.resolve_neg()


def dense_gradients(d_out: Tensor | None, d_lse: Tensor | None, out: Tensor) -> tuple[Tensor, Tensor | None]:
    """`d_out` has a stride of 0 after `out.sum()`. Copying it is far cheaper than a kernel for any strides."""
    d_out, d_lse = _materialised(d_out), _materialised(d_lse)
    d_out = torch.zeros_like(out) if d_out is None else d_out
    return d_out if d_out.stride(-1) == 1 else d_out.contiguous(), None if d_lse is None else d_lse.contiguous()


def backward(
    d_out: Tensor | None,
    d_lse: Tensor | None,
    saved: Sequence[Tensor],
    options: Options,
    layout: ResultLayout,
    wanted: Sequence[str],
) -> list[Tensor]:
    """`saved` is q, k, v, out and lse. `options` may be changed."""
    q, k, v, out, lse = saved
    d_out, d_lse = dense_gradients(d_out, d_lse, out)
    # As in PyTorch, repeatable bits must be asked for. A plain False lets a backward use atomics.
    asked = options.get("deterministic") not in (None, "auto", False)
    options["deterministic"] = asked or torch.are_deterministic_algorithms_enabled()
    options.pop(WITH_MAX, None)
    found = gradients(d_out, q, k, v, out, lse, d_lse, options, frozenset(wanted), layout, options.pop("target", None))
    return [found[name] for name in wanted]
