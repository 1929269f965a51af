"""Backwards of mods whose row sums become loops, on a real NVIDIA GPU."""

import pytest
from fuzz.memory import on_device
from large_mods import deberta, fire

import attncc


@pytest.mark.parametrize("deterministic", [None, False])
@pytest.mark.parametrize(("make", "width"), [(deberta, 64), (fire, 32)])
def test_backwards(target, make, width, deterministic):
    case = make(width, 300, "bf16", causal=True, deterministic=deterministic)
    kernel = attncc.compile(case.graph(), target, lazy=True)
    case.assert_right(kernel(**{name: on_device(x) for name, x in case.arrays.items()}))
