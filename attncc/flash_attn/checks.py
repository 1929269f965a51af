"""Argument checks in flash_attn's terms, since attncc's own would show other names and transposed shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor

from attncc.core.errors import ArgumentError, ArgumentTypeError

PADDED = ("batch", "seqlen", "heads", "dim")
PACKED = ("tokens", "heads", "dim")
PAGED = ("blocks", "block_size", "heads", "dim")
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def check_shape(name: str, x: Any, sizes: Sequence[int | str]) -> None:
    """A string in `sizes` names an axis that may have any size."""
    if not isinstance(x, torch.Tensor):
        raise ArgumentTypeError(f"{name} was {type(x).__name__}; it must be a PyTorch tensor")
    if x.is_nested:
        raise ArgumentTypeError(f"{name} is a nested tensor; it must be an ordinary one")
    shape = x.shape
    fits = len(shape) == len(sizes)
    for found, size in zip(shape, sizes, strict=False):
        fits = fits and (isinstance(size, str) or found == size)
    if not fits:
        raise ArgumentError(f"{name} has shape {tuple(shape)}; it must be [{', '.join(map(str, sizes))}]")


def check_tensor(q: torch.Tensor, name: str, x: Any, sizes: Sequence[int | str], types: Sequence[torch.dtype]) -> None:
    check_shape(name, x, sizes)
    if x.dtype not in types:
        raise ArgumentTypeError(f"{name} has type {x.dtype}; it must be {' or '.join(map(str, types))}")
    if x.device != q.device:
        raise ArgumentError(f"{name} is on {x.device}; it must be on {q.device}, as q is")


def check_indices(q: torch.Tensor, name: str, x: Any, *sizes: int | str) -> None:
    check_tensor(q, name, x, sizes, (torch.int32, torch.int64))


def check_keys(
    q: torch.Tensor, names: tuple[str, str], k: Any, v: Any, leading: Sequence[int | str], narrow: bool = False
) -> None:
    """`leading` are the sizes that come before the heads. With `narrow`, k and v may be 8-bit under a wider q."""
    types = (q.dtype, *FP8, torch.int8) if narrow and q.itemsize > 1 else (q.dtype,)
    check_tensor(q, names[0], k, (*leading, "heads", q.shape[-1]), types)
    check_tensor(q, names[1], v, (*k.shape[:-1], "dim"), (k.dtype,))
    if q.shape[-2] and (not k.shape[-2] or q.shape[-2] % k.shape[-2]):
        raise ArgumentError(f"{names[0]} has {k.shape[-2]} heads; that must divide the {q.shape[-2]} of q")


def is_non_scalar(x: Any) -> bool:
    """Arrays of any size have `__float__` and `__index__`, so those do not show that `x` is a scalar."""
    return x.numel() != 1 if isinstance(x, torch.Tensor) else isinstance(x, np.ndarray) and x.ndim > 0


def is_integer(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        return not (is_non_scalar(x) or x.is_floating_point() or x.is_complex())
    if isinstance(x, np.ndarray):
        return not is_non_scalar(x) and x.dtype.kind in "iu"
    return not isinstance(x, bool) and (isinstance(x, int) or hasattr(x, "__index__"))


def check_count(name: str, x: Any) -> None:
    if not is_integer(x):
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be an integer")
    if x < 0:
        raise ArgumentError(f"{name} was {x}; it must be at least 0")


def is_readable(x: torch.Tensor) -> bool:
    """Whether the host may read `x`. Reading a device tensor would synchronise, and break CUDA graph capture."""
    return x.is_cpu and not torch.compiler.is_compiling() and not isinstance(x, FakeTensor)


def check_range(name: str, x: torch.Tensor, greatest: int, why: str) -> None:
    if (wrong := (x < 0) | (x > greatest)).any():
        raise ArgumentError(f"{name} holds {x[wrong][0].item()}; it must be from 0 to {greatest}, {why}")
