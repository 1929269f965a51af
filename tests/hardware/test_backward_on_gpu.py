"""The backward on a real NVIDIA GPU, with PyTorch's tensors. `pytest -n 16` spreads the compiles."""

import numpy as np
import pytest
from backward_cases import EDGES, everything_summed, plain_case
from one_pass_cases import ONE_PASS
from test_options_on_gpu import tensors_of
from wide_head_cases import WIDE_HEADS

import attncc

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


@pytest.mark.parametrize("name", EDGES)
def test_edges(target, name):
    case = EDGES[name]()
    found = case.backward(tensors_of(case), target=target)
    case.assert_right({name: found[name] for name in case.outputs or found})


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("deterministic", [None, False])
def test_long_sequences(target, size, causal, deterministic):
    shapes = (2, 4, 1100, size), (2, 2, 1300, size), (2, 2, 1300, size)
    case = plain_case(*shapes, "bf16", causal=causal, deterministic=deterministic)
    found = case.backward(tensors := tensors_of(case), target=target)
    assert {x.device for x in found.values()} == {tensors["q"].device}
    case.assert_right(found)


@pytest.mark.parametrize("name", WIDE_HEADS)
def test_wide_heads(target, name):
    case = WIDE_HEADS[name]()
    case.assert_right(case.backward(tensors_of(case), target=target))


@pytest.mark.parametrize("name", ONE_PASS)
def test_one_pass(name):
    case = ONE_PASS[name]()
    case.assert_right(case.backward(tensors_of(case)))


@pytest.mark.parametrize("packed", [False, True])
def test_every_run_writes_the_same_bits_over_poisoned_memory(target, packed):
    case = everything_summed("bf16", packed)
    graph, tensors, runs = case.graph(), tensors_of(case), []
    kernel = attncc.compile(graph, target)
    for _ in range(100):
        runs.append({x.name: torch.full_like(tensors[x.name[1:]], np.nan) for x in graph.tensors if x.is_output})
        workspace = torch.full((kernel.workspace_size,), 0xFF, dtype=torch.uint8, device="cuda")
        kernel.execute(tensors | runs[-1], workspace)
    assert all(torch.equal(x, runs[0][name]) for run in runs for name, x in run.items())
    case.assert_right(runs[0])
