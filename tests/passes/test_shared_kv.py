"""V as a view of K, and warpgroups that share rows: the variants and their results."""

from dataclasses import replace

import numpy as np
import pytest
from mla_cases import MLA_CASES, mla, with_v_in_k

from attncc.compiler.builder import Builder
from attncc.interpreter import interpret
from attncc.simulator import simulate
from attncc.targets import find_target

HOPPER = find_target("cuda:sm_90a")
REDUNDANT = replace(HOPPER, rules=tuple(replace(x, tiling=replace(x.tiling, share_scores=False)) for x in HOPPER.rules))


def has_views(graph, target=HOPPER):
    return any(variant.views for variant in Builder(graph.to_mlir(), target).variants)


def test_only_wide_heads_on_a_target_that_slices_get_the_variant():
    assert has_views(mla(64, [1], [9]).graph())
    assert not has_views(mla(64, [1], [9]).graph(), find_target("rocm:gfx942"))
    assert not has_views(mla(64, [1], [9]).graph(("lse",)))
    for d_qk, d_v in [(128, 128), (256, 256), (576, 128), (320, 512)]:
        assert not has_views(mla(64, [1], [9], d_qk=d_qk, d_v=d_v).graph())


def test_declared_strides_that_differ_rule_the_variant_out():
    case = mla("packed", [1], [9])
    assert has_views(replace(case, strides={"k": (576, 576, 1), "v": (576, 576, 1)}).graph())
    assert not has_views(replace(case, strides={"k": (576, 576, 1), "v": (512, 512, 1)}).graph())


@pytest.mark.parametrize("target", [HOPPER, find_target("cuda:sm_80")], ids=lambda x: x.name)
def test_the_variant_does_not_load_v(target):
    builder = Builder(mla(64, [1], [9]).graph().to_mlir(), target)
    view, plain = (builder.text(variant, "tile") for variant in builder.variants[:2])
    assert 'name = "v"' in plain and 'name = "v"' not in view


@pytest.mark.sampled(3)
@pytest.mark.parametrize("view", [True, False], ids=["view", "separate"])
@pytest.mark.parametrize("name", MLA_CASES)
def test_on_hopper(name, view):
    case = with_v_in_k(MLA_CASES[name]()) if view else MLA_CASES[name]()
    case.assert_right(simulate(case.graph(), HOPPER, case.arrays, processors=1))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["decoding", "prefill", "an int8 cache", "f32", "416 and 384"])
def test_on_ampere(name):
    case = with_v_in_k(MLA_CASES[name]())
    case.assert_right(simulate(case.graph(), "cuda:sm_80", case.arrays))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["decoding", "a maximum that grows", "a bias"])
def test_sharing_the_scores_changes_no_bit(name):
    case = with_v_in_k(MLA_CASES[name]())
    shared, redundant = (simulate(case.graph(), target, case.arrays) for target in (HOPPER, REDUNDANT))
    for output in shared:
        np.testing.assert_array_equal(shared[output].astype(np.float32), redundant[output].astype(np.float32))


def test_the_interpreter_runs_each_column_part():
    case = with_v_in_k(MLA_CASES["decoding"]())
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))
