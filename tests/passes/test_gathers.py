"""Reads at i - j, j + 7 and the like, whose threads take one way inside the table and another at its edges."""

import numpy as np
import pytest
from option_cases import plain_case, score_mod

from attncc.simulator import simulate

MOD = "s + capture0[h, i - j + 120] + capture1[np.clip(j - i, -9, 200)] + capture1[j - 293] - 0.01 * abs(i - j)"


@pytest.mark.parametrize("target", ["cuda:sm_90a", "cuda:sm_80", "rocm:gfx942", "vulkan:generic"])
@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.sampled(1)
def test_indices_that_count_from_either_end(target, step):
    rng = np.random.default_rng(0)
    case = plain_case((1, 2, 130, 32), (1, 1, 400, 32), (1, 1, 400, 32), "f16", score_mod=score_mod(MOD))
    case.add("capture0", rng.standard_normal((2, 280 * abs(step)), np.float32)[:, ::step], ("rows", "columns"))
    case.add("capture1", rng.standard_normal(300).astype(np.float16))
    case.assert_right(simulate(case.graph(), target, case.arrays))
