"""Opens IREE's HAL devices, each once in a process."""

from __future__ import annotations

import ctypes
import os
import re
from typing import Any

import iree.runtime as rt
from iree.runtime import _binding

from attncc.core.errors import ArgumentError, DeviceError

from . import cuda_driver
from .binary import CPU_DRIVER
from .process import once_per_process

IREE_ERRORS = (RuntimeError, ValueError, IndexError, NotImplementedError)  # what its status codes become
INLINE_DRIVER = "local-sync"  # runs the CPU's kernels on the calling thread
MAX_THREADS = 256  # of one of IREE's executors
VULKAN_PROCESSORS = 64  # Vulkan has no portable way to ask; the number only sizes grids
_WORKER_SCRATCH_BYTES = 1 << 20  # by default it is the size of L2, and a kernel would load only on some machines
_HIP_MULTIPROCESSOR_COUNT = 63  # hipDeviceAttributeMultiprocessorCount
_TO_INSTALL = {
    "cuda": cuda_driver.TO_INSTALL,
    "hip": "it needs an AMD GPU and ROCm's HIP runtime (libamdhip64.so) on the library path",
    "vulkan": "it needs the Vulkan loader and a driver (on Debian and Ubuntu: libvulkan1 and mesa-vulkan-drivers)",
}


@once_per_process
def thread_count() -> int:
    """The cores that this process may use, or ATTNCC_NUM_THREADS."""
    given = os.environ.get("ATTNCC_NUM_THREADS", "").strip()
    if not given:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, MAX_THREADS)
    if not given.isdecimal() or int(given) < 1:
        raise ArgumentError(f"ATTNCC_NUM_THREADS was {given!r}; it must be a whole number, 1 or more")
    return min(int(given), MAX_THREADS)


@once_per_process
def open_device(driver_name: str, index: int) -> Any:
    if driver_name == CPU_DRIVER:
        # IREE's default pins a thread to each physical core of one NUMA node, and ignores the process's affinity.
        rt.flags.parse_flags(
            f"--task_topology_group_count={thread_count()}", f"--task_worker_local_memory={_WORKER_SCRATCH_BYTES}"
        )
    try:
        # Not IREE's cached driver, which would hand a forked child the workers of its parent.
        driver = _vulkan_driver() if driver_name == "vulkan" else _binding.create_hal_driver(driver_name)
        if driver_name == "vulkan":
            device = driver.create_device(vulkan_devices()[index])
        elif index:
            device = driver.create_device(driver.query_available_devices()[index])
        else:
            device = driver.create_default_device()
    except IREE_ERRORS as error:
        advice = _TO_INSTALL.get(driver_name, "it could not be started")
        raise DeviceError(f"no {driver_name} device can be opened: {advice}. IREE says: {reason(error)}") from None
    # Destroying a device joins its threads, which a forked child does not have. So devices are never destroyed,
    # except Vulkan's by the process that opened them: NVIDIA's driver crashes at exit if one is still alive.
    _binding.disable_leak_checker()
    if driver_name == "vulkan":
        os.register_at_fork(after_in_child=lambda: _keep_for_ever(_vulkan_driver, open_device))
    else:
        _keep_for_ever(driver, device)
    return device


def _keep_for_ever(*objects: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


@once_per_process
def _vulkan_driver() -> Any:
    return _binding.create_hal_driver("vulkan")


def vulkan_devices() -> list[dict[str, Any]]:
    """Mesa installs its software device (lavapipe) beside the real ones, so it is sorted last."""
    return sorted(_vulkan_driver().query_available_devices(), key=lambda x: "llvmpipe" in x["name"])


def processor_count(driver_name: str, index: int) -> int:
    if driver_name == "cuda":
        return cuda_driver.open_device(index).processors
    if driver_name == "hip":
        return _compute_units(index)
    return thread_count() if driver_name == CPU_DRIVER else VULKAN_PROCESSORS


@once_per_process
def hip_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libamdhip64.so")
    except OSError as error:
        raise DeviceError(f"no hip device can be opened: {_TO_INSTALL['hip']} ({error})") from None


def call_hip(function: str, *arguments: object) -> None:
    if status := getattr(hip_library(), function)(*arguments):
        raise DeviceError(f"{function} failed with HIP's error {status}")


def _compute_units(index: int) -> int:
    count = ctypes.c_int()
    call_hip("hipDeviceGetAttribute", ctypes.byref(count), _HIP_MULTIPROCESSOR_COUNT, index)
    return count.value


def reason(error: Exception) -> str:
    """IREE's message on one line, without its source position, its stack and the paths that it tried."""
    parts = re.split(r"\n\[|:?\s+Tried:", str(error))[0].split("; ")
    return " ".join("; ".join(parts[1:] or parts).split())[:400]
