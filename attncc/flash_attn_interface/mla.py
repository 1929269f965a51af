"""`qv`, by which FlashAttention 3 runs MLA: a score is q . k + qv . v.

That is plain attention with the queries [qv, q] and the keys [v, k]. Servers keep v and k side by side in one buffer,
so those keys are a view, and the values are a view of the keys: each cached row is read once.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from attncc.core.errors import ArgumentError
from attncc.flash_attn.checks import check_tensor
from attncc.runtime.autograd import tracked

MOST_COLUMNS_APART = 64  # FlashAttention 3's own limit with qv. A mod's compile time grows fast with its columns
_APART = (
    "qv was given, but the K and V caches are not adjacent columns of one buffer, so q . k runs without the matrix "
    "unit, which is many times slower; store each row as [v, k], and pass views of it"
)


def without_keys(q: Any, k: Any, v: Any, qv: Any, k_descale: Any, v_descale: Any, only_qv: Any) -> tuple[Any, ...]:
    """`(q, k, qv, k_descale)`. With SGLang's `only_qv`, a score is qv . v alone, and `q` and `k` may be None."""
    if not only_qv:
        return q, k, qv, k_descale
    if qv is None:
        raise ArgumentError("only_qv was True; qv must then be given")
    return qv, v, None, v_descale


def check_qv(q: Tensor, v: Tensor, qv: Any, k_descale: Any, v_descale: Any) -> None:
    check_tensor(q, "qv", qv, (*q.shape[:-1], v.shape[-1]), (q.dtype,))
    if not _is_same(k_descale, v_descale):
        raise ArgumentError("k_descale and v_descale are not one tensor; with qv they must be, as v is part of a key")


def absorb_qv(
    q: Tensor, k: Tensor, v: Tensor, qv: Any, options: dict[str, Any], is_cache: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The q, k and v of the same attention without `qv`. It may add options, and never copies a cache."""
    needs_grad = tracked((q, k, v, qv))  # a view that is wider than its source would lose gradients
    if not needs_grad and _precedes(v, k):
        return torch.cat([qv, q], -1), _widened(v, k.shape[-1]), v
    if not needs_grad and _precedes(k, v):
        return torch.cat([q, qv], -1), _widened(k, v.shape[-1]), v
    if needs_grad or not is_cache:
        keys = torch.cat([v, k], -1)
        return torch.cat([qv, q], -1), keys, keys[..., : v.shape[-1]]
    if q.shape[-1] > MOST_COLUMNS_APART:
        raise ArgumentError(
            f"q has {q.shape[-1]} columns; with qv it must have at most {MOST_COLUMNS_APART}, "
            "unless the K and V caches are adjacent columns of one buffer"
        )
    warnings.warn(_APART, RuntimeWarning, stacklevel=1)
    options.setdefault("scale", (q.shape[-1] + qv.shape[-1]) ** -0.5)
    options["score_mod"] = _product_mod(q, k, options)  # the short part: 64 columns of DeepSeek's 576
    if "page_table_v" in options:
        options["page_table_k"] = options["page_table_v"]
    return qv, v, v


def _is_same(x: Tensor | None, y: Tensor | None) -> bool:
    if x is None or y is None:
        return x is y
    return (x.data_ptr(), x.shape, x.stride(), x.dtype) == (y.data_ptr(), y.shape, y.stride(), y.dtype)


def _precedes(first: Tensor, second: Tensor) -> bool:
    """Whether each row of `second` starts where that row of `first` ends."""
    strides = zip(first.shape[:-1], first.stride(), second.stride(), strict=False)
    return (
        first.untyped_storage() is second.untyped_storage()
        and first.stride(-1) == second.stride(-1)
        and second.storage_offset() == first.storage_offset() + first.shape[-1] * first.stride(-1)
        and all(size == 1 or a == b for size, a, b in strides)
    )


def _widened(x: Tensor, columns: int) -> Tensor:
    return x.as_strided((*x.shape[:-1], x.shape[-1] + columns), x.stride())


def _product_mod(q: Tensor, k: Tensor, options: dict[str, Any]) -> Any:
    """Adds q . k to each score. It takes the soft cap out of `options`, since that applies to the sum."""
    cap, starts, table = options.pop("softcap", None), options.get("cu_seq_len_q"), options.get("page_table_k")
    batch, page_size, group = len(k if table is None else table), k.shape[1], q.shape[-2] // k.shape[-2]
    real = torch.promote_types(q.dtype, torch.float32) if q.itemsize > 1 else torch.float32
    factors = torch.ones(batch, k.shape[-2], dtype=real, device=k.device)
    for name in ("scale", "descale_q", "descale_k"):
        factors = factors * options.get(name, 1.0)

    def score_mod(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        query = q[b, i, h] if starts is None else q[starts[b] + i, h]
        key = k[b, j, h // group] if table is None else k[table[b, j // page_size], j % page_size, h // group]
        s = s + factors[b, h // group] * (query.to(real) * key.to(real)).sum()
        return s if cap is None else cap * torch.tanh(s / cap)

    return score_mod
