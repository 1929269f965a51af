"""assign-scratch: bufferises a CPU program. It chooses the tiles to materialise in scratch, and reuses dead buffers.

Before:  s = matmul(q, k)        After:  write(matmul(read(Q), k), S)
         p = exp2(s - m)                 p = exp2(read(S) - read(M))
         l = reduce(p)                   write(p, reduce(p), S, L)          one loop, and in place

A tile is materialised if it is a matmul's result or lhs, crosses control flow, or would otherwise be computed twice.
A matmul's rhs (K or V) is read from its tensor, unless its rows are scattered over pages or need converting: then it
is copied to a row-major buffer. For AMX that copy stays in bf16.
If the tiling is `row_major`, so is every buffer, and a rhs stays in its tensor if its rows can be read as vectors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from iree.compiler import ir

from attncc.dialects.core.control import Branch, Loop, arguments, loop, operands, results, terminator, yielded
from attncc.dialects.core.op import blocks_of, error_at, ops_of
from attncc.dialects.core.values import Val, constant, emit
from attncc.dialects.cpu.scratch import ScratchOp, ScratchReadOp, ScratchWriteOp, size_in_bytes
from attncc.dialects.tile import AnyOp, GridOp, KernelOp, LoadOp, MatmulOp, ReduceOp, ViewOp
from attncc.passes.support.rewriting import Copier
from attncc.passes.target import Target

from .codegen import amx
from .codegen.isa import CACHE_LINE, SCRATCH_BYTES, CpuTarget, ScratchError
from .codegen.lifetimes import Lifetimes, Position, before_conversions
from .codegen.memory import alignment_padding, is_scattered
from .codegen.rhs_rows import TABLE_BYTES, has_dense_rows
from .codegen.subnormals import STATE_BYTES


def assign_scratch(module: ir.Module, target: Target) -> None:
    if not isinstance(target, CpuTarget):
        return
    for grid in GridOp.all_in(module.operation):
        if not ScratchOp.all_in(grid.body):
            kernel = KernelOp.match(grid.operation.parent)
            row_major = kernel is not None and kernel.tiling.get("row_major", False)
            _assign(grid, target, row_major)


def _assign(grid: GridOp, target: CpuTarget, row_major: bool) -> None:
    grid.require(not grid.conditions, "takes no conditions on a CPU")
    lifetimes, uses_amx = Lifetimes(grid.body, row_major), amx.is_used(grid, target.isa, row_major)
    with ir.InsertionPoint(grid.operation), grid.operation.location:
        assigned = GridOp.create([grid.count, *grid.gates], per_cta=grid.per_cta)
    body = assigned.add_block("body", [grid.program.type])
    assigner = _Assigner(lifetimes, body, uses_amx)
    assigner.bind([grid.program], arguments(body))
    with ir.InsertionPoint(body):
        assigner.copy(ops_of(grid.body))
    grid.operation.erase()
    sizes = [size_in_bytes(buffer.result) for buffer in ScratchOp.all_in(body)]
    sizes += [STATE_BYTES, TABLE_BYTES] if row_major else [STATE_BYTES]
    sizes += amx.scratch_sizes(assigned) if uses_amx else []
    total = sum(size + -size % CACHE_LINE + alignment_padding(size) for size in sizes)
    if total > SCRATCH_BYTES:
        message = f"its tiles need {total} bytes of scratch; a CPU has {SCRATCH_BYTES}"
        error = ScratchError(*error_at(assigned.operation, message).args)
        smaller = target.with_smaller_tiles((total // SCRATCH_BYTES).bit_length() + 1)  # some buffers do not shrink
        error.smaller = None if smaller == target else smaller
        raise error


def _scalars(values: Iterable[Val]) -> list[Val]:
    return [x for x in values if not x.is_tile]


def _tiles(values: Iterable[Val]) -> list[Val]:
    return [x for x in values if x.is_tile]


class _Assigner(Copier):
    def __init__(self, lifetimes: Lifetimes, body: ir.Block, uses_amx: bool) -> None:
        super().__init__()
        self.lifetimes, self.body, self.uses_amx = lifetimes, body, uses_amx
        self.buffer_of: dict[Val, Val] = {}  # for each materialised tile
        self.occupants: dict[Val, list[Val]] = {}  # the tiles that each buffer has held
        self.last_reads = defaultdict[object, dict[Val, Position]](dict)  # of each buffer's latest tile, by its type
        self.rhs_tiles: dict[Val, Val] = {}

    def rewrite(self, operation: ir.Operation) -> Sequence[Val]:
        if operation.name == "scf.for":
            return self._loop(operation)
        if operation.name == "scf.if":
            return self._branch(operation)
        if AnyOp.match(operation):
            return [constant(True, "i1")]  # it guards a slow path, which is correct for every row
        if not _tiles(results(operation)):
            return super().rewrite(operation)
        (tile,) = results(operation)
        if any(matmul.rhs == tile for matmul in filter(None, map(MatmulOp.match, tile.users))):
            self.rhs_tiles[tile] = self._rhs(tile)
        if tile in self.buffer_of:  # a reduction that was written along with its source
            return [self[tile]]
        if not self.lifetimes.readers[tile]:
            return [tile]
        expression = self._expression(operation)
        return [self._materialise(tile, expression, operation) if tile in self.lifetimes.materialised else expression]

    def _expression(self, operation: ir.Operation) -> Val:
        if not (matmul := MatmulOp.match(operation)):
            return super().rewrite(operation)[0]
        if matmul.rhs not in self.rhs_tiles:
            raise error_at(operation, "rhs must be a tile.load, converted or not")
        inputs = [self[matmul.lhs], self.rhs_tiles[matmul.rhs], *self.each(matmul.addends)]
        attributes = {"transposed": matmul.transposed, "precision": matmul.precision}
        return MatmulOp.create(inputs, [matmul.result.type], **attributes).result

    def _rhs(self, tile: Val) -> Val:
        box, conversions = before_conversions(tile)
        if not (load := LoadOp.match(box.owner)):
            raise error_at(tile.users[0], "rhs must be a tile.load, converted or not")
        users = filter(None, map(MatmulOp.match, tile.users))
        stays_narrow = self.uses_amx and box.element == "bf16" and all(map(amx.fits, users))
        if stays_narrow:
            tile, conversions = box, []
        copier = Copier({x: self[x] for x in operands(load.operation)})
        copier.copy([load.operation, *conversions])
        view = ViewOp.match(load.tensor.owner)
        by_scalars = (
            not stays_narrow and not conversions and not (view and is_scattered(view.contig_rows, tile.shape[0]))
        )
        if has_dense_rows(load) if self.lifetimes.row_major else by_scalars:
            return copier[tile]
        buffer = self._new_buffer(tile, row_major=True)
        ScratchWriteOp.build([copier[tile]], [buffer])
        return ScratchReadOp.build(buffer)

    def _materialise(self, tile: Val, expression: Val, operation: ir.Operation) -> Val:
        """Writes a tile to a buffer, and computes its reductions in the same loop."""
        site, written = self.lifetimes.position[operation], {tile: expression}
        matmul = MatmulOp.match(operation)
        if not (matmul or ReduceOp.match(operation) or LoadOp.match(before_conversions(tile)[0].owner)):
            for reduce in filter(None, map(ReduceOp.match, tile.users)):
                in_same_block = self.lifetimes.position[reduce.operation][:-1] == site[:-1]
                if in_same_block and reduce.result in self.lifetimes.materialised:
                    written[reduce.result] = ReduceOp.build(reduce.kind, expression)
        taken = [self.buffer_of[matmul.lhs]] if matmul else []  # each result column reads all of lhs
        for old in written:
            taken.append(self._free_buffer(old, site, taken))
            self._occupy(old, taken[-1])
        ScratchWriteOp.build(list(written.values()), [self.buffer_of[old] for old in written])
        self._read(written)
        return self[tile]

    def _new_buffer(self, like: Val, *, row_major: bool = False) -> Val:
        with ir.InsertionPoint.at_block_begin(self.body):
            return ScratchOp.build(like, row_major=row_major or self.lifetimes.row_major)

    def _free_buffer(self, like: Val, site: Position, taken: Sequence[Val], wanted: Sequence[Val] = ()) -> Val:
        """A buffer that nothing reads after `site`. It prefers one in `wanted`, then one that `site` itself reads."""
        block = site[:-1]
        free = [
            buffer
            for buffer, last in self.last_reads[like.shape, like.element].items()
            if not (last > site and last[:-1] == block)  # a cheap test first: a long mod has thousands of buffers
            and buffer not in taken
            and not any(self.lifetimes.is_read_after(occupant, site) for occupant in reversed(self.occupants[buffer]))
        ]
        if not free:
            return self._new_buffer(like)
        return max(free, key=lambda x: (x in wanted, site in self.lifetimes.readers[self.occupants[x][-1]]))

    def _occupy(self, tile: Val, buffer: Val) -> None:
        self.buffer_of[tile] = buffer
        self.occupants.setdefault(buffer, []).append(tile)
        self.last_reads[buffer.shape, buffer.element][buffer] = max(self.lifetimes.readers[tile], default=())

    def _read(self, tiles: Iterable[Val]) -> None:
        self.copies |= {tile: ScratchReadOp.build(self.buffer_of[tile]) for tile in tiles}

    def _move(self, tiles: Sequence[Val], buffers: Sequence[Val]) -> None:
        """A parallel copy: tiles of one shape move in one loop, so they may swap buffers."""
        by_shape = defaultdict(list)
        for tile, buffer in zip(tiles, buffers, strict=True):
            if self.buffer_of.get(tile) != buffer:
                by_shape[tile.shape].append((self[tile], buffer))
        for moves in by_shape.values():
            ScratchWriteOp.build(*zip(*moves, strict=True))

    def _finish(self, operation: ir.Operation, buffers: Sequence[Val], scalars: Sequence[Val]) -> list[Val]:
        """The results of a loop or a branch: its tiles are in `buffers`."""
        old = results(operation)
        for tile, buffer in zip(_tiles(old), buffers, strict=True):
            self._occupy(tile, buffer)
        self._read(_tiles(old))
        self.bind(_scalars(old), scalars)
        return self.each(old)

    def _loop(self, operation: ir.Operation) -> list[Val]:
        old = Loop.of(operation)
        buffers = [self._new_buffer(tile) for tile in _tiles(old.carried)]
        self._move(_tiles(old.initial), buffers)
        for tile, buffer in zip(_tiles(old.carried), buffers, strict=True):
            self._occupy(tile, buffer)

        def body(index: Val, scalars: list[Val]) -> list[Val]:
            self.bind([old.index, *_scalars(old.carried)], [index, *scalars])
            self._read(_tiles(old.carried))
            self.copy(ops_of(old.body)[:-1])
            self._move(_tiles(yielded(old.body)), buffers)
            return self.each(_scalars(yielded(old.body)))

        scalars = loop(self[old.start], self[old.stop], self[old.step], self.each(_scalars(old.initial)), body)
        return self._finish(operation, buffers, scalars)

    def _branch(self, operation: ir.Operation) -> list[Val]:
        types = [x.type for x in _scalars(results(operation))]
        new = ir.Operation.create("scf.if", types, [self[Branch.of(operation).condition].value], regions=2)
        sides = [(old, region.blocks.append()) for old, region in zip(blocks_of(operation), new.regions, strict=False)]
        for old, block in sides:
            with ir.InsertionPoint(block):
                self.copy(ops_of(old)[:-1])
        end = self.lifetimes.position[terminator(sides[-1][0])]
        buffers: list[Val] = []
        for options in zip(*(_tiles(yielded(old)) for old, _ in sides), strict=True):
            buffers.append(self._free_buffer(options[0], end, buffers, [self.buffer_of[tile] for tile in options]))
        for old, block in sides:
            with ir.InsertionPoint(block):
                self._move(_tiles(yielded(old)), buffers)
                emit("scf.yield", self.each(_scalars(yielded(old))))
        return self._finish(operation, buffers, results(new))
