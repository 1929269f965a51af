"""The backward on a CPU, in five matmuls where there are heads enough to keep the cores busy.

A program then takes all the key blocks of one head in turn, so it alone adds to that head's dq and needs no atomics.
With fewer heads, the same kernel takes one block at a time and the pass by queries follows. Both ways add the same
terms in the same order, so the bits do not depend on the number of cores.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import loop, repeat, when
from attncc.dialects.core.values import Val, constant, minimum, where
from attncc.dialects.flash import FlashBackwardOp
from attncc.dialects.graph import LENGTHS, PAGE_TABLES, shape_of
from attncc.passes.target import Target, Tiling

from .backward import Backward
from .block_sparse import TileLists
from .derivatives import Derivatives, Step, product_factor
from .node import Node, filled, round_up
from .scores import matmul
from .sequences import SideTensors, seen_keys
from .tensors import Kernel, split_number

_TURNED = (3, 2)  # the axes of a tile whose rows run along the head dimension, which is dense: no copy transposes
_LEAST_PANEL = 32  # rows of a matmul that keep the vector units busy
_CHAINS_A_CORE = 4  # so that a core which is slowed takes fewer


def suits_one_core(flash: FlashBackwardOp, target: Target, by_queries: Tiling, by_keys: Tiling) -> bool:
    """Heads must cost alike, and the two ways must group the terms of dq alike."""
    plain = set(flash.outputs) - {"dsinks"} == {"dq", "dk", "dv"} and set(flash.inputs).isdisjoint(
        LENGTHS + PAGE_TABLES
    )
    fits = flash.accumulator == "f32" and by_queries.block_n == by_keys.block_m > _LEAST_PANEL
    fits = fits and by_queries.block_m % _LEAST_PANEL == by_keys.block_n % _LEAST_PANEL == 0
    return target.serial_backward and plain and fits and shape_of(flash.k)[1] == shape_of(flash.v)[1]


class SerialBackward(Backward):
    """A program that takes whole heads is a chain. It has sums of its own, which it uses for one head after another."""

    def build(self) -> None:
        kernels, tiling = self.kernels, self.by_keys
        self.depth = round_up(self.flash.q.shape[-1], _LEAST_PANEL)
        self.sums = kernels.allocate(self.real, self._shape_of_sums)
        # A matmul takes its rhs from memory, so a chain passes the scores' gradient through a tile of its own.
        self.relay = kernels.allocate(
            self.real, lambda k: [self._chains(k), *map(k.size, (tiling.block_n, tiling.block_m))]
        )
        lists = TileLists(kernels, self.flash, tiling) if tiling.block_sparse else None
        with kernels.kernel("backward_dkdv", tiling) as kernel:
            self._take_keys(kernel, lists)
        lists = TileLists(kernels, self.flash, self.by_queries) if self.by_queries.block_sparse else None
        with kernels.kernel("backward_dq", self.by_queries) as kernel:
            self._take_queries(kernel, lists)

    def _heads(self, kernel: Kernel) -> Val:
        return kernel.size(self.flash.score_shape[0]) * kernel.size(shape_of(self.flash.k)[1])

    def _chains(self, kernel: Kernel) -> Val:
        """None, if whole heads would leave the cores idle for more than a fifth of the time."""

        def count() -> Val:
            heads, cores = self._heads(kernel), tile.ArgumentOp.build("processors", "i32")
            idle = (cores - heads % cores) % cores
            return where(idle * 4 <= heads, minimum(heads, cores * _CHAINS_A_CORE), 0)

        return kernel.once("chains", count)

    def _shape_of_sums(self, kernel: Kernel) -> list[Val]:
        sharers, queries = SideTensors(self.flash, kernel).sharers("k"), kernel.size(self.flash.score_shape[2])
        return [self._chains(kernel), sharers, queries, constant(self.depth)]

    def _take_keys(self, kernel: Kernel, lists: TileLists | None) -> None:
        """A job is a head, or without chains a block."""
        node, chains = Node(self.flash, kernel, self.by_keys), self._chains(kernel)
        parts, run = where(chains > 0, 1, node.blocks.per_head), where(chains > 0, node.blocks.per_head, 1)
        jobs, sums = self._heads(kernel) * parts, kernel.buffer(self.sums, written=True)
        programs, sharers = where(chains > 0, chains, jobs), node.rows.sharers("k")
        shape = (self.depth, self.by_keys.block_n)

        def job(chain: Val, number: Val) -> None:
            start, head, batch = split_number(number, parts, kernel.size(shape_of(self.flash.k)[1]))

            def each_tile_of_dq(visit: Callable[[Val, Val], None]) -> None:
                queries = where(chains > 0, node.columns.side.storage, 0)
                repeat(0, sharers, 1, lambda n: repeat(0, queries, shape[1], partial(visit, n)))

            def clear(n: Val, first: Val) -> None:
                tile.StoreOp.create([filled(0.0, self.real, *shape), sums, chain, n, first, constant(0)], axes=_TURNED)

            def finish(n: Val, first: Val) -> None:
                dq, factor = kernel.output(self.results["dq"]), product_factor(node.program(batch, head, start))
                total = tile.LoadOp.build(sums, [chain, n, first, constant(0)], _TURNED, shape) * factor
                origin = [batch, head * sharers + n, first, constant(0)]
                tile.StoreOp.create([total.to(dq.element), dq, *origin], axes=_TURNED)

            each_tile_of_dq(clear)
            repeat(start, start + run, 1, partial(self._take_block, node, lists, chain, batch, head))
            each_tile_of_dq(finish)

        with kernel.grid(programs) as chain:
            repeat(chain, jobs, programs, partial(job, chain))

    def _take_block(self, node: Node, lists: TileLists | None, chain: Val, batch: Val, head: Val, block: Val) -> None:
        flash, kernel, rows = self.flash, node.kernel, self.by_keys.block_m
        origin, sharers = [batch, head, block * rows, constant(0)], node.rows.sharers("k")
        turned_k = tile.LoadOp.build(kernel.input(flash.k), origin, _TURNED, (self.depth, rows)).to(self.real)
        if flash.window:
            first, stop = seen_keys(flash, kernel, batch, node.rows.side.storage)
            keys = block * rows + tile.IotaOp.build(1, rows)
            turned_k = where((keys >= first) & (keys < stop), turned_k, 0.0)
        is_real = block * rows + tile.IotaOp.build(0, rows) < node.rows.side.storage

        def query_head(n: Val, totals: list[Val]) -> list[Val]:
            def visit(step: Step, totals: list[Val]) -> list[Val]:
                d_s = where(is_real, step.by_product * step.pull(), 0.0)
                dv = matmul(flash, step.kept_weights, step.operands["d_o"], totals[0])
                dk = matmul(flash, d_s, step.operands["q"], totals[1])
                with when(self._chains(kernel) > 0):
                    self._add_to_dq(kernel, turned_k, d_s, [chain, n, step.first, constant(0)])
                return [dv, dk]

            derivatives = Derivatives(flash, node.program(batch, head * sharers + n, block), self.row_terms, pulls=True)
            return self._steps(derivatives, lists, (batch, block), totals, visit)

        zeros = [filled(0.0, self.real, rows, x.shape[-1]) for x in (flash.v, flash.k)]
        totals = query_head(constant(0), zeros) if sharers.constant == 1 else loop(0, sharers, 1, zeros, query_head)
        for output, total in zip(("dv", "dk"), totals, strict=True):
            self._store(output, node.program(batch, head, block), total)

    def _add_to_dq(self, kernel: Kernel, turned_k: Val, d_s: Val, origin: list[Val]) -> None:
        relay, sums = (kernel.buffer(buffer, written=True) for buffer in (self.relay, self.sums))
        own = [origin[0], constant(0), constant(0)]
        tile.StoreOp.create([d_s, relay, *own], axes=(2, 1))
        d_s = tile.LoadOp.build(relay, own, (2, 1), d_s.shape)
        total = matmul(self.flash, turned_k, d_s, tile.LoadOp.build(sums, origin, _TURNED, (self.depth, d_s.shape[1])))
        tile.StoreOp.create([total, sums, *origin], axes=_TURNED)

    def _take_queries(self, kernel: Kernel, lists: TileLists | None) -> None:
        node, first = Node(self.flash, kernel, self.by_queries), constant(0)
        with kernel.grid(where(self._chains(kernel) > 0, 0, node.blocks.count)) as number:
            block, head, batch = split_number(number, node.blocks.per_head, node.blocks.head_groups)
            block = node.blocks.per_head - 1 - block  # under a causal mask, the longest comes first
            derivatives = Derivatives(self.flash, node.program(batch, head, block), self.row_terms, pulls=True)

            def visit(step: Step, totals: list[Val]) -> list[Val]:
                return [self._add_product("dq", derivatives, step, first, totals[0])]

            zeros = filled(0.0, self.real, self.by_queries.block_m, self.flash.q.shape[-1])
            (total,) = self._steps(derivatives, lists, (batch, block), [zeros], visit)
            self._store("dq", derivatives.program, total)
