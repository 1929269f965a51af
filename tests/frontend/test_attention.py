"""`attncc.attention` on the CPU. Tests share head sizes and options where they can, since each structure compiles."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from mod_cases import EXPRESSIONS, operands, value_of

import attncc
from attncc.accuracy import check
from attncc.compiler import backend
from attncc.core import dtypes


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def qkv(batch=1, heads=2, queries=70, keys=70, size=16):
    return normal((batch, heads, queries, size), *[(batch, heads, keys, size)] * 2)


def checked(q, k, v, like=None, **options):
    """Runs attention, and holds it to the accuracy rule against a static graph with the options `like`, or its own."""
    out, lse = attncc.attention(q, k, v, return_lse=True, **options)
    g, inputs = attncc.Graph(io_dtype=q.dtype), {"q": q, "k": k, "v": v}
    given = {name: attncc.capture(x) if isinstance(x, np.ndarray) else x for name, x in (like or options).items()}
    r = g.sdpa(*(g.tensor(name, tuple(x.shape)) for name, x in inputs.items()), **given)
    g.output(r.o, "o")
    g.output(r.lse, "lse")
    measured = check(g, inputs, {"o": out, "lse": lse})
    assert all(x.passes for x in measured.values()), measured
    assert (out.dtype, dtypes.canonical(lse.dtype)) == (q.dtype, "f64" if g.io_dtype == "f64" else "f32")
    return out, lse


@pytest.fixture
def no_compiling(monkeypatch):
    """Call it once the kernel exists: from then on, building a graph or running IREE fails the test."""

    def forbid():
        monkeypatch.setattr(attncc.Graph, "__init__", None)
        monkeypatch.setattr(backend, "compile_binary", None)

    return forbid


def test_new_sizes_scales_and_windows_do_not_compile(no_compiling, monkeypatch):
    attncc.attention(*qkv(), causal=True, scale=0.5, return_lse=True)
    calls = [
        (qkv(3, 5, 90, 131), {"causal": True, "align": "bottom_right", "scale": -0.2}),
        (qkv(1, 1, 200, 77), {"causal": True, "window": (9, 30), "align": "bottom_right", "scale": 0}),
        (qkv(), {"window": (0, 0), "scale": 2}),
        (qkv(), {"window": (None, 3), "scale": 1}),
        (qkv(), {"window": (10**20, 2**31 - 1), "scale": 1}),
    ]
    no_compiling()
    for arrays, options in calls:
        attncc.attention(*arrays, return_lse=True, **options)
    monkeypatch.undo()
    for arrays, options in calls:
        checked(*arrays, **options)


def test_a_changed_closure_or_capture_is_never_stale(no_compiling):
    def mod(strength, table):
        return lambda s, b, h, i, j: s + strength * table[j] + table[i]

    first, second, longer = normal((70,), (70,), (99,))
    for strength in (1.0, 2.0):
        checked(*qkv(), score_mod=mod(strength, attncc.capture(first)))
    first *= 3
    checked(*qkv(), score_mod=mod(2.0, attncc.capture(first)))
    expected, _ = checked(*qkv(), score_mod=mod(2.0, attncc.capture(second)))
    no_compiling()
    found, _ = attncc.attention(*qkv(), score_mod=mod(2.0, attncc.capture(second.copy())), return_lse=True)
    np.testing.assert_array_equal(found, expected)
    attncc.attention(*qkv(2, 3, 99, 99), score_mod=mod(2.0, attncc.capture(longer)), return_lse=True)


def test_the_cache_keeps_no_array_alive():
    (q, k, v), table = qkv(), np.arange(5, dtype=np.int32)
    captured = attncc.capture(table)
    checked(q, k, v, mask_mod=lambda b, h, i, j, t=captured: t[i % 9 - 4] <= t[t[j % 5]])
    alive = [weakref.ref(x) for x in (q, table)]
    del q, table, captured
    gc.collect()
    assert [x() for x in alive] == [None, None]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-5)])
@pytest.mark.sampled(1)
def test_compiled_expressions_agree_with_numpy(dtype, tolerance):
    """With one key, lse is the score. Head h evaluates expression h."""
    values = {name: x.astype(dtype) if name in "xy" else x for name, x in operands().items()}
    tables = {name: attncc.capture(x) for name, x in values.items()}

    def mod(s, b, h, i, j):
        for n, expression in enumerate(EXPRESSIONS):
            s = np.where(h == n, value_of(expression, {name: table[i] for name, table in tables.items()}), s)
        return s

    q, k = np.zeros((1, len(EXPRESSIONS), 64, 1), dtype), np.zeros((1, 1, 1, 1), dtype)
    _, lse = attncc.attention(q, k, k, score_mod=mod, return_lse=True)
    wrong = [
        expression
        for expression, found in zip(EXPRESSIONS, lse[0], strict=True)
        if not np.allclose(found, value_of(expression, operands()), tolerance, tolerance, equal_nan=True)
    ]
    assert not wrong


@pytest.mark.parametrize("sizes", [(0, 2, 70, 70), (1, 2, 0, 70), (1, 2, 70, 0), (1, 2, 0, 0)])
def test_empty_shapes(sizes):
    checked(*qkv(*sizes), bias=np.zeros(sizes[2:], np.float32))


@pytest.mark.parametrize("shape", [(), (80,), (70, 1), (3, 70, 80), (2, 1, 70, 80)])
def test_bias_broadcasts(shape):
    checked(*qkv(2, 3, 70, 80), bias=np.asarray(*normal(shape)))


def test_every_option_at_once_in_bf16():
    q, k, v, bias = normal((2, 4, 70, 24), (2, 2, 90, 24), (2, 1, 90, 8), (4, 70, 90), dtype=ml_dtypes.bfloat16)
    slopes = attncc.capture(np.linspace(0, 0.1, 4))
    checked(
        q, k, v, bias=bias, mask=np.arange(90) % 5 != 0, scale=0.3, softcap=1.5, causal=True, window=(40, None),
        align="bottom_right", score_mod=lambda s, b, h, i, j: s - slopes[h] * abs(i - j),
        mask_mod=lambda b, h, i, j: (i + j + b) % 7 > 0,
    )  # fmt: skip


def test_options_as_tensors_are_read_at_each_call():
    scale, softcap, left, align = np.array(0.5, np.float32), np.array([2.0]), np.array([[7]]), np.array(1, np.int32)
    for numbers in ((0.5, 2.0, 7, 1), (-0.25, 0.0, -1, 0)):
        scale[...], softcap[...], left[...], align[...] = numbers
        like = {"scale": numbers[0], "softcap": numbers[1], "window": (numbers[2], 3), "align": numbers[3]}
        checked(*qkv(keys=90), like=like, scale=scale, softcap=softcap, window=(left, 3), align=align)


@pytest.mark.parametrize(("scale", "softcap"), [(3e38, 5.0), (-1e200, 5.0), (0.25, 1e38), (0.25, 1e-38)])
def test_a_scale_or_cap_that_f32_cannot_work_with_is_computed_in_f64(scale, softcap):
    like = {"scale": scale, "softcap": softcap, "compute_dtype": "f64"}
    checked(*qkv(), like=like, scale=scale, softcap=np.array(softcap))


def test_captured_scalars(no_compiling):
    def mod(floor, offset, on):
        floor, offset, on = (attncc.capture(np.array(x)) for x in (np.float32(floor), offset, on))
        return lambda s, b, h, i, j: np.where(on & (j > i + offset[()]), floor, s)

    checked(*qkv(), score_mod=mod(-np.inf, 3, True))
    expected, _ = checked(*qkv(), score_mod=mod(-2, -(2**40), True))
    no_compiling()
    assert (attncc.attention(*qkv(), score_mod=mod(5, 0, False), return_lse=True)[0] != expected).any()


def test_threads_may_build_and_call_at_once():
    def run(divisor):
        return checked(*qkv(), mask_mod=lambda b, h, i, j: j % divisor == 0)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [2, 3, 2, 3]))
    np.testing.assert_array_equal(results[0][0], results[2][0])


def test_pytorch_tensors_in_and_out():
    torch = pytest.importorskip("torch")
    q, k, v = map(torch.from_numpy, qkv())
    slopes = torch.nn.Parameter(torch.tensor([0.1, 0.2]))

    def mod(s, b, h, i, j):
        return torch.where(j <= i, s + slopes[h] * (j - i).to(s.dtype), torch.finfo(s.dtype).min)

    out = attncc.attention(q, k, v, score_mod=mod)
    i, j = torch.arange(70)[:, None], torch.arange(70)
    bias = mod(torch.zeros(()), 0, torch.arange(2)[:, None, None], i, j).detach()
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=bias))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((2, 70, 16), np.float32)}, "q has shape"),
        ({"q": [1.0]}, "q was of type list"),
        ({"k": np.zeros((1, 2, 70, 8), np.float32)}, "k has head size 8"),
        ({"k": np.zeros((1, 2, 70, 16), np.float16)}, "k has type f16"),
        ({"k": np.zeros((2, 2, 70, 16), np.float32)}, "k has"),
        ({"k": np.zeros((1, 3, 70, 16), np.float32)}, "k has"),
        ({"v": np.zeros((1, 0, 70, 16), np.float32)}, "v has"),
        ({"v": np.zeros((1, 2, 71, 16), np.float32)}, "v has"),
        ({"bias": np.zeros((70, 71), np.float32)}, "bias has shape \\(70, 71\\); it must broadcast"),
        ({"bias": np.zeros((1,) * 5, np.float32)}, "bias has shape"),
        ({"bias": np.zeros(70, bool)}, "use mask"),
        ({"mask": np.zeros(70, np.float32)}, "use bias"),
        ({"scale": np.zeros(2)}, "scale has shape"),
        ({"softcap": np.array(-1.0)}, "softcap was -1"),
        ({"window": (np.array(-2), 0)}, "bound -2"),
        ({"causal": True, "window": (0, np.array(-2))}, "bound -2"),
        ({"align": np.array(2)}, "align was 2"),
        ({"scale": 1e305}, r"scale must be from -1e\+300 to 1e\+300"),
        ({"softcap": np.array(1e-305)}, "softcap must be 0 or from 1e-300"),
        ({"scale": 3e38, "target": "cuda:sm_80"}, r"scale must be from -1e\+30 to 1e\+30"),
        ({"softcap": np.array(1e38, np.float32), "target": "cuda:sm_80"}, r"softcap must be 0 or from 1e-30 to 1e\+30"),
        ({"score_mod": lambda s, b, h, i, j: attncc.capture(np.zeros(0))[i]}, "must not be empty"),
        ({"dropout": 0.5, "deterministic": True}, "there is no seed"),
        ({"target": "tpu"}, "tpu"),
        ({"target": ["cpu"]}, "target was"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(attncc.Error, match=message):
        attncc.attention(**dict(zip("qkv", qkv(), strict=True)) | change)
