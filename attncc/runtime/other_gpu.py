"""Detects a GPU that has a saved kernel's driver (CUDA, HIP or Vulkan) but cannot run its code."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterable
from functools import partial

from attncc.core.errors import DeviceError

from . import cuda_driver, iree_devices, vulkan_device
from .binary import Binary, TargetInfo

_PROPERTIES_BYTES = 4096  # more than a hipDeviceProp_t takes


def amd_chip() -> str:
    """The gfx name of device 0. A code object runs only on the chip that it was built for."""
    iree_devices.open_device("hip", 0)  # or says what to install
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    iree_devices.call_hip("hipGetDeviceProperties", properties, 0)
    # gcnArchName, such as "gfx942:sramecc+:xnack-", has moved within the structure between releases of ROCm.
    names = re.findall(rb"gfx[0-9a-f]+", properties.raw)
    return names[-1].decode() if names else "of an unknown kind"


def _refuses(check: Callable[[], None]) -> bool:
    try:
        check()
    except DeviceError:
        return True
    return False


def other_gpu(target: TargetInfo, binaries: Iterable[Binary]) -> str | None:
    """The unsuitable GPU's name. None if a device suits the kernel, or if there is no device (a call reports that)."""
    try:
        if target.driver == "cuda":
            shared = max((launch.shared_bytes for x in binaries for launch in x.plan.launches), default=0)
            devices = [cuda_driver.open_device(n) for n in range(cuda_driver.open_driver().device_count)]
            if devices and all(_refuses(partial(x.check_runs, target.name, shared)) for x in devices):
                return devices[0].name
        if target.driver == "hip" and target.name != f"rocm:{(chip := amd_chip())}":
            return chip
        if target.driver == "vulkan":
            device = vulkan_device.find_device()
            if _refuses(partial(device.check_target, target.name, target.subgroup, target.matrix)):
                return device.name
    except DeviceError:
        pass
    return None
