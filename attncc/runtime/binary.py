"""What the compiler hands to the runtime."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .cpu_features import has_feature
from .plan import Plan

CPU_DRIVER = "local-task"
INTERRUPT_SETTER = "set_interrupt"  # a function of a CPU's module, which takes the Ctrl-C flag's address, or 0


@dataclass(frozen=True)
class TargetInfo:
    """What the runtime needs to know of a target. A CPU kernel needs `machine`, with features in NumPy's spelling."""

    name: str
    driver: str
    alignment: int
    max_buffer_bytes: int
    machine: str = ""
    cpu_features: tuple[str, ...] = ()
    subgroup: int = 0  # the subgroup size and the cooperative matrix's (M, N, K) that a Vulkan device must offer
    matrix: tuple[int, ...] = ()

    def missing_here(self) -> list[str]:
        """What this machine's CPU lacks to run the target's code."""
        if self.machine and self.machine != platform.machine():
            return [self.machine]
        return [feature for feature in self.cpu_features if not has_feature(feature)]


@dataclass(frozen=True, eq=False)
class Binary:
    """One compiled variant. `code` holds what the device runs (PTX, hsaco, SPIR-V or ELF), by file name."""

    plan: Plan
    vmfb: bytes = field(repr=False)
    code: Mapping[str, bytes] = field(repr=False)
    loaded: dict[tuple[int, str], Any] = field(default_factory=dict, repr=False)  # launchers, by process and device

    @staticmethod
    def of(plan: Plan, vmfb: bytes, code: Mapping[str, bytes]) -> Binary:
        """Leaves out launches that have no code: IREE drops kernels that never run, and old plans still list them."""
        symbols = {name.rpartition(".")[0] for name in code}
        return Binary(replace(plan, launches=tuple(x for x in plan.launches if x.symbol in symbols)), vmfb, code)
