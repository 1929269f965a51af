"""Training steps whose score mod reads a table, with and without the table's gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch

import attncc.torch

from .benchmark import Benchmark
from .cases import Arrays, Case, Fill, Mods
from .implementations import Implementation

BUCKETS, FARTHEST = 32, 128  # T5's


def _bucket(distance: Any, maths: Any) -> Any:
    """Half of the buckets hold one distance each, and the rest grow geometrically."""
    n, exact = distance.clip(0, None), BUCKETS // 2
    steps = maths.log(n.clip(1, None).float() / exact) / math.log(FARTHEST / exact) * exact
    return maths.where(n < exact, n, (exact + steps.long()).clip(None, BUCKETS - 1))


def _softplus(x: Any, maths: Any) -> Any:
    return np.logaddexp(x, 0) if maths is np else torch.nn.functional.softplus(x)


class Kind(NamedTuple):
    row: Callable[[int], tuple[int, ...]]  # the shape of one head's part of the table, from the length
    score: Callable[..., Any]  # takes s, the table, h, i, j, the length, and the module of functions


KINDS = {
    "temperature": Kind(lambda n: (), lambda s, t, h, i, j, n, maths: s * t[h]),
    "forgetting": Kind(lambda n: (n,), lambda s, t, h, i, j, n, maths: s + t[h, i] - t[h, j]),
    "relative": Kind(lambda n: (2 * n,), lambda s, t, h, i, j, n, maths: s + t[h, i - j + n]),
    "clamped": Kind(lambda n: (FARTHEST + 1,), lambda s, t, h, i, j, n, maths: s + t[h, (i - j).clip(0, FARTHEST)]),
    "buckets": Kind(lambda n: (BUCKETS,), lambda s, t, h, i, j, n, maths: s + t[h, _bucket(i - j, maths)]),
    "softplus": Kind(lambda n: (), lambda s, t, h, i, j, n, maths: -_softplus(t[h] - s, maths)),
}


@dataclass(frozen=True)
class Step(Case):
    """A forward and its backward."""

    def __str__(self) -> str:
        return f"step{super().__str__().removeprefix('backward')}{' deterministic' * bool(self.deterministic)}"

    @property
    def operations(self) -> int:
        return super().operations * 7 // 5


@dataclass(frozen=True)
class FixedTable(Step):
    kind: str = "temperature"

    SYMBOLIC = False

    def __str__(self) -> str:
        return f"{super().__str__()} {self.kind}"

    def inputs(self, fill: Fill, fill_q_and_k: Fill | None = None) -> dict[str, Any]:
        table = np.random.default_rng(0).uniform(0.5, 1.5, (self.heads, *KINDS[self.kind].row(self.keys)))
        return super().inputs(fill, fill_q_and_k) | {"table": table.astype(np.float32)}

    def options(self, inputs: Arrays) -> dict[str, Any]:
        return {"score_mod": self.mods(inputs).score, "causal": self.causal, "deterministic": self.deterministic}

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        table, score, length = inputs["table"], KINDS[self.kind].score, self.keys
        return super().mods(inputs)._replace(score=lambda s, b, h, i, j: score(s, table, h, i, j, length, maths))


@dataclass(frozen=True)
class LearnedTable(FixedTable):
    LEARNED = ("table",)


def step(case: Case, inputs: Arrays, target: str) -> Implementation:
    leaves = {name[1:]: inputs[name[1:]].detach().requires_grad_() for name in case.results}
    options: dict[str, Any] = case.options({**inputs, **leaves}) | {"target": target}

    def call() -> Arrays:
        o = attncc.torch.attention(*(leaves[name] for name in "qkv"), **options)
        return dict(zip(case.results, torch.autograd.grad(o, list(leaves.values()), inputs["d_o"]), strict=True))

    with torch.no_grad():
        o, lse = attncc.torch.attention(*(leaves[name] for name in "qkv"), return_lse=True, **options)
    return Implementation(call, capturable=False, saved={"o": o, "stats": lse})


def rows(dtype: str, heads: int, length: int, dim: int) -> list[Benchmark]:
    """Each kind, beside the same step with a table that needs no gradient, and with no mod."""
    found = []
    for deterministic in (False, True):
        plain = Step(dtype, 1, heads, length, length, dim, causal=True, backward=True, deterministic=deterministic)
        sizes = {field.name: getattr(plain, field.name) for field in fields(plain)}
        for kind in KINDS:
            others = {"ours, fixed": FixedTable(**sizes, kind=kind), "ours, no mod": plain}
            found.append(Benchmark(LearnedTable(**sizes, kind=kind), step, {}, extra_cases=others))
    return found
