"""Quantised KV caches, with a scale for each sequence and KV head."""

import ml_dtypes
import numpy as np
from backward_cases import backward_of
from bounds_cases import assert_nan_in, spoiled, stored

from attncc.core import dtypes

DECODING, PREFILL = ([1, 2, 1], [150, 7, 90]), ([70, 3], [100, 150])  # the lengths of queries and of keys


def quantise(case, name, dtype, batch):
    """Stores k or v over all of the type's range. Its descale, which differs by sequence and head, undoes that."""
    x = case.arrays[name].astype(np.float32)
    largest = 127 if dtype == "i8" else float(ml_dtypes.finfo(dtypes.NUMPY[dtype]).max)
    scaled = np.clip(x * (largest / 3), -largest - (dtype == "i8"), largest)
    case.add(name, (np.rint(np.nan_to_num(scaled, nan=-128)) if dtype == "i8" else scaled).astype(dtypes.NUMPY[dtype]))
    descales = np.random.default_rng(ord(name)).uniform(1.5, 4, (batch, x.shape[1])) / largest
    case.add(f"descale_{name}", descales.astype(np.float32))


def narrow(storage, lengths, q, k, v, backward=False, **options):
    """`q`, `k` and `v` are their types."""
    case = stored(storage, *lengths, q, **options)
    for name, dtype in (("k", k), ("v", v)):
        if dtype != q:
            quantise(case, name, dtype, len(lengths[0]))
    case.add("descale_q", np.float32([0.75, 1.25]))
    return backward_of(case) if backward else case


# Each is a storage, the lengths, and the types of q, k and v.
CACHES = [
    (16, DECODING, "bf16", "f8e4m3", "f8e4m3"),
    (16, DECODING, "bf16", "i8", "i8"),
    ("gaps", PREFILL, "f16", "i8", "f8e5m2"),
    ("padded", DECODING, "f32", "f8e4m3", "i8"),
    (3, PREFILL, "bf16", "f8e5m2", "bf16"),
    ("plain", ([70], [100]), "f32", "i8", "f32"),
]


def assert_bad_descales_fail(run, backward=False):
    """`run` takes a case, and gives its outputs. Only the sequence and the heads of the bad value get NaN."""
    case = narrow("padded", ([2, 2, 2], [96, 96, 96]), "f16", "i8", "f8e4m3", backward)
    for name, b, head, value in (("descale_k", 1, 0, 1e35), ("descale_v", 2, 1, np.inf)):
        for output, x in run(spoiled(case, name, (b, head), value)).items():
            group = x.shape[1] // 2
            assert_nan_in(lambda n, h, i: (n == b) & (h // group == head), {output: x})  # noqa: B023
