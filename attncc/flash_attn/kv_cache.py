"""`flash_attn_with_kvcache`: appends to a KV cache in place, and attends to it. It never reads a device's values."""

from __future__ import annotations

from typing import Any

import torch

from .cache import Cache, without_derivative
from .checks import PADDED, check_count, check_shape
from .conventions import attend, check_slopes, score_options


@without_derivative
def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends to all that the caches then hold.

    With rotary tables, `k` is first rotated by its position in the cache. So is `q` under `causal` or a window; else
    every query takes `cache_seqlens`. Returns `out`, or `(out, softmax_lse)`. A backward through them raises.
    """
    check_shape("q", q, PADDED)
    cache = Cache(q, q.shape[0], k_cache, v_cache, cache_batch_idx, cache_leftpad, block_table, version=2)
    check_slopes(q, alibi_slopes, q.shape[0])
    check_count("num_splits", num_splits)
    options = score_options(softmax_scale, causal, window_size, softcap)
    options.update(deterministic=num_splits == 1, return_lse=bool(return_softmax_lse))  # deterministic: no split-KV
    rotary = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "rotary_interleaved": bool(rotary_interleaved)}
    return attend(*cache.step(k, v, cache_seqlens, options, rotary), alibi_slopes, options)
