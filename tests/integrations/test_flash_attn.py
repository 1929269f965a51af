"""`attncc.flash_attn` against flash_attn's documented meaning in float64. The tests that always run share 7 kernels."""

import inspect
import re

import pytest

import attncc

torch = pytest.importorskip("torch")

from flash_attn_cases import BAD_CACHES, Draw, bad_cache_call, cache_arguments, check_cache, check_padded, check_varlen  # noqa: E402

from attncc import flash_attn  # noqa: E402

CAPPED = {"softcap": 1.5, "alibi": "per sequence"}
BANDS = [{"causal": True}, {"window_size": (5, 2)}, {"window_size": [-7, 0]}, {"window_size": (3, 9), "causal": True}]
COMMON = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "func": f"q, k, v, {COMMON}",
    "kvpacked_func": f"q, kv, {COMMON}",
    "qkvpacked_func": f"qkv, {COMMON}",
    "varlen_func": f"q, k, v, {OFFSETS}, {COMMON}, block_table=None",
    "varlen_kvpacked_func": f"q, kv, {OFFSETS}, {COMMON}",
    "varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {COMMON}",
    "with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
    "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
}


def grouped(**settings):
    return Draw(heads=(4, 2), **settings)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_those_of_the_package(name):
    parameters = inspect.signature(getattr(flash_attn, f"flash_attn_{name}")).parameters.values()
    assert ", ".join(str(x.replace(annotation=x.empty)) for x in parameters) == SIGNATURES[name]


@pytest.mark.parametrize("band", BANDS, ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "form"), [(9, 30, ""), (30, 9, ""), (1, 20, "kvpacked_"), (21, 21, "qkvpacked_")]
)
def test_bands_align_the_last_query_and_key(queries, keys, form, band):
    check_padded(Draw(), queries, keys, form, softmax_scale=0.4, softcap=-1.0, **band)


@pytest.mark.parametrize("band", BANDS[:2], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "form"),
    [([5, 0, 17, 3], [20, 4, 6, 0], ""), ([1, 9], [13, 9], "kvpacked_"), ([7, 22], [7, 22], "qkvpacked_")],
)
@pytest.mark.sampled(2)
def test_packed_sequences_are_capped_before_alibi(queries, keys, form, band):
    check_varlen(Draw(), queries, keys, form, **CAPPED, **band)


@pytest.mark.parametrize(
    "options", [{}, {"alibi": "per head"}, {"alibi": "per head", "softcap": 2.0, "causal": True}], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.sampled(1)
def test_grouped_heads_in_16_bits(dtype, options):
    check_padded(grouped(dtype=dtype), 70, 90, **options)


def test_packed_queries_meet_blocks_of_keys():
    check_varlen(grouped(), [5, 1, 17], [20, 33, 6], block_size=16, causal=True, **CAPPED)


def test_dropout_follows_pytorchs_seed_and_the_backward_repeats_it():
    q, k = Draw().values(2, 1, 16, 4)
    v = torch.eye(16)[None, :, None].repeat(1, 1, 4, 1).requires_grad_()  # so that `out` is the weights
    torch.manual_seed(0)
    first, second = (flash_attn.flash_attn_func(q, k, v, 0.25) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(flash_attn.flash_attn_func(q, k, v, 0.25), first) and not torch.equal(first, second)
    weights = (torch.einsum("bihd,bjhd->bihj", q, k) / 4).softmax(-1)
    torch.testing.assert_close(first, weights * (first != 0) / 0.75)
    assert 0.2 < (first == 0).float().mean() < 0.3
    torch.testing.assert_close(torch.autograd.grad(first.sum(), v)[0][0, :, :, 0], first[0].sum(0).T)


STORAGE = {
    "rows": {},
    "chosen rows": {"rows": [4, 0, 2]},
    "chosen rows, keys by head": {"rows": [1, 4, 3], "stored": "keys by head"},
    "blocks": {"block_size": 16},
    "left padding": {"leftpad": [0, 11, 45], **CAPPED},
    "left padding in chosen rows": {"leftpad": [0, 3, 40], "rows": [3, 1, 4], "stored": "interleaved", **CAPPED},
}
STEPS = {
    "append": {"causal": True},
    "decode": {"causal": True, "queries": 1, "added": 1, "rotary": 16, "num_splits": 4},
    "partial rotary": {"causal": True, "queries": 5, "rotary": 8},
    "halves in a window": {"window_size": (6, 1), "queries": 2, "rotary": 12, "rotary_interleaved": False},
    "only read": {"causal": True, "added": 0},
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("storage", STORAGE)
def test_caches(storage, step):
    check_cache(cache_arguments(grouped(), [0, 14, 45], **STORAGE[storage], **STEPS[step]))


@pytest.mark.parametrize("storage", ["rows", "chosen rows", "blocks"])
def test_one_length_for_all(storage):
    check_cache(cache_arguments(grouped(), 15, **STORAGE[storage], **STEPS["partial rotary"]))


@pytest.mark.parametrize(
    "case",
    [
        {"lengths": [0, 14, 45], "rotary": 8},  # no band: every query is turned by the first one's place
        {"lengths": None, "added": 0},
        {"lengths": None, "added": 0, "block_size": 16, "softcap": 2.0, "alibi": "per head"},
        {"lengths": None, "added": 0, "leftpad": [0, 11, 48]},
        {"lengths": [0, 14, 33], "rows": [4, 0, 2], "capacity": 37, "alibi": "per head"},
        {"lengths": [700, 3, 1000], "capacity": 1024, "queries": 1, "added": 1, "rows": [4, 0, 2]},
        {"lengths": [700, 3, 1000], "capacity": 1024, "queries": 1, "added": 1, "num_splits": 1},
        {"lengths": 0, "added": 0, "capacity": 0, "rows": [4, 0, 2]},
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_other_caches(case):
    check_cache(cache_arguments(grouped(), **case))


def test_decoding_token_by_token_equals_one_causal_step():
    whole = cache_arguments(grouped(), 0, queries=20, added=20, rotary=8, causal=True, block_size=16)
    stepped = whole | {name: whole[name].clone() for name in ("k_cache", "v_cache")}
    outs = [
        flash_attn.flash_attn_with_kvcache(
            **stepped | {"cache_seqlens": n} | {x: whole[x][:, n : n + 1] for x in "qkv"}, return_softmax_lse=True
        )[0]
        for n in range(20)
    ]
    expected, _ = flash_attn.flash_attn_with_kvcache(**whole, return_softmax_lse=True)
    torch.testing.assert_close(torch.cat(outs, 1), expected)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.sampled(1)
def test_a_step_compiles_into_one_graph(storage):
    torch.compiler.reset()
    given = cache_arguments(grouped(), [0, 14, 45], **STORAGE[storage], **STEPS["partial rotary"])
    step = torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    check_cache(given, lambda: step(**given, return_softmax_lse=True))


def test_rows_of_a_cache_compile_with_dynamic_shapes():
    torch.compiler.reset()
    given = cache_arguments(grouped(), [0, 14, 45], rows=[4, 0, 2], causal=True)
    step = torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend="eager")
    check_cache(given, lambda: step(**given, return_softmax_lse=True))


def test_fake_tensors_are_not_read():
    with torch._subclasses.FakeTensorMode():
        x, offsets = torch.zeros(5, 4, 16), torch.zeros(3, dtype=torch.int32)
        assert flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, 4, 4).shape == x.shape


def test_training_compiles_into_one_graph(monkeypatch):
    for name in ("flash_attn_func", "flash_attn_varlen_func"):
        compiled = torch.compile(getattr(flash_attn, name), fullgraph=True, backend="aot_eager")
        monkeypatch.setattr(flash_attn, name, compiled)
    for n in range(3):  # sizes and numbers become symbols when they change
        check_padded(Draw(), 9 + n, 30 + n, window_size=(5 + n, 2), softmax_scale=0.3 + n / 10)
        check_varlen(Draw(), [5, 17 + n], [20 + n, 6], causal=True, **CAPPED)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.zeros(3, 4, 16)}, "q has shape (3, 4, 16); it must be [batch, seqlen, heads, dim]"),
        ({"q": torch.zeros(6, 1, 4, 16)}, "k_cache has 5 rows"),
        ({"q": torch.zeros(3, 1, 3, 16)}, "k_cache has 2 heads; that must divide the 3 of q"),
        ({"v": None}, "v was NoneType"),
        ({"k": torch.zeros(3, 3, 2, 16).half()}, "k has type torch.float16"),
        ({"k": torch.zeros(3, 3, 1, 16)}, "k has shape (3, 3, 1, 16); it must be [3, seqlen, 2, 16]"),
        ({"k": None, "v": None}, "rotary_cos or rotary_sin was given without k and v"),
        ({"rotary_sin": None}, "rotary_sin was NoneType"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.zeros(60, 9)), "rotary_cos has 9 columns"),
        (
            dict.fromkeys(["rotary_cos", "rotary_sin"], torch.zeros(47, 4)),
            "it must be from 0 to 44, for its new tokens to lie within the 47 rows",
        ),
        ({"cache_seqlens": None}, "cache_seqlens was None"),
        ({"cache_seqlens": 46}, "cache_seqlens was 46; it must be at most 45"),
        ({"cache_seqlens": 2.0}, "cache_seqlens was 2.0; it must be an integer"),
        ({"cache_seqlens": integers(0, 46, 1)}, "cache_seqlens holds 46; it must be from 0 to 45"),
        ({"cache_seqlens": integers(0, -1, 1)}, "cache_seqlens holds -1"),
        ({"cache_seqlens": torch.zeros(3)}, "cache_seqlens has type torch.float32"),
        ({"cache_seqlens": integers(0, 1, 1).to("meta")}, "cache_seqlens is on meta"),
        ({"cache_batch_idx": integers(0, 5, 1)}, "cache_batch_idx holds 5; it must be from 0 to 4"),
        ({"cache_leftpad": integers(0, 15, 1)}, "cache_leftpad holds 15; it must be from 0 to its cache_seqlens, 14"),
        ({"block_table": integers([0], [-1], [2])}, "block_table holds -1"),
        ({"block_table": integers([0], [1], [2]), "cache_leftpad": integers(0, 0, 0)}, "takes no cache_leftpad"),
        ({"block_table": integers([0], [1], [2]), "cache_batch_idx": integers(0, 1, 2)}, "takes no cache_batch_idx"),
        ({"alibi_slopes": torch.zeros(2, 4)}, "alibi_slopes has shape (2, 4); it must be [3, 4]"),
        ({"window_size": 5}, "window_size was 5"),
        ({"softmax_scale": float("nan")}, "softmax_scale was nan"),
        ({"softcap": "30"}, "softcap was '30'"),
        ({"causal": "yes"}, "causal was 'yes'"),
        ({"num_splits": -1}, "num_splits was -1"),
        ({"cache_seqlens": integers(0, 1, 1).numpy()}, "cache_seqlens was array"),
        ({"window_size": (torch.tensor(2.5), 0)}, "window_size was (tensor(2.5"),
        ({"softcap": torch.ones(4)}, "softcap was tensor"),
        ({"causal": torch.ones(3).bool()}, "causal was tensor"),
    ],
    ids=lambda x: x[:40] if isinstance(x, str) else "",
)
def test_a_refused_call_leaves_the_cache_as_it_was(changes, message):
    given = cache_arguments(grouped(), [0, 14, 45], rotary=8, causal=True) | changes
    before = given["k_cache"].clone()
    with pytest.raises(attncc.Error, match=re.escape(message)):
        flash_attn.flash_attn_with_kvcache(**given)
    torch.testing.assert_close(given["k_cache"], before, rtol=0, atol=0, equal_nan=True)


def test_other_refusals():
    x, offsets = torch.zeros(2, 5, 4, 16), integers(0, 1, 5)
    for message, function, *arguments in [
        ("dropout_p was 1.0", "func", x, x, x, 1.0),
        ("return_attn_probs was True and dropout_p", "func", x, x, x, 0.1, None, False, (-1, -1), 0, None, False, True),
        ("k has shape (1, 5, 4, 16); it must be [2, seqlen, heads, 16]", "func", x, x[:1], x),
        ("softcap requires a gradient", "func", x, x, x, 0.0, None, False, (-1, -1), torch.ones(()).requires_grad_()),
        ("max_seqlen_q was tensor", "varlen_func", x[0], x[0], x[0], offsets, offsets, offsets.diff(), 4),
        ("q was ndarray", "func", x.numpy(), x, x),
        ("it must be [batch, seqlen, 3, heads, dim]", "qkvpacked_func", x),
        ("it must be [tokens, 2, heads, dim]", "varlen_kvpacked_func", x[0], x, offsets, offsets, 4, 4),
        ("max_seqlen_k was 3; it must be at least 4", "varlen_func", x[0], x[0], x[0], offsets, offsets, 4, 3),
        ("cu_seqlens_k has shape (2,); it must be [3]", "varlen_func", x[0], x[0], x[0], offsets, offsets[:2], 4, 4),
    ]:
        with pytest.raises(attncc.Error, match=re.escape(message)):
            getattr(flash_attn, f"flash_attn_{function}")(*arguments)


@pytest.mark.parametrize("name", BAD_CACHES)
@pytest.mark.sampled(2)
def test_a_bad_place_that_the_adapter_cannot_read_is_left_to_the_kernels(name, monkeypatch):
    """As under torch.compile."""
    given, untouched = (bad_cache_call(name, "cpu", torch.float32) for _ in range(2))
    with pytest.raises(attncc.ArgumentError, match=r"cache_|block_table|rotary_cos"):
        flash_attn.flash_attn_with_kvcache(**given)
    monkeypatch.setattr(flash_attn.cache, "is_readable", lambda x: False)
    with pytest.raises(attncc.ArgumentError, match=r"(cache_\w+|page_table) holds"):
        flash_attn.flash_attn_with_kvcache(**given)
    assert all(torch.equal(given[cache], untouched[cache]) for cache in ("k_cache", "v_cache"))
    if "cache_batch_idx" in given or "cache_leftpad" in given:
        with pytest.raises(attncc.ArgumentError, match="gives sequence 1 the length -1"):
            flash_attn.flash_attn_with_kvcache(**given | {"k": None, "v": None})


def test_blocks_that_have_left_the_window_may_be_freed():
    torch.manual_seed(0)
    (q, k, v), caches = torch.randn(3, 1, 1, 2, 16), torch.randn(2, 4, 8, 2, 16)
    options = {"k": k, "v": v, "cache_seqlens": 27, "window_size": (9, 0)}
    expected = flash_attn.flash_attn_with_kvcache(q, *caches, block_table=integers([0, 1, 2, 3]), **options)
    caches[:, :2] = caches[:, 2, :2] = torch.nan
    found = flash_attn.flash_attn_with_kvcache(q, *caches, block_table=integers([-1, 99, 2, 3]), **options)
    assert torch.equal(found, expected)
    with pytest.raises(attncc.ArgumentError, match="block_table holds -1"):
        flash_attn.flash_attn_with_kvcache(q, *caches, block_table=integers([0, 1, -1, 3]), **options)
