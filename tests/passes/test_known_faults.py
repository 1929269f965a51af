"""Inputs on which other kernels have failed, on each target that runs without a GPU. tests/hardware has the rest."""

import numpy as np
import pytest
from known_faults import Imitated, Run, each_direction, each_fault, with_arrays
from option_cases import plain_case
from xetla_cases import require

from attncc.interpreter import interpret
from attncc.runtime.vulkan_device import find_device
from attncc.simulator import simulate
from attncc.targets import TARGET_NAMES


@each_fault
@pytest.mark.sampled(15)
def test_forward_on_the_cpu(fault):
    fault(Run("cpu", backward=False))


@each_fault
@pytest.mark.sampled(2)
def test_backward_on_the_cpu(fault):
    fault(Run("cpu", backward=True))


@each_fault
@each_direction
@pytest.mark.sampled(17)
def test_tile_programs(fault, backward):
    """The interpreter needs no binary, so every run of the tests can afford all of these."""
    fault(Imitated("cpu", backward, interpret))


@each_fault
@each_direction
@pytest.mark.parametrize("target", [name for name in TARGET_NAMES if name != "cpu"])
@pytest.mark.sampled(4)
def test_in_the_simulator(target, fault, backward):
    fault(Imitated(target, backward, simulate))


@each_fault
@each_direction
@pytest.mark.sampled(1)
def test_on_vulkan(fault, backward):
    require("vulkan")
    run = Run("vulkan", backward)
    if "llvmpipe" in find_device().name:
        run.most_runs = 2  # each takes seconds
    fault(run)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.sampled(1)
def test_a_cache_of_more_than_2_to_the_31_elements(paged):
    """Only its last sequence, or its last pages, are in use."""
    small = plain_case((5, 1, 2, 64), *[(5, 1, 32, 64)] * 2, "f16", seq_len_q=[2] * 5, seq_len_kv=[0, 0, 0, 9, 32])
    large = {name: np.zeros((2**21 + 10, 1, 16, 64) if paged else (5, 1, 2**23, 64), np.float16) for name in "kv"}
    for name in "kv":
        if paged:
            large[name][-10:] = small.arrays[name].reshape(10, 1, 16, 64)
            large[f"page_table_{name}"] = 2**21 + np.arange(10, dtype=np.int32).reshape(5, 2)
        else:
            large[name][:, :, :32] = small.arrays[name]
    small.assert_right(with_arrays(small, **large).attention())
