"""The accuracy rule must fail every planted fault, and pass sound kernels whatever the luck of their roundings."""

from functools import cache

import numpy as np
import pytest
import torch
from backward_cases import backward_of
from option_cases import plain_case

from attncc.accuracy import Expected, low_precision_baseline, measure
from attncc.bench.benchmark import random_inputs
from attncc.bench.cases import Case
from attncc.bench.check import Check
from attncc.interpreter import interpret
from attncc.testing.rounding import ErrorSum
from attncc.tools.tuning.trials import agrees

LENGTH = 512


def judged(case):
    """The rule for a case, and the baseline's results, in which faults are planted."""
    graph = case.graph()
    return Expected(graph, case.arrays), low_precision_baseline(graph, case.arrays)


def failures(expected, outputs):
    return {name for name, x in expected.check(outputs).items() if not x.passes}


def with_fault(outputs, name, rows, factor):
    spoilt = outputs[name].copy()
    spoilt[rows] = spoilt[rows].astype(np.float32) * factor
    return outputs | {name: spoilt}


def causal_case(dtype, backward, **options):
    """The results of head 1 are a thousand times smaller than those of head 0, except in fp8, which has no room."""
    case = plain_case(*[(1, 2, LENGTH, 32)] * 3, dtype, causal=True, **options)
    small = 1 / 8 if dtype.startswith("f8") else 2.0**-10
    if backward:
        case = backward_of(case)
    x = case.arrays["d_o" if backward else "v"]
    x[:, 1] = x[:, 1].astype(np.float32) * small
    return case


@cache
def causal(dtype, backward):
    return judged(causal_case(dtype, backward))


each_result = pytest.mark.parametrize(
    ("dtype", "name"),
    [("f8e4m3", "o"), *((dtype, name) for dtype in ("bf16", "f16", "f32") for name in ("o", "dq", "dk", "dv"))],
)


@each_result
def test_the_baseline_passes(dtype, name):
    assert not failures(*causal(dtype, name != "o"))


@each_result
@pytest.mark.parametrize(
    "rows", [np.s_[0, 0, LENGTH // 2 :], np.s_[0, 0, -40], np.s_[0, 1]], ids=["half", "one", "small head"]
)
def test_zeroed_rows_fail(dtype, name, rows):
    expected, outputs = causal(dtype, name != "o")
    assert failures(expected, with_fault(outputs, name, rows, 0)) == {name}


@each_result
@pytest.mark.parametrize("rows", [np.s_[0, 0, LENGTH // 2 :], np.s_[0, 1]], ids=["half", "small head"])
def test_rows_that_are_a_little_off_fail(dtype, name, rows):
    expected, outputs = causal(dtype, name != "o")
    factor = {"f8e4m3": 1.3, "bf16": 1.03, "f16": 1.004, "f32": 1.00005}[dtype]
    assert failures(expected, with_fault(outputs, name, rows, factor)) == {name}


@each_result
def test_a_dropped_tile_of_keys_fails(dtype, name):
    case = causal_case(dtype, name != "o")
    case.options["mask_mod"] = lambda b, h, i, j: (i < LENGTH - 64) | (j // 64 != 5)
    assert name in failures(causal(dtype, name != "o")[0], low_precision_baseline(case.graph(), case.arrays))


@pytest.mark.parametrize(("dtype", "factor"), [("f8e4m3", 0), ("bf16", 1.03)])
@pytest.mark.sampled(1)
def test_the_second_half_of_a_long_causal_output_is_judged(dtype, factor):
    expected, outputs = judged(plain_case(*[(1, 1, 8192, 128)] * 3, dtype, causal=True))
    assert failures(expected, with_fault(outputs, "o", np.s_[0, 0, 4096:], factor)) == {"o"}


def test_a_small_head_of_packed_sequences_is_judged_alone():
    case = plain_case(*[(70, 3, 16)] * 3, "bf16", cu_seq_len_q=[0, 30, 70], cu_seq_len_kv=[0, 30, 70])
    case.arrays["v"][:, 1] /= 1024
    expected, outputs = judged(case)
    assert failures(expected, with_fault(outputs, "o", np.s_[:, 1], 0)) == {"o"}


@pytest.mark.parametrize("name", ["o", "dq", "dk", "dv"])
def test_arrays_without_bounds_are_judged_by_blocks_too(name):
    expected, outputs = causal("bf16", name != "o")
    exact, baseline = expected._exact[name], outputs[name]
    assert measure(baseline, exact, baseline).passes
    for rows in (np.s_[0, 0, LENGTH // 2 :], np.s_[0, 1]):
        assert not measure(with_fault(outputs, name, rows, 1.03)[name], exact, baseline).passes


def test_the_bench_and_the_tuner_judge_a_small_head_alone():
    case = Case("bf16", 1, 2, 64, 64, 64)
    inputs = random_inputs(case, "cpu")
    inputs["v"][:, 1] /= 1024
    out = torch.nn.functional.scaled_dot_product_attention(*(inputs[name].double() for name in "qkv")).bfloat16()
    spoilt, check = out * torch.tensor([1, 0])[:, None, None], Check(case, inputs)
    lse = (inputs["q"].double() @ inputs["k"].double().mT / 8).logsumexp(-1)
    assert [check({"o": x, "stats": lse})["o"].passes for x in (out, spoilt)] == [True, False]
    assert [agrees(x, out, 2**-7) for x in (out * 1.005, spoilt)] == [True, False]


def test_a_row_under_the_lowest_float_is_judged():
    case = plain_case(*[(1, 1, 20, 16)] * 3)
    case.add("bias", np.where(np.arange(20)[:, None] == 3, np.finfo(np.float32).min, np.zeros((20, 20), np.float32)))
    expected, outputs = judged(case)
    assert failures(expected, with_fault(outputs, "o", np.s_[0, 0, 3], 1.001)) == {"o"}


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_flushed_subnormal_values_fail(dtype):
    case = plain_case(*[(1, 1, 20, 16)] * 3, dtype)
    case.arrays["v"][...] = case.arrays["v"].astype(np.float64) * 2.0**-128
    expected, outputs = judged(case)
    assert failures(expected, with_fault(outputs, "o", np.s_[...], 0)) == {"o"}


def test_huge_scores_do_not_excuse_a_lost_gradient():
    case = plain_case(*[(1, 2, 24, 16)] * 3)
    for name in "qk":
        case.arrays[name] *= 30
    expected, outputs = judged(backward_of(case))
    assert failures(expected, with_fault(outputs, "dv", np.s_[0, 1], 0.98)) == {"dv"}


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("name", ["dq", "dk"])
def test_a_gradient_that_is_truly_zero_may_have_only_the_rounding_of_what_cancels(dtype, name):
    case = backward_of(plain_case(*[(1, 2, 40, 64)] * 3, dtype, window=(0, 0)))
    expected, outputs = judged(case)
    for size, wrong in ((3e-6, set()), (1e-4, {name})):
        assert failures(expected, outputs | {name: np.full_like(outputs[name], size)}) == wrong


def test_a_row_that_sees_no_key_must_be_exactly_zero():
    expected, outputs = judged(plain_case((1, 1, 64, 16), *[(1, 1, 20, 16)] * 2, causal=True, align="bottom_right"))
    outputs["o"][0, 0, 5, 0] = 1e-12
    assert failures(expected, outputs) == {"o"}


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "cuda:sm_90a"])
@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
@pytest.mark.parametrize(("keys", "size", "gain"), [(1, 64, 1), (2, 1, 1), (3, 16, 8), (200, 3, 30)])
@pytest.mark.sampled(2)
def test_sound_kernels_pass_in_many_blocks_of_few_values(target, dtype, keys, size, gain):
    forward = plain_case((30, 2, 2, size), *[(30, 2, keys, size)] * 2, dtype)
    forward.arrays["q"] *= gain
    for case in (forward, backward_of(forward)):
        case.assert_right(interpret(case.graph(), target, case.arrays))


@pytest.mark.parametrize(
    ("exact", "baseline", "passes"),
    [(65515, 65504, True), (70000, np.inf, True), (65000, 64992, False), (-70000, -np.inf, False)],
)
def test_an_infinity_stands_for_the_nearest_value_that_overflows(exact, baseline, passes):
    found, bounds = np.float16([[np.inf]]), np.zeros((1, 1))
    assert measure(found, np.float64([[exact]]), np.float16([[baseline]]), bounds).passes == passes


def test_errors_too_small_to_square_keep_their_bound():
    assert ErrorSum.of_product(np.full((1, 2), 1e-310), np.ones((2, 1))).bound == 2e-310
