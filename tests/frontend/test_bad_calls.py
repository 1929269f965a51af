"""Bad input to each function that runs something: an `attncc.Error` names the cause, even after a good call."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from runtime_cases import D, poisoned_outputs, qkv, symbolic_kernel

import attncc
from attncc.core.options import FACTORS, KEYWORDS, LENGTHS, PAGE_TABLES, PER_KV_HEAD
from attncc.runtime.arrays import describe

B, H, SQ, SKV = 2, 4, 5, 7


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def ints(*values):
    return np.array(values, np.int32)


def on_gpu(x):
    return replace(describe("x", x), device="cuda:0")


def first(s, b, h, i, j):
    return s


JUNK = [object(), "text\n", b"bytes", 1j, {"a": 1}, {1}, [[1], 2], (None,) * 3, np, int, zeros(1, dtype=np.complex64)]
NOT_ARRAYS = [*JUNK, 1.5, True, first, np.array(["a"]), np.array([None]), zeros(2, dtype="M8[s]")]
NOT_ARRAYS += [torch.empty(1, device="meta"), torch.eye(2).to_sparse(), np.ma.zeros(1), attncc.Graph()]
NOT_NUMBERS = [*JUNK, True, first, zeros(3), zeros(0), zeros(1, dtype=bool), np.nan, np.inf, 10**400, np.array(np.nan)]
NOT_FLAGS = [*JUNK, 2, -1, 0.5, 1.0, "False", zeros(2), first]
NOT_WORDS = [*JUNK, 1.5, 1.0, True, 2**64, -(2**63) - 1, 10**400, ints(1, 2), zeros(1)]
NOT_TYPES = [*(x for x in JUNK if x is not int), "", "f12", "fp8", "float", "i32", 16, np.int8, torch.int32]
NOT_LIKE_SCORES = [(SQ, SKV + 1), (SQ + 1, SKV), (3, 1, 1, 1), (1, 3, 1, 1), (1,) * 5, (0,)]
NOT_DESCALES = [
    zeros(3, 2),
    zeros(1, 2, 2),
    zeros(2, 0),
    ints(1, 2),
    np.float32([1, np.nan]),
    np.float32([[1], [-np.inf]]),
]
BAD_OPTIONS = {
    **dict.fromkeys(("scale", *FACTORS), (*NOT_NUMBERS, 1e305)),
    **dict.fromkeys(PER_KV_HEAD, (*NOT_NUMBERS, 1e305, *NOT_DESCALES)),
    **dict.fromkeys(("causal", "deterministic", "return_lse"), NOT_FLAGS),
    **dict.fromkeys(("seed", "offset"), NOT_WORDS),
    **dict.fromkeys(("out_dtype", "compute_dtype", "mma_dtype"), NOT_TYPES),
    **dict.fromkeys(PAGE_TABLES, (*NOT_ARRAYS, ints(0, 1), zeros(B, 1), ints([0], [B]), ints([-1], [0]), ints([0]))),
    **dict.fromkeys(LENGTHS[:2], (*NOT_ARRAYS, zeros(B), ints(1), ints(1, -1), ints(1, 8), np.array([1, 2**32 + 1]))),
    **dict.fromkeys(LENGTHS[2:], (*NOT_ARRAYS, zeros(B + 1), ints(0, 1), ints(1, 2, 3), ints(0, 2, 1), [0, 1, 99], [])),
    "softcap": [*NOT_NUMBERS, -1, np.array(-1.0), 1e305, 1e-305],
    "bias": [*NOT_ARRAYS, zeros(SKV, dtype=bool), zeros(SKV, dtype=np.int32), *(zeros(*x) for x in NOT_LIKE_SCORES)],
    "mask": [*NOT_ARRAYS, zeros(SKV), zeros(SKV, dtype=np.uint8), *(zeros(*x, dtype=bool) for x in NOT_LIKE_SCORES)],
    "dropout_mask": [*NOT_ARRAYS, *(zeros(*x) for x in NOT_LIKE_SCORES)],
    "alibi": [*JUNK, 2, 0.5, zeros(H + 1), zeros(B + 1, H), zeros(1, 1, H), zeros(), zeros(H, dtype=np.int32)],
    "sinks": [*NOT_ARRAYS, zeros(H + 1), zeros(B, H), zeros(), zeros(H, dtype=np.int32), on_gpu(zeros(H))],
    "score_mod": [*JUNK, 1.5, lambda s: s, lambda s, b, h, i, j: None, lambda s, b, h, i, j: s if i else -s],
    "mask_mod": [*JUNK, 1.5, first, lambda b, h, i, j: i + j, lambda b, h, i, j: i > 0 and j > 0],
    "block_mask": [
        *NOT_ARRAYS,
        zeros(B, H, 1, 1),
        *(zeros(*x, dtype=np.uint8) for x in ((1, 1), (3, 1, 1, 1), (1, 3, 1, 1), (1, 1, 2, 1), (1, 1, 1, 0))),
        *(attncc.block_mask(lambda b, h, i, j: i > j, *x) for x in ((3, H, SQ, SKV), (B, 3, SQ, SKV), (B, H, SQ, 8))),
    ],
    "window": [*JUNK, 3, (1,), (-2, 0), (0, -2), (1.5, 0), (True, 0), ("1", 0), (ints(1, 2), 0), (zeros(1), 0)],
    "align": [*JUNK, "top", 2, -1, 0.5, True, ints(2), ints(0, 1), zeros(1)],
    "padding_mask": [*NOT_FLAGS, True],
    "dropout": [*NOT_NUMBERS, -0.1, 1, 1.5],
    "implementation": [*JUNK, "", "flash", 0],
    "name": [*(x for x in JUNK if not isinstance(x, str)), 3],
    "target": [*JUNK, "", "tpu", "cuda:sm_12", 0],
}
COMPANIONS = {"seed": {"dropout": 0.5}, "offset": {"dropout": 0.5, "seed": 1}}
BAD_MAIN = [
    *((name, x) for name in "qkv" for x in [*NOT_ARRAYS, None, zeros(B, H, D), zeros(1, B, H, SQ, D), zeros()]),
    *((name, qkv()[name].astype(kind)) for name in "qkv" for kind in (np.int32, bool, np.int16, np.longdouble)),
    *((name, qkv()[name].astype(np.float16)) for name in "kv"),
    *((name, on_gpu(qkv()[name])) for name in "kv"),
    *((name, zeros(*x)) for name in "kv" for x in ((3, 2, SKV, D), (B, 3, SKV, D), (B, 0, SKV, D), (B, 2, 9, D))),
    ("k", zeros(B, 2, SKV, D + 1)),
    ("k", np.broadcast_to(np.float32(0), (B, 2, 2**30 + 1, D))),
    ("v", zeros(B, 2, SKV, 1025)),
    ("v", zeros(B, 2, SKV, 0)),
]
SAVED = {"d_out": zeros(B, H, SQ, D), "out": zeros(B, H, SQ, D), "lse": zeros(B, H, SQ), "d_lse": zeros(B, H, SQ)}
BAD_SAVED = [
    (name, bad)
    for name, x in SAVED.items()
    for bad in [*NOT_ARRAYS, x[:1], x[..., :-1], x[0], x.astype(np.int32), on_gpu(x)]
]
BAD_OUTPUTS = [
    (name, bad)
    for name, x in poisoned_outputs(qkv()).items()
    for bad in [
        *(*NOT_ARRAYS, None, x[:1], x[..., :-1], x[0], x.astype(np.float64), on_gpu(x)),
        x.astype(x.dtype.newbyteorder()),
        np.broadcast_to(x, x.shape),
        np.lib.stride_tricks.as_strided(x, strides=(0, *x.strides[1:])),
    ]
]
PARTS = {"outs": [SAVED["out"]] * 2, "lses": [SAVED["lse"]] * 2}
BAD_PARTS = [
    (name, bad)
    for name, (x, _) in PARTS.items()
    for bad in [
        *(*NOT_ARRAYS, None, [], [x], *([x, y] for y in NOT_ARRAYS)),
        *([x, y] for y in (x[:1], x.astype(np.float16), torch.from_numpy(x))),
        *([y, y] for y in (x[0, 0], x[:, :3], x.astype(np.int32), torch.from_numpy(x), on_gpu(x))),
    ]
]
BAD_SIZES = [
    *((name, x) for name in ("B", "H", "Sq", "Skv") for x in [*JUNK, -1, 1.5, True, 2**31, 10**400, ints(1, 2)]),
    *((name, None) for name in ("Sq", "Skv")),
    *(("mask_mod", x) for x in [*JUNK, None, first]),
]


def assert_refused(function, good, cases):
    """Each case puts one bad value among the good arguments."""
    faults = []
    for name, bad in cases:
        try:
            function(**good | COMPANIONS.get(name, {}) | {name: bad})
            faults.append(f"{name}={bad!r:.70} was accepted")
        except Exception as error:
            if not isinstance(error, attncc.Error) or not re.search(rf"\b{name}\b", str(error)):
                faults.append(f"{name}={bad!r:.70} gave {error!r:.200}")
    assert not faults, "\n".join(faults)


def test_every_option_has_bad_values():
    assert BAD_OPTIONS.keys() == {*KEYWORDS, "target"}


@pytest.mark.parametrize("name", BAD_OPTIONS)
def test_options(name):
    cases = [(name, x) for x in BAD_OPTIONS[name]]
    attncc.attention(**qkv(), causal=True)
    assert_refused(attncc.attention, qkv() | {"causal": True}, cases)
    assert_refused(attncc.attention_backward, qkv() | SAVED, cases)


def test_arrays():
    attncc.attention(**qkv(), causal=True)
    assert_refused(attncc.attention, qkv() | {"causal": True}, [*BAD_MAIN, ("casual", True)])
    assert_refused(attncc.attention_backward, qkv() | SAVED, [*BAD_MAIN[:-2], *BAD_SAVED, ("casual", True)])


def test_a_kernel():
    kernel, tensors = symbolic_kernel(), qkv() | poisoned_outputs(qkv())
    kernel(**qkv())
    assert_refused(kernel, qkv(), [*BAD_MAIN, ("o", tensors["o"]), ("w", zeros(1))])
    overlapping = [("o", tensors["q"]), ("o", tensors["q"][::-1]), ("lse", tensors["o"][..., 1])]
    assert_refused(lambda **given: kernel.execute(given), tensors, [*BAD_MAIN, *BAD_OUTPUTS, *overlapping])
    assert_refused(kernel.execute, {"tensors": tensors}, [("workspace", x) for x in (*NOT_ARRAYS, zeros(9))])
    assert_refused(kernel.execute, {}, [("tensors", x) for x in (*NOT_ARRAYS, None, list(tensors.values()))])
    assert np.isnan(tensors["o"]).all() and np.array_equal(tensors["q"], qkv()["q"])


def test_the_reference():
    g = attncc.Graph()
    q, n = g.tensor("q", (1, 1, 2, 2)), g.tensor("n", (1,), dtype="i32")
    g.output(g.sdpa(q, q, q, seq_len_q=n, seq_len_kv=n).o, "o")
    good = {"q": np.full((1, 1, 2, 2), 3, ">f4"), "n": np.array([1], ">i8")}
    assert attncc.reference(g, **good)["o"].ravel().tolist() == [3, 3, 0, 0]
    bad = [*(("q", x) for x in (*NOT_ARRAYS, np.ma.array(good["q"]))), ("n", np.array([2**32 + 1])), ("n", 10**400)]
    assert_refused(lambda **given: attncc.reference(g, **given), good, bad)


def test_merge():
    assert_refused(attncc.merge, PARTS, [*BAD_PARTS, *(("target", x) for x in BAD_OPTIONS["target"])])


def test_block_masks():
    good = {"mask_mod": lambda b, h, i, j: i > j, "B": B, "H": H, "Sq": SQ, "Skv": SKV}
    assert_refused(attncc.block_mask, good, BAD_SIZES)
    assert_refused(attncc.BlockMask, {}, [("bits", x) for x in (*JUNK[:-1], None, 1, first)])


@pytest.mark.parametrize(("size", "value_size"), [(1025, 8), (8, 1025), (0, 8), (2**30, 2**30)])
def test_head_sizes(size, value_size):
    q, v = (np.broadcast_to(np.float32(0), (1, 1, 1, n)) for n in (size, value_size))
    with pytest.raises(attncc.Error, match="head size"):
        attncc.attention(q, q, v)
    with pytest.raises(attncc.Error, match="head size"):
        attncc.attention_backward(v, q, q, v, v, zeros(1, 1, 1))


def test_an_error_of_the_verifier_names_the_callers_line():
    q = np.ones((1, 1, 4, 8), np.float32)
    with pytest.raises(attncc.Error, match=r"test_bad_calls\.py"):
        attncc.attention(q, q.astype(np.float16), q)
