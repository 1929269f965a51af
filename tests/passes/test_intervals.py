"""Interval analysis, the hooks that bound a mask and narrowed integer code, against NumPy on random masks.

A mask is a function of (table, h, i, j) that runs unchanged on traced values and on NumPy's int64.
"""

import random
from functools import partial

import numpy as np
import pytest
from scalar_evaluation import evaluate_op

import attncc
from attncc.compiler.pipeline import run_passes
from attncc.core.variant import MAX_DIM
from attncc.dialects.core.control import arguments, operands, yielded
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.types import ir_context
from attncc.dialects.core.values import Val
from attncc.dialects.flash import FlashOp, SummaryOp
from attncc.dialects.graph import DimOp, ReadOp, TensorOp
from attncc.dialects.module import parse, verify
from attncc.passes.analysis.intervals import Ranges
from attncc.passes.support.hooks import index_limits
from attncc.targets import find_target
from attncc.testing import scalar_ops

TABLES = {
    "bytes": np.array([0, 255, 128, 127, 1, 200, 7], np.uint8),
    "words": np.array([3, -(2**31), 2**31 - 1, -1, 0, 9, 9, 9, -5], np.int32),
    "longs": np.array([2**63 - 1, 4, -(2**63), -3, 2**40], np.int64),
}
NUMBERS = [0, 1, -1, 2, 3, -3, 4, 5, 7, 8, -8, 13, 16, 31, 32, 63, 64, 255]
HUGE = [2**30, -(2**30), 2**31 - 1, -(2**31), 2**31, 2**32 + 1, 2**61, 2**62, 2**63 - 1, -(2**63)]
ARITHMETIC = [np.add, np.subtract] * 3 + [np.multiply, np.floor_divide, np.remainder] * 2
ARITHMETIC += [np.minimum, np.maximum, np.left_shift, np.right_shift, np.bitwise_and, np.bitwise_or, np.bitwise_xor]
COMPARISONS = [np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal]
SIDE = 24  # queries and keys in the square that is enumerated
SPANS = np.array(
    [(first, last) for first in range(SIDE) for last in range(first, SIDE) if last - first in (0, 1, 3, 8)]
)


def combined(function, *parts):
    return lambda *inputs: function(*(part(*inputs) for part in parts))


def number(rng):
    value = rng.choice(HUGE if rng.random() < 0.2 else NUMBERS)
    return lambda table, h, i, j: value


def integer(rng, depth):
    kind = rng.random()
    if depth == 0 or kind < 0.15:
        chosen = rng.choice([0, 1, 1, 2, 2])
        return lambda table, *indices: indices[chosen]
    inner = integer(rng, depth - 1)
    if kind < 0.27:
        name = rng.choice(list(TABLES))
        return lambda table, *indices: table(name, inner(table, *indices))
    if kind < 0.33:
        return combined(np.where, condition(rng, 0, depth - 1), inner, integer(rng, depth - 1))
    if kind < 0.37:
        return combined(rng.choice([np.abs, np.negative, np.invert]), inner)
    sides = [inner, number(rng) if rng.random() < 0.6 else integer(rng, depth - 1)]
    return combined(rng.choice(ARITHMETIC), *(sides if rng.random() < 0.8 else sides[::-1]))


def condition(rng, joins, depth):
    if joins:
        join = rng.choice([np.bitwise_and] * 3 + [np.bitwise_or] * 2 + [np.bitwise_xor, lambda x, y: x & ~y])
        return combined(join, condition(rng, joins - 1, depth), condition(rng, rng.randrange(joins), depth))
    if rng.random() < 0.4:  # one that can be solved for j
        key = combined(rng.choice([np.add, np.subtract]), number(rng), lambda table, h, i, j: j)
        edge = integer(rng, depth)
        sides = [key, lambda table, h, i, j: edge(table, h, i, i)]
    else:
        sides = [integer(rng, depth), number(rng) if rng.random() < 0.4 else integer(rng, depth)]
    return combined(rng.choice(COMPARISONS), *rng.sample(sides, 2))


def element_at(array, *indices):
    sizes = zip(indices, array.shape, strict=True)
    return array[tuple(np.clip(np.where(x < 0, x + size, x), 0, size - 1) for x, size in sizes)]


def summary_of(summary, inputs, tables):
    """Over each rectangle. A term depends on one of i and j, so a path from corner to corner has all its values."""
    b, h, first_i, last_i, first_j, last_j = (x[..., None] for x in inputs)
    steps = np.arange(max(np.max(last_i - first_i), np.max(last_j - first_j)) + 1)
    path = np.minimum(first_i + steps, last_i), np.minimum(first_j + steps, last_j)
    values = call(FlashOp(summary.operation.parent).terms, b, h, *path, tables=tables)[summary.term]
    return {"min": np.minimum, "max": np.maximum, "or": np.bitwise_or}[summary.kind].reduce(values, axis=-1)


def trace_of(block, inputs, tables=TABLES):
    """Every value of a hook. Nothing in it may be poison or trap."""
    found = dict(zip(arguments(block), inputs, strict=True))
    for operation in ops_of(block)[:-1]:
        given = [found.get(x) for x in operands(operation)]
        if read := ReadOp.match(operation):
            value = element_at(tables[TensorOp.defining(read.tensor).name], *given[1:])
        elif summary := SummaryOp.match(operation):
            value = summary_of(summary, inputs, tables)
        elif dim := DimOp.match(operation):
            value = np.asarray(dim.tensor.shape[dim.axis], scalar_ops.DTYPES[dim.result.element])
        else:
            if operation.name in ("arith.divui", "arith.remui", "arith.divsi", "arith.remsi"):
                assert np.all((given[1] != 0) & (given[1] != -1))
            if operation.name in ("arith.shli", "arith.shrsi", "arith.shrui"):
                assert np.all((given[1] >= 0) & (given[1] < 8 * given[1].itemsize))
            value = evaluate_op(operation, given)
        found[Val(operation.result)] = value
    return found


def call(block, *inputs, tables=TABLES):
    inputs = np.broadcast_arrays(*(np.asarray(x, scalar_ops.DTYPES[arguments(block)[-1].element]) for x in inputs))
    found = trace_of(block, inputs, tables)
    return [np.broadcast_to(found[x], inputs[0].shape) for x in yielded(block)]


def lowered(graph, *passes):
    module = parse(graph.to_mlir())
    run_passes(module, ["options-into-regions", "clean-up", *passes], find_target("cpu"))
    return module


def graph_with(mask, length):
    g = attncc.Graph("masked", io_dtype="f32")
    x = g.tensor("x", (1, 3, length, 4))
    dtypes = {"bytes": "u8", "words": "i32", "longs": "i64"}
    tensors = {name: g.tensor(name, TABLES[name].shape, dtype=dtypes[name]) for name in TABLES}
    table = lambda name, at: tensors[name][at].astype(np.int64)  # noqa: E731
    g.output(g.sdpa(x, x, x, mask_mod=lambda b, h, i, j: mask(table, h, i, j)).o, "o")
    return g


def check_ranges(flash, h, i, j):
    found = trace_of(flash.mask, np.broadcast_arrays(0 * h, h, i, j))
    for x, (low, high) in Ranges(flash.mask, index_limits(flash, "mask")).of.items():
        values = found[x] if x.element == "i1" else scalar_ops.signed(np.asarray(found[x]))
        assert low <= int(values.min()) and int(values.max()) <= high, x.owner


def check_hooks(flash, h, i, j, keep):
    """`i` is a column and `j` a row, each of consecutive numbers."""
    assert np.array_equal(call(flash.mask, 0, h, i, j)[0], keep)
    first, last = SPANS.T
    sums = np.pad(keep.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
    by_key = sums[last + 1] - sums[first]  # for each span of queries, how many are kept before each key
    kept, sizes = by_key[:, last + 1] - by_key[:, first], last - first + 1
    rectangles = 0, h, i[first], i[last], j[:, first], j[:, last]
    if flash.is_full is not None:
        assert np.all(kept == np.outer(sizes, sizes), where=call(flash.is_full, *rectangles)[0])
    if flash.non_empty is not None:
        assert np.all(call(flash.non_empty, *rectangles)[0], where=kept > 0)
    if flash.key_range is not None:
        start, stop = call(flash.key_range, *rectangles[:4])
        assert np.all((start <= j) & (j < stop), where=np.diff(by_key) > 0)
        assert np.all((start >= 0) & (start <= MAX_DIM) & (stop >= 0) & (stop <= MAX_DIM))


def check_mask(mask, length):
    ends = [0] if isinstance(length, int) else [0, MAX_DIM - SIDE]
    places = [(h, row, column) for h, row in enumerate(ends, 1) for column in ends]
    squares = [
        (np.int64(h), row + np.arange(SIDE)[:, None], column + np.arange(SIDE)[None]) for h, row, column in places
    ]
    with ir_context(), np.errstate(all="ignore"):
        table = lambda name, at: element_at(TABLES[name], at).astype(np.int64)  # noqa: E731
        expected = [np.broadcast_to(mask(table, *square), (SIDE, SIDE)) for square in squares]
        module = lowered(graph_with(mask, length))
        for square in squares:
            check_ranges(FlashOp.all_in(module.operation)[0], *square)
        for passes in (["bound-masks", "clean-up"], ["narrow-types"]):
            run_passes(module, passes, find_target("cpu"))
            for square, keep in zip(squares, expected, strict=True):
                check_hooks(FlashOp.all_in(module.operation)[0], *square, keep)


@pytest.mark.parametrize("seed", range(40))
def test_random_masks(seed):
    rng = random.Random(seed)
    check_mask(condition(rng, joins=rng.randrange(3), depth=rng.randrange(1, 4)), SIDE if seed % 2 else "S")


@pytest.mark.parametrize("function", dict.fromkeys(ARITHMETIC), ids=lambda function: function.__name__)
def test_each_op_on_operands_of_either_sign(function):
    def mask(table, h, i, j):
        forms = [function(i - 9, j - 7), function(i - j, 5), function(j - i, 4), function(i * 2**33 - j, j + 1)]
        return (forms[0] < 2) ^ (forms[1] > 1) ^ (forms[2] == 0) ^ (forms[3] > h)

    check_mask(mask, "S")


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.sampled(1)
def test_tables_that_are_compared_or_subtracted(name):
    def mask(table, h, i, j):
        x, y = table(name, i // 5), table(name, j // 4)
        return (x != y) & (x - y < 3) | (table(name, (x + y) % 5) > 3) & (x >= y)

    check_mask(mask, SIDE)


@pytest.mark.parametrize(
    "mask",
    [
        lambda table, h, i, j: j <= i,
        lambda table, h, i, j: (i - j < 5) & (j - 2 <= i),
        lambda table, h, i, j: j < 3 * h + 2,
        lambda table, h, i, j: 20 - j > i // 2,
    ],
)
def test_the_hooks_of_a_band_are_tight(mask):
    i, j, (first, last) = np.arange(SIDE)[:, None], np.arange(2 * SIDE), SPANS.T
    keep = np.broadcast_to(mask(None, 1, i, j), (SIDE, 2 * SIDE))
    with ir_context():
        module = lowered(graph_with(mask, "S"), "bound-masks", "narrow-types")
        (flash,) = FlashOp.all_in(module.operation)
        assert flash.banded
        ranges = zip(*call(flash.key_range, 0, 1, first, last), strict=True)
        covered = call(flash.is_full, 0, 1, first[:, None], last[:, None], first, last)[0]
    for (top, bottom), (start, stop), row in zip(SPANS, ranges, covered, strict=True):
        rows = keep[top : bottom + 1]
        assert np.flatnonzero(rows.any(0)).tolist() == list(range(start, stop))
        assert [rows[:, left : right + 1].all() for left, right in SPANS] == row.tolist()


def test_every_tile_of_a_block_mask_is_decided_without_looking_inside():
    g = attncc.Graph("blocks", io_dtype="f32")
    x = g.tensor("x", (1, 1, 2048, 4))
    g.output(g.sdpa(x, x, x, block_mask=g.tensor("bits", (1, 1, 16, 2), dtype="u8")).o, "o")
    bits = np.random.default_rng(0).integers(0, 256, (1, 1, 16, 2), np.uint8)
    first = np.arange(0, 2048, 128)
    with ir_context():
        module = lowered(g, "bound-masks", "narrow-types")
        (flash,) = FlashOp.all_in(module.operation)
        for hook in (flash.is_full, flash.non_empty):
            (found,) = call(hook, 0, 0, first[:, None], first[:, None] + 127, first, first + 127, tables={"bits": bits})
            assert np.array_equal(found, np.unpackbits(bits[0, 0], axis=1, bitorder="little"))


def test_an_unsigned_conversion_of_a_negative_number_stays_unsigned():
    with ir_context():
        text = graph_with(lambda table, h, i, j: (i - j) * 0.5 > 100.0, SIDE).to_mlir()
        assert text.count("arith.sitofp") == 1
        verify(module := parse(text.replace("arith.sitofp", "arith.uitofp")))
        run_passes(module, ["options-into-regions", "clean-up", "narrow-types"], find_target("cpu"))
        keep = partial(call, FlashOp.all_in(module.operation)[0].mask, 0, 0)
        assert keep([3, 3, 3], [2, 3, 4])[0].tolist() == [False, False, True]
