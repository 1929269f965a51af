"""The problems that are benchmarked. Examples and tests use them too, so nothing here needs PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from attncc.core.dtypes import FROM_NUMPY, NUMPY
from attncc.dialects.graph import Dim
from attncc.frontend.graph import Graph
from attncc.testing.scalar_ops import Array

Arrays = Mapping[str, Any]
Fill = Callable[[tuple[int, ...]], Any]  # makes a dense array, NumPy's or PyTorch's, of a shape
CAP, CAPPED_SCALE = 0.8, 0.123
NARROW_SPREAD = 32  # the standard deviation of a narrow input, whose values then fill i8
_POOL = 1_000_003  # a prime: rows and heads that are cut from a repeating pool all differ


def _zero(dtype: str) -> Array:
    return np.zeros((), NUMPY[dtype])


class Mods(NamedTuple):
    """All of a case's options as plain mods, which is how FlexAttention and the check take them."""

    score: Callable[..., Any] | None = None
    mask: Callable[..., Any] | None = None
    scale: float | None = None


@dataclass(frozen=True)
class Case:
    """Attention over q, k, v and perhaps a bias [B, 1, Sq, Skv]. `order` is how q, k, v and o are stored."""

    dtype: str
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False
    bias: bool = False
    order: str = "BHSD"
    group: int = 1  # GQA group size: the query heads that share a KV head
    backward: bool = False  # the gradients alone are timed
    deterministic: bool | Literal["auto"] = False

    SYMBOLIC: ClassVar[bool] = True  # whether its graph has symbolic sizes, so that cases share their kernels
    LEARNED: ClassVar[tuple[str, ...]] = ()  # inputs beside q, k and v that get a gradient; their first axis is heads

    def __str__(self) -> str:
        heads, lengths = self._heads(), self._lengths()
        options = " causal" * self.causal + " bias" * self.bias + f" {self.order}" * (self.order != "BHSD")
        return f"{'backward ' * self.backward}{self.dtype} B{self.batch} {heads} {lengths} D{self.dim}{options}"

    def _heads(self) -> str:
        return f"H{self.heads}" if self.group == 1 else f"Hq{self.heads} Hkv{self.heads // self.group}"

    def _lengths(self) -> str:
        return f"S{self.keys}" if self.queries == self.keys else f"Sq{self.queries} Skv{self.keys}"

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(f"d{name}" for name in ("q", "k", "v", *self.LEARNED)) if self.backward else ("o",)

    @property
    def out_dtype(self) -> str:
        return "bf16" if self.dtype.startswith("f8") else self.dtype

    @property
    def dim_v(self) -> int:
        return self.dim

    @property
    def stats_shape(self) -> tuple[int, ...]:
        return (self.batch, self.heads, self.queries)

    @property
    def narrow(self) -> Mapping[str, str]:
        """The types of the inputs that are quantised once `inputs` has made them."""
        return {}

    def kv_bytes(self, inputs: Arrays) -> int:
        """The keys and values that must be read, once each."""
        return inputs["k"].nbytes + inputs["v"].nbytes

    @property
    def scores(self) -> int:
        """The scores in one head of the whole batch. By convention, a causal mask halves them."""
        return self.batch * self.queries * self.keys // (2 if self.causal else 1)

    @property
    def operations(self) -> int:
        """The FLOPs of two matmuls, or of five in a backward, however many an implementation does."""
        return (5 if self.backward else 2) * self.heads * self.scores * (self.dim + self.dim_v)

    def options(self, inputs: Arrays) -> dict[str, Any]:
        """The keywords of `attncc.attention`."""
        arrays = {name: x for name, x in inputs.items() if name not in ("q", "k", "v", "d_o")}
        converted = {"out_dtype": self.out_dtype} if self.dtype != self.out_dtype else {}
        return arrays | converted | {"causal": self.causal, "deterministic": self.deterministic}

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        """`maths` is the module whose functions they call."""
        return Mods(
            (lambda s, b, h, i, j: s + inputs["bias"][b, 0, i, j]) if self.bias else None,
            (lambda b, h, i, j: j <= i) if self.causal else None,
        )

    def head_of(self, arrays: Arrays, b: int, h: int) -> dict[str, Any]:
        """Inputs or outputs of one query head of one sequence, as a plain batch of one."""
        by_head = {name: x for name, x in arrays.items() if x.ndim > 2}
        return {**arrays} | {name: x[b, h * x.shape[1] // self.heads][None, None] for name, x in by_head.items()}

    @property
    def dims(self) -> dict[str, int]:
        """The sizes of the graph's symbols."""
        sizes = {"B": self.batch, "H": self.heads, "Sq": self.queries, "Skv": self.keys}
        grouped = {"Hkv": self.heads // self.group} if self.group > 1 else {}
        return sizes | grouped if self.SYMBOLIC else {}

    def graph(self) -> Graph:
        """Its inputs are those of `inputs`, and for a backward `o` and `stats` too."""
        graph = Graph("attention", io_dtype=self.dtype)
        arrays = self.inputs(partial(np.broadcast_to, _zero(self.dtype)))
        if self.backward:
            arrays |= {"o": arrays["d_o"], "stats": np.broadcast_to(_zero("f32"), self.stats_shape)}
        by_key = ("B", "H" if self.group == 1 else "Hkv", "Skv")
        symbols: dict[str, tuple[Dim, ...]] = {"k": by_key, "v": by_key, "bias": ("B", 1, "Sq", "Skv")}
        x = {}
        for name, array in arrays.items():
            leading = symbols.get(name, ("B", "H", "Sq")) if self.SYMBOLIC else ()
            dtype = self.narrow.get(name, FROM_NUMPY[array.dtype])
            x[name] = graph.tensor(name, (*leading, *array.shape[len(leading) :]), dtype=dtype)
        given = [x.pop(name) for name in (("d_o", "q", "k", "v", "o", "stats") if self.backward else "qkv")]
        found: Any = (graph.sdpa_backward if self.backward else graph.sdpa)(*given, **self.options(x))
        for name in self.results:
            graph.output(found.captures[0] if name[1:] in self.LEARNED else getattr(found, name), name)
        return graph

    def _stored(self, fill: Fill, length: int, dim: int, order: str, group: int = 1) -> Any:
        sizes = {"B": self.batch, "H": self.heads // group, "S": length, "D": dim}
        x, axes = fill(tuple(sizes[axis] for axis in order)), list(order)
        for place, axis in enumerate("BHS"):  # by swaps, which NumPy and PyTorch spell alike
            found = axes.index(axis)
            x, axes[found], axes[place] = x.swapaxes(place, found), axes[place], axis
        return x

    def inputs(self, fill: Fill, fill_q_and_k: Fill | None = None) -> dict[str, Any]:
        """The bias's rows are padded to a multiple of 32. Tables are NumPy's, whatever `fill` makes."""
        inputs = {
            "q": self._stored(fill_q_and_k or fill, self.queries, self.dim, self.order),
            "k": self._stored(fill_q_and_k or fill, self.keys, self.dim, self.order, self.group),
            "v": self._stored(fill, self.keys, self.dim_v, self.order, self.group),
        }
        if self.bias:
            inputs["bias"] = fill((self.batch, 1, self.queries, -(-self.keys // 32) * 32))[..., : self.keys]
        if self.backward:
            inputs["d_o"] = self._stored(fill, self.queries, self.dim_v, self.order)
        return inputs

    def outputs(self, fill: Fill, fill_f32: Fill) -> dict[str, Any]:
        return {"o": self._stored(fill, self.queries, self.dim_v, self.order)}


@dataclass(frozen=True)
class Capped(Case):
    """The capped graph: a score mod adds the bias and applies a soft cap. Its shapes are static."""

    bias: bool = True

    SYMBOLIC = False

    @property
    def results(self) -> tuple[str, ...]:
        return ("o", "stats")

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        bias = inputs["bias"]
        return Mods(lambda s, b, h, i, j: CAP * maths.tanh((s + bias[b, 0, i, j]) / CAP), scale=CAPPED_SCALE)

    def graph(self) -> Graph:
        batch, heads, dim = self.batch, self.heads, self.dim
        graph = Graph("capped", io_dtype=self.dtype)
        q = graph.tensor("q", (batch, heads, self.queries, dim), uid=1)
        k = graph.tensor("k", (batch, heads, self.keys, dim), uid=2)
        v = graph.tensor("v", (batch, heads, self.keys, dim), uid=3)
        row = -(-self.keys // 32) * 32
        bias_strides: tuple[Dim, ...] = (self.queries * row, self.queries * row, row, 1)
        bias = graph.tensor("bias", (batch, 1, self.queries, self.keys), uid=6, strides=bias_strides)
        result = graph.sdpa(q, k, v, scale=CAPPED_SCALE, score_mod=self.mods({"bias": bias}).score)
        graph.output(result.o, "o", uid=4, strides=(heads * dim, dim, batch * heads * dim, 1))
        graph.output(result.lse, "stats", uid=5)
        return graph

    def outputs(self, fill: Fill, fill_f32: Fill) -> dict[str, Any]:
        return {
            "o": self._stored(fill, self.queries, self.dim_v, "SBHD"),
            "stats": fill_f32(self.stats_shape),
        }


CAPPED = Capped("bf16", 16, 32, 2048, 2048, 128)

# The FMHA test of Intel's XeTLA, as (D, Sq, Skv).
_XETLA_SHAPES = (
    (64, 1, 33),
    (64, 34, 34),
    (64, 1023, 1023),
    (128, 1, 33),
    (128, 1, 1023),
    (128, 1, 16384),
    (128, 34, 34),
    (128, 34, 1023),
    (128, 1023, 1023),
)
XETLA = tuple(
    Case("f16", 1, 32, queries, keys, dim, bias=bias, order=order)
    for (dim, queries, keys), bias, order in product(_XETLA_SHAPES, (False, True), ("BSHD", "SBHD"))
)


def random_fill(dtype: str, seed: int = 0) -> Fill:
    """Standard normal NumPy arrays. Past a million elements they repeat, which is far quicker than drawing more."""
    rng = np.random.default_rng(seed)
    return lambda shape: np.resize(rng.standard_normal(min(math.prod(shape), _POOL)).astype(NUMPY[dtype]), shape)


def modulo_11(shape: tuple[int, ...]) -> Array:
    """XeTLA's own q and k: each element is its index in memory, modulo 11. Scores reach the hundreds."""
    return np.resize((np.arange(11 * 1024) % 11).astype(np.float16), shape)
