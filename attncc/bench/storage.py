"""Cases with paged or packed storage. Random data has a fixed seed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .cases import Arrays, Case, Fill
from .layers import Layer


@dataclass(frozen=True)
class Paged(Case):
    """k and v lie in pools of shuffled pages, and share a table."""

    page: int = 16

    SYMBOLIC = False

    def __str__(self) -> str:
        return f"{super().__str__()} in pages of {self.page}"

    def inputs(self, fill: Fill, fill_q_and_k: Fill | None = None) -> dict[str, Any]:
        pool = (self.batch * self.keys // self.page, self.heads // self.group, self.page, self.dim)
        table = np.random.default_rng(0).permutation(pool[0]).astype(np.int32).reshape(self.batch, -1)
        q = fill((self.batch, self.heads, self.queries, self.dim))
        lengths = np.full(self.batch, self.keys, np.int32)
        indices = {"page_table_k": table, "page_table_v": table, "seq_len_kv": lengths}
        return {"q": q, "k": fill(pool), "v": fill(pool)} | indices

    def head_of(self, arrays: Arrays, b: int, h: int) -> dict[str, Any]:
        head = super().head_of({name: arrays[name] for name in ("q", "o") if name in arrays}, b, h)
        for name in {"k", "v"} & set(arrays):
            head[name] = arrays[name][arrays[f"page_table_{name}"][b], h // self.group].reshape(1, 1, -1, self.dim)
        return head


@dataclass(frozen=True)
class Packed(Layer):
    """Sequences lie end to end. Their lengths are drawn uniformly from `shortest` to `keys`."""

    shortest: int = 16

    def _shape(self) -> str:
        return f"{self._heads()} D{self.dim}, {self.batch} lengths from {self.shortest} to {self.keys}"

    @property
    def lengths(self) -> list[int]:
        return [int(n) for n in np.random.default_rng(0).integers(self.shortest, self.keys + 1, self.batch)]

    @property
    def scores(self) -> int:
        return sum(map(self._scores_in, self.lengths))

    @property
    def stats_shape(self) -> tuple[int, ...]:
        return (self.heads, sum(self.lengths))

    def _stored(self, fill: Fill, length: int, dim: int, order: str, group: int = 1) -> Any:
        return fill((sum(self.lengths), self.heads // group, dim))

    def inputs(self, fill: Fill, fill_q_and_k: Fill | None = None) -> dict[str, Any]:
        offsets = np.cumsum([0, *self.lengths], dtype=np.int32)
        return super().inputs(fill, fill_q_and_k) | {"cu_seq_len_q": offsets, "cu_seq_len_kv": offsets}

    def head_of(self, arrays: Arrays, b: int, h: int) -> dict[str, Any]:
        rows = slice(sum(self.lengths[:b]), sum(self.lengths[: b + 1]))
        kept = {name: x.T if name == "stats" else x for name, x in arrays.items() if not name.startswith("cu_")}
        return kept | {
            name: x[rows, h * x.shape[1] // self.heads][None, None] for name, x in kept.items() if x.ndim > 1
        }
