"""FlashAttention 3's meaning in plain PyTorch, one sequence at a time, and calls that are checked against it."""

import math
from itertools import accumulate

import torch
from flash_attn_cases import assert_accurate, turn

from attncc import flash_attn_interface

VLLM_NAMES = {"block_table": "page_table", "s_aux": "sinks", "q_v": "qv"}
SCORE_ARGUMENTS = (
    "softmax_scale", "causal", "window_size", "softcap", "attention_chunk", "sinks", "alibi_slopes",
    "q_descale", "k_descale", "v_descale",
)  # fmt: skip


def one_sequence(
    q, k, v, qv, b, softmax_scale=None, causal=False, window_size=None, softcap=0.0, attention_chunk=None, sinks=None,
    alibi_slopes=None, q_descale=None, k_descale=None, v_descale=None,
):  # fmt: skip
    """`out` [seqlen, heads, dim] and `lse` [heads, seqlen] of sequence b."""
    group, real = q.shape[1] // k.shape[1], torch.promote_types(q.dtype, torch.float32)
    each = [torch.ones(k.shape[1]) if x is None else x[b].cpu() for x in (q_descale, k_descale, v_descale)]
    q_factor, k_factor, v_factor = (x.to(real).repeat_interleave(group) for x in each)
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    s = torch.einsum("ihd,jhd->hij", q, k).to(real) * k_factor[:, None, None]
    if qv is not None:
        s = s + torch.einsum("ihd,jhd->hij", qv, v) * v_factor[:, None, None]
    size = q.shape[-1] + (0 if qv is None else qv.shape[-1])
    s = s * q_factor[:, None, None] * (size**-0.5 if softmax_scale is None else softmax_scale)
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    i, j = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    if alibi_slopes is not None:
        s = s - alibi_slopes.cpu()[:, None, None] * (i - j).abs()
    left, right = (math.inf if x < 0 else x for x in window_size or (-1, -1))
    keep = (j >= i - left) & (j <= i + (0 if causal else right))
    if attention_chunk:
        start = i - i % attention_chunk
        keep &= (j >= start) & (j < start + attention_chunk)
    sink = torch.full(s.shape[:1], -math.inf) if sinks is None else sinks.cpu()
    s = torch.cat([s.masked_fill(~keep, -math.inf), sink.to(real)[:, None, None].expand(-1, len(q), 1)], -1)
    empty = s.isneginf().all(-1, keepdim=True)
    s = s.masked_fill(empty, 0)
    out = torch.einsum("hij,jhd->ihd", s.softmax(-1).masked_fill(empty, 0)[..., :-1].to(v.dtype), v)
    return (out * v_factor[:, None]).to(v.dtype), s.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


def places(x, b, offsets=None, used=None, table=None, row=None, first=0):
    """The index of sequence b's tokens in `x`, by its first one or two axes."""
    if offsets is not None and table is None:
        return (torch.arange(int(offsets[b]), int(offsets[b + 1] if used is None else offsets[b] + used[b])),)
    size = x.shape[1]
    whole = size * (1 if table is None else table.shape[1]) if offsets is None else offsets.diff()[b]
    j = torch.arange(first, int(whole if used is None else used[b]))
    row = b if row is None else int(row)
    if table is None:
        return torch.full_like(j, row), j
    return table[row].cpu().long()[j // size], j % size


def attend_each(q, k, v, qv, rows, keys, given):
    """`rows` and `keys` hold each sequence's places. Padding gets zeros and an lse of -inf."""
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = torch.full(q.shape[:-1], -math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    options = {name: x for name, x in given.items() if name in SCORE_ARGUMENTS}
    for b, (i, j) in enumerate(zip(rows, keys, strict=True)):
        out[i], each = one_sequence(q[i], k[j], v[j], None if qv is None else qv[i], b, **options)
        lse[i] = each.T
    return {"out": out, "lse": lse.transpose(-1, -2)}


def varlen(dtype, **given):
    given = {VLLM_NAMES.get(name, name): x for name, x in given.items()}
    q, k, v, qv = (x if x is None else x.to("cpu", dtype) for x in map(given.get, ("q", "k", "v", "qv")))
    cu_q, cu_k = given.get("cu_seqlens_q"), given.get("cu_seqlens_k")
    batch = range(len(q) if cu_q is None else len(cu_q) - 1)
    rows = [places(q, b, cu_q, given.get("seqused_q")) for b in batch]
    keys = [places(k, b, cu_k, given.get("seqused_k"), given.get("page_table")) for b in batch]
    return attend_each(q, k, v, qv, rows, keys, given)


def stored(x, name, b, given):
    """A new key or value of sequence b, as an 8-bit cache holds it."""
    cache_type = given["k_cache"].dtype
    if given[name].dtype != cache_type and f"{name}_descale" in given:
        x = (x.float() / given[f"{name}_descale"][b, :, None].cpu()).to(cache_type).to(x.dtype)
    return x.to(cache_type).to(x.dtype) if cache_type.itemsize == 1 else x


def with_kvcache(dtype, **given):
    """On copies, in `dtype`. Gives `out`, `lse` and the caches."""
    names = ("q", "k_cache", "v_cache", "qv", "k", "v")
    q, k_cache, v_cache, qv, k, v = (x if x is None else x.to("cpu", dtype, copy=True) for x in map(given.get, names))
    cu_q, table, cos, sin = map(given.get, ("cu_seqlens_q", "page_table", "rotary_cos", "rotary_sin"))
    batch = len(q) if cu_q is None else len(cu_q) - 1
    lengths = given.get("cache_seqlens", k_cache.shape[1] * (1 if table is None else table.shape[1]))
    lengths = torch.as_tensor(lengths).cpu().expand(batch)
    moves = bool(given.get("causal") or given.get("attention_chunk") or given.get("window_size", (-1, -1)) != (-1, -1))
    rows, keys = [places(q, b, cu_q) for b in range(batch)], []
    for b in range(batch):
        new = [] if k is None else list(zip(*places(k, b, given.get("cu_seqlens_k_new")), strict=True))
        row, first = (given[x][b] if x in given else None for x in ("cache_batch_idx", "cache_leftpad"))
        keys.append(places(k_cache, b, None, lengths + len(new), table, row, int(first or 0)))
        if cos is not None:
            start, interleaved = int(given.get("rotary_seqlens", lengths)[b]), given.get("rotary_interleaved", True)
            for n, i in enumerate(zip(*rows[b], strict=True)):
                q[i] = turn(q[i], start + n * moves, cos, sin, interleaved)
            for n, j in enumerate(new):
                k[j] = turn(k[j], start + n, cos, sin, interleaved)
        for n, j in enumerate(new):
            place = tuple(x[n - len(new)] for x in keys[b])
            k_cache[place], v_cache[place] = stored(k[j], "k", b, given), stored(v[j], "v", b, given)
    return attend_each(q, k_cache, v_cache, qv, rows, keys, given) | {"k_cache": k_cache, "v_cache": v_cache}


def plain_type(q):
    return torch.bfloat16 if q.itemsize == 1 else q.dtype


def check_varlen(given, call=None):
    """`call` stands in for a plain call with these arguments."""
    out, lse = call() if call else flash_attn_interface.flash_attn_varlen_func(**given, return_softmax_lse=True)
    assert out is given.get("out", out) and out.dtype == plain_type(given["q"])
    assert_accurate({"out": out, "lse": lse}, varlen(torch.float64, **given), varlen(out.dtype, **given))


def check_cache(given, call=None):
    exact, plain = (with_kvcache(dtype, **given) for dtype in (torch.float64, plain_type(given["q"])))
    out, lse, *_ = call() if call else flash_attn_interface.flash_attn_with_kvcache(**given, return_softmax_lse=True)
    assert out is given.get("out", out)
    assert_accurate({"out": out, "lse": lse} | {x: given[x] for x in ("k_cache", "v_cache")}, exact, plain)


def offsets(draw, lengths):
    return draw.indices([0, *accumulate(lengths)])


def pool(draw, lengths, page_size, pages, columns):
    """A shuffled pool [pages, page_size, heads, columns], which is NaN where it holds no key, and its table."""
    table = draw.block_table(len(lengths), pages)
    rows = torch.full((table.numel(), page_size, draw.heads[1], columns), math.nan)
    for b, length in enumerate(lengths):
        rows[places(rows, b, None, lengths, table)] = torch.randn(length, *rows.shape[2:], generator=draw.generator)
    return rows.to(draw.device, draw.dtype), table


def vllm_call(draw, queries, keys, page_size=16, pages=4, cache_type=None, **options):
    """A mixed batch as vLLM's FlashAttention back end passes it: K and V side by side, and two tokens of padding."""
    rows, table = pool(draw, keys, page_size, pages, 2 * draw.dim)
    k, v = rows.to(cache_type or draw.dtype).chunk(2, -1)
    q, shape = draw.values(sum(queries) + 2, draw.heads[0]), (len(keys), draw.heads[1])
    scales = 0.5 + torch.rand(2, *shape, generator=draw.generator) if cache_type else torch.ones(2, 1, 1)
    k_descale, v_descale = scales.to(draw.device).expand(2, *shape)
    return {
        "q": q, "k": k, "v": v, "out": torch.empty_like(q), "cu_seqlens_q": offsets(draw, queries),
        "max_seqlen_q": max(queries), "seqused_k": draw.indices(keys), "max_seqlen_k": max(keys), "softmax_scale": 0.2,
        "causal": True, "alibi_slopes": None, "window_size": None, "block_table": table, "softcap": 0,
        "scheduler_metadata": None, "fa_version": 3, "q_descale": None, "k_descale": k_descale, "v_descale": v_descale,
        "dynamic_causal": None, "num_splits": 0, "s_aux": None, "mask_mod": None, "aux_tensors": None,
    } | options  # fmt: skip


def appending_call(draw, lengths, queries, added, cache_type=None, **options):
    """Packed queries and new keys, with RoPE, over pages."""
    rows, table = pool(draw, lengths, 16, 4, 2 * draw.dim)
    (k_cache, v_cache), angles = rows.to(cache_type or draw.dtype).chunk(2, -1), 3 * draw.values(80)[:, :4]
    k, v = draw.values(2, sum(added), draw.heads[1])
    return {
        "q": draw.values(sum(queries), draw.heads[0]), "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v,
        "rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "cache_seqlens": draw.indices(lengths),
        "page_table": table, "cu_seqlens_q": offsets(draw, queries), "cu_seqlens_k_new": offsets(draw, added),
    } | options  # fmt: skip


def sglang_mla_call(draw, queries, keys, rank, page_size=16, pages=4, stored="v, k", **options):
    """Absorbed MLA as SGLang passes it. `draw.dim` is the size of the part that has RoPE."""
    rows, table = pool(draw, keys, page_size, pages, rank + draw.dim)
    v, k = rows.split([draw.dim, rank], -1)[::-1] if stored == "k, v" else rows.split([rank, draw.dim], -1)
    k, v = (k.clone(), v.clone()) if stored == "apart" else (k, v)
    qv = torch.randn(sum(queries), draw.heads[0], rank, generator=draw.generator).to(draw.device, draw.dtype)
    return {
        "q": draw.values(*qv.shape[:2]), "k_cache": k, "v_cache": v, "qv": qv, "page_table": table,
        "cache_seqlens": draw.indices(keys), "cu_seqlens_q": offsets(draw, queries),
        "cu_seqlens_k_new": offsets(draw, keys), "max_seqlen_q": max(queries), "causal": True, "ver": 3,
    } | options  # fmt: skip
