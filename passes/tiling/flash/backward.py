"""The FlashAttention backward, written once for every option and target: a dKdV kernel and a dQ kernel.

Each element of a gradient is summed by one program in a fixed order, so it needs no atomics and has the same bits on
every run. The price is that both kernels recompute S and dP. With `atomic_dq`, as in FlashAttention-2, there is no dQ
kernel: the dKdV kernel adds atomically to dq, and to the gradients of the tensors that the score mod reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import loop, when
from attncc.dialects.core.types import itemsize, tensor_type
from attncc.dialects.core.values import Val, apply, constant, where
from attncc.dialects.flash import AccumulateOp, FlashBackwardOp
from attncc.dialects.graph import shape_of
from attncc.passes.support.hooks import depends_on
from attncc.passes.target import Tiling

from .block_sparse import BlockSparseIndices
from .derivatives import BackwardStep, Derivatives, out_scale_of, product_factor
from .epilogue import store
from .head_columns import first_column, padded_size, split_columns
from .node import Program, TiledNode, filled
from .one_pass import OnePassSchedule, first_at, heads_at_a_tile
from .paged_sums import PagedSum
from .preprocess import LseAndDelta
from .read_gradients import read_gradients, sums_in_one_pass
from .reductions import Reduction
from .renormalise import renormalise
from .scatter import ScatteredSum
from .scores import matmul, operand_of
from .tensors import Buffer, KernelBuilder, Kernels
from .tile_scheduler import TileScheduler, grid_of_blocks

# The tile that each gradient's matmul takes on its right.
RIGHT_OPERANDS = {"dq": "k", "dk": "q", "dv": "d_o"}
LEAST_F16 = 2.0**-14  # that is not subnormal


class Backward:
    def __init__(self, kernels: Kernels, flash: FlashBackwardOp, tilings: tuple[Tiling, Tiling]) -> None:
        """The tilings are the dQ kernel's and the dKdV kernel's."""
        self.kernels, self.flash, self.real = kernels, flash, flash.accumulator
        self.dq_tiling, self.dkdv_tiling = tilings
        self.results = dict(zip(flash.outputs, flash.results, strict=True))
        self.paged = {
            output: PagedSum(kernels, flash, self.results[output], flash.tensors[table])
            for output, table in (("dk", "page_table_k"), ("dv", "page_table_v"))
            if output in self.results and table in flash.inputs
        }
        narrow = itemsize(operand_of(flash, kernels.target)) <= 2  # rounding P hides that of an LSE in base 2
        granule = math.lcm(self.dq_tiling.block_m, self.dkdv_tiling.block_n)
        self.one_pass = OnePassSchedule(kernels, flash, self.dkdv_tiling) if self.dkdv_tiling.atomic_dq else None
        self.stats = LseAndDelta(kernels, flash, granule, base_2=narrow, one_pass=self.one_pass)
        self.dq_sparse = None if self.one_pass else self._sparse(self.dq_tiling)
        renormalise(kernels, self.stats, self.dq_tiling, self.dq_sparse)
        if self.stats.sink_terms:
            with kernels.kernel("sinks", kernels.target.plain_tiling) as kernel:
                self.stats.sum_sinks(kernel, self.stats.sink_terms)
        self.float_sums = sums_in_one_pass(kernels, flash, self.dkdv_tiling.atomic_dq and flash.unordered)
        self.scattered = [name for name in read_gradients(flash) if name not in self.float_sums]

    def _sparse(self, tiling: Tiling) -> BlockSparseIndices | None:
        return BlockSparseIndices(self.kernels, self.flash, tiling) if tiling.block_sparse else None

    def build(self) -> None:
        outputs: list[str] = [name for name in ("dv", "dk") if name in self.results]
        if outputs:
            sparse = self._sparse(self.dkdv_tiling)
            scheduler = sparse.scheduler if sparse else None
            same_heads = shape_of(self.flash.k)[1] == shape_of(self.flash.v)[1]
            columns = sum(
                padded_size(self.results[name].shape[-1], self.dkdv_tiling, self.kernels.target) for name in outputs
            )
            for group in (
                [outputs] if same_heads and columns <= self.dkdv_tiling.block_dv else [[name] for name in outputs]
            ):
                tiling = self.dkdv_tiling
                if tiling.atomic_dq and "dk" not in group:  # without V and dS, it has room for another stage
                    tiling = replace(
                        tiling, atomic_dq=False, ordered_dq=False, stages=max(tiling.stages, 2), ping_pong=True
                    )
                with self.kernels.kernel("backward_dkdv", tiling) as kernel:
                    if self.one_pass and tiling.atomic_dq:
                        self._one_pass_kernel(kernel, group, sparse, self.one_pass)
                    else:
                        self._dkdv_kernel(kernel, group, sparse, scheduler)
        for total in self.paged.values():
            total.finish()
        if self.stats.dq_accum:
            with self.kernels.kernel("finish_dq", self.kernels.target.plain_tiling) as kernel:
                self._finish_dq(kernel, self.stats.dq_accum)
        elif "dq" in self.results or read_gradients(self.flash):
            self._build_dq_kernel(self.scattered)
        for float_sum in self.float_sums.values():
            float_sum.finish()

    def _split(self, output: str, tiling: Tiling) -> tuple[int, int]:
        return split_columns(self.results[output].shape[-1], tiling, self.kernels.target)

    def _add_product(self, output: str, derivatives: Derivatives, step: BackwardStep, column: Val, total: Val) -> Val:
        """Adds a step's part of dq, dk or dv."""
        lhs = step.kept_p if output == "dv" else step.ds_factor * step.dp_minus_delta()
        rhs = derivatives.right_operand(RIGHT_OPERANDS[output], step, column, total.shape[1])
        if derivatives.operand == "f16" and self.kernels.target.flushes_f16:
            # Gradients have no upper bound, so only the small ones can be scaled up. They take a matmul of their own.
            small = apply("math.absf", lhs) < LEAST_F16
            scaled = where(small, lhs * (1 / LEAST_F16), 0.0).to("f16")
            total = matmul(self.flash, scaled, rhs, total * (1 / LEAST_F16)) * LEAST_F16
            lhs = where(small, 0.0, lhs)
        return matmul(self.flash, lhs.to(derivatives.operand), rhs, total)

    def _store(
        self, output: str, program: Program, total: Val, column: Val | None = None, group_size: Val | int = 1
    ) -> None:
        """For dk and dv the program has a KV head, whose scale is that of the first query head in its GQA group."""
        first = program.block.first_head * group_size
        of_group = Program(program.node, replace(program.block, first_head=first))
        total = total * (out_scale_of(of_group) if output == "dv" else product_factor(of_group))
        if program.node.blocks.seqlen.variable:
            total = where(program.block.real_rows(program.node.kernel.tiling.block_m), total, 0.0)
        kernel, paged = program.node.kernel, self.paged.get(output)
        memory = kernel.buffer(paged.unpaged, written=True) if paged else kernel.output(self.results[output])
        store(program, memory, total, constant(0) if column is None else column)

    def _dkdv_kernel(
        self, kernel: KernelBuilder, outputs: list[str], sparse: BlockSparseIndices | None, order: TileScheduler | None
    ) -> None:
        """A program takes a block of keys of one KV head through each query head of its GQA group."""
        node, source = TiledNode(self.flash, kernel, kernel.tiling), outputs[0].removeprefix("d")
        parts, group_size = self._split(outputs[0], kernel.tiling)[0], node.rows.group_size(source)
        heads = kernel.size(shape_of(getattr(self.flash, source))[1])
        with grid_of_blocks(node, heads, parts, order) as (_, batch, head, block, part):
            widths = [self._split(output, self.dkdv_tiling)[1] for output in outputs]
            column = first_column(kernel.tiling, part, widths[0])

            def query_head(n: Val, totals: list[Val]) -> list[Val]:
                program = node.program(batch, head * group_size + n, block)
                derivatives = Derivatives(self.flash, program, self.stats, needs_dp="dk" in outputs)

                def visit(step: BackwardStep, totals: list[Val]) -> list[Val]:
                    pairs = list(zip(outputs, totals, strict=True))
                    return [self._add_product(output, derivatives, step, column, total) for output, total in pairs]

                return derivatives.main_loop(sparse, totals, visit)

            zeros = [filled(0.0, self.real, self.dkdv_tiling.block_m, width) for width in widths]
            for output, total in zip(outputs, over_gqa_group(group_size, zeros, query_head), strict=True):
                self._store(output, node.program(batch, head, block), total, column, group_size)

    def _one_pass_kernel(
        self, kernel: KernelBuilder, outputs: list[str], sparse: BlockSparseIndices | None, schedule: OnePassSchedule
    ) -> None:
        """The heads of a GQA group take each tile of queries in turn, if they agree on K, V and the mask. So those are
        loaded once."""
        flash, node = self.flash, TiledNode(self.flash, kernel, kernel.tiling)
        group_size = node.rows.group_size("k")
        agree = shape_of(flash.k)[1] == shape_of(flash.v)[1] and not depends_on(flash, "mask", "h")
        innermost = group_size.constant != 1 and agree
        with schedule.grid(node, sparse.scheduler if sparse else None) as (_, batch, head, block, _):
            first = node.program(batch, head * group_size, block)
            turns = schedule.turns(first, head)

            def derivatives_of(n: Val, own: dict[str, Val] | None = None) -> Derivatives:
                program = Program(
                    node, replace(first.block, heads=first.block.heads + n, first_head=first.block.heads + n)
                )
                return Derivatives(flash, program, self.stats, needs_dp=True, own=own)

            def visitor(program: Program) -> Callable[[Derivatives, Val, BackwardStep, list[Val]], list[Val]]:
                is_first_at = first_at(program, sparse)

                def visit(derivatives: Derivatives, n: Val, step: BackwardStep, totals: list[Val]) -> list[Val]:
                    is_first = is_first_at(n_block := step.first // derivatives.count)
                    turn = turns.taking(first, n_block, n, group_size, innermost, is_first) if turns else nullcontext()
                    return self._atomic_dq_step(
                        derivatives, step, list(zip(outputs, totals, strict=True)), turn, is_first
                    )

                return visit

            def of_head(n: Val, totals: list[Val]) -> list[Val]:
                derivatives = derivatives_of(n)
                return derivatives.main_loop(sparse, totals, partial(visitor(derivatives.program), derivatives, n))

            def of_tile(start: Val, number: Val, totals: list[Val]) -> list[Val]:
                n_block, is_full = iterator.tile_at(number)

                def step(n: Val, totals: list[Val]) -> list[Val]:
                    derivatives = derivatives_of(n, own)
                    return visit(derivatives, n, derivatives.at(n_block * derivatives.count, is_full), totals)

                return loop(start, start + together, 1, totals, step)

            def of_heads(start: Val, totals: list[Val]) -> list[Val]:
                return loop(iterator.start, iterator.stop, 1, totals, partial(of_tile, start))

            totals = [filled(0.0, self.real, kernel.tiling.block_m, self._split(x, kernel.tiling)[1]) for x in outputs]
            if innermost:
                common, visit = derivatives_of(constant(0)), visitor(first)
                own, iterator = common.own, common.iterator(sparse)
                together = heads_at_a_tile(first, group_size, iterator.stop)
                whole = together is group_size
                totals = of_heads(constant(0), totals) if whole else loop(0, group_size, together, totals, of_heads)
            else:
                totals = over_gqa_group(group_size, totals, of_head)
            if turns:
                turns.end()
            for output, total in zip(outputs, totals, strict=True):
                self._store(output, node.program(batch, head, block), total, group_size=group_size)

    def _atomic_dq_step(
        self,
        derivatives: Derivatives,
        step: BackwardStep,
        totals: list[tuple[str, Val]],
        turn: AbstractContextManager[None],
        is_first: Val,
    ) -> list[Val]:
        """Adds to dV, dK and dQ. S and dP are consumed before these matmuls start, which frees their registers."""
        program, kernel, k = derivatives.program, derivatives.program.node.kernel, derivatives.own["k"]
        dp = step.dp_minus_delta()
        step, d_s = replace(step, dp_minus_delta=lambda: dp), (step.ds_factor * dp).to(derivatives.operand)
        early = len(totals) - (not kernel.tiling.dq_last)
        sums = [self._add_product(output, derivatives, step, constant(0), total) for output, total in totals[:early]]
        for term in step.terms:  # those matmuls hide the shuffles, and no fence soon waits for the atomics
            self.float_sums[term.output].add(kernel, term.value, term.indices)
        type = tensor_type((derivatives.count, k.shape[1]), "f32")
        dq = tile.MatmulOp.create([d_s, k], [type], transposed_lhs=True).result
        sums += [self._add_product(output, derivatives, step, constant(0), total) for output, total in totals[early:]]
        assert self.stats.dq_accum is not None
        origin = [*self.stats.origin(program, step.first, derivatives.count), constant(0)]
        with turn:
            tile.AtomicAddOp.create(
                [dq, kernel.buffer(self.stats.dq_accum, written=True), is_first, *origin], axes=(2, 3)
            )
        return sums

    def _finish_dq(self, kernel: KernelBuilder, sums: Buffer) -> None:
        with kernel.grid(count := self.stats.piece_count(kernel)) as number:
            program, origin = self.stats.piece(kernel, count - 1 - number)
            shape = kernel.tiling.block_m, self.stats.depth
            with when(program.block.first_row < program.block.stored):
                self._store(
                    "dq", program, tile.LoadOp.build(kernel.buffer(sums), [*origin, constant(0)], (2, 3), shape)
                )

    def _build_dq_kernel(self, scattered: Sequence[str]) -> None:
        """The dQ kernel also measures the terms of scattered gradients. A second one adds them."""
        kernels, tiling, wants_dq = self.kernels, self.dq_tiling, "dq" in self.results
        scheduler = sparse.scheduler if (sparse := self.dq_sparse) else None
        parts, width = self._split("dq", tiling) if wants_dq else (1, 0)

        def count(kernel: KernelBuilder) -> Val:
            return TiledNode(self.flash, kernel, tiling).blocks.count * parts

        counts = [*self.flash.score_shape, len(AccumulateOp.all_in(self.flash.operation))]
        magnitudes = partial(Reduction, kernels, "sum", self.real, count, tiling.block_m)
        sums = {name: ScatteredSum(kernels, self.results[name], magnitudes(), counts) for name in scattered}
        with self._query_programs("backward_dq", parts, scheduler) as (derivatives, part, number):
            program, column = derivatives.program, first_column(tiling, part, width)

            def measure(step: BackwardStep, state: list[Val]) -> list[Val]:
                sizes = dict(zip(scattered, state, strict=False))
                for term in step.terms:
                    if term.output in sums:
                        sizes[term.output] += sums[term.output].measure(program.node.kernel, term.value, term.indices)
                    else:  # every part of the columns has the same terms
                        value = where(column.eq(0), term.value, 0.0)
                        self.float_sums[term.output].add(program.node.kernel, value, term.indices)
                dq = [self._add_product("dq", derivatives, step, column, x) for x in state[len(sizes) :]]
                return [*sizes.values(), *dq]

            zeros = [filled(0.0, self.real, tiling.block_m, n) for n in [1] * len(sums) + [width] * wants_dq]
            state = derivatives.main_loop(sparse, zeros, measure)
            for total, size in zip(sums.values(), state, strict=False):
                total.magnitudes.record(program.node.kernel, number, size)
            if wants_dq:
                self._store("dq", program, state[-1], column)
        if sums:
            self._scatter(sums, sparse, scheduler)

    def _scatter(
        self, sums: dict[str, ScatteredSum], sparse: BlockSparseIndices | None, scheduler: TileScheduler | None
    ) -> None:
        for total in sums.values():
            total.prepare()
        with self._query_programs("backward_reads", 1, scheduler) as (derivatives, _, _):

            def add(step: BackwardStep, state: list[Val]) -> list[Val]:
                for term in (term for term in step.terms if term.output in sums):
                    sums[term.output].add(derivatives.program.node.kernel, term.value, term.indices)
                return state

            derivatives.main_loop(sparse, [], add)
        for total in sums.values():
            total.finish()

    @contextmanager
    def _query_programs(
        self, name: str, parts: int, scheduler: TileScheduler | None
    ) -> Iterator[tuple[Derivatives, Val, Val]]:
        """Inside a new kernel's grid: a program's tiles, its part of the columns, its number."""
        with self.kernels.kernel(name, self.dq_tiling) as kernel:
            node = TiledNode(self.flash, kernel, self.dq_tiling)
            with grid_of_blocks(node, node.blocks.head_groups, parts, scheduler) as (number, batch, head, block, part):
                derivatives = Derivatives(self.flash, node.program(batch, head, block), self.stats, needs_dp=True)
                yield derivatives, part, number


def over_gqa_group(size: Val, zeros: list[Val], query_head: Callable[[Val, list[Val]], list[Val]]) -> list[Val]:
    return query_head(constant(0), zeros) if size.constant == 1 else loop(0, size, 1, zeros, query_head)
