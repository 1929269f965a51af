"""FlashAttention 3's arguments as attncc's options. What version 2 has too is in `attncc.flash_attn`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from attncc.core.errors import ArgumentError
from attncc.flash_attn.checks import FP8, PACKED, PADDED, check_count, check_indices, check_shape, check_tensor
from attncc.flash_attn.conventions import FLOATS, add_alibi, query_offsets, score_options, transposed
from attncc.torch import dispatch

from .mla import absorb_qv, check_qv


def query_places(q: Any, cu_seqlens_q: Any) -> tuple[int, dict[str, Any]]:
    """The batch size, and the option by which attention finds packed queries."""
    check_shape("q", q, PADDED if cu_seqlens_q is None else PACKED)
    if cu_seqlens_q is None:
        return q.shape[0], {}
    check_indices(q, "cu_seqlens_q", cu_seqlens_q, "batch + 1")
    if not cu_seqlens_q.shape[0]:
        raise ArgumentError("cu_seqlens_q is empty; it must hold at least a 0")
    return cu_seqlens_q.shape[0] - 1, {"cu_seq_len_q": cu_seqlens_q}


def shared_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: int,
    *,
    softmax_scale: Any,
    causal: Any,
    window_size: Any,
    attention_chunk: Any,
    softcap: Any,
    descales: tuple[Any, Any, Any],
    sinks: Any,
    qv: Any,
    out: Any,
) -> dict[str, Any]:
    """Checks the arguments that every function takes, before any of them writes to a cache."""
    options = score_options(softmax_scale, causal, (-1, -1) if window_size is None else window_size, softcap)
    check_count("attention_chunk", 0 if attention_chunk is None else attention_chunk)
    if attention_chunk:  # `attend` adds the mask. The window that it implies bounds the kernel's range of keys
        reach = int(attention_chunk) - 1
        options["window"] = tuple([reach if x < 0 else min(x, reach) for x in options.get("window", (-1, -1))])
    for name, descale in zip("qkv", descales, strict=True):
        if descale is not None:
            options[f"descale_{name}"] = _checked_descale(q, f"{name}_descale", descale, batch, k.shape[-2])
    if sinks is not None:
        check_tensor(q, "sinks", sinks, q.shape[-2:-1], FLOATS)
        options["sinks"] = sinks
    if qv is not None:
        check_qv(q, v, qv, *descales[1:])
    if out is not None:
        check_tensor(q, "out", out, (*q.shape[:-1], v.shape[-1]), FLOATS)
        options["out"] = transposed(out)
    elif q.dtype in FP8:
        options["out_dtype"] = "bf16"
    return options


def _checked_descale(q: Tensor, name: str, descale: Any, *sizes: int) -> Tensor:
    shape = getattr(descale, "shape", ())[-2:]
    broadcast = [1 if found == 1 else size for found, size in zip(shape, sizes[2 - len(shape) :], strict=True)]
    check_tensor(q, name, descale, broadcast, FLOATS)
    return descale


def _chunk_mod(chunk: int, offsets: Tensor) -> Any:
    return lambda b, h, i, j: (i + offsets[b]) // chunk == j // chunk


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    *,
    qv: Any = None,
    chunk: int | None = None,
    slopes: Any = None,
    out: Any = None,
    is_cache: bool = False,
) -> Any:
    """`out`, or `(out, lse)` if the options ask. Heads are the last axis but one of every tensor."""
    if qv is not None:
        if slopes is not None:
            raise ArgumentError("alibi_slopes and qv were both given; MLA takes no ALiBi")
        q, k, v = absorb_qv(q, k, v, qv, options, is_cache)
    q, k, v = transposed(q), transposed(k), transposed(v)
    add_alibi(q, k, slopes, options)
    if chunk:
        options["mask_mod"] = _chunk_mod(int(chunk), query_offsets(q, k, options))
    if not options["return_lse"]:
        found = dispatch.attend(q, k, v, options, "bshd")
        return transposed(found) if out is None else out
    found, lse = dispatch.attend(q, k, v, options, "bshd")
    return transposed(found) if out is None else out, lse
