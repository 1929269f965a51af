"""The reference's lengths, pages, sinks, ALiBi, dropout and factors, against published values and plain loops."""

import math

import numpy as np
import pytest
from fuzz.options import small_case
from option_cases import plain_case

import attncc
from attncc.accuracy import check, low_precision_baseline
from attncc.core.options import FACTORS, PER_KV_HEAD
from attncc.dialects.graph import OUTPUTS
from attncc.testing.reference.dropout import draws, philox
from attncc.testing.reference.formula import standard_slopes


def test_philox_gives_random123s_known_answers():
    assert philox([0] * 2, [0] * 4) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox([2**32 - 1] * 2, [2**32 - 1] * 4) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def test_the_draws_of_dropout():
    assert draws(42, 7, 1, 2, 25, np.arange(6, 10)).tolist() == [1839, 15869, 912, 28967]
    for threshold, kept in ((1839, [1, 1, 0, 1]), (1840, [0, 1, 0, 1])):
        case = plain_case(*[(2, 3, 26, 4)] * 3, dropout=threshold / 65536, seed=42, offset=7, causal=True)
        assert attncc.reference(case.graph(["rng_dump"]), **case.arrays)["rng_dump"][1, 2, 25, 6:10].tolist() == kept


def test_the_standard_slopes():
    assert np.allclose(-np.log2(standard_slopes(12)), [1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5])


class Clamped:
    def __init__(self, array):
        self.array = array.astype(np.int64) if array.dtype.kind == "i" else array

    def __getitem__(self, index):
        places = zip(index if isinstance(index, tuple) else (index,), self.array.shape, strict=True)
        return self.array[tuple(np.clip(x + n * (x < 0), 0, n - 1) for x, n in places)]


@np.errstate(all="ignore")
def by_loops(case):
    """Each row by itself, with every key fetched from its own address."""
    x = case.options | {name: a.astype(float) if "float" in a.dtype.name else a for name, a in case.arrays.items()}
    for name in x.keys() & {"score_mod", "mask_mod"}:  # as Python runs them, untraced
        x[name] = x[name].reading({name: Clamped(a) for name, a in x.items() if name in case.arrays})
    q, heads = x["q"], x["q"].shape[1]
    numbers = {"scale": q.shape[-1] ** -0.5, "left": -1, "right": -1} | dict.fromkeys(FACTORS, 1)
    numbers |= dict.fromkeys(["softcap", "align", "dropout", "seed", "offset"], 0)
    n = {name: np.asarray(x.get(name, default)).item() for name, default in numbers.items() if name not in PER_KV_HEAD}

    def descale(name, source, b, h):
        given, shared = np.asarray(x.get(f"descale_{name}", 1)), x[source].shape[1]
        return given.item() if given.size == 1 else read(f"descale_{name}", 1, b, h // (heads // shared))

    def length(side, b):
        if f"seq_len_{side}" in x:
            return int(x[f"seq_len_{side}"].ravel()[b])
        if f"cu_seq_len_{side}" in x:
            return int(np.diff(x[f"cu_seq_len_{side}"].ravel())[b])
        table = x.get("page_table_k") if side == "kv" else None
        return x[side[0]].shape[2] * (1 if table is None else table[0].size)

    def place(name, b, h, i):
        h //= heads // x[name].shape[1]
        if f"page_table_{name}" in x:
            return x[f"page_table_{name}"][b].ravel()[i // x[name].shape[2]], h, i % x[name].shape[2]
        side = "q" if name == "q" else "kv"
        return (b, h, i) if x[name].ndim == 4 else (x[f"cu_seq_len_{side}"].ravel()[b] + i, h)

    def read(name, default, *index):
        if name not in case.arrays:
            return default
        return x[name][
            tuple(i if size > 1 else 0 for i, size in zip(index[-x[name].ndim :], x[name].shape, strict=True))
        ]

    out = np.zeros((*q.shape[:-1], x["v"].shape[-1]))
    found = {name: np.full(q.shape[:-1], -np.inf) for name in ("lse", "max")} | {"sum_exp": np.zeros(q.shape[:-1])}
    amax_s = 0
    for b, h in np.ndindex(len(q) if q.ndim == 4 else x["cu_seq_len_q"].size - 1, heads):
        j = np.arange(length("kv", b))
        k, v = (x[name][place(name, b, h, j)] for name in "kv")
        slope = read("alibi", standard_slopes(heads)[h] * ("alibi" in x), b, h)
        sink = x["sinks"].ravel()[h] if "sinks" in x else -np.inf
        scale = descale("q", "k", b, h) * descale("k", "k", b, h) * n["scale"]
        for i in np.arange(length("q", b)):
            row, p = place("q", b, h, i), i + (len(j) - length("q", b)) * n["align"]
            bias = read("bias", 0, b, h, i, j)
            s = biased = k @ q[row] * scale + bias - slope * abs(p - j)
            s = n["softcap"] * np.tanh(s / n["softcap"]) if n["softcap"] else s
            s = x["score_mod"](s, b, h, i, j) if "score_mod" in x else s
            s = np.where(bias < -8192, biased, s)
            keep = read("mask", True, b, h, i, j) & (x["mask_mod"](b, h, i, j) if "mask_mod" in x else True)
            keep &= ((n["left"] < 0) | (p - n["left"] <= j)) & ((n["right"] < 0) | (j <= p + n["right"]))
            keep &= (j <= p) | (not x.get("causal"))
            keep &= read("block_mask", 255, b, h, i // 128, j // 1024) >> (j // 128 % 8) & 1 == 1
            if isinstance(mask := x.get("block_mask"), attncc.BlockMask):
                keep &= mask.mask_mod(b, h, i, j)
            s = np.where(keep, s, -np.inf)
            if (highest := max([sink, *s])) > -np.inf:
                total = np.exp(s - highest).sum() + math.exp(sink - highest)
                found["max"][row], found["sum_exp"][row], found["lse"][row] = highest, total, highest + math.log(total)
                weights = np.exp(s - highest) / total
                amax_s = max([amax_s, *weights])
                weights *= draws(n["seed"], n["offset"], b, h, i, j) >= round(n["dropout"] * 65536)
                weights *= (read("dropout_mask", 1, b, h, i, j) != 0) * n["dropout_scale"] / (1 - n["dropout"])
                seen = s > -np.inf  # values that no query sees may be NaN
                out[row] = weights[seen] * n["scale_s"] @ v[seen] * n["descale_s"] * descale("v", "v", b, h)
    found = {name: a.T if q.ndim == 3 else a for name, a in found.items()}
    return found | {"o": out * n["scale_o"], "amax_s": [amax_s], "amax_o": [np.abs(out).max()]}


@pytest.mark.parametrize("seed", range(60))
def test_the_reference_matches_loops(seed):
    case = small_case(seed, "forward")
    case.options["out_dtype"] = "f32"
    expected = by_loops(case)
    for name, found in attncc.reference(case.graph(list(expected)), **case.arrays).items():
        np.testing.assert_allclose(found, expected[name], rtol=1e-9, atol=1e-9, equal_nan=False, err_msg=name)


def test_fp8_outputs_saturate():
    case = plain_case(*[(1, 1, 4, 8)] * 3, scale_o=1e6, out_dtype="f8e4m3")
    graph = case.graph(["o"])
    for outputs in (attncc.reference(graph, **case.arrays), low_precision_baseline(graph, case.arrays)):
        assert set(outputs["o"].astype(float).ravel()) == {-448, 448}


def test_the_low_precision_baseline_keeps_small_fp8_weights():
    """Each of these weights is below the least f8e4m3, so an answer of zeros would pass if they were not lifted."""
    case = plain_case((1, 1, 8, 16), *[(1, 1, 4096, 16)] * 2, "f8e4m3", out_dtype="f32", scale=0.05)
    graph = case.graph(OUTPUTS)
    outputs = low_precision_baseline(graph, case.arrays)
    assert all(x.passes for x in check(graph, case.arrays, outputs).values())
    wrong = check(graph, case.arrays, outputs | {name: 0.8 * outputs[name] for name in ("o", "amax_o")})
    assert not wrong["o"].passes and not wrong["amax_o"].passes
