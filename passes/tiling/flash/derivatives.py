"""One tile of the backward: P recomputed from the LSE, and dS = P * (dP - delta), through the score mod's derivative.

In the dQ kernel a tile is [queries, keys]. In the dKdV kernel it is the transpose, so a program always owns its rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import arguments, branch, loop, operands
from attncc.dialects.core.values import Val, apply, broadcast, constant, fma, where
from attncc.dialects.flash import AccumulateOp, FlashBackwardOp
from attncc.passes.support.rewriting import dependents

from .block_sparse import BlockSparseIndices, KvIterator, kv_iterator
from .head_columns import head_multiple, padded_size
from .inlining import Positions, Term
from .node import Program, round_up
from .preprocess import LseAndDelta
from .scores import apply_mask, matmul, operand_of, product_in_chunks, sign_and_scale
from .softmax import LOG2_E
from .tensors import Buffer


@dataclass(frozen=True)
class BackwardStep:
    """dS = ds_factor * dp_minus_delta(). The gradient hook is linear in its seed, so it is seeded with P, which is
    ready before dP is. That keeps one tile in registers meanwhile, not two."""

    first: Val  # column
    kept_p: Val  # P after dropout
    ds_factor: Val  # P times the derivative of the score by Q K^T
    terms: list[Term]  # for the tensors that the score reads. With any, all of dS is in `dp_minus_delta`
    dp_minus_delta: Callable[[], Val]  # dO V^T * keep * out_scale - delta
    operands: dict[str, Val]  # the tiles that were loaded for the columns


Visit = Callable[[BackwardStep, list[Val]], list[Val]]


def out_scale_of(program: Program) -> Val:
    """The scale that a step leaves out of P. The query heads of one head of v share it."""
    hook = program.flash.out_scales
    return constant(1.0, program.flash.accumulator) if hook is None else Val.__mul__(*program.hooks.of_head(hook))


def product_factor(program: Program) -> Val:
    """The scale that the epilogue applies to dQ and dK."""
    factor, slope = program.factor(), getattr(program.flash, "gradient_scale", None)
    return factor if slope is None else factor * program.hooks.of_head(slope)[0]


def _times_or_zero(x: Val, y: Val, is_zero: Val) -> Val:
    """x * y, or 0. Constant factors of x stay outside, so that x and -x share the rest."""
    sides = operands(x.owner) if x.owner is not None and x.owner.name == "arith.mulf" else None
    if sides and math.isfinite(sides[1].constant or math.inf):
        return _times_or_zero(sides[0], y, is_zero) * sides[1]
    return where(is_zero, 0.0, x * y)


class _Gradient:
    """The gradient hook on one tile. Construct it beside the score, whose intermediate tiles it shares.

    P comes only after the branches for masks. A hook that guards against infinite slopes, as all but the simplest do,
    is therefore seeded with 1 at once: one tile of slopes then waits for P, rather than all that they are made from.
    So is one with terms, whose slopes all multiply the same dS.
    """

    def __init__(self, program: Program, rows: Positions, columns: Positions, product: Val) -> None:
        assert isinstance(program.flash, FlashBackwardOp) and program.flash.gradient is not None
        hook = program.flash.gradient
        self.inline, self.terms = partial(program.on_tile, hook, rows, columns, product), list[Term]()
        on_seed = dependents(hook, arguments(hook)[1:2])
        self.is_guarded = any(x.owner is not None and x.owner.name == "arith.cmpf" for x in on_seed)
        is_early = self.is_guarded or AccumulateOp.all_in(hook)
        self.slope = self.inline(constant(1.0, product.element), terms=self.terms) if is_early else None

    def seeded_with(self, p: Val) -> Val:
        if self.slope is None:
            return self.inline(p)
        return self.times(self.slope, p, p.eq(0.0)) if self.is_guarded else p * self.slope

    def times(self, slope: Val, seed: Val, is_masked: Val) -> Val:
        """A masked score gives 0, even times NaN."""
        may_be_infinite = self.is_guarded and not (slope.constant is not None and math.isfinite(slope.constant))
        return _times_or_zero(slope, seed, is_masked) if may_be_infinite else where(is_masked, 0.0, seed) * slope


class Derivatives:
    """The constructor loads the rows' operands: Q and dO, or in a dKdV kernel K and V."""

    def __init__(
        self,
        flash: FlashBackwardOp,
        program: Program,
        stats: LseAndDelta,
        needs_dp: bool,
        own: dict[str, Val] | None = None,
    ) -> None:
        """Without `needs_dp`, only P is computed. `own` has those operands, if they are loaded already."""
        node, block = program.node, program.block
        self.flash, self.program, self.stats, self.dkdv = flash, program, stats, node.tiling.dkdv
        self.operand, self.count = operand_of(flash, node.kernel.target), node.tiling.block_n
        self.rows = Positions.starting_at(block.first_row, 0, node.tiling.block_m)
        self.factor, self.out_scale = program.factor(), out_scale_of(program)
        self.has_large_rows = stats.has_large_rows(node.kernel, *stats.origin(program, constant(0), 1)[:2])
        # In such a head, the usual FMA only subtracts the row max, and a second one scales (see renormalise.py).
        sign, scale = sign_and_scale(self.factor)
        self.first_factor = where(self.has_large_rows, sign, stats.in_base(self.factor))
        self.late_factor = stats.in_base(scale)
        pairs = [("q", "k"), ("d_o", "v")][: 1 + needs_dp]
        self.pairs = [pair[::-1] if self.dkdv else pair for pair in pairs]
        whole = [name for name, _ in self.pairs if self.depth(name) <= node.tiling.block_d]
        self.own = own or {name: self._load_own(name, constant(0), self.depth(name)) for name in whole}

    def depth(self, name: str) -> int:
        size = (self.flash.q if name in ("q", "k") else self.flash.v).shape[-1]
        return round_up(size, head_multiple(self.program.node.tiling, self.program.node.kernel.target))

    def _load_own(self, name: str, column: Val, columns: int) -> Val:
        node, block = self.program.node, self.program.block
        at = (block.b, block.heads, block.span, block.first_row)
        return node.rows.load(name, *at, column, (node.tiling.block_m, columns)).to(self.operand)

    def load(self, name: str, first: Val, column: Val, columns: int) -> Val:
        return self.program.load(name, first, column, columns).to(self.operand)

    def _load_for_slices(self, name: str, first: Val) -> Val:
        node = self.program.node
        return self.load(name, first, constant(0), padded_size(self.depth(name), node.tiling, node.kernel.target))

    def right_operand(self, name: str, step: BackwardStep, column: Val, columns: int) -> Val:
        """Those columns of the step's tile, for a gradient's matmul."""
        loaded = step.operands.get(name)
        if self.program.node.tiling.slices_head:
            whole = self._load_for_slices(name, step.first) if loaded is None else loaded
            return tile.SliceOp.build(whole, column, columns)
        if loaded is not None and loaded.shape[1] == columns:
            return loaded
        return self.load(name, step.first, column, columns)

    def _products(self, first: Val) -> tuple[list[Val], dict[str, Val]]:
        """S and perhaps dP, and the tiles that were loaded whole for them."""
        operands: dict[str, Val] = {}
        slices = self.program.node.tiling.slices_head and len(self.pairs) > 1

        def product(own: str, other: str) -> Val:
            depth = self.depth(other)
            if own not in self.own:
                chunks = partial(self._load_own, own), partial(self.load, other, first)
                return product_in_chunks(self.program, depth, *chunks)
            if slices and other in ("q", "k"):
                operands[other] = self._load_for_slices(other, first)
                rhs = tile.SliceOp.build(operands[other], constant(0), depth)
            else:
                operands[other] = rhs = self.load(other, first, constant(0), depth)
            return matmul(self.flash, self.own[own], rhs, transposed=True)

        # The sliced tile is held to the end of a step. With dP first, its next copy has that matmul to hide behind.
        order = -1 if slices else 1
        return [product(*pair) for pair in self.pairs[::order]][::order], operands

    def iterator(self, sparse: BlockSparseIndices | None) -> KvIterator:
        upwards = kv_iterator(self.program, sparse)
        return upwards.reversed() if self.program.node.tiling.walks_down else upwards

    def main_loop(self, sparse: BlockSparseIndices | None, state: list[Val], visit: Visit) -> list[Val]:
        iterator = self.iterator(sparse)

        def step(number: Val, state: list[Val]) -> list[Val]:
            n_block, is_full = iterator.tile_at(number)
            return visit(self.at(n_block * self.count, is_full), state)

        return loop(iterator.start, iterator.stop, 1, state, step)

    def at(self, first: Val, is_full: Val) -> BackwardStep:
        """For the columns from `first`. `is_full` says that the mask keeps the whole tile."""
        flash, program, stats = self.flash, self.program, self.stats
        columns, tiling = Positions.starting_at(first, 1, self.count), program.node.tiling
        queries = (first, self.count) if self.dkdv else (program.block.first_row, tiling.block_m)

        def load(terms: Buffer) -> Val:
            return stats.load(terms, program, *queries)

        # Shared memory is slow while matmuls run, so read the LSE before them if there are registers to spare.
        offset = load(stats.offsets) if tiling.tma_row_vectors and self.count <= 64 else None
        products, operands = self._products(first)
        offset = offset if offset is not None else load(stats.offsets)
        s = broadcast(program.on_tile(flash.score, self.rows, columns, products[0]), products[0].info)
        gradient = _Gradient(program, self.rows, columns, products[0])
        exponent = fma(s, self.first_factor, offset)
        (exponent,) = branch(
            self.has_large_rows,
            lambda: [fma(exponent, self.late_factor, load(stats.late_offsets))],
            lambda: [exponent],
        )
        exponent = apply_mask(program, program.hooks, self.rows, columns, exponent, is_full)
        p = apply("math.exp2", exponent if stats.base_2 else exponent * LOG2_E)
        dropout = flash.dropout_keep
        keep = program.on_tile(dropout, self.rows, columns) if dropout is not None else constant(True, "i1")
        ds_factor = gradient.seeded_with(p)
        neg_delta = load(stats.neg_deltas)

        def dp_minus_delta() -> Val:
            kept = where(keep, products[1], 0.0)
            return kept + neg_delta if flash.out_scales is None else fma(kept, self.out_scale, neg_delta)

        kept_p = where(keep, p, 0.0)
        if not gradient.terms or len(products) == 1:
            return BackwardStep(first, kept_p, broadcast(ds_factor, p.info), [], dp_minus_delta, operands)
        # In a dKdV kernel, P is already 0 in padded rows.
        is_masked = p.eq(0.0) if self.dkdv else p.eq(0.0) | ~program.block.real_rows(tiling.block_m)

        def times_ds(slope: Val | None) -> Val:
            assert slope is not None
            return gradient.times(slope, p * dp_minus_delta(), is_masked)

        terms = [replace(term, value=times_ds(term.value) * self.factor) for term in gradient.terms]
        return BackwardStep(first, kept_p, constant(1.0, p.element), terms, lambda: times_ds(gradient.slope), operands)
