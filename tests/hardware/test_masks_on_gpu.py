"""Block-sparse masks: long ones that read tables, and those whose tile tests ptxas has miscompiled."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

from torch_cases import assert_accurate, draw, with_gradients, written_out  # noqa: E402

from attncc.bench import tables  # noqa: E402
from attncc.bench.benchmark import checked, random_inputs  # noqa: E402
from attncc.bench.implementations import attention, backward  # noqa: E402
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


@pytest.mark.parametrize(("form", "repeats"), [(tables.BY_BATCH, 1), (tables.NESTED, 2)])
@pytest.mark.parametrize("gradients", [False, True])
def test_documents_from_tables(target, form, repeats, gradients):
    """The lengths use one, two and three levels of the pyramid."""
    for length in (5000, 70_001, 600_000):
        sizes = ("bf16", 2, 2, length, length, 64)
        case = tables.EqualDocuments(*sizes, causal=True, backward=gradients, form=form, length=300, repeats=repeats)
        inputs = random_inputs(case, "cuda")
        ours = (backward if gradients else attention)(case, inputs, target)
        assert checked(ours, tables.DocumentCheck(case, inputs | ours.saved)).problem is None
