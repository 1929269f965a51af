"""Threads of a warp-specialised sm_90a kernel: persistent blocks, mostly one on each multiprocessor.

Warpgroup 0 is the producer. Each slot of a ring has two mbarriers: `full`, on which the producer and its copies
arrive, and `empty`, on which each consumer warp does. A tile that must be turned over has a third, `landed`: its copies
arrive there, and the producer's last warps turn it and arrive on `full`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum

from iree.compiler import ir

from attncc.dialects import launch, tile
from attncc.dialects.core.control import branch, when
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, constant, minimum
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.layouts import RegisterLayout, TurnedLayout
from attncc.passes.gpu.codegen.copies import BoxCopy
from attncc.passes.gpu.codegen.fragments import Fragment, is_fp8
from attncc.passes.gpu.codegen.memory import RawMemory, Ring, SharedTile, Tensor
from attncc.passes.gpu.codegen.target import GpuTarget

from . import dq_mma, epilogue, ptx, tma, v_transpose, wgmma
from .ampere import AmpereThread, base_of

GROUP_THREADS = 128
MAX_GROUPS = 4  # of consumers; more would have too few registers for a step
REGISTER_FILE = 65536
MAX_MULTIPROCESSORS = 144  # of a whole GH100; it bounds the workspace before the device is known
# Beside the rings: room to align them, and for the barriers.
ALIGNMENT_BYTES, BARRIER_BYTES = scheduled.RingOp.ALIGNMENT, 1024


class Signal(IntEnum):
    FULL, EMPTY, LANDED = range(3)


def _producer_registers(rings: Sequence[Ring]) -> int:
    if not all(map(tma.can_fill, rings)):
        return 56
    if any(map(v_transpose.is_turned, rings)):
        return 32  # any more would leave three consumers too few
    return 24 if all(ring.boxes.in_one_run for ring in rings) else 40


def _is_looped(ring: scheduled.RingOp) -> bool:
    return any(user.parent.name != tile.GridOp.NAME for user in ring.result.users)


class HopperThread(AmpereThread):
    def __init__(self, target: GpuTarget, kernel: tile.KernelOp) -> None:
        super().__init__(target, kernel)
        self.groups = self.tiling.warps // 4  # of consumers
        whole = 1 <= self.groups <= MAX_GROUPS and self.tiling.rows == 16 * self.tiling.warps == 64 * self.groups
        kernel.require(whole, f"needs 1 to {MAX_GROUPS} whole warpgroups, of 64 rows each")
        self.threads, self.copiers = (1 + self.groups) * GROUP_THREADS, GROUP_THREADS
        rings = scheduled.RingOp.all_in(kernel.body)
        for ring in (ring for ring in rings if isinstance(ring.shared_layout, TurnedLayout)):
            ring.require(ring.result.shape[1] % v_transpose.ROWS == 0, f"turns {v_transpose.ROWS} rows at a time")
        self.ring_count, self.most_slots = len(rings), max(ring.slots for ring in rings)
        # A program's own rows, and with few queries its keys too, should not push shared tiles out of L2.
        self.read_once = {n for n, ring in enumerate(rings) if self.tiling.splits_keys or not _is_looped(ring)}
        self.takes_turns = bool(scheduled.TakeTurnOp.all_in(kernel.body))
        self.pool_at = self.shared_bytes
        barriers_at = self.pool_at + target.scratch_bytes(self.tiling, self.operand)
        self.shared_bytes = barriers_at + ALIGNMENT_BYTES + BARRIER_BYTES
        self._shared = RawMemory(self.shared_base() + (ALIGNMENT_BYTES - 1) & -ALIGNMENT_BYTES)
        self.barriers = self.shared_base() + barriers_at
        # The shuffle shows ptxas that a whole warp agrees, so that what follows from it can use uniform registers.
        self.warp = ptx.asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", self.warp, gives=["i32"])[0] - 4
        self.workspace = RawMemory.of(launch.BufferOp.build(None, written=True), "i64").base

    def describe_launch(self, programs: Val) -> None:
        resident = self.tiling.resident
        blocks = minimum(tile.ArgumentOp.build("processors", "i32"), MAX_MULTIPROCESSORS) * resident
        workspace = self.workspace_bytes + (MAX_MULTIPROCESSORS * resident * self.ring_count + 1) * tma.MAP_BYTES
        # The blocks on each multiprocessor fix the registers at entry, without which setmaxnreg is ignored.
        attribute = ir.IntegerAttr.get(parse_type("i32"), resident)
        self._launch(minimum(programs, blocks), workspace, **{"nvvm.minctasm": attribute})

    def roles(self, rings: Sequence[Ring], producer: Callable[[], None], consumer: Callable[[], None]) -> None:
        mapped = [ring for ring in rings if tma.can_fill(ring)]
        self._set_up(rings, mapped)
        alone = len(mapped) == len(rings)  # TMA needs one thread; copies by hand need them all
        turns = any(map(v_transpose.is_turned, rings))
        producing = _producer_registers(rings)
        at_entry = REGISTER_FILE // (self.threads * self.tiling.resident) // 8 * 8
        consuming = (at_entry * (1 + self.groups) - producing) // self.groups // 8 * 8
        trades = self.groups * self.tiling.resident > 1

        def produce() -> list[Val]:
            if trades:
                ptx.asm(f"setmaxnreg.dec.sync.aligned.u32 {producing};")
            with when(self.id.eq(0) | self._turns() if alone and turns else self.id < (1 if alone else GROUP_THREADS)):
                for ring in mapped:
                    tma.acquire_map(self._map(ring))
                producer()
            return []

        def consume() -> list[Val]:
            if trades:
                ptx.asm(f"setmaxnreg.inc.sync.aligned.u32 {consuming};")
            if self.takes_turns:
                with when(self.warp >= 4 * (self.groups - 1)):
                    self.pass_turn()
            consumer()
            if self.tiling.adds_dq and self.tiling.warp_room:
                ptx.asm("cp.async.bulk.wait_group 0;")
            return []

        branch(self.warp < 0, produce, consume)

    def _set_up(self, rings: Sequence[Ring], mapped: Sequence[Ring]) -> None:
        for n, ring in enumerate(mapped):
            with when(self.warp.eq(n % self.tiling.warps)):
                tma.draft_map(v_transpose.landing_of(ring), base_of(ring.memory), self.lane)  # the ring is idle
        with when(self.id.eq(0)):
            for ring in rings:
                arrivals = {Signal.FULL: 32 * v_transpose.WARPS, Signal.EMPTY: self.tiling.warps}
                arrivals[self._copied(ring)] = 1 if ring in mapped else GROUP_THREADS
                for slot in map(constant, range(ring.slots)):
                    for signal, count in arrivals.items():
                        ptx.asm(f"mbarrier.init.shared::cta.b64 [$0], {count};", self._barrier(ring, slot, signal))
                if ring in mapped and tma.is_resized(ring):
                    RawMemory(self._map_rows_at(ring)).store(constant(0), [constant(ring.boxes.run)])
            ptx.asm("fence.mbarrier_init.release.cluster;")
        self.await_earlier_kernels()
        for n, ring in enumerate(mapped):
            with when(self.warp.eq(n % self.tiling.warps)):
                tma.publish_map(base_of(ring.memory), self._map(ring))
                ptx.asm("fence.proxy.async.shared::cta;")
        self.barrier()

    def _map(self, ring: Ring) -> Val:
        """Tensor maps follow the workspace's tensors."""
        maps = self.workspace + self.workspace_bytes + (tma.MAP_BYTES - 1) & -tma.MAP_BYTES
        return maps + ((self.block * self.ring_count + ring.number) * tma.MAP_BYTES).to("i64")

    def _barrier(self, ring: Ring, count: Val, signal: Signal) -> Val:
        return self.barriers + count % ring.slots * 8 + (ring.number * len(Signal) + signal) * self.most_slots * 8

    def _wait(self, ring: Ring, count: Val, signal: Signal) -> None:
        """A fresh barrier passes a wait for the phase before its first, so every slot starts out empty."""
        spin = "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra retry; }"
        ptx.asm(spin, self._barrier(ring, count, signal), count // ring.slots + int(signal == Signal.EMPTY) & 1)

    def _publish(self, ring: Ring, count: Val, signal: Signal) -> None:
        ptx.asm("fence.proxy.async.shared::cta;")  # wgmma reads through the asynchronous proxy
        ptx.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", self._barrier(ring, count, signal))

    def _copied(self, ring: Ring) -> Signal:
        return Signal.LANDED if v_transpose.is_turned(ring) else Signal.FULL

    def _turns(self) -> Val:
        """Not the first warp, which so can start copies ahead of these."""
        return self.warp >= -v_transpose.WARPS

    def fill(self, ring: Ring, count: Val, origin: Sequence[Val]) -> None:
        landing, copied = v_transpose.landing_of(ring).tile(count), self._copied(ring)
        if tma.can_fill(ring):
            with when(self.id.eq(0)):
                rows = tma.rows_of_map(ring, origin)
                runs = tma.coordinates_of(ring, origin, rows)  # before the wait, which hides the reads that it may take
                if tma.is_resized(ring):
                    self._fit_map(ring, count, rows)
                self._wait(ring, count, Signal.EMPTY)
                barrier, once = (
                    self._barrier(ring, count, copied),
                    ring.number in self.read_once and ring.boxes.in_one_run,
                )
                tma.start_copy(landing.ring, self._map(ring), landing.slot, runs, barrier, read_once=once)
        else:
            registers = 64 if self.groups == 1 else 16
            BoxCopy(self, landing, origin).run(registers, lambda: self._wait(ring, count, Signal.EMPTY))
            self._publish(ring, count, copied)
        if v_transpose.is_turned(ring):
            with when(self._turns()):
                self._wait(ring, count, Signal.LANDED)
                v_transpose.turn(ring.tile(count), self.warp + v_transpose.WARPS, self.lane)
                self._publish(ring, count, Signal.FULL)

    def _map_rows_at(self, ring: Ring) -> Val:
        """Behind the barriers, a word for each ring says how long its map's axis of rows is."""
        return self.barriers + (self.ring_count * len(Signal) * self.most_slots * 8 + ring.number * 4)

    def _fit_map(self, ring: Ring, count: Val, rows: Val) -> None:
        word = RawMemory(self._map_rows_at(ring))
        with when(word.load(constant(0), "i32")[0].ne(rows)):
            for slot in range(ring.slots):  # the last tile of each. Adding two rounds keeps the parity, and the sign
                self._wait(ring, count + (ring.slots + slot), self._copied(ring))
            tma.resize_map(self._map(ring), rows)
            word.store(constant(0), [rows])

    def acquire(self, ring: Ring, count: Val) -> None:
        self._wait(ring, count, Signal.FULL)

    def release(self, ring: Ring, count: Val, read_by_threads: bool) -> None:
        if read_by_threads:  # without the fence, the next TMA write can overtake those reads
            ptx.asm("fence.proxy.async.shared::cta; bar.warp.sync -1;")
        arrive = "@$0 mbarrier.arrive.shared::cta.b64 _, [$1];"
        ptx.asm(arrive, self.lane.eq(0), self._barrier(ring, count, Signal.EMPTY))

    def narrow_fp8(self, values: Sequence[Val], element: str) -> Val:
        pair = f"cvt.rn.satfinite.{ptx.type_name(element)}x2.f32"
        text = f"{{ .reg .b16 low, high; {pair} low, $2, $1; {pair} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
        return ptx.asm(text, *values, gives=["i32"], pure=True)[0]

    def matmul(
        self, op: tile.ProductOp, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
    ) -> Fragment:
        op.require(isinstance(op, scheduled.StartMatmulOp), "must be split into start and wait by pipeline-matmuls")
        if op.across_rows:
            assert isinstance(lhs, Fragment)
            return dq_mma.start(self, op, lhs, rhs, self.shared_base() + self.pool_at)
        if addend is not None and is_fp8(op.lhs.element):
            return wgmma.add_in_parts(op, lhs, rhs, addend, self.warp // 4)
        return wgmma.start(op, lhs, rhs, addend, self.warp // 4)

    def wait_matmul(self, started: Fragment, pending: int) -> Fragment:
        return wgmma.wait(started, pending)

    def add_product(self, tensor: Tensor, origin: Sequence[Val], part: Fragment, shape: tuple[int, ...]) -> None:
        dq_mma.add(self, tensor, origin, part, shape, self._room())

    def _room(self) -> Val:
        return self.shared_base() + self.warp * self.tiling.warp_room + (self.pool_at + dq_mma.pool_bytes(self.tiling))

    def for_storing(self, values: Fragment, like: Val) -> tuple[RegisterLayout, Fragment]:
        if not self.tiling.warp_room or not epilogue.suits(like):
            return super().for_storing(values, like)
        if self.tiling.adds_dq:
            dq_mma.wait_for_room()
        return epilogue.in_lines(values, self._room(), self.pinned(self.lane), self.tiling.warps)

    def take_turn(self) -> None:
        """Named barrier 1 + g joins consumer group g with the one before it."""
        ptx.asm(f"bar.sync $0, {2 * GROUP_THREADS};", self.warp // 4 + 1)

    def pass_turn(self) -> None:
        ptx.asm(f"bar.arrive $0, {2 * GROUP_THREADS};", (self.warp // 4 + 1) % self.groups + 1)
