"""Picks and loads the launcher for a target and the arrays' device."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import Protocol

from attncc.core.errors import ArgumentError, DeviceError

from . import cuda_driver
from .arrays import HOST, Array
from .binary import CPU_DRIVER, Binary, TargetInfo
from .cuda_launch import CudaLauncher
from .iree_devices import open_device, processor_count
from .iree_launch import CopyingLauncher, CpuLauncher, RocmLauncher, VulkanLauncher
from .plan import Plan, SizedPlan
from .process import process_lock
from .vulkan_device import find_device

MAX_PROCESSORS = 1024  # assumed when the device is not present
_IN_PLACE = {(CPU_DRIVER, HOST): CpuLauncher, ("cuda", "cuda"): CudaLauncher, ("hip", "rocm"): RocmLauncher}


class Launcher(Protocol):
    """A binary that is ready to run on one device."""

    plan: Plan
    processors: int

    def prepare(self, sized: SizedPlan, layouts: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        """`layouts` has an array for each of the plan's buffers. Returns a function that runs the plan.

        It takes any arrays of the same shapes, strides and addresses modulo 16, and must not keep `layouts` alive.
        """


def check_device(target: TargetInfo, device: str = HOST) -> None:
    """Raises unless the target can run here, on arrays that are on `device`."""
    kind, _, index = device.partition(":")
    if kind != HOST and (target.driver, kind) not in _IN_PLACE:
        raise ArgumentError(
            f"the arrays are on {device}, and the kernel is for {target.name}; "
            f"move them to the host, or compile for {kind}"
        )
    if missing := target.missing_here():
        raise DeviceError(f"the kernel is for a CPU with {', '.join(missing)}, which this one lacks")
    if target.driver == "cuda":
        cuda_driver.open_device(int(index or 0)).check_runs(target.name)
    if target.driver == "vulkan":
        find_device().check_target(target.name, target.subgroup, target.matrix)
    if kind != "cuda":
        open_device(target.driver, int(index or 0))


def is_present(target: TargetInfo) -> bool:
    try:
        check_device(target)
    except DeviceError:
        return False
    return True


def device_named(target: TargetInfo, device: object) -> str:
    """Our name for a device that is written as in PyTorch. None is the first one whose arrays the target takes."""
    own = next((kind for driver, kind in _IN_PLACE if driver == target.driver), HOST)
    found = re.fullmatch(r"(cpu|cuda|rocm)(?::([0-9]{1,4}))?", own if device is None else str(device))
    if not found:
        raise ArgumentError(f'device was {device!r:.60}; it must be "cpu", "cuda:N" or "rocm:N"')
    kind = own if (found[1], own) == ("cuda", "rocm") else found[1]  # PyTorch calls AMD's devices cuda too
    return HOST if kind == HOST else f"{kind}:{int(found[2] or 0)}"


def load_launcher(binary: Binary, target: TargetInfo, device: str) -> Launcher:
    kind, _, index = device.partition(":")
    key = (os.getpid(), device)
    with process_lock(load_launcher):
        if key not in binary.loaded:
            copying = VulkanLauncher if target.driver == "vulkan" else CopyingLauncher
            binary.loaded[key] = _IN_PLACE.get((target.driver, kind), copying)(binary, target, int(index or 0))
        return binary.loaded[key]


def most_processors(target: TargetInfo) -> int:
    """An upper bound on the "processors" argument of any call: SMs, compute units or CPU threads."""
    try:
        count = cuda_driver.open_driver().device_count if target.driver == "cuda" else 1
        counts = [processor_count(target.driver, index) for index in range(count if target.driver != "hip" else 0)]
    except DeviceError:
        counts = []
    return max(counts, default=MAX_PROCESSORS)
