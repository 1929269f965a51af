"""Affine indices and bit masks, against the plain values, for every lane."""

import operator

import numpy as np
import pytest
from scalar_evaluation import evaluate, unknowns

from attncc.passes.gpu.codegen.affine_indices import AffineIndex
from attncc.passes.gpu.codegen.fragments import Fragment
from attncc.passes.tiling.flash.node import paired

ORDERS = {"slt": operator.lt, "sle": operator.le, "sgt": operator.gt, "sge": operator.ge}
EXTREMES = [-(2**31), -(2**30), 2**30, 2**31 - 1]


@pytest.mark.parametrize("predicate", ORDERS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("columns", [64, 128])
def test_a_comparison_in_bits(predicate, sign, columns):
    steps = [sign * n for n in range(columns) if n % 8 < 2]
    starts, limits = np.array(np.meshgrid([-(2**30), -3, 0, 6, 2**30], [*range(-140, 141), *EXTREMES])).reshape(2, -1)
    with unknowns(2) as (start, limit):
        known = {start: starts.astype(np.int32), limit: limits.astype(np.int32)}
        bits = AffineIndex(Fragment.of(start), steps).compare_in_bits(predicate, Fragment.of(limit), 2, 8)
        found = [evaluate(x, known) for x in bits.materialise(lambda word, bit: (word & 1 << bit).ne(0)).flat()]
    assert np.array_equal(found, [ORDERS[predicate](starts + step, limits) for step in steps])


def test_rows_share_the_entries_of_a_diagonal():
    steps = [0, 1, 8, 9, 16, 17]
    with unknowns(2) as (row, column):
        entries = AffineIndex(Fragment([[column - row], [column - (row + 8)]]), steps).materialise()
        found = [[int(evaluate(x, {row: np.int32(5), column: np.int32(2)})) for x in xs] for xs in entries.rows]
        assert len(set(entries.flat())) == 8
    assert found == [[2 - 5 - down + step for step in steps] for down in (0, 8)]


@pytest.mark.parametrize("count", [1, 2, 3, 8, 11])
@pytest.mark.parametrize("dkdv", [False, True])
def test_pairs_of_causal_blocks_cost_the_same_across_heads(count, dkdv):
    with unknowns(2) as (number, blocks):
        known = {number: np.arange(4 * count, dtype=np.int32), blocks: np.int32(count)}
        found = evaluate(paired(number, blocks, dkdv), known)
    assert np.array_equal(np.sort(found.reshape(4, count)), [range(count)] * 4)
    assert set(found.reshape(-1, 2).sum(1)) == {count - 1}
