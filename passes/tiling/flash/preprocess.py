"""The backward's preprocess kernel, which stores the LSE and delta of each query, both negated.

    offset = -lse, so that P = exp(S + offset)        -delta = d_lse - rowsum(dO * O)

A row that is padding or sees no key gets an offset of -inf, and so P = 0. A head with a large lse is flagged, and
`renormalise` splits its offsets in two. Each head's rows are padded to whole tiles, so that the dKdV and dQ kernels
load them without a bounds check.
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace

from attncc.dialects import tile
from attncc.dialects.core.control import loop, when
from attncc.dialects.core.values import Val, apply, constant, fma, maximum, minimum, where
from attncc.dialects.flash import FlashBackwardOp
from attncc.passes.target import Tiling

from .node import Program, TiledNode, filled, round_up
from .one_pass import OnePassSchedule
from .softmax import LOG2_E, exp
from .tensors import Buffer, KernelBuilder, Kernels, split_number

# Up to here, the rounding of an lse moves an element of P by less than 2^-17 of itself in f32, and 2^-40 in f64.
LARGE_LSE = {"f32": 2.0**7, "f64": 2.0**13}


class LseAndDelta:
    """The constructor adds the kernel. `granule` is a multiple of every kernel's tile of queries.

    With `base_2`, offsets are in base 2. For `one_pass`, it also resets that, and clears the dQ accumulator.
    """

    def __init__(
        self, kernels: Kernels, flash: FlashBackwardOp, granule: int, base_2: bool, one_pass: OnePassSchedule | None
    ) -> None:
        plain = kernels.target.plain_tiling
        self.flash, self.base_2, self.one_pass = flash, base_2, one_pass
        self.blocking = Tiling(math.lcm(granule, plain.block_m, plain.block_n), plain.block_n)
        self.offsets, self.neg_deltas, self.late_offsets = (
            kernels.allocate(flash.accumulator, self._shape) for _ in range(3)
        )
        self.large_heads = kernels.allocate("i32", lambda kernel: self._shape(kernel)[:2])
        self.sink_terms = kernels.allocate(flash.accumulator, self._shape) if "dsinks" in flash.outputs else None
        self.depth = round_up(flash.q.shape[-1], kernels.target.head_multiple)
        self.dq_accum = None
        if one_pass:
            self.dq_accum = kernels.allocate(
                "f32", lambda k: [*self._shape(k), constant(self.depth)], fragment_order=True
            )
        with kernels.kernel("preprocess", plain) as kernel:
            count = self.piece_count(kernel)
            others = one_pass.resetting_programs(kernel) if one_pass else constant(0)
            with kernel.grid(count + others) as number:
                if one_pass:
                    with when(number < others):
                        one_pass.reset(kernel, number)
                with when(number >= others) if one_pass else nullcontext():
                    self._prepare(kernel, *self.piece(kernel, count + others - 1 - number))

    def _shape(self, kernel: KernelBuilder) -> list[Val]:
        queries = TiledNode(self.flash, kernel, self.blocking).blocks
        return [queries.batches, queries.head_groups, queries.per_head * queries.rows]

    def piece_count(self, kernel: KernelBuilder) -> Val:
        return TiledNode(self.flash, kernel, self.blocking).blocks.count * (
            self.blocking.block_m // kernel.tiling.block_m
        )

    def piece(self, kernel: KernelBuilder, number: Val) -> tuple[Program, list[Val]]:
        """For a kernel without matmuls: a program of some queries, and their origin in the buffers.

        Pieces should run in reverse, so that the main kernel starts on what is still in L2, and so does the next one.
        """
        with kernel.prologue:
            node, rows = TiledNode(self.flash, kernel, self.blocking), kernel.tiling.block_m
        blocks, pieces = node.blocks, self.blocking.block_m // rows
        piece, index, h, batch = split_number(number, pieces, blocks.per_head, blocks.head_groups)
        block = blocks.block(batch, h, index)
        program = Program(node, replace(block, first_row=block.first_row + piece * rows))
        return program, [batch, h, index * self.blocking.block_m + piece * rows]

    def _prepare(self, kernel: KernelBuilder, program: Program, origin: list[Val]) -> None:
        flash, real, rows = self.flash, self.flash.accumulator, kernel.tiling.block_m
        twice = 2 * kernel.tiling.block_n  # which puts more loads in flight
        width = kernel.tiling.block_n if flash.v.shape[-1] % twice else twice
        node, block = program.node, program.block
        inside = replace(block, first_row=minimum(block.first_row, node.blocks.seqlen.storage - 1))

        def add(column: Val, sums: list[Val]) -> list[Val]:
            boxes = (node.blocks.box(kernel.input(flash.tensors[name]), inside, column) for name in ("d_o", "o"))
            d_o, o = (tile.LoadOp.build(*box, (rows, width)).to(real) for box in boxes)
            return [fma(d_o, o, sums[0])]

        zeros = filled(0.0, real, rows, width)
        neg_delta = -tile.ReduceOp.build("sum", loop(0, flash.v.shape[-1], width, [zeros], add)[0])
        if "d_lse" in flash.inputs:
            neg_delta += self._like_lse("d_lse", program, rows)
        lse = self.lse_of(program, rows)
        # An lse of NaN reaches the visible keys through P. In delta, it would reach masked ones too.
        neg_delta, offset = where(apply("math.absf", lse) < math.inf, neg_delta, 0.0), self.offset_of(lse)
        terms = {self.offsets: self.in_base(offset), self.neg_deltas: neg_delta}
        if self.sink_terms and flash.sink is not None:
            terms[self.sink_terms] = exp(program.hooks.of_head(flash.sink)[0] + offset) * neg_delta
        self.store(kernel, terms, origin)
        with when((origin[2] + rows).eq(node.blocks.per_head * self.blocking.block_m)):  # a head's first program
            self._flag_head(node, *origin[:2])
        if self.dq_accum and self.one_pass:
            sums = kernel.buffer(self.dq_accum, written=True)
            with when(self.one_pass.needs_zeros(program)):
                tile.StoreOp.create([filled(0.0, "f32", rows, self.depth), sums, *origin, constant(0)], axes=(2, 3))

    def _like_lse(self, name: str, program: Program, rows: int) -> Val:
        blocks, tensor = program.node.blocks, program.node.kernel.input(self.flash.tensors[name])
        inside = replace(program.block, first_row=minimum(program.block.first_row, blocks.seqlen.storage - 1))
        column = constant(0) if len(tensor.shape) == 4 else None  # of the shape [B, H, S, 1]
        return tile.LoadOp.build(*blocks.box(tensor, inside, column), (rows, 1)).to(self.flash.accumulator)

    def lse_of(self, program: Program, rows: int) -> Val:
        """The lse of the program's first `rows` rows; -inf for padding."""
        return where(program.block.real_rows(rows), self._like_lse("lse", program, rows), -math.inf)

    def is_large(self, lse: Val) -> Val:
        size = apply("math.absf", lse)
        return (size > LARGE_LSE[self.flash.tensors["lse"].element]) & (size < math.inf)

    @staticmethod
    def offset_of(lse: Val) -> Val:
        return where(lse.eq(-math.inf), lse, -lse)

    def in_base(self, offset: Val) -> Val:
        return offset * LOG2_E if self.base_2 else offset

    @staticmethod
    def store(kernel: KernelBuilder, terms: dict[Buffer, Val], origin: list[Val]) -> None:
        for buffer, values in terms.items():
            tile.StoreOp.create([values, kernel.buffer(buffer, written=True), *origin], axes=(2, tile.NO_AXIS))

    def _flag_head(self, node: TiledNode, batch: Val, h: Val) -> None:
        """Reads all the head's lse, a whole tile at a time. What padding holds can only raise the flag needlessly."""
        kernel, seqlen, real = node.kernel, node.blocks.seqlen, self.flash.accumulator
        lse, rows, columns = kernel.input(self.flash.tensors["lse"]), kernel.tiling.block_m, kernel.tiling.block_n
        steps = tile.IotaOp.build(0, rows) + tile.IotaOp.build(1, columns) * rows

        def count(first: Val, counts: list[Val]) -> list[Val]:
            queries = minimum(first + steps, seqlen.storage - 1)
            indices = [h, queries] if seqlen.packed else [batch, h, queries, constant(0)][: len(lse.shape)]
            found = where(self.is_large(tile.GatherOp.build(lse, indices).to(real)), constant(1.0, real), 0.0)
            return [maximum(counts[0], tile.ReduceOp.build("max", found))]

        (found,) = loop(0, seqlen.storage, rows * columns, [filled(0.0, real, rows, 1)], count, unroll=False)
        flag = (tile.ReduceAllOp.build("max", found) > 0.0).to("i32")
        tile.StoreScalarOp.create([flag, kernel.buffer(self.large_heads, written=True), batch, h])

    def has_large_rows(self, kernel: KernelBuilder, batch: Val, h: Val) -> Val:
        """Whether the head has a large lse. It is undefined if there are no queries."""
        return tile.GatherOp.build(kernel.buffer(self.large_heads), [batch, h]).ne(0)

    def sum_sinks(self, kernel: KernelBuilder, terms: Buffer) -> None:
        rows, columns = kernel.tiling.block_m, kernel.tiling.block_n
        source = kernel.buffer(terms, columns=columns)
        batches, heads, count, _ = tile.TensorOp.defining(source).sizes
        result = kernel.output(self.flash.results[self.flash.outputs.index("dsinks")])
        with kernel.grid(heads) as h:

            def add_batch(batch: Val, sums: list[Val]) -> list[Val]:
                def add(row: Val, sums: list[Val]) -> list[Val]:
                    return [sums[0] + tile.LoadOp.build(source, [batch, h, row, constant(0)], (2, 3), (rows, columns))]

                return loop(0, count, rows, sums, add)

            (sums,) = loop(0, batches, 1, [filled(0.0, self.flash.accumulator, rows, columns)], add_batch)
            total, zero = tile.ReduceAllOp.build("sum", tile.ReduceOp.build("sum", sums)), constant(0)
            index = [h] if len(result.shape) == 1 else [zero, h, zero, zero]
            tile.StoreScalarOp.create([total.to(result.element), result, *index])

    def origin(self, program: Program, first: Val, count: int) -> list[Val]:
        """Where `count` queries from `first` lie in the buffers."""
        kernel, block = program.node.kernel, program.block
        with kernel.prologue:
            queries = TiledNode(self.flash, kernel, self.blocking).blocks
        batch = constant(0) if queries.seqlen.packed else block.b
        if queries.seqlen.packed:  # an idle block may lie past the end
            start = queries.first_block(block.b) * queries.rows
            first = minimum(start + first, queries.per_head * queries.rows - count)
        return [batch, block.heads, first]

    def load(self, buffer: Buffer, program: Program, first: Val, count: int) -> Val:
        """The values of `count` queries from `first`: a column in the dQ kernel, or a row in the dKdV kernel."""
        kernel, origin = program.node.kernel, self.origin(program, first, count)
        if not program.node.tiling.dkdv:
            return tile.LoadOp.build(kernel.buffer(buffer), origin, (2, tile.NO_AXIS), (count, 1))
        origin = [*origin[:2], origin[2] // count, constant(0)]
        return tile.LoadOp.build(kernel.buffer(buffer, columns=count), origin, (tile.NO_AXIS, 3), (1, count))
