"""k and v of fp8 or int8 under a wider q, and descales for each sequence and KV head."""

import ml_dtypes
import numpy as np
import pytest
from cache_cases import CACHES, DECODING, PREFILL, assert_bad_descales_fail, narrow
from option_cases import plain_case
from vulkan_cases import TARGETS

import attncc
from attncc.core import dtypes
from attncc.frontend import call_cache
from attncc.frontend.attention import _kernel_for
from attncc.interpreter import interpret
from attncc.simulator import simulate

GPUS = [
    "cuda:sm_90a",
    "cuda:sm_80",
    "rocm:gfx90a",
    "rocm:gfx942",
    "rocm:gfx950",
    "rocm:gfx1100",
    "intel-xe",
    "16x16x16",
]
BAND = {"causal": True, "align": "bottom_right"}


def test_decoding_from_pages_of_int8_against_a_cache_widened_by_hand():
    case = narrow(16, DECODING, "f32", "i8", "i8", **BAND)
    found, wide = case.attention(), dict(case.arrays)
    for name in "kv":
        sequence_of_page = np.argsort(wide[f"page_table_{name}"].ravel()) // wide[f"page_table_{name}"].shape[1]
        wide[name] = wide[name] * wide.pop(f"descale_{name}")[sequence_of_page, :, None, None]
    wide["q"] = wide["q"] * wide.pop("descale_q").repeat(2)[:, None, None]
    for name, x in case.attention(wide).items():
        np.testing.assert_allclose(found[name], x, atol=1e-5)


@pytest.mark.parametrize("cache", CACHES, ids=str)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.sampled(1)
def test_on_the_cpu(cache, backward):
    case = narrow(*cache, backward, **BAND)
    case.assert_right(case.backward() if backward else case.attention())


@pytest.mark.parametrize("cache", CACHES, ids=str)
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.sampled(1)
def test_in_the_simulator(cache, target, backward):
    case = narrow(*cache, backward, **BAND)
    case.assert_right(simulate(case.graph(), TARGETS.get(target, target), case.arrays))


@pytest.mark.parametrize("target", ["cpu", *GPUS])
@pytest.mark.parametrize("dtype", dtypes.NARROW_CACHES)
@pytest.mark.parametrize("q", dtypes.WIDE_QUERIES)
@pytest.mark.sampled(3)
def test_every_byte_is_widened_exactly(q, dtype, target):
    """With one key, the output is its value."""
    case = plain_case(*[(1, 8, 1, 32)] * 3, q)
    case.add("v", v := np.arange(256, dtype=np.uint8).view(dtypes.NUMPY[dtype]).reshape(1, 8, 1, 32))
    found = case.attention() if target == "cpu" else simulate(case.graph(), TARGETS.get(target, target), case.arrays)
    np.testing.assert_array_equal(found["o"].astype(np.float32), v.astype(np.float32))


def test_neither_q_nor_the_weights_are_narrowed_and_nothing_is_copied():
    case = narrow("plain", ([70], [100]), "bf16", "f8e4m3", "f8e4m3")
    builder = attncc.compile(case.graph(), "cuda:sm_90a", lazy=True)._source
    text = builder.text(builder.variants[0], "tile")
    matmuls = [line for line in text.splitlines() if "tile.matmul" in line]
    assert text.count('"tile.kernel"') == 1 and "tile.workspace" not in text
    assert matmuls and all(line.count("xbf16>") == 2 for line in matmuls)


def test_a_small_descale_does_not_underflow_the_f16_gradients():
    case = narrow("plain", ([70], [100]), "f16", "f8e5m2", "f8e5m2", backward=True)
    assert case.arrays["descale_k"].max() < 1e-4
    case.assert_right(interpret(case.graph(), "cuda:sm_80", case.arrays))


@pytest.mark.parametrize("shape", [(), (1, 1, 1, 1), (2,), (1, 2), (3, 1), (3, 2)])
def test_a_descale_broadcasts(shape):
    case = plain_case((3, 4, 2, 16), (3, 2, 9, 16), (3, 2, 9, 16))
    given = np.random.default_rng(0).uniform(0.5, 2, shape).astype(np.float32)
    found = case.attention(descale_k=given, descale_v=given)["o"]
    factors = np.broadcast_to(given.reshape(shape[-2:]), (3, 2))[..., None, None]
    expected = case.attention(case.arrays | {name: case.arrays[name] * factors for name in "kv"})["o"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_one_kernel_serves_every_batch_and_each_call_reads_and_checks_its_descales(monkeypatch):
    def call(batch, value):
        q, kv = np.ones((batch, 4, 1, 16), np.float32), np.ones((batch, 1, 9, 16), np.int8)
        return attncc.attention(q, kv, kv, descale_v=np.full((batch, 1), value, np.float32))

    call(5, 1)
    misses = _kernel_for.cache_info().misses
    for batch, value in ((1, 2), (5, 3), (2, 4)):
        np.testing.assert_allclose(call(batch, value), value, rtol=1e-6)
    assert _kernel_for.cache_info().misses == misses
    monkeypatch.setattr(call_cache, "_run", None)  # the call is warm by now
    with pytest.raises(attncc.ArgumentError, match="descale_v holds nan; descale_v must be finite"):
        call(5, np.nan)


@pytest.mark.parametrize("backward", [False, True])
def test_a_gpu_gives_nan_to_the_heads_of_a_bad_descale(backward):
    assert_bad_descales_fail(lambda case: interpret(case.graph(), "cuda:sm_90a", case.arrays), backward)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": np.uint8}, "k has type u8; it must match q, bf16, or be one of f8e4m3, f8e5m2, i8"),
        ({"v": np.float16}, "v has type f16; it must match q, bf16, or be one of"),
        ({"q": np.float64}, "k has type i8; it must match q, f64$"),
        ({"q": ml_dtypes.float8_e5m2}, "k has type i8; it must match q, f8e5m2$"),
        ({"q": np.int8}, "q has type i8; it must be a float type"),
        ({"descale_k": np.int32}, "descale_k has type i32; it must be a float type"),
        ({"descale_k": (2, 4)}, r"descale_k has shape \(2, 4\); it must have one element, or broadcast to \(2, 2\)"),
        ({"descale_v": (3, 1)}, r"descale_v has shape \(3, 1\); it must .* the heads of v"),
    ],
)
def test_bad_types_and_shapes_are_refused(change, message):
    case = narrow("packed", PREFILL, "bf16", "i8", "i8")
    ((name, how),) = change.items()
    x = np.ones(how, np.float32) if isinstance(how, tuple) else case.arrays[name].astype(how)
    with pytest.raises(attncc.Error, match=message):
        case.attention(case.arrays | {name: x})


def test_only_a_cache_may_be_int8():
    g, table = attncc.Graph(), attncc.capture(np.zeros(4, np.int8))
    q, k = g.tensor("q", (1, 1, 4, 8)), g.tensor("k", (1, 1, 4, 8), dtype="int8")
    for build in (
        lambda: k * 2,
        lambda: q.astype("i8"),
        lambda: g.transpose(k),
        lambda: g.sdpa(q, k, k, dropout_mask=g.tensor("keep", (4, 4), dtype="i8")),
        lambda: g.sdpa(q, k, k, score_mod=lambda s, b, h, i, j: s + table[j]),
    ):
        with pytest.raises(attncc.Error, match="i8"):
            build()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.sampled(1)
def test_gradients_under_autograd(compiled):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, heads, 20, 16, generator=generator) for heads in (4, 2, 2))
    k, v = (40 * k).to(torch.int8), v.to(torch.float8_e4m3fn)
    descale_k, descale_v = torch.tensor([[0.02, 0.03], [0.04, 0.01]]), torch.tensor([0.5, 2.0])

    def ours(q, v):
        return attncc.attention(q, k, v, descale_k=descale_k, descale_v=descale_v)

    def by_hand(q, v):
        keys, values = k * descale_k[..., None, None], v.float() * descale_v[:, None, None]
        return torch.nn.functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    found, expected = (
        torch.autograd.grad(f(q.requires_grad_(), v.requires_grad_()).sin().sum(), (q, v))
        for f in (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours, by_hand)
    )
    torch.testing.assert_close(found[0], expected[0])
    assert found[1].dtype == v.dtype
    torch.testing.assert_close(found[1].float(), expected[1].float(), rtol=2**-3, atol=2**-9)  # one step of fp8
