"""Lowers `arith` and `math` ops on tiles to scalar ops on a thread's fragments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import operands, results
from attncc.dialects.core.op import error_at
from attncc.dialects.core.types import FLOAT_BITS
from attncc.dialects.core.values import Val, apply, binary, predicate_of, where
from attncc.passes.support import exact_maths, maths
from attncc.passes.support.maths import ROUNDINGS
from attncc.passes.support.rewriting import is_exact

from .affine_indices import WORD, AffineIndex, BitMask
from .conversions import convert
from .fast_paths import FastPath, fast_path_of
from .fragments import Fragment, each
from .index_bits import masked_identity, shifted_identity
from .thread import Thread
from .walker import Walker

_IDENTITIES: dict[str, Callable[[Val, int], Hashable]] = {
    "arith.andi": masked_identity,
    "arith.shrsi": shifted_identity,
}
Lowered = Fragment | AffineIndex | BitMask
MIRRORED = {"slt": "sgt", "sle": "sge", "sgt": "slt", "sge": "sle", "eq": "eq", "ne": "ne"}


def is_rounded_operand(x: Val) -> bool:
    return x.owner is not None and x.owner.name == "arith.truncf" and all(map(tile.MatmulBase.match, x.users))


def elementwise(walker: Walker, operation: ir.Operation) -> Lowered:
    inputs, result = operands(operation), results(operation)[0]
    if (affine := _on_affine(walker, operation, inputs)) is not None:
        return affine
    if (bits := _on_bit_masks(walker, operation, inputs)) is not None:
        return bits
    identity = _IDENTITIES.get(operation.name) if result.element == "i32" else None
    if identity and (number := inputs[1].constant) is not None and (identity is masked_identity or 0 <= number < 32):
        unique: dict[Hashable, Val] = {}
        merged = each(lambda x: unique.setdefault(identity(x, int(number)), x), walker.fragment(inputs[0]))
        return each(lambda x: binary(operation.name.removeprefix("arith."), x, number), merged)
    source = inputs[0].element
    if min(FLOAT_BITS.get(source, 32), FLOAT_BITS.get(result.element, 32)) >= 32:
        if operation.name == "arith.select" and isinstance(flags := walker.lowered[inputs[0]], BitMask):
            # ptxas tests seven bits in one instruction only if each test is next to its select.
            return flags.materialise(walker.thread.test_bit, where, *map(walker.fragment, inputs[1:]))
        if path := fast_path_of(walker.thread, operation):
            return _all_at_once(path, [walker.fragment(x) for x in inputs])
        return each(lambda *xs: on_scalars(walker.thread, operation, xs), *map(walker.fragment, inputs))
    require_conversion(operation)
    count = len(walker.layout.offsets(1, result.shape[1])) if result.shape else 1
    rows, operand = walker.whole(inputs[0]).rows, is_rounded_operand(result)
    return Fragment([convert(walker.thread, row, source, result.element, count, operand) for row in rows])


def require_conversion(operation: ir.Operation) -> None:
    source, result = operands(operation)[0].element, results(operation)[0]
    if operation.name not in ("arith.extf", "arith.truncf"):
        raise error_at(operation, f"a GPU kernel only converts narrow floats; this takes {source} to {result.element}")


def on_scalars(thread: Thread, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
    """A target's approximate functions serve only f32 ops that are not marked exact."""
    name = operation.name
    if path := fast_path_of(thread, operation):
        return path.over([inputs])[0]
    if is_exact(operation) and name in exact_maths.EXPANSIONS and name not in ROUNDINGS:
        return exact_maths.EXPANSIONS[name](*inputs)
    if is_exact(operation) and name in ("arith.divf", "math.sqrt"):
        return thread.correctly_rounded(operation, inputs)
    if inputs[-1].element == "f64" and name in maths.EXPANSIONS and name not in ROUNDINGS:
        return maths.EXPANSIONS[name](*inputs)
    return thread.elementwise(operation, inputs)


def _all_at_once(path: FastPath, inputs: Sequence[Fragment]) -> Fragment:
    rows, columns = max(len(x.rows) for x in inputs), max(len(x.rows[0]) for x in inputs)
    distinct = list(dict.fromkeys(zip(*(x.expanded(rows, columns).flat() for x in inputs), strict=True)))
    found = dict(zip(distinct, path.over(distinct), strict=True))
    return each(lambda *xs: found[xs], *inputs)


def _inside_abs(x: Val) -> Val | None:
    """y, if x is max(y, 0 - y)."""
    if x.owner is None or x.owner.name != "arith.maxsi":
        return None
    y, negated = operands(x.owner)
    sides = operands(negated.owner) if negated.owner is not None and negated.owner.name == "arith.subi" else None
    return y if sides and sides[0].constant == 0 and sides[1] == y else None


def _on_affine(walker: Walker, operation: ir.Operation, inputs: Sequence[Val]) -> Lowered | None:
    """Folds sums and comparisons of an affine index with a value that is constant along each row."""
    is_affine = [isinstance(walker.lowered[x], AffineIndex) for x in inputs]
    if is_affine == [True] and operation.name == "arith.sitofp" and results(operation)[0].element == "f32":
        return walker.lowered[inputs[0]].to_float("f32")
    if operation.name == "arith.sitofp" and results(operation)[0].element == "f32":
        inside = _inside_abs(inputs[0])  # abs is a free operand modifier on floats, but not on integers
        if inside is not None and isinstance(affine := walker.lowered[inside], AffineIndex):
            return each(lambda x: apply("math.absf", x), affine.to_float("f32"))
    if is_affine not in ([True, False], [False, True]):
        return None
    affine, other = (walker.lowered[x] for x in (inputs if is_affine[0] else inputs[::-1]))
    if not isinstance(other, Fragment) or len(other.rows[0]) > 1:
        return None
    match operation.name:
        case "arith.addi":
            return AffineIndex(each(Val.__add__, affine.start, other), affine.steps)
        case "arith.subi" if is_affine[0]:
            return AffineIndex(each(Val.__sub__, affine.start, other), affine.steps)
        case "arith.subi":
            return AffineIndex(each(Val.__sub__, other, affine.start), [-step for step in affine.steps])
        case "arith.cmpi" if (predicate := predicate_of(operation)) in MIRRORED:
            predicate, layout = predicate if is_affine[0] else MIRRORED[predicate], walker.layout
            regular = layout.vec << len(layout.lane_bits(1)) == layout.columns and len(affine.steps) <= WORD
            if walker.thread.tests_bits and regular and predicate.startswith("s") and len(affine.steps) > 8:
                return affine.compare_in_bits(predicate, other, layout.vec, layout.columns)
            return affine.compare(predicate, other)
    return None


def _on_bit_masks(walker: Walker, operation: ir.Operation, inputs: Sequence[Val]) -> BitMask | None:
    found = [walker.lowered[x] for x in inputs]
    counts = [x.count for x in found if isinstance(x, BitMask)]
    if not counts or operation.name not in ("arith.andi", "arith.ori", "arith.xori"):
        return None
    left, right = (
        mask if isinstance(mask, BitMask) else BitMask.of(walker.fragment(x), counts[0])
        for x, mask in zip(inputs, found, strict=True)
    )
    return left.combined(operation.name.removeprefix("arith."), right)
