"""Drawn calls of `append_kv`, and their check. A kind fixes the kernel, and a seed draws the sizes and values."""

from dataclasses import dataclass

import numpy as np

from attncc.core.dtypes import FROM_NUMPY, NUMPY
from attncc.testing.reference import as_numpy
from attncc.testing.reference.append import reference_append_kv

CACHES = ("k_cache", "v_cache")
SPACING = {"f64": 2**-52, "f32": 2**-23, "f16": 2**-10, "bf16": 2**-7, "f8e4m3": 2**-3, "f8e5m2": 2**-2}
LEAST_SPACING = {"f16": 2**-24, "f8e4m3": 2**-9, "f8e5m2": 2**-16, "i8": 1}


@dataclass(frozen=True)
class Kind:
    place: str = "pages"  # or "rows", "chosen rows" or "slots"
    packed: bool = False
    dtype: str = "bf16"
    cache: str = ""
    heads: tuple = (4, 2)  # of q, and of k
    size: int = 32
    v_size: int | None = 32
    pairs: int = 0
    interleaved: bool = False
    rotary: str = ""  # or "rotary_seqlens" or "positions"
    q: str = ""  # or "padded", "packed" or "fixed"
    descale: str = ""  # or "number" or "tensor"
    index: str = "i32"


KINDS = {
    "rows": Kind("rows"),
    "halves": Kind(pairs=16, q="padded", size=48),
    "interleaved in chosen rows": Kind("chosen rows", dtype="f16", pairs=8, interleaved=True, q="fixed", index="i64"),
    "packed into fp8": Kind(
        packed=True, cache="f8e4m3", pairs=16, q="packed", descale="tensor", rotary="rotary_seqlens"
    ),
    "slots into i8": Kind(
        "slots", True, cache="i8", pairs=16, rotary="positions", q="packed", descale="number", index="i64"
    ),
    "MLA": Kind("slots", heads=(1, 1), size=576, v_size=None),
    "many heads": Kind(packed=True, cache="f8e5m2", heads=(20, 10), size=128, v_size=64, pairs=64, q="padded"),
    "odd sizes": Kind(
        dtype="f32", cache="bf16", heads=(3, 3), size=13, v_size=1, pairs=3, q="packed", descale="tensor"
    ),
    "odd pairs": Kind(
        "rows", dtype="f32", cache="i8", size=7, pairs=1, interleaved=True, rotary="positions", q="padded"
    ),
}


def draw(kind, seed=0, batch=None, most=4):
    """Every byte of the caches is 0xFF. Tensors lie as [batch, seq, heads, dim]."""
    rng = np.random.default_rng(seed)
    batch, page_size = batch or int(rng.integers(1, 6)), int(rng.choice([1, 3, 16]))

    def values(*shape):
        x = rng.standard_normal(shape) * (300 if kind.cache in ("i8", "f8e4m3") else 1)  # so that some saturate
        return x.astype(NUMPY[kind.dtype]).swapaxes(1, len(shape) - 2)

    def side(packed):
        counts = rng.integers(0, most + 1, batch) if packed else np.full(batch, rng.integers(1, most + 1))
        tokens = (int(counts.sum() + rng.integers(0, 3)),) if packed else (batch, int(counts[0]))
        return tokens, np.concatenate([[0], counts.cumsum()])

    tokens, offsets = side(kind.packed)
    given, capacity = {"k": values(*tokens, kind.heads[1], kind.size)}, 3 * most + 4
    given["v"] = kind.v_size and values(*tokens, kind.heads[1], kind.v_size)
    entries = -(-capacity // page_size)
    pool = (batch + 2, capacity) if "rows" in kind.place else (batch * entries + 1, page_size)
    for name, size in zip(CACHES, (kind.size, kind.v_size), strict=True):
        dtype = NUMPY[kind.cache or kind.dtype]
        bits = size and np.full((*pool, kind.heads[1], size * dtype.itemsize), 0xFF, np.uint8)
        given[name] = size and bits.view(dtype).swapaxes(1, 2)
    indices = {}
    if kind.place == "slots":
        slots = rng.permutation(pool[0] * pool[1])[: np.prod(tokens)].reshape(tokens)
        indices["slot_mapping"] = np.where(rng.random(tokens) < 0.25, -1, slots)
    else:
        indices["cache_seqlens"] = starts = rng.integers(0, capacity - np.diff(offsets) + 1)
        indices |= {"cu_seq_len_kv": offsets} if kind.packed else {}
        if kind.place == "pages":
            indices["page_table"] = rng.permutation(pool[0])[1:].reshape(batch, entries)
        elif kind.place == "chosen rows":
            indices |= {
                "cache_batch_idx": rng.permutation(pool[0])[:batch],
                "cache_leftpad": rng.integers(0, starts + 1),
            }
    if kind.pairs:
        angles = rng.uniform(-4, 4, (capacity + most, kind.pairs))
        given |= {f"rotary_{f.__name__}": f(angles).astype(NUMPY[kind.dtype]) for f in (np.cos, np.sin)}
        if kind.rotary:
            indices[kind.rotary] = rng.integers(0, capacity, tokens if kind.rotary == "positions" else batch)
    if kind.q:
        if kind.rotary != "positions":
            tokens, offsets = side(kind.q == "packed")
            indices |= {"cu_seq_len_q": offsets} if kind.q == "packed" else {}
        given["q"] = values(*tokens, kind.heads[0], kind.size)
    if kind.descale == "tensor":
        given["descale_k"] = rng.uniform(0.5, 2, (batch, kind.heads[1])).astype(np.float32)
        given["descale_v"] = rng.uniform(0.5, 2, kind.heads[1]).astype(np.float32)
    elif kind.descale:
        given |= {"descale_k": float(rng.uniform(1, 4)), "descale_v": 3}
    given |= {name: x.astype(NUMPY[kind.index]) for name, x in indices.items()}
    return given | {"rotary_interleaved": kind.interleaved, "q_advances": kind.q != "fixed"}


def as_torch(given, device="cpu"):
    import torch

    def tensor(x):
        bits = torch.from_numpy(x.view(f"i{x.itemsize}"))
        return bits.view(getattr(torch, x.dtype.name)).to(device, copy=True)

    return {name: tensor(x) if isinstance(x, np.ndarray) else x for name, x in given.items()}


def check(given, call, expected=None):
    """`call()` appends, and gives q and the lengths. Each new value is a rounding of one that f32 could have given."""
    expected = expected or reference_append_kv(**given)
    found = dict(zip(("q", "seq_len_kv"), call(), strict=True)) | {name: given[name] for name in CACHES}
    found = {name: as_numpy(name, x) for name, x in found.items() if x is not None}
    assert found.keys() == expected.keys()
    for name, x in found.items():
        exact, dtype = expected[name], FROM_NUMPY[x.dtype]
        if name == "seq_len_kv":
            assert dtype == "i32" and x.tolist() == exact.tolist()
            continue
        source, x = as_numpy(name, given[name[0]]), x.astype(np.float64)
        x = np.where(np.isnan(exact), np.nan, x) if name == "q" else x  # rows of no sequence
        exponents = np.exp2(np.floor(np.log2(np.maximum(np.abs(exact), 1e-300))))
        spacing = np.maximum(exponents * SPACING.get(dtype, 0), LEAST_SPACING.get(dtype, 0))
        largest = np.nanmax(np.abs(source.astype(np.float64)), initial=0)
        arithmetic = 8 * SPACING["f64" if source.dtype == np.float64 else "f32"] * largest
        np.testing.assert_array_equal(np.isnan(x), np.isnan(exact), err_msg=name)
        assert not (np.abs(x - exact) > spacing / 2 + arithmetic).any(), name


# For three sequences. Each puts an index of the second out of range: the kind, the argument, its entry and its value.
BAD_INDICES = {
    "a negative length": ("halves", "cache_seqlens", 1, -1),
    "a length that overflows": ("halves", "cache_seqlens", 1, 2**31 - 1),
    "a full cache": ("rows", "cache_seqlens", 1, 16),
    "a length of 33 bits": ("interleaved in chosen rows", "cache_seqlens", 1, 2**32),
    "a row past the cache": ("interleaved in chosen rows", "cache_batch_idx", 1, 5),
    "padding past the length": ("interleaved in chosen rows", "cache_leftpad", 1, 17),
    "a position past the tables": ("packed into fp8", "rotary_seqlens", 1, 20),
    "a negative page": ("halves", "page_table", 1, -1),
    "a slot past the pool": ("MLA", "slot_mapping", 1, 2**30),
}


def check_bad_index(name, run):
    """`run(given)` is a GPU's call on NumPy arrays. It must append all but the bad sequence."""
    kind, argument, entry, value = BAD_INDICES[name]
    given = draw(KINDS[kind], seed=1, batch=3)
    rows = slice(*given["cu_seq_len_kv"][1:3]) if "cu_seq_len_kv" in given else 1
    given["k"][rows] = np.nan  # which the reference then writes, and which is what an unwritten cache holds
    if given["v"] is not None:
        given["v"][rows] = np.nan
    assert np.isnan(given["k"].astype(np.float32)).any()
    expected = reference_append_kv(**given)
    given[argument][entry] = value
    if argument not in ("page_table", "slot_mapping"):  # attention finds a bad page itself
        expected["seq_len_kv"][1] = -1
        if "q" in expected:
            expected["q"][slice(*given["cu_seq_len_q"][1:3]) if "cu_seq_len_q" in given else 1] = np.nan
    check(given, lambda: run(given), expected)
    untouched = np.isnan(expected["k_cache"])
    assert (given["k_cache"].view(f"i{given['k_cache'].itemsize}")[untouched] == -1).all()
