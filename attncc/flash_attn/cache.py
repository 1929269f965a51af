"""The KV cache of `flash_attn_with_kvcache`, in versions 2 and 3. Nothing here reads a device's values."""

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

from .checks import PADDED, PAGED, check_count, check_indices, check_keys, check_range, check_tensor, is_readable
from .conventions import FLOATS, transposed

_P = ParamSpec("_P")
LARGEST_PAGE = 128  # a page's size is compiled in, so caches of any capacity share a few


class Cache:
    """Where each sequence's keys are: from `starts` on, in a row of the cache or in the pages of a row of `table`."""

    def __init__(
        self, q: torch.Tensor, batch: int, k: Any, v: Any, rows: Any, starts: Any, table: Any, *, version: int
    ) -> None:
        self.q, self.batch, self.k, self.v, self.rows, self.starts, self.table = q, batch, k, v, rows, starts, table
        self.table_name = "block_table" if version == 2 else "page_table"
        check_keys(q, ("k_cache", "v_cache"), k, v, PADDED[:2] if table is None else PAGED[:2], narrow=version > 2)
        for name, x in (("cache_batch_idx", rows), ("cache_leftpad", starts)):
            if x is not None and table is not None and version == 2:
                raise ArgumentError(f"{name} and block_table were both given; a paged cache takes no {name}")
            if x is not None:
                check_indices(q, name, x, batch)
        if table is not None:
            check_indices(q, self.table_name, table, batch if rows is None else "rows", "blocks")
        self.capacity = k.shape[1] * (1 if table is None else table.shape[1])
        name, self.row_count = ("k_cache", k.shape[0]) if table is None else (self.table_name, table.shape[0])
        if rows is None:
            if self.row_count < batch:
                raise ArgumentError(f"k_cache has {k.shape[0]} rows; without cache_batch_idx it needs q's {batch}")
        elif is_readable(rows):
            check_range("cache_batch_idx", rows, self.row_count - 1, f"a row of {name}")
        elif batch and not self.row_count:
            raise ArgumentError(f"{name} has no rows; cache_batch_idx must name one")
        if table is not None and rows is not None:  # a bad row gets bad pages
            safe = rows.clamp(0, self.row_count - 1)
            self.table, self.rows = torch.where((safe == rows)[:, None], table[safe], -1), None

    def step(
        self, k: Any, v: Any, cache_seqlens: Any, options: dict[str, Any], rotary: dict[str, Any], offsets: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Appends `k` and `v`, if there are any. Returns attention's q, k and v, and adds their places to `options`.

        `rotary` holds `append_kv`'s arguments for RoPE, and `offsets` those of a packed `k`.
        """
        has_new = k is not None or v is not None
        has_tables = rotary["rotary_cos"] is not None or rotary["rotary_sin"] is not None
        if has_new:
            self._check_new_keys(k, v, cache_seqlens, offsets)
        elif has_tables:
            raise ArgumentError(
                "rotary_cos or rotary_sin was given without k and v; they apply only when keys are added"
            )
        q, ends = self.q, self.capacity if cache_seqlens is None and self.starts is not None else cache_seqlens
        if ends is not None:
            added = k.shape[1] if has_new and offsets is None else 0  # `append_kv` checks the room for packed keys
            ends = self._checked_ends(ends, added)
            if self.table is not None and is_readable(ends) and q.ndim == 4 and offsets is None:
                self._check_pages(ends, added, options.get("window", (-1, -1))[0])
        if has_new:
            q, lengths = self._append(k, v, ends, offsets, options, rotary if has_tables else None)
        else:
            lengths = self._lengths(ends)
        keys, values, places = self._keys(lengths)
        options.update(places)
        return q, keys, values

    def _check_new_keys(self, k: Any, v: Any, lengths: Any, offsets: Any) -> None:
        q, types = self.q, tuple(dict.fromkeys((self.q.dtype, self.k.dtype)))
        if offsets is not None:
            check_indices(q, "cu_seqlens_k_new", offsets, self.batch + 1)
        check_tensor(
            q, "k", k, (*((self.batch, "seqlen") if offsets is None else ("tokens",)), *self.k.shape[2:]), types
        )
        check_tensor(q, "v", v, (*k.shape[:-2], *self.v.shape[2:]), (k.dtype,))
        if lengths is None:
            raise ArgumentError("cache_seqlens was None; with k and v it must say where in the cache they go")

    def _checked_ends(self, lengths: Any, added: int) -> torch.Tensor:
        """`cache_seqlens` as a tensor."""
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
            if self.starts is not None and (wrong := (self.starts < 0) | (self.starts > lengths)).any():
                start, end = self.starts[wrong][0].item(), lengths[wrong][0].item()
                raise ArgumentError(f"cache_leftpad holds {start}; it must be from 0 to its cache_seqlens, {end}")
        return lengths

    def _check_pages(self, ends: torch.Tensor, added: int, window_left: int) -> None:
        """On the host, all that the call will touch is checked before any is written."""
        size, ends = self.k.shape[1], ends[:, None]
        firsts = torch.arange(self.table.shape[1]) * size
        used = firsts < ends + added
        if window_left >= 0:
            used &= firsts + size > ends - max(window_left + self.q.shape[1] - added, 0)
        if self.starts is not None:
            used &= firsts + size > self.starts[:, None]
        check_range(self.table_name, self.table[used], self.k.shape[0] - 1, "a block of k_cache")

    def _append(self, k: Any, v: Any, ends: Any, offsets: Any, options: dict[str, Any], rotary: Any) -> tuple[Any, Any]:
        """Returns q, rotated if there are tables, and each sequence's number of keys."""
        given = {"cache_batch_idx": self.rows, "cache_leftpad": self.starts, "page_table": self.table}
        if k.dtype != self.k.dtype:  # otherwise they are already scaled as the cache is
            given.update(descale_k=options.get("descale_k"), descale_v=options.get("descale_v"))
        if rotary is not None:
            for name in ("rotary_cos", "rotary_sin"):
                check_tensor(self.q, name, rotary[name], ("positions", "rotary_dim / 2"), FLOATS)
            given.update(rotary, q=transposed(self.q), cu_seq_len_q=options.get("cu_seq_len_q"))
            given["q_advances"] = options["causal"] or "window" in options
        by_head = map(transposed, (k, v, self.k, self.v))
        q, lengths = append_kv(*by_head, cache_seqlens=ends, cu_seq_len_kv=offsets, **given)
        return self.q if q is None else transposed(q), lengths

    def _lengths(self, ends: Any) -> Any:
        """Each sequence's number of keys, if none are added. As from `append_kv`, it is -1 for a bad row or padding."""
        lengths = ends
        if self.starts is not None:
            lengths = torch.where((self.starts >= 0) & (ends <= self.capacity) & (ends >= 0), ends - self.starts, -1)
        if self.rows is not None and not is_readable(self.rows):
            inside = (self.rows >= 0) & (self.rows < self.row_count)
            lengths = torch.where(inside, self.capacity if lengths is None else lengths, -1)
        return lengths

    def _keys(self, lengths: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        """Views of the caches, and the options by which attention finds each sequence in them."""
        options = {} if lengths is None else {"seq_len_kv": lengths}
        if self.table is not None and (self.starts is None or not self.k.numel() or not self.capacity):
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
        if self.table is not None:  # pages of one key, inside the table's. A bad page of the table stays bad
            rows = self.table.gather(1, (pages // self.k.shape[1]).clamp(0, self.table.shape[1] - 1)).long()
            inside = (rows >= 0) & (rows < self.k.shape[0])
            return torch.where(inside, rows * per_row + pages % self.k.shape[1] * per_page, -1)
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


def without_derivative(function: Callable[_P, Any]) -> Callable[_P, Any]:
    """Keeps the caches out of autograd's graph. A backward that reaches the results raises."""

    @wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> Any:
        with torch.no_grad():
            results = function(*arguments, **keywords)
        why = "flash_attn_with_kvcache has no derivative; train with flash_attn_func, or detach its inputs"
        forbid_derivative(why, results if isinstance(results, tuple) else [results], (*arguments, *keywords.values()))
        return results

    return call
