"""Ordinary inputs on which widely used attention kernels have failed. The fuzzer looks for the rest of each kind.

Each function takes `run`, which runs a case forward or backward somewhere, holds it to the reference, and returns its
outputs. Some also say what the right value is without the reference.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from backward_cases import SAVED, backward_of
from option_cases import empty_sequences, nan_past_the_lengths, one_packed_query, plain_case, score_mod

import attncc
from attncc.core import dtypes
from attncc.testing.reference import as_numpy


def with_arrays(case, **arrays):
    case = replace(case, arrays=dict(case.arrays), shapes=dict(case.shapes))
    for name, x in arrays.items():
        case.add(name, x)
    return case


def as_bias(keep):
    return np.where(keep, 0, -np.inf).astype(np.float32)


def nan_in_unused_storage(run, page_size):
    """A weight of 0 does not cancel a NaN."""
    case = nan_past_the_lengths(page_size)
    run(case, like=with_arrays(case, **{name: np.nan_to_num(case.arrays[name]) for name in "kv"}))


def rows_without_keys(run, option):
    keep = np.random.default_rng(0).random((20, 20)) < 0.8
    keep[[0, 13]] = False
    found = run(with_arrays(plain_case(*[(1, 2, 20, 16)] * 3), **{option: keep if option == "mask" else as_bias(keep)}))
    assert not found["dq" if run.backward else "o"][:, :, [0, 13]].any()
    assert run.backward or np.isneginf(found["lse"][:, :, [0, 13]]).all()


def lowest_float_as_bias(run):
    """Times log2(e), it would overflow."""
    bias = np.zeros((6, 6), np.float32)
    bias[2] = np.finfo(np.float32).min
    found = run(case := with_arrays(plain_case(*[(1, 1, 6, 8)] * 3), bias=bias))
    assert all(np.isfinite(x).all() for x in found.values())
    if not run.backward:
        np.testing.assert_allclose(found["o"][:, :, 2], case.arrays["v"].mean(2), atol=1e-6)


def scores_too_large_for_the_lse(run, dtype, scale):
    """Each row gives all its weight to one key. With d_out of 1, dv counts the rows that chose each."""
    case = plain_case(*[(1, 2, 150, 80)] * 2, (1, 2, 150, 16), dtype, scale=scale, causal=True)
    for name in "qk":
        case.arrays[name][:, 1] *= 5000
    case = run.prepared(case)
    if run.backward:
        case.arrays["d_o"][:] = 1
    found, (q, k, v) = run(case), (case.arrays[name][0, 1].astype(np.float64) for name in "qkv")
    chosen = np.where(np.tri(150, dtype=bool), q @ k.T * scale, -np.inf).argmax(1)
    expected = np.bincount(chosen, minlength=150)[:, None].repeat(16, 1) if run.backward else v[chosen]
    np.testing.assert_allclose(found["dv" if run.backward else "o"][0, 1].astype(np.float64), expected, atol=1e-4)


def a_row_that_a_fill_covers(run, fill):
    """In f32 the fill absorbs the product, so the row weighs all keys alike, and so does its gradient."""
    bias, sinks = np.zeros((70, 40), np.float32), np.float32([-np.inf, fill])
    bias[66] = fill
    case = run.prepared(with_arrays(plain_case((1, 2, 70, 16), *[(1, 2, 40, 16)] * 2), bias=bias, sinks=sinks))
    weights, v = np.reshape([1 / 40, 1 / 41], (1, 2, 1, 1)), case.arrays["v"]
    out = v.sum(2, keepdims=True) * weights
    if not run.backward:
        np.testing.assert_allclose(run(case)["o"][:, :, 66:67], out, atol=1e-6)
        return
    d_o = case.arrays["d_o"]
    case.arrays["o"][:, :, 66:67], d_o[:, :, np.arange(70) != 66] = out, 0
    found, d_o = run(case), d_o[:, :, 66:67]
    d_s = weights * (d_o @ (v - out).swapaxes(2, 3))
    np.testing.assert_allclose(found["dv"], (weights * d_o).repeat(40, 2), atol=1e-6)
    np.testing.assert_allclose(found["dq"][:, :, 66:67], d_s @ case.arrays["k"] / 4, atol=1e-5)
    np.testing.assert_allclose(found["dsinks"], [0, -(d_o * out)[0, 1].sum() / 41], atol=1e-6)


def a_fill_under_a_cap(run, fill, **options):
    """A bias that stands for a mask must not be capped, or lifted by a mod, into view."""
    keep, case = np.tri(70, dtype=bool), plain_case(*[(1, 2, 70, 16)] * 3, **options)
    bias = np.random.default_rng(0).standard_normal((70, 70), np.float32)
    run(with_arrays(case, bias=np.where(keep, bias, np.float32(fill))), like=with_arrays(case, bias=bias, mask=keep))


def small_gradients_under_a_cap(run):
    """The cap's inner slope is a scale over 50. In an operand of f16 it would leave few bits."""
    case = run.prepared(plain_case((1, 1, 70, 64), *[(1, 1, 300, 64)] * 2, "f16", softcap=50.0))
    if run.backward:
        case.arrays["d_o"] /= 64
    run(case)


def keys_that_come_late(run):
    """The last rows' maximum is still minus infinity after the first tiles. Each document is a causal attention."""
    n, starts = np.arange(400), [0, 150, 290, 400]
    document = np.searchsorted(starts, n, "right")
    case = plain_case(*[(1, 2, 400, 32)] * 3)
    case = run.prepared(with_arrays(case, bias=as_bias((document[:, None] == document) & (n <= n[:, None]))))
    found = run(case)
    for rows in map(slice, starts, starts[1:]):
        arrays = {name: x[:, :, rows] for name, x in case.arrays.items() if name != "bias"}
        alone = with_arrays(replace(case, arrays={}, options={"causal": True}), **arrays)
        alone.assert_right({name: x[:, :, rows] for name, x in found.items() if name != "dbias"})


def sequences_with_an_empty_side(run):
    found = run(empty_sequences())
    assert not run.backward or not any(found[x][:70].any() or found[x][170:].any() for x in ("dk", "dv"))


def unusual_head_ratios(run):
    for ratio in (7, 5, 6, 16):
        case = plain_case((2, 2 * ratio, 1, 64), *[(2, 2, 50, 64)] * 2)
        found = run(case)
        if not run.backward:
            with_arrays(case, **{x: case.arrays[x].repeat(ratio, 1) for x in "kv"}).assert_right(found)


def more_programs_than_a_launch_dimension_holds(run):
    if run.is_slow:
        pytest.skip("70,000 programs take too long here")
    for sizes in ((70000, 1), (1, 70000)):
        run(plain_case(*[(*sizes, 3, 8)] * 3))


def each_input_has_its_own_strides(run):
    case = run.prepared(plain_case(*[(1, 4, 62, 32)] * 3))
    for name, x in case.arrays.items():
        run(with_arrays(case, **{name: np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2)}), like=case)


def values_have_their_own_head_size(run, size, value_size):
    case = plain_case(*[(1, 2, 40, size)] * 2, (1, 2, 40, value_size))
    found = run(case, like=replace(case, options={"scale": size**-0.5}))
    assert found["dv" if run.backward else "o"].shape == (1, 2, 40, value_size)


def a_window_that_is_not_causal(run):
    i, j = np.ogrid[:150, :150]
    case = plain_case((1, 4, 150, 16), *[(1, 2, 150, 16)] * 2)
    run(replace(case, options={"window": (10, 20)}), like=with_arrays(case, mask=(i - 10 <= j) & (j <= i + 20)))


def one_query(run, dtype, size):
    """Decoding has paths of its own, which must serve more than the type and size that they were tuned for."""
    run(one_packed_query(dtype, size))


def fewer_keys_than_the_pipeline_holds(run):
    """Into outputs and a workspace that hold NaN."""
    case = run.prepared(plain_case((2, 3, 1000, 128), *[(2, 3, 16, 128)] * 2, "f16"))
    first = None
    for found in run.over_poison(case, 200):
        first = first or found
        assert all(found[name].tobytes() == x.tobytes() for name, x in first.items())
    case.assert_right(first)


def short_rows_of_a_broadcast_bias(run):
    """No row is a whole vector long, or starts where one would."""
    for keys in (5, 3):
        hidden = (np.arange(7)[:, None] % keys == np.arange(keys)).reshape(7, 1, 1, keys)
        case = plain_case((7, 1, 1, 32), *[(7, 1, keys, 32)] * 2, "f16")
        found = run(with_arrays(case, bias=np.where(hidden, -10000, 0).astype(np.float16)))
        if run.backward:
            assert (found["dv"].any(axis=3) != hidden[:, 0]).all()
        else:
            with_arrays(case, mask=~hidden).assert_right(found)


def every_way_to_read_a_capture(run, body, shape):
    case = plain_case(*[(1, 2, 50, 16)] * 3, score_mod=score_mod(body))
    case = run.prepared(with_arrays(case, capture0=np.full(shape, 0.7, np.float32)))
    found = run(case)
    if run.backward and not shape:  # the sum of dS * s, where dq = 0.7 * dS @ k / 4 and s = q @ k.T / 4
        assert found["dcapture0"].shape == ()
        assert found["dcapture0"] == pytest.approx(np.sum(found["dq"] * case.arrays["q"]) / 0.7, rel=1e-3)


def offsets_past_32_bits(run):
    """Batch 2 wraps a signed offset, and batch 4 an unsigned one. Only the pages that are touched cost memory."""
    case, storage = plain_case((5, 1, 2, 64), *[(5, 1, 8, 64)] * 2, "f16"), np.zeros(4 * 2**30 + 1024, np.float16)
    k, v = (np.ndarray((5, 1, 8, 64), np.float16, storage, start, (2**31, 1024, 128, 2)) for start in (0, 1024))
    k[:], v[:] = case.arrays["k"], case.arrays["v"]
    run(with_arrays(case, k=k, v=v), like=case)


def floor_division_of_negative_indices(run):
    def mod(b, h, i, j):
        return (j <= (i - 7) // 4 * 4 + 7) & ((j - 7) % 4 != 3)

    case = plain_case(*[(1, 2, 300, 16)] * 3)
    run(replace(case, options={"mask_mod": mod}), like=with_arrays(case, mask=mod(0, 0, *np.ogrid[:300, :300])))


FAULTS = {
    "nan-past-the-lengths": partial(nan_in_unused_storage, page_size=None),
    "nan-in-the-last-pages": partial(nan_in_unused_storage, page_size=16),
    **{f"rows-emptied-by-{x}": partial(rows_without_keys, option=x) for x in ("mask", "bias")},
    "lowest-bias": lowest_float_as_bias,
    "huge-scores": partial(scores_too_large_for_the_lse, dtype="f32", scale=0.25),
    "huge-negated-bf16-scores": partial(scores_too_large_for_the_lse, dtype="bf16", scale=-0.3),
    "row-of-minus-1e9": partial(a_row_that_a_fill_covers, fill=-1e9),
    "row-of-the-lowest-float": partial(a_row_that_a_fill_covers, fill=np.finfo(np.float32).min),
    "capped-infinite-fill": partial(a_fill_under_a_cap, fill=-np.inf, softcap=5.0),
    "modded-finite-fill": partial(a_fill_under_a_cap, fill=-1e4, softcap=0.5, score_mod=score_mod("-abs(s)")),
    "small-capped-gradients": small_gradients_under_a_cap,
    "late-keys": keys_that_come_late,
    "empty-sequences": sequences_with_an_empty_side,
    "head-ratios": unusual_head_ratios,
    "large-grids": more_programs_than_a_launch_dimension_holds,
    "own-strides": each_input_has_its_own_strides,
    "wide-values": partial(values_have_their_own_head_size, size=32, value_size=160),
    "narrow-values": partial(values_have_their_own_head_size, size=96, value_size=24),
    "two-sided-window": a_window_that_is_not_causal,
    **{f"one-query-{x}-{n}": partial(one_query, dtype=x, size=n) for x in ("f16", "bf16") for n in (64, 128, 256)},
    "few-keys": fewer_keys_than_the_pipeline_holds,
    "short-bias-rows": short_rows_of_a_broadcast_bias,
    "scalar-capture": partial(every_way_to_read_a_capture, body="s * capture0[()]", shape=()),
    "capture-read-twice": partial(
        every_way_to_read_a_capture, body="s * capture0[2] + s * capture0[j % 3]", shape=(4,)
    ),
    "far-batches": offsets_past_32_bits,
    "floor-division": floor_division_of_negative_indices,
}
each_fault = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
each_direction = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


class Run:
    """Through `attention` and `attention_backward`, on a target that is here. `move` takes an array to its device."""

    is_slow, most_runs = False, 200

    def __init__(self, target, backward, move=lambda x: x):
        self.target, self.backward, self.move = target, backward, move

    def prepared(self, case):
        return backward_of(case) if self.backward and not case.arrays.keys() & SAVED else case

    def __call__(self, case, like=None):
        """`like` is another case that must have the same results."""
        found = self.outputs(case := self.prepared(case))
        case.assert_right(found)
        if like:
            self.prepared(like).assert_right(found)
        return found

    def outputs(self, case):
        arrays = {name: self.move(x) for name, x in case.arrays.items()}
        return on_host((case.backward if self.backward else case.attention)(arrays, target=self.target))

    def over_poison(self, case, times):
        kernel = attncc.compile(graph := case.graph(), self.target)
        inputs = {name: self.move(x) for name, x in case.arrays.items()}
        poison = {x.name: np.full(x.shape, np.nan, dtypes.NUMPY[x.dtype]) for x in graph.tensors if x.is_output}
        for _ in range(min(times, self.most_runs)):
            outputs = {name: self.move(x.copy()) for name, x in poison.items()}
            kernel.execute(inputs | outputs, self.move(np.full(kernel.workspace_size, 0xFF, np.uint8)))
            yield on_host(outputs)


class Imitated(Run):
    """By the simulator or the interpreter, which poison what is written. The graph has each array's own strides."""

    is_slow = True

    def __init__(self, target, backward, imitate):
        super().__init__(target, backward)
        self.imitate = imitate

    def outputs(self, case):
        strides = {name: tuple(n // x.itemsize for n in x.strides) for name, x in case.arrays.items()}
        if self.target.startswith("vulkan") and max(case.arrays["k"].strides) >= 2**31:
            with pytest.raises(attncc.ArgumentError, match="spans"):
                self.imitate(replace(case, strides=strides).graph(), self.target, case.arrays)
            strides = {}
        return self.imitate(replace(case, strides=strides).graph(), self.target, case.arrays)

    def over_poison(self, case, times):
        """One run finds a race, whichever thread goes first."""
        yield self.outputs(case)


def on_host(outputs):
    return {name: as_numpy(name, x) for name, x in outputs.items()}
