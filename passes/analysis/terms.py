"""The terms of a mask: its largest parts that read a table and depend on only one of i and j.

Interval arithmetic knows nothing of `doc[i]` from the range of i. But a term takes linear time to evaluate everywhere,
so a kernel can first summarise it over each tile, by its least and its greatest value:

    doc[i] in [7, 8], doc[j] in [3, 5]   ->   (doc[i] == doc[j]) in [false, false]

Unsorted ids make those ranges wide. So terms that are compared for equality also get a Bloom filter, in which each
value sets one bit of every word. Two tiles share a value only if each of their words shares a bit.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, results, yielded
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.values import Val, binary, constant, predicate_of
from attncc.dialects.flash import SummaryOp
from attncc.dialects.graph import ReadOp
from attncc.dialects.graph.mods import WIDE
from attncc.passes.support.rewriting import Copier, dependents

from .float_bounds import from_ordered_bits, ordered_bits
from .intervals import Facts, Interval, Ranges, greatest, least, widen

MAX_TERMS = 16  # each is reduced and stored for every tile
# With two ids in a block of queries, about one unrelated tile in 10^7 passes, and one run of 16 other ids in 300.
FILTER_WORDS = 6
GOLDEN = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio
TAME = Interval(-(2**61), 2**61 - 1)  # an i64 term is taken to be within this, so that a difference cannot overflow


@dataclass(frozen=True)
class _Field:
    """A result of the `terms` hook: a term, or a word of its filter."""

    term: Val
    word: int | None = None


class Terms:
    """`ranges` are the mask's static ranges, if its terms are tame. `real` is the node's accumulator type."""

    def __init__(self, mask: ir.Block, limits: list[int], real: str) -> None:
        self.mask, self.real, (on_i, on_j) = mask, real, (dependents(mask, [x]) for x in arguments(mask)[2:])
        one_sided, both = on_i ^ on_j, on_i & on_j
        data = dependents(mask, [read.result for read in ReadOp.all_in(mask) if read.result in one_sided])
        used = [x for op in ops_of(mask) if not both.isdisjoint(results(op)) for x in operands(op)] + yielded(mask)
        self.all = [
            x
            for x in dict.fromkeys(used)
            if x in one_sided and x in data and (not x.is_float or x.element in ("f32", "f64"))
        ][:MAX_TERMS]
        self.static = Ranges(mask, limits).of
        self.wide = [x for x in self.all if not x.is_float and not self.static[x].within(TAME)]
        self.ranges = Ranges(mask, limits, dict.fromkeys(self.wide, TAME))
        self.equalities = [
            op
            for op in ops_of(mask)
            if op.name == "arith.cmpi" and predicate_of(op) in ("eq", "ne") and Val(op.result) in both
            if all(x in self.all and x.element != "i1" for x in operands(op))
        ]
        filtered = dict.fromkeys(x for op in self.equalities for x in operands(op))
        self.fields = [*map(_Field, self.all), *(_Field(x, n) for x in filtered for n in range(FILTER_WORDS))]

    def evaluate(self, *inputs: Val) -> list[Val]:
        """Emits the body of the `terms` hook."""
        copies = Copier()
        copies.inline(self.mask, inputs)
        values = {x: self._as_i64(x, copies[x]) for x in self.all}
        return [values[x.term] if x.word is None else _filter_word(values[x.term], x.word) for x in self.fields]

    def _precision(self, term: Val) -> str:
        """The type that narrow-types will give a float."""
        assert term.owner is not None
        stays = self.real == "f64" or ReadOp.match(term.owner) or WIDE in term.owner.attributes
        return term.element if stays else "f32"

    def _as_i64(self, term: Val, x: Val) -> Val:
        if term.is_float:
            return ordered_bits(x, self._precision(term))
        return x.to("i64") if term.element == "i1" else widen(x)

    def facts(self) -> Facts:
        """Emits what the summaries say of one tile."""
        spans = {x: self._span(x) for x in self.all}
        tame = ((spans[x].low >= TAME.low) & (spans[x].high <= TAME.high) for x in self.wide)
        may_equal = {Val(op.result): self._may_equal(*operands(op)) for op in self.equalities}
        return Facts(spans, may_equal, reduce(Val.__and__, tame, constant(True, "i1")))

    def _summary(self, term: Val, kind: str, word: int | None = None) -> Val:
        return SummaryOp.build(self.fields.index(_Field(term, word)), kind)

    def _span(self, term: Val) -> Interval:
        low, high = map(partial(self._summary, term), ("min", "max"))
        if term.element == "i1":
            return Interval(low > 0, high > 0)
        if term.is_float:
            return Interval(*(from_ordered_bits(x, self._precision(term)).to(term.element) for x in (low, high)))
        bounds = self.static[term]
        return Interval(*(least(greatest(x, bounds.low), bounds.high) for x in (low, high)))

    def _may_equal(self, x: Val, y: Val) -> Val:
        shared = (self._summary(x, "or", n) & self._summary(y, "or", n) for n in range(FILTER_WORDS))
        return reduce(Val.__and__, (word.ne(0) for word in shared))


def _filter_word(x: Val, word: int) -> Val:
    """Each word takes its bit from six other bits of one hash."""
    x *= GOLDEN
    x = (x ^ binary("shrsi", x, 32) & 0xFFFFFFFF) * GOLDEN
    return constant(1, "i64") << (binary("shrsi", x, 58 - 6 * word) & 63)
