"""Hopper's backward in one pass, in the simulator."""

from functools import partial

import pytest
from one_pass_cases import IN_ORDER, ONE_PASS

from attncc import Graph
from attncc.compiler.builder import Builder
from attncc.interpreter import interpret
from attncc.simulator import simulate
from attncc.targets import find_target

HOPPER = "cuda:sm_90a"


def has_op(name, graph):
    builder = Builder(graph.to_mlir(), find_target(HOPPER))
    return f'"{name}"' in builder.text(builder.variants[0], "tile")


adds_atomically, takes_turns = partial(has_op, "tile.atomic_add"), partial(has_op, "tile.await_turn")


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


@pytest.mark.parametrize("name", IN_ORDER)
@pytest.mark.sampled(3)
def test_blocks_take_turns_in_the_order_of_the_queue(name):
    """The interpreter refuses a wait for a later program, and its workspace starts as NaN."""
    case = IN_ORDER[name]()
    assert takes_turns(case.graph())
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))


@pytest.mark.parametrize("name", IN_ORDER)
@pytest.mark.sampled(1)
def test_turns_simulated(name):
    case = IN_ORDER[name]()
    case.assert_right(simulate(case.graph(), HOPPER, case.arrays))


@pytest.mark.parametrize(("deterministic", "ordered"), [(None, True), (True, True), (False, False)])
def test_only_an_explicit_false_lets_the_bits_vary_and_a_saved_graph_keeps_it(deterministic, ordered):
    case = ONE_PASS["head-128"]()
    case.options["deterministic"] = deterministic
    assert takes_turns(Graph.from_mlir(case.graph().to_mlir())) == ordered
