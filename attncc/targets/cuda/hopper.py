"""Code generation for Hopper (sm_90a): a persistent, warp-specialised kernel, as in FlashAttention-3.

Warpgroup 0 is the producer, and fills the pipelines by TMA. Each consumer warpgroup runs wgmma on 64 rows of the tile.
Each pipeline stage has two mbarriers: the producer and its copies arrive on FULL, and each consumer warp on EMPTY. For
the fp8 V transpose, copies arrive on a third, COPIED; the producer's last warps then transpose and arrive on FULL.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from iree.compiler import ir

from attncc.dialects import launch, tile
from attncc.dialects.core.control import branch, when
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, constant, minimum
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.layouts import RegisterLayout, TransposedVLayout
from attncc.passes.gpu.codegen.copies import BoxCopy
from attncc.passes.gpu.codegen.fragments import Fragment, is_fp8
from attncc.passes.gpu.codegen.memory import GlobalTensor, Pipeline, RawMemory, SharedTile
from attncc.passes.gpu.codegen.target import GpuTarget
from attncc.passes.gpu.codegen.thread import Emitter

from . import dq_mma, epilogue, ptx, tma, v_transpose, wgmma
from .ampere import AmpereThread, base_of

GROUP_THREADS = 128
MAX_GROUPS = 4  # of consumers; more would have too few registers for a step
REGISTER_FILE = 65536
MAX_MULTIPROCESSORS = 144  # of a whole GH100; it bounds the workspace before the device is known
# Shared memory beyond the pipelines: slack to align them, and the mbarriers.
ALIGNMENT_BYTES, BARRIER_BYTES = scheduled.PipelineOp.ALIGNMENT, 1024


class BarrierKind(IntEnum):
    FULL, EMPTY, COPIED = range(3)


def _producer_registers(pipelines: Sequence[Pipeline]) -> int:
    """The producer's setmaxnreg count. It needs more to copy without TMA, to transpose V or to look up pages."""
    if not all(map(tma.can_fill, pipelines)):
        return 56
    if any(map(v_transpose.is_transposed, pipelines)):
        return 32  # any more would leave three consumers too few
    return 24 if all(pipeline.boxes.evenly_strided for pipeline in pipelines) else 40


def _is_used_in_loop(pipeline: scheduled.PipelineOp) -> bool:
    return any(user.parent.name != tile.GridOp.NAME for user in pipeline.result.users)


class HopperThread(AmpereThread):
    def __init__(self, target: GpuTarget, kernel: tile.KernelOp) -> None:
        super().__init__(target, kernel)
        self.groups = self.tiling.warps // 4  # of consumers
        whole = 1 <= self.groups <= MAX_GROUPS and self.tiling.block_m == 16 * self.tiling.warps == 64 * self.groups
        kernel.require(whole, f"needs 1 to {MAX_GROUPS} whole warpgroups, of 64 rows each")
        self.threads, self.copiers = (1 + self.groups) * GROUP_THREADS, GROUP_THREADS
        pipelines = scheduled.PipelineOp.all_in(kernel.body)
        for op in (op for op in pipelines if isinstance(op.shared_layout, TransposedVLayout)):
            op.require(op.result.shape[1] % v_transpose.ROWS == 0, f"transposes {v_transpose.ROWS} rows at a time")
        self.pipeline_count, self.max_stages = len(pipelines), max(pipeline.stages for pipeline in pipelines)
        # Q, and under split-KV also K and V, are read once, so they should not evict reused tiles from L2.
        self.read_once = {n for n, op in enumerate(pipelines) if self.tiling.split_kv or not _is_used_in_loop(op)}
        self.ping_pong = bool(scheduled.PingPongWaitOp.all_in(kernel.body))
        self.scratch_offset = self.shared_bytes
        barriers_at = self.scratch_offset + target.scratch_bytes(self.tiling, self.operand)
        self.shared_bytes = barriers_at + ALIGNMENT_BYTES + BARRIER_BYTES
        self._shared = RawMemory(self.shared_base() + (ALIGNMENT_BYTES - 1) & -ALIGNMENT_BYTES)
        self.barriers = self.shared_base() + barriers_at
        # The shuffle proves to ptxas that the index is warp-uniform, so values derived from it use uniform registers.
        self.warp = ptx.asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", self.warp, gives=["i32"])[0] - 4
        self.workspace = RawMemory.of(launch.BufferOp.build(None, written=True), "i64").base

    def describe_launch(self, programs: Val) -> None:
        per_sm = self.tiling.blocks_per_sm
        blocks = minimum(tile.ArgumentOp.build("processors", "i32"), MAX_MULTIPROCESSORS) * per_sm
        workspace = self.workspace_bytes + (MAX_MULTIPROCESSORS * per_sm * self.pipeline_count + 1) * tma.MAP_BYTES
        # minnctapersm fixes the register count at entry, without which ptxas ignores setmaxnreg.
        attribute = ir.IntegerAttr.get(parse_type("i32"), per_sm)
        self._launch(minimum(programs, blocks), workspace, **{"nvvm.minctasm": attribute})

    def warp_partitions(self, pipelines: Sequence[Pipeline], producer: Emitter, consumer: Emitter) -> None:
        by_tma = [pipeline for pipeline in pipelines if tma.can_fill(pipeline)]
        self._set_up(pipelines, by_tma)
        all_by_tma = len(by_tma) == len(pipelines)  # TMA needs one thread; other copies need the whole warpgroup
        transposes = any(map(v_transpose.is_transposed, pipelines))
        producer_registers = _producer_registers(pipelines)
        at_entry = REGISTER_FILE // (self.threads * self.tiling.blocks_per_sm) // 8 * 8
        consumer_registers = (at_entry * (1 + self.groups) - producer_registers) // self.groups // 8 * 8
        reallocates = self.groups * self.tiling.blocks_per_sm > 1

        def produce() -> list[Val]:
            if reallocates:
                ptx.asm(f"setmaxnreg.dec.sync.aligned.u32 {producer_registers};")
            copiers = 1 if all_by_tma else GROUP_THREADS
            with when(self.id.eq(0) | self._is_transposer() if all_by_tma and transposes else self.id < copiers):
                for pipeline in by_tma:
                    tma.acquire_map(self._map(pipeline))
                producer()
            return []

        def consume() -> list[Val]:
            if reallocates:
                ptx.asm(f"setmaxnreg.inc.sync.aligned.u32 {consumer_registers};")
            if self.ping_pong:
                with when(self.warp >= 4 * (self.groups - 1)):  # the last warpgroup lets the first one start
                    self.ping_pong_arrive()
            consumer()
            if self.tiling.atomic_dq and self.tiling.epilogue_bytes:
                ptx.asm("cp.async.bulk.wait_group 0;")
            return []

        branch(self.warp < 0, produce, consume)  # consumer warps count from 0

    def _set_up(self, pipelines: Sequence[Pipeline], by_tma: Sequence[Pipeline]) -> None:
        """Builds the tensor maps and initialises the mbarriers, overlapped with the end of the previous kernel."""
        for n, pipeline in enumerate(by_tma):
            with when(self.warp.eq(n % self.tiling.warps)):  # the still empty pipeline serves as scratch
                tma.build_map(v_transpose.copy_destination(pipeline), base_of(pipeline.memory), self.lane)
        with when(self.id.eq(0)):
            for pipeline in pipelines:
                arrivals = {BarrierKind.FULL: 32 * v_transpose.WARPS, BarrierKind.EMPTY: self.tiling.warps}
                arrivals[self._copy_barrier(pipeline)] = 1 if pipeline in by_tma else GROUP_THREADS
                for stage in map(constant, range(pipeline.stages)):
                    for kind, count in arrivals.items():
                        ptx.asm(f"mbarrier.init.shared::cta.b64 [$0], {count};", self._barrier(pipeline, stage, kind))
                if pipeline in by_tma and tma.is_resized(pipeline):
                    RawMemory(self._map_rows_at(pipeline)).store(constant(0), [constant(pipeline.boxes.contig_rows)])
            ptx.asm("fence.mbarrier_init.release.cluster;")
        self.await_earlier_kernels()
        for n, pipeline in enumerate(by_tma):
            with when(self.warp.eq(n % self.tiling.warps)):
                tma.publish_map(base_of(pipeline.memory), self._map(pipeline))
                ptx.asm("fence.proxy.async.shared::cta;")
        self.barrier()

    def _map(self, pipeline: Pipeline) -> Val:
        """The address of this block's tensor map for the pipeline. The maps are at the end of the workspace."""
        maps = self.workspace + self.workspace_bytes + (tma.MAP_BYTES - 1) & -tma.MAP_BYTES
        return maps + ((self.block * self.pipeline_count + pipeline.number) * tma.MAP_BYTES).to("i64")

    def _barrier(self, pipeline: Pipeline, count: Val, kind: BarrierKind) -> Val:
        first = (pipeline.number * len(BarrierKind) + kind) * self.max_stages
        return self.barriers + count % pipeline.stages * 8 + first * 8

    def _wait(self, pipeline: Pipeline, count: Val, kind: BarrierKind) -> None:
        """A wait on a new mbarrier's previous phase passes at once, so every stage starts out empty."""
        spin = "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra retry; }"
        barrier = self._barrier(pipeline, count, kind)
        ptx.asm(spin, barrier, count // pipeline.stages + int(kind == BarrierKind.EMPTY) & 1)

    def _arrive(self, pipeline: Pipeline, count: Val, kind: BarrierKind) -> None:
        ptx.asm("fence.proxy.async.shared::cta;")  # wgmma reads through the asynchronous proxy
        ptx.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", self._barrier(pipeline, count, kind))

    def _copy_barrier(self, pipeline: Pipeline) -> BarrierKind:
        return BarrierKind.COPIED if v_transpose.is_transposed(pipeline) else BarrierKind.FULL

    def _is_transposer(self) -> Val:
        """The producer's last warps transpose V. The first warp does not, so it can issue copies ahead of them."""
        return self.warp >= -v_transpose.WARPS

    def fill(self, pipeline: Pipeline, count: Val, origin: Sequence[Val]) -> None:
        """The producer waits for an empty stage and copies a tile: one thread by TMA, or else the whole warpgroup."""
        destination, copied = v_transpose.copy_destination(pipeline).tile(count), self._copy_barrier(pipeline)
        if tma.can_fill(pipeline):
            with when(self.id.eq(0)):
                rows = tma.rows_of_map(pipeline, origin)
                coordinates = tma.coordinates_of(pipeline, origin, rows)  # the wait below hides its page-table loads
                if tma.is_resized(pipeline):
                    self._resize_map(pipeline, count, rows)
                self._wait(pipeline, count, BarrierKind.EMPTY)
                barrier = self._barrier(pipeline, count, copied)
                once = pipeline.number in self.read_once and pipeline.boxes.evenly_strided
                tma.start_copy(destination, self._map(pipeline), coordinates, barrier, read_once=once)
        else:
            registers = 64 if self.groups == 1 else 16
            BoxCopy(self, destination, origin).run(registers, lambda: self._wait(pipeline, count, BarrierKind.EMPTY))
            self._arrive(pipeline, count, copied)
        if v_transpose.is_transposed(pipeline):
            with when(self._is_transposer()):
                self._wait(pipeline, count, BarrierKind.COPIED)
                v_transpose.transpose(pipeline.tile(count), self.warp + v_transpose.WARPS, self.lane)
                self._arrive(pipeline, count, BarrierKind.FULL)

    def _map_rows_at(self, pipeline: Pipeline) -> Val:
        """After the mbarriers, one word per pipeline holds the current size of its tensor map's row axis."""
        return self.barriers + (self.pipeline_count * len(BarrierKind) * self.max_stages * 8 + pipeline.number * 4)

    def _resize_map(self, pipeline: Pipeline, count: Val, rows: Val) -> None:
        word = RawMemory(self._map_rows_at(pipeline))
        with when(word.load(constant(0), "i32")[0].ne(rows)):
            for stage in range(pipeline.stages):  # wait on tiles count - stages .. count - 1 (+ 2 * stages: >= 0)
                self._wait(pipeline, count + (pipeline.stages + stage), self._copy_barrier(pipeline))
            tma.resize_map(self._map(pipeline), rows)
            word.store(constant(0), [rows])

    def acquire(self, pipeline: Pipeline, count: Val) -> None:
        self._wait(pipeline, count, BarrierKind.FULL)

    def release(self, pipeline: Pipeline, count: Val, read_by_threads: bool) -> None:
        if read_by_threads:  # without a proxy fence, the next TMA write can overtake the threads' reads
            ptx.asm("fence.proxy.async.shared::cta; bar.warp.sync -1;")
        arrive = "@$0 mbarrier.arrive.shared::cta.b64 _, [$1];"
        ptx.asm(arrive, self.lane.eq(0), self._barrier(pipeline, count, BarrierKind.EMPTY))

    def narrow_fp8(self, values: Sequence[Val], element: str) -> Val:
        pair = f"cvt.rn.satfinite.{ptx.type_name(element)}x2.f32"
        text = f"{{ .reg .b16 low, high; {pair} low, $2, $1; {pair} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
        return ptx.asm(text, *values, gives=["i32"], pure=True)[0]

    def matmul(
        self, op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
    ) -> Fragment:
        op.require(isinstance(op, scheduled.StartMatmulOp), "must be split into start and wait by pipeline-matmuls")
        if op.transposed_lhs:
            assert isinstance(lhs, Fragment)
            return dq_mma.start(self, op, lhs, rhs, self.shared_base() + self.scratch_offset)
        if addend is not None and is_fp8(op.lhs.element):
            return wgmma.add_in_parts(op, lhs, rhs, addend, self.warp // 4)
        return wgmma.start(op, lhs, rhs, addend, self.warp // 4)

    def wait_matmul(self, started: Fragment, pending: int) -> Fragment:
        return wgmma.wait(started, pending)

    def add_dq(self, tensor: GlobalTensor, origin: Sequence[Val], part: Fragment, shape: tuple[int, ...]) -> None:
        dq_mma.add(self, tensor, origin, part, shape, self._epilogue_buffer())

    def _epilogue_buffer(self) -> Val:
        first = self.scratch_offset + dq_mma.ds_bytes(self.tiling)
        return self.shared_base() + self.warp * self.tiling.epilogue_bytes + first

    def epilogue_layout(self, values: Fragment, like: Val) -> tuple[RegisterLayout, Fragment]:
        if not self.tiling.epilogue_bytes or not epilogue.suits(like):
            return super().epilogue_layout(values, like)
        if self.tiling.atomic_dq:
            dq_mma.wait_for_buffer()
        return epilogue.through_shared(values, self._epilogue_buffer(), self.opaque(self.lane), self.tiling.warps)

    def ping_pong_wait(self) -> None:
        """Consumer warpgroup g waits on named barrier 1 + g, where the previous warpgroup arrives."""
        ptx.asm(f"bar.sync $0, {2 * GROUP_THREADS};", self.warp // 4 + 1)

    def ping_pong_arrive(self) -> None:
        ptx.asm(f"bar.arrive $0, {2 * GROUP_THREADS};", (self.warp // 4 + 1) % self.groups + 1)
