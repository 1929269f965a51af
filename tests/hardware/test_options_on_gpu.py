"""Options on a real NVIDIA GPU, with PyTorch's tensors. `pytest -n 16` spreads the compiles."""

import numpy as np
import pytest
from fuzz.memory import on_device
from fuzz.shapes import Scope
from fuzz.trial import assert_sound
from option_cases import assert_rows_ignore_the_batch, one_packed_query
from surprising_scores import BIASES, alibi, biased, in_the_products

import attncc

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


def tensors_of(case):
    return {name: on_device(x) for name, x in case.arrays.items()}


@pytest.mark.parametrize("seed", range(100))
def test_a_slice_of_the_fuzzer(target, seed):
    assert_sound(Scope(target), seed, range(10))


@pytest.mark.parametrize("seed", range(60))
def test_a_slice_of_the_fuzzer_through_pytorch(seed):
    """Only `attncc.torch.attention` takes a target; the other functions use the card's own."""
    assert_sound(Scope(("cuda:sm_90a", "cuda:sm_80")[seed % 2], torch=True), seed, range(8))


def test_a_deterministic_row_does_not_depend_on_the_batch(target):
    def attention(q, k, v, seq_len_kv, **options):
        q, k, v, seq_len_kv = map(on_device, (q, k, v, seq_len_kv))
        return [x.cpu().numpy() for x in attncc.attention(q, k, v, seq_len_kv=seq_len_kv, target=target, **options)]

    assert_rows_ignore_the_batch(attention)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f8e4m3", "f8e5m2"])
def test_a_maximum_that_turns_up_late(target, dtype):
    plain = [in_the_products(name) for name in BIASES if dtype == "f16" and name != "hidden-at-first"]
    for case in (*plain, *(biased(name, dtype) for name in BIASES)):
        case.assert_right(attncc.compile(case.graph(), target, lazy=True)(**tensors_of(case)))


@pytest.mark.parametrize("size", [64, 128])
def test_a_walk_from_the_diagonal(target, size):
    for case in (alibi(2500, 2500, size), alibi(700, 2500, size, causal=True, align="bottom_right")):
        case.assert_right(case.attention(tensors_of(case), target=target))


def test_merge(target):
    case = one_packed_query("f16", 128)
    q, k, v = (on_device(case.arrays[name]).transpose(0, 1)[None] for name in "qkv")
    parts = [attncc.attention(q, k[:, :, keys], v[:, :, keys], return_lse=True) for keys in np.s_[:100, :0, 100:]]
    out, lse = attncc.merge(*zip(*parts, strict=True), target=target)
    assert (out.device, out.dtype, lse.dtype) == (q.device, q.dtype, torch.float32)
    case.assert_right({"o": out[0].transpose(0, 1), "lse": lse[0]})
