"""Version 3's `flash_attn_with_kvcache`, whose queries and new keys may be packed."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from attncc.core.errors import ArgumentError
from attncc.flash_attn.cache import Cache, without_derivative
from attncc.flash_attn.checks import check_count, check_indices

from .conventions import attend, query_places, shared_options
from .keywords import check_others
from .mla import without_keys


@without_derivative
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    only_qv: bool = False,
    **others: Any,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends to all that the caches then hold.

    With rotary tables, `k` and `q` are first rotated from the position `rotary_seqlens`, or else `cache_seqlens`.
    Returns `out`, or `(out, softmax_lse)` and two empty tensors where the package returns its split-KV buffers.
    """
    check_others("flash_attn_with_kvcache", others)
    if only_qv and v is not None:
        raise ArgumentError("only_qv was True and v was given; append it with attncc.append_kv first")
    q, k_cache, qv, k_descale = without_keys(q, k_cache, v_cache, qv, k_descale, v_descale, only_qv)
    batch, places = query_places(q, cu_seqlens_q)
    cache = Cache(q, batch, k_cache, v_cache, cache_batch_idx, cache_leftpad, page_table, version=3)
    options = shared_options(
        q, k_cache, v_cache, batch, softmax_scale=softmax_scale, causal=causal, window_size=window_size, qv=qv,
        softcap=softcap, attention_chunk=attention_chunk, descales=(q_descale, k_descale, v_descale), sinks=sinks,
        out=out,
    )  # fmt: skip
    check_count("num_splits", num_splits)
    options.update(deterministic=num_splits == 1 or None, return_lse=bool(return_softmax_lse), **places)
    rotary = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "rotary_interleaved": bool(rotary_interleaved)}
    if rotary_seqlens is not None:
        check_indices(q, "rotary_seqlens", rotary_seqlens, batch)
        rotary["rotary_seqlens"] = rotary_seqlens
    offsets = None if k is None else cu_seqlens_k_new  # SGLang passes them without keys too
    q, keys, values = cache.step(k, v, cache_seqlens, options, rotary, offsets)
    results = attend(q, keys, values, options, qv=qv, chunk=attention_chunk, out=out, is_cache=True)
    return (*results, results[1].new_empty(0), results[1].new_empty(0)) if return_softmax_lse else results
