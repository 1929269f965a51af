"""The kernels around the main one share their work out by the sizes. Each way is run in the tile interpreter."""

from dataclasses import replace

import backward_cases
import numpy as np
import pytest
from option_cases import Source, plain_case, score_mod

from attncc.interpreter import interpret
from attncc.targets import find_target


def hopper(programs):
    return replace(find_target("cuda:sm_90a"), parallel_programs=programs)


@pytest.mark.parametrize("outputs", [("o", "lse"), ("o", "amax_o")])
@pytest.mark.parametrize("programs", [2, 132])
def test_keys_in_one_split_or_in_several(programs, outputs):
    case = plain_case((2, 4, 3, 64), *[(2, 2, 900, 64)] * 2, "f16", seq_len_q=[3, 2], seq_len_kv=[900, 0])
    case.add("sinks", np.float32([0, 1, 2, 9]))
    case.assert_right(interpret(case.graph(outputs), hopper(programs), case.arrays))


@pytest.mark.parametrize("programs", [1, 132])
def test_a_mask_that_only_some_rows_of_a_tile_keep(programs):
    """With room on the device, strips of 32 rows are classed apart. Whole strips here are kept, or hidden."""
    case = plain_case((1, 1, 600, 128), *[(1, 1, 600, 128)] * 2, "f16")
    case.add("table", np.random.default_rng(0).integers(4, size=(19, 5), dtype=np.int32))
    case.arrays["table"][:4, :2] = [0, 1]  # an empty tile and a full one
    case.options["mask_mod"] = Source("b, h, i, j", "table[i // 32, j // 128] > 0")
    case.assert_right(interpret(case.graph(), hopper(programs), case.arrays))


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_gradient_of_a_wide_table(deterministic):
    case = plain_case((1, 2, 70, 64), *[(1, 2, 600, 64)] * 2, "f16", deterministic=deterministic)
    case.add("capture0", np.random.default_rng(0).standard_normal((2, 669), np.float32))
    case.options["score_mod"] = score_mod("s + capture0[h, i - j + 599]")
    case = backward_cases.backward_of(case)
    case.assert_right(interpret(case.graph(), hopper(132), case.arrays))
