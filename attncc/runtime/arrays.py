"""Describes any library's array by address, shape and strides. Only an array of foreign byte order is copied."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncc.core.dtypes import FROM_NUMPY, NUMPY, canonical
from attncc.core.errors import ArgumentError, ArgumentTypeError

from . import dlpack

HOST = "cpu"
ITEMSIZES = {name: dtype.itemsize for name, dtype in NUMPY.items()}
BASE_ALIGNMENT = 16  # of every buffer that a kernel is given; the offset of the first element is an argument
LEGACY_STREAM = 1  # CUDA's default stream, in DLPack and in the driver API alike
# Where NumPy's C interface has PyArray_DATA read an array's address. `x.ctypes.data` takes five times as long.
_DATA_FIELD, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


@dataclass(frozen=True, eq=False, init=False)
class Array:
    """`address` is that of element [0, ..., 0], and `strides` count bytes. `device` is "cpu", "cuda:N" or "rocm:N".

    `owner` is the caller's array: it keeps the memory alive, and results are made by its library.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    owner: Any = field(repr=False)
    writeable: bool
    capsule: object = field(default=None, repr=False)  # from DLPack: the producer may free the memory once it dies

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: str,
        device: str,
        owner: Any,
        writeable: bool,
        capsule: object = None,
    ) -> None:
        own = self.__dict__  # a third of the cost of a frozen dataclass's __init__, on every call's path
        own["address"], own["shape"], own["strides"], own["dtype"] = address, shape, strides, dtype
        own["device"], own["owner"], own["writeable"], own["capsule"] = device, owner, writeable, capsule

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides that a kernel is given: 0 along an axis of one element, and for an empty array."""
        if 0 in self.shape:
            return (0,) * len(self.shape)
        return tuple([stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)])

    @property
    def span(self) -> tuple[int, int]:
        """From `address`, the offsets of the lowest byte and of the byte after the highest."""
        return span_of(self.shape, self.strides, self.itemsize)

    @property
    def offset(self) -> int:
        """The bytes from the start of the buffer that a kernel is given to the first element."""
        low, high = self.span
        return (self.address + low) % BASE_ALIGNMENT - low if high else 0

    @property
    def buffer_bytes(self) -> int:
        """The length of a kernel's buffer. Rounding both ends out to 16 bytes never crosses into another page."""
        return -(-(self.offset + self.span[1]) // BASE_ALIGNMENT) * BASE_ALIGNMENT

    @property
    def elements_aligned(self) -> bool:
        return not self.size or all(n % self.itemsize == 0 for n in (self.address, *self.steps))

    def item(self) -> Any:
        """The value of a host array of one element."""
        return self.view().item()

    def view(self) -> NDArray[Any]:
        """The same memory as a NumPy array. Only a host array's view may be read."""
        if not self.size:
            return np.empty(self.shape, NUMPY[self.dtype])
        interface = {
            "version": 3,
            "data": (self.address, not self.writeable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, array=self)).view(NUMPY[self.dtype])


def span_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    low, high = 0, itemsize
    for size, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def dense_strides(shape: Sequence[int], itemsize: int = 1) -> tuple[int, ...]:
    strides = [itemsize] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * (shape[axis] or 1)
    return tuple(strides)


def is_torch(x: object) -> bool:
    """Without importing PyTorch: if `x` is a tensor, it is imported already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def numpy_address(x: NDArray[Any]) -> int:
    return _word_at(id(x) + _DATA_FIELD).value


def address_getter(like: object) -> Callable[[Any], int]:
    """For arrays of the kind of `like`, which is NumPy's or PyTorch's."""
    return sys.modules["torch"].Tensor.data_ptr if is_torch(like) else numpy_address


def refuse_masked(name: str, x: object) -> None:
    if hasattr(x, "mask"):
        raise ArgumentTypeError(f"{name} is a masked array, whose mask may hide keys or values; pass x.filled(...)")


def describe(name: str, x: object) -> Array:
    """`x` is a NumPy array, anything with DLPack, or an `Array`. `name` is for error messages."""
    if isinstance(x, np.ndarray):
        if type(x) is not np.ndarray:
            refuse_masked(name, x)
        if not x.dtype.isnative:
            copy = x.astype(NUMPY[canonical(x.dtype, f"the type of {name}")])
            return replace(describe(name, copy), writeable=False)
        dtype = FROM_NUMPY.get(x.dtype) or canonical(x.dtype, f"the type of {name}")
        return Array(numpy_address(x), x.shape, x.strides, dtype, HOST, x, x.flags.writeable)
    if isinstance(x, Array):
        return x
    if is_torch(x):
        return _describe_torch(name, x)
    if isinstance(x, np.generic):
        return describe(name, np.asarray(x))
    if hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__"):
        return _describe_dlpack(name, x)
    raise ArgumentTypeError(f"{name} was of type {type(x).__name__}; it must be a NumPy array or an array with DLPack")


def check_writeable(name: str, x: object) -> None:
    """For NumPy's arrays. PyTorch's are always writeable, and what DLPack says of others is in `Array.writeable`."""
    if isinstance(x, np.ndarray):
        if not x.dtype.isnative:
            raise ArgumentTypeError(f"{name} has type {x.dtype}; its byte order must be this machine's")
        if not x.flags.writeable:
            raise ArgumentError(f"{name} is read-only; it must be writeable")


def default_target(array: object) -> str:
    """The name of the target for the device that `array` lives on."""
    device = describe("the array", array).device
    if device.startswith("cuda"):
        from .cuda_driver import open_device

        return open_device(int(device.partition(":")[2])).best_target
    return device.partition(":")[0]


_TORCH_DTYPES: dict[object, str] = {}


@cache
def _torch_device(device: Any) -> str | None:
    if device.type == "cuda":  # PyTorch's builds for AMD use this name too
        return f"{'rocm' if sys.modules['torch'].version.hip else 'cuda'}:{device.index}"
    return HOST if device.type == "cpu" else None


def _describe_torch(name: str, x: Any) -> Array:
    dtype = _TORCH_DTYPES.get(x.dtype) or _TORCH_DTYPES.setdefault(x.dtype, canonical(x.dtype, f"the type of {name}"))
    device = _torch_device(x.device)
    if device is None:
        raise ArgumentError(f"{name} is on the device {x.device}; it must be on the CPU or on a CUDA or ROCm device")
    try:
        address, shape, strides = x.data_ptr(), tuple(x.shape), x.stride()
    except RuntimeError:  # sparse, nested or being traced
        address, shape, strides = 0, (), ()
    if not address and 0 not in shape:
        raise ArgumentTypeError(f"{name} has no memory of its own; it must be an ordinary strided tensor")
    if x.is_neg():
        raise ArgumentError(f"{name} is a lazily negated view; call resolve_neg() on it first")
    itemsize = ITEMSIZES[dtype]
    return Array(address, shape, tuple([stride * itemsize for stride in strides]), dtype, device, x, True)


def _describe_dlpack(name: str, x: Any) -> Array:
    try:
        device_type = int(x.__dlpack_device__()[0])
        kind = dlpack.DEVICE_KINDS.get(device_type)
        # The producer makes the stream that we name wait for its pending work. On ROCm, 0 is the default stream.
        capsule, tensor, writeable = dlpack.export(x, {"cuda": LEGACY_STREAM, "rocm": 0}.get(kind or ""))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name}, a {type(x).__name__}, could not be read through DLPack: {error}") from None
    if kind is None:
        raise ArgumentError(f"{name} is on DLPack's device type {device_type}; it must be on the CPU, CUDA or ROCm")
    dtype = dlpack.DTYPES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    if dtype is None:
        raise ArgumentTypeError(
            f"{name} has DLPack's type code {tensor.code} with {tensor.bits} bits; it must be one of {', '.join(NUMPY)}"
        )
    shape, itemsize = tuple(tensor.shape[axis] for axis in range(tensor.ndim)), ITEMSIZES[dtype]
    strides = tuple(tensor.strides[axis] for axis in range(tensor.ndim)) if tensor.strides else dense_strides(shape)
    address, device = (tensor.data or 0) + tensor.byte_offset, HOST if kind == HOST else f"{kind}:{tensor.device_id}"
    return Array(address, shape, tuple(n * itemsize for n in strides), dtype, device, x, writeable, capsule)
