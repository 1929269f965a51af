"""Mods that sum long rows or keep many values, forward and backward."""

import numpy as np
import pytest
from large_mods import deberta, deep, fire
from option_cases import Source, plain_case, score_mod

import attncc
from attncc.building import Builder
from attncc.interpreter import interpret
from attncc.simulator import simulate
from attncc.targets import find_target
from attncc.targets.cpu import host_target

LARGE = {"deberta": lambda: deberta(64, causal=True), "fire": lambda: fire(32), "deep": lambda: deep(70)}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.sampled(1)
def test_backwards_on_the_cpu(name):
    case = LARGE[name]()
    case.assert_right(attncc.compile(case.graph(), "cpu", lazy=True)(**case.arrays))


@pytest.mark.parametrize(
    ("target", "make"),
    [
        ("cuda:sm_90a", lambda: deberta(13, 300, "bf16", deterministic=False, causal=True)),
        ("cuda:sm_90a", lambda: fire(13, dtype="bf16")),
        ("rocm:gfx942", lambda: fire(13, dtype="f16")),
    ],
)
@pytest.mark.sampled(1)
def test_backwards_in_the_simulator(target, make):
    case = make()
    case.assert_right(simulate(case.graph(), target, case.arrays))


def forward_with_rows(queries, dtype="f32"):
    """A sum in the score, one of whole tiles, and one in the mask."""
    case = plain_case((1, 1, queries, 32), *[(1, 1, 144, 32)] * 2, dtype)
    for n, shape in enumerate([(queries, 14), (144, 14), (14, queries, 144)]):
        case.add(f"capture{n}", np.random.default_rng(n).integers(-2, 3, shape).astype(np.float32))
    case.options["score_mod"] = score_mod("s + np.tanh(capture0[i] * s * capture1[j]).sum() + capture2[:, i, j].sum()")
    case.options["mask_mod"] = Source("b, h, i, j", "capture0[i] @ capture1[j] > -3")
    return case


@pytest.mark.parametrize(
    ("target", "queries"), [("cpu", 3), ("cuda:sm_90a", 70), ("cuda:sm_80", 20), ("vulkan:intel-xe", 9)]
)
@pytest.mark.sampled(1)
def test_forwards(target, queries):
    case = forward_with_rows(queries, "f16")
    graph = case.graph()
    run = attncc.compile(graph, target, lazy=True)(**case.arrays) if target == "cpu" else None
    case.assert_right(run or simulate(graph, target, case.arrays))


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


def test_the_smallest_tiles_are_right():
    """The longest mods get them."""
    case = fire(2, 21, causal=True)
    case.assert_right(attncc.compile(case.graph(), host_target().with_smaller_tiles(20), lazy=True)(**case.arrays))
