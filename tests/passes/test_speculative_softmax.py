"""Hopper's speculative softmax: a warp computes its rows' max only when their row sums come out too large."""

from dataclasses import replace

import numpy as np
import pytest
from option_cases import Source, plain_case
from surprising_scores import BIASES, alibi, biased, in_the_products

import attncc
from attncc.interpreter import interpret
from attncc.simulator import simulate
from attncc.targets import find_target

HOPPER = find_target("cuda:sm_90a")
ALWAYS_SEARCHING = replace(
    HOPPER, rules=tuple(replace(rule, tiling=replace(rule.tiling, speculative_softmax=False)) for rule in HOPPER.rules)
)


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8e4m3", "f8e5m2"])
def test_accuracy(name, dtype):
    case = biased(name, dtype)
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))
    case.arrays["bias"] = case.arrays["bias"][:, ::-1].copy()  # a bias is visited from the last key
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))


def test_a_weight_that_stands_out_is_exact_in_fp8():
    """Rounded like the others, it would put the whole row off by up to 6%."""
    case = biased("a-sink-and-a-long-tail", "f8e4m3", scale=0.01)
    found = interpret(case.graph(), HOPPER, case.arrays)["o"].astype(np.float64)
    assert np.abs(found - attncc.reference(case.graph(), **case.arrays)["o"])[0, 0, ::3].max() < 0.01


@pytest.mark.parametrize("name", [name for name in BIASES if name != "hidden-at-first"])
@pytest.mark.sampled(3)
def test_the_bits_are_those_of_a_softmax_that_always_computes_the_row_max(name):
    """So a row's bits do not depend on whether a neighbour has made its warp redo a block."""
    case = in_the_products(name, deterministic=True)
    found, expected = (simulate(case.graph(), x, case.arrays)["o"] for x in (HOPPER, ALWAYS_SEARCHING))
    assert np.array_equal(found, expected)
    case.assert_right({"o": found})


def two_tiles_of_fp8(**options):
    case = plain_case((1, 1, 128, 128), *[(1, 1, 256, 128)] * 2, "f8e4m3", out_dtype="bf16", **options)
    case.outputs = ("o",)
    return case


@pytest.mark.parametrize("order", [1, -1])
def test_a_late_weight_that_stands_out_is_exact_in_fp8(order):
    """Against a stale row max it would be rounded, and put the whole row off by several percent."""
    case, key = two_tiles_of_fp8(scale=0.001), np.arange(256)[::order]
    case.add("bias", np.where(key < 17, 0, np.where(key == 200, 2.83, -np.inf)).astype(np.float32)[None])
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))


def test_a_tiny_factor_in_fp8():
    case = two_tiles_of_fp8(descale_q=1e-19, descale_k=1e-19)
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))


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
    ids=["square", "tall", "wide", "window", "lengths", "block-sparse"],
)
def test_starting_on_the_diagonal_visits_every_tile_once(case):
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))
