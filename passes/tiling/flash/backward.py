"""Flash attention's backward, written once for every option and target: dk and dv by keys, and dq by queries.

Each element of those is summed by one program in a fixed order, so they need no atomics and have the same bits on
every run. The price is that both loop orders recompute the tile. A tiling that `atomic_dq` saves it: the pass by keys
adds its share of dq, and of the gradients of what the score reads, atomically.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from attncc.dialects import tile
from attncc.dialects.core.control import loop, when
from attncc.dialects.core.types import itemsize, tensor_type
from attncc.dialects.core.values import Val, apply, constant, where
from attncc.dialects.flash import AccumulateOp, FlashBackwardOp
from attncc.dialects.graph import shape_of
from attncc.passes.target import Tiling

from .block_sparse import TileLists, walk_range
from .derivatives import Derivatives, Step, factors_of, product_factor
from .epilogue import store
from .inlining import Term
from .node import Node, Program, filled, paired, round_up
from .paged_sums import PagedSum
from .preprocess import RowTerms
from .reductions import Reduction
from .renormalise import renormalise
from .scatter import FloatSum, ScatteredSum
from .scores import matmul, operand_of
from .tensors import Buffer, Kernel, Kernels, split_number
from .tile_scheduler import BlockOrder, order_of

# The tile that each gradient's matmul takes on its right.
RIGHT_OPERANDS = {"dq": "k", "dk": "q", "dv": "d_o"}
LEAST_F16 = 2.0**-14  # that is not subnormal


class Backward:
    def __init__(self, kernels: Kernels, flash: FlashBackwardOp, tilings: tuple[Tiling, Tiling]) -> None:
        """The tilings are those by queries and by keys."""
        self.kernels, self.flash, self.real = kernels, flash, flash.accumulator
        self.by_queries, self.by_keys = tilings
        self.results = dict(zip(flash.outputs, flash.results, strict=True))
        self.paged = {
            output: PagedSum(kernels, flash, self.results[output], flash.tensors[table])
            for output, table in (("dk", "page_table_k"), ("dv", "page_table_v"))
            if output in self.results and table in flash.inputs
        }
        narrow = itemsize(operand_of(flash, kernels.target)) <= 2  # the weights' rounding hides that of a folded offset
        granule = math.lcm(self.by_queries.block_m, self.by_keys.block_n)
        self.row_terms = RowTerms(kernels, flash, granule, base_2=narrow, atomic_dq=self.by_keys.atomic_dq)
        renormalise(kernels, self.row_terms, replace(self.by_queries, block_sparse=False))
        if self.row_terms.sink_terms:
            with kernels.kernel("sinks", kernels.target.plain_tiling) as kernel:
                self.row_terms.sum_sinks(kernel, self.row_terms.sink_terms)
        self.scattered = [name for name in self.results if name not in (*RIGHT_OPERANDS, "dsinks")]
        self.float_sums = {
            name: FloatSum(kernels, self.results[name]) for name in self.scattered if self.by_keys.atomic_dq
        }

    def build(self) -> None:
        outputs = [name for name in ("dv", "dk") if name in self.results]
        if outputs:
            lists = TileLists(self.kernels, self.flash, self.by_keys) if self.by_keys.block_sparse else None
            order = order_of(self.kernels, lists)
            same_heads = shape_of(self.flash.k)[1] == shape_of(self.flash.v)[1]
            together = (
                same_heads and sum(self._split(name, self.by_keys)[1] for name in outputs) <= self.by_keys.block_dv
            )
            for group in [outputs] if together else [[name] for name in outputs]:
                tiling = self.by_keys
                if tiling.atomic_dq and "dk" not in group:  # it holds no v and no scores, so it has room to copy ahead
                    tiling = replace(tiling, atomic_dq=False, stages=max(tiling.stages, 2), ping_pong=True)
                with self.kernels.kernel("backward_dkdv", tiling) as kernel:
                    self._by_keys(kernel, group, lists, order)
        for total in self.paged.values():
            total.finish()
        for float_sum in self.float_sums.values():
            float_sum.finish()
        if self.row_terms.dq_sums:
            with self.kernels.kernel("finish_dq", self.kernels.target.plain_tiling) as kernel:
                self._finish_dq(kernel, self.row_terms.dq_sums)
        elif "dq" in self.results or self.scattered:
            self._build_by_queries(self.scattered)

    def _split(self, output: str, tiling: Tiling) -> tuple[int, int]:
        """Over how many programs a gradient's columns are split, and how many each takes."""
        size = self.results[output].shape[-1]
        columns = round_up(-(-size // -(-size // tiling.block_dv)), self.kernels.target.head_multiple)
        return -(-size // columns), columns

    def _add_product(self, output: str, derivatives: Derivatives, step: Step, column: Val, total: Val) -> Val:
        """Adds a step's part of dq, dk or dv."""
        lhs = step.kept_weights if output == "dv" else step.by_product * step.pull()
        rhs = step.operands.get(RIGHT_OPERANDS[output])
        if rhs is None or rhs.shape[1] != total.shape[1]:
            rhs = derivatives.load(RIGHT_OPERANDS[output], step.first, column, total.shape[1])
        if derivatives.operand == "f16" and self.kernels.target.flushes_f16:
            # Gradients have no upper bound, so only the small ones can be lifted. They take a matmul of their own.
            small = apply("math.absf", lhs) < LEAST_F16
            lifted = where(small, lhs * (1 / LEAST_F16), 0.0).to("f16")
            total = matmul(self.flash, lifted, rhs, total * (1 / LEAST_F16)) * LEAST_F16
            lhs = where(small, 0.0, lhs)
        return matmul(self.flash, lhs.to(derivatives.operand), rhs, total)

    def _steps(
        self,
        derivatives: Derivatives,
        lists: TileLists | None,
        place: Sequence[Val],
        state: list[Val],
        visit: Callable[[Step, list[Val]], list[Val]],
    ) -> list[Val]:
        walk = lists.walk(derivatives.program, *place) if lists else walk_range(derivatives.program)

        def step(number: Val, state: list[Val]) -> list[Val]:
            column_tile, covered = walk.tile_at(number)
            return visit(derivatives.at(column_tile * derivatives.count, covered), state)

        return loop(walk.start, walk.stop, 1, state, step)

    def _store(self, output: str, program: Program, total: Val, column: Val | None = None) -> None:
        total = total * (factors_of(program)[1] if output == "dv" else product_factor(program))
        if program.node.blocks.side.variable:
            total = where(_is_real(program), total, 0.0)
        kernel, paged = program.node.kernel, self.paged.get(output)
        memory = kernel.buffer(paged.unpaged, written=True) if paged else kernel.output(self.results[output])
        store(program, memory, total, constant(0) if column is None else column)

    def _by_keys(
        self, kernel: Kernel, outputs: Sequence[str], lists: TileLists | None, order: BlockOrder | None
    ) -> None:
        """A program takes a block of keys of one head through each query head that it serves."""
        node, source = Node(self.flash, kernel, kernel.tiling), outputs[0].removeprefix("d")
        blocks, parts, sharers = node.blocks, self._split(outputs[0], self.by_keys)[0], node.rows.sharers(source)
        heads, uneven = kernel.size(shape_of(getattr(self.flash, source))[1]), self._is_uneven(node)
        with kernel.grid(blocks.batches * heads * blocks.per_head * parts, run=2 if uneven else None) as number:
            block, part, head, batch = split_number(number, blocks.per_head, parts, heads)
            block = paired(number, blocks.per_head, by_keys=True) if uneven else block
            block = order.block_at(kernel, number, batch, head * sharers, block) if order else block
            widths = [self._split(output, self.by_keys)[1] for output in outputs]
            column = part * widths[0]

            def query_head(n: Val, totals: list[Val]) -> list[Val]:
                program = node.program(batch, head * sharers + n, block)
                derivatives = Derivatives(self.flash, program, self.row_terms, pulls="dk" in outputs)

                def visit(step: Step, totals: list[Val]) -> list[Val]:
                    pairs = list(zip(outputs, totals, strict=True))
                    if kernel.tiling.atomic_dq:
                        return self._add_all(derivatives, step, pairs)
                    return [self._add_product(output, derivatives, step, column, total) for output, total in pairs]

                return self._steps(derivatives, lists, (batch, block), totals, visit)

            zeros = [filled(0.0, self.real, self.by_keys.block_m, width) for width in widths]
            totals = query_head(constant(0), zeros) if sharers.constant == 1 else loop(0, sharers, 1, zeros, query_head)
            for output, total in zip(outputs, totals, strict=True):
                self._store(output, node.program(batch, head, block), total, column)

    def _add_all(self, derivatives: Derivatives, step: Step, totals: Sequence[tuple[str, Val]]) -> list[Val]:
        """A step of the only pass. The products are used up before its matmuls start, which leaves those registers."""
        program, kernel, k = derivatives.program, derivatives.program.node.kernel, derivatives.own["k"]
        for term in self._terms(derivatives, step):
            self.float_sums[term.output].add(kernel, term.value, term.indices)
        pull = step.pull()
        step, by_product = replace(step, pull=lambda: pull), (step.by_product * pull).to(derivatives.operand)
        # dk's matmul hides the additions to dq. But it holds a tile of q, and without a spare slot that must come back.
        early = len(totals) - (kernel.tiling.stages > 1)
        sums = [self._add_product(output, derivatives, step, constant(0), total) for output, total in totals[:early]]
        type = tensor_type((derivatives.count, k.shape[1]), "f32")
        dq = tile.MatmulOp.create([by_product, k], [type], transposed_lhs=True).result
        sums += [self._add_product(output, derivatives, step, constant(0), total) for output, total in totals[early:]]
        assert self.row_terms.dq_sums is not None
        origin = [*self.row_terms.origin(program, step.first, derivatives.count), constant(0)]
        tile.AddOp.create([dq, kernel.buffer(self.row_terms.dq_sums, written=True), *origin], axes=(2, 3))
        return sums

    def _finish_dq(self, kernel: Kernel, sums: Buffer) -> None:
        with self.row_terms.pieces(kernel) as (program, origin), when(program.block.first_row < program.block.stored):
            shape = kernel.tiling.block_m, self.row_terms.depth
            self._store("dq", program, tile.LoadOp.build(kernel.buffer(sums), [*origin, constant(0)], (2, 3), shape))

    def _is_uneven(self, node: Node) -> bool:
        return self.flash.mask is not None and not node.blocks.side.packed

    def _build_by_queries(self, scattered: Sequence[str]) -> None:
        """The kernel for dq also measures the terms of scattered gradients. A second one adds them."""
        kernels, tiling, wants_dq = self.kernels, self.by_queries, "dq" in self.results
        lists = TileLists(kernels, self.flash, tiling) if tiling.block_sparse else None
        order = order_of(kernels, lists)
        parts, width = self._split("dq", tiling) if wants_dq else (1, 0)

        def count(kernel: Kernel) -> Val:
            return Node(self.flash, kernel, tiling).blocks.count * parts

        counts = [*self.flash.score_shape, len(AccumulateOp.all_in(self.flash.operation))]
        sums = {
            name: ScatteredSum(
                kernels, self.results[name], Reduction(kernels, "sum", self.real, count, tiling.block_m), counts
            )
            for name in scattered
        }
        with self._query_programs("backward_dq", parts, order) as (derivatives, place, part, number):
            program, column = derivatives.program, part * width

            def measure(step: Step, state: list[Val]) -> list[Val]:
                sizes = dict(zip(scattered, state, strict=False))
                for term in self._terms(derivatives, step):
                    sizes[term.output] += sums[term.output].measure(program.node.kernel, term.value, term.indices)
                return [
                    *sizes.values(),
                    *(self._add_product("dq", derivatives, step, column, x) for x in state[len(sizes) :]),
                ]

            zeros = [filled(0.0, self.real, tiling.block_m, n) for n in [1] * len(sums) + [width] * wants_dq]
            state = self._steps(derivatives, lists, place, zeros, measure)
            for total, size in zip(sums.values(), state, strict=False):
                total.magnitudes.record(program.node.kernel, number, size)
            if wants_dq:
                self._store("dq", program, state[-1], column)
        if sums:
            self._scatter(sums, lists, order)

    def _scatter(self, sums: dict[str, ScatteredSum], lists: TileLists | None, order: BlockOrder | None) -> None:
        for total in sums.values():
            total.prepare()
        with self._query_programs("backward_reads", 1, order) as (derivatives, place, _, _):

            def add(step: Step, state: list[Val]) -> list[Val]:
                for term in self._terms(derivatives, step):
                    sums[term.output].add(derivatives.program.node.kernel, term.value, term.indices)
                return state

            self._steps(derivatives, lists, place, [], add)
        for total in sums.values():
            total.finish()

    @contextmanager
    def _query_programs(
        self, name: str, parts: int, order: BlockOrder | None
    ) -> Iterator[tuple[Derivatives, tuple[Val, Val], Val, Val]]:
        """Inside a new kernel's grid: a program's tiles, its batch and block, its part of the columns, its number."""
        with self.kernels.kernel(name, self.by_queries) as kernel:
            node = Node(self.flash, kernel, self.by_queries)
            blocks, uneven = node.blocks, self._is_uneven(node)
            with kernel.grid(blocks.count * parts, run=2 if uneven else None) as number:
                block, part, head, batch = split_number(number, blocks.per_head, parts, blocks.head_groups)
                block = paired(number, blocks.per_head) if uneven else block
                block = order.block_at(kernel, number, batch, head, block) if order else block
                derivatives = Derivatives(self.flash, node.program(batch, head, block), self.row_terms, pulls=True)
                yield derivatives, (batch, block), part, number

    def _terms(self, derivatives: Derivatives, step: Step) -> list[Term]:
        """The step's true contributions to the tensors that the score reads. A hidden place gives 0, beside NaN too."""
        pull = step.pull() * derivatives.factor
        # By keys, the weights of padding are 0 already.
        is_real = constant(True, "i1") if derivatives.by_keys else _is_real(derivatives.program)
        return [replace(term, value=where(is_real & term.value.ne(0.0), term.value * pull, 0.0)) for term in step.terms]


def _is_real(program: Program) -> Val:
    return (
        program.block.first_row + tile.IotaOp.build(0, program.node.kernel.tiling.block_m) < program.block.span.length
    )
