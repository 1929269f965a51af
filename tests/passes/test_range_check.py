"""Inputs that a matrix unit would get wrong, in the simulator. tests/hardware/test_ranges_on_gpu.py runs NVIDIA's."""

import numpy as np
import pytest
from backward_cases import backward_of
from option_cases import nan_past_the_lengths, plain_case
from range_cases import EXTREME_F32, LARGE_SCORES, extreme_f32, large_scores, ordinary_fp8, scaled

from attncc import accuracy
from attncc.compiler.builder import Builder
from attncc.interpreter import interpret
from attncc.passes.tiling.flash.range_check import CoarseSums
from attncc.simulator import simulate
from attncc.targets import find_target

HOPPER, GFX90A = "cuda:sm_90a", "rocm:gfx90a"


def passes(graph, target, inputs):
    return all(x.passes for x in accuracy.check(graph, inputs, simulate(graph, target, inputs)).values())


@pytest.mark.parametrize("name", LARGE_SCORES)
@pytest.mark.sampled(1)
def test_fp8_scores_of_any_size_are_right_on_hopper(name):
    graph, inputs = large_scores(name, 2, 70, 100, d_v=32)
    assert passes(graph, HOPPER, inputs)


def test_without_the_check_the_simulator_shows_hoppers_coarse_sums(monkeypatch):
    monkeypatch.setattr(CoarseSums, "LIMIT", np.inf)
    graph, inputs = large_scores("cancelling", 1, 70, 40, d_v=32)
    assert not passes(graph, HOPPER, inputs)


@pytest.mark.parametrize("name", ["cancelling", "mod-by-head"])
@pytest.mark.sampled(1)
def test_large_scores_with_split_kv_are_right_on_hopper(name):
    graph, inputs = large_scores(name, 2, 1, 520, d_v=32)
    assert passes(graph, HOPPER, inputs)


@pytest.mark.parametrize("size", [64, 256])
def test_ordinary_inputs_stay_in_fp8_whatever_lies_outside_the_window(size):
    options = {"window": (60, 0), "align": "bottom_right"}
    graph, inputs = ordinary_fp8(1, 70, 400, size, **options)
    found = interpret(graph, HOPPER, inputs)["o"]
    assert not np.array_equal(
        found, interpret(ordinary_fp8(1, 70, 400, size, mma_dtype="f16", **options)[0], HOPPER, inputs)["o"]
    )
    inputs["k"][:, :, :256] = 448
    np.testing.assert_array_equal(interpret(graph, HOPPER, inputs)["o"], found)


@pytest.mark.parametrize(
    ("dtype", "powers"),
    [("f16", {"v": -15}), ("f16", {"q": -14, "k": 13}), ("f16", {"q": 13, "k": -14}), ("bf16", {"q": -126, "k": 120})],
)
@pytest.mark.sampled(1)
def test_gfx90a_keeps_subnormal_inputs(dtype, powers):
    case = scaled(dtype, **powers)
    assert passes(case.graph(), GFX90A, case.arrays)


def test_gfx90a_keeps_a_subnormal_d_out():
    case = backward_of(scaled("f16", v=10))
    case.arrays["d_o"] *= np.float16(2**-14)
    case.assert_right(simulate(case.graph(), GFX90A, case.arrays))


def test_a_stray_subnormal_leaves_gfx90a_on_f16():
    case = scaled("f16")
    case.arrays["v"][0, 0, 3, 4] = case.arrays["k"][0, 0, 5, 6] = 2.0**-15
    found = interpret(case.graph(), GFX90A, case.arrays)["o"]
    case.options["mma_dtype"] = "f32"
    assert not np.array_equal(found, interpret(case.graph(), GFX90A, case.arrays)["o"])


def test_the_check_reads_pages_only_within_the_lengths():
    case = nan_past_the_lengths(16)
    case.options["mma_dtype"] = "f16"
    case.assert_right(interpret(case.graph(), GFX90A, case.arrays))


@pytest.mark.parametrize(("size", "backward"), [(576, False), (256, True)])
@pytest.mark.sampled(1)
def test_the_wider_kernels_take_the_largest_heads(size, backward):
    case = plain_case(*[(1, 1, 70, size)] * 3, "f16")
    builder = Builder((backward_of(case) if backward else case).graph().to_mlir(), find_target(GFX90A))
    assert "sched.pipeline" in builder.text(builder.variants[0], "scheduled")


@pytest.mark.parametrize("name", EXTREME_F32)
@pytest.mark.sampled(2)
def test_three_tf32_products_take_infinities_and_the_largest_numbers(name):
    graph, inputs = extreme_f32(name)
    assert passes(graph, "cuda:sm_80", inputs)
