"""Queries the Vulkan device's limits and features. Offsets and enums are those of vulkan_core.h on 64 bits."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from attncc.core.errors import DeviceError

from .iree_devices import open_device, vulkan_devices
from .process import once_per_process

Shape = tuple[int, int, int]
QUAD = 4  # lanes: the smallest subgroup that any kernel runs on
KEEPS_SUBNORMAL_F16 = 4464  # SPIR-V's capability DenormPreserve, which is asked for only for f16

_LOADER = "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"
_VERSION_1_3 = 1 << 22 | 3 << 12
_COMPUTE_STAGE, _SHUFFLE = 0x20, 0x10
_F16, _F32, _SUBGROUP_SCOPE = 0, 1, 3
# Structures: their sType and size.
_APPLICATION, _INSTANCE = (0, 48), (1, 64)
_PROPERTIES, _PROPERTIES_1_1, _SIZE_CONTROL = (1000059001, 840), (50, 112), (1000225000, 32)
_FLOAT_CONTROLS, _MATRIX = (1000197000, 88), (1000506001, 56)
_FEATURES, _FEATURES_1_1, _FEATURES_1_2 = (1000059000, 240), (49, 64), (51, 208)
FLOAT64 = 10
# SPIR-V's optional capabilities: the flag that grants each, and the structure and offset where that lies.
_CAPABILITIES = {
    9: ("shaderFloat16", _FEATURES_1_2, 44),
    FLOAT64: ("shaderFloat64", _FEATURES, 172),
    11: ("shaderInt64", _FEATURES, 176),
    22: ("shaderInt16", _FEATURES, 180),
    39: ("shaderInt8", _FEATURES_1_2, 48),
    4433: ("storageBuffer16BitAccess", _FEATURES_1_1, 16),
    4448: ("storageBuffer8BitAccess", _FEATURES_1_2, 24),
    KEEPS_SUBNORMAL_F16: ("shaderDenormPreserveFloat16", _FLOAT_CONTROLS, 36),
    4466: ("shaderSignedZeroInfNanPreserveFloat32", _FLOAT_CONTROLS, 28),
    4467: ("shaderRoundingModeRTEFloat16", _FLOAT_CONTROLS, 60),
}
_OP_CAPABILITY = 2 << 16 | 17


def _spell(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class VulkanDevice:
    name: str
    subgroups: tuple[int, ...]  # the subgroup sizes on offer; empty without subgroup shuffles
    matrices: tuple[Shape, ...]  # cooperative matrix shapes with f16 operands and an f32 accumulator
    shared_bytes: int
    max_threads: int
    max_buffer_bytes: int
    lacks: tuple[int, ...] = ()  # among SPIR-V's capabilities
    max_bindings: int = 4  # storage buffers in one kernel; Vulkan promises this many

    def check_target(self, name: str, subgroup: int, matrix: tuple[int, ...]) -> None:
        advice = "compile for 'vulkan', which suits the device that is present"
        if matrix and matrix not in self.matrices:
            has = ", ".join(map(_spell, self.matrices)) or "none"
            raise DeviceError(f"{name} needs {_spell(matrix)} cooperative matrices; {self.name} has {has}: {advice}")
        sizes = ", ".join(map(str, self.subgroups)) or "none"
        if matrix and subgroup not in self.subgroups:
            raise DeviceError(f"{name} needs subgroups of {subgroup}; {self.name} has {sizes}: {advice}")
        if not matrix and min(self.subgroups, default=0) < QUAD:
            raise DeviceError(f"{name} needs subgroups of {QUAD} or more that can shuffle; {self.name} has {sizes}")

    def check_bindings(self, count: int) -> None:
        if count > self.max_bindings:
            raise DeviceError(
                f"one kernel uses {count} buffers; {self.name} binds at most {self.max_bindings}. "
                "Stack some of the captured tensors into one"
            )

    def check_shaders(self, shaders: Iterable[bytes], shared_bytes: int) -> None:
        if missing := {_CAPABILITIES[n][0] for shader in shaders for n in _capabilities(shader) if n in self.lacks}:
            raise DeviceError(f"the kernel needs {', '.join(sorted(missing))}, which {self.name} lacks")
        if shared_bytes > self.shared_bytes:
            raise DeviceError(
                f"the kernel needs {shared_bytes} bytes of shared memory; {self.name} has {self.shared_bytes}"
            )


def _capabilities(shader: bytes) -> Iterator[int]:
    """A SPIR-V module's capabilities. They come first, after a header of five words."""
    at = 20
    while _word(shader, at) == _OP_CAPABILITY:
        yield _word(shader, at + 4)
        at += 8


def _word(data: Any, offset: int) -> int:
    return int(struct.unpack_from("I", data, offset)[0])


def _chain(*kinds: tuple[int, int]) -> dict[tuple[int, int], Any]:
    """Zeroed structures, linked by pNext."""
    buffers = [ctypes.create_string_buffer(size) for _, size in kinds]
    for (type, _), buffer, following in zip(kinds, buffers, [*map(ctypes.addressof, buffers[1:]), 0], strict=True):
        struct.pack_into("IP", buffer, 0, type, following)
    return dict(zip(kinds, buffers, strict=True))


@once_per_process
def find_device() -> VulkanDevice:
    """The device that kernels run on."""
    open_device("vulkan", 0)  # its error says what to install
    loader, instance = ctypes.CDLL(_LOADER), ctypes.c_void_p()
    application, request = _chain(_APPLICATION)[_APPLICATION], _chain(_INSTANCE)[_INSTANCE]
    struct.pack_into("I", application, 44, _VERSION_1_3)
    struct.pack_into("P", request, 24, ctypes.addressof(application))
    if status := loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        raise DeviceError(f"vkCreateInstance failed with Vulkan's error {status}")
    try:
        wanted = vulkan_devices()[0]["path"].removeprefix("GPU-").replace("-", "")
        handles = _enumerate(loader.vkEnumeratePhysicalDevices, bytes(8), instance)
        for handle in (ctypes.c_void_p(x) for (x,) in struct.iter_unpack("P", handles)):
            found = _chain(_PROPERTIES, _PROPERTIES_1_1, _SIZE_CONTROL, _FLOAT_CONTROLS)
            loader.vkGetPhysicalDeviceProperties2(handle, found[_PROPERTIES])
            if found[_PROPERTIES_1_1][16:32].hex() == wanted:
                found |= _chain(_FEATURES, _FEATURES_1_1, _FEATURES_1_2)
                loader.vkGetPhysicalDeviceFeatures2(handle, found[_FEATURES])
                return _describe(found, _matrices(loader, instance, handle))
        raise DeviceError(f"the Vulkan loader does not list the device that IREE opened, {wanted}")
    finally:
        loader.vkDestroyInstance(instance, None)


def _enumerate(function: Any, element: bytes, *arguments: object) -> bytes:
    """Vulkan's two-call idiom: ask for the count, then fill that many copies of `element`."""
    function(*arguments, ctypes.byref(count := ctypes.c_uint32()), None)
    function(*arguments, ctypes.byref(count), elements := ctypes.create_string_buffer(element * count.value))
    return elements.raw[:-1]


def _matrices(loader: ctypes.CDLL, instance: ctypes.c_void_p, handle: ctypes.c_void_p) -> tuple[Shape, ...]:
    extensions = _enumerate(loader.vkEnumerateDeviceExtensionProperties, bytes(260), handle, None)
    if b"VK_KHR_cooperative_matrix\0" not in extensions:
        return ()
    loader.vkGetInstanceProcAddr.restype = ctypes.c_void_p
    address = loader.vkGetInstanceProcAddr(instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    query = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(address)
    rows = _enumerate(query, _chain(_MATRIX)[_MATRIX].raw, handle)
    wanted = [_F16, _F16, _F32, _F32, False, _SUBGROUP_SCOPE]  # A, B, C, the result, saturation, scope
    return tuple((m, n, k) for m, n, k, *kind in struct.iter_unpack("16x9I4x", rows) if kind == wanted)


def _describe(found: dict[tuple[int, int], Any], matrices: tuple[Shape, ...]) -> VulkanDevice:
    properties, control = found[_PROPERTIES], found[_SIZE_CONTROL]
    least, most = _word(control, 16), _word(control, 20)
    if not _word(control, 28) & _COMPUTE_STAGE:  # no size can be asked for
        least = most = _word(found[_PROPERTIES_1_1], 64)
    shuffles = _word(found[_PROPERTIES_1_1], 72) & _SHUFFLE
    return VulkanDevice(
        name=properties[36:292].partition(b"\0")[0].decode(errors="replace"),
        subgroups=tuple(1 << bit for bit in range(8) if shuffles and least <= 1 << bit <= most),
        matrices=matrices,
        shared_bytes=_word(properties, 528),
        max_threads=_word(properties, 544),
        max_buffer_bytes=_word(properties, 340),
        max_bindings=min(_word(properties, at) for at in (388, 404, 420)),  # per stage, all resources, per set
        lacks=tuple(n for n, (_, kind, offset) in _CAPABILITIES.items() if not _word(found[kind], offset)),
    )
