"""Handles a mod's read out of range. A CPU kernel tells the host, which raises. A GPU's host does not wait, so a
later kernel overwrites the rows concerned with NaN."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from attncc.dialects import tile
from attncc.dialects.core.control import repeat, when
from attncc.dialects.core.values import Val, broadcast, constant, maximum, minimum, where
from attncc.dialects.flash import CheckReadsOp, FlashOp
from attncc.passes.support.hooks import depends_on
from attncc.passes.target import SHORT_KEYS

from .diagonal_tables import tabulate_diagonals
from .inlining import Hooks, Positions
from .node import Program, TiledNode, filled
from .scores import Scores
from .sequences import SeqlenInfo
from .tensors import KernelBuilder, Kernels, split_number
from .tile_search import BlockSearch, TileSearch, as_bits, each_bit

BY_QUERY = ("o", "dq", "lse", "max", "sum_exp")
BY_KEY = ("dk", "dv")
MAX_WAYS = 64  # programs that share one block's tiles


class NanFill:
    """Overwrites parts of a node's `results`. Programs may overlap, since all write the same."""

    def __init__(self, flash: FlashOp, kernel: KernelBuilder, results: Mapping[str, Val]) -> None:
        self.flash, self.kernel, self.heads = flash, kernel, kernel.size(flash.score_shape[1])
        self.memory = {name: kernel.output(x) for name, x in results.items() if name != "rng_dump"}
        self.queries, self.keys = SeqlenInfo(flash, "q", kernel), SeqlenInfo(flash, "kv", kernel)

    def query_rows(self, b: Val, h: Val, first: Val, stop: Val) -> None:
        """Rows are counted in storage."""
        for name in filter(self.memory.__contains__, BY_QUERY):
            if not self.queries.packed:
                self._fill(name, [b, h, first], 2, stop)
            else:
                self._fill(name, *(([first, h], 0) if name in ("o", "dq") else ([h, first], 1)), stop)

    def key_rows(self, b: Val, h: Val, first: Val, stop: Val) -> None:
        """In the KV head of query head `h`. Sequences may share pages, so a page pool is filled whole."""
        for name in filter(self.memory.__contains__, BY_KEY):
            sizes = tile.TensorOp.defining(self.memory[name]).sizes
            head = h // (self.heads // sizes[1])
            if f"page_table_{name[1]}" in self.flash.inputs:
                self._fill_pool(name, head, sizes)
            else:
                self._fill(name, *(([first, head], 0) if self.keys.packed else ([b, head, first], 2)), stop)

    def totals(self) -> None:
        """Fills the amax outputs. Other sums over rows get NaN from the lse, unless no output has rows."""
        has_rows = not self.memory.keys().isdisjoint(BY_QUERY + BY_KEY)
        for name, memory in self.memory.items():
            if name.startswith("amax") or not has_rows:
                sizes = tile.TensorOp.defining(memory).sizes
                with when(reduce(minimum, sizes, constant(1)) > 0):
                    nan = constant(math.nan, "f32").to(memory.element)
                    tile.StoreScalarOp.create([nan, memory, *(constant(0) for _ in sizes)])

    def _fill_pool(self, name: str, head: Val, sizes: Sequence[Val]) -> None:
        repeat(0, sizes[0], 1, lambda page: self._fill(name, [page, head, constant(0)], 2, sizes[2]), unroll=False)

    def _fill(self, name: str, corner: Sequence[Val], axis: int, stop: Val) -> None:
        """From `corner` to `stop` along `axis`. The tensor's last axis holds columns, if `corner` leaves it out."""
        memory, tiling = self.memory[name], self.kernel.tiling
        rank, wide = len(memory.shape), len(memory.shape) > len(corner)
        axes = (axis, rank - 1 if wide else tile.NO_AXIS)

        def locate(*indices: Val) -> list[Val]:
            return [indices[-1] - indices[axis], *indices[:-1]]

        view = self.kernel.once(("fill", name), lambda: tile.ViewOp.build(memory, rank + 1, locate, axes=axes))

        def store(row: Val, column: Val) -> None:
            nan = filled(math.nan, "f32", tiling.block_m, tiling.block_n if wide else 1).to(memory.element)
            origin = [*corner[:axis], row, *corner[axis + 1 :], *[column] * wide, stop]
            tile.StoreOp.create([nan, view, *origin], axes=axes)

        def rows(row: Val) -> None:
            repeat(0, memory.shape[-1] if wide else 1, tiling.block_n, lambda column: store(row, column), unroll=False)

        repeat(corner[axis], stop, tiling.block_m, rows, unroll=False)


def check_reads(kernels: Kernels, check: CheckReadsOp) -> None:
    """The kernel has no programs if sizes rule out a fault, and one head stands for all if they cannot differ."""
    tiling = kernels.target.plain_tiling

    def is_long(kernel: KernelBuilder) -> Val:
        return _possible(check, kernel)[0] & (kernel.size(check.score_shape[3]) > SHORT_KEYS)

    tabulate_diagonals(kernels, check, lambda kernel: _possible(check, kernel)[0])
    search = TileSearch(kernels, check, tiling, wanted=is_long)
    with kernels.kernel("check_reads", tiling) as kernel:
        node, sizes = TiledNode(check, kernel, tiling), [kernel.size(size) for size in check.score_shape]
        possible, by_head = _possible(check, kernel)
        heads, blocks = where(by_head, sizes[1], minimum(sizes[1], 1)), node.blocks
        count = where(possible & (sizes[3] > 0), blocks.batches * heads * blocks.per_head, 0)
        ways = minimum(16 * kernels.target.parallel_programs // maximum(count, 1), sizes[3] // (4 * tiling.block_n))
        ways = maximum(minimum(ways, MAX_WAYS), 1)
        with kernel.grid(count * ways) as number:
            way, block, head, batch = split_number(number, ways, blocks.per_head, heads)
            program = node.program(batch, head, block)
            found = _faults_of_rows(search.of(program), way, ways)
            with when((fault := tile.ReduceAllOp.build("max", found)) > 0.0):
                if kernels.target.reports_faults:
                    _report(kernel, check, fault.to("i32") - 1)
                else:
                    _overwrite(program, check, found, heads)


def _possible(check: CheckReadsOp, kernel: KernelBuilder) -> list[Val]:
    sizes = [kernel.size(size) for size in check.score_shape]
    b, h, i, j = (maximum(size - 1, 0) for size in sizes)
    return Hooks(check, kernel, b, h, (sizes[2], sizes[3])).of_head(check.possible, i, j)


def _faults_of_rows(search: BlockSearch, way: Val, ways: Val) -> Val:
    """The number of a fault for each row, or 0."""
    program, fan_out = search.program, search.search.fan_out
    check, tiling, block = program.flash, program.node.tiling, program.block
    rows, real = Positions.starting_at(block.first_row, 0, tiling.block_m), check.accumulator
    scores = Scores(program) if depends_on(check, "score", "s") else None

    def evaluate(first: Val, found: Val) -> Val:
        columns = Positions.starting_at(first, 1, tiling.block_n)
        s = scores.product(columns) if scores else constant(0.0, real)
        faults = where(columns.all < program.columns.length, program.on_tile(check.score, rows, columns, s), 0.0)
        faults = broadcast(faults, faults.info._replace(shape=(tiling.block_m, tiling.block_n)))
        return maximum(found, tile.ReduceOp.build("max", faults))

    def visit(group: Val, state: list[Val]) -> list[Val]:
        first = group * fan_out
        own = search.non_empty(0, group) & ((first + tile.IotaOp.build(0, fan_out)) % ways).eq(way)
        return each_bit(as_bits(own), state, lambda place, state: [evaluate((first + place) * tiling.block_n, *state)])

    (found,) = search.each_group([filled(0.0, real, tiling.block_m, 1)], visit)
    return where(rows.all < block.span.length, found, 0.0)


def _report(kernel: KernelBuilder, check: CheckReadsOp, fault: Val) -> None:
    """Writes one word, since programs race: the axis's size, and the fault's number among the graph's, from 1."""
    kernels, size = kernel.kernels, constant(0)
    for number, dim in enumerate(check.sizes):
        size = where(fault.eq(number), kernel.size(dim), size)
    word = size.to("i64") << 32 | (fault + (kernels.fault_count + 1)).to("i64")
    tile.StoreScalarOp.create([word, kernel.buffer(kernels.status(), written=True), constant(0)])
    tile.KernelOp(kernel.body.owner.operation).faults = check.faults
    kernels.fault_count += len(check.faults)


def _overwrite(program: Program, check: CheckReadsOp, found: Val, step: Val) -> None:
    """In the program's head, and each `step` heads on. A query's NaN reaches the gradients of its sequence's keys."""
    block, keys, count = program.block, program.columns, program.node.tiling.block_m
    fill = NanFill(check, program.node.kernel, check.checked)

    def of_head(h: Val) -> None:
        def of_row(row: Val) -> None:
            with when(tile.ReduceAllOp.build("max", where(tile.IotaOp.build(0, count).eq(row), found, 0.0)) > 0.0):
                first = block.span.start + block.first_row + row
                fill.query_rows(block.b, h, first, first + 1)

        repeat(0, count, 1, of_row, unroll=False)
        fill.key_rows(block.b, h, keys.start, keys.start + keys.length)

    repeat(block.heads, fill.heads, step, of_head, unroll=False)
    fill.totals()
