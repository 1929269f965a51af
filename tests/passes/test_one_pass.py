"""Hopper's backward in one pass, in the simulator."""

import pytest
from one_pass_cases import ONE_PASS

from attncc import Graph
from attncc.compiler.builder import Builder
from attncc.interpreter import interpret
from attncc.simulator import simulate
from attncc.targets import find_target

HOPPER = "cuda:sm_90a"


def adds_atomically(graph):
    builder = Builder(graph.to_mlir(), find_target(HOPPER))
    return '"tile.atomic_add"' in builder.text(builder.variants[0], "tile")


@pytest.mark.parametrize("name", ONE_PASS)
@pytest.mark.sampled(4)
def test_tile_programs(name):
    case = ONE_PASS[name]()
    assert adds_atomically(case.graph())
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))


@pytest.mark.parametrize("name", ONE_PASS)
@pytest.mark.sampled(2)
def test_simulated(name):
    case = ONE_PASS[name]()
    case.assert_right(simulate(case.graph(), HOPPER, case.arrays))


@pytest.mark.parametrize(("deterministic", "atomic"), [(None, False), (True, False), (False, True)])
def test_only_an_explicit_false_lets_the_bits_vary_and_a_saved_graph_keeps_it(deterministic, atomic):
    case = ONE_PASS["head-128"]()
    case.options["deterministic"] = deterministic
    assert adds_atomically(Graph.from_mlir(case.graph().to_mlir())) == atomic
