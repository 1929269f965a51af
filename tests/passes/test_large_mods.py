"""Mods that sum long rows or keep many values, forward and backward."""

import numpy as np
import pytest
from large_mods import deberta, deep, fire
from option_cases import Source, plain_case, score_mod

import attncc
from attncc.compiler.builder import Builder
from attncc.interpreter import interpret
from attncc.simulator import simulate
from attncc.targets import find_target
from attncc.targets.cpu import host_target


def forward_with_rows(queries):
    """A sum in the score, one of whole tiles, and one in the mask."""
    case = plain_case((1, 1, queries, 32), *[(1, 1, 144, 32)] * 2, "f16")
    for n, shape in enumerate([(queries, 14), (144, 14), (14, queries, 144)]):
        case.add(f"capture{n}", np.random.default_rng(n).integers(-2, 3, shape).astype(np.float32))
    case.options["score_mod"] = score_mod("s + np.tanh(capture0[i] * s * capture1[j]).sum() + capture2[:, i, j].sum()")
    case.options["mask_mod"] = Source("b, h, i, j", "capture0[i] @ capture1[j] > -3")
    return case


CASES = {
    "deberta": ("cpu", lambda: deberta(64, causal=True)),
    "fire": ("cpu", lambda: fire(32)),
    "deep": ("cpu", lambda: deep(70)),
    "smallest-tiles": (host_target().with_smaller_tiles(20), lambda: fire(2, 21, causal=True)),
    "forward-of-few-queries": ("cpu", lambda: forward_with_rows(3)),
    "one-pass-on-hopper": ("cuda:sm_90a", lambda: deberta(13, 300, "bf16", deterministic=False, causal=True)),
    "fire-on-hopper": ("cuda:sm_90a", lambda: fire(13, dtype="bf16")),
    "fire-on-rocm": ("rocm:gfx942", lambda: fire(13, dtype="f16")),
    "forward-on-hopper": ("cuda:sm_90a", lambda: forward_with_rows(70)),
    "forward-on-ampere": ("cuda:sm_80", lambda: forward_with_rows(20)),
    "forward-on-vulkan": ("vulkan:intel-xe", lambda: forward_with_rows(9)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_accuracy(name):
    """GPUs are simulated."""
    target, make = CASES[name]
    case = make()
    if isinstance(target, str) and target != "cpu":
        case.assert_right(simulate(case.graph(), target, case.arrays))
    else:
        case.assert_right(attncc.compile(case.graph(), target, lazy=True)(**case.arrays))


def test_the_code_does_not_grow_with_the_row():
    builders = [Builder(fire(width).graph(["dq", "dcapture0"]).to_mlir(), find_target("cpu")) for width in (16, 24)]
    short, long = (builder.text(builder.variants[0], "tile").count("\n") for builder in builders)
    assert long <= short + 10


def test_terms_that_differ_in_more_than_their_places_stay_apart():
    """The stride changes halfway, one term has a factor of its own, and the last ones come in no order."""
    places = [*range(14), *range(14, 42, 2), 7, 3, 30, 1]
    mod = score_mod(f"sum((capture0[i - j, n] * (3.0 if n == 12 else 0.5) for n in {places}), s)")
    case = plain_case(*[(1, 1, 20, 16)] * 3, score_mod=mod)
    case.add("capture0", np.random.default_rng(0).standard_normal((20, 42), np.float32))
    case.assert_right(interpret(case.graph(), "cpu", case.arrays))
