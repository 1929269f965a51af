"""flash_attn's functions for training and prefill, with fixed or variable lengths (varlen). All have gradients."""

from __future__ import annotations

from typing import Any

import torch

from attncc.core.errors import ArgumentError

from .checks import PACKED, PADDED, PAGED, check_count, check_indices, check_keys, check_shape, is_readable
from .conventions import attend, check_slopes, score_options, training_options


def _results(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slopes: Any, options: dict[str, Any]) -> Any:
    results = attend(q, k, v, slopes, options)
    return (*results, q.new_empty(0)) if options["return_lse"] else results  # without dropout, S_dmask is empty


def _unpacked(name: str, x: Any, form: tuple[str, ...], count: int) -> tuple[torch.Tensor, ...]:
    check_shape(name, x, (*form[:-2], count, *form[-2:]))
    return x.unbind(-3)


def _check_longest(side: str, longest: Any, offsets: torch.Tensor) -> None:
    """Validates `max_seqlen`. The kernels do not use it: they take each length from the offsets."""
    if isinstance(longest, torch.Tensor) and not is_readable(longest):
        return
    check_count(f"max_seqlen_{side}", longest)
    if is_readable(offsets) and (found := max(offsets.diff().tolist(), default=0)) > longest:
        raise ArgumentError(
            f"max_seqlen_{side} was {longest}; it must be at least {found}, the longest length in cu_seqlens_{side}"
        )


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, seqlen, heads, dim]. Causality, the window and ALiBi align the last query and key.

    Returns `out`, or `(out, softmax_lse, S_dmask)` with `return_attn_probs`.
    """
    check_shape("q", q, PADDED)
    check_keys(q, ("k", "v"), k, v, (q.shape[0], "seqlen"))
    check_slopes(q, alibi_slopes, q.shape[0])
    options = score_options(softmax_scale, causal, window_size, softcap)
    options.update(training_options(dropout_p, deterministic, return_attn_probs))
    return _results(q, k, v, alibi_slopes, options)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` of shape [batch, seqlen, 2, heads, dim]."""
    k, v = _unpacked("kv", kv, PADDED, 2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` of shape [batch, seqlen, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv, PADDED, 3)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )  # fmt: skip


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """`flash_attn_func` over [tokens, heads, dim], where sequence b is the tokens from cu_seqlens[b] to [b + 1].

    With a `block_table`, k and v are [blocks, block_size, heads, dim], and `cu_seqlens_k` gives only their lengths.
    """
    check_shape("q", q, PACKED)
    check_keys(q, ("k", "v"), k, v, PACKED[:1] if block_table is None else PAGED[:2])
    check_indices(q, "cu_seqlens_q", cu_seqlens_q, "batch + 1")
    check_indices(q, "cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0])
    _check_longest("q", max_seqlen_q, cu_seqlens_q)
    _check_longest("k", max_seqlen_k, cu_seqlens_k)
    batch = cu_seqlens_q.shape[0] - 1
    check_slopes(q, alibi_slopes, batch)
    options = score_options(softmax_scale, causal, window_size, softcap)
    options.update(training_options(dropout_p, deterministic, return_attn_probs))
    options.update(cu_seq_len_q=cu_seqlens_q, cu_seq_len_kv=cu_seqlens_k)
    if block_table is not None:
        check_indices(q, "block_table", block_table, batch, "blocks")
        options.update(page_table_k=block_table, page_table_v=block_table)
    return _results(q, k, v, alibi_slopes, options)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` of shape [tokens, 2, heads, dim]."""
    k, v = _unpacked("kv", kv, PACKED, 2)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` of shape [tokens, 3, heads, dim]."""
    q, k, v = _unpacked("qkv", qkv, PACKED, 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip
