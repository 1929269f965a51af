"""Tensor maps, and the TMA copies that they describe (PTX ISA, "Tensors"; the limits are cuTensorMapEncodeTiled's)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from attncc.simulator.faults import Fault, Kind, require
from attncc.simulator.ordering import Via
from attncc.simulator.program import Step
from attncc.simulator.shared_memory import check_aligned
from attncc.simulator.warp import WarpState
from attncc.testing.scalar_ops import Array

from .ptx import Getter, Instruction, elements, instruction, split
from .ptx_sync import each_lane, mbarrier_at

MAP_BYTES = 128
# The real encoding is not documented. This one only has to fit, and to start from zeros.
_MAP = np.dtype(
    {
        "names": [
            "global_address", "global_stride", "global_dim", "box_dim", "element_stride", "rank", "elemtype",
            "swizzle_mode", "interleave_layout", "fill_mode",
        ],
        "formats": ["i8", "5i8", "5u4", "5u4", "5u4", "u4", "u4", "u4", "u4", "u4"],
    }
)  # fmt: skip
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2)  # u8 u16 u32 s32 u64 s64 f16 f32 f32.ftz f64 bf16
_SWIZZLE_BYTES = (16, 32, 64, 128)  # a span of 16 bytes changes nothing
_CHUNK = 16


def swizzle(addresses: Array, span: int) -> Array:
    """Which 16 bytes of a span are used depends on the address's 128-byte line."""
    return addresses ^ (addresses >> 7 & span // _CHUNK - 1) << 4


def _read_map(state: WarpState, shared: bool, address: int, thread: int) -> Array:
    block, threads = state.block, np.full(MAP_BYTES // _CHUNK, thread)
    check_aligned(np.array([address]), 128 if shared else 64, threads[:1], "the tensor map's address")
    addresses = address + np.arange(0, MAP_BYTES, _CHUNK)
    if shared:
        return block.shared.read(addresses, _CHUNK, threads).ravel()
    return block.launch.memory.read(addresses, _CHUNK, threads, block.number).ravel()


def _write_map(state: WarpState, shared: bool, address: int, thread: int, data: Array) -> None:
    block, threads = state.block, np.full(MAP_BYTES // _CHUNK, thread)
    check_aligned(np.array([address]), 128, threads[:1], "the tensor map's address")
    addresses, rows = address + np.arange(0, MAP_BYTES, _CHUNK), data.reshape(-1, _CHUNK)
    if shared:
        block.shared.write(addresses, rows, threads)
    else:
        block.launch.memory.write(addresses, rows, threads, block.number)
        block.maps_written[address], block.maps_acquired[address] = block.clocks.stamp(thread // 32), []


@instruction(rf"tensormap\.replace\.tile\.({'|'.join(_MAP.fields or ())})\.(global|shared::cta)\.b1024\.(b32|b64)", 90)
def _replace(ins: Instruction, name: str, space: str, type: str) -> Step:
    field, shared = _MAP[name], space != "global"
    require(field.base.itemsize == int(type[1:]) // 8, f"{name} is not a .{type}")
    where, *ordinal, value = ins.takes(3 if field.shape else 2)
    position = tuple(map(ins.number, ordinal))
    require(all(0 <= axis < 5 for axis in position), "a tensor map has axes 0 to 4")
    if name in ("elemtype", "swizzle_mode", "interleave_layout", "fill_mode"):
        ins.number(value)
    addresses, values = ins.address(where), ins.read(value, "s64" if type == "b64" else "u32")

    def replace(state: WarpState) -> None:
        for thread, address, value in each_lane(state, addresses(state), values(state)):
            data = _read_map(state, shared, address, thread)
            data.view(_MAP)[name][0, *position] = value
            _write_map(state, shared, address, thread, data)

    return replace


@instruction(
    r"tensormap\.cp_fenceproxy\.global\.shared::cta\.tensormap::generic\.release\.(?:cta|gpu|sys)\.sync\.aligned", 90
)
def _publish(ins: Instruction) -> Step:
    target, source, size = ins.takes(3)
    require(ins.number(size) == MAP_BYTES, "the size must be 128")
    getters = ins.address(target), ins.address(source)

    def publish(state: WarpState) -> None:
        lanes = state.lanes
        targets, sources = (lanes.uniform(lanes.spread(get(state)), "the address").tolist() for get in getters)
        for threads, target, source in zip(lanes.threads.reshape(-1, 32), targets, sources, strict=True):
            check_aligned(np.array([source]), MAP_BYTES, threads[0], "the tensor map's address")
            words = state.block.shared.read(source + np.arange(0, MAP_BYTES, 4), 4, threads)  # the whole warp copies
            _write_map(state, False, target, int(threads[0]), words)

    return publish


@instruction(r"fence\.proxy\.tensormap::generic\.release\.(?:cta|gpu|sys)", since=90)
def _release(ins: Instruction) -> list[Step]:
    return []


@instruction(r"fence\.proxy\.tensormap::generic\.acquire\.(?:cta|gpu|sys)", since=90)
def _acquire(ins: Instruction) -> Step:
    where, size = ins.takes(2)
    require(ins.number(size) == MAP_BYTES, "the size must be 128")
    addresses = ins.address(where)

    def acquire(state: WarpState) -> None:
        block = state.block
        for (warp, address), thread in {(t // 32, at): t for t, at in each_lane(state, addresses(state))}.items():
            _read_map(state, False, address, thread)
            if address not in block.maps_written or block.clocks.follows(warp, block.maps_written[address]):
                block.maps_acquired.setdefault(address, []).append(block.clocks.stamp(warp))

    return acquire


class _Box(NamedTuple):
    """One copy, in chunks of 16 bytes."""

    shared: Array
    source: Array  # global addresses
    inside: Array  # how many of the chunk's bytes lie inside the tensor


def _checked_map(state: WarpState, address: int, thread: int, rank: int) -> Array:
    block = state.block
    (fields,) = _read_map(state, False, address, thread).view(_MAP)
    if not any(block.clocks.follows(thread // 32, stamp) for stamp in block.maps_acquired.get(address, ())):
        message = "no fence.proxy.tensormap::generic.acquire lies between the tensor map's last write and this copy"
        raise Fault(Kind.MISSING_FENCE, message, thread)
    require(fields["rank"] + 1 == rank, f"the tensor map's rank field is {fields['rank']}; {rank}d needs {rank - 1}")
    sizes, box, strides = fields["global_dim"][:rank], fields["box_dim"][:rank], fields["global_stride"][: rank - 1]
    plain = fields["interleave_layout"] == fields["fill_mode"] == 0 and (fields["element_stride"][:rank] == 1).all()
    require(plain, "a tensor map that interleaves, fills with NaN or has element strides other than 1", Kind.UNMODELLED)
    known = fields["elemtype"] < len(_ELEMENT_BYTES) and fields["swizzle_mode"] < len(_SWIZZLE_BYTES)
    require(known, "this tensor map's elemtype or swizzle_mode", Kind.UNMODELLED)
    require(sizes.all(), f"the tensor map's sizes are {sizes}; none may be 0")
    require(((box > 0) & (box <= 256)).all(), f"the tensor map's box is {box}; its sizes must be from 1 to 256")
    require(((strides >= 0) & (strides < 2**40)).all(), f"the tensor map's strides {strides} must be in [0, 2**40)")
    check_aligned(strides, _CHUNK, thread, "the tensor map's stride")
    check_aligned(np.array([fields["global_address"]]), _CHUNK, thread, "the tensor's address")
    return fields


def _box(state: WarpState, thread: int, shared: int, map_address: int, corner: list[int]) -> _Box:
    fields = _checked_map(state, map_address, thread, len(corner))
    itemsize, span = _ELEMENT_BYTES[fields["elemtype"]], _SWIZZLE_BYTES[fields["swizzle_mode"]]
    sizes, box = fields["global_dim"].tolist(), fields["box_dim"].tolist()
    row = box[0] * itemsize
    require(row % _CHUNK == 0, f"a row of the box has {row} bytes; it must have a multiple of 16")
    if span > _CHUNK:
        require(row <= span, f"a row of the box has {row} bytes, more than the swizzle's {span}")
        require(row == span, f"a box whose rows have {row} bytes under a swizzle of {span}", Kind.UNMODELLED)
    check_aligned(np.array([shared]), 128, thread, "the box's shared address")
    check_aligned(np.array([corner[0] * itemsize]), _CHUNK, thread, "the box's offset in its row")
    offsets = corner[0] * itemsize + np.arange(0, row, _CHUNK)
    inside = np.clip(sizes[0] * itemsize - offsets, 0, _CHUNK) * (offsets >= 0)
    for axis in range(1, len(corner)):
        index = corner[axis] + np.arange(box[axis])[:, None]
        offsets = (index * fields["global_stride"][axis - 1] + offsets).ravel()
        inside = (((index >= 0) & (index < sizes[axis])) * inside).ravel()
    return _Box(swizzle(shared + _CHUNK * np.arange(len(offsets)), span), fields["global_address"] + offsets, inside)


def _tensor_operand(ins: Instruction, text: str, rank: str) -> tuple[Getter, Getter]:
    """`[map, {x, y}]`: the map's address and the corner, for each active lane."""
    parts = split(text[1:-1])
    require(len(parts) == 2 and len(elements(parts[1])) == int(rank), f"{text} is not a map and {rank} coordinates")
    corner = ins.read_vector(parts[1], "s32", int(rank))
    return ins.address(f"[{parts[0]}]"), lambda state: corner(state)[state.lanes.index]


@instruction(
    r"cp\.async\.bulk\.tensor\.([1-5])d\.shared::(?:cluster|cta)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
    r"(\.L2::cache_hint)?",
    since=90,
)
def _load(ins: Instruction, rank: str, hint: str) -> Step:
    target, tensor, signal, *_ = ins.takes(4 if hint else 3)
    getters = ins.address(signal), ins.address(target), *_tensor_operand(ins, tensor, rank)

    def load(state: WarpState) -> None:
        block, operands = state.block, (get(state).tolist() for get in getters)
        for thread, signal, *where in zip(state.lanes.threads.tolist(), *operands, strict=True):
            mbarrier, box = mbarrier_at(state, signal, thread), _box(state, thread, *where)
            require(mbarrier.fenced, "no fence.mbarrier_init follows the mbarrier's init", Kind.MISSING_FENCE)
            data, threads = np.zeros((len(box.shared), _CHUNK), np.uint8), np.full(len(box.shared), thread)
            for size in set(box.inside.tolist()) - {0}:
                chosen = box.inside == size
                data[chosen, :size] = block.launch.memory.read(box.source[chosen], size, threads[chosen], block.number)
            block.shared.write(box.shared, data, threads, Via.TMA, mbarrier.number)
            mbarrier.last_copy = mbarrier.phase + 1
            mbarrier.expect(-data.size)

    return load


@instruction(r"cp\.async\.bulk\.tensor\.([1-5])d\.global\.shared::cta(?:\.tile)?\.bulk_group", since=90)
def _store(ins: Instruction, rank: str) -> Step:
    tensor, source = ins.takes(2)
    getters = ins.address(source), *_tensor_operand(ins, tensor, rank)

    def store(state: WarpState) -> None:
        block, operands = state.block, (get(state).tolist() for get in getters)
        for thread, *where in zip(state.lanes.threads.tolist(), *operands, strict=True):
            require(min(where[-1]) >= 0, "the corner of a box that is stored may not be negative")
            box = _box(state, thread, *where)
            for size in set(box.inside.tolist()) - {0}:
                chosen = box.inside == size
                threads = np.full(chosen.sum(), thread)
                data = block.shared.read(box.shared[chosen], _CHUNK, threads, Via.BULK_STORE)
                block.launch.memory.write(box.source[chosen], data[:, :size], threads, block.number)

    return store
