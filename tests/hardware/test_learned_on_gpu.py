"""Learned mods, and mods' quick functions, on a real NVIDIA GPU. `pytest -n 16` spreads the compiles."""

import pytest
from learned_cases import FUNCTIONS, KINDS, learned_case
from test_options_on_gpu import tensors_of

import attncc
from attncc.accuracy import check

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients(kind, deterministic):
    case = learned_case(kind, deterministic=deterministic)
    kernel, tensors = attncc.compile(case.graph(), lazy=True, target="cuda"), tensors_of(case)
    case.assert_right(first := kernel(**tensors))
    for _ in range(20 * deterministic):
        assert all(torch.equal(x, first[name]) for name, x in kernel(**tensors).items())


@pytest.mark.parametrize("kind", [*FUNCTIONS, "buckets", "clamped"])
def test_forward(kind):
    case = learned_case(kind)
    graph = case.forward_graph()
    names = [x.name for x in graph.tensors if not x.is_output]
    found = attncc.compile(graph, lazy=True, target="cuda")(**{x: y for x, y in tensors_of(case).items() if x in names})
    measured = check(graph, {name: case.arrays[name] for name in names}, found)
    assert all(x.passes for x in measured.values()), measured
