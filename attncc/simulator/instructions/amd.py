"""AMD's matrix instructions (the CDNA ISA manuals, "Matrix Arithmetic Instructions"; RDNA's, "WMMA")."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from iree.compiler import ir
from numpy.typing import DTypeLike

from attncc.dialects.core.types import type_info
from attncc.simulator.faults import Kind, require
from attncc.simulator.program import DecodedProgram, op
from attncc.simulator.warp import WarpState
from attncc.testing.scalar_ops import Array

from .fragments import LaneMap
from .ptx_scalar import flushed
from .threads import enum_of, exchange

_CDNA = {"f32": {(16, 4), (32, 2)}, "f16": {(16, 16), (32, 8)}, "bf16": {(16, 16), (32, 8)}}  # (m, k), and n is m
_CDNA4 = {type: shapes | ({(16, 32), (32, 16)} if type != "f32" else set()) for type, shapes in _CDNA.items()}
_MFMA = {"gfx90a": _CDNA, "gfx942": _CDNA, "gfx950": _CDNA4}
_FP8 = {  # CDNA 3's formats have no infinity and no -0, and a bias greater by one
    "gfx942": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "gfx950": {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
}


def _shape(operation: ir.Operation) -> tuple[int, int, str]:
    """m, k and the operands' type, of a square product that accumulates in f32."""
    m, n, k = (operation.attributes[name].value for name in "mnk")
    a, b, c = (type_info(operand.type).element for operand in operation.operands)
    require(m == n and a == b and c == "f32", "this shape or these types", Kind.UNMODELLED)
    return m, k, a


def _multiply(
    program: DecodedProgram, operation: ir.Operation, left: LaneMap, result: LaneMap, packed: DTypeLike | None = None
) -> None:
    """On every AMD chip, B is laid out as the transpose of A. Integer operands hold elements of the type `packed`."""
    right = LaneMap(left.columns, left.rows)
    for operand, fragment in zip(operation.operands, (left, right, result), strict=True):
        held, needed = (type_info(operand.type).shape or (1,))[0], fragment.rows.shape[1]
        held *= 8 if str(operand.type) == "i64" else 1
        require(held == needed, f"an operand has {held} elements in a lane; on {program.chip} it must have {needed}")

    def multiply(state: WarpState, *operands: Array) -> Array:
        a, b, c = (state.lanes.by_warp(x.reshape(program.width, -1)) for x in operands)
        if packed is not None:
            a, b = (x.copy().view(packed) for x in (a, b))
        if program.chip == "gfx90a" and a.itemsize == 2:  # MI200 takes subnormal f16 and bf16 operands for zero
            a, b = (np.where(np.abs(x) < ml_dtypes.finfo(x.dtype).smallest_normal, 0, x) for x in (a, b))
        state.block.launch.statistics.matrix_instructions += len(c)
        return state.lanes.from_warps((result.scatter(left.gather(a) @ right.gather(b)) + c).astype(np.float32))

    program.perform(operation, multiply)


@op("amdgpu.mfma")
def _mfma(program: DecodedProgram, operation: ir.Operation) -> None:
    (m, k, type), attributes = _shape(operation), operation.attributes
    exists = (m, k) in _MFMA.get(program.chip, {}).get(type, ())
    require(exists and program.subgroup == 64, f"{program.chip} has no mfma {m}x{m}x{k} of {type} for this wave size")
    plain = [attributes[name].value for name in ("blocks", "cbsz", "abid")] == [1, 0, 0]
    flags = any(name in attributes for name in ("reducePrecision", "negateA", "negateB", "negateC"))
    require(plain and not flags and enum_of(attributes["blgp"]) == "none", "an mfma with modifiers", Kind.UNMODELLED)
    _multiply(program, operation, *_mfma_fragments(m, k))


def _mfma_fragments(m: int, k: int) -> tuple[LaneMap, LaneMap]:
    groups = 64 // m  # of m lanes each
    lane, item = np.indices((64, k // groups))
    left = LaneMap(lane % m, lane // m * (k // groups) + item)
    lane, item = np.indices((64, m // groups))
    return left, LaneMap(4 * (item // 4 * groups + lane // m) + item % 4, lane % m)


def _fp8_type(program: DecodedProgram, name: str) -> np.dtype[Any]:
    require(program.chip in _FP8, f"{program.chip} has no instructions for fp8")
    return np.dtype(_FP8[program.chip][name])


@op("rocdl.mfma.f32.32x32x16.fp8.fp8", "rocdl.mfma.f32.32x32x16.bf8.bf8")
def _mfma_of_fp8(program: DecodedProgram, operation: ir.Operation) -> None:
    attributes = operation.attributes
    plain = attributes["cbsz"].value == attributes["abid"].value == 0 and enum_of(attributes["blgp"]) == "none"
    require(plain, "an mfma with modifiers", Kind.UNMODELLED)
    _multiply(program, operation, *_mfma_fragments(32, 16), _fp8_type(program, operation.name[-3:]))


@op("rocdl.cvt.pk.fp8.f32", "rocdl.cvt.pk.bf8.f32")
def _convert_pair_to_fp8(program: DecodedProgram, operation: ir.Operation) -> None:
    """Into one half of a word. It does not saturate."""
    dtype, half = _fp8_type(program, operation.name.split(".")[3]), int(operation.attributes["wordSel"].value)

    def convert(low: Array, high: Array, old: Array) -> Array:
        halves = old.copy().view(dtype).reshape(-1, 2, 2)
        halves[:, half] = np.stack([low, high], 1).astype(dtype)
        return halves.reshape(-1).view(np.int32)

    program.compute(operation, convert)


@op("amdgpu.wmma")
def _wmma(program: DecodedProgram, operation: ir.Operation) -> None:
    m, k, type = _shape(operation)
    require(program.chip.startswith(("gfx11", "gfx120")), f"{program.chip} has no wmma")
    known = (m, k, program.subgroup) == (16, 16, 32) and type in ("f16", "bf16")
    require(known, "a wmma other than 16x16x16 of f16 or bf16 in waves of 32", Kind.UNMODELLED)
    lane, item = np.indices((32, 8))
    if program.chip.startswith("gfx11"):  # both half waves hold all of A, and take alternate rows of the result
        wide_lane, column = np.indices((32, 16))
        left, result = LaneMap(wide_lane % 16, column), LaneMap(2 * item + lane // 16, lane % 16)
    else:
        left, result = LaneMap(lane % 16, lane // 16 * 8 + item), LaneMap(lane // 16 * 8 + item, lane % 16)
    _multiply(program, operation, left, result)


_TRANSCENDENTAL: dict[str, Callable[[Array], Array]] = {
    "rocdl.exp2": np.exp2, "rocdl.log": np.log2, "rocdl.rcp": np.reciprocal, "rocdl.sqrt": np.sqrt,
    "rocdl.rsq": lambda x: 1 / np.sqrt(x),
}  # fmt: skip


@op(*_TRANSCENDENTAL)
def _transcendental(program: DecodedProgram, operation: ir.Operation) -> None:
    """The bare instructions, which flush denormals."""
    require(str(operation.result.type) == "f32", "a type other than f32", Kind.UNMODELLED)
    function = _TRANSCENDENTAL[operation.name]
    program.compute(operation, lambda x: flushed(function(flushed(x))))


@op("rocdl.permlanex16")
def _permute_across_rows(program: DecodedProgram, operation: ir.Operation) -> None:
    """Each lane reads from the other row of 16 lanes. Its own nibble of the two selector words says which lane."""
    require(not program.chip.startswith("gfx9"), f"{program.chip} has no v_permlanex16")
    lane = np.arange(program.width) % program.subgroup

    def permute(state: WarpState, old: Array, values: Array, low: Array, high: Array) -> Array:
        chosen = np.where(lane & 8, high, low) >> lane % 8 * 4 & 15
        return exchange(state.lanes, values, (lane ^ 16) & ~15 | chosen)

    program.perform(operation, permute)


@op("amdgpu.sched_barrier", "rocdl.sched.barrier", "rocdl.sched.group.barrier", "rocdl.s.setprio", "rocdl.iglp.opt")
def _scheduling_hint(program: DecodedProgram, operation: ir.Operation) -> None:
    """It affects only timing."""
