"""Gradients that many programs add to are summed in fixed point. No element may suffer from another's terms."""

import numpy as np
import pytest
from backward_cases import plain_case
from option_cases import score_mod

import attncc
from attncc.interpreter import interpret
from attncc.simulator import simulate

RUNS = {
    "cpu": lambda case: case.backward(),
    "interpreter": lambda case: interpret(case.graph(), "cpu", case.arrays),
    **{
        target: lambda case, target=target: simulate(case.graph(), target, case.arrays)
        for target in ("cuda:sm_90a", "cuda:sm_80", "rocm:gfx942", "vulkan:generic")
    },
}
each_run = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
SHAPES = [(2, 2, 16, 16)] * 3


def with_a_bias(**options):
    bias = np.random.default_rng(1).standard_normal((1, 2, 16, 16), np.float32)
    return plain_case(*SHAPES, arrays={"bias": bias}, **options)


def with_a_table():
    table = np.ones((2, 16), np.float32)
    return plain_case(*SHAPES, arrays={"capture0": table}, score_mod=score_mod("s * capture0[h, i]"))


def with_pages():
    tables = {f"page_table_{name}": [[0, 0], [1, 2]] for name in "kv"}
    return plain_case((2, 2, 16, 16), *[(3, 2, 8, 16)] * 2, **tables)


@each_run
@pytest.mark.parametrize(
    ("make", "name", "reached_by"),
    [
        (with_a_bias, "dbias", lambda h: np.s_[0, h, 5]),
        (with_a_table, "dcapture0", lambda h: np.s_[h, 5]),
        (with_pages, "dv", lambda h: np.s_[0, h, :, 3]),
    ],
    ids=["bias", "table", "pages"],
)
@pytest.mark.sampled(3)
def test_an_outlier_in_d_out_reaches_only_its_own_elements(run, make, name, reached_by):
    case = make()
    clean = attncc.reference(case.graph(), **case.arrays)[name]
    case.arrays["d_o"][0, :, 5, 3] = np.nan, 1e30
    found = run(case)[name].copy()
    assert np.isnan(found[reached_by(0)]).all() and 1e26 < np.abs(found[reached_by(1)]).max() < 1e32
    for h in (0, 1):
        found[reached_by(h)] = clean[reached_by(h)]
    np.testing.assert_allclose(found, clean, atol=1e-5 * np.abs(clean).max())


@each_run
@pytest.mark.sampled(1)
def test_infinities_keep_their_sign_and_hidden_places_get_zero(run):
    case = with_a_bias(causal=True, d_lse=True)
    case.arrays["d_lse"][:, 0, 3:7] = [[np.inf, -np.inf, np.inf, np.nan], [1, -np.inf, -np.inf, 1]]
    found = run(case)["dbias"][0, 0]
    np.testing.assert_array_equal(found[3:7, :4].T, [[np.inf, -np.inf, np.nan, np.nan]] * 4)
    assert np.isfinite(np.delete(found, range(3, 7), 0)).all() and not np.triu(found, 1).any()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_terms_at_the_ends_of_the_range(size):
    case = with_a_bias()
    case.arrays["d_o"] *= np.float32(size)
    case.assert_right(case.backward())
