"""Describes the machine that a benchmark runs on, and finds its roofline."""

from __future__ import annotations

import os
import platform
from dataclasses import replace
from importlib.metadata import version

import torch

from attncc.compiler.tuned_configs import all_tuned_configs
from attncc.core.errors import DeviceError
from attncc.core.version import VERSION
from attncc.runtime.vulkan_device import find_device
from attncc.targets import find_target

from . import fa4
from .implementations import Implementation, torch_dtype
from .results import BenchSettings, Ceiling
from .timing import CLOCKS

# What a bf16 matmul reaches on the card, twice that in fp8, and its memory's rating.
_KNOWN = {"NVIDIA H100 80GB HBM3": Ceiling({"bf16": 790, "f16": 790, "f8e4m3": 1580}, 3.35)}


def resolve_target(name: str | None) -> str:
    """The full name of a target. The default is the GPU that PyTorch sees, else the CPU."""
    if name is None:
        name = "cpu" if not torch.cuda.is_available() else "rocm" if torch.version.hip else "cuda"
    return find_target(name).name


def describe_machine(settings: BenchSettings) -> dict[str, str]:
    versions = {"attncc": VERSION, "IREE": version("iree-base-compiler"), "PyTorch": str(torch.__version__)}
    if count := sum(config.target == settings.target for config in all_tuned_configs()):
        versions["tuned tilings"] = str(count)
    if settings.family == "vulkan":
        return {"target": settings.target, "device": find_device().name} | versions
    if settings.device == "cpu":
        name = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores"
        return {"target": settings.target, "device": name} | versions
    if not torch.cuda.is_available():
        raise DeviceError(f"PyTorch {torch.__version__} sees no GPU; timing {settings.target} needs one that it sees")
    versions |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    if settings.family == "cuda":
        versions["FA4"] = fa4.VERSION or "not installed"
    return {"target": settings.target, "device": torch.cuda.get_device_name()} | versions


def find_ceiling(settings: BenchSettings) -> Ceiling | None:
    """Looks up the device's roofline, or times a large matmul and copy in PyTorch, which has neither for Vulkan."""
    on_gpu = settings.device == "cuda"
    if settings.family == "vulkan":
        return None
    if on_gpu and torch.cuda.get_device_name() in _KNOWN:
        return _KNOWN[torch.cuda.get_device_name()]

    def matmul(dtype: str) -> Implementation:
        a, b = torch.randn(2, size, size, device=settings.device, dtype=torch_dtype(dtype))
        return Implementation(lambda: a @ b)

    size, source = 8192 if on_gpu else 1024, torch.ones(1 << 26, dtype=torch.float32, device=settings.device)
    copy, dtypes = source.clone(), ("bf16",) if on_gpu else ("f32", "bf16")
    implementations = {dtype: matmul(dtype) for dtype in dtypes}
    implementations |= {"copy": Implementation(lambda: copy.copy_(source)), "read": Implementation(source.sum)}
    # A GPU's rate must be sustained. A CPU's is that of its least disturbed call.
    turns = replace(settings, rounds=3) if on_gpu else replace(settings, calls=1, rounds=20)
    us = {name: x.least_us for name, x in CLOCKS[settings.family](implementations, turns).items()}
    rates = {dtype: 2 * size**3 / us[dtype] / 1e6 for dtype in dtypes}
    best = max(rates.values())  # 16-bit operands can always be widened
    rates |= {"bf16": best, "f16": best} | ({"f8e4m3": 2 * best} if on_gpu else {})
    return Ceiling(rates, source.nbytes / min(us["read"], us["copy"] / 2) / 1e6)
