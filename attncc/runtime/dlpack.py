"""DLPack's C structures (dlpack.h, version 1), read and written through ctypes."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
DEVICE_KINDS = {CPU: "cpu", CUDA_HOST: "cpu", ROCM_HOST: "cpu", CUDA: "cuda", CUDA_MANAGED: "cuda", ROCM: "rocm"}
DTYPES = {  # by type code and bits
    (0, 32): "i32", (0, 64): "i64", (1, 8): "u8", (2, 16): "f16", (2, 32): "f32", (2, 64): "f64", (4, 16): "bf16",
    (0, 8): "i8", (6, 8): "bool", (10, 8): "f8e4m3", (12, 8): "f8e5m2",
}  # fmt: skip
_READ_ONLY, _IS_COPIED = 1, 2


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64),
    )  # fmt: skip


class _DLManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("manager", c_void_p), ("deleter", c_void_p))


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32), ("minor", c_uint32), ("manager", c_void_p), ("deleter", c_void_p),
        ("flags", c_uint64), ("tensor", DLTensor),
    )  # fmt: skip


# Prototypes of our own: the argument types of `ctypes.pythonapi`'s attributes are shared with every other library.
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"


def export(x: Any, stream: int | None) -> tuple[object, DLTensor, bool]:
    """Asks `x` for a capsule. Returns it, the tensor that is valid while it lives, and whether that may be written.

    The capsule is never marked as used, so its own destructor hands the tensor back to the producer.
    """
    try:
        capsule = x.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before version 1
        capsule = x.__dlpack__(stream=stream) if stream is not None else x.__dlpack__()
    if _is_named(capsule, _NAME):
        return capsule, _DLManagedTensor.from_address(_pointer(capsule, _NAME)).tensor, True
    versioned = _DLManagedTensorVersioned.from_address(_pointer(capsule, _VERSIONED_NAME))
    if versioned.major != 1:
        raise BufferError(f"it gave DLPack version {versioned.major}, not 1")
    return capsule, versioned.tensor, not versioned.flags & (_READ_ONLY | _IS_COPIED)


def capsule_of_bytes(address: int, length: int, device_type: int, device_id: int) -> object:
    """A capsule of borrowed memory. Its deleter is C's `free`, since the consumer may call it late, on any thread."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    block = libc.malloc(ctypes.sizeof(_DLManagedTensor) + ctypes.sizeof(c_int64))
    managed, size = _DLManagedTensor.from_address(block), c_int64.from_address(block + ctypes.sizeof(_DLManagedTensor))
    size.value = length
    managed.tensor = DLTensor(address, device_type, device_id, 1, 1, 8, 1, ctypes.pointer(size), None, 0)
    managed.manager, managed.deleter = None, ctypes.cast(libc.free, c_void_p)
    return _capsule(block, _NAME, None)
