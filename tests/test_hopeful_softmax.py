"""Hopper's softmax, which looks for a maximum only when weights come out too large. A warp decides for its own rows."""

from dataclasses import replace

import numpy as np
import pytest
from option_cases import Source
from surprising_scores import BIASES, alibi, biased

import attncc
from attncc.interpreter import interpret
from attncc.simulator import simulate
from attncc.targets import find_target

HOPPER = find_target("cuda:sm_90a")
ALWAYS_SEARCHING = replace(
    HOPPER, rules=tuple(replace(rule, tiling=replace(rule.tiling, skips_maximum=False)) for rule in HOPPER.rules)
)


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8e4m3", "f8e5m2"])
def test_accuracy(name, dtype):
    case = biased(name, dtype)
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))


def test_a_weight_that_stands_out_is_exact_in_fp8():
    """Rounded like the others, it would put the whole row off by up to 6%."""
    case = biased("a-sink-and-a-long-tail", "f8e4m3", scale=0.01)
    found = interpret(case.graph(), HOPPER, case.arrays)["o"].astype(np.float64)
    assert np.abs(found - attncc.reference(case.graph(), **case.arrays)["o"])[0, 0, ::3].max() < 0.01


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.sampled(2)
def test_the_bits_are_those_of_a_softmax_that_always_searches(name):
    case = biased(name, "f16", deterministic=True)
    found, expected = (simulate(case.graph(), x, case.arrays)["o"] for x in (HOPPER, ALWAYS_SEARCHING))
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("dtype", ["f16", "f8e4m3"])
def test_a_row_does_not_depend_on_its_neighbours(dtype):
    cases = [biased(name, dtype, deterministic=True) for name in ("climbing", "hidden-at-first", "far-below-zero")]
    first, *others = (simulate(case.graph(), HOPPER, case.arrays)["o"][0, 0, 1::3] for case in cases)
    assert all(np.array_equal(first, x) for x in others)


@pytest.mark.parametrize("dtype", ["bf16", "f8e4m3"])
def test_a_nan_stays_in_its_row_and_hides_no_overflow(dtype):
    case = biased("a-spike-that-overflows", dtype)
    case.arrays["bias"][0, 700] = case.arrays["bias"][8, 702] = np.nan
    found = interpret(case.graph(), HOPPER, case.arrays)
    assert np.flatnonzero(np.isnan(found["o"][0, 0].astype(np.float32)).any(-1)).tolist() == [0, 8]
    case.assert_right(found)


@pytest.mark.parametrize(
    "case",
    [
        alibi(700, 700, 128),
        alibi(700, 300, 128, causal=True),
        alibi(200, 900, 128, causal=True),
        alibi(300, 900, 64, window=(300, 200), align="bottom_right"),
        alibi(300, 900, 128, seq_len_q=[290], seq_len_kv=[130]),
        alibi(300, 900, 128, mask_mod=Source("b, h, i, j", "(i // 100 + j // 200) % 2 == 0")),
    ],
    ids=["square", "tall", "wide", "window", "lengths", "holes"],
)
def test_a_walk_from_the_diagonal_visits_every_tile_once(case):
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))
