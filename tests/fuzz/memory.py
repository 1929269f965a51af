"""Arrays laid out at random between guard bytes, on the host or on one of PyTorch's devices."""

import ctypes
import math
import mmap
from dataclasses import dataclass

import numpy as np

ALIGNMENT = 16
NAN, GUARD = 0xFF, 0xA5  # in every byte, the first is a NaN of every float type
_SCANNED_BYTES = 1 << 30  # of a larger span, the host touches only the elements


@dataclass(frozen=True)
class Layout:
    """`strides` count elements. `before` and `after` count the bytes around the span."""

    strides: tuple
    before: int = 0
    after: int = 0


def draw_strides(dice, shape, itemsize, step, aligned, may_reverse, repeats=()):
    """`step` is that of the innermost axis. Aligned rows are dense, and start at multiples of 16 bytes."""
    order, is_plain = np.arange(len(shape)), dice.chance(0.4)
    if not is_plain:
        dice.rng.shuffle(order if not aligned and dice.chance(0.3) else order[:-1])
    strides, multiple = [0] * len(shape), ALIGNMENT // itemsize if aligned else 1
    for axis in reversed(order):
        if axis not in repeats:
            strides[axis] = -step if not aligned and may_reverse and dice.chance(0.15) else step
            step = step * max(shape[axis], 1) + (0 if is_plain else dice.pick(0, 0, 1, 5, 40))
            step = -(-step // multiple) * multiple
    return tuple(strides)


def stretched(dice, shape, strides, elements):
    """With one outer axis so far apart that the array spans more than that many elements."""
    axes = [axis for axis in range(len(shape) - 1) if shape[axis] > 1 and strides[axis]]
    if not axes or 0 in shape:
        return None
    axis = dice.pick(*axes)
    stride = max(elements // (shape[axis] - 1), sum(abs(x) * n for x, n in zip(strides, shape, strict=True)))
    return (*strides[:axis], stride // 64 * 64 + 64, *strides[axis + 1 :])


class Placed:
    """`array` holds `values`, and every other byte of its allocation is `filler`."""

    def __init__(self, values, layout, filler):
        self.dtype, self.filler, size = values.dtype, filler, values.itemsize
        reaches = [(n - 1) * stride * size for n, stride in zip(values.shape, layout.strides, strict=True)]
        low, high = (sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + size) if values.size else (0, 0)
        length = -(-(layout.before + high - low + layout.after + 1 - bool(high)) // ALIGNMENT) * ALIGNMENT
        self.once = (*(slice(None if stride else 1) for stride in layout.strides), ...)
        self.allocate(length, layout.before - low, values.shape, layout.strides)
        self.write(values)

    def bits(self, values):
        return values.view(f"i{values.itemsize}")

    def only_filler_is_around(self):
        """It overwrites the elements."""
        self.write(np.full(self.dtype.itemsize, self.filler, np.uint8).view(self.dtype).reshape(()))
        return self.is_filler()


class OnHost(Placed):
    """The allocation ends at a page that may not be touched, so a read past it kills the process."""

    def allocate(self, length, start, shape, strides):
        pages = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
        fence = ctypes.c_void_p(whole.ctypes.data + pages)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        storage = whole[pages - length : pages]
        self.scanned = storage[: length if length <= _SCANNED_BYTES else start]
        self.scanned[:] = self.filler
        self.array = np.ndarray(shape, self.dtype, storage, start, [n * self.dtype.itemsize for n in strides])

    def write(self, values):
        self.bits(self.array)[...] = self.bits(values)

    def read(self):
        return self.bits(self.array).copy().view(self.dtype)

    def is_filler(self):
        return bool((self.scanned == self.filler).all())


class InTorch(Placed):
    device = "cuda"

    def allocate(self, length, start, shape, strides):
        import torch

        self.torch, size = torch, self.dtype.itemsize
        if torch.cuda.memory_reserved() > _SCANNED_BYTES:
            torch.cuda.empty_cache()  # or every worker would keep the block of its last stretched tensor
        self.storage = torch.full((length,), self.filler, dtype=torch.uint8, device=self.device)
        self.integers = self.storage.view(getattr(torch, f"int{8 * size}")).as_strided(shape, strides, start // size)
        self.array = self.integers.view(getattr(torch, self.dtype.name))

    def write(self, values):
        source = self.bits(values)[self.once] if values.ndim else self.bits(values)
        self.integers[self.once].copy_(self.torch.from_numpy(source.copy()).to(self.device))

    def read(self):
        return self.integers.contiguous().cpu().numpy().copy().view(self.dtype)

    def is_filler(self):
        return all(x == self.filler for x in self.storage.aminmax())


def unwritten(shape, dtype):
    return np.full(math.prod(shape) * dtype.itemsize, NAN, np.uint8).view(dtype).reshape(shape)


def on_device(x):
    """A PyTorch tensor on the GPU, with the same strides."""
    return InTorch(x, Layout(tuple(stride // x.itemsize for stride in x.strides)), NAN).array
