"""Allocates outputs and workspaces, with the library and on the device of the caller's arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncc.core.dtypes import NUMPY
from attncc.core.errors import ArgumentError, ArgumentTypeError

from .arrays import HOST, ITEMSIZES, Array, dense_strides, describe, is_torch, numpy_address, span_of

WORKSPACE_ALIGNMENT = 256  # a kernel's workspace starts on such a boundary, whatever the caller's array does
_HOST_ALIGNMENT = 64


def host_array(shape: Sequence[int], strides: Sequence[int], dtype: str) -> NDArray[Any]:
    """Uninitialised, with `strides` in bytes."""
    low, high = span_of(tuple(shape), tuple(strides), ITEMSIZES[dtype])
    if not high:
        return np.empty(shape, NUMPY[dtype])
    storage = np.empty(high - low + _HOST_ALIGNMENT, np.uint8)
    start = -(numpy_address(storage) - low) % _HOST_ALIGNMENT - low
    return np.ndarray(shape, NUMPY[dtype], storage, start, strides)


def copy_with_strides(array: Array, strides: Sequence[int]) -> Array:
    """A host array's values in new memory, with `strides` in bytes."""
    copy = host_array(array.shape, strides, array.dtype)
    repeated = [old == new == 0 for old, new in zip(array.steps, strides, strict=True)]
    once = (*(slice(1) if repeats else slice(None) for repeats in repeated), ...)
    copy[once] = array.view()[once]
    return describe("a copy", copy)


def allocator(
    name: str, like: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: str
) -> Callable[[], Any]:
    """Allocates tensors on the device of `like` if that is PyTorch's, or else NumPy arrays. None is dense strides."""
    if is_torch(like):
        if strides and min(strides) < 0:
            raise ArgumentError(f"{name} has the strides {strides} in the graph; PyTorch has no negative strides")
        torch, steps = sys.modules["torch"], strides or dense_strides(shape)
        empty, element, device = torch.empty_strided, getattr(torch, _NAMES[dtype]), like.device
        return lambda: empty(shape, steps, dtype=element, device=device)
    if strides is None:
        return partial(np.empty, shape, NUMPY[dtype])
    return partial(host_array, shape, [stride * ITEMSIZES[dtype] for stride in strides], dtype)


def new_array(name: str, like: Array, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: str) -> Array:
    """Uninitialised, with `strides` in elements or else dense. `as_result` gives the array for the caller."""
    if like.device == HOST or is_torch(like.owner):
        return describe(name, allocator(name, like.owner, shape, strides, dtype)())
    # Nobody else holds it yet, even if its library calls all of its arrays immutable.
    return replace(describe(name, _device_array(name, like, shape, strides, dtype)), writeable=True)


def as_result(array: Array, like: Array) -> Any:
    """For host arrays of other libraries NumPy allocates, and the library takes the finished result by DLPack."""
    new = array.owner
    if not isinstance(new, np.ndarray) or isinstance(like.owner, np.ndarray):
        return new
    library = _library(like.owner, "from_dlpack")
    if library is None:
        return new
    if new.dtype.isbuiltin == 1:
        return library.from_dlpack(new)
    # NumPy exports none of ml_dtypes' types.
    return library.from_dlpack(new.view(f"u{new.itemsize}")).view(getattr(library, new.dtype.name, new.dtype))


_NAMES = {name: dtype.name for name, dtype in NUMPY.items()}


def _library(x: Any, function: str) -> Any:
    """The array API's namespace of `x`, or else its package, if that has `function`."""
    package = sys.modules.get(type(x).__module__.partition(".")[0])
    library = x.__array_namespace__() if hasattr(x, "__array_namespace__") else package
    return library if hasattr(library, function) else None


def _device_array(name: str, like: Array, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: str) -> Any:
    x, library = like.owner, _library(like.owner, "empty")
    if library is None:
        raise ArgumentTypeError(
            f"{name} cannot be allocated: the inputs are of type {type(x).__name__}, whose library has no empty(). "
            "Pass the outputs and a workspace to kernel.execute"
        )
    order = sorted(range(len(shape)), key=lambda axis: -(strides or dense_strides(shape))[axis])
    stored, element = tuple(shape[axis] for axis in order), getattr(library, _NAMES[dtype], NUMPY[dtype])
    if hasattr(x.device, "__enter__"):  # CuPy allocates on the current device
        with x.device:
            new = library.empty(stored, dtype=element)
    else:
        new = library.empty(stored, dtype=element, device=x.device)
    # Strides other than a permutation of dense ones fail the check that follows.
    back = tuple(order.index(axis) for axis in range(len(shape)))
    return new if order == sorted(order) else (getattr(library, "permute_dims", None) or library.transpose)(new, back)
