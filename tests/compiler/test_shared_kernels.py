"""Layers that differ only in their tensors share their kernels, and each still reads and writes its own."""

import numpy as np
import pytest
from click.testing import CliRunner
from layer_cases import assert_right, layers, plan_of

import attncc
from attncc import simulator
from attncc.random_inputs import random_inputs
from attncc.tools.cli import main

DIMS = {"B": 2, "S": 40}


def symbols_of(graph, target="cpu"):
    return [launch.symbol for launch in plan_of(graph, target).launches]


@pytest.mark.parametrize("shape", [(2, 2, 40, 16), ("B", 2, "S", 16)], ids=["static", "symbolic"])
@pytest.mark.sampled(1)
def test_more_layers_take_no_more_kernels(shape):
    graph = layers(6, shape)
    few, many = symbols_of(layers(3, shape)), symbols_of(graph)
    assert len(many) == 2 * len(few) and len(set(many)) == len(set(few)) < len(few)
    inputs = random_inputs(graph, DIMS if "B" in shape else {})
    assert_right(graph, inputs, attncc.compile(graph, lazy=True)(**inputs))


@pytest.mark.parametrize("target", ["cuda:sm_90a", "cuda:sm_80", "rocm:gfx942", "vulkan:generic"])
@pytest.mark.sampled(1)
def test_on_simulated_gpus(target):
    graph = layers(4, (1, 1, 40, 64), "f16")
    symbols = symbols_of(graph, target)
    assert len(set(symbols)) < len(symbols)
    inputs = random_inputs(graph)
    assert_right(graph, inputs, simulator.simulate(graph, target, inputs))


def test_only_equal_layers_share():
    g = attncc.Graph()
    x = [g.tensor(f"x{n}", (3, 8)) for n in range(4)]
    for n, y in enumerate([x[0] - x[1], x[3] - x[2], x[1] - x[0], x[0] + x[1], x[0] * 2, x[1] * 3, x[2] - x[2]]):
        g.output(y, f"y{n}")
    assert [int(symbol.rpartition("_")[2]) for symbol in symbols_of(g)] == [0, 0, 0, 1, 2, 3, 4]
    inputs = random_inputs(g)
    found = attncc.compile(g, lazy=True)(**inputs)
    assert all(np.array_equal(found[name], y.astype("f4")) for name, y in attncc.reference(g, **inputs).items())


def test_a_shared_kernel_with_more_buffers_than_bindings():
    g = attncc.Graph()
    for layer in range(2):
        tables = [g.tensor(f"t{layer}.{n}", (4,)) for n in range(33)]
        q = g.tensor(f"q{layer}", (1, 1, 4, 8))
        mod = lambda s, b, h, i, j, tables=tables: s + sum(t[j] for t in tables) / 8  # noqa: E731
        g.output(g.sdpa(q, q, q, score_mod=mod).o, f"o{layer}")
    first, second = np.array_split(symbols_of(g), 2)
    assert list(first) == list(second) and first[0].startswith("attncc_setup")
    inputs = random_inputs(g)
    assert_right(g, inputs, attncc.compile(g, lazy=True)(**inputs))


def test_explain_lists_each_kernel_once(tmp_path):
    layers(4, (1, 1, 40, 16)).save(tmp_path / "g.mlir")
    done = CliRunner().invoke(main, ["explain", str(tmp_path / "g.mlir")], catch_exceptions=False)
    assert done.exit_code == 0 and done.output.count("kernel forward") == 2, done.output
