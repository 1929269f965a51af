"""Memrefs and LLVM pointers, into global and shared memory."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from attncc.dialects.core.types import type_info
from attncc.simulator.faults import Fault, Kind, require
from attncc.simulator.program import DecodedProgram, LaneSpec, as_bytes, op, spec_of
from attncc.simulator.shared_memory import first
from attncc.simulator.warp import WarpState
from attncc.testing import scalar_ops
from attncc.testing.scalar_ops import Array

_GAP = 1024  # unallocated bytes before each allocation of shared memory
_DYNAMIC_INDEX = -(2**31)  # how llvm.getelementptr marks an index that is an operand


@dataclass(frozen=True)
class MemRef:
    """Dense and row-major. It is the same in every lane."""

    shared: bool
    address: int
    shape: tuple[int, ...]
    itemsize: int

    def locate(self, state: WarpState, indices: Sequence[Array], size: int) -> Array:
        """The address, in each active lane, of `size` bytes that start at `indices`."""
        lanes = state.lanes
        flat = np.zeros(lanes.count, np.int64)
        for axis, (index, extent) in enumerate(zip(indices, self.shape, strict=True)):
            index, reach = index[lanes.index], -(-size // self.itemsize) if axis == len(self.shape) - 1 else 1
            if (wrong := (index < 0) | (index + reach > extent)).any():
                found, thread = first(wrong, index, lanes.threads)
                raise Fault(Kind.OUT_OF_BOUNDS, f"{reach} at index {found} of axis {axis}, of size {extent}", thread)
            flat = flat * extent + index
        return self.address + flat * self.itemsize


def load(state: WarpState, shared: bool, addresses: Array, spec: LaneSpec, alignment: int) -> Array:
    """`addresses` are those of the active lanes."""
    data = state.block.load(state.step, shared, addresses, spec.bytes, alignment, state.lanes.threads)
    return state.lanes.spread(spec.from_bits(data))


def store(state: WarpState, shared: bool, addresses: Array, values: Array, alignment: int) -> None:
    lanes = state.lanes
    state.block.store(state.step, shared, addresses, as_bytes(values[lanes.index]), alignment, lanes.threads)


def _natural(spec: LaneSpec) -> int:
    return 1 << (spec.bytes - 1).bit_length()


def _alignment(operation: ir.Operation, default: int) -> int:
    return operation.attributes["alignment"].value if "alignment" in operation.attributes else default


def _dense_shape(type: ir.MemRefType) -> tuple[int, ...]:
    dense = isinstance(type.layout, ir.AffineMapAttr) and type.affine_map == ir.AffineMap.get_identity(type.rank)
    require(dense, "a memref with a layout", Kind.UNMODELLED)
    return type_info(type).shape


@op("hal.interface.binding.subspan")
def _binding(program: DecodedProgram, operation: ir.Operation) -> None:
    binding, type = operation.attributes["binding"].value, operation.result.type
    flags = re.findall(r"pipeline\.binding<([^>]*)>", str(operation.attributes["layout"]))
    program.read_only.update(number for number, flag in enumerate(flags) if "ReadOnly" in flag)
    offsets, shape = operation.attributes["operandSegmentSizes"][0], _dense_shape(type)

    def bind(state: WarpState, *operands: Array) -> MemRef:
        buffers, numbers = state.block.launch.buffers, [int(x[state.lanes.index[0]]) for x in operands]
        require(binding < len(buffers), f"the launch has {len(buffers)} buffers", Kind.OUT_OF_BOUNDS)
        require(not any(numbers[:offsets]), "a binding with an offset", Kind.UNMODELLED)
        sizes = iter(numbers[offsets:])
        known = tuple(next(sizes) if size < 0 else size for size in shape)
        return MemRef(False, buffers[binding].address, known, spec_of(type).bytes)

    program.perform(operation, bind)


@op("memref.alloc")
def _allocate(program: DecodedProgram, operation: ir.Operation) -> None:
    type = operation.result.type
    static_shared = "workgroup" in str(type.memory_space) and not operation.operands
    require(static_shared, "an allocation that is not shared memory of a fixed size", Kind.UNMODELLED)
    # No better aligned than was asked for, so that a kernel which assumes more is found out.
    shape, itemsize, alignment = _dense_shape(type), spec_of(type).bytes, max(_alignment(operation, 1), 16)
    free = (program.allocations[-1][1] if program.allocations else 0) + _GAP
    start = -(-free // (2 * alignment)) * 2 * alignment + alignment
    program.allocations.append((start, start + math.prod(shape) * itemsize))
    program.define(operation.result, MemRef(True, start, shape, itemsize))


@op("memref.extract_aligned_pointer_as_index")
def _address(program: DecodedProgram, operation: ir.Operation) -> None:
    program.compute(operation, lambda memref: np.full(program.width, memref.address))


@op("memref.load", "vector.load")
def _memref_load(program: DecodedProgram, operation: ir.Operation) -> None:
    spec, alignment = (
        spec_of(operation.result.type),
        _alignment(operation, _natural(spec_of(operation.operands[0].type))),
    )

    def read(state: WarpState, memref: MemRef, *indices: Array) -> Array:
        return load(state, memref.shared, memref.locate(state, indices, spec.bytes), spec, alignment)

    program.perform(operation, read)


@op("memref.store", "vector.store")
def _memref_store(program: DecodedProgram, operation: ir.Operation) -> None:
    size = spec_of(operation.operands[0].type).bytes
    alignment = _alignment(operation, _natural(spec_of(operation.operands[1].type)))

    def write(state: WarpState, values: Array, memref: MemRef, *indices: Array) -> None:
        store(state, memref.shared, memref.locate(state, indices, size), values, alignment)

    program.perform(operation, write)


def _is_shared(pointer: ir.Value) -> bool:
    spelling = str(pointer.type)
    require(spelling in ("!llvm.ptr<1>", "!llvm.ptr<3>"), f"memory behind a {spelling}", Kind.UNMODELLED)
    return spelling == "!llvm.ptr<3>"


@op("llvm.inttoptr", "llvm.ptrtoint")
def _convert_pointer(program: DecodedProgram, operation: ir.Operation) -> None:
    dtype = spec_of(operation.result.type).dtype
    program.compute(operation, lambda x: scalar_ops.unsigned(x).astype(dtype))


@op("llvm.getelementptr")
def _offset_pointer(program: DecodedProgram, operation: ir.Operation) -> None:
    indices, stride = (
        list(operation.attributes["rawConstantIndices"]),
        spec_of(operation.attributes["elem_type"].value),
    )
    require(len(indices) == 1, "more than one index", Kind.UNMODELLED)
    size = _natural(stride)
    if indices[0] == _DYNAMIC_INDEX:
        program.compute(operation, lambda pointer, index: pointer + scalar_ops.signed(index).astype(np.int64) * size)
    else:
        program.compute(operation, lambda pointer: pointer + indices[0] * size)


@op("llvm.load")
def _pointer_load(program: DecodedProgram, operation: ir.Operation) -> None:
    spec, shared = spec_of(operation.result.type), _is_shared(operation.operands[0])
    alignment = _alignment(operation, _natural(spec))
    program.perform(operation, lambda state, at: load(state, shared, at[state.lanes.index], spec, alignment))


@op("llvm.store")
def _pointer_store(program: DecodedProgram, operation: ir.Operation) -> None:
    value, pointer = operation.operands
    shared, alignment = _is_shared(pointer), _alignment(operation, _natural(spec_of(value.type)))
    program.perform(operation, lambda state, x, at: store(state, shared, at[state.lanes.index], x, alignment))


def _atomic(state: WarpState, combine: np.ufunc, addresses: Array, terms: Array) -> Array:
    lanes = state.lanes
    require(not (addresses % terms.itemsize).any(), "an atomic at an address that is not aligned", Kind.MISALIGNED)
    return lanes.spread(state.block.launch.memory.atomic(combine, addresses, terms[lanes.index], lanes.threads))


def _combiner_of(operation: ir.Operation, attribute: str, combiners: dict[int, np.ufunc]) -> np.ufunc:
    number = operation.attributes[attribute].value
    require(number in combiners, "an atomic other than an integer sum or a signed maximum", Kind.UNMODELLED)
    return combiners[number]


@op("llvm.atomicrmw")
def _pointer_atomic(program: DecodedProgram, operation: ir.Operation) -> None:
    combine = _combiner_of(operation, "bin_op", {1: np.add, 7: np.maximum})
    require(not _is_shared(operation.operands[0]), "an atomic in shared memory", Kind.UNMODELLED)
    program.perform(operation, lambda state, at, terms: _atomic(state, combine, at[state.lanes.index], terms))


@op("memref.atomic_rmw")
def _memref_atomic(program: DecodedProgram, operation: ir.Operation) -> None:
    combine = _combiner_of(operation, "kind", {1: np.add, 6: np.maximum})

    def perform(state: WarpState, terms: Array, memref: MemRef, *indices: Array) -> Array:
        return _atomic(state, combine, memref.locate(state, indices, terms.itemsize), terms)

    program.perform(operation, perform)
