"""The targets, by name. Each is imported only when it is asked for."""

from __future__ import annotations

import re
from functools import cache
from importlib import import_module

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.passes.target import Target

CHIPS = {
    "cuda": ("sm_80", "sm_86", "sm_89", "sm_90a"),
    "rocm": ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"),
    "vulkan": ("intel-xe", "intel-xe2", "generic"),
}
TARGET_NAMES = ("cpu", *(f"{family}:{chip}" for family, chips in CHIPS.items() for chip in chips))
_SPELLINGS = {"sm_90": "sm_90a", "sm90": "sm_90a", "sm90a": "sm_90a", "sm80": "sm_80", "sm86": "sm_86", "sm89": "sm_89"}


def find_target(name: str) -> Target:
    """A bare family name means the device that is present. A chip's name alone is enough, in any letter case."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"target was {name!r}; it must be a name such as 'cpu' or 'cuda:sm_90a'")
    return _find(name.strip().lower())


@cache
def _find(name: str) -> Target:
    name = re.sub(r"^hip\b", "rocm", re.sub(r":(sramecc|xnack)[+-]", "", name))  # as ROCm's own tools spell them
    if re.fullmatch(r"(cpu|cuda|rocm|vulkan):\d+", name):
        raise ArgumentError(f"target was {name!r}, which is a device; its target is {name.partition(':')[0]!r}")
    if name in ("cpu", "llvm-cpu"):
        return import_module(f"{__name__}.cpu").host_target()
    if name in CHIPS:
        return import_module(f"{__name__}.{name}").present_target()
    prefix, _, chip = name.rpartition(":")
    chip = _SPELLINGS.get(chip, chip)
    for family, chips in CHIPS.items():
        if chip in chips and prefix in ("", family):
            return import_module(f"{__name__}.{family}").TARGETS[chip]
    raise ArgumentError(f"target was {name!r}; it must be one of {', '.join((*TARGET_NAMES, *CHIPS))}")
