"""flash_attn's documented meaning in plain PyTorch, one sequence at a time, and calls that are checked against it.

The low-precision baseline of the accuracy rule is the same code, run in the inputs' type.
"""

import math
from itertools import accumulate

import torch

from attncc import flash_attn
from attncc.accuracy import measure


def as_rows(name, x):
    """[..., tokens, columns]"""
    x = x.detach().double().cpu()
    return (x[..., None] if name == "lse" else x.movedim(-4 if name.endswith("kv") else -3, -2)).numpy()


def assert_accurate(found, exact, plain):
    assert found.keys() == exact.keys()
    for name, x in found.items():
        assert x.shape == exact[name].shape, name
        accuracy = measure(*(as_rows(name, y) for y in (x, exact[name], plain[name])))
        assert accuracy.passes, f"{name}: {accuracy}"


def one_sequence(q, k, v, b, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """`out` [seqlen, heads, dim] and `lse` [heads, seqlen] of sequence b."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = torch.einsum("ihd,jhd->hij", q, k) * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
    s = s.to(torch.promote_types(s.dtype, torch.float32))
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if softcap > 0:
        s = softcap * torch.tanh(s / softcap)
    if alibi_slopes is not None:
        s = s - (alibi_slopes[b] if alibi_slopes.ndim == 2 else alibi_slopes).cpu()[:, None, None] * ahead.abs()
    left, right = (math.inf if x < 0 else x for x in window_size)
    keep = (ahead >= -left) & (ahead <= (0 if causal else right))
    empty = ~keep.any(1)
    s = s.masked_fill(~keep & ~empty[:, None], -math.inf)
    out = torch.einsum("hij,jhd->ihd", (s.softmax(-1) * keep).to(v.dtype), v)
    return out, s.logsumexp(-1).masked_fill(empty, math.inf)


class Draw:
    def __init__(self, device="cpu", dtype=torch.float32, heads=(4, 4), dim=16):
        self.device, self.dtype, self.heads, self.dim = device, dtype, heads, dim
        self.generator = torch.Generator().manual_seed(0)

    def values(self, *shape):
        return torch.randn(*shape, self.dim, generator=self.generator).to(self.device, self.dtype)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def block_table(self, batch, blocks):
        return self.indices(torch.randperm(batch * blocks, generator=self.generator).view(batch, blocks).tolist())

    def options(self, batch, alibi=None, **options):
        if alibi:
            shape = (batch, self.heads[0]) if alibi == "per sequence" else self.heads[:1]
            options["alibi_slopes"] = (0.3 * torch.rand(shape, generator=self.generator)).to(self.device)
        return options


def check_with_gradients(draw, ours, theirs, inputs):
    """Both functions take `inputs`, and give `out` and `lse`."""

    def run(function, *place):
        leaves = {name: x.to(*place).detach().requires_grad_() for name, x in inputs.items()}
        out, lse = function(**leaves)
        d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(draw.dtype).to(*place)
        gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
        return {"out": out, "lse": lse} | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}

    found = run(ours, draw.device, draw.dtype)
    assert found["out"].is_contiguous()
    assert (found["out"].dtype, found["lse"].dtype) == (draw.dtype, torch.float32)
    assert_accurate(found, run(theirs, "cpu", torch.float64), run(theirs, "cpu", draw.dtype))


def packed_as(form, q, k, v):
    if form == "qkvpacked_":
        return {"qkv": torch.stack([q, k, v], -3)}
    return {"q": q, "kv": torch.stack([k, v], -3)} if form else {"q": q, "k": k, "v": v}


def unpacked(q=None, k=None, v=None, kv=None, qkv=None):
    return qkv.unbind(-3) if qkv is not None else (q, *kv.unbind(-3)) if kv is not None else (q, k, v)


def check_padded(draw, queries, keys, form="", batch=2, **options):
    options = draw.options(batch, **options)

    def ours(**inputs):
        out, lse, s_dmask = getattr(flash_attn, f"flash_attn_{form}func")(**inputs, **options, return_attn_probs=True)
        assert s_dmask.shape == (0,)
        return out, lse

    def theirs(**inputs):
        results = [one_sequence(*x, b, **options) for b, x in enumerate(zip(*unpacked(**inputs), strict=True))]
        return map(torch.stack, zip(*results, strict=True))

    q, k, v = draw.values(batch, queries, draw.heads[0]), *draw.values(2, batch, keys, draw.heads[1])
    check_with_gradients(draw, ours, theirs, packed_as(form, q, k, v))


def check_varlen(draw, queries, keys, form="", block_size=None, **options):
    options, batch = draw.options(len(queries), **options), len(queries)
    cu_q, cu_k = (draw.indices([0, *accumulate(x)]) for x in (queries, keys))
    sizes = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "max_seqlen_q": max(queries), "max_seqlen_k": max(keys)}
    if form == "qkvpacked_":
        sizes = {"cu_seqlens": cu_q, "max_seqlen": max(queries)}
    if block_size:
        table = sizes["block_table"] = draw.block_table(batch, -(-max(keys) // block_size))

    def ours(**inputs):
        function = getattr(flash_attn, f"flash_attn_varlen_{form}func")
        return function(**inputs, **sizes, **options, return_attn_probs=True)[:2]

    def sequences(x):
        return [x[table[b].cpu()].flatten(0, 1)[:n] for b, n in enumerate(keys)] if block_size else x.split(keys)

    def theirs(**inputs):
        q, k, v = unpacked(**inputs)
        each = zip(q.split(queries), sequences(k), sequences(v), strict=True)
        outs, lses = zip(*(one_sequence(*x, b, **options) for b, x in enumerate(each)), strict=True)
        return torch.cat(outs), torch.cat(lses, 1)

    storage = (table.numel(), block_size) if block_size else (sum(keys),)
    q, k, v = draw.values(sum(queries), draw.heads[0]), *draw.values(2, *storage, draw.heads[1])
    check_with_gradients(draw, ours, theirs, packed_as(form, q, k, v))


def turn(x, position, cos, sin, interleaved):
    """One token's [heads, dim], with each pair of features as a complex number."""
    pairs, turned = cos.shape[1], x.to(torch.float64, copy=True)
    real = 2 * torch.arange(pairs) if interleaved else torch.arange(pairs)
    imaginary = real + (1 if interleaved else pairs)
    z = torch.complex(turned[:, real], turned[:, imaginary])
    z = z * torch.complex(cos[position].double().cpu(), sin[position].double().cpu())
    turned[:, real], turned[:, imaginary] = z.real, z.imag
    return turned.to(x.dtype)


def with_kvcache(
    dtype, q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, rotary_interleaved=True, num_splits=0, **options,
):  # fmt: skip
    """On copies, in `dtype`. Gives `out`, `lse` and the caches."""
    q, k_cache, v_cache, k, v = (x if x is None else x.to("cpu", dtype, copy=True) for x in (q, k_cache, v_cache, k, v))
    size, results = k_cache.shape[1], []
    moves = options.get("causal") or options.get("window_size", (-1, -1)) != (-1, -1)
    for b in range(len(q)):
        rows = block_table[b].tolist() if block_table is not None else [b]
        rows = rows if cache_batch_idx is None else [int(cache_batch_idx[b])]
        places = [(row, n) for row in rows for n in range(size)]
        old = int(cache_seqlens[b]) if torch.is_tensor(cache_seqlens) else cache_seqlens
        old, added = len(places) if old is None else old, 0 if k is None else k.shape[1]
        if rotary_cos is not None:
            for n in range(q.shape[1]):
                q[b, n] = turn(q[b, n], old + n * moves, rotary_cos, rotary_sin, rotary_interleaved)
            for n in range(added):
                k[b, n] = turn(k[b, n], old + n, rotary_cos, rotary_sin, rotary_interleaved)
        for n in range(added):
            k_cache[places[old + n]], v_cache[places[old + n]] = k[b, n], v[b, n]
        first = 0 if cache_leftpad is None else int(cache_leftpad[b])
        seen = torch.tensor(places, dtype=torch.long).reshape(-1, 2)[first : old + added].unbind(1)
        results.append(one_sequence(q[b], k_cache[seen], v_cache[seen], b, **options))
    out, lse = map(torch.stack, zip(*results, strict=True))
    return {"out": out, "lse": lse, "k_cache": k_cache, "v_cache": v_cache}


def cache_arguments(
    draw, lengths, queries=3, added=3, capacity=48, rows=None, leftpad=None, block_size=None, rotary=0, stored="bshd",
    **options,
):  # fmt: skip
    """All of the caches that holds no key is NaN. `lengths` is a list, or one integer or None for a batch of 3."""
    each = lengths if isinstance(lengths, list) else [capacity if lengths is None else lengths] * 3
    batch, heads = len(each), draw.heads[1]
    given = draw.options(batch, **options) | {"q": draw.values(batch, queries, draw.heads[0])}
    given["cache_seqlens"] = draw.indices(lengths) if isinstance(lengths, list) else lengths
    caches = torch.full((2, batch + 2, capacity, heads, draw.dim), math.nan, dtype=draw.dtype, device=draw.device)
    for b, (start, end) in enumerate(zip(leftpad or [0] * batch, each, strict=True)):
        caches[:, rows[b] if rows else b, start:end] = draw.values(2, end - start, heads)
    if block_size:
        table = given["block_table"] = draw.block_table(batch, capacity // block_size)
        caches = caches[:, :batch].reshape(2, -1, block_size, heads, draw.dim)[:, table.flatten().argsort()]
    if stored == "interleaved":
        caches = caches.movedim(0, 2).contiguous().movedim(2, 0)
    given["k_cache"], given["v_cache"] = caches
    if stored == "keys by head":
        given["k_cache"] = caches[0].transpose(1, 2).contiguous().transpose(1, 2)
    if added:
        given["k"], given["v"] = draw.values(2, batch, added, heads)
    if rotary:
        angles = 3 * draw.values(capacity + queries)[:, : rotary // 2]
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    return given | {name: draw.indices(x) for name, x in (("cache_batch_idx", rows), ("cache_leftpad", leftpad)) if x}


def check_cache(given, call=None):
    """`call` stands in for a plain call with these arguments."""
    exact, plain = (with_kvcache(dtype, **given) for dtype in (torch.float64, given["q"].dtype))
    kept = {name: x.clone() for name, x in given.items() if torch.is_tensor(x) and not name.endswith("_cache")}
    out, lse = call() if call else flash_attn.flash_attn_with_kvcache(**given, return_softmax_lse=True)
    assert out.is_contiguous()
    assert_accurate({"out": out, "lse": lse} | {x: given[x] for x in ("k_cache", "v_cache")}, exact, plain)
    assert all(torch.equal(x, given[name]) for name, x in kept.items())


# For two sequences that append a key to caches with room for 16: arguments of which the second's is out of range.
BAD_CACHES = {
    "a negative length": {"cache_seqlens": [3, -1]},
    "a full cache": {"cache_seqlens": [3, 16]},
    "a negative row": {"cache_seqlens": [3, 3], "cache_batch_idx": [0, -1]},
    "padding past the length": {"cache_seqlens": [3, 3], "cache_leftpad": [1, 4]},
    "a negative block": {"cache_seqlens": [3, 3], "block_table": [[0], [-1]]},
    "past the rotary table": {"cache_seqlens": [3, 8], "rotary_cos": None, "rotary_sin": None},
}


def bad_cache_call(name, device, dtype, sequences=slice(None)):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    given = {x: normal(2, 1, 2, 16)[sequences] for x in "qkv"} | {f"{x}_cache": normal(2, 16, 2, 16) for x in "kv"}
    for option, x in BAD_CACHES[name].items():
        given[option] = normal(8, 4) if x is None else torch.tensor(x, dtype=torch.int32, device=device)[sequences]
    return given


def assert_only_its_sequence_fails(name, device, dtype):
    both, first = (bad_cache_call(name, device, dtype, sequences) for sequences in (slice(None), slice(1)))
    found, expected = (flash_attn.flash_attn_with_kvcache(**given) for given in (both, first))
    assert found[1].isnan().all() and torch.equal(found[:1], expected)
    assert all(torch.equal(both[cache], first[cache]) for cache in ("k_cache", "v_cache"))
