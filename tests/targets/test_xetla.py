"""The 36 cases of XeTLA's FMHA test. Their graphs are symbolic, so a few kernels serve them all."""

from dataclasses import replace

import numpy as np
import pytest
from xetla_cases import FILLS, SMALL, SMALL_BATCHED, assert_right, check_on_host_arrays, each, inputs_of, require

from attncc.bench.cases import XETLA
from attncc.simulator import simulate
from attncc.targets import TARGET_NAMES


def test_the_cases_are_stored_as_xetla_stores_them():
    assert len(set(XETLA)) == 36
    case = next(x for x in SMALL_BATCHED if (x.dim, x.queries, x.bias, x.order) == (64, 34, True, "SBHD"))
    inputs = inputs_of(case, "modulo11")
    assert [stride // 2 for stride in inputs["q"].strides] == [32 * 64, 64, 2 * 32 * 64, 1]
    assert (inputs["bias"].shape, inputs["bias"].strides[2]) == ((2, 1, 34, 34), 2 * 64)
    stored = inputs["k"].transpose(2, 0, 1, 3).ravel()
    assert np.array_equal(stored, np.arange(stored.size) % 11)
    assert inputs_of(replace(case, order="BSHD"), "random")["v"].transpose(0, 2, 1, 3).flags.c_contiguous


@pytest.mark.parametrize("fill", FILLS)
@each([*XETLA, *SMALL_BATCHED])
@pytest.mark.sampled(8)
def test_on_the_cpu(case, fill):
    check_on_host_arrays(case, fill, "cpu")


@pytest.mark.parametrize("fill", FILLS)
@each([*SMALL, *SMALL_BATCHED])
@pytest.mark.sampled(2)
def test_small_cases_on_a_vulkan_device(case, fill):
    require("vulkan")
    check_on_host_arrays(case, fill, "vulkan")


@each([replace(case, heads=1) for case in SMALL_BATCHED])
@pytest.mark.parametrize("target", [name for name in TARGET_NAMES if name != "cpu"])
@pytest.mark.sampled(12)
def test_small_cases_in_the_simulator(case, target):
    """With one head in place of 32, since each program takes the simulator a while. Each order takes one fill."""
    inputs = inputs_of(case, "random" if case.order == "BSHD" else "modulo11")
    assert_right(case, inputs, simulate(case.graph(), target, inputs))
