"""Attention written out in PyTorch, and FlexAttention's well-known mods, for the tests of `attncc.torch`."""

import math

import numpy as np
import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention.flex_attention import and_masks, or_masks

from attncc import accuracy


def draw(*shapes, dtype=torch.float64, device="cpu", grad=True, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(grad) for shape in shapes]


def on_grid(mod, shape, device, scores=None):
    """The mod at every (b, h, i, j), evaluated by PyTorch one element at a time."""
    given = [] if scores is None else [scores]
    for axis in reversed(range(4)):
        mod = torch.vmap(mod, (*[0] * len(given), *[0 if n == axis else None for n in range(4)]))
    with TransformGetItemToIndex():
        return mod(*given, *(torch.arange(size, device=device) for size in shape))


def written_out(q, k, v, score_mod=None, mask_mod=None, keep=None, bias=0, sinks=None, scale=None):
    """out and lse. Sums are at least f32. What attncc defines as rounded to the inputs' type is rounded here too:
    the weights, the gradient of the scores, and the `out` in the backward's D = d_out . out.
    """
    real = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    products = q.to(real) @ k.to(real).mT
    if products.requires_grad:
        products.register_hook(lambda gradient: gradient.to(q.dtype).to(real))
    scores = products * (q.shape[-1] ** -0.5 if scale is None else scale) + bias
    if score_mod:
        scores = on_grid(score_mod, scores.shape, q.device, scores).to(real)
    for kept in (keep, mask_mod and on_grid(mask_mod, scores.shape, q.device)):
        scores = scores if kept is None else scores.masked_fill(~kept, -math.inf)
    logits = scores if sinks is None else torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    is_empty = (logits == -math.inf).all(-1)
    lse = logits.masked_fill(is_empty[..., None], 0).logsumexp(-1)
    out = (scores - lse[..., None]).exp().to(v.dtype).to(real) @ v.to(real)
    out = out - (lse - lse.detach())[..., None] * (out.to(v.dtype) - out).detach()
    return out.to(v.dtype), lse.masked_fill(is_empty, -math.inf)


def with_gradients(results, inputs):
    """The results, then the gradients of a loss that weighs each of their elements differently."""
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    weights = draw(*(x.shape for x in results), dtype=torch.bfloat16, device=results[0].device, grad=False, seed=1)
    found = torch.autograd.grad(results, inputs, [w.to(x.dtype) for w, x in zip(weights, results, strict=True)])
    return [x.detach() for x in (*results, *found)]


def assert_same(found, expected):
    """For float64 on both sides."""
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)


def assert_accurate(found, exact, plain):
    for n, tensors in enumerate(zip(found, exact, plain, strict=True)):
        assert tensors[0].shape == tensors[1].shape and tensors[0].dtype == tensors[2].dtype
        measured = accuracy.measure(*(np.asarray(x.detach().double().cpu()) for x in tensors))
        assert measured.passes, (n, measured)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def sliding_window(size):
    return and_masks(causal, lambda b, h, q_idx, kv_idx: q_idx - kv_idx <= size)


def prefix_lm(lengths):
    return or_masks(lambda b, h, q_idx, kv_idx: kv_idx < lengths[b], causal)


def documents(document, starts):
    def mask(b, h, q_idx, kv_idx):
        inner = causal(b, h, q_idx - starts[document[q_idx]], kv_idx - starts[document[kv_idx]])
        return (document[q_idx] == document[kv_idx]) & inner

    return mask


def shifted(mask, offset):
    return lambda b, h, q_idx, kv_idx: mask(b, h, q_idx + offset, kv_idx)


def neighbourhood(width, height, size):
    def mask(b, h, q_idx, kv_idx):
        x = (q_idx // height).clamp(size // 2, width - 1 - size // 2)
        y = (q_idx % height).clamp(size // 2, height - 1 - size // 2)
        return ((x - kv_idx // height).abs() <= size // 2) & ((y - kv_idx % height).abs() <= size // 2)

    return mask


def dilated(size, step):
    return lambda b, h, q_idx, kv_idx: (torch.abs(q_idx - kv_idx) <= size) & (torch.abs(q_idx - kv_idx) % step == 0)


def alibi(heads):
    return lambda score, b, h, q_idx, kv_idx: score + (kv_idx - q_idx) * torch.exp2(-((h + 1) * 8.0 / heads))


def soft_cap(cap):
    return lambda score, b, h, q_idx, kv_idx: cap * torch.tanh(score / cap)


def relative_bias(table):
    def mod(score, b, h, q_idx, kv_idx):
        score += table[h, torch.clamp(kv_idx - q_idx, -4, 4) + 4]
        return score

    return mod


def well_known(length, device="cpu", dtype=torch.float64):
    """By name: a score mod, a mask mod, and the tensors that they learn. They are for B = 2 and H = 4."""
    table, gains = draw((4, 9), (4,), device=device, dtype=dtype, seed=2)
    starts = torch.tensor([0, length // 3, length // 3 + 1], device=device)
    document = torch.bucketize(torch.arange(length, device=device), starts[1:], right=True, out_int32=True)
    return {
        "causal": (None, causal, []),
        "sliding window": (None, sliding_window(length // 4), []),
        "prefix LM": (None, prefix_lm(torch.tensor([3, length // 2], device=device)), []),
        "documents": (None, documents(document, starts), []),
        "offset": (None, shifted(causal, torch.tensor(-2, device=device)), []),
        "NATTEN": (None, neighbourhood(length // 6, 6, 3), []),
        "dilated": (None, dilated(8, 2), []),
        "ALiBi": (alibi(4), causal, []),
        "soft cap": (soft_cap(2), sliding_window(5), []),
        "relative bias": (relative_bias(table), None, [table]),
        "evaluated by PyTorch": (lambda s, b, h, i, j: s * gains[2] + (gains * 2)[h] * (i > j), None, [gains]),
        "hidden by score": (lambda s, b, h, i, j: torch.where(i >= j + 1, s, -float("inf")), None, []),
    }
