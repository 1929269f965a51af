"""One tile of the backward, for either loop order: weights recomputed from the lse, and the scores' gradient.

By queries a tile is [queries, keys]. By keys it is the transpose, so that in both a program owns the rows that it sums.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from attncc.dialects.core.control import branch
from attncc.dialects.core.values import Val, apply, broadcast, constant, fma, where
from attncc.dialects.flash import FlashBackwardOp

from .inlining import Positions, Term
from .node import Program, round_up
from .preprocess import RowTerms
from .scores import hide, matmul, operand_of, sign_and_unit
from .softmax import LOG2_E
from .tensors import Buffer


@dataclass(frozen=True)
class Step:
    """The gradient hook is linear in its seed. So it is given the weights, which exist before the second product does,
    and what it returns is multiplied by `pull()` afterwards. That keeps one tile in registers meanwhile, not two."""

    first: Val  # column
    kept_weights: Val
    by_product: Val
    terms: list[Term]
    pull: Callable[[], Val]  # d_out . v * keep * gain + delta
    operands: dict[str, Val]  # the tiles that were loaded for the columns


def factors_of(program: Program) -> tuple[Val, Val]:
    """What a step's gradients of the scores, and its weights, must be multiplied by. All heads share both."""
    flash, one = program.flash, constant(1.0, program.flash.accumulator)
    factor = program.hooks.of_head(flash.factor)[0] if flash.factor is not None else one
    return factor, Val.__mul__(*program.hooks.of_head(flash.out_scales)) if flash.out_scales is not None else one


def product_factor(program: Program) -> Val:
    """What the sums for dq and dk must be multiplied by."""
    factor, slope = factors_of(program)[0], getattr(program.flash, "gradient_scale", None)
    return factor if slope is None else factor * program.hooks.of_head(slope)[0]


class Derivatives:
    """Making one loads the rows' operands."""

    def __init__(self, flash: FlashBackwardOp, program: Program, row_terms: RowTerms, pulls: bool) -> None:
        """Without `pulls`, only the weights are computed."""
        node, block = program.node, program.block
        self.flash, self.program, self.row_terms, self.by_keys = flash, program, row_terms, node.tiling.dkdv
        self.operand, self.count = operand_of(flash, node.kernel.target), node.tiling.block_n
        self.rows = Positions.starting_at(block.first_row, 0, node.tiling.block_m)
        self.factor, self.gain = factors_of(program)
        self.has_large_rows = row_terms.has_large_rows(node.kernel, *row_terms.origin(program, constant(0), 1)[:2])
        # In such a head, the multiply-add that every step has only takes off the row max. A second one then scales.
        sign, unit = sign_and_unit(self.factor)
        self.first_factor = where(self.has_large_rows, sign, row_terms.in_base(self.factor))
        self.late_factor = row_terms.in_base(unit)
        pairs = [("q", "k"), ("d_o", "v")][: 1 + pulls]
        self.pairs = [pair[::-1] if self.by_keys else pair for pair in pairs]
        self.own = {
            name: node.rows.load(
                name,
                block.b,
                block.heads,
                block.span,
                block.first_row,
                constant(0),
                (node.tiling.block_m, self.depth(name)),
            ).to(self.operand)
            for name, _ in self.pairs
        }

    def depth(self, name: str) -> int:
        size = (self.flash.q if name in ("q", "k") else self.flash.v).shape[-1]
        return round_up(size, self.program.node.kernel.target.head_multiple)

    def load(self, name: str, first: Val, column: Val, columns: int) -> Val:
        program, block = self.program, self.program.block
        box = program.node.columns.load(
            name, block.b, block.heads, program.columns, first, column, (self.count, columns)
        )
        return box.to(self.operand)

    def at(self, first: Val, covered: Val) -> Step:
        """For the columns from `first`. `covered` says that the mask keeps the whole tile."""
        flash, program, row_terms = self.flash, self.program, self.row_terms
        columns, operands, products = Positions.starting_at(first, 1, self.count), {}, []
        tiling = program.node.tiling
        queries = (first, self.count) if self.by_keys else (program.block.first_row, tiling.block_m)

        def load(terms: Buffer) -> Val:
            return row_terms.load(terms, program, *queries)

        # Reads of shared memory take long while matmuls run, so a staged row comes first if registers last.
        offset = load(row_terms.offsets) if tiling.tma_row_vectors and self.count <= 64 else None
        for own, other in self.pairs:
            operands[other] = self.load(other, first, constant(0), self.depth(other))
            products.append(matmul(flash, self.own[own], operands[other], transposed=True))

        offset = offset if offset is not None else load(row_terms.offsets)
        s = broadcast(program.on_tile(flash.score, self.rows, columns, products[0]), products[0].info)
        exponent = fma(s, self.first_factor, offset)
        (exponent,) = branch(
            self.has_large_rows,
            lambda: [fma(exponent, self.late_factor, load(row_terms.late_offsets))],
            lambda: [exponent],
        )
        exponent = hide(program, program.hooks, self.rows, columns, exponent, covered)
        p = apply("math.exp2", exponent if row_terms.base_2 else exponent * LOG2_E)
        keep = (
            program.on_tile(flash.dropout_keep, self.rows, columns)
            if flash.dropout_keep is not None
            else constant(True, "i1")
        )
        terms: list[Term] = []
        assert flash.gradient is not None
        by_product = program.on_tile(flash.gradient, self.rows, columns, products[0], p, terms=terms)
        delta = load(row_terms.deltas)

        def pull() -> Val:
            kept = where(keep, products[1], 0.0)
            return kept + delta if flash.out_scales is None else fma(kept, self.gain, delta)

        return Step(first, where(keep, p, 0.0), broadcast(by_product, p.info), terms, pull, operands)
