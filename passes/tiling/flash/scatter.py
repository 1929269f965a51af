"""The gradient of a tensor that a score mod reads: a sum over any repeats of its indices, by atomic additions.

Integer additions give one result in any order, so a `ScatteredSum` is in fixed point, with a scale for each element.
A first pass finds two bounds on an element's sum: its largest term times the most terms that it can have, and the
magnitudes of all the tensor's terms together. The lesser is given the value 2^60. So a NaN or a huge term elsewhere
does not reach it. An element with a term that is not finite counts its infinities of each sign, and a NaN as both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from attncc.dialects import graph, tile
from attncc.dialects.core.control import repeat
from attncc.dialects.core.types import BITS
from attncc.dialects.core.values import Val, apply, binary, ceil_div, constant, maximum, minimum, where
from attncc.passes.support.superaccumulator import count_infinities, sum_of_infinities

from .blocks import bit_length
from .node import filled
from .reductions import Reduction
from .tensors import KernelBuilder, Kernels, split_number

FULL_SCALE_BITS = 60
FRACTION_BITS, EXPONENT_BIAS = {"f32": 23, "f64": 52}, {"f32": 127, "f64": 1023}
COLUMNS = 256  # that one program clears or converts


BoxSpec = tuple[Sequence[Val], Sequence[int], Sequence[int]]  # origin, axes and shape


class _AtomicSums:
    """Tensors in the workspace with the shape of a result, the first of which holds its sums.

    The constructor adds the kernel that clears them.
    """

    def __init__(self, kernels: Kernels, result: Val, *elements: str) -> None:
        self.kernels, self.result = kernels, result
        self.buffers = [
            kernels.allocate(element, lambda kernel: [kernel.size(size) for size in graph.shape_of(result)])
            for element in elements
        ]

        def clear(kernel: KernelBuilder, box: BoxSpec) -> None:
            origin, axes, shape = box
            for buffer in self.buffers:
                zeros = filled(0, buffer.element, *shape)
                tile.StoreOp.create([zeros, kernel.buffer(buffer, written=True), *origin], axes=axes)

        self._each_box("clear", clear)

    def add(self, kernel: KernelBuilder, terms: Val, indices: Sequence[Val]) -> None:
        encoded = self._encode(kernel, _summed_along_rows(terms, indices), indices)
        tile.ScatterOp.create([encoded, kernel.buffer(self.buffers[0], written=True), *indices], kind="sum")

    def finish(self) -> None:
        def convert(kernel: KernelBuilder, box: BoxSpec) -> None:
            gradient = self._decode(kernel, *(tile.LoadOp.build(kernel.buffer(x), *box) for x in self.buffers))
            tile.StoreOp.create([gradient.to(self.result.element), kernel.output(self.result), *box[0]], axes=box[1])

        self._each_box("convert", convert)

    def _encode(self, kernel: KernelBuilder, terms: Val, indices: Sequence[Val]) -> Val:
        return terms

    def _decode(self, kernel: KernelBuilder, *stored: Val) -> Val:
        return stored[0]

    def _each_box(self, name: str, visit: Callable[[KernelBuilder, BoxSpec], None]) -> None:
        """A kernel whose programs each take a box of the tensor's last two axes."""
        tiling, rank = self.kernels.target.plain_tiling, len(self.result.shape)
        with self.kernels.kernel(name, tiling) as kernel:
            sizes = list(self.buffers[0].shape(kernel))
            if rank == 0:
                with kernel.grid(constant(1)):
                    visit(kernel, ([], (tile.NO_AXIS, tile.NO_AXIS), (1, 1)))
                return
            row_axis = max(rank - 2, 0)
            counts = [*sizes[:row_axis], ceil_div(sizes[row_axis], tiling.block_m)][::-1]
            parts = ceil_div(sizes[-1], COLUMNS) if rank > 1 else constant(1)
            with kernel.grid(reduce(Val.__mul__, counts, parts)) as number:
                part, block, *outer = split_number(number, parts, *counts[:-1])
                start = [*outer[::-1], block * tiling.block_m]
                if rank == 1:
                    visit(kernel, (start, (0, tile.NO_AXIS), (tiling.block_m, 1)))
                else:
                    axes, shape, first = (rank - 2, rank - 1), (tiling.block_m, tiling.block_n), part * COLUMNS
                    stop = first + minimum(sizes[-1] - first, COLUMNS)
                    repeat(first, stop, tiling.block_n, lambda column: visit(kernel, ([*start, column], axes, shape)))


def _summed_along_rows(terms: Val, indices: Sequence[Val]) -> Val:
    """Sums each row first, if all its terms go to one element."""
    return tile.ReduceOp.build("sum", terms) if all(x.shape[1:] in ((), (1,)) for x in indices) else terms


class FloatSum(_AtomicSums):
    """Atomic additions in f32, whose rounding depends on the order."""

    def __init__(self, kernels: Kernels, result: Val) -> None:
        super().__init__(kernels, result, "f32")


class ScatteredSum(_AtomicSums):
    """In order: `measure` each term, and record the `magnitudes` of every program; `prepare`; `add` each; `finish`.

    No element has more terms than the product of `counts`.
    """

    def __init__(self, kernels: Kernels, result: Val, magnitudes: Reduction, counts: Sequence[graph.Dim]) -> None:
        super().__init__(kernels, result, "i64", "i32")
        self.real, self.magnitudes, self.counts = magnitudes.real, magnitudes, counts
        self.largest, self.total = self.buffers[1], kernels.allocate(self.real, lambda kernel: [constant(1)])
        self.bias = EXPONENT_BIAS[self.real]
        self.not_finite = 2 * self.bias + 1

    def measure(self, kernel: KernelBuilder, terms: Val, indices: Sequence[Val]) -> Val:
        """Gives the magnitudes of each row's terms together."""
        terms = _summed_along_rows(terms, indices)
        tile.ScatterOp.create([self._exponent(terms), kernel.buffer(self.largest, written=True), *indices], kind="max")
        sizes = apply("math.absf", terms)
        return tile.ReduceOp.build("sum", sizes) if sizes.shape[1] > 1 else sizes

    def prepare(self) -> None:
        self.magnitudes.finish(lambda kernel: kernel.buffer(self.total, written=True))

    def _exponent(self, x: Val) -> Val:
        """The biased exponent e: the magnitude of x is below 2^(e - bias + 1)."""
        return (x.bitcast(f"i{BITS[self.real]}") >> FRACTION_BITS[self.real]).to("i32") & self.not_finite

    def _scale_exponent(self, kernel: KernelBuilder, largest: Val) -> Val:
        spare = kernel.once(
            tuple(self.counts),
            lambda: reduce(Val.__add__, (bit_length(maximum(kernel.size(n) - 1, 0)) for n in self.counts)),
        )
        total = self._exponent(tile.GatherOp.build(kernel.buffer(self.total), [constant(0)]))
        bound = minimum(largest + spare, where(total.eq(self.not_finite), 2 * self.not_finite, total))
        return FULL_SCALE_BITS + self.bias - 1 - bound

    def _times_power_of_two(self, x: Val, exponent: Val) -> Val:
        """In two steps, since the power itself may be out of range."""
        half = binary("shrsi", exponent, 1)
        for part in (half, exponent - half):
            x *= ((part + self.bias).to(f"i{BITS[self.real]}") << FRACTION_BITS[self.real]).bitcast(self.real)
        return x

    def _encode(self, kernel: KernelBuilder, terms: Val, indices: Sequence[Val]) -> Val:
        largest = tile.GatherOp.build(kernel.buffer(self.largest), indices)
        is_finite = largest < self.not_finite
        scaled = where(is_finite, self._times_power_of_two(terms, self._scale_exponent(kernel, largest)), 0.0)
        return apply("math.roundeven", scaled).to("i64") | count_infinities(terms)

    def _decode(self, kernel: KernelBuilder, *stored: Val) -> Val:
        sums, largest = stored
        finite = self._times_power_of_two(sums.to(self.real), -self._scale_exponent(kernel, largest))
        return where(largest < self.not_finite, finite, sum_of_infinities(sums, self.real))
