"""FlashAttention 3's functions for fixed and variable lengths (varlen). All have gradients."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from attncc.core.errors import ArgumentError
from attncc.flash_attn.checks import PACKED, PADDED, PAGED, check_count, check_indices, check_keys, check_shape
from attncc.flash_attn.conventions import check_slopes, training_options

from .conventions import attend, query_places, shared_options
from .keywords import check_others, either
from .mla import without_keys


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention over [batch, seqlen, heads, dim]. Causality, the window and chunks align the last query and key.

    Returns `out`, or `(out, softmax_lse)` with `return_attn_probs`.
    """
    check_shape("q", q, PADDED)
    check_keys(q, ("k", "v"), k, v, (q.shape[0], "seqlen"), narrow=True)
    options = shared_options(
        q, k, v, q.shape[0], softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        attention_chunk=attention_chunk, descales=(q_descale, k_descale, v_descale), sinks=sinks, qv=qv, out=out,
    )  # fmt: skip
    options.update(deterministic=deterministic or None, return_lse=bool(return_attn_probs))
    return attend(q, k, v, options, qv=qv, chunk=attention_chunk, out=out)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` of shape [batch, seqlen, 3, heads, dim].

    With `num_heads_q` it may be [batch, seqlen, heads, dim]: the heads of q, then of k, then as many of v.
    """
    if num_heads_q is None or getattr(qkv, "ndim", 0) == 5:
        check_shape("qkv", qkv, (*PADDED[:2], 3, *PADDED[2:]))
        q, k, v = qkv.unbind(2)
    else:
        check_shape("qkv", qkv, PADDED)
        check_count("num_heads_q", num_heads_q)
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 1:
            raise ArgumentError(
                f"num_heads_q was {num_heads_q}; it must leave an even number of qkv's {qkv.shape[2]} heads for k and v"
            )
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    page_table: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    only_qv: bool = False,
    block_table: Tensor | None = None,
    s_aux: Tensor | None = None,
    q_v: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    **others: Any,
) -> Any:
    """`flash_attn_func` over [tokens, heads, dim]. Sequence b starts at cu_seqlens[b], and has seqused[b] tokens.

    With a `page_table`, k and v are [pages, page_size, heads, dim]. Otherwise a side without cu_seqlens is padded.
    `block_table`, `s_aux` and `q_v` are vLLM's names for `page_table`, `sinks` and `qv`.
    """
    check_others("flash_attn_varlen_func", others)
    table, sinks = either(page_table=page_table, block_table=block_table), either(sinks=sinks, s_aux=s_aux)
    q, k, qv, k_descale = without_keys(q, k, v, either(qv=qv, q_v=q_v), k_descale, v_descale, only_qv)
    table_name = "page_table" if block_table is None else "block_table"
    batch, places = _sequences(q, k, v, (cu_seqlens_q, cu_seqlens_k), (seqused_q, seqused_k), table_name, table)
    has_lse = bool(return_attn_probs or return_softmax_lse)
    if q_v is not None and has_lse and others.get("fa_version") == 4:
        raise ArgumentError("fa_version was 4, whose softmax_lse is transposed under q_v; it must be 3")
    if q_v is not None and softmax_scale is None:
        softmax_scale = q.shape[-1] ** -0.5  # vLLM's default does not count the columns of q_v
    options = shared_options(
        q, k, v, batch, softmax_scale=softmax_scale, causal=causal, window_size=window_size, softcap=softcap,
        attention_chunk=attention_chunk, descales=(q_descale, k_descale, v_descale), sinks=sinks, qv=qv, out=out,
    )  # fmt: skip
    check_slopes(q, alibi_slopes, batch)
    check_count("num_splits", num_splits)
    invariant = deterministic or num_splits == 1 or None  # not False, so that a plain `warm_up` covers the call
    options.update(training_options(dropout_p, invariant, False), return_lse=has_lse, **places)
    is_cache = table is not None
    return attend(q, k, v, options, qv=qv, chunk=attention_chunk, slopes=alibi_slopes, out=out, is_cache=is_cache)


def _sequences(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Any, Any], lengths: tuple[Any, Any], table_name: str, table: Any
) -> tuple[int, dict[str, Any]]:
    """The batch size, and the options by which attention finds each sequence."""
    batch, places = query_places(q, offsets[0])
    if offsets[1] is not None:
        check_indices(q, "cu_seqlens_k", offsets[1], batch + 1)
        if table is None or lengths[1] is None:  # pages need only lengths
            places["cu_seq_len_kv"] = offsets[1]
    for name, option, used in zip(("seqused_q", "seqused_k"), ("seq_len_q", "seq_len_kv"), lengths, strict=True):
        if used is not None:
            check_indices(q, name, used, batch)
            places[option] = used
    if table is not None:
        check_indices(q, table_name, table, batch, "pages")
        places.update(page_table_k=table, page_table_v=table)
    leading = PAGED[:2] if table is not None else (batch, "seqlen") if offsets[1] is None else PACKED[:1]
    check_keys(q, ("k", "v"), k, v, leading, narrow=True)
    return batch, places
