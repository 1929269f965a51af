"""The work for a graph grows with its size, and no faster."""

import itertools
import sys

import pytest

import attncc
from attncc.compiler.builder import Builder
from attncc.targets import find_target


def pointwise_chain(g, count):
    x = g.tensor("x", ("B", 8))
    for _ in range(count):
        x = x * 2.0
    g.output(x, "o")


def attention_chain(g, count):
    x = g.tensor("x", ("B", 2, "S", 8))
    for _ in range(count):
        x = g.sdpa(x, x, x).o
    g.output(x, "o")


def many_tensors(g, count):
    for n in range(count):
        g.output(g.softmax(g.tensor(f"x{n}", (2, 8), uid=n)), f"o{n}")


def calls_made_by(function, *arguments):
    """A measure of work that no other process disturbs."""
    events = itertools.count()
    sys.setprofile(lambda *_: next(events))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return next(events)


@pytest.mark.parametrize("build", [pointwise_chain, attention_chain, many_tensors])
def test_building_and_loading_are_linear(build):
    small, large = attncc.Graph(), attncc.Graph()
    assert calls_made_by(build, large, 160) < 8.5 * calls_made_by(build, small, 20)
    loads = [calls_made_by(attncc.Graph.from_mlir, g.to_mlir()) for g in (small, large)]
    assert loads[1] < 8.5 * loads[0]


def test_lowering_is_linear():
    def lower(count):
        pointwise_chain(g := attncc.Graph(), count)
        builder = Builder(g.to_mlir(), find_target("cpu"))
        builder.text(builder.variants[0], "kernel")

    lower(1)  # imports the passes
    assert calls_made_by(lower, 48) < 6 * calls_made_by(lower, 8)


def test_a_refusal_frees_the_names_and_uids_that_it_took():
    g = attncc.Graph()
    y = g.softmax(x := g.tensor("x", (2, 8), uid=1))
    g.output(y, "y", uid=2)
    before = g.to_mlir(locations=False)
    for refused in (lambda: g.tensor("a", (1,), uid=2), lambda: g.output(y, "b", uid=3), lambda: g.matmul(x, x)):
        with pytest.raises(attncc.ArgumentError):
            refused()
    assert g.to_mlir(locations=False) == before
    g.output(g.tensor("a", (2, 8)) + y, "b", uid=3)
    assert [x.name for x in attncc.Graph.from_mlir(g.to_mlir()).tensors] == ["x", "a", "y", "b"]
