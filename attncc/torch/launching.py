"""The two calls into the front end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncc.frontend.attention import attention
from attncc.frontend.backward import attention_backward

from .recipes import Options


def _laid(x: Tensor, layout: str) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2) if layout == "bshd" and x.ndim == 4 else x


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options, layout: str) -> Any:
    result = attention(q, k, v, **options)
    return (_laid(result[0], layout), *result[1:]) if isinstance(result, tuple) else _laid(result, layout)


def backward(
    d_out: Tensor | None,
    d_lse: Tensor | None,
    saved: Sequence[Tensor],
    options: Options,
    layout: str,
    wanted: list[str],
) -> list[Tensor]:
    """`saved` is q, k, v, out and lse."""
    d_out = torch.zeros_like(saved[3]) if d_out is None else d_out
    if d_out.stride(-1) != 1:  # as after out.sum(). The copy is far cheaper than a kernel for any strides
        d_out = d_out.contiguous()
    if torch.are_deterministic_algorithms_enabled():
        options["deterministic"] = True
    found = attention_backward(d_out, *saved, None if d_lse is None else d_lse.contiguous(), **options)
    named = vars(found) | {f"dcapture{n}": x for n, x in enumerate(found.captures)}
    return [named[name] for name in wanted]
