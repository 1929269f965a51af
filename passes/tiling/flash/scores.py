"""One tile of scores, S = mask(score(Q K^T)). A hook is a region of `attn.flash` that holds options and mods."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import branch, loop, yielded
from attncc.dialects.core.types import itemsize, tensor_type
from attncc.dialects.core.values import Val, broadcast, constant, where
from attncc.dialects.flash import FlashOp
from attncc.passes.support.hooks import greatest_sizes
from attncc.passes.target import FEW_QUERIES, Target

from .inlining import Hooks, Positions
from .node import Program, filled, round_up
from .score_slope import has_bounded_slope

Chunk = Callable[[Val, int], Val]  # loads so many columns of an operand, from the first that is given


def operand_of(flash: FlashOp, target: Target) -> str:
    """The narrowest type that the node's matmuls may take. `range_check.py` decides whether they do."""
    operand = target.operand_type(flash.q.element, flash.mma_dtype)
    if (wider := target.wider_operand(operand)) is None:
        return operand
    # The range check looks at the whole batch, and a deterministic row must not depend on the rest of the batch.
    too_coarse = operand in target.coarse_operands and (_exposes_accumulation_error(flash) or _is_memory_bound(flash))
    return wider if flash.deterministic or too_coarse else operand


def _is_memory_bound(flash: FlashOp) -> bool:
    """Decoding gains nothing from a faster matmul, and the range check would read k again."""
    return greatest_sizes(flash)[2] <= FEW_QUERIES or "page_table_k" in flash.inputs


def _exposes_accumulation_error(flash: FlashOp) -> bool:
    """Hopper's fp8 MMA sums in fewer bits than f32. Rounding P and a narrow output hides that, unless a mod can
    magnify it. With a head above 256 it shows even for ordinary inputs.
    """
    given = dict(zip(flash.outputs, flash.results, strict=True))
    precise = not {"o", "amax_o", "rng_dump"}.issuperset(given) or ("o" in given and itemsize(given["o"].element) > 2)
    return precise or flash.q.shape[-1] > 256 or not has_bounded_slope(flash)


def _precision(flash: FlashOp, operand: str) -> str | None:
    """The MMA input precision for f32 operands (tf32, bf16 or None), the same for all of a node's matmuls."""
    if operand != "f32" or flash.mma_dtype == "tf32":
        return "tf32" if operand == "f32" else None
    elements = {x.element for x in (flash.q, flash.k, flash.v, flash.tensors.get("d_o", flash.q))}
    regular = all(x.shape[-1] in range(32, 257, 32) for x in (flash.q, flash.v))
    all_bf16 = elements == {flash.mma_dtype or "bf16"} == {"bf16"}
    return "bf16" if regular and all_bf16 and flash.accumulator == "f32" else None


def operand_bytes(flash: FlashOp, target: Target) -> int:
    """The item size by which a target's `TileRule` is chosen."""
    operand = operand_of(flash, target)
    return 2 if target.narrows_to_bf16 and _precision(flash, operand) == "bf16" else itemsize(operand)


def matmul(flash: FlashOp, lhs: Val, rhs: Val, *accumulator: Val, transposed: bool = False) -> Val:
    type = tensor_type((lhs.shape[0], rhs.shape[0 if transposed else 1]), flash.accumulator)
    precision = _precision(flash, rhs.element)
    return tile.MatmulOp.create(
        [lhs, rhs, *accumulator], [type], transposed=transposed or None, precision=precision
    ).result


def product_in_chunks(program: Program, depth: int, lhs: Chunk, rhs: Chunk) -> Val:
    """`lhs @ rhs.T` over `depth` columns, of which `block_d` are loaded at a time."""
    flash, tiling = program.flash, program.node.tiling

    def add(column: Val, sums: list[Val]) -> list[Val]:
        return [matmul(flash, lhs(column, tiling.block_d), rhs(column, tiling.block_d), sums[0], transposed=True)]

    zeros = filled(0.0, flash.accumulator, tiling.block_m, tiling.block_n)
    return loop(0, depth, tiling.block_d, [zeros], add, unroll=False)[0]


def sign_and_scale(factor: Val) -> tuple[Val, Val]:
    """Splits `factor` into a sign (1, -1, 0 or NaN), which multiplies exactly, and a positive scale."""
    sign = where(factor > 0.0, 1.0, where(factor < 0.0, -1.0, factor))
    return sign, where(factor > 0.0, factor, where(factor < 0.0, -factor, 1.0))


class Scores:
    """The constructor loads the block of Q. Tiles of S come out without `scale`, which the softmax applies."""

    def __init__(self, program: Program) -> None:
        node, flash, block = program.node, program.flash, program.block
        self.program, self.flash = program, flash
        self.operand = operand_of(flash, node.kernel.target)
        self.d_qk = round_up(flash.q.shape[-1], node.kernel.target.head_multiple)
        self.hooks, queries = program.positions()
        self.queries = Positions(queries, None if node.tiling.pack_gqa else block.first)
        self.factor = program.factor()
        self.sign, self.scale = sign_and_scale(self.factor)
        self.q = self._load_q(constant(0), self.d_qk) if self.d_qk <= node.tiling.block_d else None

    def _load_q(self, column: Val, columns: int) -> Val:
        node = self.program.node
        box = node.blocks.box(node.kernel.input(self.flash.q), self.program.block, column)
        return tile.LoadOp.build(*box, (node.tiling.block_m, columns)).to(self.operand)

    def _load_k(self, keys: Positions, column: Val, columns: int) -> Val:
        assert keys.first is not None
        return self.program.load("k", keys.first, column, columns).to(self.operand)

    @property
    def bound(self) -> float:
        """A softcap's bound on |scale * S|, leaving aside masked scores and NaN."""
        capped = getattr(yielded(self.flash.score)[0].owner, "name", "") == "math.tanh"
        return abs(self.factor.constant) if capped and self.factor.constant is not None else math.inf

    def load_k(self, keys: Positions) -> Val:
        return self._load_k(keys, constant(0), self.d_qk)

    def product(self, keys: Positions, k: Val | None = None) -> Val:
        if self.q is None:
            return product_in_chunks(self.program, self.d_qk, self._load_q, partial(self._load_k, keys))
        return matmul(self.flash, self.q, self.load_k(keys) if k is None else k, transposed=True)

    def at(self, keys: Positions, is_full: Val) -> Val:
        """`is_full` says that the mask keeps the whole tile."""
        return self.of_product(self.product(keys), keys, is_full)

    def of_product(self, product: Val, keys: Positions, is_full: Val) -> Val:
        s = broadcast(self.hooks.on_tile(self.flash.score, self.queries, keys, product), product.info)
        # Apply the sign now: only a positive scale commutes with the row max.
        signed = ~(self.factor > 0.0)
        (scaled,) = branch(tile.AnyOp.build(signed) if signed.shape else signed, lambda: [s * self.sign], lambda: [s])
        return apply_mask(self.program, self.hooks, self.queries, keys, scaled, is_full)


def apply_mask(program: Program, hooks: Hooks, rows: Positions, columns: Positions, s: Val, is_full: Val) -> Val:
    """-inf where the mask is false or the column is past the length. A full block skips the work."""
    node, limits = program.node, list[tuple[Val, Val]]()
    sides = [(node.columns.seqlen, columns, program.columns.length, s.shape[1])]
    if node.tiling.atomic_dq:  # the dQ MMA sums across rows, so padded rows must be masked too
        sides.append((node.rows.seqlen, rows, program.block.span.length, s.shape[0]))
    for seqlen, positions, length, count in sides:
        if seqlen.variable or isinstance(seqlen.size, str) or seqlen.size % count != 0:
            assert positions.first is not None
            is_full &= positions.first + count <= length
            limits.append((positions.all, length))

    def masked() -> list[Val]:
        keep = constant(True, "i1")
        for indices, length in limits:
            keep &= indices < length
        if program.flash.mask is not None:
            keep &= hooks.on_tile(program.flash.mask, *program.queries_first(rows, columns))
        return [where(keep, s, -math.inf)]

    return branch(~is_full, masked, lambda: [s])[0]
