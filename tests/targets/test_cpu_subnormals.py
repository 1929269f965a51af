"""Subnormal inputs and results on the CPU. The accuracy rule lets them be zero, so these compare with float64."""

import numpy as np
import pytest
from backward_cases import backward_of
from range_cases import assert_close_however_small, scaled

import attncc
from attncc.compiler.builder import Builder
from attncc.targets.cpu import NEON, cpu_target


@pytest.mark.parametrize(("dtype", "queries"), [("f32", 20), ("f32", 3), ("f64", 20)])
@pytest.mark.sampled(1)
def test_forward(dtype, queries):
    least = np.finfo(attncc.core.dtypes.NUMPY[dtype]).minexp
    kernel = attncc.compile(scaled(dtype, queries).graph(), "cpu", lazy=True)
    for powers in ({"v": least - 2}, {"q": least - 1, "k": -least - 1}, {"q": -least - 1, "k": least - 1}):
        case = scaled(dtype, queries, **powers)
        assert_close_however_small(case, kernel(**case.arrays), 1e-4)
    case = scaled(dtype, queries)
    case.arrays["v"] = np.ldexp(np.sign(case.arrays["v"]), least)  # no input is subnormal, but every result is
    assert_close_however_small(case, kernel(**case.arrays), 1e-4)


def test_a_subnormal_d_out():
    case = backward_of(scaled("f32"))
    case.arrays["d_o"] *= np.float32(2.0**-126)
    assert_close_however_small(case, case.backward(), 1e-4)


def test_neon_sets_and_restores_its_mode():
    builder = Builder(scaled("f32", 3).graph().to_mlir(), cpu_target(NEON))
    (listing,) = builder.listings(builder.variants[0]).values()
    assert listing.decode().upper().count("MSR\tFPCR") == 2
