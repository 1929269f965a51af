"""`torch.nn.functional.scaled_dot_product_attention`, in attncc's options."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from attncc.core.errors import ArgumentError, ArgumentTypeError

from .dispatch import attend, check_tensors
from .static_args import Options


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As PyTorch's. With both `attn_mask` and `is_causal`, both apply."""
    options: Options = {"causal": is_causal} if scale is None else {"causal": is_causal, "scale": scale}
    if type(dropout_p) is not float or dropout_p:
        _add_dropout(options, dropout_p)
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        check_tensors(query=query, key=key, value=value)
    if query.is_nested or key.is_nested or value.is_nested:
        return _attend_jagged(query, key, value, attn_mask, options, enable_gqa)
    if attn_mask is not None:
        _add_mask(options, attn_mask, query, key)
    q, k, v = query.shape, key.shape, value.shape
    is_usual = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and q[1] > 0 and q[3] > 0 and v[3] > 0
    if is_usual and (enable_gqa or q[1] == k[1] == v[1]):
        if attn_mask is not None and "align" not in options:
            _check_mask(attn_mask, (q[0], q[1], q[2], k[2]))
        return attend(query, key, value, options, "inputs")
    return _attend_broadcast(query, key, value, options, enable_gqa)


def _add_dropout(options: Options, p: Any) -> None:
    p = p.item() if isinstance(p, (Tensor, np.generic)) and math.prod(p.shape) == 1 else p
    if not isinstance(p, (int, float)):
        raise ArgumentTypeError(f"dropout_p was {p!r:.60}; it must be a number")
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout_p was {p}; it must be from 0 to 1")
    if p == 1:
        options["mask_mod"] = _keep_nothing
    elif p:
        options["dropout"] = float(p)


def _keep_nothing(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j < 0


def _add_mask(options: Options, mask: Tensor, query: Tensor, key: Tensor) -> None:
    if isinstance(mask, CausalBias):
        built_for, lengths = (mask.seq_len_q, mask.seq_len_kv), (*query.shape[-2:-1], *key.shape[-2:-1])
        if built_for != lengths:
            raise ArgumentError(f"attn_mask was built for the lengths {built_for}, but they are {lengths}")
        if options["causal"]:
            raise ArgumentError("attn_mask is a CausalBias and is_causal is set; give one of them")
        options.update(causal=True, align="bottom_right" if mask.variant == CausalVariant.LOWER_RIGHT else "top_left")
    elif not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        shown = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise ArgumentTypeError(f"attn_mask has type {shown}; it must be a bool or float tensor")
    elif mask.is_nested:
        check_tensors(attn_mask=mask)
    else:
        options["mask" if mask.dtype == torch.bool else "bias"] = mask


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    shape = mask.shape
    for n in range(1, len(shape) + 1):
        if n > len(scores) or (shape[-n] != 1 and shape[-n] != scores[-n]):
            raise ArgumentError(f"attn_mask has shape {tuple(shape)}; it must broadcast to {scores}")


def _padded(shape: Sequence[int], rank: int) -> list[int]:
    return [1] * (rank - len(shape)) + list(shape)


def _leading_shape(tensors: dict[str, Tensor], enable_gqa: bool) -> list[int]:
    """What the axes before the last two broadcast to: those of a batch, if any, and the heads."""
    rank = max(3, *[x.ndim for x in tensors.values()])
    leading = _padded(tensors["query"].shape, rank)[:-2]
    for name in ("key", "value"):
        for axis, size in enumerate(_padded(tensors[name].shape, rank)[: -3 if enable_gqa else -2]):
            if size != 1 and leading[axis] not in (1, size):
                advice = " (for grouped heads, set enable_gqa)" if axis == rank - 3 else ""
                raise ArgumentError(
                    f"{name} has shape {tuple(tensors[name].shape)}; all but its last two axes must broadcast with "
                    f"{tuple(leading)}{advice}"
                )
            leading[axis] = size if size != 1 else leading[axis]
    return leading


def _with_one_batch_axis(x: Tensor, batch: list[int]) -> Tensor:
    """A view, unless there are several batch axes whose strides do not merge."""
    last = _padded(x.shape, 3)[-3:]
    return x.expand(*batch, *last).reshape(math.prod(batch), *last)


def _attend_broadcast(query: Tensor, key: Tensor, value: Tensor, options: Options, enable_gqa: bool) -> Tensor:
    tensors = {"query": query, "key": key, "value": value}
    for name, x in tensors.items():
        if x.ndim < 2:
            raise ArgumentError(f"{name} has shape {tuple(x.shape)}; it must have at least two axes, [seq, dim]")
    *batch, heads = _leading_shape(tensors, enable_gqa)
    rank, queries = max(query.ndim, key.ndim, value.ndim), query.shape[-2]
    for name in ("mask", "bias"):
        if (mask := options.get(name)) is not None:
            _check_mask(mask, (*batch, heads, queries, key.shape[-2])[-rank:])
            sizes = _padded(mask.shape, 3)
            is_shared = all(size == 1 for size in sizes[:-3])
            options[name] = mask.reshape(sizes[-3:]) if is_shared else _with_one_batch_axis(mask, batch)
    q, k, v = (_with_one_batch_axis(x, batch) for x in (query, key, value))
    q, shape = q.expand(-1, heads, -1, -1), (*batch, heads, queries, value.shape[-1])[-rank:]
    if heads == 0 or shape[-1] == 0:
        return (q.sum() + k.sum() + v.sum()).expand(shape)  # empty, and joined to the inputs for autograd
    if q.shape[-1] == k.shape[-1] == 0:  # every product is 0
        q, k, options["scale"] = q.sum(-1, keepdim=True), k.sum(-1, keepdim=True), 1.0
    return attend(q, k, v, options, "inputs").reshape(shape)


def _attend_jagged(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Options, enable_gqa: bool) -> Tensor:
    """[batch, heads, jagged, dim] is a packed batch."""
    packed = []
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.layout != torch.jagged or x.ndim != 4 or x._ragged_idx != 2 or x.lengths() is not None:
            raise ArgumentError(
                f"an input is nested, so {name} must be [batch, heads, jagged, dim], in torch.jagged without gaps"
            )
        packed.append(x.transpose(1, 2).values())
    offsets, of_values = key.offsets(), value.offsets()
    if offsets is not of_values:
        is_readable = key.is_cpu and not torch.compiler.is_compiling()  # reading a device's would wait for it
        if offsets.shape != of_values.shape or (is_readable and not torch.equal(offsets, of_values)):
            raise ArgumentError("key and value are nested with different lengths; they must match")
        if not is_readable:
            offsets = torch.where(offsets == of_values, offsets, -1)  # out of range, which attention reports
    if mask is not None:
        raise ArgumentError("attn_mask is given with nested tensors; it must be None")
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ArgumentError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; set enable_gqa")
    options.update(cu_seq_len_q=query.offsets(), cu_seq_len_kv=offsets)
    out = attend(packed[0], packed[1], packed[2], options, "dense")
    return torch.nested.nested_tensor_from_jagged(out, query.offsets()).transpose(1, 2)
