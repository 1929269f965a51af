"""`attncc.merge`: combines attention over disjoint sets of keys by their LSEs, as in split-KV or ring attention.

It runs as attention: each row is one query over n keys, whose scores are the n LSEs and whose values the n outs.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.frontend.traced import is_array
from attncc.runtime.arrays import Array, describe, is_torch

from .attention import attention


def merge(outs: Any, lses: Any, *, target: str | None = None) -> tuple[Any, Any]:
    """`(out, lse)` over all the keys, from each part's. PyTorch's tensors get their gradients.

    A part with no key adds nothing. Its lse is -inf, or +inf as flash_attn marks it.
    Each out is [B, H, S, D] with an lse of [B, H, S], or packed, [tokens, H, D] with an lse of [H, tokens].
    """
    out, lse = _check_parts("outs", outs), _check_parts("lses", lses)
    count, packed = len(outs), len(out.shape) == 3
    if len(lses) != count:
        raise ArgumentError(f"there are {count} outs and {len(lses)} lses; each out needs one")
    if len(out.shape) not in (3, 4):
        raise ArgumentError(f"outs have shape {out.shape}; it must be [B, H, S, D], or packed as [tokens, H, D]")
    if lse.shape != (rows := out.shape[1::-1] if packed else out.shape[:3]):
        raise ArgumentError(f"lses have shape {lse.shape}; for outs of shape {out.shape} it must be {rows}")
    if (lse.device, is_torch(lse.owner)) != (out.device, is_torch(out.owner)):
        raise ArgumentError(f"lses are {_kind(lse)} and outs are {_kind(out)}; they must be alike")
    library = _library_of(out.owner)
    real = getattr(library, "float64" if "f64" in (out.dtype, lse.dtype) else "float32")  # weights are not rounded

    def stacked(parts: Any, *shape: int) -> Any:
        widened = [x.to(real) if is_torch(x) else library.asarray(x, dtype=real) for x in parts]
        return library.reshape(library.stack(widened), (count, *shape))

    batch, heads, size = math.prod(out.shape[:-2]), *out.shape[-2:]
    v = library.moveaxis(stacked(outs, batch, heads, size), 0, 2)
    scores = stacked(lses, heads, batch) if packed else stacked(lses, batch, heads)
    scores = library.where(scores == math.inf, -scores, scores)
    bias = library.moveaxis(scores, (0, 1, 2), (2, 1, 0) if packed else (2, 0, 1))[:, :, None, :]
    zero = library.zeros((1,), dtype=real, device=out.owner.device)
    q, k = (library.broadcast_to(zero, (batch, heads, length, 1)) for length in (1, count))
    joined, total = attention(q, k, v, bias=bias, out_dtype=out.dtype, return_lse=True, target=target)
    total = total[:, :, 0]
    return library.reshape(joined, out.shape), total.T if packed else library.reshape(total, rows)


def _kind(array: Array) -> str:
    return f"of type {type(array.owner).__name__} on {array.device}"


def _check_parts(name: str, parts: Any) -> Array:
    """Checks that the parts agree in dtype, shape and device, and returns the first."""
    if not isinstance(parts, list | tuple) and not (is_array(parts) and parts.shape):
        raise ArgumentTypeError(f"{name} was {type(parts).__name__}; it must be a list of arrays")
    if not len(parts):
        raise ArgumentError(f"{name} is empty; it must hold at least one array")
    first, *others = (describe(f"{name}[{n}]", x) for n, x in enumerate(parts))
    if first.dtype not in dtypes.FLOATS:
        raise ArgumentTypeError(f"{name}[0] has type {first.dtype}; it must be a float type")
    for n, array in enumerate(others, 1):
        found, wanted = (f"{x.dtype} of shape {x.shape}, {_kind(x)}" for x in (array, first))
        if found != wanted:
            raise ArgumentError(f"{name}[{n}] is {found}; it must be like {name}[0], {wanted}")
    return first


def _library_of(x: Any) -> Any:
    if is_torch(x):
        return sys.modules["torch"]
    if not hasattr(x, "__array_namespace__"):
        raise ArgumentTypeError(
            f"outs are of type {type(x).__name__}; to be stacked they must be PyTorch's, or follow the array API"
        )
    return x.__array_namespace__()
