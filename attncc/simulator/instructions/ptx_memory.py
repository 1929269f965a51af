"""PTX loads, stores and cp.async."""

import numpy as np

from attncc.simulator.faults import require
from attncc.simulator.ordering import Via
from attncc.simulator.program import LaneSpec, Step
from attncc.simulator.shared_memory import check_aligned
from attncc.simulator.warp import WarpState

from .memory import load, store
from .ptx import SHARED, TYPES, Instruction, elements, instruction

_HINTS = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::\d+B))*"
_ORDER = r"(?:\.volatile|\.(?:acquire|release)\.gpu)?"  # blocks run one after another, so it changes nothing
_ACCESS = rf"{_ORDER}\.(global|{SHARED}){_HINTS}(?:\.v([24]))?\.([bsu](?:8|16|32|64)|f32|f64)"


def _register_type(ins: Instruction, operand: str, type: str) -> str:
    """An integer may travel in a register that is wider than it."""
    register = ins.names.get(elements(operand)[0])
    wider = register and register.spec.bytes > TYPES[type].itemsize and type[0] != "f"
    return f"{type[0]}{8 * register.spec.bytes}" if register and wider else type


@instruction(f"ld{_ACCESS}")
def _load(ins: Instruction, space: str, count: str, type: str) -> Step:
    target, source = ins.takes(2)
    spec, held, address = (
        LaneSpec(TYPES[type], (int(count or 1),)),
        _register_type(ins, target, type),
        ins.address(source),
    )
    put = ins.write_vector(target, held, *spec.shape)
    return lambda state: put(
        state, load(state, space != "global", address(state), spec, spec.bytes).astype(TYPES[held])
    )


@instruction(f"st{_ACCESS}")
def _store(ins: Instruction, space: str, count: str, type: str) -> Step:
    target, source = ins.takes(2)
    spec, address = LaneSpec(TYPES[type], (int(count or 1),)), ins.address(target)
    get = ins.read_vector(source, _register_type(ins, source, type), *spec.shape)
    return lambda state: store(state, space != "global", address(state), get(state).astype(spec.dtype), spec.bytes)


@instruction(rf"cp\.async\.(ca|cg)\.{SHARED}\.global(?:\.L2::\d+B)?")
def _copy(ins: Instruction, cache: str) -> Step:
    target, source, size_operand, *rest = ins.takes(3, 4)
    target_address, source_address, size = ins.address(target), ins.address(source), ins.number(size_operand)
    require(size == 16 or (cache == "ca" and size in (4, 8)), f"cp.async.{cache} cannot copy {size} bytes")
    ignores = bool(rest) and rest[0] in ins.names and ins.names[rest[0]].spec.dtype == np.bool_
    limit = ins.read(rest[0] if rest else size_operand, "pred" if ignores else "u32")

    def copy(state: WarpState) -> None:
        block, threads, addresses = state.block, state.lanes.threads, source_address(state)
        sizes = limit(state)[state.lanes.index]
        sizes = np.where(sizes, 0, size) if ignores else sizes
        require(sizes.max() <= size, f"the source size {sizes.max()} is more than the {size} bytes that are copied")
        check_aligned(addresses, size, threads, "global address")
        data = np.zeros((len(threads), size), np.uint8)
        for count in set(sizes.tolist()) - {0}:
            chosen = sizes == count
            data[chosen, :count] = block.launch.memory.read(addresses[chosen], count, threads[chosen], block.number)
        block.store(state.step, True, target_address(state), data, size, threads, Via.CP_ASYNC)

    return copy


@instruction(r"red\.global\.add()\.(f32|u64)")
@instruction(r"red\.global\.add\.v([24])\.(f32)", since=90)
def _add(ins: Instruction, width: str, type: str) -> Step:
    (target, source), count = ins.takes(2), int(width or 1)
    address, get = ins.address(target), ins.read_vector(source, type, count)
    size = TYPES[type].itemsize

    def add(state: WarpState) -> None:
        threads, addresses = state.lanes.threads, address(state)
        check_aligned(addresses, size * count, threads, "global address")
        places = (addresses[:, None] + size * np.arange(count)).ravel()
        state.block.launch.memory.atomic(np.add, places, get(state)[state.lanes.index].ravel(), threads.repeat(count))

    return add


@instruction(r"cp\.(reduce)\.async\.bulk\.global\.shared::cta\.bulk_group\.add\.f32", since=90)
@instruction(r"cp\.()async\.bulk\.global\.shared::cta\.bulk_group", since=90)
def _write_in_bulk(ins: Instruction, adds: str) -> Step:
    target, source, size = ins.takes(3)
    targets, sources, offsets = ins.address(target), ins.address(source), np.arange(0, ins.number(size), 4)
    require(len(offsets) % 4 == 0, f"the size is {size}; it must be a multiple of 16")

    def add(state: WarpState) -> None:
        for thread, to, start in zip(state.lanes.threads, targets(state), sources(state), strict=True):
            threads = np.full(len(offsets), thread)
            check_aligned(np.array([to, start]), 16, threads[:2], "the address")
            terms = state.block.shared.read(start + offsets[::4], 16, threads[::4], Via.BULK_STORE)
            if adds:
                state.block.launch.memory.atomic(np.add, to + offsets, terms.view(np.float32).ravel(), threads)
            else:
                state.block.launch.memory.write(to + offsets[::4], terms, threads[::4], state.block.number)

    return add


_QUEUES = {"cp.async": Via.CP_ASYNC, "cp.async.bulk": Via.BULK_STORE}


@instruction(r"(cp\.async)\.commit_group")
@instruction(r"(cp\.async\.bulk)\.commit_group", since=90)
def _commit(ins: Instruction, queue: str) -> Step:
    return lambda state: state.block.clocks.commit(_QUEUES[queue], state.lanes.warps)


@instruction(r"(cp\.async)\.wait_group")
@instruction(r"(cp\.async\.bulk)\.wait_group(?:\.read)?", since=90)
def _wait(ins: Instruction, queue: str) -> Step:
    pending = ins.number(*ins.takes(1))
    return lambda state: state.block.clocks.wait(_QUEUES[queue], state.lanes.warps, pending)


@instruction(r"cp\.async\.wait_all")
def _wait_for_all(ins: Instruction) -> Step:
    def wait(state: WarpState) -> None:
        state.block.clocks.commit(Via.CP_ASYNC, state.lanes.warps)
        state.block.clocks.wait(Via.CP_ASYNC, state.lanes.warps, 0)

    return wait
