"""Checks a case's outputs by the accuracy rule, on some of its heads, with PyTorch on the device that they are on.

A forward is checked on some rows of those heads. A key's gradient sums over every row, so a backward takes them all.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from attncc import accuracy

from .cases import Arrays, Case
from .contenders import torch_dtype
from .sample import spread

SAMPLED_SCORES = {"cpu": 1 << 21, "cuda": 1 << 24}  # also the most that are held at once, if a row has no more
_MOST_HEADS = 32
_FP8_LIFT = 256.0  # as in attncc.accuracy: unlifted, most weights would round to 0


@lru_cache(maxsize=64)
def _spread_on(device: Any, total: int, count: int) -> Any:
    """A copy to the device waits for it, and so for every other process that is using it."""
    return torch.as_tensor(spread(total, count).tolist(), device=device)


class _Formula:
    """One head, unfused: in float64, or else as the rule's plain implementation, which rounds to the case's types."""

    def __init__(self, case: Case, head: Arrays, h: int, exact: bool) -> None:
        self.case, self.exact, self.real = case, exact, torch.float64 if exact else torch.float32
        self.learned = {name: head[name].detach().to(self.real).requires_grad_() for name in case.LEARNED}
        self.mods = case.mods({**head, **self.learned}, torch)
        self.x = {name: head[name][0, 0].to(self.real) for name in head.keys() & {"q", "k", "v", "d_o", "o", "stats"}}
        self.scale = self.mods.scale or case.dim**-0.5
        self.j = torch.arange(len(self.x["k"]), device=head["q"].device)[None]
        self.b, self.h = self.j[:, :1], self.j[:, :1] + h  # `head` is a batch of one, but mods see its own number

    def rounded(self, x: Any, dtype: str) -> Any:
        return x if self.exact else x.to(torch_dtype(dtype)).to(self.real)

    def products(self, rows: Any) -> Any:
        return self.x["q"][rows] @ self.x["k"].T * self.scale

    def scores(self, products: Any, rows: Any) -> Any:
        place = (self.b, self.h, rows[:, None], self.j)
        s = self.mods.score(products, *place) if self.mods.score else products
        return s.masked_fill(~self.mods.mask(*place), -torch.inf) if self.mods.mask else s

    def forward(self, rows: Any) -> dict[str, Any]:
        case, s = self.case, self.scores(self.products(rows), rows).detach()
        lift = _FP8_LIFT if case.dtype.startswith("f8") else 1.0
        o = self.rounded(s.softmax(1) * lift, case.dtype) @ self.x["v"] / lift
        return {"o": self.rounded(o, case.out_dtype), "stats": s.logsumexp(1)}

    def backward(self, most_rows: int) -> dict[str, Any]:
        x, dtype = self.x, self.case.dtype
        sums = {f"d{name}": torch.zeros_like(y) for name, y in ({n: x[n] for n in "qkv"} | self.learned).items()}
        for rows in torch.arange(len(x["q"]), device=self.j.device).split(most_rows):
            saved = {name: x[name][rows] for name in ("o", "stats")} if "o" in x else self.forward(rows)
            d_o, products = x["d_o"][rows], self.products(rows).requires_grad_()
            s = self.scores(products, rows)
            weights = (s.detach() - saved["stats"][:, None]).exp()
            d_s = weights * (d_o @ x["v"].T - (d_o * saved["o"]).sum(1, keepdim=True))
            d_products, *shares = torch.autograd.grad(s, [products, *self.learned.values()], d_s)
            d_products = self.rounded(d_products, dtype)
            sums["dq"][rows] = d_products @ x["k"] * self.scale
            sums["dk"] += d_products.T @ x["q"][rows] * self.scale
            sums["dv"] += self.rounded(weights, dtype).T @ d_o
            for name, share in zip(self.learned, shares, strict=True):
                sums[f"d{name}"] += share
        return sums | {name: self.rounded(sums[name], dtype) for name in ("dq", "dk", "dv")}


class Check:
    """If `inputs` holds `o` and `stats`, a backward takes them as given."""

    def __init__(self, case: Case, inputs: Arrays) -> None:
        self._case, budget = case, SAMPLED_SCORES[inputs["q"].device.type]
        count = min(max(1 if case.backward else 2, budget // (case.queries * case.keys)), _MOST_HEADS)
        self._heads = [divmod(int(n), case.heads) for n in spread(case.batch * case.heads, count)]
        if case.backward and case.LEARNED:  # a table's gradient sums over the batch
            self._heads = [(b, case.heads - 1) for b in range(case.batch)]
        self._most_rows = max(1, budget // (len(self._heads) * case.keys))
        self.exact, self._plain = (
            self._joined([self._results(case.head_of(inputs, b, h), h, exact) for b, h in self._heads])
            for exact in (True, False)
        )

    def _rows(self, x: Any) -> Any:
        """Of a head's array [1, 1, rows, ...]."""
        return _spread_on(x.device, x.shape[2], self._most_rows)

    def _results(self, head: Arrays, h: int, exact: bool) -> Arrays:
        formula = _Formula(self._case, head, h, exact)
        return formula.backward(self._most_rows) if self._case.backward else formula.forward(self._rows(head["q"]))

    def _joined(self, heads: list[Arrays]) -> dict[str, Any]:
        def join(name: str) -> Any:
            parts = [head[name] for head in heads if name in head]
            return (
                torch.stack(parts).sum(0)[-1]
                if name[1:] in self._case.LEARNED
                else torch.cat([x.flatten() for x in parts])
            )

        return {name: join(name).detach().double().cpu().numpy() for name in self._case.results}

    def __call__(self, outputs: Arrays) -> dict[str, accuracy.Accuracy]:
        case = self._case
        tables = {name: x for name, x in outputs.items() if name[1:] in case.LEARNED}
        heads = [case.head_of({name: outputs[name] for name in outputs.keys() - tables}, *at) for at in self._heads]
        sampled = [{name: x if case.backward else x[0, 0, self._rows(x)] for name, x in y.items()} for y in heads]
        found = self._joined([*sampled, tables])
        return {name: accuracy.measure(found[name], exact, self._plain[name]) for name, exact in self.exact.items()}
