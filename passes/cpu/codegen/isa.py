"""The description of a CPU's instruction set, and the target that the CPU passes take."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from typing import Any

from attncc.core.errors import IRError
from attncc.passes.target import Target, TileRule

CACHE_LINE = 64  # bytes
SCRATCH_BYTES = 1 << 20  # of one workgroup; the runtime gives each of IREE's workers at least this


class ScratchError(IRError):
    """A program's tiles do not fit. `smaller` is a target whose tiles might, if they can still shrink."""

    smaller: Target | None = None


@dataclass(frozen=True)
class Isa:
    """A matmul keeps `panel_vectors` x `block_columns` accumulators in registers, beside its operands."""

    name: str
    llvm_cpu: str
    features: tuple[str, ...]  # that the processor must have, as NumPy names them
    vector_bytes: int
    panel_vectors: int
    block_columns: int
    has_fma: bool = True
    converts_f16: bool = True
    has_vscalef: bool = False  # AVX-512's vreduceps and vscalefps, for exp2
    has_amx: bool = False  # Intel's matrix unit, for bf16
    llvm_triple: str | None = None  # None: the host's

    @property
    def architecture(self) -> str:
        return (self.llvm_triple or platform.machine()).partition("-")[0]


@dataclass(frozen=True, kw_only=True)
class CpuTarget(Target):
    isa: Isa

    def requirements(self, has_bf16: bool) -> dict[str, Any]:
        """Only a graph with bf16 can use AMX, so any other graph's kernel also runs without it."""
        features = tuple(x for x in self.isa.features if has_bf16 or x != "AMX_BF16")
        return {"machine": platform.machine(), "cpu_features": features}

    def operand_type(self, element: str, requested: str | None) -> str:
        """As wide as the accumulator: narrower operands would only be widened again. AMX narrows them itself."""
        return "f64" if element == "f64" else "f32"

    def with_smaller_tiles(self, halvings: int) -> CpuTarget:
        """Halves `block_m` down to one vector register, and then `block_n`."""

        def shrink(rule: TileRule) -> TileRule:
            rows, keys = rule.tiling.block_m, rule.tiling.block_n
            for _ in range(halvings):
                rows, keys = (rows, keys // 2) if rows <= 16 and keys > 2 else (max(rows // 2, 4), keys)
            return replace(rule, tiling=replace(rule.tiling, block_m=rows, block_n=keys))

        rules, backward_rules = (tuple(map(shrink, own)) for own in (self.rules, self.backward_rules))
        return replace(self, rules=rules, backward_rules=backward_rules)
