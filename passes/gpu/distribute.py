"""distribute: lowers a scheduled GPU kernel to the program of one thread (SIMT).

A tile in registers becomes the thread's fragment of it, and an op on the tile becomes one scalar op per element. The
target's `Thread` emits matmuls, copies and waits. Each pipeline has two cursors, which count its fills and its releases
and so give the stage and the phase. They are threaded through the loops and branches that advance them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce, singledispatchmethod

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import arguments, loop, loop_while, operands, when, yielded
from attncc.dialects.core.op import Op, blocks_of, error_at, ops_of, walk
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, constant, minimum, where
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.layouts import MatrixLayout, RegisterLayout
from attncc.passes.analysis.diagonals import diagonal_values
from attncc.passes.support.rewriting import Copier, is_elementwise
from attncc.passes.target import Target

from .codegen.affine_indices import AffineIndex
from .codegen.boxes import ThreadBox
from .codegen.copies import start_copy
from .codegen.elementwise import elementwise, is_rounded_operand
from .codegen.fragment_order import fill_rows, load_fragments
from .codegen.fragments import Fragment, access_of, each, is_fp8
from .codegen.gathers import gather
from .codegen.memory import Boxes, GlobalTensor, GlobalView, Pipeline, SharedTile
from .codegen.messages import receive, send
from .codegen.scatters import scatter
from .codegen.spreading import spread
from .codegen.thread import CodegenTarget, Thread
from .codegen.walker import Walker


def distribute(module: ir.Module, target: Target) -> None:
    if not isinstance(target, CodegenTarget):
        return
    for kernel in tile.KernelOp.all_in(module.operation):
        kernel.require(kernel.schedule is not None, "has no layouts; run assign-layouts before distribute")
        with ir.InsertionPoint(kernel.operation), kernel.operation.location:
            lowered = tile.KernelOp.create(name=kernel.name, tiling=kernel.tiling)
            with ir.InsertionPoint(lowered.add_block("body")):
                distributor = _Distributor(target.thread(kernel), _has_arguments_in_memory(kernel, target))
                distributor.diagonal = diagonal_values(walk(kernel.body), {})
                distributor.multiplies = bool(tile.MatmulBase.all_in(kernel.body))
                distributor.run(ops_of(kernel.body))
                distributor.thread.describe_launch(distributor.scalar(tile.GridOp.all_in(kernel.body)[0].count))
        kernel.operation.erase()


def _has_arguments_in_memory(kernel: tile.KernelOp, target: Target) -> bool:
    """Whether build-launch may pass arguments through global memory. A `Thread` may add a word and the workspace."""
    words = sum(-(-itemsize(argument.result.element) // 4) for argument in tile.ArgumentOp.all_in(kernel.body))
    names = {tensor.name for tensor in tile.TensorOp.all_in(kernel.body)}
    return words >= target.max_constants or len(names) >= target.max_bindings


def _is_setup(operation: ir.Operation) -> bool:
    """Whether the op does not access global memory. A view's region runs only where the view is used."""
    declarations = (tile.ArgumentOp, tile.TensorOp, tile.ViewOp, tile.WorkspaceOp, scheduled.PipelineOp)
    if isinstance(op := Op.match(operation), (*declarations, tile.PartOp, tile.IotaOp, tile.BroadcastOp)):
        return True
    return op is None and all(_is_setup(inner) for block in blocks_of(operation) for inner in ops_of(block))


class _Distributor(Walker):
    """Under programmatic dependent launch, it waits for the previous kernel just before the first global access."""

    def __init__(self, thread: Thread, waits_at_once: bool) -> None:
        super().__init__(thread)
        self.unfinished: dict[Val, Callable[[], None]] = {}
        self.pipelines: list[Pipeline] = []
        self.dq: Val | None = None  # the dQ accumulator
        self.has_waited = False
        if waits_at_once:
            self._await_earlier_kernels()

    def _await_earlier_kernels(self) -> None:
        if not self.has_waited:
            self.has_waited = True
            self.thread.await_earlier_kernels()

    def lower(self, operation: ir.Operation) -> Sequence[object]:
        if scheduled.WarpPartitionsOp.match(operation):  # `warp_partitions` waits during its own setup
            self.has_waited = True
        elif not (self.has_waited or tile.GridOp.match(operation) or _is_setup(operation)):
            self._await_earlier_kernels()
        if message := scheduled.ReceiveOp.match(operation):
            return receive(self, message.results)
        if compact := spread(self, operation):
            return [compact]
        if op := Op.match(operation):
            found = self._lower_op(op)
            return [] if found is None else [found]
        return [elementwise(self, operation)] if is_elementwise(operation) else super().lower(operation)

    # Each returns the lowering of the op's result, if it has one.

    @singledispatchmethod
    def _lower_op(self, op: Op) -> object:
        raise error_at(op.operation, "cannot be distributed; run allocate-pipelines and the pipelining passes first")

    @_lower_op.register
    def _(self, op: tile.ArgumentOp) -> Fragment:
        return Fragment.of(Copier().rewrite(op.operation)[0])

    @_lower_op.register
    def _(self, op: tile.TensorOp) -> GlobalTensor:
        sizes, strides = self.scalars(op.sizes), self.scalars(op.strides)
        memory, aligned = self.thread.global_memory(op), op.alignment is not None
        offset = self.scalar(op.offset)
        if op.fragment_order and self.thread.tiling.atomic_dq:
            self.dq = op.result
            self.cursors[self.dq, False] = self.cursors[self.dq, True] = constant(0)
        return GlobalTensor(memory, op.result.element, offset, sizes, strides, aligned, op.fragment_order)

    @_lower_op.register
    def _(self, op: tile.ViewOp) -> GlobalView:
        def locate(indices: Sequence[Val]) -> list[Val]:
            self.lowered.update(zip(arguments(op.locate), map(Fragment.of, indices), strict=True))
            self.run(ops_of(op.locate)[:-1])
            return self.scalars(yielded(op.locate))

        return GlobalView(
            self.lowered[op.tensor], op.axes, op.contig_rows, locate, op.first, self.scalars(op.row_range)
        )

    @_lower_op.register
    def _(self, op: tile.WorkspaceOp) -> None:
        self.thread.workspace_bytes = self.scalar(op.size)

    @_lower_op.register
    def _(self, op: tile.GridOp) -> None:
        """A grid-stride loop over groups of `op.per_cta` programs. With enough blocks, each runs a single program."""
        thread, count, cursors = self.thread, self.scalar(op.count), self.cursors_in(op.operation)
        queue = None if op.queue is None else self.lowered[op.queue]
        if queue:
            self._await_earlier_kernels()
            count = minimum(count, *queue.memory.load(queue.offset, "i32"))
        for condition in self.scalars(op.conditions):
            count = where(condition, count, 0)

        def program(number: Val, state: list[Val]) -> list[Val]:
            self.unflatten([], cursors, state)
            self.lowered[op.program] = Fragment.of(number)
            self.run(ops_of(op.body))
            return self.flatten([], cursors)

        def from_queue(state: list[Val]) -> list[Val]:
            number, done, *counts = state
            counts = program(number, counts)
            return [thread.next_program(number, done, self.lowered[op.gates[-1]]), done + 1, *counts]

        if queue:
            state = [*thread.first_program(queue), *self.flatten([], cursors)]
            self.unflatten([], cursors, loop_while(state, lambda state: state[0] < count, from_queue)[2:])
            return
        per_cta = where(count > thread.blocks, op.per_cta, 1) if op.per_cta > 1 else constant(1)

        def several(first: Val, state: list[Val]) -> list[Val]:
            return loop(first, minimum(first + per_cta, count), 1, state, program, unroll=False)

        body, state = several if op.per_cta > 1 else program, self.flatten([], cursors)
        self.unflatten(
            [], cursors, loop(thread.block * per_cta, count, thread.blocks * per_cta, state, body, unroll=False)
        )

    @_lower_op.register
    def _(self, op: tile.IotaOp) -> Fragment | AffineIndex:
        size = op.result.shape[op.axis]
        start, offsets = self.thread.start(op.axis) if size > 1 else constant(0), self.layout.offsets(op.axis, size)
        return AffineIndex(Fragment.of(start), offsets) if op.axis else Fragment([[start + n] for n in offsets])

    @_lower_op.register
    def _(self, op: tile.BroadcastOp) -> object:
        return self.lowered[op.source]

    @_lower_op.register
    def _(self, op: tile.SwapPairsOp) -> Fragment:
        op.require(self.layout.vec > 1, "needs a layout that keeps neighbouring columns in one lane")
        return Fragment([[row[n ^ 1] for n in range(len(row))] for row in self.whole(op.source).rows])

    @_lower_op.register
    def _(self, op: tile.PartOp) -> Fragment:
        return Fragment.of(self.thread.warp // self.layout.warps)

    @_lower_op.register
    def _(self, op: tile.SliceOp) -> object:
        return self.lowered[op.source].columns(self.scalar(op.first), op.result.shape[1])

    @_lower_op.register
    def _(self, op: tile.ReduceOp) -> Fragment:
        rows = self.whole(op.source).rows
        if op.result.shape[1] == 1:
            return Fragment([[self._reduce(op.kind, row, axis=1)] for row in rows])
        per_lane = len(self.layout.offsets(1, op.result.shape[1]))
        return Fragment([[reduce(Val.__add__, row[n::per_lane]) for n in range(per_lane)] for row in rows])

    @_lower_op.register
    def _(self, op: tile.ReduceAllOp) -> Fragment:
        op.require(self.layout.warps == 1, f"needs a kernel of one warp; this has {self.layout.warps}")
        return Fragment.of(self._reduce(op.kind, self.whole(op.source).flat(), axis=0))

    def _reduce(self, kind: str, entries: Sequence[Val], axis: int) -> Val:
        combine = self.thread.row_max_step if kind == "max" and entries[0].is_float else tile.ReduceAllOp.JOINS[kind]
        # Two independent chains hide the instruction latency.
        x = reduce(combine, [reduce(combine, chain) for chain in (entries[::2], entries[1::2]) if chain])
        for bit in self.layout.lane_bits(axis):
            x = combine(x, self._shuffle(x, bit))
        return x

    def _shuffle(self, x: Val, bit: int) -> Val:
        if x.element != "i64":
            return self.thread.shuffle_xor(x, bit)
        low, high = (self.thread.shuffle_xor(half.to("i32"), bit).to("i64") for half in (x, x >> 32))
        return low & 0xFFFFFFFF | high << 32

    @_lower_op.register
    def _(self, op: tile.AnyOp) -> Fragment:
        return Fragment.of(self.thread.any_lane(reduce(Val.__or__, self.fragment(op.flags).flat())))

    @_lower_op.register
    def _(self, op: tile.LoadOp) -> Fragment:
        if isinstance(tensor := self.lowered[op.tensor], GlobalTensor) and tensor.fragment_order:
            return load_fragments(self.thread, tensor, self.scalars(op.origin), op.result.shape)
        return self._box(op, op.result).load()

    @_lower_op.register
    def _(self, op: tile.StoreOp) -> None:
        if isinstance(tensor := self.lowered[op.tensor], GlobalTensor) and tensor.fragment_order:
            fill_rows(self.thread, tensor, self.scalars(op.origin), op.tile.shape, self.scalar(op.tile))
        else:
            dq_steps = None if self.dq is None else self.cursors[self.dq, True]
            layout, values = self.thread.epilogue_layout(self.whole(op.tile), op.tile, dq_steps)
            self._box(op, op.tile, layout).store(values)

    @_lower_op.register
    def _(self, op: tile.AtomicAddOp) -> None:
        tensor, count = self.lowered[op.tensor], self.cursors[op.tensor, True]
        self.thread.add_dq(tensor, self.scalars(op.origin), self.lowered[op.tile], op.tile.shape, count)
        self.cursors[op.tensor, True] += 1

    @_lower_op.register
    def _(self, op: scheduled.WriteDqOp) -> None:
        tensor, count = self.lowered[op.tensor], self.cursors[op.tensor, False]
        self.thread.write_dq(tensor, self.scalars(op.origin), op.shape, self.scalar(op.is_first), count)
        self.cursors[op.tensor, False] += 1

    @_lower_op.register
    def _(self, op: scheduled.ShareRowsOp) -> object:
        assert self.dq is not None
        return self.thread.share_rows(self.whole(op.source), self.cursors[self.dq, True])

    @_lower_op.register
    def _(self, op: tile.TurnOp) -> None:
        self.thread.take_turn(op, self.lowered[op.progress], *self.scalars(operands(op.operation)[1:]))

    def _box(self, op: tile.LoadOp | tile.StoreOp, like: Val, layout: RegisterLayout | None = None) -> ThreadBox:
        boxes = Boxes(self.lowered[op.tensor], op.axes, like.shape[0])
        return ThreadBox(self.thread, layout or self.layout, boxes, self.scalars(op.origin), like.shape)

    @_lower_op.register
    def _(self, op: tile.StoreScalarOp) -> None:
        tensor = self.lowered[op.tensor]
        value = self.scalar(op.value).to(access_of(tensor.element, 1)[0])
        with when(self.thread.id.eq(0)):
            tensor.memory.store(tensor.at(self.scalars(op.indices)), [value])

    @_lower_op.register
    def _(self, op: tile.ScatterOp) -> None:
        scatter(self, op)

    @_lower_op.register
    def _(self, op: tile.GatherOp) -> Fragment:
        return gather(self, op)

    @_lower_op.register
    def _(self, op: tile.MatmulBase) -> Fragment:
        if op.transposed_lhs:
            op.require(
                scheduled.ShareRowsOp.match(op.lhs.owner) is not None, "needs sched.share_rows; run pipeline-matmuls"
            )
            return self.thread.start_dq(op, self.lowered[op.lhs], self.lowered[op.rhs])
        lhs = self.lowered[op.lhs] if isinstance(self.lowered[op.lhs], SharedTile) else self.whole(op.lhs)
        if isinstance(lhs, Fragment) and is_fp8(op.lhs.element) and not is_rounded_operand(op.lhs):
            lhs = each(self.thread.as_operand, lhs)
        addend = None if op.accumulator is None else self.whole(op.accumulator)
        return self.thread.matmul(op, lhs, self.lowered[op.rhs], addend)

    @_lower_op.register
    def _(self, op: scheduled.WaitMatmulOp) -> Fragment:
        return self.thread.wait_matmul(self.lowered[op.started], op.pending)

    @_lower_op.register
    def _(self, op: scheduled.PipelineOp) -> Pipeline:
        number, box = len(self.pipelines), op.result
        self.cursors[box, False] = self.cursors[box, True] = constant(0)
        memory, boxes = self.thread.shared_memory(op), Boxes(self.lowered[op.tensor], op.axes, box.shape[1])
        shape, layout = box.shape[1:], op.shared_layout
        self.pipelines.append(Pipeline(number, memory, boxes, box.element, shape, layout, op.stages, op.stage_bytes))
        return self.pipelines[-1]

    @_lower_op.register
    def _(self, op: scheduled.FillOp) -> None:
        kernel = scheduled.kernel_of(op.operation)
        op.require(scheduled.WarpPartitionsOp.all_in(kernel.body) != [], "has no producer to run it")
        self.thread.fill(self.lowered[op.pipeline], self.cursors[op.pipeline, False], self.scalars(op.origin))
        self.cursors[op.pipeline, False] += 1

    @_lower_op.register
    def _(self, op: scheduled.StartFillOp) -> None:
        stage = self.lowered[op.pipeline].tile(self.cursors[op.pipeline, False])
        self.unfinished[op.pipeline] = start_copy(self.thread, stage, self.scalars(op.origin))

    @_lower_op.register
    def _(self, op: scheduled.FinishFillOp) -> None:
        self.unfinished.pop(op.pipeline)()
        self.cursors[op.pipeline, False] += 1

    @_lower_op.register
    def _(self, op: scheduled.AcquireOp) -> SharedTile:
        pipeline, count = self.lowered[op.pipeline], self.cursors[op.pipeline, True]
        self.thread.acquire(pipeline, count)
        return pipeline.tile(count)

    @_lower_op.register
    def _(self, op: scheduled.SchedulingBarrierOp) -> None:
        self.thread.acquire(self.lowered[op.pipeline], self.cursors[op.pipeline, True])

    @_lower_op.register
    def _(self, op: scheduled.LoadSharedOp) -> Fragment:
        return (self.thread.read_transposed if op.transposed else self.thread.read)(self.lowered[op.source])

    @_lower_op.register
    def _(self, op: scheduled.ConvertOp) -> Fragment:
        if op.result.info.layout == MatrixLayout.SPACE:
            return self.thread.into_matrices(self.fragment(op.source), op.source)
        return self.thread.out_of_matrices(self.whole(op.source))

    @_lower_op.register
    def _(self, op: scheduled.ReleaseOp) -> None:
        tiles = [acquire.result for user in op.pipeline.users if (acquire := scheduled.AcquireOp.match(user))]
        read = any(scheduled.LoadSharedOp.match(user) for x in tiles for user in x.users)
        self.thread.release(self.lowered[op.pipeline], self.cursors[op.pipeline, True], read and not op.fenced)
        self.cursors[op.pipeline, True] += 1

    @_lower_op.register
    def _(self, op: scheduled.WarpPartitionsOp) -> None:
        cursors = dict(self.cursors)

        def emit(block: ir.Block) -> None:
            self.cursors = dict(cursors)
            self.run(ops_of(block))

        self.thread.warp_partitions(self.pipelines, lambda: emit(op.producer), lambda: emit(op.consumer))

    @_lower_op.register
    def _(self, op: scheduled.HasRowsOp) -> Fragment:
        return Fragment.of(self.thread.first_row_of_group() < self.scalar(op.count))

    @_lower_op.register
    def _(self, op: scheduled.SendOp) -> None:
        send(self, op.values)

    @_lower_op.register
    def _(self, op: scheduled.BarrierOp) -> None:
        self.thread.barrier()

    @_lower_op.register
    def _(self, op: scheduled.PingPongWaitOp) -> None:
        self.thread.ping_pong_wait()

    @_lower_op.register
    def _(self, op: scheduled.PingPongArriveOp) -> None:
        self.thread.ping_pong_arrive()
