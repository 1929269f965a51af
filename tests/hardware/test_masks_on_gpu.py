"""Masks whose tile tests ptxas has miscompiled. Only a GPU runs the code that ptxas makes."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

from torch_cases import assert_accurate, draw, with_gradients, written_out  # noqa: E402

from attncc.torch import create_block_mask, flex_attention  # noqa: E402


def neighbourhood(w):
    return lambda b, h, i, j: (abs(i // w - j // w) <= 6) & (abs(i % w - j % w) <= 6)


def chebyshev(w):
    return lambda b, h, i, j: torch.maximum(abs(i // w - j // w), abs(i % w - j % w)) <= 6


def video(w):
    def near(b, h, i, j):
        return (abs(i // 256 - j // 256) <= 1) & (abs(i % 256 // w - j % 256 // w) <= 2) & (abs(i % w - j % w) <= 3)

    return near


@pytest.mark.parametrize("mask", [neighbourhood, chebyshev, video])
def test_a_grid_whose_width_comes_from_a_closure(mask):
    inputs, places = draw(*[(1, 2, 1024, 128)] * 3, dtype=torch.bfloat16, device="cuda"), torch.arange(1024).cuda()
    wide = [x.detach().double().requires_grad_() for x in inputs]
    for w in (64, 32, 48):
        keep = mask(w)(0, 0, places[:, None], places)
        out = flex_attention(*inputs, block_mask=create_block_mask(mask(w), None, None, 1024, 1024))
        exact, plain = (with_gradients(written_out(*x, keep=keep)[0], x) for x in (wide, inputs))
        assert_accurate(with_gradients(out, inputs), exact, plain)
