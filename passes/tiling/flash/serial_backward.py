"""The backward on a CPU, in five matmuls where there are heads enough to keep the cores busy.

A program then takes all the key blocks of one head in turn, so it alone adds to that head's dq and needs no atomics.
With fewer heads, the same kernel takes one block at a time and the dQ kernel follows. Both paths add the same
terms in the same order, so the bits do not depend on the number of cores.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from attncc.core.options import LENGTHS, PAGE_TABLES
from attncc.dialects import tile
from attncc.dialects.core.control import repeat, when
from attncc.dialects.core.values import Val, constant, minimum, where
from attncc.dialects.flash import FlashBackwardOp
from attncc.dialects.graph import shape_of
from attncc.passes.target import Target, Tiling

from .backward import Backward, over_gqa_group
from .block_sparse import BlockSparseIndices
from .derivatives import BackwardStep, Derivatives, product_factor
from .node import TiledNode, filled, round_up
from .scores import matmul
from .sequences import SideTensors, seen_keys
from .tensors import KernelBuilder, as_floats, split_number

_TRANSPOSED = (3, 2)  # the axes of a tile whose rows run along the head dimension, which is dense: no copy transposes
_LEAST_PANEL = 32  # rows of a matmul that keep the vector units busy
_WORKERS_PER_CORE = 4  # so that a core which is slowed takes fewer


def suits_one_core(flash: FlashBackwardOp, target: Target, dq_tiling: Tiling, dkdv_tiling: Tiling) -> bool:
    """Heads must cost alike, and the two paths must group the terms of dq alike."""
    plain = set(flash.outputs) - {"dsinks"} == {"dq", "dk", "dv"} and set(flash.inputs).isdisjoint(
        LENGTHS + PAGE_TABLES
    )
    fits = flash.accumulator == "f32" and dq_tiling.block_n == dkdv_tiling.block_m > _LEAST_PANEL
    fits = fits and dq_tiling.block_m % _LEAST_PANEL == dkdv_tiling.block_n % _LEAST_PANEL == 0
    return target.serial_backward and plain and fits and shape_of(flash.k)[1] == shape_of(flash.v)[1]


class SerialBackward(Backward):
    """A worker is a program that takes whole heads. It has its own dQ accumulator, which it reuses for each head."""

    def build(self) -> None:
        kernels, tiling = self.kernels, self.dkdv_tiling
        self.depth = round_up(self.flash.q.shape[-1], _LEAST_PANEL)
        self.dq_accum = kernels.allocate(self.real, self._dq_accum_shape)
        # A matmul takes its rhs from memory, so a worker passes dS through a tile of its own.
        self.ds_tile = kernels.allocate(
            self.real, lambda k: [self._workers(k), *map(k.size, (tiling.block_n, tiling.block_m))]
        )
        sparse = self._sparse(tiling)
        with kernels.kernel("backward_dkdv", tiling) as kernel:
            self._dkdv_kernel_serial(kernel, sparse)
        with kernels.kernel("backward_dq", self.dq_tiling) as kernel:
            self._dq_kernel(kernel, self.dq_sparse)

    def _heads(self, kernel: KernelBuilder) -> Val:
        return kernel.size(self.flash.score_shape[0]) * kernel.size(shape_of(self.flash.k)[1])

    def _workers(self, kernel: KernelBuilder) -> Val:
        """Zero if whole heads would leave the cores idle for more than a fifth of the time."""

        def count() -> Val:
            heads, cores = self._heads(kernel), tile.ArgumentOp.build("processors", "i32")
            idle = (cores - heads % cores) % cores
            return where(idle * 4 <= heads, minimum(heads, cores * _WORKERS_PER_CORE), 0)

        return kernel.once("workers", count)

    def _dq_accum_shape(self, kernel: KernelBuilder) -> list[Val]:
        group_size, queries = SideTensors(self.flash, kernel).group_size("k"), kernel.size(self.flash.score_shape[2])
        return [self._workers(kernel), group_size, queries, constant(self.depth)]

    def _dkdv_kernel_serial(self, kernel: KernelBuilder, sparse: BlockSparseIndices | None) -> None:
        """A job is a head, or without workers a block."""
        node, workers = TiledNode(self.flash, kernel, self.dkdv_tiling), self._workers(kernel)
        parts, run = where(workers > 0, 1, node.blocks.per_head), where(workers > 0, node.blocks.per_head, 1)
        jobs, sums = self._heads(kernel) * parts, kernel.buffer(self.dq_accum, written=True)
        programs, group_size = where(workers > 0, workers, jobs), node.rows.group_size("k")
        shape = (self.depth, self.dkdv_tiling.block_n)

        def job(worker: Val, number: Val) -> None:
            start, head, batch = split_number(number, parts, kernel.size(shape_of(self.flash.k)[1]))

            def each_tile_of_dq(visit: Callable[[Val, Val], None]) -> None:
                queries = where(workers > 0, node.columns.seqlen.storage, 0)
                repeat(0, group_size, 1, lambda n: repeat(0, queries, shape[1], partial(visit, n)))

            def clear(n: Val, first: Val) -> None:
                zeros = filled(0.0, self.real, *shape)
                tile.StoreOp.create([zeros, sums, worker, n, first, constant(0)], axes=_TRANSPOSED)

            def finish(n: Val, first: Val) -> None:
                dq = kernel.output(self.results["dq"])
                factor = product_factor(node.program(batch, head * group_size, start))
                total = tile.LoadOp.build(sums, [worker, n, first, constant(0)], _TRANSPOSED, shape) * factor
                origin = [batch, head * group_size + n, first, constant(0)]
                tile.StoreOp.create([total.to(dq.element), dq, *origin], axes=_TRANSPOSED)

            each_tile_of_dq(clear)
            repeat(start, start + run, 1, partial(self._take_block, node, sparse, worker, batch, head))
            each_tile_of_dq(finish)

        with kernel.grid(programs) as worker:
            repeat(worker, jobs, programs, partial(job, worker))

    def _take_block(
        self, node: TiledNode, sparse: BlockSparseIndices | None, worker: Val, batch: Val, head: Val, block: Val
    ) -> None:
        flash, kernel, rows = self.flash, node.kernel, self.dkdv_tiling.block_m
        origin, group_size = [batch, head, block * rows, constant(0)], node.rows.group_size("k")
        k_t = tile.LoadOp.build(kernel.input(flash.k), origin, _TRANSPOSED, (self.depth, rows))
        k_t = as_floats(k_t, flash.k).to(self.real)
        if flash.window:
            first, stop = seen_keys(flash, kernel, batch, node.rows.seqlen.storage)
            keys = block * rows + tile.IotaOp.build(1, rows)
            k_t = where((keys >= first) & (keys < stop), k_t, 0.0)
        in_bounds = block * rows + tile.IotaOp.build(0, rows) < node.rows.seqlen.storage

        def query_head(n: Val, totals: list[Val]) -> list[Val]:
            def visit(step: BackwardStep, totals: list[Val]) -> list[Val]:
                d_s = where(in_bounds, step.ds_factor * step.dp_minus_delta(), 0.0)
                dv = matmul(flash, step.kept_p, step.operands["d_o"], totals[0])
                dk = matmul(flash, d_s, step.operands["q"], totals[1])
                with when(self._workers(kernel) > 0):
                    self._add_to_dq(kernel, k_t, d_s, [worker, n, step.first, constant(0)])
                return [dv, dk]

            program = node.program(batch, head * group_size + n, block)
            return Derivatives(flash, program, self.stats, needs_dp=True).main_loop(sparse, totals, visit)

        zeros = [filled(0.0, self.real, rows, x.shape[-1]) for x in (flash.v, flash.k)]
        for output, total in zip(("dv", "dk"), over_gqa_group(group_size, zeros, query_head), strict=True):
            self._store(output, node.program(batch, head, block), total, group_size=group_size)

    def _add_to_dq(self, kernel: KernelBuilder, k_t: Val, d_s: Val, origin: list[Val]) -> None:
        ds_tile, sums = (kernel.buffer(buffer, written=True) for buffer in (self.ds_tile, self.dq_accum))
        own = [origin[0], constant(0), constant(0)]
        tile.StoreOp.create([d_s, ds_tile, *own], axes=(2, 1))
        d_s = tile.LoadOp.build(ds_tile, own, (2, 1), d_s.shape)
        total = matmul(self.flash, k_t, d_s, tile.LoadOp.build(sums, origin, _TRANSPOSED, (self.depth, d_s.shape[1])))
        tile.StoreOp.create([total, sums, *origin], axes=_TRANSPOSED)

    def _dq_kernel(self, kernel: KernelBuilder, sparse: BlockSparseIndices | None) -> None:
        node, first = TiledNode(self.flash, kernel, self.dq_tiling), constant(0)
        with kernel.grid(where(self._workers(kernel) > 0, 0, node.blocks.count)) as number:
            block, head, batch = split_number(number, node.blocks.per_head, node.blocks.head_groups)
            block = node.blocks.per_head - 1 - block  # under a causal mask, the longest comes first
            derivatives = Derivatives(self.flash, node.program(batch, head, block), self.stats, needs_dp=True)

            def visit(step: BackwardStep, totals: list[Val]) -> list[Val]:
                return [self._add_product("dq", derivatives, step, first, totals[0])]

            zeros = filled(0.0, self.real, self.dq_tiling.block_m, self.flash.q.shape[-1])
            (total,) = derivatives.main_loop(sparse, [zeros], visit)
            self._store("dq", derivatives.program, total)
