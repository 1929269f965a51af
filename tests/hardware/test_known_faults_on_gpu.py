"""Inputs on which other kernels have failed, on a real NVIDIA GPU. test_known_faults.py runs them on Vulkan."""

import numpy as np
import pytest
from backward_cases import BackwardCase, by_name
from fuzz.memory import on_device
from known_faults import Run, each_direction, each_fault, on_host, with_arrays
from option_cases import Case

import attncc

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


@each_fault
@each_direction
def test_on_cuda(target, fault, backward):
    fault(Run(target, backward, on_device))


def random_tensors(count, shape):
    generator = torch.Generator("cuda").manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.bfloat16, device="cuda") for _ in range(count)]


def assert_heads_are_right(case, tensors, found, places):
    for b, h in places:
        arrays, outputs = (on_host({n: x[b : b + 1, h : h + 1] for n, x in y.items()}) for y in (tensors, found))
        with_arrays(case, **arrays).assert_right(outputs)


@pytest.mark.parametrize(("size", "causal"), [(64, False), (128, True), (256, True)])
def test_blocks_that_take_many_tiles(target, size, causal):
    """Every head is a copy of one of three, in a random order. So all of some 10,000 tiles are checked."""
    order = torch.from_numpy(np.random.default_rng(0).integers(3, size=(40, 30))).cuda()
    q, k, v, d_o = (x[order] for x in random_tensors(4, (3, 1100, size)))
    places = [tuple((order == n).nonzero()[-1].tolist()) for n in range(3)]

    def expand(x):
        return torch.stack([x[place] for place in places])[order]

    o, lse = attncc.attention(q, k, v, causal=causal, return_lse=True, target=target)
    inputs = {"q": q, "k": k, "v": v}
    assert_heads_are_right(Case(options={"causal": causal}), inputs, {"o": o, "lse": lse}, places)
    assert torch.equal(o, expand(o)) and torch.equal(lse, expand(lse))
    found = by_name(attncc.attention_backward(d_o, q, k, v, o, lse, causal=causal, deterministic=False, target=target))
    inputs |= {"d_o": d_o, "o": o, "lse": lse}
    for extreme in (torch.amin, torch.amax):  # sums may have any order, so the bits of copies may differ
        bounds = {name: torch.stack([extreme(x[order == n], 0) for n in range(3)])[order] for name, x in found.items()}
        assert_heads_are_right(BackwardCase(options={"causal": causal}), inputs, bounds, places)


def test_tensors_of_more_than_2_to_the_31_elements(target):
    """Each of q, k, v, the output and their gradients has that many."""
    if torch.cuda.mem_get_info()[0] < 45e9:
        pytest.skip("it needs 45 GB of free memory")
    (x,), places = random_tensors(1, (2**11 + 4, 32, 256, 128)), [(0, 0), (1023, 31), (1024, 0), (2047, 31), (2048, 0)]
    inputs = {"q": x[:-3], "k": x[1:-2], "v": x[2:-1]}
    o, lse = attncc.attention(*inputs.values(), return_lse=True, target=target)
    assert_heads_are_right(Case(), inputs, {"o": o, "lse": lse}, places)
    found = by_name(attncc.attention_backward(x[3:], *inputs.values(), o, lse, deterministic=False, target=target))
    assert_heads_are_right(BackwardCase(), inputs | {"d_o": x[3:], "o": o, "lse": lse}, found, places)
    del x, inputs, o, lse, found
    torch.cuda.empty_cache()
