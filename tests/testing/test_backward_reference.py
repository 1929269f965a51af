"""The reference's gradients, against finite differences of the reference's forward."""

import numpy as np
import pytest
from backward_cases import LEARNED, SAVED, backward_of, plain_case
from fuzz.options import small_case
from option_cases import plain_case as forward_case
from option_cases import score_mod

import attncc

STEP = 1e-6


def assert_matches_differences(case):
    """Along one random direction for each input."""
    gradients, forward, rng = (
        attncc.reference(case.graph(), **case.arrays),
        case.forward_graph(),
        np.random.default_rng(1),
    )
    inputs = {name: x for name, x in case.arrays.items() if name not in SAVED}

    def loss(name, x):
        found = attncc.reference(forward, **inputs | {name: x})
        lse = np.where(np.isfinite(found["lse"]), found["lse"], 0)
        return np.nansum(found["o"] * case.arrays["d_o"]) + np.nansum(lse * case.arrays.get("d_lse", 0))

    for name, gradient in gradients.items():
        x = inputs[name[1:]].astype(np.float64)
        direction = rng.standard_normal(x.shape)
        slope = (loss(name[1:], x + STEP * direction) - loss(name[1:], x - STEP * direction)) / (2 * STEP)
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=1e-6), f"{name} of\n{case}"
        assert not gradient[np.isnan(x)].any()


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(15)
def test_every_option(seed):
    """A score of 1e9 would absorb the step, so known_faults.py gives those their gradients in closed form."""
    assert_matches_differences(small_case(seed, "backward", types=("f64",), without=("out_dtype", "huge_scores")))


@pytest.mark.parametrize("learned", LEARNED)
def test_captures(learned):
    shapes = (2, 4, 21, 8), (2, 2, 60, 8), (2, 1, 60, 5)
    assert_matches_differences(plain_case(*shapes, "f64", learned, d_lse=True, softcap=3.0))


@pytest.mark.parametrize(
    "body",
    [
        "np.exp(s / 4) - np.exp2(s * T) / 9 + np.expm1(-T * s / 5)",
        "np.log(s * s + T) + np.log1p(np.abs(s)) + np.sqrt(T + s * s)",
        "np.sin(s * T) + np.cos(s + T) + np.tanh(T / (2 + s * s))",
        "np.minimum(s, T) + np.maximum(s * T, -0.5) + np.floor(T) * s",
        "(np.abs(s) + 1) ** T + s % T",
        "np.where(s > 0, np.sqrt(s) * s * T, s) + np.where(s < 1e9, T * s, 1 / (s - s))",
        "T * T",
    ],
)
def test_every_op(body):
    mod, arrays = score_mod(body.replace("T", "capture0[()]")), {"capture0": np.array(0.91)}
    case = plain_case(*[(1, 2, 9, 4)] * 3, "f64", d_lse=True, arrays=arrays, score_mod=mod)
    assert_matches_differences(case)


def test_shared_pages_sum_their_gradients():
    tables = {f"page_table_{name}": [[0, 1, 0], [1, 2, 0]] for name in "kv"}
    case = backward_of(forward_case((2, 2, 5, 4), (4, 1, 3, 4), (4, 2, 3, 6), "f64", **tables))
    assert_matches_differences(case)
    assert not attncc.reference(case.graph(), **case.arrays)["dk"][3].any()
