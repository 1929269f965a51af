"""Checks a case's outputs by the accuracy rule, on some of its heads, with PyTorch on the device that they are on.

A forward is checked on some rows of those heads. A key's gradient sums over every row, so a backward takes them all,
of every head that shares the key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any, TypeAlias

import torch

from attncc import accuracy
from attncc.testing.rounding import P_SCALES, ErrorSum, Rounding, Softmax, stored
from attncc.testing.scalar_ops import Array

from .cases import Arrays, Case
from .implementations import torch_dtype
from .sample import evenly_spaced

SAMPLED_SCORES = {"cpu": 1 << 21, "cuda": 1 << 24}  # also the most that are held at once, if a row has no more
_MOST_HEADS = 32

Heads: TypeAlias = dict[str, list[Array]]  # each result, for each sampled head


@lru_cache(maxsize=64)
def _sample_indices_on(device: Any, total: int, count: int) -> Any:
    """Cached, because a copy to the device synchronises with every process that is using it."""
    return torch.as_tensor(evenly_spaced(total, count).tolist(), device=device)


def _as_rows(x: Any) -> Array:
    """One head's result, as [rows, columns] on the host."""
    return (x.reshape(-1, x.shape[-1]) if x.ndim > 1 else x[:, None]).detach().double().cpu().numpy()


class _Table:
    """A learned table, as a mod reads it. Each read has a value for each score, so that it has a slope for each."""

    def __init__(self, values: Any) -> None:
        self.values, self.error = values.requires_grad_(), ErrorSum(0, 0)
        self.scores: Sequence[int] = ()  # the shape of the block that is being read for
        self.reads: list[Any] = []

    def __getitem__(self, indices: Any) -> Any:
        """The gradient of `index_select` is far quicker than that of indexing, where indices repeat."""
        places = torch.arange(self.values.numel(), device=self.values.device).view(self.values.shape)[indices]
        self.reads.append(
            self.values.flatten().index_select(0, places.flatten()).view(places.shape).expand(self.scores)
        )
        return self.reads[-1]

    def add_errors(self, s: Any, errors_of: Callable[[Any], ErrorSum]) -> None:
        for read in self.reads:
            terms = errors_of(*torch.autograd.grad(s, read, torch.ones_like(s), retain_graph=True))
            sums = (torch.autograd.grad(read, self.values, x, retain_graph=True)[0] for x in terms)
            self.error = self.error.plus(ErrorSum(*sums))


class _Formula:
    """One head, unfused: in float64, or else as the rule's baseline, which rounds to the case's types.

    In float64 it also fills `bounds`, with how far rounding can move each result.
    """

    def __init__(self, case: Case, head: Arrays, h: int, exact: bool) -> None:
        self.case, self.exact, self.real = case, exact, torch.float64 if exact else torch.float32
        self.tables = {name: _Table(head[name].detach().to(self.real)) for name in case.LEARNED}
        self.learned = {name: table.values for name, table in self.tables.items()}
        self.mods = case.mods({**head, **self.tables}, torch)
        self.x = {name: head[name][0, 0].to(self.real) for name in head.keys() & {"q", "k", "v", "d_o", "o", "stats"}}
        self.scale = self.mods.scale or case.dim**-0.5
        self.j = torch.arange(len(self.x["k"]), device=head["q"].device)[None]
        self.b, self.h = self.j[:, :1], self.j[:, :1] + h  # `head` is a batch of one, but mods see its own number
        self.sink = head["sinks"][h].to(self.real) if "sinks" in head else None
        self.rounding = Rounding(torch, case.dtype, "f32")
        self.bounds: dict[str, Any] = {}

    def rounded(self, x: Any, dtype: str) -> Any:
        return x if self.exact else x.to(torch_dtype(dtype)).to(self.real)

    def products(self, rows: Any) -> Any:
        return self.x["q"][rows] @ self.x["k"].T * self.scale

    def scores(self, products: Any, rows: Any) -> Any:
        place = (self.b, self.h, rows[:, None], self.j)
        for table in self.tables.values():
            table.scores, table.reads = products.shape, []
        s = self.mods.score(products, *place) if self.mods.score else products
        return s.masked_fill(~self.mods.mask(*place), -torch.inf) if self.mods.mask else s

    def softmax(self, rows: Any, scores: Any, weights: Any) -> Softmax:
        return Softmax(self.x["q"][rows], self.x["k"], self.x["v"], self.scale, scores, weights)

    def forward(self, rows: Any) -> dict[str, Any]:
        case, s = self.case, self.scores(self.products(rows), rows).detach()
        weights, lse, p_scale = s.softmax(1), s.logsumexp(1), P_SCALES.get(case.dtype, 1.0)
        if self.sink is not None:
            weights, lse = weights * (lse - self.sink).sigmoid()[:, None], lse.logaddexp(self.sink)
        o = self.rounded(weights * p_scale, case.dtype) @ self.x["v"] / p_scale
        if self.exact:
            errors = self.rounding.forward(self.softmax(rows, s, weights), o)
            self.bounds["o"] = stored(torch, o, errors.out, case.out_dtype)
            self.bounds["stats"] = stored(torch, lse, errors.lse[:, 0], "f32")
        return {"o": self.rounded(o, case.out_dtype), "stats": lse}

    def _gradients(self, most_rows: int) -> tuple[dict[str, Any], Any, ErrorSum, ErrorSum]:
        """This head's gradients before they are rounded, and the errors of dq, dk and dv."""
        x, dtype = self.x, self.case.dtype
        sums = {f"d{name}": torch.zeros_like(y) for name, y in ({n: x[n] for n in "qkv"} | self.learned).items()}
        dq_error, dk_error, dv_error = torch.zeros_like(x["q"]), ErrorSum(0, 0), ErrorSum(0, 0)
        for rows in torch.arange(len(x["q"]), device=self.j.device).split(most_rows):
            saved = {name: x[name][rows] for name in ("o", "stats")} if "o" in x else self.forward(rows)
            d_o, products = x["d_o"][rows], self.products(rows).requires_grad_()
            s = self.scores(products, rows)
            weights = (s.detach() - saved["stats"][:, None]).exp()
            d_weights, delta = d_o @ x["v"].T, (d_o * saved["o"]).sum(1, keepdim=True)
            if self.exact:
                (slope,) = torch.autograd.grad(s, products, torch.ones_like(s), retain_graph=True)
                softmax, out_error = self.softmax(rows, s.detach(), weights), self.bounds.get("o")
                errors = self.rounding.backward(softmax, d_o, saved["o"], d_weights, delta, slope, out_error)
                dq_error[rows], dk_error, dv_error = errors.dq, dk_error.plus(errors.dk), dv_error.plus(errors.dv)
                for table in self.tables.values():
                    table.add_errors(s, partial(errors.terms, weights))
            d_s = weights * (d_weights - delta)
            d_products, *shares = torch.autograd.grad(s, [products, *self.learned.values()], d_s)
            d_products = self.rounded(d_products, dtype)
            sums["dq"][rows] = d_products @ x["k"] * self.scale
            sums["dk"] += d_products.T @ x["q"][rows] * self.scale
            sums["dv"] += self.rounded(weights, dtype).T @ d_o
            for name, share in zip(self.learned, shares, strict=True):
                sums[f"d{name}"] += share
        return sums, dq_error, dk_error, dv_error

    def backward(self, most_rows: int, group: Iterable[_Formula]) -> dict[str, Any]:
        """`group` is the other heads that share k and v."""
        dtype, (sums, dq_error, dk_error, dv_error) = self.case.dtype, self._gradients(most_rows)
        for other in group:
            shares, _, dk_share, dv_share = other._gradients(most_rows)
            sums |= {name: sums[name] + shares[name] for name in ("dk", "dv")}
            dk_error, dv_error = dk_error.plus(dk_share), dv_error.plus(dv_share)
        if self.exact:
            found = {"dq": dq_error, "dk": dk_error.bound, "dv": dv_error.bound}
            self.bounds = {name: stored(torch, sums[name], error, dtype) for name, error in found.items()}
            self.bounds |= {f"d{name}": table.error.bound for name, table in self.tables.items()}
        return sums | {name: self.rounded(sums[name], dtype) for name in ("dq", "dk", "dv")}


class Check:
    """If `inputs` holds `o` and `stats`, a backward takes them as given."""

    def __init__(self, case: Case, inputs: Arrays) -> None:
        self._case, budget = case, SAMPLED_SCORES[inputs["q"].device.type]
        scores = case.queries * case.keys * (case.group if case.backward else 1)
        count = min(max(1 if case.backward else 2, budget // scores), _MOST_HEADS)
        self._heads = [divmod(int(n), case.heads) for n in evenly_spaced(case.batch * case.heads, count)]
        if case.backward and case.LEARNED:  # a table's gradient sums over the batch
            self._heads = [(b, case.heads - 1) for b in range(case.batch)]
        self._most_rows = max(1, budget // (len(self._heads) * case.keys))
        (self.exact, self._bounds), (self._baseline, _) = (self._results(inputs, exact) for exact in (True, False))

    def _rows(self, x: Any) -> Any:
        """The sampled rows of a head's array [1, 1, rows, ...]."""
        return _sample_indices_on(x.device, x.shape[2], self._most_rows)

    def _results(self, inputs: Arrays, exact: bool) -> tuple[Heads, Heads]:
        """The reference results of the sampled heads, and their rounding bounds."""
        case, results, bounds = self._case, [], []
        for b, h in self._heads:
            head = case.head_of(inputs, b, h)
            formula = _Formula(case, head, h, exact)
            if case.backward:
                others = (n for n in range(case.heads) if n != h and n // case.group == h // case.group)
                group = (_Formula(case, case.head_of(inputs, b, n), n, exact) for n in others)
                results.append(formula.backward(self._most_rows, group))
            else:
                results.append(formula.forward(self._rows(head["q"])))
            bounds.append(formula.bounds)
        return self._by_name(results), self._by_name(bounds)

    def _by_name(self, heads: Sequence[Arrays]) -> Heads:
        found = {}
        for name in self._case.results:
            parts = [head[name] for head in heads if name in head]
            if parts and name[1:] in self._case.LEARNED:
                parts = [torch.stack(parts).sum(0)[-1][None]]
            found[name] = [_as_rows(x) for x in parts]
        return found

    def __call__(self, outputs: Arrays) -> dict[str, accuracy.Accuracy]:
        case = self._case
        tables = {name: x for name, x in outputs.items() if name[1:] in case.LEARNED}
        heads = [case.head_of({name: outputs[name] for name in outputs.keys() - tables}, *at) for at in self._heads]
        sampled = [{name: x if case.backward else x[0, 0, self._rows(x)] for name, x in y.items()} for y in heads]
        return {
            name: accuracy.worst(
                accuracy.measure(*arrays)
                for arrays in zip_longest(found, self.exact[name], self._baseline[name], self._bounds[name])
            )
            for name, found in self._by_name([*sampled, tables]).items()
        }
