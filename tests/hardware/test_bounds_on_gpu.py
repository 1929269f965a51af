"""Indices out of range and keys outside every window, with arrays that the host cannot read."""

import numpy as np
import pytest
from bounds_cases import (
    BAD_READS,
    BAD_SEQUENCES,
    GOOD_READS,
    WINDOWS,
    assert_bad_options_fail,
    assert_nan_in,
    assert_sequences_fail,
    windowed,
)
from fuzz.memory import on_device

import attncc
from attncc.testing.reference import as_numpy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

from flash_attn_cases import BAD_CACHES, assert_only_its_sequence_fails  # noqa: E402


def run(case, target):
    """Into outputs of ones, so that a row which nothing writes shows."""
    kernel = attncc.compile(case.graph(), target, lazy=True)
    inputs = {name: on_device(x) for name, x in case.arrays.items()}
    outputs = {name: torch.ones_like(x) for name, x in kernel(**inputs).items()}
    kernel.execute(inputs | outputs)
    return {name: as_numpy(name, x) for name, x in outputs.items()}


@pytest.mark.parametrize("name", BAD_READS)
def test_a_bad_read_gives_nan_rows(target, name):
    case, rows = BAD_READS[name]()
    assert_nan_in(rows, run(case, target))
    found = case.attention({name: on_device(x) for name, x in case.arrays.items()}, target=target)
    assert_nan_in(rows, {name: as_numpy(name, x) for name, x in found.items()})


@pytest.mark.parametrize("name", GOOD_READS)
def test_a_read_that_reaches_no_result_does_not_count(target, name):
    case = GOOD_READS[name]()
    case.assert_right(run(case, target))


@pytest.mark.parametrize("name", BAD_SEQUENCES)
@pytest.mark.parametrize(("backward", "longest"), [(False, 90), (False, 2000), (True, 90)])
def test_a_sequence_out_of_range_gives_nan(target, name, backward, longest):
    assert_sequences_fail(name, lambda case: run(case, target), backward, longest)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("storage", ["plain", "padded", "packed", 32, 3])
@pytest.mark.parametrize(("dtype", "backward"), [("bf16", False), ("f8e4m3", False), ("f16", True)])
def test_keys_outside_every_window_may_hold_nan(target, window, storage, dtype, backward):
    case, garbage = windowed(window, storage, dtype, backward)
    case.assert_right(run(garbage, target))


def test_a_block_changes_its_tensor_maps_between_sequences(target):
    """Many more programs than multiprocessors, whose windows hold from 1 to 139 keys."""
    rng = np.random.default_rng(0)
    queries, keys = (on_device(rng.integers(1, most, 600, np.int32)) for most in (100, 400))
    q, k, v = (torch.randn(600, 2, rows, 64, dtype=torch.float16, device="cuda") for rows in (100, 400, 400))
    options = {"seq_len_q": queries, "seq_len_kv": keys, "window": (40, 0), "align": "bottom_right", "target": target}
    j = torch.arange(400, device="cuda")
    unseen = ((j < (keys - queries - 40)[:, None]) | (j >= keys[:, None]))[:, None, :, None]
    i = torch.arange(100, device="cuda")[:, None]
    ahead = j - i - (keys - queries)[:, None, None]
    visible = (ahead <= 0) & (ahead >= -40) & (i < queries[:, None, None])
    scores = (q.float() @ k.float().mT / 8).masked_fill(~visible[:, None], -np.inf)
    expected = scores.softmax(-1).nan_to_num() @ v.float()
    for _ in range(20):
        found = attncc.attention(q, k.masked_fill(unseen, np.nan), v.masked_fill(unseen, np.nan), **options)
        torch.testing.assert_close(found.float(), expected, atol=4e-3, rtol=2e-3)


@pytest.mark.parametrize("name", BAD_CACHES)
def test_a_bad_place_in_a_cache_gives_nan_and_writes_nothing(name):
    assert_only_its_sequence_fails(name, "cuda", torch.float16)


@pytest.mark.parametrize("backward", [False, True])
def test_a_bad_option_gives_nan_rows(target, backward):
    assert_bad_options_fail(lambda case: run(case, target), backward)
