"""The formulas of an attention node, which also bound the rounding error of each element of their results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from attncc.core import dtypes
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.values import Val
from attncc.dialects.graph import SdpaOp
from attncc.dialects.graph.backward import SdpaBackwardOp
from attncc.testing.rounding import TANH_ERROR, ErrorSum, Rounding, Softmax, stored, unit_roundoff
from attncc.testing.scalar_ops import Array

from .derivatives import Share
from .formula import Arithmetic, Formula, score_places
from .gradients import GradientFormula, Recomputed, add_at


def rounding_of(node: SdpaOp) -> Rounding:
    given = dtypes.FROM_MLIR[node.q.element]
    operand = node.mma_dtype or given
    is_capped = bool(node.softcap) or "softcap" in node.tensors
    has_tanh = is_capped or (node.score_mod is not None and "math.tanh" in (op.name for op in ops_of(node.score_mod)))
    return Rounding(np, operand, node.accumulator, unit_roundoff(operand) > unit_roundoff(given), has_tanh)


class BoundedFormula(Formula):
    def __init__(self, node: SdpaOp, tensors: Mapping[Val, Array], arithmetic: Arithmetic) -> None:
        super().__init__(node, tensors, arithmetic)
        self.rounding, self.out_error = rounding_of(node), np.zeros_like(self.out)
        self.errors = {name: np.zeros_like(self.statistics[name]) for name in ("lse", "max", "amax_s")}

    def _cap_errors(self, s: Array, b: Array, h: Array, i: Array, j: Array, p: Array) -> Array | float:
        if not (self.numbers["softcap"] and (mod := self.mods.get("score_mod"))):
            return 0.0
        capped = self._capped(self._biased(s, b, h, i, j, p)[0])
        errors = np.abs(mod(capped * (1 + TANH_ERROR), b, h, i, j) - mod(capped, b, h, i, j))
        return np.nan_to_num(errors, posinf=0)

    def _observe(self, block: tuple[slice, ...], softmax: Softmax) -> None:
        def part(x: Array) -> Array:
            return self.queries.rows(x, block[0])[:, block[1], block[2]]

        errors = self.rounding.forward(softmax, part(self.out))
        part(self.out_error)[...], part(self.errors["lse"])[...] = errors.out, errors.lse[..., 0]
        near_the_max = softmax.scores + errors.scores >= softmax.scores.max(axis=3, keepdims=True, initial=-np.inf)
        part(self.errors["max"])[...] = errors.scores.max(axis=3, initial=0, where=near_the_max)
        part(self.errors["amax_s"])[...] = errors.weights.max(axis=3, initial=0)

    @np.errstate(all="ignore")
    def bounds(self, results: Mapping[Val, Array]) -> dict[Val, Array]:
        errors = self.errors | {"sum_exp": self.statistics["sum_exp"] * (self.errors["lse"] + self.errors["max"])}
        errors = {name: x.T if self.queries.packed else x for name, x in errors.items()}
        errors |= {"o": self.out_error * abs(self.numbers["scale_o"]), "amax_o": self.out_error}
        return {
            x: stored(np, results[x], errors[name], dtypes.FROM_MLIR[x.element])
            for name, x in self.wanted.items()
            if name in errors
        }


class BoundedGradientFormula(GradientFormula):
    def __init__(self, node: SdpaBackwardOp, tensors: Mapping[Val, Array], arithmetic: Arithmetic) -> None:
        super().__init__(node, tensors, arithmetic)
        self.rounding = rounding_of(node)
        self.errors = {name: ErrorSum(np.zeros_like(x), np.zeros_like(x)) for name, x in self.sums.items()}

    def _add(self, name: str, places: Sequence[Array], terms: ErrorSum) -> None:
        for total, values in zip(self.errors.get(name, ()), terms, strict=False):
            add_at(total.reshape((1,) * (len(places) - total.ndim) + total.shape), places, values)

    def _observe_sinks(self, heads: Array, terms: Array, weights: Array, row: Mapping[str, Array]) -> None:
        delta = self.rounding.dot(np.abs(row["d_o"] * row["o"]).sum(axis=3, keepdims=True), row.get("d_lse", 0))
        errors = np.where(terms != 0, weights * delta + np.abs(terms) * self.rounding.dot(1, row["lse"]), 0)
        for total, values in zip(self.errors["sinks"], (errors, errors * errors), strict=True):
            add_at(total.ravel(), [heads], values)

    def _observe_backward(self, block: tuple[slice, ...], x: Recomputed) -> None:
        (batches, heads, rows), weights = block, x.softmax.weights
        slope, shares = None, list[Share]()
        if self.mod or self.numbers["softcap"]:
            slope, shares = self._pull_back(x, x.live.astype(weights.dtype))
        errors = self.rounding.backward(x.softmax, x.d_o, x.o, x.d_weights, x.delta, slope)
        for share in shares:
            self._add(f"capture{share.capture}", share.places, errors.terms(weights, share.values))
        if "bias" in self.errors:
            places = score_places(
                (1, 1, 1, 1, *self.sums["bias"].shape)[-4:], *np.ogrid[(*block, slice(x.live.shape[3]))]
            )
            self._add("bias", places, errors.terms(weights, 1 if slope is None else np.abs(slope).clip(min=1)))
        if "q" in self.errors:
            for total, values in zip(self.errors["q"], (errors.dq, np.inf), strict=True):
                self.queries.rows(total, batches)[:, heads, rows] = values
        for name, terms in (("k", errors.dk), ("v", errors.dv)):
            shared = np.r_[heads] // (self.shape[1] // self.given[name].shape[1])
            numbers = self.row_numbers.keys(name, batches, shared)[..., 0]
            for total, values in zip(self.errors.get(name, ()), terms, strict=False):
                np.add.at(total.reshape(-1, total.shape[-1]), numbers, values)

    @np.errstate(all="ignore")
    def bounds(self, results: Mapping[Val, Array]) -> dict[Val, Array]:
        return {
            x: stored(np, results[x], self.errors[name[1:]].bound, dtypes.FROM_MLIR[x.element])
            for name, x in self.wanted.items()
        }
