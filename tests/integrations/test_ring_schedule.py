"""The ring's layouts and steps, by enumerating small cases."""

import itertools

import numpy as np
import pytest

pytest.importorskip("torch")

from attncc.distributed.layouts import LAYOUTS, split
from attncc.distributed.schedule import UNBOUNDED, KeyBand, steps_of

CAUSAL = KeyBand(last=0)


def band_of(queries, keys, first, last):
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    return (first <= ahead) & (ahead <= last)


def held(layout, length, ranks):
    return [[n for span in spans for n in range(span.start, span.stop)] for spans in split(layout, length, ranks)]


def schedule(layout, ranks, queries, keys, band):
    lengths = [tuple(map(len, held(layout, n, ranks))) for n in (queries, keys)]
    return [steps_of(rank, layout, *lengths, band) for rank in range(ranks)]


def seen(block):
    return band_of(block.queries.size, block.keys.size, -block.window[0], block.window[1])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_visible_place_is_computed_once_and_no_hidden_row_or_column_at_all(layout, ranks):
    bounds, sizes = (0, 1, 5, UNBOUNDED), (0, 3, 16, 21)
    for queries, keys, left, right, at_end in itertools.product(sizes, sizes, bounds, bounds, (0, 1)):
        band = KeyBand(at_end * (keys - queries) - left, at_end * (keys - queries) + right)
        counts, steps = np.zeros((queries, keys), int), schedule(layout, ranks, queries, keys, band)
        rows, columns = held(layout, queries, ranks), held(layout, keys, ranks)
        assert len({tuple(step.distance for step in each) for each in steps}) == 1
        for rank, each in enumerate(steps):
            for distance, block in [(step.distance, block) for step in each for block in step.blocks]:
                for span, tokens in ((block.queries, rows[rank]), (block.keys, columns[rank - distance])):
                    assert tokens[span.local] == list(range(span.start, span.stop))
                assert min(block.window) >= 0 and seen(block).any(0).all() and seen(block).any(1).all()
                counts[block.queries.positions, block.keys.positions] += seen(block)
        np.testing.assert_array_equal(counts, band_of(queries, keys, *band))


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_zigzag_gives_every_rank_the_same_causal_work_at_every_step(ranks):
    steps = schedule("zigzag", ranks, 64, 64, CAUSAL)
    work = [[sum(seen(block).sum() for block in step.blocks) for step in each] for each in steps]
    assert work == [work[0]] * ranks and len(set(work[0][1:])) == 1


@pytest.mark.parametrize(
    ("band", "distances"), [(KeyBand(-8, 0), [0, 1]), (KeyBand(-9, 0), [0, 1, 2]), (KeyBand(-3, 3), [0, 1, 7])]
)
def test_keys_go_only_as_far_as_a_window_reaches(band, distances):
    assert [step.distance for step in schedule("contiguous", 8, 64, 64, band)[0]] == distances
