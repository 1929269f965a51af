"""`Thread`, the per-thread code generator that each GPU target subclasses. Its defaults use only upstream ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from iree.compiler import ir

from attncc.dialects import launch, tile
from attncc.dialects.core.types import itemsize, parse_type, vector_type
from attncc.dialects.core.values import Val, constant, emit, maximum, minimum, pack, unpack, where
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.layouts import RegisterLayout, read_layout
from attncc.passes.support.narrow_floats import narrow_bits
from attncc.passes.support.rewriting import reapply
from attncc.passes.target import Tiling

from .fragments import Fragment, access_of, in_groups, into_entries, zero_extend
from .memory import GlobalMemory, GlobalTensor, Memory, Pipeline, RawMemory, SharedTile
from .target import GpuTarget, operand_of

Emitter = Callable[[], None]


def launch_index(name: str, **attributes: Any) -> Val:
    (index,) = emit(name, [], [parse_type("index")], **attributes)
    return emit("arith.index_castui", [index], [parse_type("i32")])[0]


def _as_f16_pairs(word: Val, element: str) -> list[Val]:
    """Widens four fp8 by their bits: e5m2 is the top byte of an f16; e4m3, shifted right by 1, is 2^8 too small."""
    pairs = [(word & 0xFF) << 8 | (word & 0xFF00) << 16, word >> 8 & 0xFF00 | word & 0xFF000000]
    if element == "f8E5M2":
        return pairs
    sizes = [pair & 0x7F007F00 for pair in pairs]  # only NaN carries into the top bit, which fills the exponent
    return [pair ^ size | (size | size + 0x01000100 & 0x80008000) >> 1 for pair, size in zip(pairs, sizes, strict=True)]


class Thread:
    """Emits one thread's code for one kernel. The constructor emits the thread and block indices."""

    copies_asynchronously = False  # it has `copy_chunk` and `wait_for_chunks`
    tests_bits = False  # a bit test is as cheap as a comparison, so masks become bit masks
    fuses_fma = True  # `math.fma` rounds once
    shuffles_by_lane = False  # it has `shuffle`, which costs no more than a load

    def __init__(self, target: GpuTarget, kernel: tile.KernelOp) -> None:
        self.target, self.tiling, self.operand = target, Tiling(**kernel.tiling), operand_of(kernel)
        layout = read_layout(kernel.layouts[RegisterLayout.SPACE])
        assert isinstance(layout, RegisterLayout)
        self.layout, self.matrices = layout, target.matrix_layout(self.tiling, self.operand)
        self.threads = self.tiling.warps * target.subgroup  # in the block
        self.copiers = self.threads  # how many threads, counting from 0, share a fill
        self.shared_bytes = max((pipeline.end for pipeline in scheduled.PipelineOp.all_in(kernel.body)), default=0)
        first = ir.IntegerAttr.get(parse_type("index"), 0)
        self.block = launch_index("hal.interface.workgroup.id", dimension=first)
        self.blocks = launch_index("hal.interface.workgroup.count", dimension=first)
        self.id = launch_index("gpu.thread_id", dimension=ir.Attribute.parse("#gpu.dim<x>"))
        self.lane, self.warp = self.id % target.subgroup, self.id // target.subgroup  # warps that compute count from 0
        self.workspace_bytes = constant(0, "i64")  # the part that holds tensors
        self._shared: RawMemory | None = None

    # The launch

    def first_program(self, queue: GlobalTensor) -> tuple[Val, Val]:
        """For a grid with a queue: this block's first program, and how often it has called `next_program`."""
        return self.block, constant(0)

    def next_program(self, number: Val, done: Val, queue: GlobalTensor) -> Val:
        """The program after `number`. `done` counts the earlier calls.

        The device starts blocks in order as it has room, so only a persistent kernel needs the queue's counter.
        """
        return number + self.blocks

    def describe_launch(self, programs: Val) -> None:
        self._launch(minimum(programs, self.target.max_blocks), self.workspace_bytes)

    def _launch(self, blocks: Val, workspace: Val, **function_attributes: Any) -> None:
        launch.ShapeOp.create(
            [blocks, workspace],
            threads=self.threads,
            subgroup=self.target.subgroup,
            shared_bytes=self.shared_bytes,
            function_attributes=function_attributes or None,
        )

    def await_earlier_kernels(self) -> None:
        """Under programmatic dependent launch, this must come before the first access to global memory."""

    # Memory

    def global_memory(self, tensor: tile.TensorOp) -> GlobalMemory:
        return RawMemory.of(launch.BufferOp.build(tensor.name, tensor.written), "i64")

    def shared_memory(self, pipeline: scheduled.PipelineOp) -> Memory:
        return RawMemory(self.shared_base() + pipeline.offset)

    def shared_base(self) -> Val:
        """Shared memory is allocated on the first call, which is at the start of the kernel."""
        if self._shared is None:
            type = parse_type(f"memref<{self.shared_bytes}xi8, #gpu.address_space<workgroup>>")
            (memref,) = emit(
                "memref.alloc", [], [type], operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 0]), alignment=16
            )
            self._shared = RawMemory.of(memref, "i32")
        return self._shared.base

    def read(self, source: SharedTile) -> Fragment:
        """Loads this thread's fragment of a tile in shared memory."""
        first_row = self.start(0) if source.pipeline.shape[0] > 1 else constant(0)
        return self.read_at(source.pipeline, source.indexer(first_row, self.start(1)))

    def read_at(self, pipeline: Pipeline, at: Callable[[int, int], Val]) -> Fragment:
        """`at(rows, columns)` gives the offset of an element relative to this thread's first."""
        layout = self.layout
        columns, vec = layout.offsets(1, pipeline.shape[1]), min(layout.vec, 16 // itemsize(pipeline.element))
        memory, access = pipeline.memory, access_of(pipeline.element, vec)
        offsets = layout.offsets(0, pipeline.shape[0])
        rows = [[x for column in columns[::vec] for x in memory.load(at(row, column), *access)] for row in offsets]
        return Fragment([into_entries(row, pipeline.element) for row in rows])

    def read_transposed(self, source: SharedTile) -> Fragment:
        """Loads this thread's fragment of the tile's transpose."""
        pipeline, at = source.pipeline, source.indexer(self.start(1), self.start(0))
        rows, columns = (self.layout.offsets(axis, size) for axis, size in enumerate(pipeline.shape[::-1]))
        parts = [[pipeline.memory.load(at(c, r), *access_of(pipeline.element, 1))[0] for c in columns] for r in rows]
        return Fragment([into_entries(row, pipeline.element) for row in parts])

    def epilogue_layout(self, values: Fragment, like: Val, dq_steps: Val | None) -> tuple[RegisterLayout, Fragment]:
        """Converts `values`, a fragment of the tile `like`, to the best layout for storing to global memory.

        A kernel with a dQ MMA has run it `dq_steps` times.
        """
        return self.layout, values

    def atomic(self, kind: str, memory: GlobalMemory, at: Val, term: Val) -> None:
        """The atomic "sum" or "max" of `tile.scatter`, on an integer. A target with a dQ MMA also adds f32."""
        memory.atomic(kind, at, term)

    def copy_chunk(self, pipeline: Pipeline, to: Val, source: Val, onward: Val, valid: Val) -> None:
        """Starts an asynchronous copy of `valid` bytes from `source + onward` in the tensor, zero-filled to 16."""
        raise NotImplementedError

    def wait_for_chunks(self) -> None:
        """Waits for this thread's asynchronous copies."""
        raise NotImplementedError

    def barrier(self) -> None:
        emit("gpu.barrier")

    # Lanes

    @property
    def row_warp(self) -> Val:
        """This warp's number within its column part, which decides its rows."""
        return self.warp % self.layout.warps if self.tiling.column_parts > 1 else self.warp

    def start(self, axis: int) -> Val:
        """This thread's first row or column of any tile in registers."""
        return self.layout.start(axis, self.lane, self.row_warp)

    def shuffle_xor(self, x: Val, bits: int) -> Val:
        operands, mode = [x, constant(bits), constant(self.target.subgroup)], "#gpu.shuffle_mode<xor>"
        return emit("gpu.shuffle", operands, [x.type, parse_type("i1")], mode=ir.Attribute.parse(mode))[0]

    def shuffle(self, x: Val, lane: Val) -> Val:
        """`x` as that lane has it."""
        raise NotImplementedError

    def merge_diagonals(self, sums: dict[int, Val]) -> list[tuple[Val, Val]]:
        """Takes this thread's sums by their column minus row, counted from its start, and gives diagonals of the tile
        with their sums. It may move a sum to another lane, to add it there."""
        return [(self.start(1) - self.start(0) + number, x) for number, x in sums.items()]

    def merge_runs(self, addends: list[list[Val]]) -> list[list[Val]]:
        """Each is a term and its indices. Of neighbouring lanes with equal indices, the first may take all terms."""
        return addends

    def any_lane(self, flag: Val) -> Val:
        """May OR a flag over the warp, so that a branch on it does not diverge."""
        return flag

    # Arithmetic

    def elementwise(self, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
        """One `arith` or `math` op on scalars. A target swaps in its fast forms here."""
        return reapply(operation, inputs)

    def correctly_rounded(self, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
        """A quotient or a square root as IEEE 754 defines it."""
        return reapply(operation, inputs)

    def test_bit(self, word: Val, bit: int) -> Val:
        return (word & 1 << bit).ne(0)

    def opaque(self, x: Val) -> Val:
        """An opaque copy of an i32: values derived from it cannot be hoisted, which would keep registers live."""
        return x

    def row_max_step(self, x: Val, y: Val) -> Val:
        """The maximum of two values, as the row max takes it."""
        return maximum(x, y)

    def narrow(self, low: Val, high: Val, element: str) -> Val:
        """Two f32 rounded to a 16-bit float each, in one i32."""

        def bits(x: Val) -> Val:
            if element == "f16":
                return zero_extend(x.to("f16").bitcast("i16"))
            whole = x.bitcast("i32")  # round to nearest even; the carry would corrupt some NaNs
            return where(x.ne(x), 0x7FC0, (whole + (whole >> 16 & 1) + 0x7FFF) >> 16)

        return bits(low) | bits(high) << 16

    def widen(self, word: Val, element: str) -> list[Val]:
        """The inverse of `narrow`."""
        if element == "bf16":
            return [(word << 16).bitcast("f32"), (word & -65536).bitcast("f32")]
        return [half.to("i16").bitcast("f16").to("f32") for half in (word, word >> 16)]

    def narrow_fp8(self, values: Sequence[Val], element: str) -> Val:
        """Four f32, each NaN or within the type's range, rounded to one byte each of an i32."""
        return reduce(Val.__or__, (narrow_bits(x, element) << 8 * n for n, x in enumerate(values)))

    def as_operand(self, word: Val) -> Val:
        """Converts four fp8 to the MMA's encoding. If overridden, fp8 in shared memory has that encoding too."""
        return word

    def round_operand(self, values: Sequence[Val], element: str) -> Val:
        """`narrow_fp8` and `as_operand` in one."""
        return self.as_operand(self.narrow_fp8(values, element))

    def widen_fp8(self, word: Val, element: str) -> list[Val]:
        """The inverse of `narrow_fp8`."""
        scale = 1.0 if element == "f8E5M2" else 256.0
        return [x * scale for pair in _as_f16_pairs(word, element) for x in self.widen(pair, "f16")]

    def widen_i8(self, word: Val) -> list[Val]:
        """Four int8 as f32. Each, plus 128, becomes the low byte of 2^23: a conversion instruction is far slower."""
        biased = ((word ^ 0x80808080) >> 8 * n & 0xFF | 0x4B000000 for n in range(4))
        return [x.bitcast("f32") - (2.0**23 + 128) for x in biased]

    def i8_to_pairs(self, word: Val, element: str) -> list[Val]:
        """The same four numbers as 16-bit floats, in two words."""
        return [self.narrow(low, high, element) for low, high in in_groups(self.widen_i8(word), 2)]

    def fp8_to_f16(self, word: Val, element: str) -> list[Val]:
        """The same four numbers in two words."""
        pairs = _as_f16_pairs(word, element)
        if element == "f8E5M2":
            return pairs
        (halves,) = emit("vector.bitcast", [pack(pairs)], [vector_type(4, "f16")])
        return unpack(emit("vector.bitcast", [halves * 256.0], [vector_type(2, "i32")])[0])

    def matmul(
        self, op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
    ) -> Fragment:
        """Returns lhs @ rhs + addend; for `sched.start_matmul`, the in-flight accumulator that `wait_matmul` takes."""
        raise NotImplementedError

    # Only for a target with a `MatrixLayout`. Each entry of such a tile's `Fragment` is one cooperative matrix.

    def into_matrices(self, entries: Fragment, like: Val) -> Fragment:
        """`entries` is this thread's fragment of the tile `like`, with broadcast dimensions not yet expanded."""
        raise NotImplementedError

    def out_of_matrices(self, matrices: Fragment) -> Fragment:
        raise NotImplementedError

    # Only for warp-specialised targets. `count`, the tiles before this one, gives its stage and phase.

    def warp_partitions(self, pipelines: Sequence[Pipeline], producer: Emitter, consumer: Emitter) -> None:
        raise NotImplementedError

    def fill(self, pipeline: Pipeline, count: Val, origin: Sequence[Val]) -> None:
        raise NotImplementedError

    def acquire(self, pipeline: Pipeline, count: Val) -> None:
        """Waits until the stage is full. Without warp specialisation, a block barrier has done that."""

    def release(self, pipeline: Pipeline, count: Val, read_by_threads: bool) -> None:
        """Marks the stage empty. Without warp specialisation, the next block barrier does that."""

    def wait_matmul(self, started: Fragment, pending: int) -> Fragment:
        raise NotImplementedError

    # Only for a target with a dQ MMA. `count` is the number of earlier ones.

    def share_rows(self, d_s: Fragment, count: Val) -> object:
        """Returns what `start_dq` takes as its left operand."""
        raise NotImplementedError

    def start_dq(self, op: tile.MatmulBase, lhs: object, rhs: SharedTile) -> Fragment:
        raise NotImplementedError

    def add_dq(
        self, tensor: GlobalTensor, origin: Sequence[Val], part: Fragment, shape: Sequence[int], count: Val
    ) -> None:
        """Atomically adds `part`, this thread's fragment of the result, or leaves it for `write_dq`."""
        raise NotImplementedError

    def write_dq(
        self, tensor: GlobalTensor, origin: Sequence[Val], shape: Sequence[int], is_first: Val, count: Val
    ) -> None:
        raise NotImplementedError

    def take_turn(self, op: tile.TurnOp, progress: GlobalTensor, *inputs: Val) -> None:
        raise NotImplementedError

    # Only for several consumer warpgroups.

    def first_row_of_group(self) -> Val:
        """The first of the rows that this thread's warpgroup holds."""
        raise NotImplementedError

    def send(self, own: Sequence[Val], by_row: Sequence[Val]) -> None:
        """Passes words to the same thread of the second column part. The lanes of a row agree on those `by_row`."""
        raise NotImplementedError

    def receive(self, own: Sequence[str], by_row: Sequence[str]) -> tuple[list[Val], list[Val]]:
        """The words of the next `send`, which have these types."""
        raise NotImplementedError

    def ping_pong_wait(self) -> None:
        raise NotImplementedError

    def ping_pong_arrive(self) -> None:
        raise NotImplementedError


class CodegenTarget(GpuTarget):
    """A `GpuTarget` with its emitter. Every GPU target subclasses this."""

    def thread(self, kernel: tile.KernelOp) -> Thread:
        """Emits the start of one thread's program, and returns the emitter of the rest."""
        raise NotImplementedError
