"""Inlines a hook (a scalar region of `attn.flash`, such as a score mod or a mask) so that it runs on tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from attncc.dialects import graph, tile
from attncc.dialects.core.control import arguments, operands, results
from attncc.dialects.core.values import Val, constant, maximum, minimum
from attncc.dialects.flash import AccumulateOp, FlashOp, KvHeadOp, LengthOp, SummaryOp
from attncc.passes.support.hooks import MAX_TILE
from attncc.passes.support.rewriting import Copier, backward_slice, is_elementwise, reapply

from .sequences import SideTensors
from .tensors import KernelBuilder

Summary = Mapping[tuple[int, str], Val]  # the value of each `attn.summary`, by its term and kind


@dataclass(frozen=True)
class Positions:
    """The indices of a tile's queries or keys. `first` is set if they are consecutive and aligned to their count."""

    all: Val
    first: Val | None
    dim: int = 0  # they lie down the rows (0) or across the columns (1)

    @staticmethod
    def starting_at(first: Val, dim: int, count: int) -> Positions:
        return Positions(first + tile.IotaOp.build(dim, count), first, dim)


@dataclass(frozen=True)
class Term:
    """What a tile adds to the gradient `output`, at indices that are in range."""

    output: str
    value: Val
    indices: Sequence[Val]


@dataclass(frozen=True)
class Hooks:
    """A node's hooks, for one sequence. `h` is a scalar, or a tile with a head for each row."""

    flash: FlashOp
    kernel: KernelBuilder
    b: Val
    h: Val
    lengths: tuple[Val, Val]
    summary: Summary | None = None

    def of_head(self, hook: ir.Block, *inputs: Val) -> list[Val]:
        """For a hook that takes b and h, and then scalars."""
        return _Inliner(self, (None, None)).inline(hook, [self.b, self.h, *inputs][: len(hook.arguments)])

    def on_tile(
        self, hook: ir.Block, queries: Positions, keys: Positions, *scores: Val, terms: list[Term] | None = None
    ) -> Val:
        """Either of queries and keys may lie along the rows. What the hook accumulates is appended to `terms`."""
        inliner = _Inliner(self, (queries, keys))
        (result,) = inliner.inline(hook, [*scores, self.b, self.h, queries.all, keys.all])
        if terms is not None:
            terms += inliner.terms
        return result

    def part_of(self, hook: ir.Block, x: Val, i: Val, j: Val) -> Val:
        """One value of a hook, which depends on no other argument than i and j."""
        inliner = _Inliner(self, (None, None))
        inliner.bind(arguments(hook)[-2:], [i, j])
        inliner.copy(backward_slice(hook, [x]))
        return inliner[x]


def main_diagonal(flash: FlashOp, kernel: KernelBuilder) -> Val:
    """Where i = j lies in a table of diagonals, which reaches as far as the padding of any tile."""
    return kernel.size(flash.score_shape[3]) + (MAX_TILE - 1)


class _Inliner(Copier):
    """Each op takes the shape of its operands, so what depends on i alone stays [rows, 1], and so on.

    A read at exactly i, j or both is a tile load, which TMA or cp.async can fetch. Any other is a gather.
    """

    def __init__(self, hooks: Hooks, sides: tuple[Positions | None, Positions | None]) -> None:
        super().__init__()
        self.hooks, self.flash, self.kernel, self.sides = hooks, hooks.flash, hooks.kernel, sides
        self.terms: list[Term] = []

    def rewrite(self, operation: ir.Operation) -> Sequence[Val]:
        tables, (queries, keys) = self.kernel.kernels.diagonal_tables, self.sides
        if queries and keys and (table := next(filter(None, map(tables.get, results(operation))), None)):
            place = maximum(queries.all - keys.all + main_diagonal(self.flash, self.kernel), 0)
            value = tile.GatherOp.build(self.kernel.buffer(table), [minimum(place, table.shape(self.kernel)[0] - 1)])
            return [value.ne(0) if results(operation)[0].element == "i1" else value]
        if read := graph.ReadOp.match(operation):
            value = self._read(read)
            return [value.ne(0) if read.tensor.element == "i1" else value]
        if term := AccumulateOp.match(operation):
            pairs = zip(self.each(term.indices), self._lasts(term.tensor), strict=True)
            self.terms.append(Term(term.output, self[term.value], [minimum(*pair) for pair in pairs]))
            return []
        if summary := SummaryOp.match(operation):
            known = self.hooks.summary
            return [known[summary.term, summary.kind] if known else constant(summary.UNKNOWN[summary.kind], "i64")]
        if dim := graph.DimOp.match(operation):
            return [self.kernel.size(graph.shape_of(dim.tensor)[dim.axis])]
        if length := LengthOp.match(operation):
            return [self.hooks.lengths[length.axis - 2]]
        if head := KvHeadOp.match(operation):
            return [self[head.h] // SideTensors(self.flash, self.kernel).group_size(head.of)]
        if is_elementwise(operation):
            return [reapply(operation, self.each(operands(operation)))]
        return super().rewrite(operation)

    def _spans(self, tensor: Val, axis: int, dim: int) -> bool:
        """Whether the axis has an element for every real query or key, so that no index needs clamping."""
        size, needed = graph.shape_of(tensor)[axis], self.flash.score_shape[2 + dim]
        if isinstance(size, int) and isinstance(needed, int) and size >= needed:
            return True
        named = (source := graph.TensorOp.match(tensor.owner)) is not None and source.name in self.flash.in_bounds
        return size == needed or (named and axis - len(tensor.shape) == dim - 2 and size != 1)

    def _lasts(self, tensor: Val) -> list[Val]:
        return [maximum(self.kernel.size(size) - 1, 0) for size in graph.shape_of(tensor)]

    def _read(self, read: graph.ReadOp) -> Val:
        if (source := graph.TensorOp.match(read.tensor.owner)) and source.by_value:
            return self.kernel.by_value(source)
        memory, indices, lasts = self.kernel.input(read.tensor), self.each(read.indices), self._lasts(read.tensor)
        origin = [minimum(index, last) for index, last in zip(indices, lasts, strict=True)]
        axes, shape, corner = [tile.NO_AXIS] * 2, [1, 1], list(origin)
        for dim, positions in enumerate(self.sides):
            if positions and positions.first is not None and positions.all in indices:
                axis, count = indices.index(positions.all), max(positions.all.shape)
                along = positions.dim
                if self._spans(read.tensor, axis, dim):
                    axes[along], shape[along], corner[axis] = axis, count, positions.first
                    if self.flash.has_lengths:  # with lengths, a block may lie past the tensor
                        corner[axis] = minimum(positions.first, lasts[axis] // count * count)
        if shape == [1, 1] or any(index.shape for index in corner):
            return tile.GatherOp.build(memory, origin)
        return tile.LoadOp.build(memory, corner, axes, shape)
