"""How Hopper's producer warpgroup fills a pipeline, and the mbarriers that it shares with the consumers.

Each stage has two mbarriers: the producer and its copies arrive on FULL, and each consumer warp on EMPTY. A tile that
is converted in shared memory (the fp8 V transpose, or a narrow KV cache) has a third, COPIED, for its copy. The
producer's later warps then convert it and arrive on FULL, while its first two run ahead with the next copies.

    the tile's rows                       are copied by
    lie at one stride                     TMA, from one thread
    lie in pages of 8, 16, ... rows       TMA, from one warp, a lane for each page. K and V have a warp each
    lie anywhere else                     cp.async (gathered_rows.py). K and V have two warps each
    are unaligned, or change their type   all threads, through registers
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from attncc.dialects.core.control import when
from attncc.dialects.core.values import Val, constant
from attncc.dialects.gpu.layouts import SharedLayout, TransposedVLayout, WidenedLayout
from attncc.passes.gpu.codegen.copies import BoxCopy
from attncc.passes.gpu.codegen.memory import Pipeline, RawMemory
from attncc.passes.gpu.codegen.thread import Thread

from . import gathered_rows, ptx, tma, v_transpose, widening
from .ampere import base_of

COPYING_WARPS = 2  # where tiles are converted, the producer's other warps do that


class BarrierKind(IntEnum):
    FULL, EMPTY, COPIED = range(3)


@dataclass(frozen=True)
class Mbarriers:
    """Those of one ring of `stages` slots. `count`, the number of earlier uses, gives the slot and its phase."""

    first: Val
    stages: int

    def at(self, kind: BarrierKind, count: Val) -> Val:
        return self.first + count % self.stages * 8 + kind * self.stages * 8

    @staticmethod
    def size_of(stages: int) -> int:
        return len(BarrierKind) * stages * 8

    @property
    def end(self) -> Val:
        return self.first + self.size_of(self.stages)

    def initialise(self, arrivals: dict[BarrierKind, int]) -> None:
        for stage in map(constant, range(self.stages)):
            for kind, count in arrivals.items():
                ptx.asm(f"mbarrier.init.shared::cta.b64 [$0], {count};", self.at(kind, stage))

    def wait(self, kind: BarrierKind, count: Val, *, earlier: bool = False) -> None:
        """`earlier` waits for the slot's previous use. A new mbarrier passes that at once, so slots start out empty."""
        spin = "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra retry; }"
        ptx.asm(spin, self.at(kind, count), count // self.stages + int(earlier) & 1)

    def arrive(self, kind: BarrierKind, count: Val, elected: Val | None = None) -> None:
        if elected is None:
            ptx.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", self.at(kind, count))
        else:
            ptx.asm("@$0 mbarrier.arrive.shared::cta.b64 _, [$1];", elected, self.at(kind, count))


def _converting_warps(pipeline: Pipeline) -> int:
    return {TransposedVLayout: v_transpose.WARPS, WidenedLayout: widening.WARPS}.get(type(pipeline.layout), 0)


def _copy_destination(pipeline: Pipeline) -> Pipeline:
    """Where copies write a pipeline's tiles: for a converted one, the end of each stage, with a byte to an element."""
    if not _converting_warps(pipeline):
        return pipeline
    rows, columns = pipeline.shape
    memory = RawMemory(base_of(pipeline.memory) + (pipeline.stage_bytes - rows * columns))
    element = pipeline.element if v_transpose.is_transposed(pipeline) else pipeline.boxes.tensor.element
    return replace(pipeline, memory=memory, layout=SharedLayout.widest_swizzle(columns), element=element)


class Feed:
    """One pipeline as the producer fills it. `tensor_map` is the address of this block's map for it."""

    def __init__(
        self, thread: Thread, pipeline: Pipeline, barriers: Mbarriers, tensor_map: Val, read_once: bool
    ) -> None:
        self.thread, self.pipeline, self.barriers, self.tensor_map = thread, pipeline, barriers, tensor_map
        self.destination, self.converters = _copy_destination(pipeline), _converting_warps(pipeline)
        self.by_tma = tma.can_fill(self.destination)
        self.by_pages = self.by_tma and not pipeline.boxes.evenly_strided
        self.gathered = self.destination.copies_whole_chunks and not self.by_tma
        self.copied = BarrierKind.COPIED if self.converters else BarrierKind.FULL
        self.read_once = read_once and pipeline.boxes.evenly_strided  # sequences may share pages
        self.warp = thread.id // 32
        # Q is pipeline 0, and shares V's warps, whose first tile is needed later than K's.
        self.warps = 2 if self.gathered and not self.converters else 1
        self.first_warp = (pipeline.number + 1) % 2 * self.warps

    @property
    def needs_one_thread(self) -> bool:
        return self.by_tma and not (self.by_pages or self.converters)

    @property
    def registers(self) -> int:
        """What the producer needs for it."""
        if not (self.by_tma or self.gathered):
            return 56
        if self.converters == widening.WARPS or (self.gathered and self.converters):
            return 40
        return 24 if self.needs_one_thread else 32

    @property
    def _map_rows(self) -> RawMemory:
        """After the mbarriers, a word holds the current size of the tensor map's row axis."""
        return RawMemory(self.barriers.end)

    def initialise(self, consumer_warps: int) -> None:
        copiers = 1 if self.by_tma else 32 * self.warps if self.gathered else self.thread.copiers
        arrivals = {BarrierKind.FULL: 32 * self.converters, BarrierKind.EMPTY: consumer_warps, self.copied: copiers}
        self.barriers.initialise(arrivals)
        if self.by_tma and tma.is_resized(self.pipeline):
            self._map_rows.store(constant(0), [constant(self.pipeline.boxes.contig_rows)])

    def issues(self) -> Val:
        """Whether this thread starts the TMA copies."""
        return self.warp.eq(self.first_warp) if self.by_pages else self.thread.id.eq(0)

    def fill(self, count: Val, origin: Sequence[Val], registers: int) -> None:
        """`registers` is how many may hold data, in a copy through them or a conversion."""
        thread, barriers, to = self.thread, self.barriers, self.destination.tile(count)

        def wait_for_stage() -> None:
            """A converted tile's bytes are free as soon as it is converted."""
            barriers.wait(BarrierKind.FULL if self.converters else BarrierKind.EMPTY, count, earlier=True)

        if self.by_tma:
            with when(self.issues()):
                self._start_tma(count, origin, wait_for_stage)
        elif self.gathered:
            with when((self.warp // self.warps).eq(self.first_warp // self.warps)):
                lane = thread.opaque(thread.lane)  # or every address is hoisted, and then spilled
                gathered_rows.copy(to, origin, self.warp % self.warps, self.warps, lane, wait_for_stage)
                ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barriers.at(self.copied, count))
        else:
            BoxCopy(thread, to, origin).run(registers, wait_for_stage)
            self._publish(self.copied, count)
        if self.converters:
            with when((self.warp >= COPYING_WARPS) & (self.warp < COPYING_WARPS + self.converters)):
                self._convert(count, self.warp - COPYING_WARPS, registers)

    def _publish(self, kind: BarrierKind, count: Val) -> None:
        ptx.asm("fence.proxy.async.shared::cta;")  # wgmma reads through the asynchronous proxy
        self.barriers.arrive(kind, count)

    def _convert(self, count: Val, warp: Val, registers: int) -> None:
        source, stage = self.destination.tile(count), self.pipeline.tile(count)
        self.barriers.wait(BarrierKind.COPIED, count)
        self.barriers.wait(BarrierKind.EMPTY, count, earlier=True)
        if v_transpose.is_transposed(self.pipeline):
            v_transpose.transpose(source, stage, warp, self.thread.lane)
        else:
            widening.widen(self.thread, source, stage, warp, registers)
        self._publish(BarrierKind.FULL, count)

    def _start_tma(self, count: Val, origin: Sequence[Val], wait_for_stage: Callable[[], None]) -> None:
        destination, lane = self.destination, self.thread.lane if self.by_pages else constant(0)
        pages, rows = destination.shape[0] // destination.boxes.contig_rows, tma.rows_of_map(destination, origin)
        # The pieces of a page's rows are neighbours in memory, so neighbouring lanes take them if there are enough.
        columns = tma.columns_of(destination)
        across = len(columns) if self.by_pages and pages * len(columns) <= 32 else 1
        first = lane // across % pages * destination.boxes.contig_rows
        coordinates = tma.coordinates_of(destination, origin, first, rows)  # the wait below hides its page-table load
        if tma.is_resized(destination):
            self._resize_map(count, rows, lane)
        wait_for_stage()
        barrier = self.barriers.at(self.copied, count)
        tma.expect_tile(destination, barrier, lane.eq(0))
        with when(lane < pages * across):
            for column in columns[::across]:
                corner = first, lane % across * columns.step + column
                tma.start_copy(destination.tile(count), corner, self.tensor_map, coordinates, barrier, self.read_once)

    def _resize_map(self, count: Val, rows: Val, lane: Val) -> None:
        def sync() -> None:
            if self.by_pages:
                ptx.asm("bar.warp.sync -1;")

        stages = self.pipeline.stages
        with when(self._map_rows.load(constant(0), "i32")[0].ne(rows)):
            for stage in range(stages):  # wait on tiles count - stages .. count - 1 (+ 2 * stages: >= 0)
                self.barriers.wait(self.copied, count + (stages + stage))
            sync()
            with when(lane.eq(0)):
                tma.resize_map(self.tensor_map, rows)
                self._map_rows.store(constant(0), [rows])
            sync()
            tma.acquire_map(self.tensor_map)

    def acquire(self, count: Val) -> None:
        """For the consumers. No thread of the producer waits for a gathered tile, so they run its proxy fence."""
        self.barriers.wait(BarrierKind.FULL, count)
        if self.gathered and not self.converters:
            ptx.asm("fence.proxy.async.shared::cta;")
