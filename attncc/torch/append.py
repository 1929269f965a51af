"""The custom op of `attncc.append_kv`, which tells torch.compile and torch.export that the caches are written."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attncc.frontend.append import append

_SCHEMA = "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor[] tensors, str static_args) -> (Tensor, Tensor)"


def _arguments(tensors: list[Tensor], static_args: str) -> dict[str, Any]:
    """`static_args` is JSON: the tensors' names, and the other arguments."""
    names, others = json.loads(static_args)
    return dict(zip(names, tensors, strict=True), **others)


def _append(k_cache: Tensor, v_cache: Tensor | None, tensors: list[Tensor], static_args: str) -> tuple[Tensor, ...]:
    """Gives the rotated q and the lengths. An op cannot give None, so an empty tensor stands for that."""
    given = _arguments(tensors, static_args) | {"k_cache": k_cache} | ({} if v_cache is None else {"v_cache": v_cache})
    target = given.pop("target")
    return tuple(k_cache.new_empty(0) if x is None else x for x in append(given, target))


def _fake(k_cache: Tensor, v_cache: Tensor | None, tensors: list[Tensor], static_args: str) -> tuple[Tensor, ...]:
    given = _arguments(tensors, static_args)
    q, lengths = given.get("q"), given.get("cache_seqlens")
    if q is not None:
        q = q.new_empty(q.transpose(1, 2).shape).transpose(1, 2) if q.ndim == 4 else q.new_empty(q.shape)
    if lengths is not None:
        lengths = lengths.new_empty(lengths.shape, dtype=torch.int32)
    return tuple(k_cache.new_empty(0) if x is None else x for x in (q, lengths))


append_op = torch.library.custom_op("attncc::append_kv", _append, mutates_args=("k_cache", "v_cache"), schema=_SCHEMA)
append_op.register_fake(_fake)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_op(k_cache: Tensor, v_cache: Tensor | None, tensors: dict[str, Tensor], others: dict[str, Any]) -> Any:
    plain = {name: float(x) if isinstance(x, torch.SymFloat | torch.SymInt) else x for name, x in others.items()}
    return append_op(k_cache, v_cache, list(tensors.values()), json.dumps([list(tensors), plain]))


def append_by_op(given: Mapping[str, Any], flags: Mapping[str, Any], target: str | None) -> tuple[Any, Any]:
    inputs = {name: x for name, x in given.items() if name not in ("k_cache", "v_cache")}
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    others = {name: x for name, x in inputs.items() if name not in tensors} | dict(flags) | {"target": target}
    q, lengths = _call_op(given["k_cache"], given.get("v_cache"), tensors, others)
    return q if "q" in given else None, lengths if "cache_seqlens" in given else None
