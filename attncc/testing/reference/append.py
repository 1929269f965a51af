"""What `attncc.append_kv` means, a token at a time in float64. It takes only indices that are in range."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from attncc.core import dtypes
from attncc.testing.scalar_ops import Array

from .binding import as_numpy
from .formula import saturate


def reference_append_kv(*, rotary_interleaved: bool = False, q_advances: bool = True, **named: Any) -> dict[str, Array]:
    """The caches after the call, and `q` and `seq_len_kv` where it returns them. No argument is changed.

    New values are saturated, but not rounded. Rows of a packed q that belong to no sequence are NaN.
    """
    given = {name: np.asarray(x) if np.isscalar(x) else as_numpy(name, x) for name, x in named.items() if x is not None}
    results = {name: x.astype(np.float64) for name, x in given.items() if name in ("k_cache", "v_cache")}
    page_size, starts = given["k_cache"].shape[2], given.get("cache_seqlens")

    def rotated(name: str, at: Any, b: int, n: int) -> Array:
        x = given[name][at].astype(np.float64)
        if name != "v" and "rotary_cos" in given:
            first = given.get("rotary_seqlens", starts)
            position = first[b] + n if "positions" not in given and first is not None else given["positions"][at[::2]]
            cos, sin = (given[table][position].astype(np.float64) for table in ("rotary_cos", "rotary_sin"))
            real = np.arange(len(cos)) * (2 if rotary_interleaved else 1)
            imaginary = real + (1 if rotary_interleaved else len(cos))
            turned = (x[:, real] + 1j * x[:, imaginary]) * (cos + 1j * sin)
            x[:, real], x[:, imaginary] = turned.real, turned.imag
        return x

    counts = np.zeros(0 if starts is None else len(starts), np.int64)
    for at, b, n in _tokens(given["k"], given.get("cu_seq_len_kv")):
        if starts is None:
            page, offset = divmod(int(given["slot_mapping"][at[::2]]), page_size)
        else:
            counts[b] += 1
            entry, offset = divmod(int(starts[b]) + n, page_size)
            rows = given.get("cache_batch_idx", np.arange(len(starts)))
            page = given["page_table"][b, entry] if "page_table" in given else rows[b]
        for name in [name for name in "kv" if name in given and page >= 0]:
            descale = np.atleast_2d(given.get(f"descale_{name}", 1)).astype(np.float64)
            x = rotated(name, at, b, n) / descale[b % len(descale), :, None]
            dtype = dtypes.FROM_NUMPY[given[f"{name}_cache"].dtype]
            x = np.clip(np.nan_to_num(x), -128, 127) if dtype == "i8" else saturate(x, dtype)
            results[f"{name}_cache"][page, :, offset] = x
    if "q" in given:
        results["q"] = np.full(given["q"].shape, np.nan)
        offsets = given.get("cu_seq_len_kv" if "positions" in given else "cu_seq_len_q")
        for at, b, n in _tokens(given["q"], offsets):
            results["q"][at] = saturate(rotated("q", at, b, n * q_advances), dtypes.FROM_NUMPY[given["q"].dtype])
    if starts is not None:
        results["seq_len_kv"] = starts + counts - given.get("cache_leftpad", 0)
    return results


def _tokens(x: Array, offsets: Array | None) -> Iterator[tuple[Any, int, int]]:
    """The index of each token's heads in `x`, its sequence, and its number there."""
    if x.ndim == 4:
        yield from (((b, slice(None), n), b, n) for b, n in np.ndindex(x.shape[0], x.shape[2]))
        return
    bounds = [0, len(x)] if offsets is None else offsets.tolist()
    for b, start in enumerate(bounds[:-1]):
        yield from (((start + n,), b, n) for n in range(bounds[b + 1] - start))
