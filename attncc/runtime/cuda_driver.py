"""The few calls of CUDA's driver API that a launch needs, through ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p

from attncc.core.errors import DeviceError

from .process import once_per_process, process_lock

LIBRARY = "libcuda.so.1"
TO_INSTALL = "it needs an NVIDIA GPU and NVIDIA's driver (libcuda.so.1), release 545 or newer; no CUDA toolkit"

_OUT, _OUT_INT = POINTER(c_void_p), POINTER(c_int)
# The names with _v2 are those that cuda.h puts in place of the plain ones.
_PROTOTYPES = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (_OUT_INT,),
    "cuDeviceGet": (_OUT_INT, c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (_OUT_INT, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_OUT, c_int),
    "cuCtxGetCurrent": None,
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_OUT,),
    "cuModuleLoadDataEx": (_OUT, c_char_p, c_uint, _OUT_INT, _OUT),
    "cuModuleGetFunction": (_OUT, c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernelEx": None,  # converting arguments through argtypes would double the cost of a call
    "cuStreamSynchronize": (c_void_p,),
}
# CUdevice_attribute, CUfunction_attribute and CUjit_option.
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 16, 75, 76, 97
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_ERROR_LOG_BUFFER, _ERROR_LOG_BUFFER_SIZE_BYTES = 5, 6
_ADVICE = {
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": f"The driver is too old: {TO_INSTALL}",
    "CUDA_ERROR_NO_DEVICE": f"No device is visible (see CUDA_VISIBLE_DEVICES): {TO_INSTALL}",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA cannot be used in a forked child of a process that has used it; use spawn",
}


class Driver:
    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL(LIBRARY)
            for name, arguments in _PROTOTYPES.items():
                getattr(self.library, name).argtypes = arguments
        except (OSError, AttributeError) as error:
            raise DeviceError(f"no cuda device can be opened: {TO_INSTALL} ({error})") from None
        self.call("cuInit", 0)
        self.device_count = self.integer("cuDeviceGetCount")

    def failure(self, function: str, status: int, detail: str = "") -> DeviceError:
        text = c_char_p()
        self.library.cuGetErrorName(status, byref(text))  # null for an unknown code
        name = text.value.decode() if text.value else f"error {status}"
        return DeviceError(". ".join(filter(None, (f"{function} failed with {name}", _ADVICE.get(name), detail))))

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise self.failure(function, status)

    def integer(self, function: str, *arguments: object) -> int:
        self.call(function, byref(result := c_int()), *arguments)
        return result.value

    def handle(self, function: str, *arguments: object) -> int | None:
        self.call(function, byref(result := c_void_p()), *arguments)
        return result.value


@once_per_process
def open_driver() -> Driver:
    return Driver()


class CudaDevice:
    def __init__(self, driver: Driver, index: int) -> None:
        if not 0 <= index < driver.device_count:
            raise DeviceError(f"there is no CUDA device {index}, of {driver.device_count} visible: {TO_INSTALL}")
        self.driver, self.index, self._handle = driver, index, driver.integer("cuDeviceGet", index)
        driver.call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), self._handle)
        self.name = name.value.decode(errors="replace")
        self.processors = self._attribute(_MULTIPROCESSOR_COUNT)
        self.capability = (self._attribute(_CAPABILITY_MAJOR), self._attribute(_CAPABILITY_MINOR))
        self.shared_bytes = self._attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self._context: int | None = None
        self._functions: dict[tuple[bytes, int], int | None] = {}

    def _attribute(self, attribute: int) -> int:
        return self.driver.integer("cuDeviceGetAttribute", attribute, self._handle)

    @property
    def best_target(self) -> str:
        """Newer chips take Ampere's kernels by PTX JIT: sm_80's if they have its 163 KiB of shared memory."""
        if self.capability == (9, 0):
            return "cuda:sm_90a"
        if self.capability < (8, 0):
            raise DeviceError(f"{self._description}; attncc needs 8.0 (Ampere) or newer")
        if self.capability < (8, 6) or self.shared_bytes >= 163 * 1024:
            return "cuda:sm_80"
        return "cuda:sm_89" if self.capability >= (8, 9) else "cuda:sm_86"

    @property
    def _description(self) -> str:
        return "CUDA device {} ({}) has compute capability {}.{}".format(self.index, self.name, *self.capability)

    def check_runs(self, target: str, shared_bytes: int = 0) -> None:
        """PTX runs on its own architecture and on newer ones, unless its name ends in "a"."""
        chip = target.partition("sm_")[2]
        needed, exact = divmod(int(chip.removesuffix("a")), 10), chip.endswith("a")
        if self.capability < needed or (exact and self.capability != needed):
            wanted = "{}.{}".format(*needed) + ("" if exact else " or newer")
            raise DeviceError(f"{self._description}, and {target} needs {wanted}; compile for {self.best_target}")
        if shared_bytes > self.shared_bytes:
            raise DeviceError(
                f"this kernel for {target} needs {shared_bytes} bytes of shared memory and {self.name} has "
                f"{self.shared_bytes}; compile for {self.best_target}"
            )

    @property
    def context(self) -> int | None:
        """The primary context, which PyTorch and every other user of CUDA's runtime share. It is never released."""
        if self._context is None:
            self._context = self.driver.handle("cuDevicePrimaryCtxRetain", self._handle)
        return self._context

    @contextmanager
    def current(self) -> Iterator[None]:
        self.driver.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self.driver.handle("cuCtxPopCurrent_v2")

    def function(self, ptx: bytes, symbol: str, shared_bytes: int) -> int | None:
        """Loaded once and never unloaded: a captured CUDA graph may launch it after its kernel object has gone."""
        with process_lock(self):
            if (ptx, shared_bytes) not in self._functions:
                with self.current():
                    function = self.driver.handle("cuModuleGetFunction", self._load(ptx), symbol.encode())
                    self.driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
                self._functions[ptx, shared_bytes] = function
            return self._functions[ptx, shared_bytes]

    def _load(self, ptx: bytes) -> c_void_p:
        module, log = c_void_p(), ctypes.create_string_buffer(4096)
        options = (c_int * 2)(_ERROR_LOG_BUFFER, _ERROR_LOG_BUFFER_SIZE_BYTES)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        if status := self.driver.library.cuModuleLoadDataEx(byref(module), ptx, 2, options, values):
            raise self.driver.failure("cuModuleLoadDataEx", status, log.value.decode(errors="replace").strip())
        return module


@once_per_process
def open_device(index: int) -> CudaDevice:
    return CudaDevice(open_driver(), index)
