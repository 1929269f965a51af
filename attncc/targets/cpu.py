"""The `cpu` target: one instruction set for each family of vector units, and the tile sizes that follow from it."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from attncc.core.variant import MAX_DIM
from attncc.passes.cpu.codegen.isa import CpuTarget, Isa
from attncc.passes.target import FEW_QUERIES, Schedule, TileRule, Tiling
from attncc.runtime.cpu_features import has_feature

X86, ARM = "x86_64-unknown-unknown-eabi-elf", "aarch64-unknown-unknown-eabi-elf"
# Sums, operands and one broadcast take 29 of 32 registers on AVX-512 and NEON, and 15 of 16 on AVX2.
AVX512 = Isa("avx512", "x86-64-v4", ("AVX512_SKX",), 64, 4, 6, has_vscalef=True, llvm_triple=X86)
AMX = replace(AVX512, name="amx", features=(*AVX512.features, "AMX_BF16"), has_amx=True)
AVX2 = Isa("avx2", "x86-64-v3", ("AVX2", "FMA3", "F16C"), 32, 2, 6, llvm_triple=X86)
NEON = Isa("neon", "generic", ("ASIMD",), 16, 4, 5, llvm_triple=ARM)
BASELINE = Isa("baseline", "generic", (), 16, 2, 4, has_fma=False, converts_f16=False)
ISAS = (AMX, AVX512, AVX2, NEON, BASELINE)  # best first

# (widest head, bytes in a column of a tile, block_n). Scratch holds q and o, [rows x head], and for 16-bit inputs k and
# v, [keys x head], so wide heads get smaller tiles. A column of 256 bytes is four AVX-512 registers.
_SIZES = ((256, 256, 64), (576, 256, 32), (1024, 128, 32), (2048, 128, 8))
# (most queries, largest block_m, row-major). A row-major tile pays only for its real rows, and any other for all of
# them; 24 real rows cost about as much as 32 along the lanes.
_CLASSES = ((16, 32, True), (FEW_QUERIES, 32, False), (MAX_DIM, 64, False))
_RULES = tuple(
    TileRule(Tiling(min(rows, column // itemsize), keys, row_major=row_major), queries, head=head, itemsize=itemsize)
    for itemsize in (4, 8)
    for head, column, keys in _SIZES
    for queries, rows, row_major in _CLASSES
)
_BACKWARD_RULES = tuple(TileRule(Tiling(64, 64, dkdv=dkdv), head=256, itemsize=4) for dkdv in (False, True))
# AMX leaves the vector units to pack operands and rescale sums, and larger tiles share that work. They leave no room
# in scratch for the tiles that a mod reads or keeps.
_AMX_RULES = (
    *(
        replace(rule, itemsize=2)
        for rule in _RULES
        if rule.queries < MAX_DIM and (rule.head, rule.itemsize) == (256, 4)
    ),
    TileRule(Tiling(128, 128), head=256, itemsize=2, bias_room=False),
)
_AMX_BACKWARD_RULES = tuple(
    TileRule(tiling, head=head, itemsize=2, bias_room=False)
    for head, keys in ((128, 128), (256, 64))
    for tiling in (Tiling(64, keys), Tiling(keys, 128, dkdv=True))
)


@cache
def cpu_target(isa: Isa) -> CpuTarget:
    flags = [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={isa.llvm_cpu}",
        "--iree-input-demote-f64-to-f32=false",
    ]
    if isa.has_amx:
        flags.append("--iree-llvmcpu-target-cpu-features=+amx-tile,+amx-bf16")
    if isa.llvm_triple:
        flags.append(f"--iree-llvmcpu-target-triple={isa.llvm_triple}")
    return CpuTarget(
        name="cpu",
        driver="local-task",
        schedule=Schedule.SERIAL,
        elements=("f64", "f32", "f16", "bf16", "f8E4M3FN", "f8E5M2"),
        rules=_AMX_RULES * isa.has_amx + _RULES,
        backward_rules=_AMX_BACKWARD_RULES * isa.has_amx + _BACKWARD_RULES,
        alignment=1,  # every load is unaligned: all that helps is a dense last axis
        parallel_programs=16,
        host_memory=True,
        reports_faults=True,
        narrows_to_bf16=True,
        serial_backward=True,
        max_bindings=32,
        iree_flags=tuple(flags),
        isa=isa,
    )


def runs_here(isa: Isa) -> bool:
    return all(map(has_feature, isa.features))


def host_target() -> CpuTarget:
    return cpu_target(next(filter(runs_here, ISAS)))
