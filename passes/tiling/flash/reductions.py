"""A maximum (fp8's amax) or a sum over a whole call, without atomics and in a fixed order.

Programs store their rows' values in the workspace, and two small kernels reduce those.
"""

from __future__ import annotations

from collections.abc import Callable

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Val, ceil_div, constant, maximum, minimum, where

from .node import filled
from .tensors import Buffer, KernelBuilder, Kernels

CHUNK = 4096  # values that one program of the first kernel reduces


def largest_in_rows(x: Val) -> Val:
    """A NaN makes the result NaN."""
    return tile.ReduceOp.build("max", x) + tile.ReduceOp.build("sum", where(x.ne(x), x, 0.0))


class Reduction:
    """Reduces values that are not negative; a NaN among them gives NaN. Each of `programs` must record once."""

    def __init__(
        self, kernels: Kernels, kind: str, real: str, programs: Callable[[KernelBuilder], Val], rows: int
    ) -> None:
        self.kernels, self.kind, self.real, self.rows = kernels, kind, real, rows
        self.values = kernels.allocate(real, lambda kernel: [programs(kernel) * rows])

    def record(self, kernel: KernelBuilder, program: Val, values: Val) -> None:
        operands = [values, kernel.buffer(self.values, written=True), program * self.rows]
        tile.StoreOp.create(operands, axes=(0, tile.NO_AXIS))

    def finish(self, destination: Callable[[KernelBuilder], Val]) -> None:
        """Adds the kernels that write the result to a tensor of one element."""
        kernels, tiling = self.kernels, self.kernels.target.plain_tiling
        chunks = kernels.allocate(self.real, lambda kernel: [ceil_div(self.values.shape(kernel)[0], CHUNK)])
        with kernels.kernel("reduce", tiling) as kernel, kernel.grid(chunks.shape(kernel)[0]) as number:
            found = self._reduce(kernel, self.values, number * CHUNK, CHUNK)
            tile.StoreScalarOp.create([found, kernel.buffer(chunks, written=True), number])
        with kernels.kernel("total", tiling) as kernel, kernel.grid(constant(1)):
            found, tensor = self._reduce(kernel, chunks, constant(0), 2**30), destination(kernel)
            tile.StoreScalarOp.create([found.to(tensor.element), tensor, *[constant(0)] * len(tensor.shape)])

    def _reduce(self, kernel: KernelBuilder, buffer: Buffer, start: Val, most: int) -> Val:
        source, rows = kernel.buffer(buffer), kernel.tiling.block_m

        def step(first: Val, state: list[Val]) -> list[Val]:
            more = tile.LoadOp.build(source, [first], (0, tile.NO_AXIS), (rows, 1))
            return [maximum(state[0], more), state[1] + more]

        stop = start + minimum(tile.TensorOp.defining(source).sizes[0] - start, most)
        largest, sums = loop(start, stop, rows, [filled(0.0, self.real, rows, 1)] * 2, step)
        total = tile.ReduceAllOp.build("sum", sums)
        return total if self.kind == "sum" else where(total.ne(total), total, tile.ReduceAllOp.build("max", largest))
