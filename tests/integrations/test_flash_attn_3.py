"""`attncc.flash_attn_interface` against FlashAttention 3's meaning in float64, called as vLLM and SGLang call it."""

import inspect
import re

import pytest

import attncc

torch = pytest.importorskip("torch")

from flash_attn_3_cases import (  # noqa: E402
    appending_call,
    check_cache,
    check_varlen,
    offsets,
    sglang_mla_call,
    varlen,
    vllm_call,
)
from flash_attn_cases import Draw, assert_accurate, cache_arguments  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from attncc import flash_attn_interface as fa3  # noqa: E402
from attncc.frontend import attention as frontend  # noqa: E402

DESCALES = "q_descale k_descale v_descale"
BAND = "window_size attention_chunk softcap"
POSITIONAL = {
    "func": f"q k v softmax_scale causal qv {DESCALES} {BAND} num_splits pack_gqa deterministic sm_margin "
    "return_attn_probs",
    "qkvpacked_func": f"qkv softmax_scale causal {DESCALES} {BAND} deterministic num_heads_q sm_margin "
    "return_attn_probs",
    "varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k softmax_scale causal "
    f"qv {DESCALES} {BAND} num_splits pack_gqa deterministic sm_margin return_attn_probs",
    "with_kvcache": "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
    f"page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {DESCALES} softmax_scale causal {BAND} "
    "rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
    "combine": "out_partial lse_partial out out_dtype",
}
QUERIES, KEYS = [1, 4, 0, 30], [40, 17, 5, 50]


def grouped(**settings):
    return Draw(heads=(4, 2), **settings)


@pytest.mark.parametrize("name", POSITIONAL)
def test_positional_arguments_are_those_of_the_package(name):
    parameters = inspect.signature(getattr(fa3, f"flash_attn_{name}")).parameters.values()
    assert [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD] == POSITIONAL[name].split()


@pytest.mark.parametrize("band", [{}, {"window_size": [7, 0]}, {"causal": False, "window_size": [3, 3]}], ids=str)
def test_a_mixed_batch_from_vllm(band):
    check_varlen(vllm_call(grouped(), QUERIES, KEYS, **band))


def test_it_shares_the_kernels_of_attention(monkeypatch):
    """So `attncc.warm_up` serves it too."""
    given = vllm_call(grouped(dim=24), [2, 5], [9, 21], softmax_scale=None, k_descale=None, v_descale=None)
    structures, kernel_for = [], frontend.kernel_for
    monkeypatch.setattr(frontend, "kernel_for", lambda x: structures.append(x) or kernel_for(x))
    q, k, v, table, starts, lengths = map(given.get, ("q", "k", "v", "block_table", "cu_seqlens_q", "seqused_k"))
    places = {"cu_seq_len_q": starts, "seq_len_kv": lengths, "page_table_k": table, "page_table_v": table}
    attncc.attention(q, k.transpose(1, 2), v.transpose(1, 2), causal=True, align="bottom_right", **places)
    fa3.flash_attn_varlen_func(**given)
    fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, page_table=table, cu_seqlens_q=starts, causal=True)
    assert len(set(structures)) == 1


VLLM_OPTIONS = {
    "sinks": {"s_aux": torch.linspace(-1, 2, 4)},
    "a cap and ALiBi": {"softcap": 1.5, "alibi_slopes": torch.linspace(0, 0.3, 4), "fa_version": 2},
    "an fp8 cache": {"cache_type": torch.float8_e4m3fn},
    "one split": {"num_splits": 1},
    "chunks": {"attention_chunk": 7},
    "chunks and a window both ways": {"attention_chunk": 16, "window_size": (5, 20), "causal": False},
    "pages of one key": {"page_size": 1, "pages": 50},
}


@pytest.mark.parametrize("name", VLLM_OPTIONS)
@pytest.mark.sampled(3)
def test_options_on_a_mixed_batch(name):
    check_varlen(vllm_call(grouped(dtype=torch.bfloat16), QUERIES, KEYS, **VLLM_OPTIONS[name]))


@pytest.mark.parametrize("options", [{}, {"attention_chunk": 3}], ids=str)
@pytest.mark.parametrize("storage", ["packed", "padded"])
@pytest.mark.sampled(1)
def test_sequences_that_use_part_of_their_storage(storage, options):
    draw = grouped()
    given = {"seqused_q": draw.indices([3, 0, 9]), "seqused_k": draw.indices([12, 2, 4]), "causal": True, **options}
    if storage == "packed":
        given |= {"cu_seqlens_q": offsets(draw, [5, 2, 9]), "cu_seqlens_k": offsets(draw, [12, 6, 7])}
        q, (k, v) = draw.values(16, 4), draw.values(2, 25, 2)
    else:
        given["cu_seqlens_q"], q, (k, v) = None, draw.values(3, 9, 4), draw.values(2, 3, 12, 2)
    check_varlen(given | {"q": q, "k": k, "v": v})


def test_fp8_gives_bf16():
    draw = grouped(dtype=torch.float8_e4m3fn)
    given = {"q": draw.values(2, 9, 4), "k": draw.values(2, 20, 2), "v": draw.values(2, 20, 2)}
    given |= dict(zip(DESCALES.split(), 0.5 + torch.rand(3, 2, 2, generator=draw.generator), strict=True))
    out, exact = fa3.flash_attn_func(**given), varlen(torch.float64, **given)["out"]
    assert out.dtype == torch.bfloat16
    # The weights are rounded to fp8 too, each by up to 2^-4, and the result to bf16.
    bound = varlen(torch.float64, **given | {"v": given["v"].float().abs()})["out"] * (2**-4 + 2**-8)
    assert ((out - exact).abs() <= bound).all()


@pytest.mark.parametrize("form", ["stacked", "heads", "qv", "sinks and chunks"])
@pytest.mark.sampled(1)
def test_gradients(form):
    draw, options = grouped(), {"causal": True, "attention_chunk": 4 if "chunks" in form else 0}
    inputs = {"qkv": draw.values(2, 11, 3, 4) if form == "stacked" else draw.values(2, 11, 8)}
    inputs |= {"qv": draw.values(2, 11, 4)} if form == "qv" else {}
    inputs |= {"sinks": torch.linspace(-1, 1, 4)} if "sinks" in form else {}

    def parts(qkv, **others):
        return dict(zip("qkv", qkv.unbind(2) if qkv.ndim == 5 else qkv.split([4, 2, 2], 2), strict=True)) | others

    def ours(**given):
        if len(given) == 1:
            return fa3.flash_attn_qkvpacked_func(**given, **options, num_heads_q=4)
        return fa3.flash_attn_func(**parts(**given), **options)

    def gradients(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs.values()]
        return torch.autograd.grad(function(**dict(zip(inputs, leaves, strict=True))).square().sum(), leaves)

    exact = gradients(lambda **given: varlen(torch.float64, **parts(**given), **options)["out"], torch.float64)
    torch.testing.assert_close(gradients(ours, torch.float32), exact, check_dtype=False, atol=2e-5, rtol=2e-5)


class LargestResult(TorchDispatchMode):
    """The most elements that any of PyTorch's operations allocates."""

    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("stored", ["v, k", "k, v"])
def test_mla_reads_adjacent_caches_as_one(stored):
    given = sglang_mla_call(Draw(heads=(4, 1)), [1, 3, 0], [20, 40, 5], 32, stored=stored)
    check_cache(given)
    with LargestResult() as largest:
        fa3.flash_attn_with_kvcache(**given)
    assert largest.size == 4 * 4 * (32 + 16) < given["k_cache"].numel()


def test_mla_by_the_names_of_vllm():
    given = sglang_mla_call(Draw(heads=(4, 1)), [1, 3, 0], [20, 40, 5], 32)
    names = {"k_cache": "k", "v_cache": "v", "qv": "q_v", "page_table": "block_table", "cache_seqlens": "seqused_k"}
    given = {names.get(name, name): x for name, x in given.items() if name != "cu_seqlens_k_new"}
    check_varlen(given | {"softmax_scale": 0.1, "cp_world_size": 1, "cp_rank": 0, "cp_tot_seqused_k": None})
    default, scaled = (fa3.flash_attn_varlen_func(**given, softmax_scale=x) for x in (None, 16**-0.5))
    assert torch.equal(default, scaled)


@pytest.mark.parametrize("storage", ["pages", "rows", "fp8 pages"])
@pytest.mark.sampled(1)
def test_mla_over_caches_that_lie_apart(storage):
    draw = Draw(heads=(4, 2), dim=8)
    if storage == "rows":
        given = cache_arguments(draw, [20, 3, 40], rows=[4, 0, 2], stored="keys by head", qv=draw.values(3, 3, 4))
    else:
        given = sglang_mla_call(draw, [1, 3, 0], [20, 40, 5], 32, stored="apart", softcap=2.0)
    if storage == "fp8 pages":
        given |= {x: given[x].to(torch.float8_e4m3fn) for x in ("k_cache", "v_cache")}
        given["k_descale"] = given["v_descale"] = 0.5 + torch.rand(3, 2, generator=draw.generator)
    with pytest.warns(RuntimeWarning, match="not adjacent columns of one buffer"):
        check_cache(given)


def test_only_qv():
    given = sglang_mla_call(Draw(heads=(4, 1)), [1, 3, 0], [20, 40, 5], 32)
    bare = given | {"q": None, "k_cache": None, "only_qv": True}
    without_rope = given | {"q": 0 * given["q"], "softmax_scale": 32**-0.5}
    check_cache(without_rope, lambda: fa3.flash_attn_with_kvcache(**bare, return_softmax_lse=True))


def test_appending_packed_keys_with_rope():
    draw = grouped()
    given = appending_call(draw, [0, 30, 15], [5, 1, 4], [5, 1, 2], causal=True)
    check_cache(given | {"out": torch.empty_like(given["q"]), "rotary_seqlens": draw.indices([7, 0, 60])})


APPENDING = {
    "one position for the queries": {"rotary_interleaved": False},
    "chunks": {"attention_chunk": 8},
    "a table's rows": {"cache_batch_idx": [2, 0, 1], "cache_seqlens": [15, 0, 30]},
    "left padding in pages": {"cache_leftpad": [0, 19, 3], "causal": True},
}


@pytest.mark.parametrize("name", APPENDING)
@pytest.mark.sampled(2)
def test_options_while_appending(name):
    draw = grouped()
    options = {name: draw.indices(x) if isinstance(x, list) else x for name, x in APPENDING[name].items()}
    check_cache(appending_call(draw, [0, 30, 15], [5, 1, 4], [5, 1, 2], **options))


@pytest.mark.parametrize("new_type", [torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.sampled(1)
def test_new_keys_are_scaled_only_if_they_are_narrowed(new_type):
    draw = grouped()
    given = appending_call(
        draw, [0, 30, 15], [5, 1, 4], [5, 1, 2], torch.float8_e4m3fn, rotary_cos=None, rotary_sin=None
    )
    given["k_descale"], given["v_descale"] = 0.5 + torch.rand(2, 3, 2, generator=draw.generator)
    check_cache(given | {x: given[x].to(new_type) for x in "kv"})


@pytest.mark.parametrize("storage", [{}, {"rows": [4, 0, 2], "leftpad": [0, 3, 9]}], ids=str)
@pytest.mark.sampled(1)
def test_padded_queries_and_caches(storage):
    given = cache_arguments(grouped(), [0, 17, 40], rotary=8, causal=True, **storage)
    check_cache(given | {"sinks": torch.linspace(-1, 2, 4), "out": torch.empty_like(given["q"])})


def test_combine():
    outs, lses = torch.randn(3, 2, 5, 4, 8), torch.randn(3, 2, 4, 5).transpose(2, 3)
    lses[1], lses[:, 0, 0] = -torch.inf, -torch.inf

    def combined(dtype):
        weights = lses.to(dtype).softmax(0).nan_to_num()[..., None]
        return {"out": (weights * outs).sum(0), "lse": lses.to(dtype).logsumexp(0)}

    out, lse = fa3.flash_attn_combine(outs, lses)
    assert_accurate({"out": out, "lse": lse}, combined(torch.float64), combined(torch.float32))
    buffer = torch.empty_like(out, dtype=torch.bfloat16)
    assert fa3.flash_attn_combine(outs, lses, buffer)[0] is buffer and torch.equal(buffer, out.bfloat16())
    assert torch.equal(fa3.flash_attn_combine(outs, lses, out_dtype=torch.float16)[0], out.half())


def test_the_plan_fits_the_buffer_that_vllm_copies_it_to():
    given, buffer = vllm_call(grouped(), QUERIES, KEYS), torch.ones(17, dtype=torch.int32)
    plan = fa3.get_scheduler_metadata(4, 30, 50, 4, 2, 16, given["seqused_k"], page_size=16, causal=True)
    buffer[: plan.shape[0]] = plan
    check_varlen(given | {"scheduler_metadata": buffer[: plan.shape[0]], "pack_gqa": False, "sm_margin": 8})


ONE = torch.ones(1)
BAD_VARLEN = [
    *[({x: ONE}, f"{x} was given; it must be None") for x in ("mask_mod", "dynamic_causal", "output_scale", "sfk")],
    ({"cp_world_size": 2}, "cp_world_size was 2; it must be 1"),
    ({"learnable_sink": ONE}, "flash_attn_varlen_func has no argument named 'learnable_sink'"),
    ({"page_table": ONE}, "page_table and block_table were both given"),
    ({"block_table": torch.zeros(3, 4).int()}, "block_table has shape (3, 4); it must be [4, pages]"),
    ({"seqused_k": torch.ones(4)}, "seqused_k has type torch.float32"),
    ({"k_descale": torch.ones(4, 4)}, "k_descale has shape (4, 4); it must be [4, 2]"),
    ({"s_aux": ONE}, "sinks has shape (1,); it must be [4]"),
    ({"out": torch.empty(37, 4, 8)}, "out has shape (37, 4, 8); it must be [37, 4, 16]"),
    ({"attention_chunk": -1}, "attention_chunk was -1"),
    ({"only_qv": True}, "qv must then be given"),
    ({"q_v": torch.ones(37, 4, 16)}, "k_descale and v_descale are not one tensor"),
    ({"q_v": ONE, "fa_version": 4, "return_softmax_lse": True}, "fa_version was 4"),
]  # fmt: skip


@pytest.mark.parametrize(("changes", "message"), BAD_VARLEN, ids=[message for _, message in BAD_VARLEN])
def test_refusals_name_the_argument(changes, message):
    with pytest.raises(attncc.Error, match=re.escape(message)):
        fa3.flash_attn_varlen_func(**vllm_call(grouped(), QUERIES, KEYS) | changes)


BAD_CACHE = [
    ({"score_mod": print}, "score_mod was given"),
    ({"qv": ONE}, "qv has shape (1,)"),
    ({"out": ONE}, "out has shape (1,)"),
    ({"cu_seqlens_k_new": None}, "k has shape (8, 2, 16); it must be [3, seqlen, 2, 16]"),
    ({"cache_seqlens": torch.tensor([0, 64, 0])}, "cache_seqlens"),
    (
        {"cache_batch_idx": torch.tensor([0, 1, 3])},
        "cache_batch_idx holds 3; it must be from 0 to 2, a row of page_table",
    ),
    ({"rotary_seqlens": torch.tensor([0, 0, 79])}, "rotary"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_CACHE, ids=[message for _, message in BAD_CACHE])
def test_a_refused_call_appends_nothing(changes, message):
    given = appending_call(grouped(), [0, 30, 15], [5, 1, 4], [5, 1, 2])
    before = [given[name].clone() for name in ("k_cache", "v_cache")]
    with pytest.raises(attncc.Error, match=re.escape(message)):
        fa3.flash_attn_with_kvcache(**given | changes)
    torch.testing.assert_close([given["k_cache"], given["v_cache"]], before, equal_nan=True, atol=0, rtol=0)


def test_wide_keys_that_lie_apart_are_refused():
    with pytest.raises(attncc.ArgumentError, match="q has 72 columns; with qv it must have at most 64"):
        fa3.flash_attn_with_kvcache(**sglang_mla_call(Draw(heads=(4, 1), dim=72), [1], [20], 32, stored="apart"))
