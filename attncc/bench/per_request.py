"""PyTorch's SDPA as a baseline for a server's batch, which it can take only one request at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .batch_check import cached
from .batches import Batch
from .cases import Arrays, Case
from .implementations import Implementation


def _arguments(batch: Batch, inputs: Arrays, b: int, q: Any) -> tuple[Any, ...]:
    """The query heads of a KV head are rows of one head, so that SDPA reads it once."""
    keys = batch.seen_keys(batch.requests[b])
    kv = {name: cached(batch, inputs, name, b, keys).contiguous() for name in "kv"}
    for name in batch.narrow:
        kv[name] = (kv[name] * inputs[f"descale_{name}"][b, :, None, None]).to(q.dtype)
    back = torch.arange(len(keys) - len(q), len(keys)).repeat(batch.group)[:, None] - torch.arange(len(keys))
    mask = (back >= 0) & (back <= (batch.window or batch.keys)) if len(q) > 1 else None
    return q.swapaxes(0, 1).reshape(1, batch.kv_heads, -1, batch.dim), kv["k"], kv["v"], mask


def sdpa_per_request(case: Case, inputs: Arrays, target: str) -> Implementation:
    """Each request's keys and values are gathered from their pages and widened here, outside the timing."""
    assert isinstance(case, Batch)
    if case.sinks or case.softcap:
        raise NotImplementedError("SDPA has neither sinks nor a soft cap")
    queries = inputs["q"].split([x.queries for x in case.requests])
    calls = [_arguments(case, inputs, b, q) for b, q in enumerate(queries)]

    def call() -> Arrays:
        found = [scaled_dot_product_attention(*x).reshape(case.heads, -1, case.dim_v) for x in calls]
        return {"o": torch.cat(found, 1).swapaxes(0, 1)}

    return Implementation(call)
