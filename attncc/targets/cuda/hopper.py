"""Code generation for Hopper (sm_90a): a persistent, warp-specialised kernel, as in FlashAttention-3.

Warpgroup 0 is the producer, and fills the pipelines (producer.py). Each consumer warpgroup runs wgmma on 64 rows of the
tile. The blocks share out the programs in rotation, or take them from a queue (work_queue.py).
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Flag, auto
from functools import partial

from iree.compiler import ir

from attncc.dialects import launch, tile
from attncc.dialects.core.control import branch, when
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, constant, minimum
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.layouts import RegisterLayout, TransposedVLayout, WidenedLayout
from attncc.passes.gpu.codegen.fragments import Fragment, is_fp8
from attncc.passes.gpu.codegen.memory import GlobalTensor, Pipeline, RawMemory, SharedTile
from attncc.passes.gpu.codegen.target import GpuTarget
from attncc.passes.gpu.codegen.thread import Emitter
from attncc.passes.target import WARPGROUP_ROWS

from . import channel, dq_mma, dq_writer, epilogue, ptx, tma, v_transpose, wgmma, work_queue
from .ampere import AmpereThread, base_of
from .dq_writer import DqWriter
from .producer import COPYING_WARPS, BarrierKind, Feed, Mbarriers
from .work_queue import WorkQueue

GROUP_THREADS = 128
MAX_GROUPS = 4  # of consumers; more would have too few registers for a step
REGISTER_FILE, MAX_REGISTERS = 65536, 240
MAX_MULTIPROCESSORS = 144  # of a whole GH100; it bounds the workspace before the device is known
# Shared memory beyond the pipelines: slack to align them, and the mbarriers.
ALIGNMENT_BYTES, BARRIER_BYTES = scheduled.PipelineOp.ALIGNMENT, 1024


class Role(Flag):
    """What warps of the producer do: fill the pipelines, or write dQ."""

    COPIES, WRITES = auto(), auto()


def _is_used_in_loop(pipeline: scheduled.PipelineOp) -> bool:
    return any(user.parent.name != tile.GridOp.NAME for user in pipeline.result.users)


class HopperThread(AmpereThread):
    def __init__(self, target: GpuTarget, kernel: tile.KernelOp) -> None:
        super().__init__(target, kernel)
        self.groups = self.tiling.warps // 4  # of consumers
        whole = self.layout.warps % 4 == 0 and self.tiling.block_m == 16 * self.layout.warps
        kernel.require(
            whole and self.groups <= MAX_GROUPS, f"needs 1 to {MAX_GROUPS} whole warpgroups, of 64 rows each"
        )
        pipelines = scheduled.PipelineOp.all_in(kernel.body)
        self.producers = 1 + any(isinstance(op.shared_layout, WidenedLayout) for op in pipelines)  # warpgroups
        self.threads, self.copiers = (self.producers + self.groups) * GROUP_THREADS, self.producers * GROUP_THREADS
        for op in (op for op in pipelines if isinstance(op.shared_layout, TransposedVLayout)):
            op.require(op.result.shape[1] % v_transpose.ROWS == 0, f"transposes {v_transpose.ROWS} rows at a time")
        self.pipeline_count = len(pipelines)
        barriers = sum(Mbarriers.size_of(op.stages) + 8 for op in pipelines) + work_queue.BYTES
        kernel.require(barriers + self.groups * dq_writer.BYTES <= BARRIER_BYTES, "has too many stages of pipelines")
        # Tiles that are read once, such as Q's, should not evict reused ones from L2.
        self.read_once = {n for n, op in enumerate(pipelines) if self.tiling.streams_kv or not _is_used_in_loop(op)}
        self.has_queue = tile.GridOp.all_in(kernel.body)[0].queue is not None
        self.feeds: dict[Pipeline, Feed] = {}
        self.queue: WorkQueue | None = None
        self.dq_writer: DqWriter | None = None
        self.roles = Role(0)  # of the producer's warps whose code is being emitted
        self.ping_pong = bool(scheduled.PingPongWaitOp.all_in(kernel.body))
        self.scratch_offset = self.shared_bytes
        barriers_at = self.scratch_offset + target.scratch_bytes(self.tiling, self.operand)
        self.shared_bytes = barriers_at + ALIGNMENT_BYTES + BARRIER_BYTES
        self._shared = RawMemory(self.shared_base() + (ALIGNMENT_BYTES - 1) & -ALIGNMENT_BYTES)
        self.barriers = self.shared_base() + barriers_at
        # The shuffle proves to ptxas that the index is warp-uniform, so values derived from it use uniform registers.
        self.warp = ptx.asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", self.warp, gives=["i32"])[0] - 4 * self.producers
        self.workspace = RawMemory.of(launch.BufferOp.build(None, written=True), "i64").base

    def describe_launch(self, programs: Val) -> None:
        per_sm = self.tiling.blocks_per_sm
        blocks = minimum(tile.ArgumentOp.build("processors", "i32"), MAX_MULTIPROCESSORS) * per_sm
        workspace = self.workspace_bytes + (MAX_MULTIPROCESSORS * per_sm * self.pipeline_count + 1) * tma.MAP_BYTES
        # minnctapersm fixes the register count at entry, without which ptxas ignores setmaxnreg.
        attribute = ir.IntegerAttr.get(parse_type("i32"), per_sm)
        self._launch(minimum(programs, blocks), workspace, **{"nvvm.minctasm": attribute})

    def warp_partitions(self, pipelines: Sequence[Pipeline], producer: Emitter, consumer: Emitter) -> None:
        self._set_up(pipelines)
        feeds = self.feeds.values()
        one_thread = all(feed.needs_one_thread for feed in feeds) and not self.queue
        producer_registers, consumer_registers = self._registers(
            max(24 if one_thread or self.tiling.dkdv else 32, *(x.registers for x in feeds))
        )
        reallocates = self.threads * self.tiling.blocks_per_sm > 2 * GROUP_THREADS

        def produce() -> list[Val]:
            if reallocates:
                ptx.asm(f"setmaxnreg.dec.sync.aligned.u32 {producer_registers};")
            with when(self.id < (1 if one_thread else self.copiers)):
                if self.dq_writer and all(feed.by_tma and not feed.converters for feed in feeds):
                    # A loop of its own for each role halves the registers. The writers' acquire evicts spills from L1.
                    copies, writes = (partial(self._produce, producer, role) for role in (Role.COPIES, Role.WRITES))
                    branch(self.warp < COPYING_WARPS - 4, copies, writes)
                else:
                    self._produce(producer, Role.COPIES | Role.WRITES)
            return []

        def consume() -> list[Val]:
            if reallocates:
                ptx.asm(f"setmaxnreg.inc.sync.aligned.u32 {consumer_registers};")
            if self.ping_pong:
                with when(self.warp >= 4 * (self.groups - 1)):  # the last warpgroup lets the first one start
                    self.ping_pong_arrive()
            consumer()
            return []

        branch(self.warp < 0, produce, consume)  # consumer warps count from 0

    def _produce(self, producer: Emitter, roles: Role) -> list[Val]:
        feeds = self.feeds.values() if Role.COPIES in roles else ()
        for feed in (feed for feed in feeds if feed.by_tma):
            with when(feed.issues()):
                tma.acquire_map(feed.tensor_map)
        self.roles = roles
        producer()
        self.roles = Role(0)
        if any(feed.gathered for feed in feeds):
            ptx.asm("cp.async.wait_all;")
        if self.dq_writer and Role.WRITES in roles:
            self.dq_writer.finish()
        return []

    @property
    def _registers_at_entry(self) -> int:
        return REGISTER_FILE // (self.threads * self.tiling.blocks_per_sm) // 8 * 8

    def _registers(self, least: int) -> tuple[int, int]:
        """For each thread of a producer, which needs the `least`, and of a consumer. Both are multiples of 8."""
        at_entry = self._registers_at_entry
        total = at_entry * (self.producers + self.groups)
        consumer = min((total - least * self.producers) // self.groups // 8 * 8, MAX_REGISTERS)
        return min((total - consumer * self.groups) // self.producers // 8 * 8, at_entry), consumer

    def _set_up(self, pipelines: Sequence[Pipeline]) -> None:
        """Builds the tensor maps and initialises the mbarriers, overlapped with the end of the previous kernel."""
        address, maps = self.barriers, self.workspace + self.workspace_bytes + (tma.MAP_BYTES - 1) & -tma.MAP_BYTES
        for n, pipeline in enumerate(pipelines):  # each block has its own maps, at the end of the workspace
            own_map = maps + ((self.block * self.pipeline_count + n) * tma.MAP_BYTES).to("i64")
            self.feeds[pipeline] = Feed(
                self, pipeline, Mbarriers(address, pipeline.stages), own_map, n in self.read_once
            )
            address = self.feeds[pipeline].barriers.end + 8
        self.queue = WorkQueue(self, address) if self.has_queue else None
        if self.tiling.atomic_dq and self.tiling.epilogue_bytes:
            self.dq_writer = DqWriter(self, address + work_queue.BYTES, self._epilogue_buffers())
        by_tma = [feed for feed in self.feeds.values() if feed.by_tma]
        for n, feed in enumerate(by_tma):
            with when(self.warp.eq(n % self.tiling.warps)):  # the still empty pipeline serves as scratch
                tma.build_map(feed.destination, base_of(feed.pipeline.memory), self.lane)
        with when(self.id.eq(0)):
            for feed in self.feeds.values():
                feed.initialise(self.tiling.warps)
            for part in (self.queue, self.dq_writer):
                if part:
                    part.initialise()
            ptx.asm("fence.mbarrier_init.release.cluster;")
        self.await_earlier_kernels()
        for n, feed in enumerate(by_tma):
            with when(self.warp.eq(n % self.tiling.warps)):
                tma.publish_map(base_of(feed.pipeline.memory), feed.tensor_map)
                ptx.asm("fence.proxy.async.shared::cta;")
        self.barrier()

    def first_program(self, queue: GlobalTensor) -> tuple[Val, Val]:
        """Where programs wait for earlier ones, all are claimed: a block's own number may belong to none that runs."""
        if self.tiling.ordered_dq:
            return self.next_program(self.block, constant(0), queue), constant(1)
        return super().first_program(queue)

    def next_program(self, number: Val, done: Val, queue: GlobalTensor) -> Val:
        assert self.queue
        if Role.COPIES in self.roles:
            first = constant(0) if self.tiling.ordered_dq else self.blocks
            self.queue.claim(RawMemory(base_of(queue.memory) + queue.at([constant(1)])), first, done)
        return self.queue.take(done)

    def fill(self, pipeline: Pipeline, count: Val, origin: Sequence[Val]) -> None:
        if Role.COPIES in self.roles:
            self.feeds[pipeline].fill(count, origin, registers=64 if self.groups == 1 else 16)

    def acquire(self, pipeline: Pipeline, count: Val) -> None:
        self.feeds[pipeline].acquire(count)

    def release(self, pipeline: Pipeline, count: Val, read_by_threads: bool) -> None:
        if read_by_threads:  # without a proxy fence, the next TMA write can overtake the threads' reads
            ptx.asm("fence.proxy.async.shared::cta; bar.warp.sync -1;")
        self.feeds[pipeline].barriers.arrive(BarrierKind.EMPTY, count, self.lane.eq(0))

    def first_row_of_group(self) -> Val:
        return self.row_warp // 4 * WARPGROUP_ROWS

    def matmul(
        self, op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
    ) -> Fragment:
        op.require(isinstance(op, scheduled.StartMatmulOp), "must be split into start and wait by pipeline-matmuls")
        if addend is not None and is_fp8(op.lhs.element):
            return wgmma.add_in_parts(op, lhs, rhs, addend, self.row_warp // 4)
        # ptxas refuses an instruction that needs more registers than the kernel has at entry, before any setmaxnreg.
        widest = wgmma.MOST_COLUMNS // (2 if self._registers_at_entry <= 128 else 1)
        return wgmma.start(op, lhs, rhs, addend, self.row_warp // 4, widest=widest)

    def wait_matmul(self, started: Fragment, pending: int) -> Fragment:
        return wgmma.wait(started, pending)

    def share_rows(self, d_s: Fragment, count: Val) -> object:
        return dq_mma.share(self, d_s, self.shared_base() + self.scratch_offset, count)

    def start_dq(self, op: tile.MatmulBase, lhs: object, rhs: SharedTile) -> Fragment:
        assert isinstance(lhs, dq_mma.SharedRows)
        return dq_mma.start(self, op, lhs, rhs)

    def add_dq(
        self, tensor: GlobalTensor, origin: Sequence[Val], part: Fragment, shape: Sequence[int], count: Val
    ) -> None:
        if self.dq_writer:
            self.dq_writer.stage(part, count)
        else:
            dq_mma.add(self, tensor, origin, part, shape)

    def write_dq(
        self, tensor: GlobalTensor, origin: Sequence[Val], shape: Sequence[int], is_first: Val, count: Val
    ) -> None:
        assert self.dq_writer
        if Role.WRITES in self.roles:
            self.dq_writer.write(tensor, origin, shape, is_first, count)

    def take_turn(self, op: tile.TurnOp, progress: GlobalTensor, *inputs: Val) -> None:
        op.require(self.dq_writer is not None and bool(self.roles), "needs the producer's dQ writers")
        if Role.WRITES in self.roles:
            getattr(self.dq_writer, op.NAME.removeprefix("tile."))(progress, *inputs)

    def _epilogue_buffers(self) -> Val:
        return self.shared_base() + (self.scratch_offset + dq_mma.ds_bytes(self.tiling))

    def epilogue_layout(self, values: Fragment, like: Val, dq_steps: Val | None) -> tuple[RegisterLayout, Fragment]:
        if not epilogue.suits(like) or (dq_steps is None and not self.tiling.epilogue_bytes):
            return super().epilogue_layout(values, like, dq_steps)
        if dq_steps is None:
            buffer = self._epilogue_buffers() + self.warp * self.tiling.epilogue_bytes
        else:
            buffer = dq_mma.free_rows(self, self.shared_base() + self.scratch_offset, dq_steps)
        return epilogue.through_shared(values, buffer, self.opaque(self.lane), self.layout.warps)

    def _channel(self) -> channel.Channel:
        """Its buffer ends the scratch, just before the mbarriers."""
        return channel.Channel(self, self.barriers - channel.size_of(self.tiling))

    def send(self, own: Sequence[Val], by_row: Sequence[Val]) -> None:
        self._channel().send(own, by_row)

    def receive(self, own: Sequence[str], by_row: Sequence[str]) -> tuple[list[Val], list[Val]]:
        return self._channel().receive(own, by_row)

    def ping_pong_wait(self) -> None:
        """Consumer warpgroup g waits on named barrier 1 + g, where the previous warpgroup arrives."""
        ptx.asm(f"bar.sync $0, {2 * GROUP_THREADS};", self.warp // 4 + 1)

    def ping_pong_arrive(self) -> None:
        ptx.asm(f"bar.arrive $0, {2 * GROUP_THREADS};", (self.warp // 4 + 1) % self.groups + 1)
