"""The gradient of a tensor that the score reads: a sum over any repeats of its indices, by atomic additions.

Integer additions give one result in any order, so a `ScatteredSum` is in fixed point. A first pass sums the terms'
magnitudes, which no partial sum can exceed, and that sum is given the value 2^60. A term is then exact to 2^-61 of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from attncc.dialects import graph, tile
from attncc.dialects.control import repeat
from attncc.dialects.values import Val, apply, ceil_div, constant, minimum, where

from .node import filled
from .reductions import Reduction
from .tensors import Kernel, Kernels, split_number

FULL_SCALE = 2.0**60
LEAST_MAGNITUDE = {"f32": 2.0**-120, "f64": 2.0**-1000}  # that has a finite reciprocal
COLUMNS = 256  # that one program clears or converts


class _Sums:
    """A tensor of sums in the workspace, with the shape of a result."""

    def __init__(self, kernels: Kernels, result: Val, element: str) -> None:
        self.kernels, self.result = kernels, result
        self.sums = kernels.allocate(element, lambda kernel: [kernel.size(size) for size in graph.shape_of(result)])

    def _clear(self) -> None:
        def clear(kernel: Kernel, origin: Sequence[Val], axes: Sequence[int], shape: Sequence[int]) -> None:
            zeros = filled(0, self.sums.element, *shape)
            tile.StoreOp.create([zeros, kernel.buffer(self.sums, written=True), *origin], axes=axes)

        self._each_box("clear", clear)

    def add(self, kernel: Kernel, terms: Val, indices: Sequence[Val]) -> None:
        if all(index.shape[1:] in ((), (1,)) for index in indices):
            terms = tile.ReduceOp.build("sum", terms)
        tile.ScatterAddOp.create([self._encode(kernel, terms), kernel.buffer(self.sums, written=True), *indices])

    def finish(self) -> None:
        def convert(kernel: Kernel, origin: Sequence[Val], axes: Sequence[int], shape: Sequence[int]) -> None:
            gradient = self._decode(kernel, tile.LoadOp.build(kernel.buffer(self.sums), origin, axes, shape))
            tile.StoreOp.create([gradient.to(self.result.element), kernel.output(self.result), *origin], axes=axes)

        self._each_box("convert", convert)

    def _encode(self, kernel: Kernel, terms: Val) -> Val:
        return terms

    def _decode(self, kernel: Kernel, sums: Val) -> Val:
        return sums

    def _each_box(
        self, name: str, visit: Callable[[Kernel, Sequence[Val], Sequence[int], Sequence[int]], None]
    ) -> None:
        """A kernel whose programs each take a box of the tensor's last two axes."""
        tiling, rank = self.kernels.target.plain_tiling, len(self.result.shape)
        with self.kernels.kernel(name, tiling) as kernel:
            sizes = list(self.sums.shape(kernel))
            if rank == 0:
                with kernel.grid(constant(1)):
                    visit(kernel, [], (tile.NO_AXIS, tile.NO_AXIS), (1, 1))
                return
            row_axis = max(rank - 2, 0)
            counts = [*sizes[:row_axis], ceil_div(sizes[row_axis], tiling.rows)][::-1]
            parts = ceil_div(sizes[-1], COLUMNS) if rank > 1 else constant(1)
            with kernel.grid(reduce(Val.__mul__, counts, parts)) as number:
                part, block, *outer = split_number(number, parts, *counts[:-1])
                start = [*outer[::-1], block * tiling.rows]
                if rank == 1:
                    visit(kernel, start, (0, tile.NO_AXIS), (tiling.rows, 1))
                else:
                    axes, shape, first = (rank - 2, rank - 1), (tiling.rows, tiling.keys), part * COLUMNS
                    stop = first + minimum(sizes[-1] - first, COLUMNS)
                    repeat(first, stop, tiling.keys, lambda column: visit(kernel, [*start, column], axes, shape))


class FloatSum(_Sums):
    """In f32, whose rounding depends on the order. Building it adds the kernel that clears it."""

    def __init__(self, kernels: Kernels, result: Val) -> None:
        super().__init__(kernels, result, "f32")
        self._clear()


class ScatteredSum(_Sums):
    """In order: every one of `programs` records its `magnitudes`; `prepare`; any number of `add`; `finish`."""

    def __init__(self, kernels: Kernels, result: Val, real: str, programs: Callable[[Kernel], Val], rows: int) -> None:
        self.real, self.magnitudes = real, Reduction(kernels, "sum", real, programs, rows)
        self.bound = kernels.allocate(real, lambda kernel: [constant(1)])
        super().__init__(kernels, result, "i64")

    def prepare(self) -> None:
        self.magnitudes.finish(lambda kernel: kernel.buffer(self.bound, written=True))
        self._clear()

    def _bound(self, kernel: Kernel) -> Val:
        bound, least = tile.GatherOp.build(kernel.buffer(self.bound), [constant(0)]), LEAST_MAGNITUDE[self.real]
        return where(bound < least, least, bound)

    def _encode(self, kernel: Kernel, terms: Val) -> Val:
        """A bound that is not finite makes every element NaN in the end, whatever is added here."""
        scaled = terms * (1.0 / self._bound(kernel)) * FULL_SCALE
        return where(apply("math.absf", scaled) <= 2 * FULL_SCALE, apply("math.roundeven", scaled), 0.0).to("i64")

    def _decode(self, kernel: Kernel, sums: Val) -> Val:
        return sums.to(self.real) * (1 / FULL_SCALE) * self._bound(kernel)
