"""Warm calls on CUDA tensors: streams, graphs, threads and changing lengths, against PyTorch in f64."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from xetla_cases import require

import attncc
from attncc.frontend.attention import attend
from attncc.runtime.cuda_driver import open_device

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def device():
    require("cuda")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    torch.manual_seed(0)


def qkv(keys, queries=3):
    return [torch.randn(2, n, 4, 64, device="cuda").bfloat16().transpose(1, 2) for n in (queries, keys, keys)]


def assert_right(out, q, k, v):
    expected = torch.softmax(q.double() @ k.double().mT / 8, -1) @ v.double()
    torch.testing.assert_close(out.double(), expected, atol=2**-6, rtol=2**-7)  # weights and results round to bf16


def test_lengths_grow_across_classes_without_a_synchronisation():
    cases = [qkv(keys) for keys in (*range(1, 6), *range(509, 517), 2000)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [attend(*case, {}, "bshd") for case in cases * 2]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for out, case in zip(found, cases * 2, strict=True):
        assert out.transpose(1, 2).is_contiguous()
        assert_right(out, *case)


def test_a_graph_captures_known_and_new_lengths():
    attncc.attention(*qkv(100))
    cases, graph = [qkv(keys) for keys in (100, 101, 102, 102)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = [attncc.attention(*case) for case in cases]
    for _ in range(2):
        for case in cases:
            case[0].normal_()
        graph.replay()
        for out, case in zip(found, cases, strict=True):
            assert_right(out, *case)


def test_new_threads_launch_on_their_own_streams():
    def work(case):
        with torch.cuda.stream(torch.cuda.Stream()):
            q = torch.zeros_like(case[0])
            torch.cuda._sleep(2_000_000)  # a launch on any other stream would read zeros
            return attncc.attention(q.copy_(case[0]), *case[1:])

    cases = [qkv(keys) for keys in range(20, 28)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        bare = list(pool.map(lambda case: attncc.attention(*case), cases * 20))  # no context is current at first
        on_streams = list(pool.map(work, cases * 3))
    torch.cuda.synchronize()
    for out, case in zip(bare + on_streams, cases * 23, strict=True):
        assert_right(out, *case)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_replays_into_out(compiled):
    def step(q, k, v, out):
        return attncc.attention(q, k, v, out=out)

    step = torch.compile(step, fullgraph=True) if compiled else step
    case, graph = qkv(100), torch.cuda.CUDAGraph()
    out = torch.empty_like(case[0])
    step(*case, out)
    with torch.cuda.graph(graph):
        assert step(*case, out) is out
    for _ in range(2):
        case[0].normal_()
        graph.replay()
        assert_right(out, *case)


def test_after_a_warm_up_a_graph_captures_lengths_that_no_call_has_had(caplog):
    attncc.warm_up(*qkv(2), scale=1 / 8)
    caplog.set_level("INFO", "attncc")
    caplog.clear()
    device, graph = open_device(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    cases = [qkv(keys, queries) for keys in (1, 600) for queries in (1, 20, 300)]
    loaded = len(device._functions)
    with torch.cuda.graph(graph):
        found = [attncc.attention(*case, scale=1 / 8) for case in cases]
    graph.replay()
    for out, case in zip(found, cases, strict=True):
        assert_right(out, *case)
    assert not caplog.records and len(device._functions) == loaded
