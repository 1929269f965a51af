"""Conditional rescaling and other softmaxes with a stale row max, in the tile interpreter."""

import numpy as np
import pytest
from option_cases import plain_case

from attncc import accuracy
from attncc.interpreter import interpret

SHAPES = (1, 1, 70, 32), (1, 1, 700, 32), (1, 1, 700, 32)


def run(case, outputs=("o", "lse")):
    case.outputs = outputs
    found = interpret(graph := case.graph(), "cuda:sm_90a", case.arrays)
    measured = accuracy.check(graph, case.arrays, found)
    assert all(x.passes for x in measured.values()), measured
    return found


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("slope", [0.02, 0.085, 0.5, -0.5])
def test_scores_that_rise_or_fall_from_tile_to_tile(dtype, slope):
    case = plain_case(*SHAPES, dtype)
    case.add("bias", (slope * np.arange(700, dtype=np.float32))[None])
    run(case)


@pytest.mark.parametrize("softcap", [0.8, 4.8, 5.0])
def test_a_tight_cap_whose_first_visible_tile_is_late_and_lowest(softcap):
    case = plain_case(*SHAPES, "f16", softcap=softcap, window=(300, 0), align="bottom_right")
    case.add("bias", np.where(np.arange(700) < 400, -50, 50).astype(np.float32)[None])
    run(case)


@pytest.mark.parametrize("softcap", [None, 0.8])
def test_a_single_visible_key_gives_its_value_exactly(softcap):
    case = plain_case(*SHAPES, "bf16", softcap=softcap, window=(0, 0), align="bottom_right")
    assert np.array_equal(run(case)["o"], case.arrays["v"][:, :, -70:])


@pytest.mark.parametrize("softcap", [None, 0.8])
def test_the_exact_row_max_is_kept_when_it_is_asked_for(softcap):
    run(plain_case(*SHAPES, "bf16", softcap=softcap), outputs=("o", "max", "sum_exp"))
