"""MLA on a real NVIDIA GPU, with V as a view of K and apart from it."""

import pytest
from fuzz.memory import on_device
from mla_cases import MLA_CASES, mla, viewed, with_v_in_k

import attncc

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


@pytest.mark.parametrize("name", MLA_CASES)
def test_one_kernel_takes_a_view_and_a_separate_v(target, name):
    case = MLA_CASES[name]()
    kernel = attncc.compile(case.graph(), target, lazy=True)
    tensors = {name: on_device(x) for name, x in case.arrays.items()}
    with_v_in_k(case).assert_right(kernel(**viewed(tensors)))
    case.assert_right(kernel(**tensors))


def test_many_programs_on_each_multiprocessor_give_the_same_bits_every_time(target):
    case = with_v_in_k(mla(64, [1] * 150, [130 + 3 * n for n in range(150)], heads=128))
    tensors = viewed({name: on_device(x) for name, x in case.arrays.items()})
    first, *others = (case.attention(tensors, target=target) for _ in range(20))
    case.assert_right(first)
    assert all(torch.equal(first["o"], other["o"]) for other in others)
