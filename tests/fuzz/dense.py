"""Attention and its gradients from dense scores, by PyTorch on any device, and the accuracy rule on them."""

import torch
from torch.nn.functional import pad

from attncc import accuracy
from attncc.core import dtypes
from attncc.testing.rounding import ErrorSum, Rounding, Softmax, stored


class Dense:
    """In float64 with `bounds`, or else as the rule's low-precision baseline. A sink is one more key, of zeros.

    `call` is a `torch_calls.Call`.
    """

    def __init__(self, call, exact):
        self.call, self.exact, self.dtype = call, exact, call.leaves["q"].dtype
        self.real = torch.float64 if exact else torch.float32
        has_tanh = bool(call.cap) or "tanh" in (call.score_body or "")
        self.rounding, self.bounds = Rounding(torch, dtypes.canonical(self.dtype), approximates=has_tanh), {}
        self.leaves = {name: x.detach().to(self.real).requires_grad_() for name, x in call.leaves.items()}
        q, k, v = (self.leaves[name].detach() for name in "qkv")
        self.group = q.shape[1] // k.shape[1]
        k, v = (pad(x.repeat_interleave(self.group, 1), (0, 0, 0, 1)) for x in (k, v))
        self.products = (q @ k.mT * call.scale).requires_grad_()
        self.scores = call.scores(self.products, self.leaves)
        s = self.scores.detach()
        is_empty = (s == -torch.inf).all(-1, keepdim=True)
        self.softmax = Softmax(q, k, v, call.scale, s, s.softmax(-1).masked_fill(is_empty, 0))
        self.results = {"out": self.rounded(self.rounded(self.softmax.weights) @ v), "lse": s.logsumexp(-1, True)}
        if exact:
            errors = self.rounding.forward(self.softmax, self.results["out"])
            self.bound("out", errors.out, self.dtype)
            self.bound("lse", errors.lse, torch.float32)
        if call.d_out is not None:
            self.backward(call.d_out.to(self.real), 0 if call.d_lse is None else call.d_lse.to(self.real))

    def rounded(self, x, dtype=None):
        return x if self.exact else x.to(dtype or self.dtype).to(self.real)

    def bound(self, name, error, dtype):
        self.bounds[name] = stored(torch, self.results[name], error, dtypes.canonical(dtype))

    def by_key_head(self, x):
        return x[:, :, :-1].unflatten(1, (-1, self.group)).sum(2)

    def backward(self, d_out, d_lse):
        (q, k, v, scale, _, weights, *_), out = self.softmax, self.results["out"]
        learned = {name: x for name, x in self.leaves.items() if name not in ("q", "k", "v")}
        d_weights, delta = d_out @ v.mT, (d_out * out).sum(-1, keepdim=True) - d_lse
        d_scores, wrt = weights * (d_weights - delta), [self.products, *learned.values()]
        d_products, *others = torch.autograd.grad(self.scores, wrt, d_scores, retain_graph=True)
        d_products = self.rounded(d_products)
        sums = dict(zip(learned, others, strict=True)) | {
            "q": d_products @ k * scale,
            "k": self.by_key_head(d_products.mT @ q * scale),
            "v": self.by_key_head(self.rounded(weights).mT @ d_out),
        }
        self.results |= {f"d{name}": self.rounded(x, self.call.leaves[name].dtype) for name, x in sums.items()}
        if not self.exact:
            return
        (slope,) = torch.autograd.grad(self.scores, self.products, torch.ones_like(weights))
        errors = self.rounding.backward(self.softmax, d_out, out, d_weights, delta, slope, self.bounds["out"])
        self.bound("dq", errors.dq, self.dtype)
        for name, terms in (("dk", errors.dk), ("dv", errors.dv)):
            self.bound(name, ErrorSum(*map(self.by_key_head, terms)).bound, self.dtype)
        for name, leaf in learned.items():
            added, terms = self.call.added(name, leaf), errors.terms(weights, slope.abs().clamp(min=1))
            total = ErrorSum(*(torch.autograd.grad(added, leaf, x, retain_graph=True)[0] for x in terms))
            self.bound(f"d{name}", total.bound, self.call.leaves[name].dtype)


def measure(call, found):
    exact, baseline = Dense(call, exact=True), Dense(call, exact=False).results
    measured = {}
    for name, x in found.items():
        arrays = torch.stack([y.double() for y in (x, exact.results[name], baseline[name], exact.bounds[name])])
        measured[name] = accuracy.measure(*arrays.cpu().numpy())
    return measured
