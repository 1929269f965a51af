"""PTX that works on registers. The .approx functions are computed as exactly as NumPy can."""

import ml_dtypes
import numpy as np

from attncc.simulator.faults import Kind, require
from attncc.simulator.program import LaneSpec, Step
from attncc.simulator.warp import WarpState
from attncc.testing import scalar_ops
from attncc.testing.scalar_ops import Array, Function

from .ptx import TYPES, Instruction, elements, instruction
from .threads import exchange

_INTEGER = r"[bsu](?:16|32|64)"
_BINARY: dict[str, Function] = {
    "add": np.add, "sub": np.subtract, "mul.lo": np.multiply, "mul": np.multiply, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "min": np.fmin, "max": np.fmax, "min.NaN": np.minimum,
    "max.NaN": np.maximum, "div.approx": np.divide, "div.full": np.divide, "div.rn": np.divide,
}  # fmt: skip
_APPROXIMATE: dict[str, Function] = {
    "ex2": np.exp2, "lg2": np.log2, "tanh": np.tanh, "rcp": np.reciprocal, "sqrt": np.sqrt, "sin": np.sin,
    "cos": np.cos, "rsqrt": lambda x: 1 / np.sqrt(x),
}  # fmt: skip
_RELATIONS: dict[str, Function] = {
    "eq": np.equal, "ne": lambda a, b: (a < b) | (a > b), "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal,
}  # fmt: skip


def flushed(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(np.float32).smallest_normal, np.copysign(np.float32(0), x), x)


@instruction(rf"mov\.({_INTEGER}|f32|f64|pred)")
def _move(ins: Instruction, type: str) -> Step:
    target, source = ins.takes(2)
    count = max(len(elements(target)), len(elements(source)))
    if count == 1:
        return ins.compute(lambda x: x, type, type)
    part = f"b{8 * TYPES[type].itemsize // count}"
    if source.startswith("{"):
        get, put, spec = ins.read_vector(source, part, count), ins.write(target, type), LaneSpec(TYPES[type], ())
    else:
        get, put, spec = (
            ins.read(source, type),
            ins.write_vector(target, part, count),
            LaneSpec(TYPES[part], (count,)),
        )
    return lambda state: put(state, spec.from_bits(get(state)))


@instruction(rf"(add|sub|mul\.lo|and|or|xor|min|max)\.({_INTEGER}|pred)")
@instruction(r"(add|sub|mul|(?:min|max)(?:\.NaN)?|div\.(?:approx|full|rn))\.(f32)")
def _binary(ins: Instruction, name: str, type: str) -> Step:
    return ins.compute(_BINARY[name], type, type, type)


@instruction(rf"(shl|shr)\.({_INTEGER})")
def _shift(ins: Instruction, name: str, type: str) -> Step:
    shift = np.left_shift if name == "shl" else np.right_shift
    return ins.compute(lambda x, by: shift(x, np.minimum(by, 64).astype(x.dtype)), type, type, "u32")


@instruction(rf"setp\.(eq|ne|lt|le|gt|ge)\.({_INTEGER}|f32)")
def _compare(ins: Instruction, relation: str, type: str) -> Step:
    return ins.compute(_RELATIONS[relation], "pred", type, type)


@instruction(rf"selp\.({_INTEGER}|f32)")
def _select(ins: Instruction, type: str) -> Step:
    return ins.compute(lambda yes, no, condition: np.where(condition, yes, no), type, type, type, "pred")


@instruction(r"prmt\.b32")
def _permute(ins: Instruction) -> Step:
    def permute(a: Array, b: Array, selector: Array) -> Array:
        nibbles = selector[:, None] >> np.arange(0, 16, 4)
        chosen = np.take_along_axis(np.stack([a, b], 1).view(np.uint8), nibbles & 7, 1)
        return np.where(nibbles & 8, (chosen >> 7) * 255, chosen).view(np.uint32)[:, 0]

    return ins.compute(permute, "b32", "b32", "b32", "b32")


@instruction(r"(ex2|lg2|rcp|rsqrt|sqrt|sin|cos)\.approx(\.ftz)?\.f32")
@instruction(r"(tanh)\.approx()\.f32")
def _approximate(ins: Instruction, name: str, flush: str) -> Step:
    function = _APPROXIMATE[name]
    return ins.compute((lambda x: flushed(function(flushed(x)))) if flush else function, "f32", "f32")


@instruction(r"sqrt\.rn\.f32")
def _square_root(ins: Instruction) -> Step:
    return ins.compute(np.sqrt, "f32", "f32")


@instruction(r"cvt\.rn\.(bf16|f16)x2\.f32")
def _convert_pair(ins: Instruction, type: str) -> Step:
    def pack(high: Array, low: Array) -> Array:
        return np.stack([low, high], 1).astype(TYPES[type]).view(np.uint32)[:, 0]

    return ins.compute(pack, "b32", "f32", "f32")


@instruction(r"fma\.rn\.(bf16|f16)x2")
def _multiply_add_pairs(ins: Instruction, type: str) -> Step:
    def multiply_add(*words: Array) -> Array:
        a, b, c = (x.copy().view(TYPES[type]).astype(np.float64) for x in words)
        return (a * b + c).astype(TYPES[type]).view(np.uint32)

    return ins.compute(multiply_add, "b32", "b32", "b32", "b32")


@instruction(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32", since=89)
def _convert_pair_to_fp8(ins: Instruction, type: str) -> Step:
    largest = float(ml_dtypes.finfo(TYPES[type]).max)

    def pack(high: Array, low: Array) -> Array:
        return np.stack([low, high], 1).clip(-largest, largest).astype(TYPES[type]).view(np.uint16)[:, 0]

    return ins.compute(pack, "b16", "f32", "f32")


@instruction(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2", since=89)
def _convert_pair_from_fp8(ins: Instruction, type: str) -> Step:
    return ins.compute(lambda x: x.copy().view(TYPES[type]).astype(np.float16).view(np.uint32), "b32", "b16")


@instruction(r"cvt\.rn\.(bf16|f16)\.(f32)")
@instruction(r"cvt\.(f32)\.(bf16|f16)")
@instruction(r"cvt\.([su](?:32|64))\.([su](?:32|64))")
def _convert(ins: Instruction, target: str, source: str) -> Step:
    return ins.compute(lambda x: x.astype(TYPES[target]), target, source)


@instruction(r"cvt\.rna\.tf32\.f32")
def _convert_to_tf32(ins: Instruction) -> Step:
    def nearest_away(x: Array) -> Array:
        return np.where(np.isnan(x), np.uint32(0x7FFFE000), scalar_ops.unsigned(x) + 0x1000 & 0xFFFFE000)

    return ins.compute(nearest_away, "b32", "f32")


def require_full_mask(ins: Instruction, mask: str) -> None:
    require(mask not in ins.names and ins.number(mask) % 2**32 == 2**32 - 1, "a partial member mask", Kind.UNMODELLED)


@instruction(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def _shuffle(ins: Instruction, mode: str) -> Step:
    targets, source, offset, control, mask = ins.takes(5)
    require_full_mask(ins, mask)
    target, _, flag = targets.partition("|")
    put, put_valid = ins.write(target.strip(), "b32"), ins.write(flag.strip() or "_", "pred")
    get, get_offset, get_control = ins.read(source, "b32"), ins.read(offset, "s32"), ins.read(control, "s32")
    lane = np.arange(ins.program.width) % 32

    def shuffle(state: WarpState) -> None:
        state.lanes.require_whole_warps()
        b, c = get_offset(state) & 31, get_control(state)
        segment = c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        other = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
        valid = other >= limit if mode == "up" else other <= limit
        put(state, exchange(state.lanes, get(state), np.where(valid, other, lane)))
        put_valid(state, valid)

    return shuffle


@instruction(r"vote\.sync\.(all|any|uni)\.(pred)")
@instruction(r"vote\.sync\.(ballot)\.(b32)")
def _vote(ins: Instruction, mode: str, type: str) -> Step:
    target, source, mask = ins.takes(3)
    require_full_mask(ins, mask)
    put, get = ins.write(target, type), ins.read(source, "pred")

    def vote(state: WarpState) -> None:
        ballot = np.packbits(state.lanes.by_warp(get(state)), axis=1, bitorder="little").view(np.uint32)
        every, some = ballot == 2**32 - 1, ballot != 0
        result = {"ballot": ballot, "all": every, "any": some, "uni": every | ~some}[mode]
        put(state, state.lanes.from_warps(result.repeat(32, 1)))

    return vote
