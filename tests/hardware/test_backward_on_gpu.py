"""The backward on a real NVIDIA GPU, with PyTorch's tensors. `pytest -n 16` spreads the compiles."""

import numpy as np
import pytest
from backward_cases import EDGES, everything_summed, plain_case
from one_pass_cases import IN_ORDER, ONE_PASS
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


@pytest.mark.parametrize("name", IN_ORDER)
def test_one_pass_in_order(name):
    case = IN_ORDER[name]()
    case.assert_right(case.backward(tensors_of(case)))


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window": (300, 50)}, {"mask_mod": lambda b, h, i, j: (i // 128 + j // 256) % 3 != 1}],
)
def test_many_waves_of_blocks_add_in_one_order(options):
    """Each run has other timing. The unordered sums show that no addition is lost."""
    q, d_out = torch.randn(2, 3, 16, 3000, 64, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 3, 8, 3000, 64, device="cuda", dtype=torch.bfloat16)
    saved = d_out, q, k, v, *attncc.attention(q, k, v, return_lse=True, **options)
    first = attncc.attention_backward(*saved, **options).dq
    assert all(torch.equal(first, attncc.attention_backward(*saved, **options).dq) for _ in range(30))
    torch.testing.assert_close(first, attncc.attention_backward(*saved, deterministic=False, **options).dq)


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
