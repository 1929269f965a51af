"""Vulkan's cooperative matrices. Their lane layout is opaque, so the model splits each evenly over the lanes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from iree.compiler import ir

from attncc.simulator.faults import Kind, require
from attncc.simulator.program import DecodedProgram, LaneSpec, as_bytes, op
from attncc.simulator.shared_memory import check_aligned
from attncc.simulator.warp import WarpState
from attncc.testing.scalar_ops import DTYPES, Array

from .memory import MemRef
from .threads import enum_of

# Those that lower to SPIR-V, besides conversions.
_ELEMENTWISE = {"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide, "negatef": np.negative}


class _Matrix(NamedTuple):
    rows: int
    columns: int
    spec: LaneSpec  # of a lane's share

    def whole(self, state: WarpState, shares: Array) -> Array:
        return state.lanes.by_warp(shares).reshape(-1, self.rows, self.columns)

    def shares(self, state: WarpState, whole: Array) -> Array:
        return state.lanes.spread(whole.reshape(state.lanes.count, -1).astype(self.spec.dtype))


def _matrix(program: DecodedProgram, value: ir.Value) -> _Matrix:
    ((rows, columns, element),) = re.findall(r"mma_matrix<(\d+)x(\d+)x(\w+)", str(value.type))
    share, rest = divmod(int(rows) * int(columns), program.subgroup)
    require(element in ("f16", "f32") and not rest, f"the type {value.type}", Kind.UNMODELLED)
    return _Matrix(int(rows), int(columns), LaneSpec(DTYPES[element], (share,)))


class _Place:
    """Where a load or a store finds each element."""

    def __init__(self, operation: ir.Operation, matrix: _Matrix) -> None:
        self.leading = operation.attributes["leadDimension"].value  # in elements of the memref, which may be vectors
        self.size, transposed = matrix.spec.dtype.itemsize, "transpose" in operation.attributes
        row, column = np.indices((matrix.rows, matrix.columns)).reshape(2, -1)
        self.major, self.minor = (column, row) if transposed else (row, column)

    def addresses(self, state: WarpState, memref: MemRef, indices: Sequence[Array]) -> tuple[Array, Array]:
        """Of every element of every subgroup's matrix, and the threads that hold them."""
        lanes, stride = state.lanes, self.leading * memref.itemsize
        starts = lanes.uniform(lanes.spread(memref.locate(state, indices, self.size)), "the matrix's address")
        alignment = min(16, (self.minor.max() + 1) * self.size)  # Vulkan's rule for OpCooperativeMatrixLoadKHR
        check_aligned(starts, alignment, lanes.threads[:: lanes.subgroup], "the matrix's address")
        check_aligned(np.array([stride]), alignment, lanes.threads[0], "the matrix's stride")
        addresses = (starts[:, None] + self.major * stride + self.minor * self.size).ravel()
        inside = addresses.max() + self.size <= memref.address + memref.itemsize * np.prod(memref.shape)
        require(inside, "the matrix runs past the end of its memref", Kind.OUT_OF_BOUNDS)
        return addresses, lanes.threads.repeat(len(addresses) // lanes.count)


@op("gpu.subgroup_mma_load_matrix")
def _load(program: DecodedProgram, operation: ir.Operation) -> None:
    matrix = _matrix(program, operation.result)
    place = _Place(operation, matrix)

    def load(state: WarpState, memref: MemRef, *indices: Array) -> Array:
        block, (addresses, threads) = state.block, place.addresses(state, memref, indices)
        if memref.shared:
            data = block.shared.read(addresses, place.size, threads)
        else:
            data = block.launch.memory.read(addresses, place.size, threads, block.number)
        return matrix.shares(state, data.view(matrix.spec.dtype))

    program.perform(operation, load)


@op("gpu.subgroup_mma_store_matrix")
def _store(program: DecodedProgram, operation: ir.Operation) -> None:
    matrix = _matrix(program, operation.operands[0])
    place = _Place(operation, matrix)

    def store(state: WarpState, shares: Array, memref: MemRef, *indices: Array) -> None:
        block, (addresses, threads) = state.block, place.addresses(state, memref, indices)
        data = as_bytes(matrix.whole(state, shares).ravel())
        if memref.shared:
            block.shared.write(addresses, data, threads)
        else:
            block.launch.memory.write(addresses, data, threads, block.number)

    program.perform(operation, store)


@op("gpu.subgroup_mma_constant_matrix")
def _constant(program: DecodedProgram, operation: ir.Operation) -> None:
    matrix = _matrix(program, operation.result)

    def fill(state: WarpState, value: Array) -> Array:
        state.lanes.uniform(as_bytes(value), "the value")
        return value[:, None].repeat(*matrix.spec.shape, axis=1)

    program.perform(operation, fill)


@op("gpu.subgroup_mma_compute")
def _compute(program: DecodedProgram, operation: ir.Operation) -> None:
    transposes = "a_transpose" in operation.attributes or "b_transpose" in operation.attributes
    require(not transposes, "a product that transposes, which SPIR-V cannot express", Kind.UNMODELLED)
    matrices = [_matrix(program, operand) for operand in operation.operands]

    def multiply(state: WarpState, *operands: Array) -> Array:
        a, b, c = (matrix.whole(state, x).astype(np.float64) for matrix, x in zip(matrices, operands, strict=True))
        state.block.launch.statistics.matrix_instructions += len(c)
        return matrices[2].shares(state, a @ b + c)

    program.perform(operation, multiply)


@op("gpu.subgroup_mma_elementwise")
def _elementwise(program: DecodedProgram, operation: ir.Operation) -> None:
    name, dtype = enum_of(operation.attributes["opType"]), _matrix(program, operation.result).spec.dtype
    require(name in (*_ELEMENTWISE, "extf", "truncf"), f"{name} on a cooperative matrix", Kind.UNMODELLED)
    function = _ELEMENTWISE.get(name, np.positive)

    def apply(state: WarpState, *operands: Array) -> Array:
        state.lanes.require_whole_warps()
        return function(*operands).astype(dtype)

    program.perform(operation, apply)
