"""How far the block-sparse indices of a sequence's earlier blocks reach: a running maximum of their last tiles."""

from __future__ import annotations

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Val, maximum, minimum

from .node import filled
from .tensors import KernelBuilder, Kernels, Sizes


class Reach:
    """`shape` gives the batches, heads and blocks. One kernel records each block's stop, and the next scans them."""

    def __init__(self, kernels: Kernels, shape: Sizes) -> None:
        self.stops, self.before = (kernels.allocate("i32", shape) for _ in range(2))

    def record(self, kernel: KernelBuilder, row: list[Val], stop: Val) -> None:
        tile.StoreScalarOp.create([stop, kernel.buffer(self.stops, written=True), *row])

    def scan(self, kernel: KernelBuilder, row: list[Val], earlier: Val) -> None:
        """Over the `earlier` blocks just before this one, a whole tile of them at a step. Stops are exact in f32."""
        rows, columns, block = kernel.tiling.block_m, kernel.tiling.block_n, row[2]
        steps = tile.IotaOp.build(0, rows) + tile.IotaOp.build(1, columns) * rows

        def join(first: Val, most: list[Val]) -> list[Val]:
            stops = tile.GatherOp.build(kernel.buffer(self.stops), [*row[:2], minimum(first + steps, block - 1)])
            return [maximum(most[0], tile.ReduceOp.build("max", stops.to("f32")))]

        start, nothing = maximum(block - earlier, 0), filled(0.0, "f32", rows, 1)
        most = tile.ReduceAllOp.build("max", *loop(start, block, rows * columns, [nothing], join, unroll=False))
        tile.StoreScalarOp.create([most.to("i32"), kernel.buffer(self.before, written=True), *row])
