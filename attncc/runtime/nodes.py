"""Checks a call against one attention node: derived sizes, sequence lengths and page tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from attncc.core.errors import ArgumentError
from attncc.core.options import MASK_TILE, PER_KV_HEAD, SCORE_SHAPED

Shape: TypeAlias = tuple[int, ...]
Results: TypeAlias = tuple[tuple[str, tuple[int | str, ...]], ...]  # of nodes: a name and a shape for each
MAX_ROWS = 2**31 - 1  # of one node: batch * heads * queries
MAX_ELEMENTS = 2**52  # of a result, so that no offset into the workspace overflows
_MASK_BYTE = (MASK_TILE, 8 * MASK_TILE)  # the queries and the keys that one byte of a block mask covers


@dataclass(frozen=True)
class NodeSpec:
    """Fields name tensors. `tensors[n]` supplies `options[n]`; `reads` are those that are indexed for each score.

    `scores` is (B, Hq, Sq, Skv) as the graph has it. A symbol there that no tensor has gets its value from `sizes`.
    `window` is empty, or holds left, right and align: each a number, or the name of a tensor.
    """

    q: str
    k: str
    v: str
    scores: tuple[int | str, ...]
    reads: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    window: tuple[int | str, ...] = ()

    @cached_property
    def given(self) -> dict[str, str]:
        return {"q": self.q, "k": self.k, "v": self.v} | dict(zip(self.options, self.tensors, strict=True))

    @cached_property
    def has_lengths(self) -> bool:
        return any("seq_len" in option for option in self.options)

    @cached_property
    def has_indices(self) -> bool:
        """Whether `check_values` has anything to check."""
        return self.has_lengths or any("page_table" in option for option in self.options)

    def label(self, option: str) -> str:
        return option if self.given[option] == option else f"{option} (the tensor {self.given[option]})"

    def sizes(self, shapes: Mapping[str, Shape]) -> Shape:
        """The scores' shape in one call."""
        q = shapes[self.q]
        batch = q[0] if len(q) == 4 else shapes[self.given["cu_seq_len_q"]][0] - 1
        return batch, q[1], q[2 if len(q) == 4 else 0], self._key_count("k", shapes)

    def _key_count(self, side: str, shapes: Mapping[str, Shape]) -> int:
        shape = shapes[self.given[side]]
        if table := self.given.get(f"page_table_{side}"):
            return math.prod(shapes[table][1:]) * shape[2]
        return shape[2 if len(shape) == 4 else 0]

    def check_shapes(self, shapes: Mapping[str, Shape]) -> Shape:
        """Checks what matching symbols do not already guarantee. Returns the scores' shape."""
        scores = batch, heads, queries, keys = self.sizes(shapes)
        for name in (self.k, self.v):
            shared = shapes[name][1]
            if heads and (not shared or heads % shared):
                raise ArgumentError(f"{name} has {shared} heads; that must divide the {heads} of {self.q}")
        if math.prod(shapes[self.q][:-1]) > MAX_ROWS:
            raise ArgumentError(f"{self.q} has shape {shapes[self.q]}; batch * heads * queries must be below 2^31")
        if (values := self._key_count("v", shapes)) != keys:
            raise ArgumentError(
                f"{self.k} reaches {keys} keys and {self.v} {values} (pages * page_size); they must match"
            )
        for option, name in self.given.items():
            if allowed := self._shape_rule(option, shapes[name], scores):
                raise ArgumentError(f"{self.label(option)} has shape {shapes[name]}; it must {allowed}")
        for name in self.reads if batch * heads * queries * keys else ():
            if 0 in shapes[name]:
                raise ArgumentError(f"{name} has shape {shapes[name]}; a tensor that a mod reads must not be empty")
        return scores

    def _shape_rule(self, option: str, shape: Shape, scores: Shape) -> str | None:
        batch, heads, queries, keys = scores
        paged = f"page_table_{option[-1]}" in self.given and option in ("k", "v", "page_table_k", "page_table_v")
        if paged and 0 in shape and batch * heads * queries:
            return "hold at least one page while there are queries"
        if option.startswith("cu_seq_len") and (shape[0] != batch + 1 or not shape[0]):
            return f"have B + 1 = {max(batch, 0) + 1} entries"
        padded = option in ("k", "v") and len(shape) == 4 and not paged
        if (padded or option.startswith(("seq_len", "page_table"))) and shape[0] != batch:
            return f"have the batch size {batch}"
        if option in SCORE_SHAPED:
            sizes = ((1,) * (4 - len(shape)) + shape)[: 2 if self.has_lengths else 4]
            if any(size not in (1, full) for size, full in zip(sizes, scores, strict=False)):
                return f"broadcast to that of the scores, {scores}"
        if option == "alibi" and shape[:-1] not in ((), (1,), (batch,)):
            return f"be ({heads},) or ({batch}, {heads})"
        if option in PER_KV_HEAD and len(shape) == 2 and shape[0] not in (1, batch):
            return f"have 1 or {batch} rows: one for each sequence"
        if option == "block_mask":
            tiles = (-(-queries // _MASK_BYTE[0]), -(-keys // _MASK_BYTE[1]))
            if shape[0] not in (1, batch) or not (self.has_lengths or shape[2:] == tiles):
                return f"be {(batch, heads, *tiles)}, where the first two may be 1"
        return None

    def check_values(self, shapes: Mapping[str, Shape], read: Callable[[str], NDArray[Any]]) -> None:
        """Checks lengths and page tables on the host, after `check_shapes`. `read` gives a tensor's values by name."""
        batch, _, *capacity = self.sizes(shapes)
        lengths = [
            self._lengths(side, size, batch, len(shapes[self.given[side[0]]]) == 3, read)
            for side, size in zip(("q", "kv"), capacity, strict=True)
        ]
        for option, name in self.given.items():
            if option in SCORE_SHAPED or option == "block_mask":
                self._check_reach(option, shapes[name], [max(each, default=0) for each in lengths])
            elif option.startswith("page_table"):
                self._check_pages(option, shapes[self.given[option[-1]]], lengths, read)

    def seen_keys(self, lengths: Sequence[Any], read: Callable[[str], NDArray[Any]]) -> tuple[Any, Any]:
        """Each sequence's [start, stop) of keys inside some query's window, given the query and key lengths."""
        (queries, keys), unbounded = map(np.asarray, lengths), (-1, -1, 0)
        left, right, align = (x if isinstance(x, int) else read(x).item() for x in self.window or unbounded)
        spare = np.maximum(keys - queries, 0)
        before = np.maximum(spare - left, 0) * (align and left >= 0)
        after = np.maximum(spare - right, 0) * (not align and right >= 0)
        return before, np.where(queries > 0, keys - after, 0)

    def _lengths(
        self, side: str, capacity: int, batch: int, packed: bool, read: Callable[[str], NDArray[Any]]
    ) -> list[int]:
        lengths = rooms = [capacity] * batch
        if (option := f"cu_seq_len_{side}") in self.given:
            offsets = read(self.given[option]).ravel().tolist()
            lengths = list(map(int.__sub__, offsets[1:], offsets))
            if offsets[0] != 0:
                raise ArgumentError(f"{self.label(option)} starts at {offsets[0]}; it must start at 0")
            if min(lengths, default=0) < 0:
                n = lengths.index(min(lengths))
                raise ArgumentError(
                    f"{self.label(option)} falls from {offsets[n]} to {offsets[n + 1]}; it must never fall"
                )
            if packed and offsets[-1] > capacity:
                raise ArgumentError(f"{self.label(option)} ends at {offsets[-1]}; there are only {capacity} tokens")
            rooms = lengths if packed else rooms
        if f"seq_len_{side}" in self.given:
            lengths = read(self.given[option := f"seq_len_{side}"]).ravel().tolist()
        if lengths is not rooms and lengths and (min(lengths) < 0 or any(map(int.__gt__, lengths, rooms))):
            n = next(n for n, length in enumerate(lengths) if not 0 <= length <= rooms[n])
            why = f", the room that cu_seq_len_{side} gives it" * packed
            raise ArgumentError(
                f"{self.label(option)} gives sequence {n} the length {lengths[n]}; it must be from 0 to {rooms[n]}{why}"
            )
        return lengths

    def _check_reach(self, option: str, shape: Shape, longest: list[int]) -> None:
        sizes = (1, 1, *shape)[-2:]
        if option == "block_mask":
            least = tuple(-(-length // tile) for length, tile in zip(longest, _MASK_BYTE, strict=True))
            if sizes[0] < least[0] or sizes[1] < least[1]:
                raise ArgumentError(
                    f"{self.label(option)} has shape {shape}; for these lengths its last sizes must be at least {least}"
                )
        elif any(size != 1 and size < length for size, length in zip(sizes, longest, strict=True)):
            raise ArgumentError(
                f"{self.label(option)} has shape {shape}; each of its last two sizes must be 1 "
                f"or at least the longest length, {tuple(longest)}"
            )

    def _check_pages(
        self, option: str, pool: Shape, lengths: list[list[int]], read: Callable[[str], NDArray[Any]]
    ) -> None:
        table = read(self.given[option])
        if not table.size or (table.min() >= 0 and table.max() < pool[0]):
            return
        table, (first, stop) = table.reshape(len(table), -1), self.seen_keys(lengths, read)
        starts = np.arange(table.shape[1]) * pool[2]
        used = (starts < stop[:, None]) & (starts + pool[2] > first[:, None]) & (first < stop)[:, None]
        if (wrong := used & ((table < 0) | (table >= pool[0]))).any():
            b, n = np.argwhere(wrong)[0]
            raise ArgumentError(
                f"{self.label(option)} holds {table[b, n]} at [{b}, {n}]; "
                f"a page that is used must be from 0 to {pool[0] - 1}"
            )


def with_results(
    given: Mapping[str, Shape],
    declared: Iterable[tuple[str, tuple[int | str, ...]]],
    nodes: Sequence[NodeSpec],
    results: Results,
) -> dict[str, Shape]:
    """Adds the shapes of results to those of the `declared` tensors that are given, which have been checked."""
    shapes = dict(given)
    if not results:
        return shapes
    sizes = {dim: size for name, dims in declared for dim, size in zip(dims, given.get(name, ()), strict=False)}
    for node in (*nodes, None):  # a size that a node derives may be in the shapes of later results
        for name, dims in results:
            if all(isinstance(dim, int) or dim in sizes for dim in dims):
                shapes[name] = tuple(dim if isinstance(dim, int) else sizes[dim] for dim in dims)
        if node is not None:
            sizes = dict(zip(node.scores, node.sizes(shapes), strict=True)) | sizes
    for name, _ in results:
        if math.prod(shape := shapes[name]) >= MAX_ELEMENTS or math.prod(shape[:-1]) > MAX_ROWS:
            raise ArgumentError(f"{name} has shape {shape}; it must have fewer than 2^31 rows and 2^52 elements")
    return shapes
