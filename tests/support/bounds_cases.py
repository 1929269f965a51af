"""Calls with an index out of range, with the rows that it concerns, and calls that only come close to one."""

from dataclasses import replace

import numpy as np
from backward_cases import backward_of
from option_cases import Source, plain_case, score_mod

QUERIES, KEYS = 70, 90
GAPS = (70, 0, 3, 200)  # tokens after each packed sequence


def mask_mod(body):
    return Source("b, h, i, j", body)


def with_mod(mod, tensors, **options):
    case = plain_case((2, 2, QUERIES, 32), (2, 2, KEYS, 32), (2, 2, KEYS, 32), "f16", **options)
    case.options["score_mod" if mod.parameters.startswith("s") else "mask_mod"] = mod
    for name, x in tensors.items():
        case.add(name, x, tuple(f"{name}.{axis}" for axis in range(x.ndim)))
    return case


def floats(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def indices(count, size, **wrong):
    """In range, from either end, but at the positions that are named as `at7=100`."""
    found = np.random.default_rng(2).integers(-size, size, count)
    for place, index in wrong.items():
        found[int(place.removeprefix("at"))] = index
    return found


# Each gives a case, and a function of (b, h, i) that is true in the rows concerned.
BAD_READS = {
    "short documents": lambda: (
        with_mod(mask_mod("document[i] == document[j]"), {"document": np.arange(50) // 4}, causal=True),
        lambda b, h, i: i >= 50,
    ),
    "short table": lambda: (
        with_mod(score_mod("s + capture0[h, i - j]"), {"capture0": floats(2, 41)}, causal=True),
        lambda b, h, i: i >= 41,
    ),
    "before the start": lambda: (
        with_mod(score_mod("s + capture0[i - j]"), {"capture0": floats(80)}),
        lambda b, h, i: i < 9,
    ),
    "too few heads": lambda: (
        with_mod(score_mod("s * capture0[h]"), {"capture0": floats(1)}),
        lambda b, h, i: h == 1,
    ),
    "a bound that hides every tile": lambda: (
        with_mod(mask_mod("j < table0[b]"), {"table0": np.zeros(1, np.int32)}),
        lambda b, h, i: b == 1,
    ),
    "in tiles that the mod itself hides": lambda: (
        with_mod(mask_mod("np.minimum(8 - j, 9 - table0[j - i + 20]) > 0"), {"table0": indices(105, 5)}),
        lambda b, h, i: i < 5,
    ),
    "an index from memory": lambda: (
        with_mod(
            score_mod("s + capture0[table0[j]]"),
            {"capture0": floats(5), "table0": indices(KEYS, 5, at60=2**32)},
            causal=True,
        ),
        lambda b, h, i: i >= 60,
    ),
    "an index from the score": lambda: (
        with_mod(score_mod("s + capture0[(s * 0).astype(int) + i]"), {"capture0": floats(66)}),
        lambda b, h, i: i >= 66,
    ),
}
GOOD_READS = {
    "from the end": lambda: with_mod(score_mod("s + capture0[i - j]"), {"capture0": floats(89)}),
    "outside the window": lambda: with_mod(score_mod("s + capture0[i - j]"), {"capture0": floats(9)}, window=(8, 0)),
    "hidden by the mask mod": lambda: with_mod(
        score_mod("s + capture0[j]"), {"capture0": floats(40)}, mask_mod=mask_mod("j < 40")
    ),
    "hidden by causality": lambda: with_mod(mask_mod("table0[j] != 1"), {"table0": indices(QUERIES, 5)}, causal=True),
    "not chosen": lambda: with_mod(score_mod("s + np.where(j < 40, capture0[j], 0)"), {"capture0": floats(40)}),
    "past the lengths": lambda: with_mod(
        score_mod("s + capture0[i, table0[j]]"),
        {"capture0": floats(33, 5), "table0": indices(KEYS, 5, at50=99)},
        seq_len_q=[33, 2],
        seq_len_kv=[7, 50],
    ),
}


def assert_nan_in(rows, outputs):
    """There, and nowhere else."""
    for name, x in outputs.items():
        expected = np.broadcast_to(rows(*np.ogrid[tuple(map(slice, x.shape[:3]))]), x.shape[:3])
        found = np.isnan(x.astype(np.float32)).reshape(*x.shape[:3], -1)
        np.testing.assert_array_equal(found, np.broadcast_to(expected[..., None], found.shape), name)


# A valid value of each option that may be a tensor, and those that the host refuses.
BAD_OPTIONS = {
    "scale": (np.float32(-0.2), [np.inf, 1e35]),
    "softcap": (np.float32(0), [-1, np.nan, np.inf, 1e-35]),
    "descale_k": (np.float16(0.5), [np.inf]),
    "scale_o": (np.float32(2), [-1e35]),
    "align": (np.int32(1), [2, -1]),
    "left": (np.int64(-1), [-2, -(2**32)]),
    "right": (np.int32(3), [-7]),
}


def assert_bad_options_fail(run, backward=False, **options):
    """`run` takes a case, and gives its outputs."""
    case = plain_case((1, 2, 5, 32), (1, 2, 20, 32), (1, 2, 20, 32), "f16", **options)
    for name, (good, _) in BAD_OPTIONS.items():
        case.add(name, np.array([good]))
    case = backward_of(case) if backward else case
    case.assert_right(run(case))
    for name, (_, values) in BAD_OPTIONS.items():
        for value in values:
            for output, x in run(spoiled(case, name, 0, value)).items():
                assert np.isnan(x.astype(np.float32)).all(), (name, value, output)


def stored(storage, queries, keys, dtype="f16", **options):
    """Sequences of those lengths: "plain" (if equally long), "padded", "packed", with "gaps", or in pages of a size."""
    if storage == "gaps":
        return with_gaps(queries, keys, dtype, **options)
    batch, room = len(keys), max(keys) if storage == "plain" else -(-max(keys) // 96) * 96
    q, kv, lengths = (batch, 4, max(queries), 64), (batch, 2, room, 64), {"seq_len_q": queries, "seq_len_kv": keys}
    if storage == "packed":
        q, kv = (sum(queries), 4, 64), (sum(keys), 2, 64)
        lengths = {f"cu_{name}": [0, *np.cumsum(x).tolist()] for name, x in lengths.items()}
    case = plain_case(q, kv, kv, dtype, **options | ({} if storage == "plain" else lengths))
    for name in "kv" if isinstance(storage, int) else ():
        pages = case.arrays[name].reshape(batch, 2, -1, storage, 64).swapaxes(1, 2).reshape(-1, 2, storage, 64)
        case.add(name, pages[::-1].copy())
        case.add(f"page_table_{name}", np.arange(len(pages), dtype=np.int32)[::-1].reshape(batch, -1).copy())
    return case


def with_gaps(queries, keys, dtype, gaps=(GAPS, GAPS), **options):
    """Packed sequences, with NaN in the gaps, of which the queries and the keys each have their own."""
    rooms = [[n + gap for n, gap in zip(*side, strict=False)] for side in zip((queries, keys), gaps, strict=True)]
    case = stored("packed", *rooms, dtype, seq_len_q=queries, seq_len_kv=keys, **options)
    for name, side in zip("qkv", ("q", "kv", "kv"), strict=True):
        offsets = case.arrays[f"cu_seq_len_{side}"]
        for b, length in enumerate(case.arrays[f"seq_len_{side}"]):
            case.arrays[name][offsets[b] + length : offsets[b + 1]] = np.nan
    return case


def with_garbage(case, queries, keys):
    """A copy with NaN in the keys that no query's window has, and nonsense for the pages that hold only those."""
    arrays, (left, right) = {name: x.copy() for name, x in case.arrays.items()}, case.options["window"]
    for b, (len_q, len_kv) in enumerate(zip(queries, keys, strict=True)):
        i, j = np.ogrid[:len_q, :len_kv]
        i = i + (len_kv - len_q) * (case.options.get("align") == "bottom_right")
        seen = ((j >= i - left) & (j <= i + right)).any(axis=0)
        for name in "kv":
            x, unseen = arrays[name], np.flatnonzero(~seen)
            if (table := arrays.get(f"page_table_{name}")) is not None:
                x[table[b, unseen // x.shape[2]], :, unseen % x.shape[2]] = np.nan
                unused = np.setdiff1d(np.arange(table.shape[1]), np.flatnonzero(seen) // x.shape[2])
                table[b, unused] = np.where(unused % 2, -1, 10**6)
            elif x.ndim == 3:
                x[arrays["cu_seq_len_kv"][b] + unseen] = np.nan
            else:
                x[b, :, unseen] = np.nan
    return replace(case, arrays=arrays)


# The lengths of queries and of keys, and the options. A narrow window starts and ends within one tile, and one page.
WINDOWS = {
    "decoding": ([1, 1, 1], [384, 130, 20], {"window": (94, 0), "align": "bottom_right"}),
    "narrow": ([2, 1, 0, 3], [300, 7, 50, 150], {"window": (3, 1), "align": "bottom_right"}),
    "split keys": ([1, 2], [900, 333], {"window": (300, 0), "align": "bottom_right"}),
    "chunk": ([70, 3], [250, 190], {"window": (40, 0), "align": "bottom_right"}),
    "top left": ([70, 3], [150, 190], {"window": (500, 2)}),
}


def windowed(window, storage, dtype="f16", backward=False, **more):
    """A case, and the same with garbage."""
    queries, keys, options = WINDOWS[window]
    queries, keys = (queries[:1], keys[:1]) if storage == "plain" else (queries, keys)
    case = stored(storage, queries, keys, dtype, **options | more)
    case = backward_of(case) if backward else case
    return case, with_garbage(case, queries, keys)


def spoiled(case, name, place, value):
    wrong = case.arrays[name].copy()
    wrong[place] = value
    return replace(case, arrays=case.arrays | {name: wrong})


# The storage of sequences of 3, 3 and 3 queries and of 40, 70 and more keys; what is changed; the sequences concerned.
BAD_SEQUENCES = {
    "key lengths": ("padded", "seq_len_kv", slice(2), [-5, 10**6], [0, 1]),
    "a negative count of queries": ("padded", "seq_len_q", 1, -1, [1]),
    "too many queries": (32, "seq_len_q", 2, 4, [2]),
    "a negative page": (32, "page_table_k", (1, 2), -1, [1]),
    "a page past the pool": (3, "page_table_v", (0, 13), 10**4, [0]),
    "keys past the tokens": ("packed", "cu_seq_len_kv", 3, 10**4, [2]),
    "queries past the tokens": ("packed", "cu_seq_len_q", 3, 10, [2]),
    "offsets that fall": ("packed", "cu_seq_len_q", 1, 8, [0, 1, 2]),
    "offsets that start late": ("packed", "cu_seq_len_q", 0, 2, [0, 1, 2]),
    "offsets that fall below 0": ("packed", "cu_seq_len_q", 1, -5, [0, 1, 2]),
    "offsets that start below 0": ("packed", "cu_seq_len_q", 0, -5, [0, 1, 2]),
    "keys past their room": ("key gaps", "seq_len_kv", 1, 71, [1]),
    "queries past their room": ("key gaps", "seq_len_q", slice(2), [4, -1], [0, 1]),
    "room past the tokens": ("key gaps", "cu_seq_len_kv", 3, 10**4, [2]),
}


def assert_sequences_fail(name, run, backward=False, longest=90):
    """`run` takes a case, and gives its outputs. The other sequences keep their bits."""
    storage, *change, concerned = BAD_SEQUENCES[name]
    lengths = [3, 3, 3], [40, 70, longest]
    case = with_gaps(*lengths, "f16", ((0, 0, 0), GAPS)) if storage == "key gaps" else stored(storage, *lengths)
    case = backward_of(case) if backward else case
    good, bad = run(case), run(spoiled(case, *change))
    for output in ["dq"] if backward else ["o", "lse"]:
        x, y = (found[output].astype(np.float32) for found in (good, bad))
        x, y = ((z.T if output == "lse" and z.ndim == 2 else z).reshape(3, -1) for z in (x, y))
        x[concerned] = np.nan
        np.testing.assert_array_equal(y, x, output)
    assert not backward or all(np.isnan(bad[output].astype(np.float32)).any() for output in ("dk", "dv"))
