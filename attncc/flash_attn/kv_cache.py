"""`flash_attn_with_kvcache`: appends to a KV cache in place, and attends to it. It never reads a device's values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import torch

from attncc.api.append import append_kv
from attncc.core.errors import ArgumentError
from attncc.runtime.autograd import forbid_derivative

from .checks import PADDED, check_count, check_indices, check_keys, check_range, check_shape, check_tensor, is_readable
from .conventions import FLOATS, attend, check_slopes, score_options

_P = ParamSpec("_P")
LARGEST_PAGE = 128  # a page's size is compiled in, so caches of any capacity share a few


class _Cache:
    """Where each sequence's keys are: in a row of the cache from `starts` to `ends`, or in the blocks of `table`."""

    def __init__(self, q: torch.Tensor, k: Any, v: Any, rows: Any, starts: Any, table: Any) -> None:
        self.q, self.k, self.v, self.rows, self.starts, self.table = q, k, v, rows, starts, table
        self.batch = q.shape[0]
        check_keys(q, ("k_cache", "v_cache"), k, v, PADDED[:2] if table is None else ("blocks", "block_size"))
        self.capacity = k.shape[1]
        for name, x in (("cache_batch_idx", rows), ("cache_leftpad", starts)):
            if x is not None and table is not None:
                raise ArgumentError(f"{name} and block_table were both given; a paged cache takes no {name}")
            if x is not None:
                check_indices(q, name, x, self.batch)
        if table is not None:
            check_indices(q, "block_table", table, self.batch, "blocks")
            self.capacity *= table.shape[1]
        elif rows is None and k.shape[0] < self.batch:
            raise ArgumentError(f"k_cache has {k.shape[0]} rows; without cache_batch_idx it needs q's {self.batch}")
        elif rows is not None and is_readable(rows):
            check_range("cache_batch_idx", rows, k.shape[0] - 1, "a row of k_cache")
        elif rows is not None and self.batch and not k.shape[0]:
            raise ArgumentError("k_cache has no rows; cache_batch_idx must name one")

    def checked_ends(self, lengths: Any, added: int, window_reach: int | None) -> torch.Tensor:
        """`cache_seqlens` as a tensor. On the host, all that the call will touch is checked before any is written.

        `window_reach` is the most cached keys that a query's window can hold.
        """
        why, greatest = f"since the cache has room for {self.capacity} keys and {added} are new", self.capacity - added
        if isinstance(lengths, torch.Tensor):
            check_indices(self.q, "cache_seqlens", lengths, self.batch)
            if greatest < 0:
                raise ArgumentError(f"k has {added} keys; the cache has room for only {self.capacity}")
        else:
            check_count("cache_seqlens", lengths)
            if lengths > greatest:
                raise ArgumentError(f"cache_seqlens was {lengths}; it must be at most {greatest}, {why}")
            lengths = torch.full((self.batch,), lengths, dtype=torch.int32, device=self.q.device)
        if is_readable(lengths):
            check_range("cache_seqlens", lengths, greatest, why)
            if self.table is not None:
                firsts, ends = torch.arange(self.table.shape[1]) * self.k.shape[1], lengths[:, None]
                used = firsts < ends + added
                used &= True if window_reach is None else firsts + self.k.shape[1] > ends - window_reach
                check_range("block_table", self.table[used], self.k.shape[0] - 1, "a block of k_cache")
            if self.starts is not None and (wrong := (self.starts < 0) | (self.starts > lengths)).any():
                start, end = self.starts[wrong][0].item(), lengths[wrong][0].item()
                raise ArgumentError(f"cache_leftpad holds {start}; it must be from 0 to its cache_seqlens, {end}")
        return lengths

    def append(self, k: torch.Tensor, v: torch.Tensor, ends: torch.Tensor, rotary: dict[str, Any]) -> tuple[Any, Any]:
        """Returns q, rotated if there are tables, and each sequence's number of keys."""
        places = {"cache_batch_idx": self.rows, "cache_leftpad": self.starts, "page_table": self.table}
        q = self.q.transpose(1, 2) if rotary else None
        k, v, k_cache, v_cache = (x.transpose(1, 2) for x in (k, v, self.k, self.v))
        q, lengths = append_kv(k, v, k_cache, v_cache, cache_seqlens=ends, q=q, **places, **rotary)
        return self.q if q is None else q.transpose(1, 2), lengths

    def lengths(self, ends: Any) -> Any:
        """Each sequence's number of keys, if none are added. As from `append`, it is -1 for a bad row or padding."""
        lengths = ends
        if self.starts is not None:
            lengths = torch.where((self.starts >= 0) & (ends <= self.capacity) & (ends >= 0), ends - self.starts, -1)
        if self.rows is not None and not is_readable(self.rows):
            inside = (self.rows >= 0) & (self.rows < self.k.shape[0])
            lengths = torch.where(inside, self.capacity if lengths is None else lengths, -1)
        return lengths

    def keys(self, lengths: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        """Views of the caches, and the options by which attention finds each sequence in them."""
        options = {} if lengths is None else {"seq_len_kv": lengths}
        if self.table is not None:
            return self.k, self.v, options | {"page_table_k": self.table, "page_table_v": self.table}
        if not self.capacity or not self.batch:
            return self.k[:1].expand(self.batch, -1, -1, -1), self.v[:1].expand(self.batch, -1, -1, -1), {}
        if self.rows is None and self.starts is None:
            return self.k[: self.batch], self.v[: self.batch], options
        # A mask would let NaN in the left padding spread. Pages of one key never touch it.
        size = _gcd(self.capacity, LARGEST_PAGE) if self.starts is None else 1
        (k, k_steps), (v, v_steps) = _as_pages(self.k, size), _as_pages(self.v, size)
        table = self._page_table(size, *k_steps)
        v_table = table if v_steps == k_steps else self._page_table(size, *v_steps)
        return k, v, options | {"page_table_k": table, "page_table_v": v_table}

    def _page_table(self, size: int, per_row: int, per_page: int) -> torch.Tensor:
        pages = torch.arange(self.capacity // size, device=self.q.device)
        pages = pages if self.starts is None else pages + self.starts[:, None]
        rows = torch.arange(self.batch, device=self.q.device) if self.rows is None else self.rows
        return torch.add(pages * per_page, rows[:, None], alpha=per_row)


def _gcd(a: int, b: int) -> int:
    """Under torch.compile, this specialises on symbolic sizes."""
    return math.gcd(operator.index(a), operator.index(b))


def _as_pages(cache: torch.Tensor, size: int) -> tuple[torch.Tensor, tuple[int, int]]:
    """Views a cache of any strides as a pool of pages. Also returns the page-index strides of a row and of a page."""
    rows, pages = cache.shape[0], cache.shape[1] // size
    row_stride, page_stride = cache.stride(0) * (rows > 1), cache.stride(1) * size * (pages > 1)
    stride = _gcd(row_stride, page_stride)
    per_row, per_page = (x // max(stride, 1) for x in (row_stride, page_stride))
    count = (rows - 1) * per_row + (pages - 1) * per_page + 1
    return cache.as_strided((count, size, *cache.shape[2:]), (stride, *cache.stride()[1:])), (per_row, per_page)


def _check_new_keys(cache: _Cache, k: Any, v: Any, lengths: Any) -> None:
    q = cache.q
    check_tensor(q, "k", k, (cache.batch, "seqlen", *cache.k.shape[2:]), (q.dtype,))
    check_tensor(q, "v", v, (*k.shape[:2], *cache.v.shape[2:]), (q.dtype,))
    if lengths is None:
        raise ArgumentError("cache_seqlens was None; with k and v it must say where in the cache they go")


def _without_derivative(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """Keeps the caches out of autograd's graph. A backward that reaches the results raises."""

    @wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> Any:
        with torch.no_grad():
            results = function(*arguments, **keywords)
        why = "flash_attn_with_kvcache has no derivative; train with flash_attn_func, or detach its inputs"
        forbid_derivative(why, results if isinstance(results, tuple) else [results], (*arguments, *keywords.values()))
        return results

    return call


@_without_derivative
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
    cache = _Cache(q, k_cache, v_cache, cache_batch_idx, cache_leftpad, block_table)
    check_slopes(q, alibi_slopes, q.shape[0])
    check_count("num_splits", num_splits)
    options = score_options(softmax_scale, causal, window_size, softcap)
    options.update(deterministic=num_splits == 1, return_lse=bool(return_softmax_lse))  # deterministic: no split-KV
    if k is not None or v is not None:
        _check_new_keys(cache, k, v, cache_seqlens)
    elif rotary_cos is not None or rotary_sin is not None:
        raise ArgumentError("rotary_cos or rotary_sin was given without k and v; they apply only when keys are added")
    if cache_seqlens is None and cache_leftpad is not None:
        cache_seqlens = cache.capacity
    added = 0 if k is None else k.shape[1]
    left = options.get("window", (-1, -1))[0]
    window_reach = None if left < 0 else max(left + q.shape[1] - added, 0)
    ends: Any = None if cache_seqlens is None else cache.checked_ends(cache_seqlens, added, window_reach)
    if k is None or v is None:
        lengths = cache.lengths(ends)
    else:
        rotary: dict[str, Any] = {}
        if rotary_cos is not None or rotary_sin is not None:
            check_tensor(q, "rotary_cos", rotary_cos, ("positions", "rotary_dim / 2"), FLOATS)
            check_tensor(q, "rotary_sin", rotary_sin, ("positions", "rotary_dim / 2"), FLOATS)
            rotary = {
                "rotary_cos": rotary_cos,
                "rotary_sin": rotary_sin,
                "rotary_interleaved": bool(rotary_interleaved),
            }
            rotary["q_advances"] = options["causal"] or "window" in options
        q, lengths = cache.append(k, v, ends, rotary)
    keys, values, places = cache.keys(lengths)
    return attend(q, keys, values, alibi_slopes, options | places)
