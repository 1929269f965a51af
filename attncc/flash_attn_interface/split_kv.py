"""FlashAttention 3's functions around split-KV: the plan that comes before it, and the merge that comes after."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attncc.api.merge import merge
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.flash_attn.checks import PADDED, check_shape, check_tensor
from attncc.flash_attn.conventions import FLOATS


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: Any,
    **named_hints: Any,
) -> Tensor:
    """An empty plan, since each call schedules itself from its lengths. Servers can slice and copy it as usual."""
    check_shape("cache_seqlens", cache_seqlens, ("batch",))
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`(out, softmax_lse)` from [splits, batch, seqlen, heads, dim] and [splits, batch, seqlen, heads]."""
    check_shape("out_partial", out_partial, ("splits", *PADDED))
    check_tensor(out_partial, "lse_partial", lse_partial, out_partial.shape[:-1], FLOATS)
    if out_dtype is not None and out_dtype not in FLOATS:
        raise ArgumentTypeError(f"out_dtype was {out_dtype!r:.60}; it must be {' or '.join(map(str, FLOATS))}")
    if out is not None:
        check_tensor(out_partial, "out", out, out_partial.shape[1:], FLOATS if out_dtype is None else (out_dtype,))
    if not len(out_partial):
        raise ArgumentError("out_partial has no splits; it must have at least one")
    merged, lse = merge(out_partial, lse_partial)  # each row is merged alone, so the order of the axes does not matter
    return (merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged)), lse
