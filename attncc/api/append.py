"""`attncc.append_kv`, for the arrays of any library. A call that PyTorch traces goes through a custom op."""

from __future__ import annotations

import sys
from typing import Any

from attncc.core.errors import GradientError
from attncc.frontend.append import append
from attncc.runtime.autograd import tracked

from .attention import is_traced


def append_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    *,
    cache_seqlens: Any = None,
    cu_seq_len_kv: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    page_table: Any = None,
    slot_mapping: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    rotary_interleaved: bool = False,
    rotary_seqlens: Any = None,
    positions: Any = None,
    q: Any = None,
    cu_seq_len_q: Any = None,
    q_advances: bool = True,
    descale_k: Any = None,
    descale_v: Any = None,
    target: str | None = None,
) -> tuple[Any, Any]:
    """Writes new keys and values into their caches in place: after `cache_seqlens`, or at `slot_mapping`.

    Axes are those of `attention`. With rotary tables, `k` and `q` are first rotated by their positions. A cache gets
    `k / descale_k`, saturated if it has 8 bits. Returns the rotated `q` and the sequences' new lengths, which are
    `attention`'s `q` and `seq_len_kv`. The first is None without `q`, and the second with slots.
    """
    named = {
        "k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": cache_seqlens,
        "cu_seq_len_kv": cu_seq_len_kv, "cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad,
        "page_table": page_table, "slot_mapping": slot_mapping, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin,
        "rotary_seqlens": rotary_seqlens, "positions": positions, "q": q, "cu_seq_len_q": cu_seq_len_q,
        "descale_k": descale_k, "descale_v": descale_v,
    }  # fmt: skip
    given = {name: x for name, x in named.items() if x is not None}
    flags = {"rotary_interleaved": rotary_interleaved, "q_advances": q_advances}
    if tracked([x for x in given.values() if not isinstance(x, (int, float))]):
        raise GradientError("a tensor requires a gradient, but append_kv has none; detach it, or use torch.no_grad()")
    if (torch := sys.modules.get("torch")) is not None and isinstance(k, torch.Tensor) and is_traced(torch):
        from attncc.torch.append import append_by_op

        return append_by_op(given, flags, target)
    return append(given | flags, target)
