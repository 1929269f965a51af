"""What passes may ask of a target. They ask what it can do, never what it is called."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from attncc.core.errors import IRError
from attncc.core.variant import MAX_DIM

# The limits of decoding and of short sequences. Targets share them, because each shape class is a binary to compile.
FEW_QUERIES, SHORT_KEYS = 64, 512
WARPGROUP_ROWS = 64  # of a tile, in a warp-specialised kernel


class Schedule(Enum):
    SERIAL = "serial"  # no software pipelining: ops run in program order
    MULTISTAGE = "multistage"  # all threads copy ahead into pipeline stages in shared memory, and all compute
    SPECIALISED = "warp-specialised"  # a producer warpgroup copies with TMA; consumers run asynchronous matmuls


def _require(holds: bool, part: object, rule: str) -> None:
    if not holds:
        raise IRError(f"the tiling was {part}; {rule}")


@dataclass(frozen=True)
class TileSizes:
    """The sizes of one program: a thread block on a GPU, or a task on a CPU."""

    block_m: int  # rows of a tile of scores: queries, or keys in a dKdV kernel
    block_n: int  # its columns: what one step of the main loop takes
    block_dv: int = 1024  # a wider head of v is split over programs, which each compute the scores
    warps: int = 1  # consumer warps only
    stages: int = 1  # of each pipeline that the main loop reads
    blocks_per_sm: int = 1  # persistent blocks that share a multiprocessor
    partial_sums: int = 1  # independent accumulators of a row sum, added together after the last step
    column_parts: int = 1  # warpgroups that share the same rows, and own up to `block_dv` columns of o each
    block_d: int = 1024  # a backward sums S and dP over chunks of this many columns, if a head is wider

    def __post_init__(self) -> None:
        sizes = (getattr(self, x.name) for x in fields(TileSizes))
        _require(all(type(n) is int and n > 0 for n in sizes), self, "its sizes must be positive integers")
        _require(self.warps % self.column_parts == 0, self, "column_parts must divide warps")

    @property
    def row_warps(self) -> int:
        """The warps of one column part, which are stacked along the rows."""
        return self.warps // self.column_parts

    def shared_bytes(self, q_row: int, kv_row: int) -> int:
        """Shared memory for the tile of q and all stages of k and v, given the bytes in one row of each."""
        return self.block_m * q_row + self.stages * self.block_n * kv_row


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Which variant of FlashAttention a kernel runs."""

    lhs_in_registers: bool = True  # a loaded left operand is in registers (RS), not in shared memory (SS)
    row_major: bool = False  # columns lie along the lanes: absent rows then cost a CPU nothing, and a GPU coalesces
    intra_warpgroup_overlap: bool = True  # with asynchronous matmuls, a step's QK^T runs beside the last step's PV
    ping_pong: bool = True  # warpgroups alternate their matmuls; short steps lose more by the wait than they gain
    conditional_rescale: bool = False  # o and the row sum are rescaled only when the row max has grown far
    speculative_softmax: bool = False  # a step reuses the last row max, and is redone if its row sum is too large
    share_scores: bool = False  # of two column parts, the first does QK^T and the softmax, and sends P to the second
    slices_head: bool = False  # a gradient's matmul takes a slice of the tile that S used, and loads none of its own
    dkdv: bool = False  # the backward's dKdV kernel: rows are keys, and each step takes `block_n` queries
    atomic_dq: bool = False  # the dKdV kernel also adds to dq atomically, so there is no dQ kernel
    dq_last: bool = True  # the dQ MMA starts after dK's matmul. Otherwise dK's hides the staging of dQ
    # Chosen for every target alike, by passes/tiling/flash/policy.py:
    pack_gqa: bool = False  # query heads that share a KV head share a tile's rows
    split_kv: bool = False  # several programs take a part of the keys each, and a combine kernel merges them
    block_sparse: bool = False  # kernels that run first list the blocks which the mask leaves non-empty
    ordered_dq: bool = False  # with `atomic_dq`, programs take turns, so that the sums are the same on every run
    work_list: bool = False  # a kernel that runs first schedules the batch by its true lengths
    skips_idle_rows: bool = False  # a warpgroup with no query in its rows leaves the main loop to the others
    widens_in_shared: bool = False  # the producer copies a narrow KV cache as it is, and converts it in shared memory
    streams_kv: bool = False  # few programs read each tile of k and v, so it should not stay in the cache

    def __post_init__(self) -> None:
        _require(all(type(getattr(self, x.name)) is bool for x in fields(Algorithm)), self, "flags must be booleans")
        _require(self.dkdv or not self.atomic_dq, self, "atomic_dq needs dkdv")
        _require(self.atomic_dq or not self.ordered_dq, self, "ordered_dq needs atomic_dq")
        _require(not (self.dkdv and (self.pack_gqa or self.split_kv)), self, "dkdv excludes pack_gqa and split_kv")

    @property
    def walks_down(self) -> bool:
        """Whether a block of keys takes its last queries first: see passes/tiling/flash/one_pass.py."""
        return self.atomic_dq and (self.block_sparse or not self.ordered_dq)


@dataclass(frozen=True, kw_only=True)
class Workarounds:
    """For stalls that come from ptxas or the memory system, not from the algorithm."""

    late_pv_wait: bool = False  # a scheduling barrier stops ptxas from hoisting PV's wait above the softmax's exp2
    tma_row_vectors: bool = False  # TMA also fetches LSE and delta, for steps too short to hide a plain load
    epilogue_bytes: int = 0  # shared memory per warp for the epilogue, which coalesces the stores of fragments

    def __post_init__(self) -> None:
        _require(self.epilogue_bytes >= 0 == self.epilogue_bytes % 16, self, "epilogue_bytes must be 0, 16, 32...")


@dataclass(frozen=True, kw_only=True)
class SequenceClass:
    """Where two kernels share a batch: the sequences that this one takes, by their queries times the GQA group size."""

    least_rows: int = 0
    most_rows: int = MAX_DIM


@dataclass(frozen=True)
class Tiling(SequenceClass, Workarounds, Algorithm, TileSizes):
    """A kernel's configuration: the fields of its parts, side by side, as in `tile.kernel`'s attribute."""

    def __post_init__(self) -> None:
        for part in (TileSizes, Algorithm, Workarounds):
            part.__post_init__(self)


def multistage(block_m: int, block_n: int, warps: int, stages: int = 2, block_dv: int = 256, rs: bool = True) -> Tiling:
    return Tiling(block_m, block_n, block_dv, warps, stages, lhs_in_registers=rs)


@dataclass(frozen=True)
class TileRule:
    """A tiling, and the largest problem that it is meant for. The first rule of a target that fits is taken."""

    tiling: Tiling
    queries: int = MAX_DIM
    keys: int = MAX_DIM
    head: int = 1024  # the larger of d_qk and d_v; MLA has 576
    itemsize: int = 8  # of the matmuls' operands
    needs_mask: bool = False  # it is only for nodes with a mask, along whose edge large tiles waste work
    bias_room: bool = True  # it leaves registers for a bias tile: any tensor that a mod reads for each score
    widest_v: int | None = None  # it leaves room for no more columns of o
    needs_v_in_k: bool = False  # its stages leave no room for V, which must be a slice of K's tile

    def fits(
        self,
        queries: int,
        keys: int,
        head: int,
        itemsize: int,
        bias_tile: bool,
        masked: bool = False,
        d_v: int = 0,
        v_in_k: bool = False,
    ) -> bool:
        """`d_v` is the width of o, if column parts may divide it. They must hold all of it, and each a fair share."""
        columns = self.tiling.block_dv * self.tiling.column_parts
        if (self.needs_v_in_k and not v_in_k) or (self.tiling.column_parts > 1 and not columns // 4 < d_v <= columns):
            return False
        if self.widest_v is not None and not 0 < d_v <= self.widest_v:
            return False
        small = queries <= self.queries and keys <= self.keys and head <= self.head and itemsize <= self.itemsize
        return small and (self.bias_room or not bias_tile) and (masked or not self.needs_mask)

    @property
    def shared_bytes(self) -> int:
        """Shared memory for a forward at the rule's largest head, without padding."""
        q_row, v_row = self.head * self.itemsize, min(self.head, self.tiling.block_dv) * self.itemsize
        return self.tiling.shared_bytes(q_row, q_row + v_row)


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
    flushes_f16: bool = False  # its matmuls take 16-bit subnormals for zero, which in f16 is every P below 2^-14
    coarse_operands: tuple[str, ...] = ()  # operand types whose MMA accumulates below f32 precision (Hopper fp8)
    parallel_programs: int = 128  # enough to keep the device busy; a constant, so that no result depends on the device
    plain_tiling: Tiling = Tiling(32, 32)  # of kernels without matmuls; it has one warp
    combine_tiling: Tiling | None = None  # in its place, for split-KV's combine kernel, which has few rows
    shared_bytes: int = 0  # of shared memory that one block may use for its tiles
    slices_tiles: bool = False  # K and V have one layout in shared memory, so V may be a `tile.slice` of K
    host_memory: bool = False  # the host can read its tensors, so it checks lengths and options before a launch
    reports_faults: bool = False  # a kernel can make its call raise; otherwise a bad read gives NaN rows
    narrows_to_bf16: bool = False  # operands are f32 in the IR, but a matrix unit (AMX) may multiply them as bf16
    serial_backward: bool = False  # a program has a core and its cache, so it can keep the dq of a whole head
    sums_exactly: bool = False  # it lowers a scatter's "exact_sum", and sums a tile's terms before it adds them
    has_f64: bool = True  # for a mod's own arithmetic, even if q, k and v may not have that type
    max_bindings: int = 16
    has_addresses: bool = True  # so a kernel can reach more buffers than it binds
    max_constants: int = 64
    precomputes_scalars: bool = False  # on the host, for a dKdV kernel, which is short of uniform registers
    max_buffer_bytes: int = 2**48  # what its indices reach: 2**31 - 16 where they are 32 bits wide, as in SPIR-V
    pins_subgroup: bool = True  # the executable requires its subgroup size; if false, that size is a minimum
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

    def requirements(self, has_bf16: bool) -> dict[str, Any]:
        """What a device must offer to run a graph's kernels, as fields of `TargetInfo`."""
        return {}

    def copy_tiling(self, width: int) -> Tiling:
        """For a kernel that streams rows of this many elements. Its tiles' sides are multiples of the block's."""
        return Tiling(2, 16, row_major=True)

    def for_narrow_kv(self, tiling: Tiling, d_qk: int, d_loaded: int) -> Tiling:
        """A forward's tiling when k and v are widened to 16 bits. A step loads `d_loaded` columns of the two."""
        return tiling

    def has_dq_mma(self, tiling: Tiling, head: int) -> bool:
        """Whether a dKdV kernel can also compute dQ = dS K, whose sum runs across the rows of all its warps."""
        return False

    def operand_type(self, element: str, requested: str | None) -> str:
        """The type in which matmuls take their operands, for inputs of `element` and the user's `mma_dtype`."""
        return element

    def wider_operand(self, operand: str) -> str | None:
        """What takes the place of an operand type whose matmuls are accurate only for some inputs."""
        if operand in self.coarse_operands:
            return "f16"
        return "f32" if self.flushes_f16 and operand in ("f16", "bf16") else None

    def tiling_for(
        self,
        queries: int,
        keys: int,
        head: int,
        itemsize: int,
        bias_tile: bool = False,
        masked: bool = False,
        d_v: int = 0,
        v_in_k: bool = False,
    ) -> Tiling | None:
        problem = (queries, keys, head, itemsize, bias_tile, masked, d_v, v_in_k)
        return next((rule.tiling for rule in self.rules if rule.fits(*problem)), None)
