"""Batches as an inference server sends them: packed queries over a paged KV cache. Nothing here needs PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from attncc.core.dtypes import NUMPY

from .cases import NARROW_SPREAD, Arrays, Case, Fill


class Request(NamedTuple):
    """`keys` includes those of the new tokens, so the last query sees the last key."""

    queries: int
    keys: int


@dataclass(frozen=True)
class Batch(Case):
    """Causal attention, aligned at the bottom right. `serving` makes one; `queries` and `keys` are the longest.

    The pools are stored as vLLM's are, [pages, page_size, heads, dim], and their pages are shuffled. They hold only
    pages that some query sees: the table's other entries are 0.
    """

    name: str = ""
    requests: tuple[Request, ...] = ()
    page: int = 16
    latent: int | None = None  # MLA: v is a view of this many of k's first columns
    cache_dtype: str | None = None  # narrower than q, with a descale for each request and KV head
    window: int | None = None  # the keys that a query sees before its own
    sinks: bool = False
    softcap: float | None = None

    SYMBOLIC = False

    def __str__(self) -> str:
        def span(sizes: Iterable[int]) -> str:
            least, most = min(found := list(sizes)), max(found)
            return f"{least}-{most}" if least < most else str(most)

        queries, keys = zip(*self.requests, strict=True)
        options = {"Dv": self.latent, "page": self.page, "window": self.window, "cap": self.softcap}
        words = [
            f"{self.name}: {self.dtype} B{self.batch} Hq{self.heads} Hkv{self.kv_heads}",
            f"Sq{span(queries)} Skv{span(keys)} D{self.dim}",
            *(f"{name}{value:g}" for name, value in options.items() if value),
        ]
        return " ".join(words + ["sinks"] * self.sinks)

    def with_requests(self, requests: Iterable[Request]) -> Batch:
        found = tuple(requests)
        queries, keys = zip(*found, strict=True)
        return replace(self, requests=found, batch=len(found), queries=max(queries), keys=max(keys))

    @property
    def kv_heads(self) -> int:
        return self.heads // self.group

    @property
    def dim_v(self) -> int:
        return self.latent or self.dim

    @property
    def narrow(self) -> Mapping[str, str]:
        return dict.fromkeys("kv", self.cache_dtype) if self.cache_dtype else {}

    @property
    def offsets(self) -> list[int]:
        """Where each request's queries start, and where the last one's end."""
        return np.cumsum([0, *(x.queries for x in self.requests)]).tolist()

    def seen_keys(self, request: Request) -> range:
        """The keys that at least one of its queries sees."""
        return range(max(0, request.keys - request.queries - self.window) if self.window else 0, request.keys)

    @property
    def scores(self) -> int:
        most = (self.window or self.keys) + 1
        return sum(int(np.arange(keys - queries + 1, keys + 1).clip(max=most).sum()) for queries, keys in self.requests)

    @property
    def token_bytes(self) -> int:
        """What one token takes in the cache."""
        return self.kv_heads * self.dim * (1 if self.latent else 2) * NUMPY[self.cache_dtype or self.dtype].itemsize

    def kv_bytes(self, inputs: Arrays) -> int:
        return self.token_bytes * sum(len(self.seen_keys(x)) for x in self.requests)

    def options(self, inputs: Arrays) -> dict[str, Any]:
        options = super().options(inputs) | {"align": "bottom_right"} | self.score_options
        tables = dict.fromkeys(("page_table_k", "page_table_v"), options.pop("page_table"))
        return options | tables

    @property
    def score_options(self) -> dict[str, Any]:
        return {"window": self.window and (self.window, 0), "softcap": self.softcap}

    def inputs(self, fill: Fill, fill_q_and_k: Fill | None = None) -> dict[str, Any]:
        rng, table = np.random.default_rng(0), np.zeros((self.batch, -(-self.keys // self.page)), np.int32)
        used = np.zeros(table.shape, bool)
        for row, keys in zip(used, map(self.seen_keys, self.requests), strict=True):
            row[keys.start // self.page : -(-keys.stop // self.page)] = True
        pool = (int(used.sum()), self.page, self.kv_heads, self.dim)
        table[used] = rng.permutation(pool[0])
        k = fill(pool).swapaxes(1, 2)
        inputs = {
            "q": fill((self.offsets[-1], self.heads, self.dim)),
            "k": k,
            "v": k[..., : self.latent] if self.latent else fill(pool).swapaxes(1, 2),
            "cu_seq_len_q": np.array(self.offsets, np.int32),
            "seq_len_kv": np.array([x.keys for x in self.requests], np.int32),
            "page_table": table,
        }
        if self.sinks:
            inputs["sinks"] = rng.uniform(0, 6, self.heads).astype(np.float32)
        for name in self.narrow:
            descales = rng.uniform(0.5, 1.5, (self.batch, self.kv_heads)) / NARROW_SPREAD
            inputs[f"descale_{name}"] = descales.astype(np.float32)
        return inputs

    def first(self, count: int, inputs: Arrays) -> tuple[Batch, Arrays]:
        """The batch of the first `count` requests, on views of these inputs."""
        rows = {"q": self.offsets[count], "cu_seq_len_q": count + 1, "k": None, "v": None, "sinks": None}
        views = {name: x[: rows.get(name, count)] for name, x in inputs.items()}
        return self.with_requests(self.requests[:count]), views


def serving(
    name: str, dtype: str, requests: Iterable[Request], heads: int, kv_heads: int, dim: int, **options: Any
) -> Batch:
    empty = Batch(dtype, 0, heads, 0, 0, dim, causal=True, group=heads // kv_heads, name=name, **options)
    return empty.with_requests(requests)
