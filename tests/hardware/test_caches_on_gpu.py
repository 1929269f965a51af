"""Narrow caches, their descales, and gaps between packed sequences, on a real NVIDIA GPU."""

import numpy as np
import pytest
from cache_cases import CACHES, assert_bad_descales_fail, narrow
from fuzz.memory import on_device
from option_cases import plain_case

from attncc.core import dtypes
from attncc.testing.reference import as_numpy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


def run(case, target):
    call = case.backward if "d_o" in case.arrays else case.attention
    found = call({name: on_device(x) for name, x in case.arrays.items()}, target=target)
    return {name: as_numpy(name, x) for name, x in found.items()}


@pytest.mark.parametrize("cache", CACHES, ids=str)
def test_forward(target, cache):
    case = narrow(*cache, causal=True, align="bottom_right")
    case.assert_right(found := run(case, target))
    assert not case.unclean_padding(found)


@pytest.mark.parametrize("cache", CACHES[1:3], ids=str)
def test_backward(target, cache):
    case = narrow(*cache, backward=True, causal=True, align="bottom_right")
    case.assert_right(run(case, target))


@pytest.mark.parametrize("dtype", dtypes.NARROW_CACHES)
@pytest.mark.parametrize("q", ["bf16", "f16"])
def test_every_byte_is_widened_exactly(target, q, dtype):
    case = plain_case(*[(1, 8, 1, 32)] * 3, q)
    case.add("v", v := np.arange(256, dtype=np.uint8).view(dtypes.NUMPY[dtype]).reshape(1, 8, 1, 32))
    np.testing.assert_array_equal(run(case, target)["o"].astype(np.float32), v.astype(np.float32))


def test_a_bad_descale_gives_nan_to_its_heads(target):
    assert_bad_descales_fail(lambda case: run(case, target))
