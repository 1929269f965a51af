"""Ring attention against the one-process result. Every rank draws the same whole tensors, and checks all of them."""

import math

import torch
import torch.distributed as dist

import attncc
import attncc.torch
from attncc.accuracy import measure
from attncc.distributed import ring_attention, shard, unshard

BATCH, HEADS = 2, 4


def nothing(draw, queries, keys):
    return {}, {}


def with_sinks(draw, queries, keys):
    sinks = draw(HEADS).index_fill(0, torch.tensor(1, device=draw(0).device), -math.inf).requires_grad_()
    return {"sinks": sinks}, {"sinks": sinks}


def everything(draw, queries, keys):
    """Each of these goes wrong if it meets a position in a shard, or is applied in another order."""
    table, gain, bias = (x.requires_grad_() for x in (draw(HEADS, 16), draw(keys), draw(BATCH, 1, queries, keys)))
    document = (draw(max(queries, keys)) > 1.2).cumsum(0)
    options, learned = with_sinks(draw, queries, keys)
    options |= {
        "score_mod": lambda s, b, h, i, j: s * (1 + 0.2 * gain[j]) + table[h, (i - j) % 16],
        "mask_mod": lambda b, h, i, j: (document[i] == document[j]) | (j % 3 == b),
        "mask": draw(BATCH, 1, 1, keys) > -1,
        "alibi": 0.1 * draw(BATCH, HEADS).abs(),
    }
    return options | {"bias": bias, "softcap": 3.0}, learned | {"table": table, "gain": gain, "bias": bias}


def with_lengths(draw, queries, keys):
    options, learned = with_sinks(draw, queries, keys)
    sizes = {"seq_len_q": [queries - 9, 3], "seq_len_kv": [5, keys - 1]}
    return options | {name: torch.tensor(x, device=draw(0).device) for name, x in sizes.items()}, learned


def with_filled_rows(draw, queries, keys):
    """Their `lse` is the fill itself, whichever keys it counts."""
    bias = draw(queries, keys)
    bias[2::5], bias[3::5] = -1e30, torch.finfo(torch.float32).min
    return {"bias": bias}, {}


def with_dropout_mask(draw, queries, keys):
    return {"dropout_mask": draw(queries, keys) > -0.5, "dropout_scale": 1.4, "scale": 0.3 + 0 * draw(1)}, {}


def with_block_mask(draw, queries, keys):
    return {"block_mask": attncc.block_mask(lambda b, h, i, j: i // 8 >= j // 8, None, None, queries, keys)}, {}


def with_tile_bits(draw, queries, keys):
    bits = (1000 * draw(BATCH, 1, -(-queries // 128), -(-keys // 1024))).long().to(torch.uint8)
    return {"block_mask": bits}, {}


def check_ring(
    layout, queries=48, keys=None, extras=nothing, dtype=torch.float32, device="cpu", dim=16, members=None, cuts=None,
    **options,
):  # fmt: skip
    """`members` are the ranks of a subgroup. `cuts` splits contiguous shards at places of its own."""
    group = dist.new_group(members) if members else None
    if members and dist.get_rank() not in members:
        return
    keys, generator = queries if keys is None else keys, torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def part(x):
        return x.tensor_split(cuts, 2)[dist.get_rank(group)] if cuts else shard(x, group, layout=layout)

    shapes = [(queries, HEADS, dim), (keys, 2, dim), (keys, 2, dim), (queries, HEADS, dim)]
    *inputs, d_out = (draw(BATCH, *shape).transpose(1, 2).to(dtype) for shape in shapes)
    d_lse, (more, learned) = draw(BATCH, HEADS, queries), extras(draw, queries, keys)
    options |= more | {"return_lse": True}
    for x, side in zip([*inputs, d_out], ("q", "kv", "kv", "q"), strict=True):
        for b, length in enumerate(options.get(f"seq_len_{side}", ())):
            x[b, :, length:] = math.nan

    def results(attention, dtype):
        leaves = {name: x.to(dtype).detach().requires_grad_() for name, x in zip("qkv", inputs, strict=True)}
        out, lse = attention(*leaves.values())
        assert out.dtype == dtype
        leaves |= learned
        gradients = torch.autograd.grad([out, lse], list(leaves.values()), [d_out.to(dtype), d_lse])
        return {"out": out, "lse": lse} | dict(zip(leaves, gradients, strict=True))

    def whole(q, k, v):
        return attncc.torch.attention(q, k, v, **options)

    def ring(q, k, v):
        return [
            unshard(x, group, layout=layout)
            for x in ring_attention(*map(part, (q, k, v)), group, layout=layout, **options)
        ]

    found, exact = results(ring, dtype), results(whole, torch.float32)
    for name in ("q", "k", "v", *learned):  # each rank has its share
        found[name] = found[name].contiguous()
        dist.all_reduce(found[name], group=group)
    plain = results(whole, dtype)
    for name, x in found.items():
        assert x.shape == exact[name].shape, name
        rows = (y.detach().double().cpu().numpy() for y in (x, exact[name], plain[name]))
        accuracy = measure(*(y[..., None] if name == "lse" else y for y in rows))
        assert accuracy.passes, f"{name}: {accuracy}"
