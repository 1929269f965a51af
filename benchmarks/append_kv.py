"""How fast `append_kv` moves memory on an NVIDIA GPU, beside PyTorch's copy: `python benchmarks/append_kv.py`.

Tokens have 64 query and 8 KV heads of 128 in bf16, and go to scattered pages of 16. Calls are timed in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import attncc

HEADS, KV_HEADS, SIZE, PAGE = 64, 8, 128, 16
BATCHES = ((64, 1), (4, 2048), (16, 4096))  # sequences, and new tokens in each
FORMS: dict[str, tuple[torch.dtype, bool | None]] = {  # the cache's type, and whether RoPE is interleaved, if any
    "copy": (torch.bfloat16, None),
    "fp8": (torch.float8_e4m3fn, None),
    "int8": (torch.int8, None),
    "RoPE": (torch.bfloat16, False),
    "interleaved RoPE": (torch.bfloat16, True),
    "RoPE, fp8": (torch.float8_e4m3fn, False),
}


def microseconds(call: Callable[[], object], calls: int = 20) -> float:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(calls):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(5):
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return float(sorted(times)[2])


def arguments(batch: int, new: int, dtype: torch.dtype, interleaved: bool | None) -> dict[str, Any]:
    tokens, entries = batch * new, -(-new // PAGE)
    k, v, q = (torch.randn(tokens, n, SIZE, dtype=torch.bfloat16) for n in (KV_HEADS, KV_HEADS, HEADS))
    k_cache, v_cache = torch.empty(2, batch * entries, PAGE, KV_HEADS, SIZE, dtype=dtype).transpose(2, 3)
    offsets, table = torch.arange(batch + 1).int() * new, torch.randperm(batch * entries).int().view(batch, -1)
    given: dict[str, Any] = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "page_table": table}
    given |= {"cache_seqlens": torch.zeros(batch).int(), "cu_seq_len_kv": offsets}
    if dtype.itemsize == 1:
        given |= dict.fromkeys(("descale_k", "descale_v"), torch.ones(batch, KV_HEADS))
    if interleaved is not None:
        given |= dict.fromkeys(("rotary_cos", "rotary_sin"), torch.rand(new, SIZE // 2, dtype=torch.bfloat16))
        given |= {"q": q, "cu_seq_len_q": offsets, "rotary_interleaved": interleaved}
    return given


def main() -> None:
    torch.set_default_device("cuda")
    print(f"{'tokens':>12} {'form':>18} {'µs':>8} {'TB/s':>6} {'a copy of as many bytes, µs':>28}")
    for batch, new in BATCHES:
        for name, (dtype, interleaved) in FORMS.items():
            given = arguments(batch, new, dtype, interleaved)
            moved = 2 * given["k"].numel() * (2 + dtype.itemsize) + (2 * given["q"].nbytes if "q" in given else 0)
            source, copy = torch.empty(2, moved // 2, dtype=torch.uint8)
            ours, theirs = microseconds(partial(attncc.append_kv, **given)), microseconds(partial(copy.copy_, source))
            print(f"{f'{batch} x {new}':>12} {name:>18} {ours:8.1f} {moved / ours / 1e6:6.2f} {theirs:28.1f}")


if __name__ == "__main__":
    main()
