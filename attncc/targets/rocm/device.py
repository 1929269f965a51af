"""Which AMD chip is present."""

from __future__ import annotations

from collections.abc import Collection

from attncc.core.errors import DeviceError
from attncc.runtime.other_gpu import amd_chip


def present_chip(known: Collection[str]) -> str:
    """Of device 0. A code object runs only on the very chip that it was built for."""
    if (chip := amd_chip()) not in known:
        raise DeviceError(f"the AMD GPU is {chip}; attncc has targets for {', '.join(known)}")
    return chip
