"""Some matrix units are accurate only for inputs within a range. A node that uses one is built twice, the second time
with wider operands, and two small kernels measure its inputs to decide which of the two runs. The host never waits.

    Hopper, fp8       a product's terms are cut off 13 bits below the largest term or partial sum
    gfx90a, 16 bits   subnormal operands count as zero
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import ClassVar

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Val, apply, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.dialects.graph import shape_of
from attncc.passes.support.hooks import depends_on
from attncc.passes.target import Target, Tiling

from .node import TiledNode, filled, round_up
from .score_slope import slope_of
from .scores import operand_of
from .tensors import KernelBuilder, Kernels, split_number

WIDTH = 128  # columns in one load
MOST_PROGRAMS = 32 * WIDTH  # enough warps to keep a device's memory busy


class RangeCheck:
    """The constructor adds the kernels. A subclass says what to measure of each row, and what the largest may be."""

    TENSORS: ClassVar[tuple[str, ...]]
    MEASURES: ClassVar[int]

    def __init__(self, kernels: Kernels, flash: FlashOp) -> None:
        self.flash, self.operand = flash, operand_of(flash, kernels.target)
        tensors = {"q": flash.q, "k": flash.k, "v": flash.v} | flash.tensors
        self.tensors = {name: tensors[name] for name in self.TENSORS if name in tensors}
        count = 1 + len(self.tensors) * self.MEASURES  # the slope comes first
        self.found = kernels.allocate("f32", lambda kernel: [constant(count), self._programs(kernel)])
        self.in_range = kernels.allocate("i32", lambda kernel: [constant(1)])
        tiling = kernels.target.plain_tiling
        with kernels.kernel("measure", tiling) as kernel, kernel.grid(self._programs(kernel)) as number:
            found = [x for name in self.tensors for x in self._measure(kernel, name, number)]
            for n, x in enumerate([self._slope(kernel, number), *found]):
                tile.StoreScalarOp.create([x, kernel.buffer(self.found, written=True), constant(n), number])
        with kernels.kernel("check_range", tiling) as kernel, kernel.grid(constant(1)):
            slope, *largest = (self._largest(kernel, n) for n in range(count))
            by_name = {name: largest[n * self.MEASURES :][: self.MEASURES] for n, name in enumerate(self.tensors)}
            in_range = where(self.allows(slope, by_name), constant(1), 0)
            tile.StoreScalarOp.create([in_range, kernel.buffer(self.in_range, written=True), constant(0)])

    def terms(self, sizes: Val) -> list[tuple[str, Val]]:
        """From the elements' magnitudes, two tiles to reduce along their rows, each with "sum" or "max"."""
        raise NotImplementedError

    def measures(self, *reduced: Val) -> list[Val]:
        """From each row's reduced `terms`."""
        raise NotImplementedError

    def allows(self, slope: Val, largest: Mapping[str, list[Val]]) -> Val:
        """From the bound on the score's slope, and each tensor's largest measures."""
        raise NotImplementedError

    def passed(self, kernel: KernelBuilder) -> Val:
        return tile.GatherOp.build(kernel.buffer(self.in_range), [constant(0)]).ne(0)

    def _blocks(self, kernel: KernelBuilder, name: str) -> tuple[TiledNode, Val, Val]:
        """How a tensor's rows are cut up, its heads, and its blocks."""
        plain, dkdv = kernel.target.plain_tiling, name in ("k", "v")
        node = TiledNode(self.flash, kernel, Tiling(plain.block_m, plain.block_n, dkdv=dkdv))
        heads = kernel.size(shape_of(self.tensors[name])[1])
        return node, heads, node.blocks.batches * heads * node.blocks.per_head

    def _programs(self, kernel: KernelBuilder) -> Val:
        blocks = reduce(maximum, [self._blocks(kernel, name)[2] for name in self.tensors], constant(1))
        return ceil_div(minimum(blocks, MOST_PROGRAMS), WIDTH) * WIDTH

    def _slope(self, kernel: KernelBuilder, number: Val) -> Val:
        node = self._blocks(kernel, "q")[0]
        heads = node.blocks.head_groups

        def step(index: Val, state: list[Val]) -> list[Val]:
            b, h = index // heads, index % heads
            program = node.program(b, h, node.blocks.first_block(b) if node.blocks.seqlen.packed else constant(0))
            return [maximum(state[0], slope_of(program.hooks))]

        return loop(number, node.blocks.sequences * heads, self._programs(kernel), [constant(0.0, "f32")], step)[0]

    def _measure(self, kernel: KernelBuilder, name: str, number: Val) -> list[Val]:
        """Over one program's share of the tensor's blocks. A row with NaN is skipped: no operand type helps it."""
        (node, heads, count), size = self._blocks(kernel, name), self.tensors[name].shape[-1]
        width = round_up(-(-size // -(-size // WIDTH)), 32)
        zeros = filled(0.0, "f32", node.tiling.block_m, 1)

        def step(index: Val, state: list[Val]) -> list[Val]:
            place, head, batch = split_number(index, node.blocks.per_head, heads)
            program = node.program(batch, head * node.rows.group_size(name), place)
            block, seen = program.block, program.block.in_bounds
            if node.tiling.dkdv and (hook := self.flash.key_range) and not depends_on(self.flash, "key_range", "h"):
                start, stop = program.hooks.of_head(hook, constant(0), maximum(program.columns.length - 1, 0))
                seen &= (start <= block.last) & (block.first < stop)

            def add(column: Val, sums: list[Val]) -> list[Val]:
                box = block.b, block.heads, block.span, block.first_row, column, (node.tiling.block_m, width)
                sizes = apply("math.absf", node.rows.load(name, *box).to("f32"))
                return [
                    (maximum if kind == "max" else Val.__add__)(before, tile.ReduceOp.build(kind, x))
                    for before, (kind, x) in zip(sums, self.terms(sizes), strict=True)
                ]

            found = self.measures(*loop(0, where(seen, constant(size), 0), width, [zeros] * 2, add, unroll=False))
            return list(map(maximum, found, state))

        rows = loop(number, count, self._programs(kernel), [zeros] * self.MEASURES, step, unroll=False)
        return [tile.ReduceAllOp.build("max", x) for x in rows]

    def _largest(self, kernel: KernelBuilder, measure: int) -> Val:
        origin, shape = [constant(measure), constant(0), constant(0)], (MOST_PROGRAMS // WIDTH, WIDTH)
        found = tile.LoadOp.build(kernel.buffer(self.found, columns=WIDTH), origin, (1, 2), shape)
        return tile.ReduceAllOp.build("max", tile.ReduceOp.build("max", found))


class CoarseSums(RangeCheck):
    """No partial sum exceeds the product of two rows' norms, even where the terms cancel.

    Small terms after large ones lose most, so a row's squared norm counts up to five times if a few elements make most
    of it. In a normal row it counts once: |x|_1^2 = 0.64 D |x|_2^2. At the limit, in the simulator's model of the sum,
    scores lose about what P does by rounding to fp8. Standard normal rows reach 26 to 31.
    """

    TENSORS, MEASURES, LIMIT = ("q", "k"), 1, 34.0

    def terms(self, sizes: Val) -> list[tuple[str, Val]]:
        return [("sum", sizes), ("sum", sizes * sizes)]

    def measures(self, *reduced: Val) -> list[Val]:
        total, squares = reduced
        return [maximum(squares, squares * 5.0 - total * total * (6.25 / self.flash.q.shape[-1]))]

    def allows(self, slope: Val, largest: Mapping[str, list[Val]]) -> Val:
        return slope * apply("math.sqrt", largest["q"][0] * largest["k"][0]) <= self.LIMIT


class FlushedOperands(RangeCheck):
    """Any large tensor of f16 has a few subnormals. They may be dropped if that is no worse than a rounding: of the
    largest element in their row, and of an element of P."""

    TENSORS, MEASURES = ("q", "k", "v", "d_o"), 3
    LEAST_NORMAL: ClassVar = {"f16": 2.0**-14, "bf16": 2.0**-126}
    ROUNDING = 2.0**-11

    def terms(self, sizes: Val) -> list[tuple[str, Val]]:
        return [("max", sizes), ("sum", where(sizes < self.LEAST_NORMAL[self.operand], sizes, 0.0))]

    def measures(self, *reduced: Val) -> list[Val]:
        largest, total = reduced
        if self.operand == "f16":
            tiny = (total > 0.0) & (largest * (self.ROUNDING / 2) < self.LEAST_NORMAL["f16"])
        else:  # dS, which is scaled up only in f16, is far smaller than d_out and v
            tiny = (largest > 0.0) & (largest < 2.0**-80)
        return [largest, total, where(tiny, constant(1.0, "f32"), 0.0)]

    def allows(self, slope: Val, largest: Mapping[str, list[Val]]) -> Val:
        (top_q, lost_q, _), (top_k, lost_k, _) = largest["q"], largest["k"]
        lost, tiny = lost_q * top_k + lost_k * top_q, reduce(maximum, [x[2] for x in largest.values()])
        return tiny.eq(0.0) & (lost.eq(0.0) | (slope * lost <= self.ROUNDING))


def range_check_for(flash: FlashOp, target: Target) -> type[RangeCheck] | None:
    operand = operand_of(flash, target)
    if operand in target.coarse_operands:
        return CoarseSums
    return FlushedOperands if target.wider_operand(operand) else None
