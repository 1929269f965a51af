"""Memory over many calls, and at ten times the length: `python benchmarks/memory.py`. It needs Linux.

Each case runs in a fresh process on the CPU, and is measured by that process's resident memory.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import attncc

CALLS, LENGTH, HEAD_SIZE = 100_000, 2_000, 16
RNG = np.random.default_rng(0)


def resident_mib(field: str = "VmRSS") -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def check_last_row(out: Any, q: Any, k: Any, v: Any, visible: slice = slice(None)) -> None:
    weights = np.exp(k[0, 0, visible].astype(float) @ q[0, 0, -1] / HEAD_SIZE**0.5)
    np.testing.assert_allclose(out[0, 0, -1], weights @ v[0, 0, visible] / weights.sum(), atol=1e-5)


def many_calls(case: str) -> str:
    q, k, v = RNG.standard_normal((3, 1, 1, 500, HEAD_SIZE), np.float32)
    graph = attncc.Graph(io_dtype="f32")
    tensors = (graph.tensor(name, (1, 1, "Sq" if name == "q" else "Skv", HEAD_SIZE)) for name in "qkv")
    graph.output(graph.sdpa(*tensors).o, "o")
    kernel = attncc.compile(graph, lazy=True)
    call: Callable[..., Any] = (lambda **x: kernel(**x)["o"]) if "kernel" in case else attncc.attention
    readings = []
    for n in range(CALLS):
        queries, keys = (1 + n // 499 % 8, 1 + n % 499) if "new" in case else (4, 50)
        given = {"q": q[:, :, :queries], "k": k[:, :, :keys], "v": v[:, :, :keys]}
        out = call(**given)
        if n % (CALLS // 10) == CALLS // 10 - 1:
            check_last_row(out, *given.values())
            readings.append(resident_mib())
    return f"{readings[0]:.1f} MiB after {CALLS // 10} calls, {readings[-1]:.1f} after {CALLS}"


def peak_mib(case: str, length: int) -> float:
    """Of the arrays and of all that a warm call takes."""

    def run() -> None:
        q, k, v = RNG.standard_normal((3, 1, 4, length, HEAD_SIZE), np.float32)
        document = attncc.capture(np.arange(length) // 500)
        options: Any = (
            {"mask_mod": lambda b, h, i, j: document[i] == document[j]} if "mod" in case else {"causal": True}
        )
        out, lse = attncc.attention(q, k, v, return_lse=True, **options)
        check_last_row(out, q, k, v, slice(-500 if "mod" in case else None, None))
        if "backward" in case:
            gradients = attncc.attention_backward(np.ones_like(out), q, k, v, out, lse, **options)
            np.testing.assert_allclose(gradients.dv.sum(2, float), length, rtol=1e-4)  # each row's weights sum to 1

    run()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_mib()
    run()
    return resident_mib("VmHWM") - before


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in ("attention, same sizes", "attention, new sizes", "kernel, new sizes"):
            print(f"{case}: {pool.apply(many_calls, (case,))}", flush=True)
        for case in ("causal", "causal with backward", "document mod with backward"):
            short, long = (pool.apply(peak_mib, (case, length)) for length in (LENGTH, 10 * LENGTH))
            print(f"{case}: {short:.1f} MiB at S={LENGTH}, {long:.1f} at ten times that, ratio {long / short:.1f}")
