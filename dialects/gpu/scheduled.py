"""The scheduled dialect: each tile has a memory space and a layout, and copies and matmuls may be asynchronous.

A pipeline is a circular buffer of tiles in shared memory, one tile per stage. The producer's `fill` appends a tile, and
the consumers' `acquire` waits for the oldest and `release` frees it. Stage indices, mbarriers and their phases follow
from that order, so they appear only when `distribute` lowers the ops.
"""

from __future__ import annotations

from collections import Counter

from iree.compiler import ir

from attncc.dialects.core.op import Attr, Op, Operand, Operands, Region, ops_of
from attncc.dialects.core.types import TypeInfo, itemsize, make_type, tensor_type
from attncc.dialects.core.values import Val
from attncc.dialects.tile import BoxOp, KernelOp, MatmulBase, is_index, is_tile, storage_behind

from .layouts import MatrixLayout, RegisterLayout, SharedLayout, read_layout


def kernel_of(operation: ir.Operation) -> KernelOp:
    while (kernel := KernelOp.match(operation)) is None:
        operation = operation.parent
    return kernel


class ScheduledOp(Op):
    def space(self, tile: Val) -> str | None:
        return kernel_of(self.operation).layouts.get(tile.info.layout or "", {}).get("space")

    def verify_structure(self) -> None:
        super().verify_structure()
        parent = self.operation.parent
        while parent is not None and not KernelOp.match(parent):
            parent = parent.parent
        self.require(parent is not None, "belongs inside a tile.kernel")


class CopyToSharedOp(ScheduledOp, BoxOp):
    """A `tile.load` into shared memory, converting to the result's element type. It becomes a pipeline."""

    NAME = "sched.copy_to_shared"
    tensor = Operand()
    origin = Operands()

    def verify(self) -> None:
        self.verify_box(self.tensor, self.origin, self.result, converts=True)
        self.require(self.space(self.result) == SharedLayout.SPACE, "gives a tile in shared memory")


class LoadSharedOp(ScheduledOp):
    """Loads a tile, or its transpose, from shared memory into registers."""

    NAME = "sched.load_shared"
    source = Operand()
    transposed = Attr[bool](bool, False)

    def verify(self) -> None:
        source = self.source
        fits = (self.space(source), self.space(self.result)) == (SharedLayout.SPACE, RegisterLayout.SPACE)
        self.require(fits, "moves a tile from shared memory to registers")
        expected = source.info._replace(shape=source.shape[::-1]) if self.transposed else source.info
        self.require(expected[:3] == self.result.info[:3], "keeps the tile's shape and element type")


class ConvertOp(ScheduledOp):
    """Converts a tile from the register layout to opaque cooperative matrices, or back."""

    NAME = "sched.convert"
    source = Operand()

    def verify(self) -> None:
        fits = {self.space(self.source), self.space(self.result)} == {RegisterLayout.SPACE, MatrixLayout.SPACE}
        self.require(fits, "moves a tile between registers and matrices")
        self.require(self.source.info[:3] == self.result.info[:3], "keeps the tile's shape and element type")


class PipelineOp(ScheduledOp):
    """Shared memory for tiles of `tensor`, starting at byte `offset`. Its type is [stages, rows, columns]."""

    NAME = "sched.pipeline"
    ALIGNMENT = 1024  # bytes: the period of the widest swizzle
    tensor = Operand()
    axes = Attr[tuple[int, ...]](tuple, items=(int,))
    layout = Attr[str](str)
    offset = Attr[int](int)

    @classmethod
    def build(cls, copy: CopyToSharedOp, stages: int, offset: int) -> Val:
        tile = copy.result
        type = make_type(TypeInfo("memref", tile.element, (stages, *tile.shape)))
        return cls.create([copy.tensor], [type], axes=copy.axes, layout=tile.info.layout, offset=offset).result

    @classmethod
    def stage_size(cls, layout: SharedLayout, shape: tuple[int, ...], element: str) -> int:
        size, unit = layout.size(shape[0], shape[1] * itemsize(element)), cls.ALIGNMENT if layout.swizzled else 16
        return -(-size // unit) * unit

    @property
    def stages(self) -> int:
        return self.result.shape[0]

    @property
    def tile_type(self) -> ir.Type:
        return tensor_type(self.result.shape[1:], self.result.element, self.layout)

    @property
    def shared_layout(self) -> SharedLayout:
        layout = read_layout(kernel_of(self.operation).layouts[self.layout])
        assert isinstance(layout, SharedLayout)
        return layout

    @property
    def stage_bytes(self) -> int:
        return self.stage_size(self.shared_layout, self.result.shape[1:], self.result.element)

    @property
    def end(self) -> int:
        return self.offset + self.stages * self.stage_bytes

    def verify(self) -> None:
        kernel = kernel_of(self.operation)
        self.require(storage_behind(self.tensor) is not None, "needs a tile.tensor or a tile.view")
        self.require(self.result.info.kind == "memref" and len(self.result.shape) == 3, "gives [stages, rows, columns]")
        shared = kernel.layouts.get(self.layout, {}).get("space") == SharedLayout.SPACE
        self.require(shared, f"{self.layout!r} is not a layout of shared memory")
        limit = kernel.shared_limit
        self.require(self.end <= limit, f"ends at byte {self.end}, but shared memory holds {limit}")
        for other in PipelineOp.all_in(kernel.body):
            if other.operation == self.operation:
                break
            self.require(other.end <= self.offset or self.end <= other.offset, "overlaps an earlier pipeline")
        users = self.result.users
        counts = Counter(user.name for user in users)
        filled = counts[FillOp.NAME] + counts[FinishFillOp.NAME]
        self.require(filled > 0 or not counts[AcquireOp.NAME], "is acquired but never filled: the wait would not end")


class PipelineUser(ScheduledOp):
    RESULTS = 0
    pipeline = Operand()

    def verify(self) -> None:
        self.require(PipelineOp.match(self.pipeline.owner) is not None, "needs a sched.pipeline")

    def require_next(self, kind: type[PipelineUser]) -> None:
        """Checks that, in this block, an op of `kind` uses the pipeline before another op like this one does."""
        siblings = ops_of(self.operation.block)
        later = (PipelineUser.match(op) for op in siblings[siblings.index(self.operation) + 1 :])
        found = next((op for op in later if isinstance(op, kind | type(self)) and op.pipeline == self.pipeline), None)
        self.require(isinstance(found, kind), f"must be followed by {kind.NAME} of its pipeline, in the same block")


class CopyOp(PipelineUser):
    origin = Operands()

    def verify(self) -> None:
        super().verify()
        rank = len(PipelineOp.defining(self.pipeline).tensor.shape)
        self.require([is_index(x) for x in self.origin] == [True] * rank, f"needs an origin of {rank} i32 indices")


class FillOp(CopyOp):
    """Waits for an empty stage, and copies the box at `origin` into it."""

    NAME = "sched.fill"


class StartFillOp(CopyOp):
    """Starts a fill that all threads share (cp.async, or plain loads). A barrier must have freed the stage."""

    NAME = "sched.start_fill"

    def verify(self) -> None:
        super().verify()
        self.require_next(FinishFillOp)


class FinishFillOp(PipelineUser):
    """Completes this thread's part of the started fill. After a barrier the tile may be acquired."""

    NAME = "sched.finish_fill"


class AcquireOp(PipelineUser):
    """Waits until the pipeline's oldest stage is full, and gives its tile, which is valid until the release."""

    NAME, RESULTS = "sched.acquire", 1

    def verify(self) -> None:
        super().verify()
        expected = PipelineOp.defining(self.pipeline).tile_type
        self.require(self.result.type == expected, f"must give the pipeline's tile, {expected}")
        self.require_next(ReleaseOp)


class SchedulingBarrierOp(PipelineUser):
    """Stops ptxas from moving instructions across it, by waiting again on an acquired stage, which costs no time."""

    NAME = "sched.scheduling_barrier"

    def verify(self) -> None:
        super().verify()
        self.require_next(ReleaseOp)


class ReleaseOp(PipelineUser):
    """Frees the oldest stage. With `fenced`, the proxy fence of `share_rows` has ordered the reads of its tile."""

    NAME = "sched.release"
    fenced = Attr[bool](bool, False)


class ShareRowsOp(ScheduledOp):
    """Stores a warpgroup's rows of dS where the dQ MMA of each can read them. That matmul waits for the others."""

    NAME = "sched.share_rows"
    source = Operand()

    def verify(self) -> None:
        fits = self.space(self.source) == RegisterLayout.SPACE and self.result.type == self.source.type
        self.require(fits, "takes a tile in registers and keeps its type")


class WriteDqOp(ScheduledOp):
    """The producer's part of a `tile.atomic_add` of that `shape`, whose tile the consumers leave in shared memory."""

    NAME, RESULTS = "sched.write_dq", 0
    tensor, is_first = Operand(), Operand()
    origin = Operands()
    shape = Attr[tuple[int, ...]](tuple, items=(int,))

    def verify(self) -> None:
        storage = storage_behind(self.tensor)
        self.require(storage is not None and storage.fragment_order, "needs a tile.tensor in fragment order")


class BarrierOp(ScheduledOp):
    """`__syncthreads`: all threads wait, and then see one another's writes to shared memory."""

    NAME, RESULTS = "sched.barrier", 0


class StartMatmulOp(ScheduledOp, MatmulBase):
    """An asynchronous `tile.matmul` (wgmma). Only `sched.wait_matmul` may use its result."""

    NAME = "sched.start_matmul"

    def verify(self) -> None:
        super().verify()
        self.require(self.space(self.rhs) == SharedLayout.SPACE, "rhs must be in shared memory")
        users = [user.name for user in self.result.users]
        self.require(users == [WaitMatmulOp.NAME], "must be used by one sched.wait_matmul and nothing else")


class WaitMatmulOp(ScheduledOp):
    """Waits for a matmul's result. Matmuls finish in order, so the `pending` started after it may still run."""

    NAME = "sched.wait_matmul"
    started = Operand()
    pending = Attr[int](int)

    def verify(self) -> None:
        start = StartMatmulOp.match(self.started.owner)
        siblings = ops_of(self.operation.block)
        self.require(start is not None and start.operation in siblings, "needs a sched.start_matmul of its block")
        between = siblings[siblings.index(self.started.owner) + 1 : siblings.index(self.operation)]
        later = sum(operation.name == StartMatmulOp.NAME for operation in between)
        self.require(0 <= self.pending <= later, f"leaves {self.pending} pending, but only {later} started after it")
        self.require(is_tile(self.result) and self.result.type == self.started.type, "gives the product's type")


class WarpPartitionsOp(ScheduledOp):
    """Warp specialisation: one warpgroup runs `producer`, which fills the pipelines; the others run `consumer`."""

    NAME, RESULTS = "sched.warp_partitions", 0
    producer, consumer = Region(), Region()

    def verify(self) -> None:
        self.require(not FillOp.all_in(self.consumer), "only the producer fills")
        self.require(not AcquireOp.all_in(self.producer), "only the consumers acquire")


class HasRowsOp(ScheduledOp):
    """Whether this warpgroup holds any of a tile's first `count` rows."""

    NAME, PURE = "sched.has_rows", True
    count = Operand()

    def verify(self) -> None:
        self.require(is_index(self.count) and str(self.result.type) == "i1", "takes an i32 and gives an i1")


class PingPongWaitOp(ScheduledOp):
    """Waits until the previous consumer warpgroup has issued its matmuls (ping-pong, FlashAttention-3, 3.1)."""

    NAME, RESULTS = "sched.ping_pong_wait", 0

    def verify(self) -> None:
        siblings = ops_of(self.operation.block)
        arrives = any(PingPongArriveOp.match(op) for op in siblings[siblings.index(self.operation) :])
        self.require(arrives, "must be followed by sched.ping_pong_arrive, in the same block")


class PingPongArriveOp(ScheduledOp):
    """Lets the next warpgroup issue its matmuls, which then overlap this one's softmax."""

    NAME, RESULTS = "sched.ping_pong_arrive", 0


class SendOp(ScheduledOp):
    """The first column part passes scalars and tiles in registers to the second. It waits for the channel to empty."""

    NAME, RESULTS = "sched.send", 0
    values = Operands()

    def verify(self) -> None:
        in_registers = all(self.space(x) == RegisterLayout.SPACE for x in self.values if x.is_tile)
        self.require(in_registers, "takes scalars and tiles in registers")


class ReceiveOp(ScheduledOp):
    """The second column part waits for the values of the next `sched.send`."""

    NAME, RESULTS = "sched.receive", None

    def verify(self) -> None:
        sent = ([x.type for x in op.values] for op in SendOp.all_in(kernel_of(self.operation).body))
        self.require([x.type for x in self.results] in sent, "gives types that no sched.send takes")
