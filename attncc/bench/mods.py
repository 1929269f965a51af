"""Cases with score and mask mods. attncc and FlexAttention get the same functions. Random data has a fixed seed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from attncc.testing.scalar_ops import Array

from .cases import Arrays, Case, Fill, Mods


@dataclass(frozen=True)
class Modded(Case):
    """attncc is given the plain mods, so finding the empty tiles is part of its time."""

    SYMBOLIC = False

    def options(self, inputs: Arrays) -> dict[str, Any]:
        mods = self.mods(inputs)
        return {"score_mod": mods.score, "mask_mod": mods.mask, "deterministic": self.deterministic}


@dataclass(frozen=True)
class SoftCap(Modded):
    cap: float = 30.0

    def __str__(self) -> str:
        return f"{super().__str__()} soft cap {self.cap:g}"

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        cap = self.cap
        return Mods(lambda s, b, h, i, j: cap * maths.tanh(s / cap))


@dataclass(frozen=True)
class Alibi(Modded):
    def __str__(self) -> str:
        return f"{super().__str__()} ALiBi"

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        step = -8 / self.heads
        return Mods(lambda s, b, h, i, j: s - maths.exp2((h + 1) * step) * abs(i - j))


@dataclass(frozen=True)
class Bias(Modded):
    """The bias is a constant: it gets no gradient."""

    bias: bool = True


@dataclass(frozen=True)
class BiasThenCap(SoftCap):
    bias: bool = True

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        cap, bias = self.cap, inputs["bias"]
        return Mods(lambda s, b, h, i, j: cap * maths.tanh((s + bias[b, 0, i, j]) / cap))


@dataclass(frozen=True)
class Relative(Modded):
    """Each head adds a learned f32 for each distance."""

    LEARNED = ("table",)

    def __str__(self) -> str:
        return f"{super().__str__()} relative-position table"

    def inputs(self, fill: Fill, fill_q_and_k: Fill | None = None) -> dict[str, Any]:
        table = np.random.default_rng(0).standard_normal((self.heads, self.queries + self.keys - 1), np.float32)
        return super().inputs(fill, fill_q_and_k) | {"table": table}

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        table, middle = inputs["table"], self.keys - 1
        return Mods(lambda s, b, h, i, j: s + table[h, i - j + middle])


@dataclass(frozen=True)
class Window(Modded):
    """Each query sees its own key and `width` before it."""

    width: int = 1024

    def __str__(self) -> str:
        return f"{super().__str__()} sliding window {self.width}"

    @property
    def scores(self) -> int:
        return self.batch * sum(min(i, self.width) + 1 for i in range(self.queries))

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        width = self.width
        return Mods(mask=lambda b, h, i, j: (j <= i) & (i - j <= width))


@dataclass(frozen=True)
class Prefix(Modded):
    length: int = 1024

    def __str__(self) -> str:
        return f"{super().__str__()} prefix LM {self.length}"

    @property
    def scores(self) -> int:
        return self.batch * sum(max(i + 1, self.length) for i in range(self.queries))

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        length = self.length
        return Mods(mask=lambda b, h, i, j: (j < length) | (j <= i))


@dataclass(frozen=True)
class Documents(Modded):
    """A causal mask within each of `count` documents, whose boundaries are drawn uniformly."""

    count: int = 12

    def __str__(self) -> str:
        return f"{super().__str__()} causal in {self.count} documents"

    @property
    def lengths(self) -> Array:
        cuts = np.random.default_rng(0).choice(np.arange(1, self.keys), self.count - 1, replace=False)
        return np.diff([0, *sorted(cuts), self.keys])

    @property
    def scores(self) -> int:
        return self.batch * int((self.lengths * (self.lengths + 1) // 2).sum())

    def inputs(self, fill: Fill, fill_q_and_k: Fill | None = None) -> dict[str, Any]:
        document = np.repeat(np.arange(self.count, dtype=np.int32), self.lengths)
        return super().inputs(fill, fill_q_and_k) | {"document": document}

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        document = inputs["document"]
        return Mods(mask=lambda b, h, i, j: (document[i] == document[j]) & (j <= i))


@dataclass(frozen=True)
class Neighbourhood(Modded):
    """Tokens are the pixels of a square image, row by row. Each sees those within `reach` of it along both axes."""

    reach: int = 6

    def __str__(self) -> str:
        return f"{super().__str__()} 2-D neighbourhood {2 * self.reach + 1}x{2 * self.reach + 1}"

    @property
    def scores(self) -> int:
        side = math.isqrt(self.keys)
        return self.batch * sum(min(x + self.reach + 1, side) - max(x - self.reach, 0) for x in range(side)) ** 2

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        side, reach = math.isqrt(self.keys), self.reach
        return Mods(mask=lambda b, h, i, j: (abs(i // side - j // side) <= reach) & (abs(i % side - j % side) <= reach))


MODS = (SoftCap, Alibi, Bias, BiasThenCap, Relative, Window, Documents, Prefix, Neighbourhood)
