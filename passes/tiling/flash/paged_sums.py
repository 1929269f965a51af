"""The gradient of a paged k or v. Sequences may share a page, so no one program owns its rows.

The dKdV kernel writes each sequence's gradient to the workspace as if it were not paged, with zeros past its length.
That is then scattered into the pages.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import loop, repeat
from attncc.dialects.core.values import Val, ceil_div, constant, minimum, where
from attncc.dialects.flash import FlashBackwardOp
from attncc.dialects.graph import shape_of

from .node import filled
from .reductions import Reduction
from .scatter import ScatteredSum
from .sequences import clamp
from .tensors import KernelBuilder, Kernels, split_number


class PagedSum:
    """Fill `unpaged`, and then call `finish`."""

    def __init__(self, kernels: Kernels, flash: FlashBackwardOp, result: Val, page_table: Val) -> None:
        self.kernels, self.flash, self.result, self.page_table = kernels, flash, result, page_table
        self.tiling = kernels.target.plain_tiling
        (batch, _, _, keys), (_, heads, _, size) = flash.score_shape, shape_of(result)
        self.unpaged = kernels.allocate(
            flash.accumulator, lambda kernel: [kernel.size(x) for x in (batch, heads, keys, size)]
        )

    def finish(self) -> None:
        real, rows, columns = self.flash.accumulator, self.tiling.block_m, self.tiling.block_n
        size, magnitudes = self.result.shape[-1], Reduction(self.kernels, "sum", real, self._count, rows)
        total = ScatteredSum(self.kernels, self.result, magnitudes, self.flash.score_shape[::3])

        def terms(kernel: KernelBuilder, origin: list[Val], place: list[Val], column: Val) -> tuple[Val, list[Val]]:
            box = tile.LoadOp.build(kernel.buffer(self.unpaged), [*origin, column], (2, 3), (rows, columns))
            return box, [*place, minimum(column + tile.IotaOp.build(1, columns), size - 1)]

        with self._blocks("measure_pages") as (kernel, number, origin):
            at = partial(terms, kernel, origin, self._locate(kernel, *origin))
            zeros = filled(0.0, real, rows, 1)
            (sums,) = loop(
                0, size, columns, [zeros], lambda column, sums: [sums[0] + total.measure(kernel, *at(column))]
            )
            magnitudes.record(kernel, number, sums)
        total.prepare()
        with self._blocks("add_pages") as (kernel, _, origin):
            at = partial(terms, kernel, origin, self._locate(kernel, *origin))
            repeat(0, size, columns, lambda column: total.add(kernel, *at(column)))
        total.finish()

    def _count(self, kernel: KernelBuilder) -> Val:
        batch, heads, keys, _ = self.unpaged.shape(kernel)
        return where(kernel.size(shape_of(self.result)[0]) > 0, batch * heads * ceil_div(keys, self.tiling.block_m), 0)

    @contextmanager
    def _blocks(self, name: str) -> Iterator[tuple[KernelBuilder, Val, list[Val]]]:
        """Inside a new kernel's grid: the program's number, and the sequence, head and first key of its rows."""
        with self.kernels.kernel(name, self.tiling) as kernel:
            _, heads, keys, _ = self.unpaged.shape(kernel)
            with kernel.grid(self._count(kernel)) as number:
                block, head, b = split_number(number, ceil_div(keys, self.tiling.block_m), heads)
                yield kernel, number, [b, head, block * self.tiling.block_m]

    def _locate(self, kernel: KernelBuilder, b: Val, head: Val, first: Val) -> list[Val]:
        """Each row's page, head and place in the page. Rows that do not exist add zeros to some row that does."""
        pages, _, page_size, _ = map(kernel.size, shape_of(self.result))
        keys = minimum(first + tile.IotaOp.build(0, self.tiling.block_m), self.unpaged.shape(kernel)[2] - 1)
        entry = [b] + [constant(0)] * (len(self.page_table.shape) - 1)
        entry[len(entry) // 2] = keys // page_size
        return [clamp(tile.GatherOp.build(kernel.input(self.page_table), entry), 0, pages - 1), head, keys % page_size]
