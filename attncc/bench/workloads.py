"""The batches of the decoding suites: a fixed table, sweeps over the batch size, and batches drawn from a seed."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .batches import Batch, Request, serving


class Size(NamedTuple):
    """How large a target's batches are. Lengths are divided by `shrink`."""

    dtype: str
    kv_heads: int
    shrink: int
    most_bytes: int  # of a drawn batch's cache
    most_swept: int  # requests


FULL, SMALL = Size("bf16", 8, 1, 1 << 31, 257), Size("f32", 2, 8, 1 << 27, 72)


def _decodes(size: Size, lengths: Sequence[int], queries: int = 1) -> list[Request]:
    return [Request(queries, max(queries, keys // size.shrink)) for keys in lengths]


def _chunk(size: Size, queries: int, after: int) -> Request:
    return Request(queries // size.shrink, (queries + after) // size.shrink)


def _mixed(count: int) -> list[int]:
    """Lengths spread geometrically, in no order."""
    return np.random.default_rng(0).permutation(np.geomspace(100, 30_000, count).round().astype(int)).tolist()


def _gqa(size: Size, name: str, requests: Sequence[Request], **options: Any) -> Batch:
    return serving(name, size.dtype, requests, 8 * size.kv_heads, size.kv_heads, 128, **options)


def table(size: Size) -> list[Batch]:
    def mla(count: int, heads: int) -> Batch:
        return serving(f"MLA-{heads}", size.dtype, _decodes(size, [4096] * count), heads, 1, 576, latent=512, page=64)

    mixed = _decodes(size, _mixed(64))
    return [
        *(_gqa(size, f"mixed-{count}", _decodes(size, _mixed(count))) for count in (64, 65, 256)),
        _gqa(size, "equal", _decodes(size, [4096] * 128)),
        _gqa(size, "skewed", _decodes(size, [30_000] + [500] * 63)),
        _gqa(size, "speculated", _decodes(size, _mixed(64), queries=4)),
        _gqa(size, "chunked", [*_decodes(size, _mixed(63)), _chunk(size, 512, after=2048)]),
        _gqa(size, "prefill", [_chunk(size, 4096, after=4096)]),
        _gqa(size, "deterministic", mixed, deterministic=True),
        mla(128, heads=16),
        mla(64, heads=128),
        _gqa(size, "fp8-cache", mixed, cache_dtype="f8e4m3"),
        _gqa(size, "int8-cache", mixed, cache_dtype="i8"),
    ]


def sweeps(size: Size) -> list[tuple[Batch, int]]:
    """Each is a batch, and how many of its requests the sweep starts with. No step adds over 1/16 to the work."""
    return [
        (_gqa(size, "skewed", _decodes(size, [30_000] + [500] * (size.most_swept - 1))), 1),
        (_gqa(size, "equal", _decodes(size, [4096] * min(136, size.most_swept))), 16),
    ]


def log_uniform(rng: random.Random, least: int, most: int) -> int:
    """As likely in each octave."""
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def drawn(size: Size, seed: int, number: int) -> Batch:
    """Batch `number` of a seed is the same however many are drawn."""
    rng = random.Random(f"{seed} {number}")
    between = partial(log_uniform, rng)
    group, kv_heads = rng.choice((1, 2, 3, 4, 5, 6, 7, 8, 12, 16)), rng.choice((1, 2, 4, 8, 8))
    kv_heads = min(kv_heads, size.kv_heads) * (4 if group == 1 else 1)
    dim, page = rng.choice((64, 128, 128, 256)), rng.choice((1, 2, 4, 8, 16, 16, 32, 48, 64, 128, 256))
    window = rng.choice((128, 1024, 4096)) // size.shrink if rng.random() < 0.3 else None
    options = {"window": window, "sinks": rng.random() < 0.2, "softcap": 30.0 if rng.random() < 0.2 else None}
    count, longest = between(1, 512), between(1024, 32_768)
    shortest = rng.choice((16, 100, longest // 2, longest))
    speculating, speculated = rng.choice((0, 0, 0.5, 1)), rng.randint(2, 8)
    queries = [speculated if rng.random() < speculating else 1 for _ in range(count)]
    for place in rng.sample(range(count), min(count, rng.choice((0, 0, 0, 1, 3)))):
        queries[place] = between(64, 2048) // size.shrink
    contexts = [between(shortest, longest) // size.shrink for _ in range(count)]
    requests = [Request(n, n + context) for n, context in zip(queries, contexts, strict=True)]
    batch = serving(
        f"drawn-{seed}-{number}", size.dtype, requests, group * kv_heads, kv_heads, dim, page=page, **options
    )
    excess = max(1, batch.token_bytes * sum(contexts) / size.most_bytes)
    return batch.with_requests(Request(n, n + int((keys - n) / excess)) for n, keys in requests)
