"""Ops that only rearrange one lane's values. Plain arith and math ops come from `scalar_ops`."""

import numpy as np
from iree.compiler import ir

from attncc.simulator.faults import Kind, require
from attncc.simulator.program import DecodedProgram, garbage, op, spec_of
from attncc.simulator.warp import WarpState
from attncc.testing import scalar_ops
from attncc.testing.scalar_ops import Array


def _position(operation: ir.Operation, dynamic_from: int) -> tuple[slice | int, ...]:
    require(len(operation.operands) == dynamic_from, "a position that is not constant", Kind.UNMODELLED)
    return (slice(None), *operation.attributes["static_position"])


@op("arith.constant")
def _constant(program: DecodedProgram, operation: ir.Operation) -> None:
    value = scalar_ops.function_of(operation)()
    program.define(operation.result, np.full((program.width, *value.shape), value))


@op("ub.poison", "llvm.mlir.poison", "llvm.mlir.undef")
def _poison(program: DecodedProgram, operation: ir.Operation) -> None:
    program.define(operation.result, garbage(spec_of(operation.result.type), program.width))


@op("arith.select")
def _select(program: DecodedProgram, operation: ir.Operation) -> None:
    def select(condition: Array, yes: Array, no: Array) -> Array:
        return np.where(condition.reshape(condition.shape + (1,) * (yes.ndim - condition.ndim)), yes, no)

    program.compute(operation, select)


@op(
    "arith.divui", "arith.divsi", "arith.remui", "arith.remsi", "arith.ceildivui", "arith.ceildivsi", "arith.floordivsi"
)
def _divide(program: DecodedProgram, operation: ir.Operation) -> None:
    function = scalar_ops.function_of(operation)

    def divide(state: WarpState, numerator: Array, denominator: Array) -> Array:
        require(denominator[state.lanes.index].all(), "divides by zero")
        return function(numerator, denominator)

    program.perform(operation, divide)


@op("spirv.GL.NMax", "spirv.GL.NMin", "spirv.GL.Exp2")
def _glsl(program: DecodedProgram, operation: ir.Operation) -> None:
    """GLSL leaves exp2 of an infinity undefined, so that gives NaN."""
    functions: dict[str, scalar_ops.Function] = {
        "NMax": np.fmax,
        "NMin": np.fmin,
        "Exp2": lambda x: np.exp2(np.where(np.isinf(x), np.nan, x)),
    }
    program.compute(operation, functions[operation.name.removeprefix("spirv.GL.")])


@op("vector.fma")
def _fma(program: DecodedProgram, operation: ir.Operation) -> None:
    dtype = spec_of(operation.result.type).dtype
    program.compute(operation, lambda *operands: scalar_ops.round_to(scalar_ops.fma(*operands), dtype))


@op("llvm.fptrunc")
def _truncate(program: DecodedProgram, operation: ir.Operation) -> None:
    dtype = spec_of(operation.result.type).dtype
    program.compute(operation, lambda x: scalar_ops.round_to(x, dtype))


@op("vector.bitcast", "llvm.bitcast", "vector.shape_cast")
def _bitcast(program: DecodedProgram, operation: ir.Operation) -> None:
    program.compute(operation, spec_of(operation.result.type).from_bits)


@op("vector.from_elements")
def _from_elements(program: DecodedProgram, operation: ir.Operation) -> None:
    shape = spec_of(operation.result.type).shape
    program.compute(operation, lambda *elements: np.array(elements).T.reshape(-1, *shape))


@op("vector.to_elements")
def _to_elements(program: DecodedProgram, operation: ir.Operation) -> None:
    count = len(operation.results)
    program.perform(
        operation, lambda state, vector: vector.reshape(-1, count).T.copy()[slice(None) if count > 1 else 0]
    )


@op("vector.extract")
def _extract(program: DecodedProgram, operation: ir.Operation) -> None:
    position = _position(operation, 1)
    program.compute(operation, lambda vector: vector[position])


@op("vector.extract_strided_slice")
def _slice(program: DecodedProgram, operation: ir.Operation) -> None:
    spans = zip(operation.attributes["offsets"], operation.attributes["sizes"], strict=True)
    position = (slice(None), *(slice(start.value, start.value + size.value) for start, size in spans))
    program.compute(operation, lambda vector: vector[position])


@op("vector.broadcast")
def _broadcast(program: DecodedProgram, operation: ir.Operation) -> None:
    source, shape = spec_of(operation.operands[0].type).shape, spec_of(operation.result.type).shape
    padded = (program.width, *[1] * (len(shape) - len(source)), *source)
    program.compute(operation, lambda x: np.broadcast_to(x.reshape(padded), (program.width, *shape)).copy())


@op("vector.shuffle")
def _shuffle(program: DecodedProgram, operation: ir.Operation) -> None:
    chosen = list(operation.attributes["mask"])
    program.compute(operation, lambda a, b: np.concatenate([a, b], axis=1).take(chosen, axis=1))


@op("llvm.extractvalue")
def _extract_value(program: DecodedProgram, operation: ir.Operation) -> None:
    require(operation.operands[0] in program.structs, "a struct that no inline assembly made", Kind.UNMODELLED)
    (position,) = operation.attributes["position"]
    program.slots[operation.result] = program.structs[operation.operands[0]][position]
