"""Masks that read tables."""

import numpy as np
from backward_cases import backward_of
from bounds_cases import mask_mod, stored
from option_cases import plain_case

SAME = "document[i] == document[j]"


def tables(length, batch=2, heads=4):
    """Documents of 20 to 200 tokens, which differ between sequences."""
    rng = np.random.default_rng(0)
    ids = np.stack([np.repeat(np.arange(length), rng.integers(20, 200, length))[:length] for _ in range(batch)])
    at, count = np.arange(length), ids.max() + 1
    return {
        "document": ids[0].astype(np.int32),
        "document_of": ids.astype(np.int32),
        "document_hashed": rng.integers(-(2**63), 2**63 - 1, count)[ids[0]],
        "document_shuffled": rng.permutation(count)[ids[0]].astype(np.int32),
        "table_group": rng.integers(0, count // 2, count).astype(np.int32),
        "table_start": np.searchsorted(ids[0], ids[0]),
        "table_stop": np.searchsorted(ids[0], ids[0], "right").astype(np.int32),
        "table_prefix": rng.integers(1, 150, batch).astype(np.int32),
        "table_real": (at + 100 * np.arange(batch)[:, None]) % 700 < 150,
        "table_time": np.cumsum(rng.integers(0, 9, length)) + 2**40,
        "table_wild": np.where(at < length // 2, at + (2**63 - 1 - length), at + -(2**63)),
        "table_reach": (at + 70 * np.arange(heads)[:, None]).astype(np.int32),
        "table_f32": np.where((ids[0] == 5) & (at % 2 == 0), -0.0, ids[0] - 5).astype(np.float32),
        "table_f64": np.cumsum(rng.uniform(0, 1e-6, length)) + 1e6,
        "table_f16": np.where(at % 500 == 3, np.array([np.nan, np.inf, -np.inf])[at % 3], at / 7 - 20).astype(
            np.float16
        ),
        "table_bytes": (ids[0] * 50 % 256).astype(np.uint8),
    }


MASKS = {
    "documents": SAME,
    "causal": f"({SAME}) & (j <= i)",
    "window": f"({SAME}) & (abs(i - j) < 40)",
    "by-batch": "document_of[b, i] == document_of[b, j]",
    "limits": "(table_start[i] <= j) & (j < table_stop[i])",
    "limit-of-key": "(j <= i) & (i < table_stop[j])",
    "prefix": f"({SAME}) | (j < table_prefix[b])",
    "shuffled": "document_shuffled[i] == document_shuffled[j]",
    "hashed": "~(document_hashed[i] != document_hashed[j])",
    "repeated": "table_group[document[i]] == table_group[document[j]]",
    "bool": "table_real[b, j] & table_real[b, i] & (i - j < 200)",
    "keys-only": "table_real[b, j]",
    "difference": "(table_time[i] - table_time[j] < 300) & (table_time[j] <= table_time[i])",
    "overflow": "abs(table_wild[i] - table_wild[j]) < 90",
    "by-head": "(j <= table_reach[h, i]) & (i <= table_reach[h, j] + 30)",
    "f32": "table_f32[i] == table_f32[j]",
    "f64": "abs(table_f64[i] - table_f64[j]) * 1e6 < 30",
    "not-finite": "~(-(table_f16[i] - table_f16[j]) > 9.5) & (j <= table_f16[i] * 7 + 200)",
    "bytes": "table_bytes[i] == table_bytes[j]",
}


def with_tables(case, name, length, batch):
    case.options["mask_mod"] = mask_mod(MASKS[name])
    for table, x in tables(length, batch).items():
        if f"{table}[" in MASKS[name]:
            case.add(table, x)
    return case


def square(name, length, dtype="f32", size=16, backward=False):
    q, kv = (2, 4, length, size), (2, 2, length, size)
    case = with_tables(plain_case(q, kv, kv, dtype), name, length, 2)
    return backward_of(case) if backward else case


def in_storage(name, storage, queries, keys, dtype="f16", backward=False):
    case = with_tables(stored(storage, queries, keys, dtype), name, max(*queries, *keys), len(keys))
    return backward_of(case) if backward else case
