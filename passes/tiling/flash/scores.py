"""One tile of scores: the product of queries and keys, through the score and mask hooks."""

from __future__ import annotations

import math

from attncc.dialects import tile
from attncc.dialects.core.control import branch, yielded
from attncc.dialects.core.types import itemsize, tensor_type
from attncc.dialects.core.values import Val, broadcast, constant, where
from attncc.dialects.flash import FlashOp
from attncc.passes.target import Target

from .inlining import Hooks, Positions
from .node import Program, round_up
from .score_slope import has_bounded_slope


def operand_of(flash: FlashOp, target: Target) -> str:
    """The narrowest type that the node's matmuls may take. `range_check.py` decides whether they do."""
    operand = target.operand_type(flash.q.element, flash.mma_dtype)
    if (wider := target.wider_operand(operand)) is None:
        return operand
    # A check looks at the whole batch, on which the bits of a deterministic row must not depend.
    return (
        wider if flash.deterministic or (operand in target.coarse_operands and _shows_coarse_sums(flash)) else operand
    )


def _shows_coarse_sums(flash: FlashOp) -> bool:
    """The rounding of the weights and of a narrow output hides them, unless a mod can magnify them.

    A sum of more than 256 terms loses too much even for ordinary inputs.
    """
    given = dict(zip(flash.outputs, flash.results, strict=True))
    fine = not {"o", "amax_o", "rng_dump"}.issuperset(given) or ("o" in given and itemsize(given["o"].element) > 2)
    return fine or flash.q.shape[-1] > 256 or not has_bounded_slope(flash)


def _precision(flash: FlashOp, operand: str) -> str | None:
    """What operands of f32 may be rounded to. Head sizes decide for all of a node's matmuls, so they round alike."""
    if operand != "f32" or flash.mma_dtype == "tf32":
        return "tf32" if operand == "f32" else None
    elements = {x.element for x in (flash.q, flash.k, flash.v, flash.tensors.get("d_o", flash.q))}
    regular = all(x.shape[-1] in range(32, 257, 32) for x in (flash.q, flash.v))
    return (
        "bf16"
        if regular and elements == {flash.mma_dtype or "bf16"} == {"bf16"} and flash.accumulator == "f32"
        else None
    )


def operand_bytes(flash: FlashOp, target: Target) -> int:
    """What a target's rules go by. A CPU keeps its operands wide, but may have a matrix unit that narrows them."""
    operand = operand_of(flash, target)
    return 2 if target.narrows_to_bf16 and _precision(flash, operand) == "bf16" else itemsize(operand)


def matmul(flash: FlashOp, lhs: Val, rhs: Val, *accumulator: Val, transposed: bool = False) -> Val:
    type = tensor_type((lhs.shape[0], rhs.shape[0 if transposed else 1]), flash.accumulator)
    precision = _precision(flash, rhs.element)
    return tile.MatmulOp.create(
        [lhs, rhs, *accumulator], [type], transposed=transposed or None, precision=precision
    ).result


def sign_and_unit(factor: Val) -> tuple[Val, Val]:
    """Two numbers whose product is `factor`: 1, -1, 0 or NaN, which multiplies a score exactly, and a positive one."""
    sign = where(factor > 0.0, 1.0, where(factor < 0.0, -1.0, factor))
    return sign, where(factor > 0.0, factor, where(factor < 0.0, -factor, 1.0))


class Scores:
    """Making one loads the block's queries. The true scores are `unit`, which is positive, times those it gives."""

    def __init__(self, program: Program) -> None:
        node, flash, block = program.node, program.flash, program.block
        self.program, self.flash, self.count = program, flash, node.tiling.block_n
        self.operand = operand_of(flash, node.kernel.target)
        self.depth = round_up(flash.q.shape[-1], node.kernel.target.head_multiple)
        self.hooks, queries = program.positions()
        self.queries = Positions(queries, None if node.tiling.pack_gqa else block.first)
        self.factor = (
            program.hooks.of_head(flash.factor)[0] if flash.factor is not None else constant(1.0, flash.accumulator)
        )
        self.sign, self.unit = sign_and_unit(self.factor)
        box = node.blocks.box(node.kernel.input(flash.q), block, constant(0))
        self.q = tile.LoadOp.build(*box, (node.tiling.block_m, self.depth)).to(self.operand)

    @property
    def bound(self) -> float:
        """On the magnitude of a true score that is not hidden or NaN."""
        capped = getattr(yielded(self.flash.score)[0].owner, "name", "") == "math.tanh"
        return abs(self.factor.constant) if capped and self.factor.constant is not None else math.inf

    def load(self, name: str, keys: Positions, column: Val, columns: int) -> Val:
        """A tile of k or v, as a matmul takes it."""
        program, block = self.program, self.program.block
        assert keys.first is not None
        box = program.node.columns.load(
            name, block.b, block.first_head, program.columns, keys.first, column, (self.count, columns)
        )
        return box.to(self.operand)

    def product(self, keys: Positions) -> Val:
        return matmul(self.flash, self.q, self.load("k", keys, constant(0), self.depth), transposed=True)

    def at(self, keys: Positions, covered: Val) -> Val:
        """`covered` says that the mask keeps the whole tile."""
        return self.of_product(self.product(keys), keys, covered)

    def of_product(self, product: Val, keys: Positions, covered: Val) -> Val:
        s = broadcast(self.hooks.on_tile(self.flash.score, self.queries, keys, product), product.info)
        # Only a positive factor keeps the order of the scores, and so can wait until the maximum is known.
        (scaled,) = branch(~(self.factor > 0.0), lambda: [s * self.sign], lambda: [s])
        return hide(self.program, self.hooks, self.queries, keys, scaled, covered)


def hide(program: Program, hooks: Hooks, rows: Positions, columns: Positions, s: Val, covered: Val) -> Val:
    """-inf where the mask drops a place or its column lies past the length. A tile that is whole skips the work."""
    node, whole, limits = program.node, covered, list[tuple[Val, Val]]()
    sides = [(node.columns.side, columns, program.columns.length, s.shape[1])]
    if node.tiling.atomic_dq:  # only a sum across rows can see a row of padding
        sides.append((node.rows.side, rows, program.block.span.length, s.shape[0]))
    for side, positions, length, count in sides:
        if side.variable or isinstance(side.size, str) or side.size % count != 0:
            assert positions.first is not None
            whole &= positions.first + count <= length
            limits.append((positions.all, length))

    def masked() -> list[Val]:
        keep = constant(True, "i1")
        for indices, length in limits:
            keep &= indices < length
        if program.flash.mask is not None:
            keep &= program.on_tile(program.flash.mask, rows, columns, hooks=hooks)
        return [where(keep, s, -math.inf)]

    return branch(~whole, masked, lambda: [s])[0]
