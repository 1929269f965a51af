"""`attncc.append_kv` on a real GPU."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

from append_cases import BAD_INDICES, CACHES, KINDS, Kind, as_torch, check, check_bad_index, draw  # noqa: E402

import attncc  # noqa: E402


@pytest.mark.parametrize("name", KINDS)
def test_drawn_calls(name):
    for seed in range(4):
        given = as_torch(draw(KINDS[name], seed, batch=70 if seed == 3 else None), "cuda")
        check(given, lambda given=given: attncc.append_kv(**given))


@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_spares_other_sequences(name):
    def run(given):
        on_gpu = as_torch(given, "cuda")
        results = attncc.append_kv(**on_gpu)
        for cache in filter(lambda name: given[name] is not None, CACHES):
            bits = on_gpu[cache].view(getattr(torch, f"int{8 * given[cache].itemsize}")).cpu().numpy()
            given[cache].view(bits.dtype)[...] = bits
        return results

    check_bad_index(name, run)


def test_a_graph_follows_the_lengths():
    kind = Kind(heads=(64, 8), size=128, v_size=128, pairs=64, q="padded", cache="f8e4m3", descale="tensor")
    given, graph = as_torch(draw(kind, batch=9), "cuda"), torch.cuda.CUDAGraph()
    given["cache_seqlens"].zero_()
    attncc.append_kv(**given)
    with torch.cuda.graph(graph):  # a wait for the device would fail here
        results = attncc.append_kv(**given)
    for _ in range(3):
        given["k"].normal_()
        check(given, lambda: graph.replay() or results)
        given["cache_seqlens"].copy_(results[1])
