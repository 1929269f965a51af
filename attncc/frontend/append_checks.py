"""Checks the indices of an `append_kv` call whose arrays are on the host, before anything is written."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attncc.core.errors import ArgumentError
from attncc.core.options import LARGEST_FACTOR
from attncc.dialects.graph.append import DESCALES, INDICES
from attncc.runtime.arrays import Array
from attncc.runtime.signature import Signature

_ELEMENT_COST = 16  # of moving one element, in multiply-adds


def checked_descale(name: str, x: float) -> float:
    largest = LARGEST_FACTOR["f32"]
    if not 1 / largest <= abs(x) <= largest:
        raise ArgumentError(f"{name} holds {x}; its magnitude must be from {1 / largest:g} to {largest:g}")
    return float(x)


def _check_range(name: str, x: Any, least: int, greatest: Any, why: str) -> None:
    """`greatest` is a number, or one for each element."""
    if (wrong := (x < least) | (x > greatest)).any():
        bound = np.broadcast_to(greatest, x.shape)[wrong][0]
        raise ArgumentError(f"{name} holds {x[wrong][0]}; it must be from {least} to {bound}, {why}")


def _counts(name: str, offsets: Any, shape: tuple[int, ...], batch: int) -> Any:
    """How many tokens each sequence has."""
    if offsets is None:
        return np.full(batch, shape[2])
    if offsets[0] != 0 or offsets[-1] > shape[0] or (offsets[1:] < offsets[:-1]).any():
        raise ArgumentError(
            f"{name} is {offsets!s:.80}; it must rise from 0 to at most {shape[0]}, the number of tokens"
        )
    return offsets[1:] - offsets[:-1]


@dataclass(frozen=True)
class AppendSignature(Signature):
    q_advances: bool = True

    @property
    def has_indices(self) -> bool:
        return True

    def work(self, arrays: Mapping[str, Array]) -> float:
        return _ELEMENT_COST * sum(math.prod(arrays[name].shape) for name in "qkv" if name in arrays)

    def check_indices(self, arrays: Mapping[str, Array], read: Callable[[str], Any], values: Sequence[int]) -> None:
        given = {name: read(name).astype(np.int64) for name in INDICES if name in arrays}
        shapes = {name: x.shape for name, x in arrays.items()}
        for name in DESCALES:
            if name in arrays and (sizes := np.abs(read(name).astype(np.float64))).size:
                checked_descale(name, sizes.min()), checked_descale(name, sizes.max())
        if "slot_mapping" in given:
            pages, _, page_size, _ = shapes["k_cache"]
            _check_range("slot_mapping", given["slot_mapping"], -1, pages * page_size - 1, "where -1 skips a token")
        else:
            self._check_sequences(given, shapes)
        if (positions := given.get("positions")) is not None:
            if "slot_mapping" in given and "q" not in shapes:
                positions = positions[given["slot_mapping"] >= 0]
            elif "cu_seq_len_kv" in given:
                positions = positions[: given["cu_seq_len_kv"][-1]]
            _check_range("positions", positions, 0, shapes["rotary_cos"][0] - 1, "a row of rotary_cos")

    def _check_sequences(self, given: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        (pages, _, page_size, _), starts, table = shapes["k_cache"], given["cache_seqlens"], given.get("page_table")
        counts = _counts("cu_seq_len_kv", given.get("cu_seq_len_kv"), shapes["k"], len(starts))
        capacity = page_size * (1 if table is None else table.shape[1])
        _check_range("cache_seqlens", starts, 0, capacity - counts, f"for its new keys to fit the cache's {capacity}")
        if "cache_batch_idx" in given:
            _check_range("cache_batch_idx", given["cache_batch_idx"], 0, pages - 1, "a row of k_cache")
        if "cache_leftpad" in given:
            _check_range("cache_leftpad", given["cache_leftpad"], 0, starts, "its cache_seqlens")
        if table is not None:
            firsts = np.arange(table.shape[1]) * page_size
            used = (
                (firsts < (starts + counts)[:, None]) & (firsts + page_size > starts[:, None]) & (counts > 0)[:, None]
            )
            _check_range("page_table", table[used], 0, pages - 1, "a page of k_cache")
        if "rotary_cos" in shapes and "positions" not in given:
            if "q" in shapes:
                queries = _counts("cu_seq_len_q", given.get("cu_seq_len_q"), shapes["q"], len(starts))
                counts = np.maximum(counts, queries if self.q_advances else np.minimum(queries, 1))
            name, rows = "rotary_seqlens" if "rotary_seqlens" in given else "cache_seqlens", shapes["rotary_cos"][0]
            why = f"for its new tokens to lie within the {rows} rows of rotary_cos"
            _check_range(name, given[name][counts > 0], 0, (rows - counts)[counts > 0], why)
