"""The meaning of an attention node and of each of its options, computed on blocks of whole rows of scores."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from attncc.compiler.signature import name_of, node_spec
from attncc.core import dtypes
from attncc.core.options import FACTORS, MASK_TILE, MODS, OPTIONS, PER_KV_HEAD, SCALARS, check_value
from attncc.dialects.core.values import Val
from attncc.dialects.graph import FILL_LIMIT, SdpaOp
from attncc.testing.rounding import Softmax
from attncc.testing.scalar_ops import Array

from .dropout import draws, threshold
from .mods import mod_function
from .read_checks import ReadCheck
from .storage import StoredRows

_BLOCK_ELEMENTS = 2**21  # scores that one thread holds at a time; smaller products mostly wait for the threads of BLAS
_SATURATES_AT = {"f8e4m3": 448.0, "f8e5m2": 57344.0}
SCORE_FACTORS = ("descale_q", "descale_k", "scale")
OUT_FACTORS = ("dropout_scale", "scale_s", "descale_s", "descale_v")


@dataclass(frozen=True)
class Arithmetic:
    """`real` is the type of products, scores and mods; `operand` rounds what goes into either matmul.

    P, which is at most 1, is multiplied by `p_scale` while it is rounded, as fp8 kernels do against underflow.
    """

    real: np.dtype[Any]
    operand: Callable[[Array], Array]
    p_scale: float = 1.0


def saturate(x: Array, dtype: str) -> Array:
    """What is too large for an fp8 type becomes its largest number."""
    return np.clip(x, -_SATURATES_AT[dtype], _SATURATES_AT[dtype]) if dtype in _SATURATES_AT else x


def standard_slopes(heads: int) -> Array:
    h, n = np.arange(heads), 1 << max(heads.bit_length() - 1, 0)
    return 2.0 ** (-8 * np.where(h < n, h + 1, h - n + 0.5) / n)


def blocks(sizes: Sequence[int], most: int) -> list[tuple[slice, ...]]:
    """Cuts a box into boxes of up to `most` elements, last axis first."""
    cuts = []
    for size in reversed(sizes):
        step = max(1, min(size, most))
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
        most //= step
    return list(product(*reversed(cuts)))


def score_places(shape: Sequence[int], *indices: Array) -> tuple[Array, ...]:
    return tuple(np.minimum(index, size - 1) if size > 1 else 0 for index, size in zip(indices, shape, strict=True))


def _at(x: Array, *indices: Array) -> Array:
    """Indexes an array that broadcasts to the scores, or is only as long as the longest sequence."""
    x = x.reshape((1,) * (4 - x.ndim) + x.shape)
    return x[score_places(x.shape, *indices)]


class Formula:
    """The forward. It reads the IR only in its constructor, since MLIR is not safe to use from its worker threads."""

    def __init__(self, node: SdpaOp, tensors: Mapping[Val, Array], arithmetic: Arithmetic) -> None:
        self.arithmetic, self.causal, self.dropout = arithmetic, node.causal, node.dropout
        self.wanted = {name: x for name, x in zip(node.outputs, node.results, strict=True) if x.users}
        operands = {"q": node.q, "k": node.k, "v": node.v} | node.tensors
        given = self.given = {name: tensors[x] for name, x in operands.items()}
        spec, named = node_spec(node), {name_of(x): tensors[x] for x in operands.values()}
        self.shape = spec.sizes({name: x.shape for name, x in named.items()})
        batch, heads, queries, keys = self.shape
        self.has_lengths = node.has_lengths
        self.queries, self.keys = StoredRows("q", given, batch, queries), StoredRows("kv", given, batch, keys)
        self.keys.seen = spec.seen_keys([self.queries.lengths, self.keys.lengths], named.__getitem__)
        self.numbers: dict[str, Any] = dict.fromkeys(SCALARS, 0) | dict.fromkeys(FACTORS, 1.0)  # where none is given
        self.numbers |= {"scale": 1 / math.sqrt(given["q"].shape[-1]), "dropout_scale": 1 / (1 - node.dropout)}
        for name in SCALARS:
            if name in PER_KV_HEAD and name in given and given[name].size != 1:
                self.numbers[name] = self._by_query_head(name)
            elif (value := given[name].item() if name in given else getattr(node, name)) is not None:
                self.numbers[name] = check_value(name, value)
        self.slopes = standard_slopes(heads) if node.alibi else given.get("alibi")
        mods = {name: block for name in MODS if (block := getattr(node, name)) is not None}
        self.mods = {name: mod_function(block, tensors, arithmetic.real) for name, block in mods.items()}
        self.read_checks = {name: ReadCheck(name, block, tensors) for name, block in mods.items()}
        rows = given["q"].shape[:-1]
        self.out = np.zeros((*rows, given["v"].shape[-1]), arithmetic.real)
        initial = {"lse": -np.inf, "max": -np.inf, "sum_exp": 0, "amax_s": 0}
        self.statistics = {name: np.full(rows, value, arithmetic.real) for name, value in initial.items()}

    def _by_query_head(self, name: str) -> Array:
        """A descale as [B, Hq]."""
        (batch, heads), shared = self.shape[:2], self.given[OPTIONS[name].heads_of].shape[1]
        values = self.given[name].astype(np.float64)
        for value in np.unique(values):
            check_value(name, value)
        return np.broadcast_to(values, (batch, shared)).repeat(heads // max(shared, 1), axis=1)

    def _product(self, names: Sequence[str], b: Array, h: Array) -> Array:
        """Of those options: a number, or one for each of the block's heads."""
        total: Array = math.prod(self.numbers[name] for name in names)
        return total[b, h].astype(self.arithmetic.real) if np.ndim(total) else total

    def results(self) -> dict[Val, Array]:
        batch, heads, queries, keys = self.shape
        head_size = max(self.given["q"].shape[-1], self.given["v"].shape[-1])
        most = _BLOCK_ELEMENTS // (max(keys, head_size) * max(queries, head_size))
        if self.out.size:
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
                groups = blocks((batch, heads), min(most, heads) if self.has_lengths else most)
                list(pool.map(self._attend_heads, groups))
        found = {name: x.T if self.queries.packed else x for name, x in self.statistics.items()}
        if "o" in self.wanted:
            found["o"] = saturate(self.out * self.numbers["scale_o"], dtypes.FROM_MLIR[self.wanted["o"].element])
        if "amax_o" in self.wanted:
            found["amax_o"] = np.abs(self.out)
        if "rng_dump" in self.wanted:
            dump = found["rng_dump"] = np.empty(self.shape, self.arithmetic.real)
            for block in blocks(self.shape, _BLOCK_ELEMENTS // 8):
                dump[block] = self._keep(*np.ogrid[block])
        return {x: found[name] for name, x in self.wanted.items()}

    def _attend_heads(self, group: tuple[slice, ...]) -> None:
        (batches, heads), real = group, self.arithmetic.real
        with np.errstate(all="ignore"):
            k, v = (
                self.keys.keys(name, batches, np.r_[heads] // (self.shape[1] // self.given[name].shape[1]))
                for name in "kv"
            )
            k, v = self.arithmetic.operand(k.astype(real)), self.arithmetic.operand(v.astype(real))
            for (rows,) in blocks([self.queries.lengths[batches.start]], max(_BLOCK_ELEMENTS // (k.shape[2] + 1), 16)):
                self._attend_rows(batches, heads, rows, k, v)

    def _attend_rows(self, batches: slice, heads: slice, rows: slice, k: Array, v: Array) -> None:
        def part(x: Array) -> Array:
            return self.queries.rows(x, batches)[:, heads, rows]

        numbers, real, p_scale = self.numbers, self.arithmetic.real, self.arithmetic.p_scale
        b, h, i, j = np.ogrid[batches, heads, rows, : k.shape[2]]
        q = self.arithmetic.operand(part(self.given["q"]).astype(real))
        s = products = q @ k.swapaxes(2, 3)
        cap_errors: Any = 0.0
        if s.size:
            p = i + (k.shape[2] - self.queries.lengths[batches.start]) * (numbers["align"] == "bottom_right")
            s = np.where(self._visible(b, h, i, j, p), self._scores(products, b, h, i, j, p), -np.inf)
            cap_errors = self._cap_errors(products, b, h, i, j, p)
        sink = self.given["sinks"].ravel().astype(real)[h] if "sinks" in self.given else real.type(-np.inf)
        row_max = np.maximum(s.max(axis=3, keepdims=True, initial=-np.inf), sink)
        empty = row_max == -np.inf
        shift = np.where(empty, 0, row_max)
        weights = np.exp(s - shift)
        row_sum = weights.sum(axis=3, keepdims=True) + np.exp(sink - shift)
        weights /= np.where(empty, 1, row_sum)
        found = {"lse": row_max + np.log(row_sum), "max": row_max, "sum_exp": row_sum}
        for name, x in (found | {"amax_s": weights.max(axis=3, keepdims=True, initial=0)}).items():
            part(self.statistics[name])[...] = x[..., 0]
        keep = self._keep(b, h, i, j) if s.size else True
        factor = self._product(OUT_FACTORS, b, h)
        masked = (s == -np.inf).all(axis=3, keepdims=True)
        rounded = self.arithmetic.operand(weights * keep * p_scale)
        part(self.out)[...] = np.where(masked, 0, rounded @ v * (factor / p_scale))
        scale = self._product(SCORE_FACTORS, b, h)
        self._observe((batches, heads, rows), Softmax(q, k, v, scale, s, weights, keep * factor, cap_errors))

    def _observe(self, block: tuple[slice, ...], softmax: Softmax) -> None:
        """Lets a subclass see each block once its results are stored."""

    def _cap_errors(self, s: Array, b: Array, h: Array, i: Array, j: Array, p: Array) -> Array | float:
        return 0.0

    def _scores(self, s: Array, b: Array, h: Array, i: Array, j: Array, p: Array) -> Array:
        biased, filled = self._biased(s, b, h, i, j, p)
        s = self._capped(biased)
        self._check_score_reads(s, filled, b, h, i, j, p)
        return np.where(filled, biased, self.mods["score_mod"](s, b, h, i, j) if "score_mod" in self.mods else s)

    def _check_score_reads(self, s: Array, filled: Array, b: Array, h: Array, i: Array, j: Array, p: Array) -> None:
        if check := self.read_checks.get("score_mod"):
            check(lambda: self._visible(b, h, i, j, p) & ~filled, s, b, h, i, j)

    def _biased(self, s: Array, b: Array, h: Array, i: Array, j: Array, p: Array) -> tuple[Array, Array]:
        """The scores before the softcap, and where the bias is a mask's fill value."""
        real, filled = self.arithmetic.real, np.False_
        s = s * self._product(SCORE_FACTORS, b, h)
        if "bias" in self.given:
            bias = _at(self.given["bias"], b, h, i, j).astype(np.float64)
            s, filled = s + bias.astype(real), bias < FILL_LIMIT
        if self.slopes is not None:
            s = s - np.broadcast_to(self.slopes, self.shape[:2])[b, h].astype(real) * np.abs(p - j).astype(real)
        return s, filled

    def _capped(self, s: Array) -> Array:
        return softcap * np.tanh(s / softcap) if (softcap := self.numbers["softcap"]) else s

    def _visible(self, b: Array, h: Array, i: Array, j: Array, p: Array) -> Array:
        left, right = self.numbers["left"], self.numbers["right"]
        visible = ((left < 0) | (j >= p - left)) & ((right < 0) | (j <= p + right)) & ((not self.causal) | (j <= p))
        if "mask" in self.given:
            visible = visible & _at(self.given["mask"], b, h, i, j)
        if "block_mask" in self.given:
            tile = j // MASK_TILE
            visible = visible & (_at(self.given["block_mask"], b, h, i // MASK_TILE, tile // 8) >> tile % 8 & 1 == 1)
        if "mask_mod" not in self.mods:
            return visible
        self.read_checks["mask_mod"](lambda: visible, b, h, i, j)
        return visible & self.mods["mask_mod"](b, h, i, j)

    def _keep(self, b: Array, h: Array, i: Array, j: Array) -> Array:
        if "dropout_mask" in self.given:
            return _at(self.given["dropout_mask"], b, h, i, j) != 0
        if not self.dropout:
            return True
        return draws(self.numbers["seed"], self.numbers["offset"], b, h, i, j) >= threshold(self.dropout)
