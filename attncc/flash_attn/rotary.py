"""Rotary position embedding (RoPE), as `flash_attn_with_kvcache` applies it to new queries and keys."""

from __future__ import annotations

from typing import Any

import torch

from attncc.core.errors import ArgumentError
from attncc.torch.launching import accumulator_of

from .checks import check_tensor
from .conventions import FLOATS


def check_tables(cos: Any, sin: Any, q: torch.Tensor) -> int:
    """Checks the cos and sin tables, and returns their number of positions."""
    check_tensor(q, "rotary_cos", cos, ("positions", "rotary_dim / 2"), FLOATS)
    check_tensor(q, "rotary_sin", sin, cos.shape, FLOATS)
    if 2 * (pairs := cos.shape[1]) > q.shape[-1]:
        raise ArgumentError(f"rotary_cos has {pairs} columns; it must have at most {q.shape[-1] // 2}, half of q's")
    return cos.shape[0]


def angles_at(positions: torch.Tensor, cos: Any, sin: Any, q: torch.Tensor) -> list[torch.Tensor]:
    """The tables' rows for `rotated`. They are widened so that a result is rounded only once."""
    return [table[positions[:, :, None]].to(accumulator_of(q)) for table in (cos, sin)]


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """`x` is [batch, seqlen, heads, dim], and the others [batch, seqlen or 1, 1, pairs], in at least f32."""
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    a, b, result = x[..., first], x[..., second], x.clone(memory_format=torch.contiguous_format)
    result[..., first] = torch.addcmul(a * cos, b, sin, value=-1)
    result[..., second] = torch.addcmul(b * cos, a, sin)
    return result
