"""MLA's absorbed form: one KV head with a wide V, which may be the first columns of K."""

from dataclasses import replace

import numpy as np
from bounds_cases import floats, mask_mod
from cache_cases import quantise
from option_cases import plain_case, score_mod


def mla(storage, queries, keys, heads=16, d_qk=576, d_v=512, dtype="bf16", **options):
    """Sequences of those lengths: "padded", "packed", or in pages of a size. Keys past a length hold NaN."""
    batch, room = len(keys), -(-max(keys) // 192) * 192
    q, kv, lengths = (batch, heads, max(queries)), (batch, 1, room), {"seq_len_q": queries, "seq_len_kv": keys}
    if storage == "packed":
        q, kv = (sum(queries), heads), (sum(keys), 1)
        lengths = {f"cu_{name}": [0, *np.cumsum(x).tolist()] for name, x in lengths.items()}
    case = plain_case((*q, d_qk), (*kv, d_qk), (*kv, d_v), dtype, **options | lengths)
    for name in "kv" if storage != "packed" else ():
        for b, length in enumerate(keys):
            case.arrays[name][b, :, length:] = np.nan
        if isinstance(storage, int):
            pages = case.arrays[name].reshape(-1, 1, storage, case.arrays[name].shape[-1])
            case.add(name, pages[::-1].copy())
            case.add(f"page_table_{name}", np.arange(len(pages), dtype=np.int32)[::-1].reshape(batch, -1).copy())
    return _with_free_strides(case)


def _with_free_strides(case):
    """A static shape is dense, so k and v get a symbolic number of heads."""
    shapes = {name: (case.shapes[name][0], "Hk", *case.shapes[name][2:]) for name in "kv"}
    return replace(case, shapes=case.shapes | shapes)


def viewed(arrays):
    """The same arrays, or tensors, with v as a view of k and one page table."""
    tables = {"page_table_v": arrays["page_table_k"]} if "page_table_k" in arrays else {}
    return arrays | {"v": arrays["k"][..., : arrays["v"].shape[-1]]} | tables


def with_v_in_k(case):
    return replace(case, arrays=viewed(case.arrays))


def _with(case, outputs=("o", "lse"), **tensors):
    for name, x in tensors.items():
        case.add(name, x)
    return replace(case, outputs=outputs)


def _narrow(dtype):
    case = mla("packed", [1, 2], [150, 70])
    for name in "kv":
        quantise(case, name, dtype, 2)
    return _with_free_strides(case)


_CAUSAL = {"causal": True, "align": "bottom_right"}
MLA_CASES = {
    "decoding": lambda: mla(64, [1, 1, 1], [700, 0, 65]),
    "128 heads": lambda: mla(64, [1, 1], [330, 64], heads=128),
    "speculation in small pages": lambda: mla(16, [3, 2], [200, 45], dtype="f16", **_CAUSAL),
    "pages of one key": lambda: mla(1, [1, 1], [140, 3]),
    "prefill": lambda: mla("packed", [70, 3], [200, 90], heads=2, **_CAUSAL),
    "a window and a sink": lambda: _with(
        mla(64, [2, 1], [400, 30], window=(150, 0), align="bottom_right"), sinks=floats(16)
    ),
    "a maximum that grows": lambda: mla("padded", [2], [380], score_mod=score_mod("s + j * (h % 3) * 0.25")),
    "a bias": lambda: _with(mla("padded", [70], [192], heads=2), bias=floats(1, 2, 70, 192)),
    "a softcap": lambda: mla(32, [1], [200], softcap=3.0),
    "a sparse mask": lambda: mla("padded", [66], [600], heads=1, mask_mod=mask_mod("(j // 128 + i // 64) % 2 == 0")),
    "dropout": lambda: mla("padded", [4], [150], dropout=0.25, seed=3),
    "deterministic": lambda: mla(64, [1, 1], [600, 9], heads=2, deterministic=True),
    "the row max": lambda: _with(mla(64, [1], [200]), ("o", "max", "sum_exp")),
    "an amax": lambda: _with(mla(64, [1], [200]), ("o", "amax_o")),
    "an fp8 cache": lambda: _narrow("f8e4m3"),
    "an int8 cache": lambda: _narrow("i8"),
    "f32": lambda: mla(64, [1], [40], heads=2, d_qk=320, d_v=256, dtype="f32"),
    "320 and 256": lambda: mla(64, [1, 1], [200, 5], d_qk=320, d_v=256),
    "416 and 384": lambda: mla(64, [1], [200], d_qk=416, d_v=384),
    "512 and 512": lambda: mla("packed", [2], [200], d_qk=512),
    "328 and 264": lambda: mla("padded", [1], [200], d_qk=328, d_v=264),
}
