"""The FlashAttention forward (FlashAttention-2, Algorithm 1), written once for every option and target.

    for each block of keys:   S = mask(score(Q K^T))        scores.py
                              P, m, row_sum = softmax(S)    softmax.py, speculative_softmax.py
                              O = alpha O + P V             `Forward._main_loop`
    epilogue:                 O / row_sum, and the LSE      epilogue.py, after the combine kernel of split_kv.py

This is only the maths. `static_schedule.py` or `work_list.py` says which program takes what. On Hopper, the passes in
`passes/gpu` add TMA pipelines, warp specialisation, ping-pong and the overlap of softmax with matmuls, as the `Tiling`
from `attncc/targets/cuda/policy.py` asks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import loop, when
from attncc.dialects.core.types import TypeInfo, itemsize
from attncc.dialects.core.values import Val, broadcast, constant, where
from attncc.dialects.flash import FlashOp
from attncc.passes.support.hooks import depends_on
from attncc.passes.target import Tiling

from .block_sparse import BlockSparseIndices, KvIterator, kv_iterator
from .epilogue import Accumulators, write_outputs
from .inlining import Positions
from .node import Program, TiledNode, filled
from .policy import needs_exact_max
from .reductions import Reduction
from .scores import Scores, matmul
from .softmax import OnlineSoftmax
from .speculative_softmax import SpeculativeSoftmax
from .split_kv import PartialResults
from .static_schedule import StaticSchedule, Unit
from .tensors import KernelBuilder, Kernels
from .values import ValueColumns
from .work_list import WorkList

# P is scaled by 2^offset, which takes 1 to just under the largest e4m3 or f16, so that small values survive.
FP8_MAX_OFFSET, F16_MAX_OFFSET = 8, 15


class Forward:
    """One program takes a block of queries and up to `block_dv` columns of v, over all their keys or one KV split."""

    def __init__(self, kernels: Kernels, flash: FlashOp, tiling: Tiling) -> None:
        self.kernels, self.flash, self.tiling = kernels, flash, tiling
        self.d_v = flash.v.shape[-1] if {"o", "amax_o"} & set(flash.outputs) else None
        self.values = ValueColumns(flash, kernels.target, tiling, self.d_v or 1)
        self.columns = self.values.per_program
        self.sparse = BlockSparseIndices(kernels, flash, tiling) if tiling.block_sparse else None
        # With split-KV, the epilogue runs in the combine kernel.
        self.combine_tiling = kernels.target.combine_tiling or kernels.target.plain_tiling
        self.epilogue_tiling = replace(tiling, block_m=self.combine_tiling.block_m) if tiling.split_kv else tiling
        self.epilogue_columns = self.combine_tiling.block_n if tiling.split_kv else self.columns
        self.schedule = (
            WorkList(kernels, flash, tiling, self._parts(self.columns), self.combine_tiling.block_m)
            if tiling.work_list
            else StaticSchedule(flash, tiling, self._parts(self.columns), self.sparse)
        )
        rows = self.schedule.partial_rows
        self.partial = PartialResults(kernels, flash.accumulator, rows, self.d_v) if tiling.split_kv else None
        self.amax = {
            output: Reduction(kernels, "max", flash.accumulator, self._epilogue_programs, self.epilogue_tiling.block_m)
            for output in flash.outputs
            if output.startswith("amax")
        }

    def build(self) -> None:
        with self.kernels.kernel("forward", self.tiling) as kernel:
            self.schedule.forward(kernel, self._attend)
        if self.partial:
            with self.kernels.kernel("combine", self.combine_tiling) as kernel:
                node = TiledNode(self.flash, kernel, self.epilogue_tiling)
                self.schedule.combine(node, self._parts(self.epilogue_columns), self._combine)
        for output, reduction in self.amax.items():
            reduction.finish(partial(KernelBuilder.output, result=self.flash.results[self.flash.outputs.index(output)]))

    def _parts(self, columns: int) -> int:
        return -(-(self.d_v or 1) // columns)

    def _epilogue_programs(self, kernel: KernelBuilder) -> Val:
        return TiledNode(self.flash, kernel, self.epilogue_tiling).blocks.count * self._parts(self.epilogue_columns)

    def _attend(self, unit: Unit) -> None:
        program, splits = unit.program, unit.splits
        iterator = kv_iterator(program, self.sparse)
        if splits:
            start, stop = splits.share(unit.split, iterator.start, iterator.stop)
            iterator = replace(iterator, start=start, stop=stop)
        if self.tiling.speculative_softmax and depends_on(self.flash, "score", "j"):
            # Start on the diagonal: a positional bias such as ALiBi peaks there, so the row max then stays put.
            iterator = iterator.outwards_from(iterator.stop - 1 if self.sparse else program.diagonal_tile())
        acc = self._main_loop(program, iterator, unit.part * self.columns, self.schedule.initial_row_sum(unit))
        if not (splits and self.partial):
            write_outputs(program, acc, self.amax, unit.number)
            return
        origin = splits.origin(program, unit.split)
        with when(splits.combined):
            self.partial.store(program.node.kernel, origin, acc)
        if not self.amax:
            with when(~splits.combined):
                write_outputs(program, acc, {}, unit.number)

    def _combine(self, unit: Unit) -> None:
        assert self.partial and unit.splits
        acc = self.partial.combine(unit.program, unit.splits, unit.part * self.epilogue_columns)
        write_outputs(unit.program, acc, self.amax, unit.number)

    def _main_loop(self, program: Program, iterator: KvIterator, column: Val, row_sum: Val) -> Accumulators:
        flash, tiling, dtype, scores = self.flash, self.tiling, self.flash.accumulator, Scores(program)
        softmax = OnlineSoftmax(
            scores.scale,
            fused=itemsize(scores.operand) <= 2,  # rounding P to 16 bits or fewer hides the FMA's error
            max_offset=self._max_offset(scores.operand),
            bound=scores.bound,
            exact_max=needs_exact_max(flash),
            conditional=tiling.conditional_rescale,
        )
        row_sum = broadcast(row_sum, TypeInfo("tensor", dtype, (tiling.block_m, tiling.partial_sums)))
        statistics = [filled(-math.inf, dtype, tiling.block_m, 1), row_sum]
        softmax_step: Callable[..., tuple[Val, Callable[[Val], Val], *tuple[Val, ...]]] = softmax.step
        if tiling.speculative_softmax:
            softmax_step = SpeculativeSoftmax(softmax, scores.operand).step
            statistics.append(constant(True, "i1"))  # force_max: the first block has no row max to reuse

        def step(number: Val, state: list[Val]) -> list[Val]:
            n_block, is_full = iterator.tile_at(number)
            keys = Positions.starting_at(first := n_block * tiling.block_n, 1, tiling.block_n)
            k = scores.load_k(keys)
            s = scores.of_product(scores.product(keys, k), keys, is_full)  # [block_m, block_n]
            p, rescale, *updated = softmax_step(s, *state[: len(statistics)])
            if not self.d_v:  # only the LSE or other statistics are wanted
                return updated
            if flash.dropout_keep is not None:
                p = where(scores.hooks.on_tile(flash.dropout_keep, scores.queries, keys), p, 0.0)
            o, v = rescale(state[-1]), self.values.load(program, first, column, k)
            return [*updated, matmul(flash, p.to(scores.operand), v, o)]  # O = alpha O + P V

        o = [filled(0.0, dtype, tiling.block_m, self.values.per_part)] if self.d_v else []
        if tiling.skips_idle_rows:
            block = program.block
            tile.LiveRowsOp.create([block.span.length * program.node.blocks.group - block.first_row])
        m, row_sum, *rest = loop(iterator.start, iterator.stop, 1, statistics + o, step)
        row_sum = tile.ReduceOp.build("sum", row_sum) if tiling.partial_sums > 1 else row_sum
        owned = self.values.first_of_part(column)
        return Accumulators(m * scores.scale, row_sum, rest[-1] if o else None, owned, 2.0**softmax.max_offset)

    def _max_offset(self, operand: str) -> int:
        if itemsize(operand) == 1:
            return FP8_MAX_OFFSET
        return F16_MAX_OFFSET if operand == "f16" and self.kernels.target.flushes_f16 else 0
