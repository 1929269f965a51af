"""The meaning of a backward node, on the same blocks of scores as the forward. It takes `o` and `lse` as given."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from attncc.dialects.core.values import Val
from attncc.dialects.graph.backward import SdpaBackwardOp
from attncc.testing.rounding import Softmax
from attncc.testing.scalar_ops import Array

from .derivatives import Differentiated, Share
from .formula import OUT_FACTORS, SCORE_FACTORS, Arithmetic, Formula, blocks, score_places
from .storage import StoredRows

_BLOCK_ELEMENTS = 2**19  # scores held at a time, once for each value of the mod
# By the LSE's dtype: the magnitude above which it is recomputed, and its relative tolerance then.
_LARGE_LSE = {"f32": (2.0**7, 2.0**-19), "f64": (2.0**13, 2.0**-48)}


def forward_results(node: SdpaBackwardOp, tensors: Mapping[Val, Array], arithmetic: Arithmetic) -> dict[Val, Array]:
    """What the forward gives for the node's inputs `o` and `lse`."""
    formula = Formula(node, tensors, arithmetic)
    formula.wanted = {name: node.tensors[name] for name in ("o", "lse")}
    return formula.results()


def add_at(total: Array, places: Sequence[Array], values: Array) -> None:
    """Scatter-adds `values`, a block of scores, at `places`, indices that broadcast to it."""
    shape = np.broadcast_shapes((1, 1, 1, 1), *map(np.shape, places))
    values = values.sum(axis=tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    np.add.at(total[None], (np.zeros(shape, np.intp), *places), values)


class Recomputed(NamedTuple):
    """One block of a backward. `capped` are the scores before the mod, and `d_weights` is dP."""

    softmax: Softmax
    live: Array
    filled: Array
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
        self.large_lse, self.lse_tolerance = _LARGE_LSE[node.tensors["lse"].element]
        self.mod = None if node.score_mod is None else Differentiated(node.score_mod, tensors, node.captures, real)
        self.sums = {name[1:]: np.zeros(given[name[1:]].shape, real) for name in self.wanted}
        numbered = {name: np.arange(math.prod(given[name].shape[:-1])) for name in "kv"}
        numbered = {name: rows.reshape(*given[name].shape[:-1], 1) for name, rows in numbered.items()}
        self.row_numbers = StoredRows("kv", given | numbered, self.shape[0], self.shape[3])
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
        p = i + (k.shape[2] - self.queries.lengths[batches.start]) * (numbers["align"] == "bottom_right")
        s = capped = products = q @ k.swapaxes(2, 3)
        scale = self._product(SCORE_FACTORS, b, h)
        live, values, filled = np.zeros(s.shape, bool), [], np.False_
        if j.size:
            biased, filled = self._biased(s, b, h, i, j, p)
            s = capped = self._capped(biased)
            self._check_score_reads(capped, filled, b, h, i, j, p)
            values = self.mod.values(capped, b, h, i, j) if self.mod else []
            s = np.asarray(np.where(filled, biased, values[self.mod.result] if self.mod else capped))
            live = self._visible(b, h, i, j, p) & (s != -np.inf) & ~np.isinf(lse)
        sink = self.given["sinks"].ravel().astype(real)[h] if "sinks" in self.given else real.type(-np.inf)
        row_max, rest = self._split_lse(lse, np.where(live, s, -np.inf), sink, np.abs(products * scale))
        if "sinks" in self.sums:
            weight = np.exp(sink - row_max - rest)
            terms = np.where(~np.isinf(lse) & (sink != -np.inf), -weight * delta, 0)
            add_at(self.sums["sinks"].ravel(), [h], terms)
            self._observe_sinks(h, terms, weight, row)
        if not j.size:
            return
        weights, keep = np.where(live, np.exp(s - row_max - rest), 0), self._keep(b, h, i, j)
        factor = self._product((*OUT_FACTORS, "scale_o"), b, h)
        d_weights = np.where(keep, d_o @ v.swapaxes(2, 3), 0) * factor
        softmax = Softmax(q, k, v, scale, s, weights, keep * factor)
        block = Recomputed(softmax, live, filled, capped, values, d_o, row["o"], d_weights, delta)
        self._observe_backward((batches, heads, rows), block)
        d_s, shares = self._pull_back(block, np.where(live, weights * (d_weights - delta), 0))
        for share in shares:
            if (total := self.sums.get(f"capture{share.capture}")) is not None:
                add_at(total, share.places, share.values)
        if (total := self.sums.get("bias")) is not None:
            total = total.reshape((1,) * (4 - total.ndim) + total.shape)
            add_at(total, score_places(total.shape, b, h, i, j), d_s)
        d_s = operand(d_s)
        if "q" in self.sums:
            part(self.sums["q"])[...] = np.where(live.any(axis=3, keepdims=True), d_s @ k * scale, 0)
        dk += d_s.swapaxes(2, 3) @ q * scale
        dv += operand(np.where(keep, weights, 0)).swapaxes(2, 3) @ d_o * factor

    def _split_lse(self, lse: Array, s: Array, sink: Array, terms: Array) -> tuple[Array, Array]:
        """The LSE as row max + log(row sum). A large one has lost digits, which the scores restore if they match it."""
        row_max = np.maximum(s.max(axis=3, keepdims=True, initial=-np.inf), sink)
        rest = np.log(np.exp(s - row_max).sum(axis=3, keepdims=True) + np.exp(sink - row_max))
        size = np.maximum(np.abs(lse), terms.max(axis=3, keepdims=True, initial=0, where=np.isfinite(terms)))
        restored = (np.abs(lse) > self.large_lse) & (lse - row_max - rest <= self.lse_tolerance * size)
        return np.where(restored, row_max, lse), np.where(restored, rest, 0)

    def _pull_back(self, x: Recomputed, d_s: Array) -> tuple[Array, list[Share]]:
        """Takes dS back through the score mod and the softcap. A mask's fill value has skipped both."""
        live, shares = x.live & ~x.filled, list[Share]()
        inner = np.where(live, d_s, 0)
        if self.mod:
            inner, shares = self.mod.pull_back(x.mod_values, inner, live)
        if softcap := self.numbers["softcap"]:
            inner = inner * (1 - np.square(x.capped / softcap))
        return np.where(live, inner, d_s), shares

    def _observe_sinks(self, heads: Array, terms: Array, weights: Array, row: Mapping[str, Array]) -> None:
        """Lets a subclass see what each row of a block adds to `dsinks`."""

    def _observe_backward(self, block: tuple[slice, ...], x: Recomputed) -> None:
        """Lets a subclass see each block that has keys."""
