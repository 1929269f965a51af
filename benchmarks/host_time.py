"""What a warm call costs the host, beside PyTorch's SDPA in the same run: `python benchmarks/host_time.py`.

It uses CUDA if there is a device, and otherwise the CPU, where the tiny kernels' own time is included. With the
argument `warm` it only compiles and checks.
"""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import attncc
from attncc.torch import scaled_dot_product_attention as attncc_sdpa

ON_GPU = torch.cuda.is_available()
CALLS, ROUNDS = 100, 21  # few enough calls at once that CUDA's queue never fills
Call = Callable[[], Tensor]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda" if ON_GPU else "cpu", dtype=torch.bfloat16 if ON_GPU else torch.float32)


def wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def microseconds(call: Callable[[], object], calls: int = CALLS, until_done: bool = False) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if until_done:
        wait()
    return (time.perf_counter() - start) / calls * 1e6


def cases(sdpa: Callable[..., Tensor]) -> dict[str, Call]:
    torch.manual_seed(0)
    q, k, v, d_out = (randn(1, 4, 16, 64) for _ in range(4))
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    # As in generation: one query, strided views, and a length that grows. Each of a step's layers sees the same one.
    query, caches = randn(1, 1, 4, 64).transpose(1, 2), [randn(2, 1, 4, room, 64) for room in range(66, 106)]
    steps = [(cache[0, :, :, :n], cache[1, :, :, :n]) for cache in caches for n in range(2, 66)]
    fresh, layers = itertools.cycle(steps), itertools.cycle([step for step in steps for _ in range(8)])
    return {
        "same sizes": lambda: sdpa(q, k, v),
        "same sizes, causal": lambda: sdpa(q, k, v, is_causal=True),
        "new sizes on every 8th call": lambda: sdpa(query, *next(layers)),
        "new sizes on every call": lambda: sdpa(query, *next(fresh)),
        "forward and backward": lambda: torch.autograd.grad(sdpa(*leaves, is_causal=True), leaves, d_out)[0],
    }


def plain_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    result: Tensor = attncc.attention(q, k, v, causal=is_causal)
    return result


def compare_calls(rounds: int) -> None:
    print(f"{'host microseconds a call':32}{'SDPA':>8}{'attncc.torch':>14}{'ratio':>7}{'attncc.attention':>18}")
    theirs, ours, plain = (cases(sdpa) for sdpa in (pytorch_sdpa, attncc_sdpa, plain_attention))
    for name in theirs:
        calls = [theirs[name], ours[name]] + ([] if "backward" in name else [plain[name]])
        # cuDNN builds a plan for each new length, which would flatter us.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if "new" in name else nullcontext():
            for _ in range(3):
                expected, *found = (call() for call in calls)
                for result in found:
                    torch.testing.assert_close(result, expected, atol=3e-2 if ON_GPU else 1e-5, rtol=2e-2)
            times = [[microseconds(call) for call in calls] for _ in range(rounds)]
        baseline, adapter, *bare = (statistics.median(column) for column in zip(*times, strict=True))
        print(f"{name:32}{baseline:8.1f}{adapter:14.1f}{adapter / baseline:7.2f}" + "".join(f"{x:18.1f}" for x in bare))


def compare_with_kernel_time(rounds: int) -> None:
    """A CUDA graph of the same calls takes the kernels' time alone."""
    q, k, v = (randn(4, 16, 4096, 128) for _ in range(3))
    call, calls, graph = partial(attncc.attention, q, k, v, causal=True), 20, torch.cuda.CUDAGraph()
    torch.testing.assert_close(call(), pytorch_sdpa(q, k, v, is_causal=True), atol=3e-2, rtol=2e-2)
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    times = [(microseconds(call, calls, True), microseconds(graph.replay, 1, True) / calls) for _ in range(rounds)]
    wall, kernel = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"S=4096 in a loop: {wall:.1f} microseconds a call, {kernel:.1f} in its kernels, ratio {wall / kernel:.3f}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if ON_GPU else "CPU", "with PyTorch", torch.__version__)
    compare_calls(rounds := 1 if sys.argv[1:] == ["warm"] else ROUNDS)
    if ON_GPU:
        compare_with_kernel_time(rounds)
