"""Backwards with heads above 256, which no GPU holds as it does smaller ones."""

import numpy as np
from backward_cases import backward_of, plain_case
from option_cases import plain_case as forward_case


def shapes(d_qk, d_v, queries=70, keys=90, heads=(1, 1)):
    return (1, heads[0], queries, d_qk), (1, heads[1], keys, d_qk), (1, heads[1], keys, d_v)


def packed():
    offsets = {"cu_seq_len_q": [0, 5, 5, 75], "cu_seq_len_kv": [0, 20, 30, 100]}
    sinks = {"sinks": np.array([0.5, 3], np.float32)}
    return plain_case((75, 2, 320), (100, 1, 320), (100, 1, 256), "f16", None, True, sinks, window=(40, 3), **offsets)


def paged():
    tables = {f"page_table_{name}": [[2, 0, 1], [1, 3, 0]] for name in "kv"}
    return plain_case(
        (2, 1, 9, 64), (4, 1, 16, 64), (4, 1, 16, 512), "bf16", seq_len_q=[9, 3], seq_len_kv=[40, 17], **tables
    )


def learned():
    bias = np.random.default_rng(0).standard_normal((40, 40), np.float32)
    return plain_case(*shapes(576, 512, 40, 40), "bf16", "relative", arrays={"bias": bias})


def huge_scores():
    """The LSE is too large to recover P from, so `renormalise` must find the very scores that the gradients see."""
    case = forward_case(*shapes(384, 32, 40, 40), "bf16", scale=1e7)
    return backward_of(case)


WIDE_HEADS = {
    "512": lambda: plain_case(*shapes(512, 512, heads=(2, 1)), "bf16", causal=True),
    "mla": lambda: plain_case(*shapes(576, 512), "bf16", deterministic=False),
    "576": lambda: plain_case(*shapes(576, 576, 40, 70), "f16", softcap=5.0, dropout=0.2, seed=3, offset=0),
    "odd": lambda: plain_case(*shapes(259, 45, 40, 40), "bf16"),
    "f32": lambda: plain_case(*shapes(288, 272, 20, 20), "f32", causal=True),
    "packed": packed,
    "paged": paged,
    "learned": learned,
    "huge-scores": huge_scores,
}
