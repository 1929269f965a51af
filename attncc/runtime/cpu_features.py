"""Detects the CPU's instruction set extensions, by NumPy's names, and AMX_BF16."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux, Documentation/arch/x86/xstate.rst


@cache
def _may_use_amx() -> bool:
    """Asks Linux for permission to use AMX's tile registers. A forked child inherits it."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        if "amx_bf16" in next((line for line in lines if line.startswith("flags")), "").split():
            return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0
    return False


def has_feature(name: str) -> bool:
    return _may_use_amx() if name == "AMX_BF16" else bool(__cpu_features__.get(name))
