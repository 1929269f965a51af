"""Locates each sequence's rows in padded, packed and paged arrays."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from attncc.testing.scalar_ops import Array


class StoredRows:
    """The queries ("q") or the keys ("kv") of one node. `given` holds its tensors, by option."""

    def __init__(self, side: str, given: Mapping[str, Array], batch: int, capacity: int) -> None:
        self.given, self.packed = given, given[side[0]].ndim == 3
        self.lengths: list[int] = [capacity] * batch
        self.seen: tuple[Array, Array] | None = None  # start and stop of each sequence's keys inside some window
        if f"cu_seq_len_{side}" in given:
            self.offsets = given[f"cu_seq_len_{side}"].ravel()
            self.lengths = np.diff(self.offsets).tolist()
        if f"seq_len_{side}" in given:
            self.lengths = given[f"seq_len_{side}"].ravel().tolist()

    def rows(self, x: Array, batches: slice) -> Array:
        """A view [batch, heads, length, ...] of those sequences. There may be several only if none has a length."""
        b = batches.start
        if self.packed:
            return x[self.offsets[b] :][: self.lengths[b]].swapaxes(0, 1)[None]
        return x[batches, :, : self.lengths[b]]

    def keys(self, name: str, batches: slice, heads: Array) -> Array:
        """Those heads of k or v, as [batch, heads, length, dim], with zeros for keys outside every window."""
        x, table = self.given[name], self.given.get(f"page_table_{name}")
        if table is None:
            found = self.rows(x, batches)[:, heads]
        else:
            page, place = np.divmod(np.arange(self.lengths[batches.start]), x.shape[2])
            pages = table.reshape(len(table), -1)[batches, page].clip(0, len(x) - 1)  # unused entries hold anything
            found = x[pages[:, None], heads[:, None], place]
        if self.seen:
            first, stop = (ends[batches.start] for ends in self.seen)
            found[:, :, :first] = found[:, :, stop:] = 0
        return found
