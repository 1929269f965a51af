"""Launches a plan's kernels straight on the caller's CUDA stream. Nothing is uploaded: a CUDA graph can capture it."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p

from .arrays import LEGACY_STREAM, Array, is_torch
from .binary import Binary, TargetInfo
from .cuda_driver import open_device
from .plan import BufferSpan, Launch, SizedPlan, spans_of

# CUlaunchConfig: the grid, the block and shared memory; the stream; the attributes and their count.
_SIZES, _ATTRIBUTES = struct.Struct("<7I4x"), struct.Struct("<QI4x")
_CONFIGURATION_BYTES = _SIZES.size + 8 + _ATTRIBUTES.size
# Programmatic dependent launch (PDL): a kernel with this instruction waits for its predecessor, so may start early.
PDL_WAIT = b"griddepcontrol.wait"
# CUlaunchAttribute: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, and its value in a union of 64 bytes.
_PDL_ATTRIBUTE = (ctypes.c_uint64 * 9)(6, 1)


class _LaunchMemory:
    """The memory that the driver reads for one launch: its configuration, then the kernel's parameters.

    An IREE kernel takes its bindings' pointers, then its push constants.
    """

    def __init__(self, launch: Launch, size: int) -> None:
        self.memory = (ctypes.c_uint64 * -(-size // 8))()
        pointers = ctypes.addressof(self.memory) + _CONFIGURATION_BYTES
        constants = pointers + 8 * len(launch.bindings)
        addresses = [*range(pointers, constants, 8), *range(constants, constants + 4 * len(launch.constants), 4)]
        self.parameters = (c_void_p * len(addresses))(*addresses)
        self.context = c_void_p()
        self.context_pointer = byref(self.context)


class _Function:
    """One launch of a plan. A call borrows its `_LaunchMemory` from `free`, so threads need no lock."""

    def __init__(self, launch: Launch, buffers: list[int], handle: int | None, uses_pdl: bool) -> None:
        self.launch, self.handle, self.buffers = launch, c_void_p(handle), buffers
        self.attributes = _ATTRIBUTES.pack(*(ctypes.addressof(_PDL_ATTRIBUTE), 1) if uses_pdl else (0, 0))
        self.constants = struct.Struct(f"<{len(launch.constants)}I")
        self.whole = struct.Struct(f"<{_SIZES.size}sQ{_ATTRIBUTES.size}s{len(buffers)}Q{self.constants.size}s")
        self.free: list[_LaunchMemory] = []


class CudaLauncher:
    """A binary loaded on a CUDA device."""

    def __init__(self, binary: Binary, target: TargetInfo, index: int) -> None:
        self.plan, self.device = binary.plan, open_device(index)
        self.device.check_runs(target.name, max((x.shared_bytes for x in self.plan.launches), default=0))
        self.processors = self.device.processors
        numbers = {buffer.name: n for n, buffer in enumerate(self.plan.buffers)}
        self._functions: dict[int, _Function] = {}
        for x in self.plan.launches:
            ptx, buffers = binary.code[f"{x.symbol}.ptx"], [numbers[binding.name] for binding in x.bindings]
            handle = self.device.function(ptx, x.symbol, x.shared_bytes)
            self._functions[id(x)] = _Function(x, buffers, handle, PDL_WAIT in ptx)

    def bind(self, sized: SizedPlan, spans: Sequence[BufferSpan]) -> Callable[..., None]:
        """Returns a function of the addresses that `spans` index, and a stream (default: PyTorch's current one)."""
        # An empty array may have no address, so the kernel is given that of another. See `tile.gather`.
        spare = next(span for span in spans if span[2])
        launches = []
        for x in sized.launches:
            function = self._functions[id(x.launch)]
            sizes = _SIZES.pack(x.blocks, 1, 1, x.launch.threads, 1, 1, x.launch.shared_bytes)
            bound = [spans[n] if spans[n][2] else spare for n in function.buffers]
            launches.append((function, sizes, bound, function.constants.pack(*x.words)))
        device, context, index = self.device, self.device.context, self.device.index
        get_context, launch_kernel = device.driver.library.cuCtxGetCurrent, device.driver.library.cuLaunchKernelEx

        def launch(addresses: Sequence[int], stream: int | None = None) -> None:
            if stream is None:
                stream = _torch_stream(index)
            for function, sizes, bound, constants in launches:
                try:
                    scratch = function.free.pop()
                except IndexError:
                    scratch = _LaunchMemory(function.launch, function.whole.size)
                bases = [addresses[n] - offset for n, offset, _ in bound]
                function.whole.pack_into(scratch.memory, 0, sizes, stream, function.attributes, *bases, constants)
                if not get_context(scratch.context_pointer) and scratch.context.value == context:
                    status = launch_kernel(scratch.memory, function.handle, scratch.parameters, None)
                else:  # another device's context is current, or none, as on a new thread
                    with device.current():
                        status = launch_kernel(scratch.memory, function.handle, scratch.parameters, None)
                function.free.append(scratch)  # the driver has copied it
                if status:
                    raise device.driver.failure("cuLaunchKernelEx", status)

        return launch

    def prepare(self, sized: SizedPlan, layouts: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        launch, used = self.bind(sized, spans_of(layouts)), [n for n, array in enumerate(layouts) if array.size]

        def start(arrays: Sequence[Array]) -> None:
            addresses, from_torch = [x.address for x in arrays], [is_torch(arrays[n].owner) for n in used]
            if all(from_torch):
                launch(addresses)
                return
            # DLPack producers made the default stream wait for their work. Their next stream is unknown, so sync.
            stream = _torch_stream(self.device.index) if any(from_torch) else LEGACY_STREAM
            with self.device.current():
                if stream != LEGACY_STREAM:
                    self.device.driver.call("cuStreamSynchronize", LEGACY_STREAM)
                launch(addresses, stream)
                self.device.driver.call("cuStreamSynchronize", stream)

        return start


def _torch_stream(index: int) -> int:
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(index)
