"""One backward node, step by step, on the same blocks of scores as the forward. It takes `o` and `lse` as given."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from attncc.dialects.backward import SdpaBackwardOp
from attncc.dialects.values import Val
from attncc.rounding import Softmax
from attncc.scalar_ops import Array

from .derivatives import Differentiated
from .formula import Arithmetic, Formula, blocks, score_places
from .storage import Side

_BLOCK_ELEMENTS = 2**19  # scores held at a time, once for each value of the mod
_LARGEST_LSE = {"f32": 2.0**24, "f64": 2.0**53}  # past it, an lse has lost log(sum_exp), and its row passes nothing


def forward_results(node: SdpaBackwardOp, tensors: Mapping[Val, Array], arithmetic: Arithmetic) -> dict[Val, Array]:
    """What the forward gives for the node's inputs `o` and `lse`."""
    formula = Formula(node, tensors, arithmetic)
    formula.wanted = {name: node.tensors[name] for name in ("o", "lse")}
    return formula.results()


def add_at(total: Array, places: Sequence[Array], values: Array) -> None:
    """`values` has the shape of a block of scores, and the places broadcast to it."""
    shape = np.broadcast_shapes((1, 1, 1, 1), *map(np.shape, places))
    values = values.sum(axis=tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    np.add.at(total[None], (np.zeros(shape, np.intp), *places), values)


class Recomputed(NamedTuple):
    """One block of a backward. `capped` are the scores before the mod, and `d_weights` is dP."""

    softmax: Softmax
    live: Array
    capped: Array
    mod_values: list[Array]
    d_o: Array
    o: Array
    d_weights: Array
    delta: Array


class GradientFormula(Formula):
    """`sums` holds each gradient, by the name of the input that it belongs to."""

    def __init__(self, node: SdpaBackwardOp, tensors: Mapping[Val, Array], arithmetic: Arithmetic) -> None:
        super().__init__(node, tensors, arithmetic)
        given, real = self.given, arithmetic.real
        self.largest_lse = _LARGEST_LSE[node.accumulator]
        self.score_mod = None  # `_scores` stops before the mod
        self.mod = None if node.score_mod is None else Differentiated(node.score_mod, tensors, node.captures, real)
        self.sums = {name[1:]: np.zeros(given[name[1:]].shape, real) for name in self.wanted}
        numbered = {name: np.arange(math.prod(given[name].shape[:-1])) for name in "kv"}
        numbered = {name: rows.reshape(*given[name].shape[:-1], 1) for name, rows in numbered.items()}
        self.row_numbers = Side("kv", given | numbered, self.shape[0], self.shape[3])
        self.by_query = {name: given[name] for name in ("q", "d_o", "o")}
        for name in given.keys() & {"lse", "d_lse"}:
            self.by_query[name] = (given[name].T if self.queries.packed else given[name]).reshape(
                *given["q"].shape[:-1], 1
            )

    @np.errstate(all="ignore")
    def results(self) -> dict[Val, Array]:
        batch, heads, queries, keys = self.shape
        head_size = max(self.given["q"].shape[-1], self.given["v"].shape[-1])
        most = _BLOCK_ELEMENTS // (max(keys, head_size) * max(queries, head_size))
        for batches, group in blocks((batch, heads), min(most, heads) if self.has_lengths else most):
            self._add_heads(batches, group)
        return {x: self.sums[name[1:]] for name, x in self.wanted.items()}

    def _add_heads(self, batches: slice, heads: slice) -> None:
        shared = {name: np.r_[heads] // (self.shape[1] // self.given[name].shape[1]) for name in "kv"}
        k, v = (self.keys.keys(name, batches, shared[name]).astype(self.arithmetic.real) for name in "kv")
        k, v, totals = self.arithmetic.operand(k), self.arithmetic.operand(v), [np.zeros_like(k), np.zeros_like(v)]
        for (rows,) in blocks([self.queries.lengths[batches.start]], max(_BLOCK_ELEMENTS // (k.shape[2] + 1), 16)):
            self._add_rows(batches, heads, rows, k, v, *totals)
        for name, total in zip("kv", totals, strict=True):
            if name in self.sums:
                numbers = self.row_numbers.keys(name, batches, shared[name])[..., 0]
                np.add.at(self.sums[name].reshape(-1, total.shape[-1]), numbers, total)

    def _add_rows(self, batches: slice, heads: slice, rows: slice, k: Array, v: Array, dk: Array, dv: Array) -> None:
        def part(x: Array) -> Array:
            return self.queries.rows(x, batches)[:, heads, rows]

        numbers, real, operand = self.numbers, self.arithmetic.real, self.arithmetic.operand
        row = {name: part(x).astype(real) for name, x in self.by_query.items()}
        q, d_o, lse = operand(row["q"]), operand(row["d_o"]), row["lse"]
        delta = (row["d_o"] * row["o"]).sum(axis=3, keepdims=True) - row.get("d_lse", 0)
        b, h, i, j = np.ogrid[batches, heads, rows, : k.shape[2]]
        counts = ~(np.abs(lse) > self.largest_lse)
        if "sinks" in self.sums:
            sink = self.given["sinks"].ravel().astype(real)[h]
            terms = np.where(counts & (sink != -np.inf), -np.exp(sink - lse) * delta, 0)
            add_at(self.sums["sinks"].ravel(), [h], terms)
            self._observe_sinks(h, terms, np.exp(sink - lse), row)
        if not j.size:
            return
        p = i + (k.shape[2] - self.queries.lengths[batches.start]) * (numbers["align"] == "bottom_right")
        s = capped = self._scores(q @ k.swapaxes(2, 3), b, h, i, j, p)
        values = self.mod.values(capped, b, h, i, j) if self.mod else []
        if self.mod:
            s = np.broadcast_to(values[self.mod.result], s.shape)
        live = self._visible(b, h, i, j, p) & (s != -np.inf) & counts
        weights, keep = np.where(live, np.exp(s - lse), 0), self._keep(b, h, i, j)
        factor = math.prod(numbers[x] for x in ("dropout_scale", "scale_s", "descale_s", "descale_v", "scale_o"))
        scale = numbers["descale_q"] * numbers["descale_k"] * numbers["scale"]
        d_weights = np.where(keep, d_o @ v.swapaxes(2, 3), 0) * factor
        softmax = Softmax(q, k, v, scale, s, weights, keep * factor)
        block = Recomputed(softmax, live, capped, values, d_o, row["o"], d_weights, delta)
        self._observe_backward((batches, heads, rows), block)
        d_s = np.where(live, weights * (d_weights - delta), 0)
        if self.mod:
            d_s, shares = self.mod.pull_back(values, d_s, live)
            for share in shares:
                if (total := self.sums.get(f"capture{share.capture}")) is not None:
                    add_at(total, share.places, share.values)
        if softcap := numbers["softcap"]:
            d_s = np.where(live, d_s * (1 - np.square(capped / softcap)), 0)
        if (total := self.sums.get("bias")) is not None:
            total = total.reshape((1,) * (4 - total.ndim) + total.shape)
            add_at(total, score_places(total.shape, b, h, i, j), d_s)
        d_s = operand(d_s)
        if "q" in self.sums:
            part(self.sums["q"])[...] = np.where(live.any(axis=3, keepdims=True), d_s @ k * scale, 0)
        dk += d_s.swapaxes(2, 3) @ q * scale
        dv += operand(np.where(keep, weights, 0)).swapaxes(2, 3) @ d_o * factor

    def _observe_sinks(self, heads: Array, terms: Array, weights: Array, row: Mapping[str, Array]) -> None:
        """Sees what each row of a block adds to `dsinks`."""

    def _observe_backward(self, block: tuple[slice, ...], x: Recomputed) -> None:
        """Sees each block that has keys."""
