"""The gradients of the tensors that a score reads (a bias, captures), where the main pass can sum them.

A tensor is *linear* if each read of it follows the queries alone, the keys alone, i - j or none of them. A GPU then
reduces a tile's terms to a few sums, and so can afford to add those exactly. Their order then does not matter, and no
pass has to find a scale for them first, as one does for `ScatteredSum`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from attncc.dialects import graph, tile
from attncc.dialects.core.control import arguments, loop, repeat
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, ceil_div, constant, maximum, minimum
from attncc.dialects.flash import AccumulateOp, FlashBackwardOp
from attncc.dialects.graph.nodes import NEW_AXIS
from attncc.passes.analysis.diagonals import diagonal_values
from attncc.passes.support import superaccumulator
from attncc.passes.support.rewriting import dependents
from attncc.passes.target import Target, Tiling

from .node import filled
from .scatter import FloatSum
from .tensors import KernelBuilder, Kernels, split_number

COPIES, LINE_BYTES = 8, 128
EXACT_BYTES = 1 << 24  # that the copies of an exact sum may take together


def read_gradients(flash: FlashBackwardOp) -> list[str]:
    return [name for name in flash.outputs if name not in ("dq", "dk", "dv", "dsinks")]


def linear_gradients(flash: FlashBackwardOp, target: Target) -> list[str]:
    """Those that a `LinearSum` can take."""
    if not target.sums_exactly or flash.accumulator != "f32" or (hook := flash.gradient) is None:
        return []
    s, seed, _, _, i, j = arguments(hook)
    on_i, on_j = (dependents(hook, [s, seed, x]) for x in (i, j))
    diagonal = diagonal_values(ops_of(hook), {s: None, seed: None, i: (1, 0), j: (0, 1)})

    def is_linear(term: AccumulateOp) -> bool:
        varying = [x for x in term.indices if x in on_i or x in on_j]
        return on_i.isdisjoint(varying) or on_j.isdisjoint(varying) or diagonal.issuperset(varying)

    others = {term.output for term in AccumulateOp.all_in(hook) if not is_linear(term)}
    return [name for name in read_gradients(flash) if name not in others]


def sums_in_one_pass(kernels: Kernels, flash: FlashBackwardOp, unordered: bool) -> dict[str, LinearSum | FloatSum]:
    """Every gradient if their bits may vary, and otherwise the linear ones."""
    results, linear = dict(zip(flash.outputs, flash.results, strict=True)), linear_gradients(flash, kernels.target)
    return {
        name: LinearSum(kernels, results[name], not unordered) if name in linear else FloatSum(kernels, results[name])
        for name in (read_gradients(flash) if unordered else linear)
    }


class LinearSum:
    """Sums in f32 or in superaccumulators. The constructor adds the kernel that clears them.

    Atomics on one cache line are served in turn, so neighbouring programs add to different copies of the tensor. Each
    word of a superaccumulator has a plane of its own: a warp's terms mostly fall in the same ones, and so coalesce.
    """

    def __init__(self, kernels: Kernels, result: Val, exact: bool) -> None:
        self.kernels, self.result, self.exact = kernels, result, exact
        self.piece = 2 * kernels.target.plain_tiling.block_m  # the elements that a program clears or converts
        self.words, self.element = (superaccumulator.WORDS, "i64") if exact else (1, "f32")

        def shape(kernel: KernelBuilder) -> list[Val]:
            return [constant(self.words), self._copies(kernel) * self._spacing(kernel), *self._sizes(kernel)]

        self.buffer = kernels.allocate(self.element, shape)

        def clear(kernel: KernelBuilder, origin: list[Val]) -> None:
            sums, zeros = kernel.buffer(self.buffer, written=True), filled(0, self.element, self.piece, 1)

            def of_copy(copy: Val) -> None:
                for word in range(self.words):
                    place = [constant(word), copy * self._spacing(kernel), *origin]
                    tile.StoreOp.create([zeros, sums, *place], axes=(len(place) - 1, tile.NO_AXIS))

            repeat(0, self._copies(kernel), 1, of_copy, unroll=False)

        self._each_piece("clear", clear)

    def _sizes(self, kernel: KernelBuilder) -> list[Val]:
        return [kernel.size(size) for size in graph.shape_of(self.result) or (1,)]

    def _times_that_fit(self, kernel: KernelBuilder, elements: int, most: int) -> Val:
        """How often the tensor fits in that many elements, from 1 to `most`."""
        sizes = (maximum(size, 1) for size in self._sizes(kernel))
        return maximum(minimum(reduce(Val.__floordiv__, sizes, constant(elements)), most), 1)

    def _copies(self, kernel: KernelBuilder) -> Val:
        if not self.exact:
            return constant(COPIES)
        elements = EXACT_BYTES // (self.words * itemsize(self.element))
        return kernel.once((self, "copies"), lambda: self._times_that_fit(kernel, elements, COPIES))

    def _spacing(self, kernel: KernelBuilder) -> Val:
        """Copies of a small tensor lie apart, so that they share no line."""
        line = LINE_BYTES // itemsize(self.element)
        return kernel.once((self, "spacing"), lambda: self._times_that_fit(kernel, line, line))

    def add(self, kernel: KernelBuilder, terms: Val, indices: Sequence[Val]) -> None:
        sums = tile.TensorOp.defining(kernel.buffer(self.buffer, written=True))

        def by_element() -> Val:
            """The same memory, with the words along the last axis if there are several."""
            axes = [*range(1, len(sums.sizes)), *[0] * self.exact]
            sizes, strides = ([extents[axis] for axis in axes] for extents in (sums.sizes, sums.strides))
            return tile.TensorOp.build(self.element, sums.offset, sizes, strides, written=True)

        copy = tile.GridOp.all_in(kernel.body)[0].program % self._copies(kernel) * self._spacing(kernel)
        operands = [terms, kernel.once((self, "by element"), by_element), copy, *(indices or [constant(0)])]
        tile.ScatterOp.create(operands, kind="exact_sum" if self.exact else "sum")

    def finish(self) -> None:
        def convert(kernel: KernelBuilder, origin: list[Val]) -> None:
            shape, rank = (self.piece, 1), len(self.result.shape)

            def add_copy(copy: Val, words: list[Val]) -> list[Val]:
                sums, place = kernel.buffer(self.buffer), [copy * self._spacing(kernel), *origin]
                axes = (len(place), tile.NO_AXIS)
                return [x + tile.LoadOp.build(sums, [constant(n), *place], axes, shape) for n, x in enumerate(words)]

            words = loop(0, self._copies(kernel), 1, [filled(0, self.element, *shape)] * self.words, add_copy)
            gradient = (superaccumulator.total(words) if self.exact else words[0]).to(self.result.element)
            output = kernel.output(self.result)
            output = output if rank else kernel.rearranged(output, [NEW_AXIS], [1])
            tile.StoreOp.create([gradient, output, *origin], axes=(len(origin) - 1, tile.NO_AXIS))

        self._each_piece("convert", convert)

    def _each_piece(self, name: str, visit: Callable[[KernelBuilder, list[Val]], None]) -> None:
        """A kernel whose programs each take a piece of the tensor's last axis."""
        with self.kernels.kernel(name, Tiling(self.piece, 1)) as kernel:
            *outer, last = self._sizes(kernel)
            counts = [ceil_div(last, self.piece), *outer[::-1]]
            with kernel.grid(reduce(Val.__mul__, counts)) as number:
                piece, *indices = split_number(number, *counts[:-1])
                visit(kernel, [*indices[::-1], piece * self.piece])
