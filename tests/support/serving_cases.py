"""Batches as an inference server sends them: packed queries of mixed counts, over a paged cache of mixed lengths."""

from dataclasses import replace

import numpy as np
from bounds_cases import floats, mask_mod, spoiled
from cache_cases import quantise
from option_cases import plain_case, score_mod

DECODES = [1, 1, 1, 1], [1500, 3, 130, 700]
MIXED = [1, 45, 0, 4, 1], [1100, 300, 50, 600, 0]  # a decode, a prefill chunk, an idle slot, speculated tokens


def served(lengths, page=16, heads=(8, 2), head=64, dtype="bf16", cache=None, spare=0, **options):
    """`spare` tokens of padding follow the queries. They, and the cache past each length, hold NaN."""
    (queries, keys), rng = lengths, np.random.default_rng(3)
    used = [-(-n // page) for n in keys]
    pool, offsets = (sum(used) + 1, heads[1], page, head), [0, *np.cumsum(queries).tolist()]
    options = {"causal": True, "align": "bottom_right", "cu_seq_len_q": offsets, "seq_len_kv": keys} | options
    tensors = {name: options.pop(name) for name in list(options) if isinstance(options[name], np.ndarray)}
    case = plain_case((offsets[-1] + spare, heads[0], head), pool, pool, dtype, **options)
    for name, x in tensors.items():
        case.add(name, x)
    for name in "kv" if cache else ():
        quantise(case, name, cache, len(keys))
    table, order = np.full((len(keys), max(used) + 1), -1, np.int32), rng.permutation(pool[0])
    for b, pages in enumerate(np.split(order, np.cumsum(used))[:-1]):
        table[b, : len(pages)] = pages
        if keys[b] % page and cache != "i8":
            case.arrays["k"][pages[-1], :, keys[b] % page :] = case.arrays["v"][pages[-1], :, keys[b] % page :] = np.nan
    case.arrays["q"][offsets[-1] :] = np.nan
    case.add("page_table_k", table)
    case.add("page_table_v", table)
    return case


BATCHES = {
    "decodes": lambda: served(DECODES, spare=3),
    "mixed": lambda: served(MIXED, spare=40, head=128),
    "odd group, pages of 1": lambda: served(MIXED, page=1, heads=(5, 1), head=96, spare=20),
    "no group, large pages": lambda: served(MIXED, page=256, heads=(2, 2), spare=20),
    "window and sinks": lambda: served(MIXED, window=(5, 0), sinks=floats(8), spare=20),
    "long window, pages of 24": lambda: served(MIXED, page=24, window=(900, 0), softcap=20.0, spare=20),
    "ALiBi, a scale by head": lambda: served(
        MIXED, alibi=True, score_mod=score_mod("s * capture0[h]"), capture0=floats(8), spare=20
    ),
    "a window by head": lambda: served(MIXED, mask_mod=mask_mod("j >= h * 100"), spare=20),
    "a sparse mask by head": lambda: served(MIXED, mask_mod=mask_mod("(j // 128 + h // 2) % 3 != 0"), spare=20),
    "bias": lambda: served(MIXED, bias=floats(1, 8, 45, 1120), spare=20),
    "dropout": lambda: served(MIXED, dropout=0.25, seed=7, spare=20),
    "deterministic": lambda: served(MIXED, deterministic=True, spare=20),
    "short cache": lambda: served(([1] * 70, [37] * 70), heads=(4, 1)),
    "wide heads": lambda: served(MIXED, heads=(2, 1), head=256, spare=20),
    "f32": lambda: served(MIXED, dtype="f32", heads=(4, 1), spare=20),
    "fp8 cache": lambda: served(MIXED, cache="f8e4m3", head=128, spare=20),
    "int8 cache, pages of 3": lambda: served(MIXED, cache="i8", page=3, head=96, dtype="f16", spare=20),
    "fp8 throughout": lambda: served(DECODES, dtype="f8e4m3", out_dtype="bf16"),
}


# What is changed in a batch of MIXED, and the sequences whose rows must then be NaN.
BAD_BATCHES = {
    "a page past the pool": ("page_table_v", (0, 60), 10**6, [0]),
    "a negative page": ("page_table_k", (3, 0), -2, [3]),
    "a length past the table": ("seq_len_kv", 1, 10**6, [1]),
    "offsets that fall": ("cu_seq_len_q", 2, 0, range(5)),
    "offsets that start late": ("cu_seq_len_q", 0, 1, range(5)),
}


def assert_batch_fails(name, run):
    """`run` takes a case, and gives its outputs. The other sequences stay right."""
    case, (*change, concerned) = served(MIXED), BAD_BATCHES[name]
    good, bad = (run(x)["o"].astype(np.float32) for x in (case, spoiled(case, *change)))
    good[np.isin(np.repeat(range(5), MIXED[0]), concerned)] = np.nan
    np.testing.assert_allclose(bad, good, atol=2**-6)  # a bad length changes how the others are split


def assert_decoding_repeats_prefill(attention, **options):
    """With deterministic=True, a token has the same bits in a prefill chunk as alone in a step with other requests."""
    chunk = served(([40, 1], [1100, 700]), deterministic=True, **options)
    step = replace(
        chunk,
        arrays=chunk.arrays | {"q": chunk.arrays["q"][[25, 40]], "cu_seq_len_q": np.int32([0, 1, 2])},
        shapes=chunk.shapes | {"q": (2, *chunk.shapes["q"][1:])},
    )
    step.arrays["seq_len_kv"] = np.int32([1086, 9])
    assert attention(chunk)["o"][25].tobytes() == attention(step)["o"][0].tobytes()
