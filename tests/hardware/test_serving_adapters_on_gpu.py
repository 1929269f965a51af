"""`attncc.flash_attn_interface` and the continuous-batching example on a real NVIDIA GPU, under CUDA graphs."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

from flash_attn_3_cases import appending_call, check_cache, check_varlen, sglang_mla_call, vllm_call  # noqa: E402
from flash_attn_cases import Draw  # noqa: E402

from attncc.flash_attn_interface import flash_attn_varlen_func, flash_attn_with_kvcache  # noqa: E402


def replay_of(function, given):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a wait for the device would fail here
        results = function(**given, return_softmax_lse=True)
    return lambda: graph.replay() or results


@pytest.mark.parametrize("options", [{}, {"cache_type": torch.float8_e4m3fn}, {"attention_chunk": 256}], ids=str)
def test_one_graph_serves_other_batches_from_vllm(options):
    draw = Draw("cuda", torch.bfloat16, (8, 2), 128)
    given, other = (
        vllm_call(draw, queries, keys, pages=64, s_aux=torch.linspace(-1, 2, 8).cuda(), **options)
        for queries, keys in [([1, 4, 0, 195], [1000, 17, 0, 600]), ([130, 1, 68, 1], [130, 777, 1024, 1])]
    )
    check_varlen(given)  # which compiles
    replay = replay_of(flash_attn_varlen_func, given)
    for name in ("q", "k", "v", "cu_seqlens_q", "seqused_k", "block_table"):
        given[name].copy_(other[name])
    check_varlen(given, replay)


@pytest.mark.parametrize("stored", ["v, k", "apart"])
@pytest.mark.filterwarnings("ignore:qv was given")
def test_mla_from_sglang(stored):
    draw = Draw("cuda", torch.bfloat16, (16, 1), 64)
    given = sglang_mla_call(draw, [1, 2, 1], [500, 40, 1000], 512, page_size=64, pages=16, stored=stored)
    check_cache(given)
    replay = replay_of(flash_attn_with_kvcache, given)
    given["cache_seqlens"] -= 7
    check_cache(given, replay)


def test_appending_packed_keys():
    given = appending_call(Draw("cuda", torch.bfloat16, (8, 2), 128), [0, 30, 15], [5, 1, 4], [5, 1, 4], causal=True)
    check_cache(given)
    replay = replay_of(flash_attn_with_kvcache, given)
    given["cache_seqlens"] += given["cu_seqlens_k_new"].diff()
    check_cache(given, replay)


def test_the_continuous_batching_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/continuous_batching.py"))["main"]()
    assert "on cuda" in capsys.readouterr().out
