"""The least time that a call can take: its operations at a chip's peak rate, or its bytes at the memory's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from attncc.runtime.arrays import ITEMSIZES
from attncc.runtime.signature import Signature

from .tiles import size_of


class Peak(NamedTuple):
    """A vendor's published figures: dense 16-bit matrix products, and device memory."""

    product: str
    tflops: float
    gigabytes_per_second: float


PEAKS = {
    "cuda:sm_80": Peak("NVIDIA A100 SXM 80GB", 312, 2039),
    "cuda:sm_86": Peak("NVIDIA A10", 125, 600),
    "cuda:sm_89": Peak("NVIDIA L40S", 362, 864),
    "cuda:sm_90a": Peak("NVIDIA H100 SXM", 989, 3350),
    "rocm:gfx90a": Peak("AMD Instinct MI210", 181, 1600),
    "rocm:gfx942": Peak("AMD Instinct MI300X", 1307, 5300),
    "rocm:gfx950": Peak("AMD Instinct MI355X", 2500, 8000),
    "rocm:gfx1100": Peak("AMD Radeon RX 7900 XTX", 123, 960),
    "rocm:gfx1201": Peak("AMD Radeon RX 9070 XT", 195, 640),
    # Intel publishes the rate for 8-bit integers, 262 and 233 TOPS. That for 16-bit floats is half.
    "vulkan:intel-xe": Peak("Intel Arc A770 16GB", 131, 560),
    "vulkan:intel-xe2": Peak("Intel Arc B580", 116, 456),
}


def least_bytes(signature: Signature, dims: Mapping[str, int]) -> int:
    """Each input is read once, and each output written once. An axis of stride 0 repeats what is already there."""
    total = 0
    for spec in signature.in_memory:
        sizes = [size_of(dim, dims) for axis, dim in enumerate(spec.shape) if not spec.strides or spec.strides[axis]]
        total += math.prod(sizes) * ITEMSIZES[spec.dtype]
    return total


def _scaled(number: float, unit: str) -> str:
    power = min(int(math.log10(max(number, 1)) / 3), 5)
    return f"{number / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"


def roofline(target: str, operations: int, moved: int, exact: bool) -> dict[str, str]:
    """`exact` says that `operations` leaves out the tiles that are skipped."""
    tiles = "in the tiles that are not skipped" if exact else "if no tile is skipped"
    facts = {
        "operations": f"{_scaled(operations, 'FLOP')} of matmul, {tiles}",
        "least bytes": f"{_scaled(moved, 'B')}, with every tensor moved once",
    }
    if (peak := PEAKS.get(target)) is None:
        return facts | {"floor": f"unknown: {target} stands for no one chip"}
    arithmetic, memory = operations / peak.tflops / 1e6, moved / peak.gigabytes_per_second / 1e3
    return facts | {
        "chip": f"{peak.product}: {peak.tflops} TFLOP/s on 16-bit matrices, {peak.gigabytes_per_second} GB/s",
        "floor": f"{max(arithmetic, memory):,.1f} µs, set by {'arithmetic' if arithmetic > memory else 'memory'} "
        f"(arithmetic {arithmetic:,.1f} µs, memory {memory:,.1f} µs)",
    }
