"""Inputs beyond the range in which NVIDIA's matrix units are accurate, on a real GPU."""

import numpy as np
import pytest
from fuzz.memory import on_device
from known_faults import on_host
from range_cases import EXTREME_F32, LARGE_SCORES, extreme_f32, large_scores, ordinary_fp8, scaled
from xetla_cases import require

import attncc
from attncc import accuracy

HOPPER = "cuda:sm_90a"


def run(graph, target, inputs):
    require(target)
    outputs = on_host(attncc.compile(graph, target, lazy=True)(**{n: on_device(x) for n, x in inputs.items()}))
    measured = accuracy.check(graph, inputs, outputs)
    assert all(x.passes for x in measured.values()), measured
    return outputs


@pytest.mark.parametrize("name", LARGE_SCORES)
@pytest.mark.parametrize(("queries", "keys"), [(512, 512), (2, 3000)])
def test_fp8_scores_of_any_size(name, queries, keys):
    graph, inputs = large_scores(name, 4, queries, keys)
    run(graph, HOPPER, inputs)


@pytest.mark.parametrize(("queries", "size"), [(1024, 64), (1024, 128), (1024, 256), (65, 128)])
def test_ordinary_inputs_stay_in_fp8(queries, size):
    narrow, wide = (ordinary_fp8(8, queries, 2048, size, mma_dtype=operand) for operand in (None, "f16"))
    assert not np.array_equal(*(run(graph, HOPPER, inputs)["o"] for graph, inputs in (narrow, wide)))


@pytest.mark.parametrize("name", EXTREME_F32)
def test_f32_infinities_and_largest_numbers(target, name):
    graph, inputs = extreme_f32(name)
    run(graph, target, inputs)


@pytest.mark.parametrize(("cap", "power"), [(50.0, 2), (1000.0, 4)])
def test_the_approximate_tanh_under_a_large_cap(target, cap, power):
    case = scaled("f16", 200, q=power, k=power)
    case.options["softcap"] = cap
    run(case.graph(), target, case.arrays)


@pytest.mark.parametrize("powers", [{"v": -15}, {"q": -14, "k": 13}])
@pytest.mark.parametrize("name", [HOPPER, "cuda:sm_80", "vulkan", "vulkan:generic"])
def test_subnormal_f16(name, powers):
    require(name)
    case = scaled("f16", **powers)
    case.assert_right(attncc.compile(case.graph(), name, lazy=True)(**case.arrays))


def test_the_error_of_the_approximate_tanh(target):
    """With one key, the lse is the score."""
    g, x = attncc.Graph(io_dtype="f16"), np.geomspace(2.0**-12, 12, 50_000).astype(np.float16).reshape(1, 1, -1, 1)
    q, k = g.tensor("q", x.shape), g.tensor("k", (1, 1, 1, 1))
    g.output(g.sdpa(q, k, k, score_mod=lambda s, b, h, i, j: np.tanh(s)).lse, "lse")
    found = run(g, target, {"q": x, "k": np.ones((1, 1, 1, 1), np.float16)})["lse"]
    assert np.abs(found / np.tanh(x[..., 0].astype(np.float64)) - 1).max() <= 2.0**-16
