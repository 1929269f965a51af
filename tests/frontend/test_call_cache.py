"""A cached call is the general path's, bit for bit, and nothing in it is stale."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from backward_cases import plain_case
from runtime_cases import D, Foreign, misaligned, qkv

import attncc
from attncc.accuracy import check
from attncc.frontend import call_cache
from attncc.frontend.attention import _kernel_for, attend, results
from attncc.frontend.backward import gradients
from attncc.frontend.layouts import result_strides
from attncc.runtime import iree_launch


def general(q, k, v, **options):
    """The call cache leaves arrays of other libraries alone."""
    return attncc.attention(q, Foreign(k), v, **options)


def assert_general(q, k, v, **options):
    expected = general(q, k, v, **options)
    for _ in range(2):
        np.testing.assert_array_equal(attncc.attention(q, k, v, **options), expected)
    return expected


@pytest.fixture(autouse=True)
def fresh():
    call_cache.clear_call_cache()


LAYOUTS = [
    lambda x: x,
    lambda x: np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2),
    lambda x: x[::-1, :, ::-1],
    lambda x: np.broadcast_to(x[:1], x.shape),
    lambda x: np.concatenate([x, x], 3)[..., 1 : D + 1],
]


def test_random_sizes_layouts_and_numbers():
    rng = np.random.default_rng(0)
    for _ in range(150):
        batch, queries, keys = map(int, rng.choice([0, 1, 2, 3, 5, 9], 3, p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2]))
        arrays = [LAYOUTS[rng.integers(5) * (rng.random() < 0.3)](x) for x in qkv(batch, 4, 2, queries, keys).values()]
        window = tuple(map(int, rng.choice([-1, 0, 2, 2**40], 2)))
        assert_general(*arrays, scale=rng.normal(), window=window, align="bottom_right")
    assert max(map(len, call_cache._TRACES.values())) == call_cache.MAX_TRACES


def test_growing_lengths_take_the_general_path_only_at_first(monkeypatch):
    cases = [qkv(queries=1, keys=n) for n in range(2, 40)]
    expected = [general(**x, causal=True, scale=n) for n, x in enumerate(cases)]
    for n, x in enumerate(cases):
        np.testing.assert_array_equal(attncc.attention(**x, causal=True, scale=n), expected[n])
        if n == 1:
            monkeypatch.setattr("attncc.frontend.attention.CallInputs", None)


def test_a_recording_still_refuses():
    for keys in (3, 4, 5):
        attncc.attention(**qkv(keys=keys), causal=True, scale=1)
    for change, message in [
        ({"v": qkv(keys=6)["v"]}, "must be Skv"),
        (qkv(kv_heads=3), "must divide"),
        ({"scale": np.nan}, "must be finite"),
        ({"scale": True}, "must be a number"),
        ({"causal": 1.0}, "True or False"),
    ]:
        with pytest.raises(attncc.Error, match=message):
            attncc.attention(**qkv(keys=5) | {"causal": True, "scale": 1} | change)


def test_values_that_change_in_place_are_never_stale():
    scale, seed, lengths = np.array(0.5, np.float32), torch.tensor(1), np.array([7, 3])
    shift, table = np.array(0.0), np.zeros(7, np.float32)
    captured = [attncc.capture(x) for x in (shift, table)]
    options = {"scale": scale, "dropout": 0.25, "seed": seed, "seq_len_kv": lengths}
    options["score_mod"] = lambda s, b, h, i, j: s + captured[1][j] + (j + 1) / captured[0][()]
    seen = set()
    for x, value in [(shift, 4), (scale, 2), (seed, 2), (lengths, 5), (shift, -4), (table, np.arange(7)), (seed, -1)]:
        x[...] = value
        seen.add(assert_general(*qkv().values(), **options).tobytes())
    assert len(seen) == 7
    for shift[...] in (0.0, -0.0):  # the second hides every key
        assert assert_general(*qkv().values(), **options).any() != np.signbit(shift)
    shift[...], lengths[0] = 4, 8
    with pytest.raises(attncc.ArgumentError, match="the length 8"):
        attncc.attention(**qkv(), **options)
    lengths[0], options["seed"] = 7, None
    assert len({attncc.attention(**qkv(), **options).tobytes() for _ in range(5)}) == 5


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_that_loses_its_memory_is_refused():
    tensors = {name: torch.tensor(x) for name, x in qkv().items()}
    attncc.attention(**tensors, causal=True, scale=1)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(attncc.Error, match="no memory"):
        attend(*tensors.values(), {"causal": True, "scale": 1})
    tensors["k"].untyped_storage().resize_(0)
    with pytest.raises(attncc.Error, match="k has no memory"):
        attncc.attention(**tensors, causal=True, scale=1)


@pytest.mark.parametrize(
    "store",
    [
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: x[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1],
        np.asfortranarray,
        misaligned,
    ],
    ids=["other byte order", "read-only", "negative strides", "Fortran order", "unaligned"],
)
def test_arrays_as_people_store_them(store):
    expected = general(**qkv(), causal=True, scale=1)
    for _ in range(2):
        found = attncc.attention(*map(store, qkv().values()), causal=True, scale=1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


def test_results_lie_as_an_adapter_asks():
    case = plain_case((2, 2, 40, 16), (2, 2, 56, 16), (2, 2, 56, 16), causal=True)
    d_out, q, k, v, out, lse = (torch.from_numpy(case.arrays[name]) for name in ("d_o", "q", "k", "v", "o", "lse"))
    q = q.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    for layout in ("bshd", "inputs") * 2:
        found = gradients(d_out, q, k, v, out, lse, None, {"causal": True}, None, layout)
        case.assert_right({name: x.numpy() for name, x in found.items()})
        for x, like in zip(found.values(), (q, k, v), strict=True):
            assert x.transpose(1, 2).is_contiguous() if layout == "bshd" else x.stride() == like.stride()
    for k in (qkv()["k"], Foreign(qkv()["k"])) * 2:
        out = attend(qkv()["q"], k, qkv()["v"], {"causal": True, "scale": 1}, "bshd")
        assert out.swapaxes(1, 2).flags.c_contiguous and np.array_equal(out, general(**qkv(), causal=True, scale=1))
    assert result_strides("inputs", (2, 3, 4, 5), (5, 0, 10, 1)) == (5, 40, 10, 1)


def test_an_adapter_may_ask_for_the_maximum():
    g = attncc.Graph(io_dtype="f32")
    g.output(g.sdpa(*(g.tensor(name, x.shape) for name, x in qkv().items())).max, "max")
    assert check(g, qkv(), results(*qkv().values(), {}, frozenset(["max"])))["max"].passes


def test_a_batch_of_one_shares_the_kernel_of_a_block_mask():
    limit = attncc.capture(np.array([2, 5, 7]))
    counts = set()
    for batch, built_for in ((1, 1), (3, 3), (3, 1), (2, 2)):
        mask = attncc.block_mask(lambda b, h, i, j: j < limit[b], built_for, None, 5, 7)
        q, k, v = qkv(batch).values()
        weights = np.exp(q @ k.repeat(2, 1).swapaxes(2, 3)) * (np.arange(7) < limit.array[:batch, None, None, None])
        expected = weights / weights.sum(3, keepdims=True) @ v.repeat(2, 1)
        np.testing.assert_allclose(attncc.attention(q, k, v, block_mask=mask, scale=1), expected, atol=1e-5)
        counts.add(_kernel_for.cache_info().misses)
    assert len(counts) == 1


def test_small_calls_have_the_same_bits_on_the_callers_thread(monkeypatch):
    inputs, found = qkv(3, 4, 2, 9, 9), []
    for limit in (0, 2**40):
        monkeypatch.setattr(iree_launch, "INLINE_WORK", limit)
        call_cache.clear_call_cache()
        attncc.attention(**inputs, causal=True, scale=1)
        found.append(attncc.attention(**inputs, causal=True, scale=1))
    np.testing.assert_array_equal(*found)


def test_threads_share_the_tables_while_those_fill_and_empty(monkeypatch):
    monkeypatch.setattr(call_cache, "MAX_CALLS", 5)
    cases = [qkv(batch, keys=keys) for batch in (1, 2) for keys in range(1, 9)]
    expected, interval = [general(**x, causal=True, scale=1) for x in cases], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda x: attncc.attention(**x, causal=True, scale=1), cases * 100))
    finally:
        sys.setswitchinterval(interval)
    assert all(map(np.array_equal, found, expected * 100))


def test_ever_new_calls_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(call_cache, "MAX_CALLS", 20)
    cases, counts = [qkv(keys=keys) for keys in range(2, 52)], []
    for turn in range(3):
        for n in range(2000):
            attncc.attention(**cases[n % 50], causal=True, scale=turn + n / 2000)
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[2] - counts[1] < 2000  # under one block a call, though the cache of imported buffers still fills


def test_a_child_that_is_forked_beside_a_busy_thread_runs():
    script = """
import os, sys, threading, numpy as np, attncc, runtime_cases as cases
calls = [lambda x=cases.qkv(n, keys=60): attncc.attention(**x, causal=True, scale=1) for n in (2, 200)]
expected, stop = [call() for call in calls], threading.Event()
def work():
    while not stop.is_set():
        calls[0](), calls[1]()
(thread := threading.Thread(target=work)).start()
for _ in range(5):
    if os.fork() == 0:
        os._exit(0 if all(np.array_equal(call(), x) for call, x in zip(calls * 2, expected * 2)) else 1)
    if os.wait()[1]:
        os._exit(1)
stop.set()
"""
    command, environment = [sys.executable, "-W", "ignore", "-c", script], os.environ | {"ATTNCC_NUM_THREADS": "2"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1] / "support", env=environment, timeout=120, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
