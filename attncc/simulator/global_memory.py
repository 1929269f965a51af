"""The buffers of one launch, far apart in a 64-bit address space."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from attncc.testing.scalar_ops import Array

from .faults import Fault, Kind
from .shared_memory import first

_BUFFER_BITS = 42  # log2 of the address range that each buffer has to itself
_numbers = itertools.count()


def fresh_address() -> int:
    return (next(_numbers) % 2**14 << _BUFFER_BITS) + (1 << _BUFFER_BITS - 1)


@dataclass(frozen=True, eq=False)
class DeviceBuffer:
    """The only bytes that a kernel may touch. They start `offset` bytes after the binding's aligned `address`."""

    data: Array  # flat uint8, changed in place
    name: str = "a buffer"
    offset: int = 0
    address: int = field(default_factory=fresh_address)


class GlobalMemoryModel:
    """Blocks run one after another, but nothing orders them on a device: none may rely on another's writes."""

    def __init__(self, buffers: Mapping[DeviceBuffer, bool]) -> None:
        """Each buffer comes with whether it may be written."""
        self.buffers = {buffer.address >> _BUFFER_BITS: buffer for buffer in buffers}
        written = (buffer for buffer in buffers if buffers[buffer])
        self.writers = {buffer: np.zeros(len(buffer.data), np.int32) for buffer in written}  # by byte: 1 + its block
        self.early_threads: set[int] = set()  # of the current block: they have not yet run griddepcontrol.wait

    def _locate(self, addresses: Array, size: int, threads: Array) -> Iterator[tuple[DeviceBuffer, Array, Array]]:
        """Each buffer that is touched, which addresses lie in it, and the indices of their bytes."""
        if self.early_threads and (early := self.early_threads.intersection(threads.tolist())):
            raise Fault(Kind.MISSING_WAIT, "touches global memory before griddepcontrol.wait", min(early))
        numbers = addresses >> _BUFFER_BITS
        for number in set(numbers.tolist()):
            chosen = numbers == number
            if (buffer := self.buffers.get(number)) is None:
                address, thread = first(chosen, addresses, threads)
                raise Fault(Kind.OUT_OF_BOUNDS, f"global address {address:#x} is in no bound buffer", thread)
            starts = addresses - (buffer.address + buffer.offset)
            if (wrong := chosen & ((starts < 0) | (starts + size > len(buffer.data)))).any():
                start, thread = first(wrong, starts, threads)
                message = f"{size} bytes at offset {start} of {buffer.name}, which has {len(buffer.data)}"
                raise Fault(Kind.OUT_OF_BOUNDS, message, thread)
            yield buffer, chosen, starts[chosen, None] + np.arange(size)

    def _check_alone(self, buffer: DeviceBuffer, indices: Array, matters: Array, block: int, threads: Array) -> None:
        writers = self.writers[buffer][indices] - 1
        if (wrong := (writers >= 0) & (writers != block) & matters).any():
            index, other, thread = first(wrong, indices, writers, threads[:, None])
            raise Fault(Kind.RACE, f"byte {index} of {buffer.name} is written by block {other}", thread)

    def read(self, addresses: Array, size: int, threads: Array, block: int) -> Array:
        data = np.empty((len(addresses), size), np.uint8)
        for buffer, chosen, indices in self._locate(addresses, size, threads):
            if buffer in self.writers:
                self._check_alone(buffer, indices, True, block, threads[chosen])
            data[chosen] = buffer.data[indices]
        return data

    def atomic(self, combine: np.ufunc, addresses: Array, terms: Array, threads: Array) -> Array:
        """Applies `combine` lane by lane, and returns the old values. Atomics from different blocks do not race."""
        before, distinct = np.empty_like(terms), len(np.unique(addresses)) == len(addresses)
        for buffer, chosen, indices in self._locate(addresses, terms.itemsize, threads):
            if buffer not in self.writers:
                raise Fault(Kind.READ_ONLY, f"adds to {buffer.name}, which is bound read-only", int(threads[0]))
            if distinct:
                before[chosen] = buffer.data[indices].view(terms.dtype)[:, 0]
                buffer.data[indices] = combine(before[chosen], terms[chosen])[:, None].view(np.uint8)
                continue
            for lane, start in zip(np.flatnonzero(chosen), indices[:, 0], strict=True):
                place = buffer.data[start : start + terms.itemsize].view(terms.dtype)
                before[lane] = place[0]
                combine(place, terms[lane], out=place)
        return before

    def write(self, addresses: Array, data: Array, threads: Array, block: int) -> None:
        """Several threads or blocks may write one value to the same place."""
        for buffer, chosen, indices in self._locate(addresses, data.shape[1], threads):
            values, writing = data[chosen], threads[chosen]
            if buffer not in self.writers:
                raise Fault(Kind.READ_ONLY, f"writes to {buffer.name}, which is bound read-only", int(writing[0]))
            self._check_alone(buffer, indices, buffer.data[indices] != values, block, writing)
            buffer.data[indices], self.writers[buffer][indices] = values, block + 1
            if (wrong := buffer.data[indices] != values).any():
                index, thread = first(wrong, indices, writing[:, None])
                raise Fault(Kind.RACE, f"another thread writes another value to byte {index} of {buffer.name}", thread)
