"""Attention as a model's layer calls it: with keywords, and no mods."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .cases import Arrays, Case, Fill, Mods


@dataclass(frozen=True)
class Layer(Case):
    """With a `window`, a query sees so many keys, of which its own is the last. The sinks' gradient is not checked."""

    name: str = ""
    value_dim: int | None = None
    window: int | None = None
    sinks: bool = False
    softcap: float | None = None

    SYMBOLIC = False

    def __str__(self) -> str:
        shape = self._shape()
        options = f" window {self.window}" * bool(self.window) + " sinks" * self.sinks + " softcap" * bool(self.softcap)
        options += " deterministic" * bool(self.deterministic)
        name, values = f"{self.name}: " * bool(self.name), f" Dv{self.dim_v}" * (self.dim_v != self.dim)
        return f"{name}{'backward ' * self.backward}{self.dtype} {shape}{values}{options}{' causal' * self.causal}"

    def _shape(self) -> str:
        return f"B{self.batch} {self._heads()} {self._lengths()} D{self.dim}"

    @property
    def dim_v(self) -> int:
        return self.value_dim or self.dim

    @property
    def window_bounds(self) -> tuple[int, int] | None:
        return (self.window - 1, 0) if self.window else None

    def _scores_in(self, length: int) -> int:
        width = min(length, self.window or length)
        return length * width - width * width // 2 if self.causal else length * length

    @property
    def scores(self) -> int:
        return self.batch * self._scores_in(self.keys) if self.window else super().scores

    def options(self, inputs: Arrays) -> dict[str, Any]:
        return super().options(inputs) | {"window": self.window_bounds, "softcap": self.softcap}

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        cap, width = self.softcap, self.window
        return Mods(
            (lambda s, b, h, i, j: cap * maths.tanh(s / cap)) if cap else None,
            (lambda b, h, i, j: (j <= i) & (i - j < width)) if width else super().mods(inputs).mask,
        )

    def inputs(self, fill: Fill, fill_q_and_k: Fill | None = None) -> dict[str, Any]:
        return super().inputs(fill, fill_q_and_k) | ({"sinks": fill((self.heads,))} if self.sinks else {})
