"""`attncc.flash_attn` on a real NVIDIA GPU."""

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

from flash_attn_cases import Draw, cache_arguments, check_cache, check_padded, check_varlen  # noqa: E402

from attncc.flash_attn import flash_attn_with_kvcache  # noqa: E402

STORAGE = {
    "rows": {},
    "chosen rows": {"rows": [4, 0, 2]},
    "blocks": {"block_size": 256},
    "left padding": {"leftpad": [0, 3, 333], "rows": [3, 1, 4], "softcap": 2.0, "alibi": "per head"},
}


def draw(heads=(8, 2)):
    return Draw("cuda", torch.bfloat16, heads, 128)


@pytest.mark.parametrize(("queries", "keys", "form"), [(300, 200, "kvpacked_"), (260, 260, "qkvpacked_")])
def test_padded(queries, keys, form):
    check_padded(draw((4, 4) if form == "qkvpacked_" else (4, 2)), queries, keys, form, window_size=(90, 0))


@pytest.mark.parametrize("options", [{"softcap": 2.0, "alibi": "per sequence"}, {"block_size": 256}], ids=str)
def test_packed(options):
    check_varlen(draw((4, 2)), [130, 0, 17, 200], [300, 4, 6, 200], causal=True, **options)


@pytest.mark.parametrize("storage", STORAGE)
def test_a_captured_step_of_decoding_follows_its_inputs(storage):
    values = draw()
    given = cache_arguments(values, [0, 700, 1000], 1, 1, 1024, rotary=64, causal=True, **STORAGE[storage])
    check_cache(given)  # which compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a wait for the device would fail here
        results = flash_attn_with_kvcache(**given, return_softmax_lse=True)
    for _ in range(3):
        given["cache_seqlens"] += 1
        for name in "qkv":
            given[name].copy_(values.values(*given[name].shape[:-1]))
        check_cache(given, lambda: graph.replay() or results)
