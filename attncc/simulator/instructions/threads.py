"""Thread and block indices, barriers, shuffles and subgroup reductions."""

import re

import numpy as np
from iree.compiler import ir

from attncc.simulator.faults import Fault, Kind, require
from attncc.simulator.program import DecodedProgram, op
from attncc.simulator.shared_memory import first
from attncc.simulator.warp import Blocked, Lanes, WarpState
from attncc.testing.scalar_ops import Array, Function


def enum_of(attribute: ir.Attribute) -> str:
    """The `xor` of `#gpu.shuffle_mode<xor>`."""
    return re.findall(r"\w+", str(attribute))[-1]


def _axis(operation: ir.Operation) -> int:
    axis = operation.attributes["dimension"]
    return axis.value if isinstance(axis, ir.IntegerAttr) else "xyz".index(enum_of(axis))


@op("gpu.thread_id")
def _thread_id(program: DecodedProgram, operation: ir.Operation) -> None:
    along_x = _axis(operation) == 0
    program.perform(operation, lambda state: state.threads * along_x)


@op("gpu.lane_id")
def _lane_id(program: DecodedProgram, operation: ir.Operation) -> None:
    program.perform(operation, lambda state: state.threads % program.subgroup)


@op("gpu.subgroup_id")
def _subgroup_id(program: DecodedProgram, operation: ir.Operation) -> None:
    program.perform(operation, lambda state: state.threads // program.subgroup)


@op("gpu.subgroup_size")
def _subgroup_size(program: DecodedProgram, operation: ir.Operation) -> None:
    program.perform(operation, lambda state: np.full(program.width, program.subgroup))


@op("hal.interface.workgroup.id", "gpu.block_id")
def _block_id(program: DecodedProgram, operation: ir.Operation) -> None:
    axis = _axis(operation)
    program.perform(operation, lambda state: np.full(program.width, state.block.id[axis]))


@op("hal.interface.workgroup.count", "gpu.grid_dim")
def _block_count(program: DecodedProgram, operation: ir.Operation) -> None:
    axis = _axis(operation)
    program.perform(operation, lambda state: np.full(program.width, state.block.launch.grid[axis]))


@op("hal.interface.constant.load")
def _push_constant(program: DecodedProgram, operation: ir.Operation) -> None:
    ordinal = operation.attributes["ordinal"].value
    require(str(operation.result.type) == "i32", "a push constant must be an i32")

    def load(state: WarpState) -> Array:
        constants = state.block.launch.constants
        require(ordinal < len(constants), f"the launch has {len(constants)} constants", Kind.OUT_OF_BOUNDS)
        return np.full(program.width, constants[ordinal]).astype(np.int32)

    program.perform(operation, load)


def leave_barrier(state: WarpState) -> Blocked | None:
    """The second half of every barrier that waits."""
    barriers, warps = state.block.barriers, state.lanes.warps.tolist()
    if delays := {warp: reason for warp in warps if (reason := barriers.delay(warp))}:
        return Blocked(list(delays), next(iter(delays.values())))
    for warp in warps:
        barriers.leave(warp)
    return None


@op("gpu.barrier", "amdgpu.lds_barrier", "nvvm.barrier0", "spirv.ControlBarrier")
def _barrier(program: DecodedProgram, operation: ir.Operation) -> None:
    scopes = [operation.attributes[name] for name in ("scope", "execution_scope") if name in operation.attributes]
    scope = enum_of(scopes[0]).lower() if scopes else "workgroup"
    require(scope in ("workgroup", "subgroup") and not operation.operands, "this kind of barrier", Kind.UNMODELLED)

    def arrive(state: WarpState) -> None:
        lanes, block = state.lanes, state.block
        whole = state.members.where(lanes.of_warps(lanes.warps))
        require(lanes.count == whole.count, "only some lanes of the warp reach the barrier; all must")
        block.clocks.sync_lanes(lanes.warps)
        for warp in lanes.warps.tolist() if scope == "workgroup" else ():
            block.barriers.arrive(warp, 0, block.warps)

    program.emit(arrive)
    if scope == "workgroup":
        program.emit(leave_barrier)


def exchange(lanes: Lanes, values: Array, source: Array) -> Array:
    """For each lane, the value of lane `source` of its warp."""
    source = np.arange(len(values)) // lanes.subgroup * lanes.subgroup + source % lanes.subgroup
    if (wrong := lanes.mask & ~lanes.mask[source]).any():
        lane, other = first(wrong, np.arange(len(values)), source)
        raise Fault(Kind.ILLEGAL, f"reads from thread {other + lanes.first}, which is not active", lane + lanes.first)
    return values[source]


@op("gpu.shuffle")
def _shuffle(program: DecodedProgram, operation: ir.Operation) -> None:
    lane = np.arange(program.width) % program.subgroup
    modes: dict[str, Function] = {
        "xor": np.bitwise_xor,
        "up": np.subtract,
        "down": np.add,
        "idx": lambda _, offset: offset,
    }
    source_of = modes[enum_of(operation.attributes["mode"])]

    def shuffle(state: WarpState, values: Array, offset: Array, width: Array) -> tuple[Array, Array]:
        require((width == program.subgroup).all(), "a width other than the subgroup's size", Kind.UNMODELLED)
        source = source_of(lane, offset)
        valid = (source >= 0) & (source < width)
        return exchange(state.lanes, values, np.where(valid, source, lane)), valid

    program.perform(operation, shuffle)


@op("gpu.subgroup_reduce")
def _reduce(program: DecodedProgram, operation: ir.Operation) -> None:
    combiners = {
        "add": np.add, "mul": np.multiply, "minsi": np.minimum, "maxsi": np.maximum, "minnumf": np.fmin,
        "maxnumf": np.fmax, "minimumf": np.minimum, "maximumf": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or,
    }  # fmt: skip
    attributes, lane = operation.attributes, np.arange(program.width) % program.subgroup
    require((name := enum_of(attributes["op"])) in combiners, f"a reduction by {name}", Kind.UNMODELLED)
    size = attributes["cluster_size"].value if "cluster_size" in attributes else program.subgroup
    stride = attributes["cluster_stride"].value if "cluster_stride" in attributes else 1

    def reduce(state: WarpState, values: Array) -> Array:
        for bit in range(size.bit_length() - 1):
            values = combiners[name](values, exchange(state.lanes, values, lane ^ stride << bit))
        return values

    program.perform(operation, reduce)
