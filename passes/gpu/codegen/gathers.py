"""Gathers at computed indices in global memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from attncc.dialects import tile
from attncc.dialects.core.control import branch, operands
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, constant, predicate_of
from attncc.passes.support.rewriting import backward_slice, dependents

from .affine_indices import AffineIndex
from .fragments import Fragment, access_of, each, into_entries
from .memory import GlobalTensor
from .walker import Walker


def offsets_of(tensor: GlobalTensor, indices: Sequence[Fragment]) -> Fragment:
    offsets = Fragment.of(tensor.offset)
    # Smaller fragments first, so that the part of the address which a row shares is computed once.
    for index, stride in sorted(zip(indices, tensor.strides, strict=False), key=lambda pair: len(pair[0].flat())):
        offsets = each(Val.__add__, offsets, each(lambda x, stride=stride: x.to("i64") * stride, index))
    return offsets


def gather(walker: Walker, op: tile.GatherOp) -> Fragment:
    tensor, indices = walker.lowered[op.tensor], [walker.fragment(index) for index in op.indices]
    elements = _gather_affine(walker, op, indices) or each(partial(load_element, tensor), offsets_of(tensor, indices))
    return Fragment([into_entries(row, tensor.element) for row in elements.rows])


def load_element(tensor: GlobalTensor, at: Val) -> Val:
    return tensor.memory.load(at, *access_of(tensor.element, 1))[0]


def _gather_affine(walker: Walker, op: tile.GatherOp, indices: Sequence[Fragment]) -> Fragment | None:
    """For table[h, i - j]: if no index needs clamping and the table is contiguous, all loads share one address."""
    tensor, size = walker.lowered[op.tensor], itemsize(op.tensor.element)
    if not indices or any(len(index.flat()) > 1 for index in indices[:-1]):
        return None
    raw, lows, highs = unclamped(op.indices[-1])
    if not isinstance(affine := walker.lowered[raw], AffineIndex):
        return None
    fits = [tensor.strides[-1].eq(size)]
    for (start,) in affine.start.rows:
        first, last = (start.to("i64") + step for step in (min(affine.steps), max(affine.steps)))
        fits += [first >= walker.scalar(low).to("i64") for low in lows] + [first >= 0]
        fits += [last <= walker.scalar(high).to("i64") for high in highs]
    line = tensor.at([*(index.scalar for index in indices[:-1]), constant(0)])
    near = affine.along_diagonals(lambda start: line + start.to("i64") * size, lambda step: step * size)
    places = list(dict.fromkeys(near.flat()))

    def with_clamps() -> list[Val]:
        clamped = dict(zip(near.flat(), rematerialised(walker, op.indices[-1]).flat(), strict=True))
        loaded = [load_element(tensor, line + clamped[at].to("i64") * tensor.strides[-1]) for at in places]
        walker.thread.opaque(constant(0))  # or LLVM merges the two sides' loads, and each needs an address again
        return loaded

    anywhere = walker.thread.any_lane(~reduce(Val.__and__, fits))
    loaded = branch(anywhere, with_clamps, lambda: [load_element(tensor, at) for at in places])
    return each(dict(zip(places, loaded, strict=True)).__getitem__, near)


def rematerialised(walker: Walker, index: Val) -> Fragment:
    """Recomputes a clamped affine index at its use, so that its entries take no registers until then."""
    raw, before = unclamped(index)[0], walker.lowered
    if not isinstance(affine := before[raw], AffineIndex) or raw == index:
        return walker.fragment(index)
    assert index.owner is not None
    changed = dependents(index.owner.block, [raw])
    walker.lowered = before | {raw: AffineIndex(each(walker.thread.opaque, affine.start), affine.steps)}
    walker.run([op for op in backward_slice(index.owner.block, [index]) if not changed.isdisjoint(operands(op))])
    found, walker.lowered = walker.fragment(index), before
    return found


def unclamped(index: Val) -> tuple[Val, list[Val], list[Val]]:
    """Strips clamps and negative-index wrapping. Returns the raw index, and its scalar lower and upper bounds."""
    lows, highs = list[Val](), list[Val]()
    while (owner := index.owner) is not None:
        inputs = operands(owner)
        if owner.name in ("arith.minsi", "arith.maxsi") and (bound := _scalar_in(inputs[1])) is not None:
            (highs if owner.name == "arith.minsi" else lows).append(bound)
            index = inputs[0]
        elif owner.name == "arith.select" and _is_below_zero(inputs[0], inputs[2]):
            index = inputs[2]
        else:
            break
    return index, lows, highs


def _scalar_in(x: Val) -> Val | None:
    spread = tile.BroadcastOp.match(x.owner)
    return spread.source if spread and not spread.source.shape else None


def _is_below_zero(condition: Val, x: Val) -> bool:
    test = condition.owner
    if test is None or test.name != "arith.cmpi" or predicate_of(test) != "slt":
        return False
    return operands(test)[0] == x and operands(test)[1].constant == 0
