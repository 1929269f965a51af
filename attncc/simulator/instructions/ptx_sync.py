"""PTX barriers, mbarriers and fences."""

from collections.abc import Iterator

import numpy as np

from attncc.simulator.faults import Fault, Kind, require
from attncc.simulator.ordering import Mbarrier, Via
from attncc.simulator.program import Step
from attncc.simulator.warp import Blocked, WarpState
from attncc.testing.scalar_ops import Array

from .ptx import SHARED, Instruction, instruction
from .ptx_scalar import require_full_mask
from .threads import leave_barrier


@instruction(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)(?:\.aligned)?")
def _barrier(ins: Instruction, mode: str) -> list[Step]:
    number, *count = (ins.read(operand, "u32") for operand in (ins.takes(1, 2) if mode == "sync" else ins.takes(2)))

    def arrive(state: WarpState) -> None:
        lanes, block = state.lanes, state.block
        numbers = lanes.uniform(number(state), "the barrier's number").tolist()
        counts = lanes.uniform(count[0](state), "the count").tolist() if count else [32 * block.warps] * len(numbers)
        for warp, barrier, threads in zip(lanes.warps.tolist(), numbers, counts, strict=True):
            require(barrier < 16, f"there is no barrier {barrier}; a block has 16")
            require(threads and threads % 32 == 0, f"the count is {threads}; it must be a positive multiple of 32")
            block.barriers.arrive(warp, barrier, threads // 32)

    return [arrive, leave_barrier] if mode == "sync" else [arrive]


@instruction(r"bar\.warp\.sync")
def _warp_barrier(ins: Instruction) -> Step:
    require_full_mask(ins, *ins.takes(1))

    def sync(state: WarpState) -> None:
        state.lanes.require_whole_warps()
        state.block.clocks.sync_lanes(state.lanes.warps)

    return sync


@instruction(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32", since=90)
def _set_registers(ins: Instruction, direction: str) -> Step:
    """A block starts with its share of a multiprocessor's registers, and never gets more."""
    count = ins.number(*ins.takes(1))
    require(count in range(24, 257, 8), f"the count is {count}; it must be a multiple of 8 from 24 to 256")

    def change(state: WarpState) -> Blocked | None:
        block, warps = state.block, state.lanes.warps
        state.lanes.require_whole_warps()
        extra = count - block.register_limits[warps]
        require((extra >= 0 if direction == "inc" else extra <= 0).all(), f"the warp has {count - extra[0]} registers")
        if block.register_limits.sum() + extra.sum() > block.register_pool:
            return Blocked(warps, "the other warps have not released enough registers")
        block.register_limits[warps] = count
        return None

    return change


def mbarrier_at(state: WarpState, address: int, thread: int) -> Mbarrier:
    if (mbarrier := state.block.mbarriers.get(address)) is None:
        raise Fault(Kind.UNWRITTEN, f"no mbarrier has been initialised at shared address {address:#x}", thread)
    mbarrier.check_visible(thread, thread // 32)
    return mbarrier


def each_lane(state: WarpState, addresses: Array, *values: Array) -> Iterator[tuple[int, ...]]:
    """The thread, its address and its values, for each active lane."""
    lanes = state.lanes
    return zip(lanes.threads.tolist(), addresses.tolist(), *(x[lanes.index].tolist() for x in values), strict=True)


@instruction(rf"mbarrier\.init\.{SHARED}\.b64")
def _initialise(ins: Instruction) -> Step:
    where, how_many = ins.takes(2)
    addresses, counts = ins.address(where), ins.read(how_many, "u32")

    def initialise(state: WarpState) -> None:
        block = state.block
        for thread, address, count in each_lane(state, addresses(state), counts(state)):
            block.shared.reserve(address, thread)
            block.mbarriers[address] = Mbarrier(block.clocks, len(block.mbarriers), count, thread // 32)

    return initialise


@instruction(rf"mbarrier\.arrive()(?:\.release)?(?:\.cta)?\.{SHARED}\.b64")
@instruction(rf"mbarrier\.arrive(\.expect_tx)(?:\.release)?(?:\.cta)?\.{SHARED}\.b64", since=90)
def _arrive(ins: Instruction, expects: str) -> Step:
    """The state that it returns is not modelled: only waits by parity are."""
    _, where, *amount = ins.takes(3) if expects else ins.takes(2, 3)
    addresses, amounts = ins.address(where), ins.read(amount[0] if amount else "1", "u32")

    def arrive(state: WarpState) -> None:
        for thread, address, amount in each_lane(state, addresses(state), amounts(state)):
            mbarrier = mbarrier_at(state, address, thread)
            if expects:
                mbarrier.expect(amount)
            mbarrier.arrive(thread // 32, 1 if expects else amount)

    return arrive


@instruction(rf"cp\.async\.mbarrier\.arrive\.noinc\.{SHARED}\.b64")
def _arrive_after_copies(ins: Instruction) -> Step:
    """Each thread arrives once its earlier cp.async copies are done. Only those are ordered before the phase's end."""
    addresses = ins.address(*ins.takes(1))

    def arrive(state: WarpState) -> None:
        clocks = state.block.clocks
        for thread, address in each_lane(state, addresses(state)):
            mbarrier = mbarrier_at(state, address, thread)
            mbarrier.arrive_for(clocks.agent(Via.CP_ASYNC, thread // 32))
        clocks.advance(Via.CP_ASYNC, state.lanes.warps)

    return arrive


@instruction(rf"spin\.mbarrier\.test_wait\.parity(?:\.acquire)?(?:\.cta)?\.{SHARED}\.b64")
@instruction(rf"spin\.mbarrier\.try_wait\.parity(?:\.acquire)?(?:\.cta)?\.{SHARED}\.b64", since=90)
def _wait(ins: Instruction) -> Step:
    done, where, which, *_time_limit = ins.takes(3, 4)
    put, addresses, parities = ins.write(done, "pred"), ins.address(where), ins.read(which, "u32")

    def wait(state: WarpState) -> Blocked | None:
        waits = {(each[0] // 32, *each[1:]): each[0] for each in each_lane(state, addresses(state), parities(state))}
        mbarriers, delays = [], {}
        for (warp, address, parity), thread in waits.items():
            require(parity < 2, f"the parity is {parity}; it must be 0 or 1")
            mbarriers.append((warp, mbarrier := mbarrier_at(state, address, thread)))
            if mbarrier.phase % 2 == parity:
                delays[warp] = f"waits for mbarrier {address:#x}, {mbarrier}"
        if delays:
            return Blocked(list(delays), next(iter(delays.values())))
        for warp, mbarrier in mbarriers:
            state.block.clocks.acquire(warp, mbarrier.completed)
        put(state, np.ones(ins.program.width, np.bool_))
        return None

    return wait


@instruction(r"fence\.mbarrier_init\.release\.cluster", since=90)
def _fence_mbarriers(ins: Instruction) -> Step:
    def fence(state: WarpState) -> None:
        clocks, warps = state.block.clocks, state.lanes.warps
        for mbarrier in state.block.mbarriers.values():
            mbarrier.fenced = mbarrier.fenced or any(clocks.follows(warp, mbarrier.initialised) for warp in warps)

    return fence


@instruction(r"fence\.proxy\.async(?:\.shared::(?:cta|cluster))?", since=90)
def _fence_proxy(ins: Instruction) -> list[Step]:
    return [_fence_mbarriers(ins), lambda state: state.block.clocks.fence_proxy(state.lanes.warps)]


@instruction(r"griddepcontrol\.launch_dependents", since=90)
def _start_early(ins: Instruction) -> Step:
    """Launches are serial here. On a device, a kernel that lets the next start early also starts early itself."""
    return lambda state: state.block.launch.memory.early_threads.update(state.lanes.threads.tolist())


@instruction(r"griddepcontrol\.wait", since=90)
def _await_earlier_kernels(ins: Instruction) -> Step:
    return lambda state: state.block.launch.memory.early_threads.difference_update(state.lanes.threads.tolist())


@instruction(
    r"fence(?:\.sc|\.acq_rel)?\.(?:cta|gpu|sys)|membar\.(?:cta|gl|sys)|prefetch(?:\.global)?\.(?:L2|tensormap)"
)
def _no_effect(ins: Instruction) -> list[Step]:
    """No fence orders two warps without a barrier, and a prefetch changes only the time."""
    return []
