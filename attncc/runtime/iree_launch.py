"""Runs a binary's host function through IREE: in place on the CPU and on ROCm arrays, by copies otherwise."""

from __future__ import annotations

import ctypes
import math
import sys
import threading
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import iree.runtime as rt
import numpy as np

from attncc.core.errors import ArgumentError, DeviceError

from . import dlpack
from .allocation import host_array
from .arrays import BASE_ALIGNMENT, Array, describe, is_torch
from .binary import INTERRUPT_SETTER, Binary, TargetInfo
from .interrupts import run_interruptibly
from .iree_devices import INLINE_DRIVER, IREE_ERRORS, call_hip, open_device, processor_count, reason
from .plan import BufferSpan, SizedPlan, spans_of
from .vulkan_device import find_device

Start = Callable[[Sequence[Array]], None]

_HOST_MEMORY = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
_WRITEABLE = 0x200  # PyBUF_WRITE: IREE imports no read-only buffer, though the kernel never writes an input
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_LONG_WORK = 1 << 30  # multiply-adds per CPU thread; below this, a call runs without Ctrl-C handling
_LONG_BYTES = 1 << 22  # the same threshold, for calls whose work is unknown
_PLACEHOLDER = describe("nothing", host_array((BASE_ALIGNMENT,), (1,), "u8"))  # bound in place of an empty array
INLINE_WORK = 1 << 22  # multiply-adds. Below this, the calling thread is faster than waking the workers
_Status = ctypes.c_uint32 * 2  # see `Plan.faults`
_timing: ContextVar[tuple[int, list[float]] | None] = ContextVar("timing", default=None)


@contextmanager
def timed_without_copies(repeats: int) -> Iterator[list[float]]:
    """Inside, a call that copies host arrays to a GPU runs `repeats` more times there.

    Yields the wall-clock seconds of each run, which include IREE's submitting it and waiting for it.
    """
    seconds: list[float] = []
    token = _timing.set((repeats, seconds))
    try:
        yield seconds
    finally:
        _timing.reset(token)


class _IreeModule:
    """A binary's vmfb, loaded in a VM context on one of IREE's devices."""

    def __init__(self, binary: Binary, target: TargetInfo, index: int, driver: str | None = None) -> None:
        self.plan, self.target, self.index = binary.plan, target, index
        self.device = open_device(driver or target.driver, index)
        self.processors = processor_count(target.driver, index)
        self._lock = threading.Lock()  # a VM context is not thread-safe
        try:
            instance = rt.VmInstance()
            module = rt.VmModule.copy_buffer(instance, binary.vmfb)
            self._context = rt.VmContext(instance, [rt.create_hal_module(instance, self.device), module])
        except IREE_ERRORS as error:
            raise DeviceError(f"the device refused the kernel for {target.name}: {reason(error)}") from None
        self._main = module.lookup_function("main")
        self._set_interrupt = module.lookup_function(INTERRUPT_SETTER)  # None in format 1, whose kernels run to the end

    def _pack(self, buffers: Sequence[Any], sized: SizedPlan) -> Any:
        packed = rt.VmVariantList(len(buffers) + len(sized.arguments))
        for buffer in buffers:
            packed.push_ref(buffer)
        push = packed.push_int
        for argument in sized.arguments:
            push(argument)
        return packed

    def _invoke(self, packed: Any) -> None:
        with self._lock:
            self._context.invoke(self._main, packed, rt.VmVariantList(1))

    def _invoke_interruptibly(self, packed: Any) -> None:
        def set_interrupt(address: int) -> None:
            (given := rt.VmVariantList(1)).push_int(address)
            self._context.invoke(self._set_interrupt, given, rt.VmVariantList(1))

        def run(flag: int) -> None:
            set_interrupt(flag)
            try:
                self._context.invoke(self._main, packed, rt.VmVariantList(1))
            finally:
                set_interrupt(0)

        if self._set_interrupt is not None and threading.current_thread() is threading.main_thread():
            run_interruptibly(run, self._lock)
        else:
            self._invoke(packed)

    def _failure(self, error: Exception) -> DeviceError:
        return DeviceError(f"running the kernel for {self.target.name} failed: {reason(error)}")


@lru_cache(maxsize=1024)
def _import_host(device: Any, address: int, length: int) -> Any:
    """Wraps host memory without owning it, so the cached buffer serves any later array at this address."""
    memory = _memory_at(address, length, _WRITEABLE)
    return device.allocator.import_host_allocation(memory, _HOST_MEMORY, rt.BufferUsage.DEFAULT)


class CpuLauncher:
    """Runs in place: on IREE's threads, or on the caller's for a small call. Both give bit-identical results."""

    def __init__(self, binary: Binary, target: TargetInfo, index: int) -> None:
        self.plan, self.processors = binary.plan, processor_count(target.driver, index)
        # A copy of the binary avoids a reference cycle, since the original holds this launcher.
        self._loaded = cache(partial(_IreeModule, replace(binary, loaded={}), target, index))

    def _is_long(self, sized: SizedPlan, spans: Sequence[BufferSpan]) -> bool:
        if sized.work == math.inf:
            return sum(length for _, _, length in spans) >= _LONG_BYTES
        return sized.work >= _LONG_WORK * self.processors

    def bind(self, sized: SizedPlan, spans: Sequence[BufferSpan]) -> Callable[[Sequence[int]], None]:
        """Returns a function of the addresses that `spans` index."""
        module = self._loaded(INLINE_DRIVER if sized.work < INLINE_WORK or self.processors == 1 else None)
        device, nothing = module.device, _import_host(module.device, _PLACEHOLDER.address, _PLACEHOLDER.size)
        invoke = module._invoke_interruptibly if self._is_long(sized, spans) else module._invoke

        def launch(addresses: Sequence[int]) -> None:
            try:
                buffers = [
                    _import_host(device, addresses[n] - offset, length) if length else nothing
                    for n, offset, length in spans
                ]
                invoke(module._pack(buffers, sized))
            except IREE_ERRORS as error:
                raise module._failure(error) from None

        def launch_and_check(addresses: Sequence[int]) -> None:
            status = _Status.from_address(addresses[spans[-1][0]])
            status[0] = 0
            launch(addresses)
            if status[0]:
                raise ArgumentError(f"{faults[status[0] - 1]}; that axis has the size {status[1]}")

        faults = self.plan.faults
        return launch_and_check if faults else launch

    def prepare(self, sized: SizedPlan, layouts: Sequence[Array]) -> Start:
        launch = self.bind(sized, spans_of(layouts))
        return lambda arrays: launch([array.address for array in arrays])


class CopyingLauncher(_IreeModule):
    """For host arrays on a GPU. Each array's span is copied, so its strides and its address modulo 16 are kept."""

    def prepare(self, sized: SizedPlan, layouts: Sequence[Array]) -> Start:
        def start(arrays: Sequence[Array]) -> None:
            pairs = list(zip(self.plan.buffers, arrays, strict=True))
            try:
                buffers = [self._upload(array) if binding.name else self._allocate(array) for binding, array in pairs]
                self._invoke(packed := self._pack(buffers, sized))
                if (wanted := _timing.get()) is not None:
                    repeats, seconds = wanted
                    seconds += timeit.repeat(lambda: self._invoke(packed), repeat=repeats, number=1)
                for (binding, array), buffer in zip(pairs, buffers, strict=True):
                    if binding.name and binding.written and array.size:
                        self._download(buffer, array)
            except IREE_ERRORS as error:
                raise self._failure(error) from None

        return start

    def _allocate(self, array: Array) -> Any:
        length = array.buffer_bytes or BASE_ALIGNMENT
        return self.device.allocator.allocate_buffer(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, length)

    def _upload(self, array: Array) -> Any:
        array = array if array.size else _PLACEHOLDER
        memory = _memory_at(array.address - array.offset, array.buffer_bytes, _WRITEABLE)
        allocator = self.device.allocator
        return allocator.allocate_buffer_copy(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, self.device, memory)

    def _download(self, buffer: Any, array: Array) -> None:
        """Through a staging buffer, as Vulkan imports only whole pages. Gaps in `array` are not written."""
        usage, length = rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED, array.buffer_bytes
        staging = self.device.allocator.allocate_buffer(_HOST_MEMORY, usage, length)
        semaphore = self.device.create_semaphore(0)
        ready, done = (rt.HalFence.create_at(semaphore, value) for value in (0, 1))
        self.device.queue_copy(buffer, staging, ready, done)
        done.wait()
        mapping = staging.map()
        address = mapping.asarray([length], np.dtype(np.uint8)).ctypes.data
        array.view()[...] = replace(array, address=address + array.offset, owner=mapping).view()


class VulkanLauncher(CopyingLauncher):
    """Checks the device's limits itself: past them, a Vulkan driver may silently give wrong results."""

    def __init__(self, binary: Binary, target: TargetInfo, index: int) -> None:
        shared_bytes = max((launch.shared_bytes for launch in binary.plan.launches), default=0)
        find_device().check_shaders(binary.code.values(), shared_bytes)
        find_device().check_bindings(max((len(launch.bindings) for launch in binary.plan.launches), default=0))
        super().__init__(binary, target, index)

    def prepare(self, sized: SizedPlan, layouts: Sequence[Array]) -> Start:
        device = find_device()
        for binding, array in zip(self.plan.buffers, layouts, strict=True):
            if array.buffer_bytes > device.max_buffer_bytes:
                raise ArgumentError(
                    f"{binding.name or 'the workspace'} spans {array.buffer_bytes} bytes; "
                    f"{device.name} takes at most {device.max_buffer_bytes}"
                )
        return super().prepare(sized, layouts)


class RocmLauncher(_IreeModule):
    """For arrays on an AMD device. IREE imports only dense tensors, so each span goes as a tensor of bytes."""

    def prepare(self, sized: SizedPlan, layouts: Sequence[Array]) -> Start:
        def start(arrays: Sequence[Array]) -> None:
            spare = next(array for array in arrays if array.size)
            capsules = [
                dlpack.capsule_of_bytes(x.address - x.offset, x.buffer_bytes, dlpack.ROCM, self.index)
                for x in (array if array.size else spare for array in arrays)
            ]
            self._wait_for_producers(arrays)
            try:
                buffers = [self.device.from_dlpack_capsule(capsule).get_buffer() for capsule in capsules]
                self._invoke(self._pack(buffers, sized))
            except IREE_ERRORS as error:
                raise self._failure(error) from None

        return start

    def _wait_for_producers(self, arrays: Sequence[Array]) -> None:
        """IREE works on a stream of its own. Libraries other than PyTorch were asked to use the default stream."""
        kinds = {is_torch(array.owner) for array in arrays}
        if True in kinds:
            sys.modules["torch"].cuda.current_stream(self.index).synchronize()
        if False in kinds:
            current = ctypes.c_int()
            call_hip("hipGetDevice", ctypes.byref(current))
            call_hip("hipSetDevice", self.index)
            call_hip("hipStreamSynchronize", None)
            call_hip("hipSetDevice", current)
