"""What passes may ask of a target. They ask what it can do, never what it is called."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from attncc.core.variant import MAX_DIM

# Each class of shape is a binary to compile, so targets' rules share these limits where they can.
FEW_QUERIES, SHORT_KEYS = 64, 512


class Schedule(Enum):
    SERIAL = "serial"  # each op runs where it stands
    RING = "ring"  # all threads copy ahead into rings of shared memory
    SPECIALISED = "warp-specialised"  # one warpgroup copies, the others compute, and matmuls are asynchronous


@dataclass(frozen=True)
class Tiling:
    """The sizes of one program."""

    rows: int  # queries
    keys: int  # keys in each step of the loop
    value_columns: int = 1024  # a wider head of v is split over programs, which each compute the scores
    warps: int = 1  # that compute
    slots: int = 1  # tiles in each ring that the loop reads
    lhs_in_registers: bool = True  # else a matmul reads its loaded left operand from shared memory each time
    row_major: bool = False  # on a CPU, columns lie along the vector lanes, so that absent rows cost nothing
    overlaps_matmuls: bool = True  # where they are asynchronous; a step's first runs with the last step's second
    stages_rows: bool = False  # a copy engine fetches single rows too, for steps too short to hide a load
    takes_turns: bool = True  # warpgroups start their matmuls in turn; short steps lose more by the wait than they gain
    adds_dq: bool = False  # a backward makes one pass, by keys, which adds to dq atomically
    lazy_rescale: bool = False  # a row's sums are rescaled only when its maximum has moved far
    skips_maximum: bool = False  # a step looks for its rows' maxima only if its weights come out too large
    partial_sums: int = 1  # of each row's weights; they are added together only after the last step
    resident: int = 1  # persistent blocks that share a multiprocessor
    warp_room: int = 0  # bytes of shared memory for each warp, through which its results leave in whole lines
    # Chosen for every target alike, by passes/tiling/flash/policy.py:
    by_keys: bool = False  # a backward's other loop order: rows are keys, and each step takes `keys` queries
    waits_last: bool = False  # for a step's second matmul; ptxas would move that wait up, before the exponentials
    packs_heads: bool = False  # query heads that share k and v share a tile's rows
    splits_keys: bool = False  # several programs take a part of the keys each, and a second kernel merges them
    lists_tiles: bool = False  # kernels that run first list the key tiles which the mask leaves visible


@dataclass(frozen=True)
class TileRule:
    """A tiling, and the largest problem that it is meant for. The first rule of a target that fits is taken."""

    tiling: Tiling
    queries: int = MAX_DIM
    keys: int = MAX_DIM
    head: int = 1024  # the larger of d_qk and d_v
    itemsize: int = 8  # of the matmuls' operands
    needs_mask: bool = False  # it is only for nodes with a mask, along whose edge large tiles waste work
    reads_tiles: bool = True  # false if it leaves no registers for hooks that read an element for each score

    def fits(self, queries: int, keys: int, head: int, itemsize: int, reads_tiles: bool, masked: bool = False) -> bool:
        small = queries <= self.queries and keys <= self.keys and head <= self.head and itemsize <= self.itemsize
        return small and (self.reads_tiles or not reads_tiles) and (masked or not self.needs_mask)

    @property
    def shared_bytes(self) -> int:
        """What the tiles of q, k and v take on a GPU at the rule's largest head, without padding."""
        tiling, columns = self.tiling, min(self.head, self.tiling.value_columns)
        return (tiling.rows * self.head + tiling.slots * tiling.keys * (self.head + columns)) * self.itemsize


@dataclass(frozen=True, kw_only=True)
class Target:
    """A subclass adds the emitters that its lowering pass needs."""

    name: str
    driver: str  # IREE's HAL driver
    schedule: Schedule
    elements: tuple[str, ...]  # the types that q, k and v may have
    rules: tuple[TileRule, ...]
    alignment: int  # bytes: what the wide loads of an aligned variant need
    backward_rules: tuple[TileRule, ...] = ()  # where none fits, a backward's tiling follows from `rules`
    head_multiple: int = 1  # tiles pad the head dimension with zeros to a multiple of this
    flushes_f16: bool = False  # its matmuls take 16-bit subnormals for zero, which in f16 is every weight below 2^-14
    coarse_operands: tuple[str, ...] = ()  # its matmuls sum these in fewer bits than f32 has
    parallel_programs: int = 128  # enough to keep the device busy; a constant, so that no result depends on the device
    plain_tiling: Tiling = Tiling(32, 32)  # of kernels without matmuls; it has one warp
    merge_tiling: Tiling | None = None  # in its place, for the few rows that split keys leave
    has_f64: bool = True  # for a mod's own arithmetic, even if q, k and v may not have that type
    max_bindings: int = 16
    has_addresses: bool = True  # so a kernel can reach more buffers than it binds
    max_constants: int = 64
    precomputes_scalars: bool = False  # the host does, for a dKdV kernel, which is short of uniform registers
    max_buffer_bytes: int = 2**48  # what its indices reach: 2**31 - 16 where they are 32 bits wide, as in SPIR-V
    pins_subgroup: bool = True  # else a launch's subgroup is only the least that its kernel runs on
    # How IREE is told about the device: flags for its compiler, or else the module's `hal.device.targets` attribute.
    iree_flags: tuple[str, ...] = ()
    iree_device: str | None = field(default=None, repr=False)
    assembly_suffix: str = ".s"  # of the file, among those that IREE dumps, which holds the kernel's listing
    repair_after: str | None = None  # the phase of IREE's compiler (a value of --compile-to) that `repair` follows

    def repair(self, text: str) -> str:
        """Mends the module as IREE has printed it after the phase `repair_after`."""
        return text

    def patch_code(self, code: bytes) -> bytes:
        """Works round faults of the driver's compiler in one kernel's finished device code."""
        return code

    def operand_type(self, element: str, requested: str | None) -> str:
        """The type in which matmuls take their operands, for inputs of `element` and the user's `mma_dtype`."""
        return element

    def wider_operand(self, operand: str) -> str | None:
        """What takes the place of an operand type whose matmuls are accurate only for some inputs."""
        if operand in self.coarse_operands:
            return "f16"
        return "f32" if self.flushes_f16 and operand in ("f16", "bf16") else None

    def tiling_for(
        self, queries: int, keys: int, head: int, itemsize: int, reads_tiles: bool = False, masked: bool = False
    ) -> Tiling | None:
        fitting = (rule for rule in self.rules if rule.fits(queries, keys, head, itemsize, reads_tiles, masked))
        return next((rule.tiling for rule in fitting), None)
