"""Gradients of captures that a GPU sums in its main pass, and mods' quick functions, in the simulator."""

from fractions import Fraction

import numpy as np
import pytest
from learned_cases import KINDS, learned_case
from scalar_evaluation import evaluate, unknowns

from attncc.compiler.builder import Builder
from attncc.core.errors import ArgumentError
from attncc.dialects.core.values import apply
from attncc.interpreter import interpret
from attncc.passes.gpu.codegen import fast_paths
from attncc.passes.support import maths, superaccumulator
from attncc.passes.support.quick_maths import QuickMaths, log1p_of_fraction
from attncc.simulator import simulate
from attncc.targets import find_target

HOPPER = "cuda:sm_90a"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("target", "deterministic"),
    [(HOPPER, False), (HOPPER, True), ("cuda:sm_80", True), ("rocm:gfx942", True), ("rocm:gfx1100", True)],
)
@pytest.mark.sampled(3)
def test_simulated(kind, target, deterministic):
    case = learned_case(kind, deterministic=deterministic)
    case.assert_right(simulate(case.graph(), target, case.arrays))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_tile_programs(kind):
    case = learned_case(kind, causal=True)
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))


@pytest.mark.parametrize(("kind", "passes"), [("token", 0), ("buckets", 0), ("two-tables", 1)])
def test_only_a_tensor_that_follows_both_positions_takes_a_further_pass(kind, passes):
    builder = Builder(learned_case(kind, deterministic=True).graph().to_mlir(), find_target(HOPPER))
    assert builder.text(builder.variants[0], "tile").count('name = "backward_reads') == passes


def on_floats(function, *arrays):
    with unknowns(len(arrays)) as words:
        known = {word: np.asarray(x, np.float32).view(np.int32) for word, x in zip(words, arrays, strict=True)}
        found = function(*(word.bitcast("f32") for word in words))
        return [evaluate(x, known) for x in found] if isinstance(found, tuple) else evaluate(found, known)


def test_a_superaccumulator_holds_every_float_exactly():
    terms = np.random.default_rng(0).integers(0, 2**32, 3000, np.uint32).view(np.float32)
    terms = np.concatenate([terms[np.isfinite(terms)], np.float32([0, 1.5, 1e-45, -1e-39, np.finfo(np.float32).min])])
    for term, word, low, high in zip(terms, *on_floats(superaccumulator.split, terms), strict=True):
        assert 0 < word < superaccumulator.WORDS - 1 and max(abs(low), abs(high)) < 2**24
        assert (int(low) + (int(high) << 24)) * Fraction(2) ** (24 * (int(word) - 1) - 150) == Fraction(float(term))


def test_a_superaccumulator_counts_what_is_not_finite():
    words, lows, highs = on_floats(superaccumulator.split, [np.inf, -np.inf, np.nan])
    assert (words.tolist(), lows.tolist(), highs.tolist()) == ([0] * 3, [1, 2**32, 2**32 + 1], [0] * 3)


QUICK = QuickMaths(lambda x: apply("math.exp2", x), lambda x: apply("math.log2", x), lambda x: 1.0 / x)
SIZES = np.concatenate([np.geomspace(1e-30, 20, 4000), np.linspace(0.05, 2, 4000)])
NUMBERS = np.float32([*SIZES, *-SIZES, 0, np.inf, -np.inf, np.nan, -1, 1, 1e-41])


@pytest.mark.parametrize("name", ["expm1", "log", "log1p"])
@np.errstate(all="ignore")
def test_quick_functions_keep_their_relative_accuracy(name):
    expected = getattr(np, name)(NUMBERS.astype(np.float64))
    np.testing.assert_allclose(on_floats(getattr(QUICK, name), NUMBERS), expected, rtol=1.5e-6, atol=1e-44)


def test_log1p_of_a_fraction():
    x = np.float32([*np.linspace(0, 1, 5000), *np.geomspace(1e-30, 1, 500)])
    np.testing.assert_allclose(on_floats(log1p_of_fraction, x), np.log1p(x.astype(np.float64)), rtol=5e-7)


@np.errstate(all="ignore")
def test_a_quick_quotient_has_the_whole_range():
    x, y = np.meshgrid(*[np.float32([0, 1e-30, 3, -1e30, 3e38, np.inf, np.nan, 2e-38])] * 2)
    np.testing.assert_allclose(on_floats(QUICK.divide, x, y), x / y, rtol=3e-7, atol=1e-37)


@pytest.mark.parametrize("cosine", [False, True])
def test_moderate_sines(cosine):
    angles = np.float32([*np.geomspace(1e-20, maths.MODERATE_ANGLE, 9999), *np.arange(-80_000, 80_000, 7) * np.pi / 2])
    expected = (np.cos if cosine else np.sin)(angles.astype(np.float64))
    np.testing.assert_allclose(on_floats(lambda x: maths.moderate_sine(x, cosine), angles), expected, rtol=4e-7)


def test_the_short_remainder_is_exact():
    rng = np.random.default_rng(0)
    b = np.float32(rng.choice([-1, 1], 50_000) * np.exp2(rng.uniform(-90, 90, 50_000)))
    near_whole = np.float32(b * np.round(np.exp2(rng.uniform(-2, 19.9, b.size)) * 2) / 2)
    others = np.float32(-b * np.exp2(rng.uniform(-9, 19, b.size)))
    for a in (near_whole, np.nextafter(near_whole, np.float32(0)), others):
        assert on_floats(fast_paths._has_small_quotient, a, b).all()
        np.testing.assert_array_equal(
            on_floats(fast_paths._remainder, a, b).view(np.int32), np.fmod(a, b).view(np.int32)
        )


def test_only_the_tables_compute_a_bucket_and_the_score_shares_one_with_its_gradient():
    """The other table is for the check of the reads."""
    builder = Builder(learned_case("buckets").graph().to_mlir(), find_target(HOPPER))
    text = builder.text(builder.variants[0], "tile")
    assert text.count('name = "diagonals') == text.count("arith.fptosi") == 2


def test_a_tabulated_index_out_of_range_is_found():
    case = learned_case("buckets", "f32", 16)
    case.add("capture0", case.arrays["capture0"][:15])
    with pytest.raises(ArgumentError, match="axis 0 of capture0 out of range"):
        interpret(case.graph(), "cpu", case.arrays)
