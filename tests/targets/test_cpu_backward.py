"""The CPU's backward takes one pass or two, by the number of cores. Both must give the same, right bits."""

import numpy as np
import pytest
from backward_cases import plain_case
from option_cases import score_mod

import attncc
from attncc.runtime import cache

GROUPED = (3, 4, 150, 40), (3, 2, 203, 40), (3, 2, 203, 24)
CASES = {
    "grouped": lambda: plain_case(*GROUPED, causal=True, align="bottom_right", d_lse=True),
    "infinite-past-the-keys": lambda: plain_case(
        *GROUPED, score_mod=score_mod("s - np.log(203 - j) + np.exp2(i / 99)")
    ),
    "listed-tiles": lambda: plain_case(
        *[(1, 6, 600, 16)] * 3, "bf16", mask_mod=lambda b, h, i, j: (i // 100 + j // 150 + h) % 2 == 0
    ),
    "largest-head": lambda: plain_case(*[(2, 3, 70, 256)] * 3, "f16", dropout=0.2, seed=1, softcap=4.0),
    "one-query": lambda: plain_case((6, 2, 1, 72), (6, 1, 130, 72), (6, 1, 130, 72), window=(-1, 70)),
}


def on_cores(monkeypatch, case, cores, target="cpu"):
    """The gradients, over poisoned memory."""
    monkeypatch.setattr("attncc.runtime.iree_launch.processor_count", lambda driver, index: cores)
    monkeypatch.setattr("attncc.frontend.kernel.most_processors", lambda target: cores)
    monkeypatch.setattr(cache, "_memory", type(cache._memory)())  # a loaded binary remembers the number
    graph = case.graph()
    kernel = attncc.compile(graph, target, lazy=True)
    outputs = {name: np.full_like(case.arrays[name[1:]], np.nan) for name in ("dq", "dk", "dv")}
    kernel.execute(case.arrays | outputs, np.full(kernel.workspace_size, 0xFF, np.uint8))
    return outputs


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(1)
def test_the_bits_do_not_depend_on_the_cores(monkeypatch, name):
    """Of 6 heads, 1 core's chains take several each, 3 cores' take one each, and 5 or 64 cores make two passes."""
    case = CASES[name]()
    first, *others = (on_cores(monkeypatch, case, cores) for cores in (1, 3, 5, 64))
    case.assert_right(first)
    assert all(x[output].tobytes() == first[output].tobytes() for x in others for output in first)


@pytest.mark.parametrize("shapes", [((1, 2, 0, 16), (1, 2, 9, 16)), ((1, 2, 9, 16), (1, 2, 0, 16))], ids=str)
def test_no_queries_or_no_keys_give_zeros(shapes):
    q, k = (np.ones(shape, np.float32) for shape in shapes)
    found = attncc.attention_backward(q, q, k, k, *attncc.attention(q, k, k, return_lse=True))
    assert [(x.shape, x.any()) for x in (found.dq, found.dk, found.dv)] == [(x.shape, False) for x in (q, k, k)]
