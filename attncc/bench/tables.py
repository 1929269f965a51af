"""Documents of equal length in one long sequence. Each way to read them from a table runs beside the same mask by
arithmetic, and should take as long."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch

from attncc import accuracy
from attncc.testing.scalar_ops import Array

from .benchmark import Benchmark
from .cases import Arrays, Case, Fill, Mods
from .check import Check
from .implementations import attention, backward
from .mods import Modded
from .sample import evenly_spaced

ARITHMETIC, SORTED, BY_BATCH, LIMITS = "arithmetic", "doc[i] == doc[j]", "i64 doc[b, i]", "start[i] <= j < stop[i]"
SHUFFLED, NESTED = "unsorted ids", "id[doc[i]] == id[doc[j]]"
CHECKED_IDS = 4


@dataclass(frozen=True)
class EqualDocuments(Modded):
    """Each id is used by `repeats` documents that lie far apart. `causal` applies within an id."""

    form: str = ARITHMETIC
    length: int = 256
    repeats: int = 1

    def __str__(self) -> str:
        twice = f", each id {self.repeats} times" * (self.repeats > 1)
        return f"{super().__str__()} documents of {self.length} by {self.form}{twice}"

    @property
    def distinct(self) -> int:
        return -(-self.keys // (self.length * self.repeats))

    @property
    def ids(self) -> Array:
        return np.arange(self.keys, dtype=np.int32) // self.length % self.distinct

    @property
    def scores(self) -> int:
        return self.batch * int((np.bincount(self.ids) ** 2).sum()) // (2 if self.causal else 1)

    def inputs(self, fill: Fill, fill_q_and_k: Fill | None = None) -> dict[str, Any]:
        ids, names = self.ids, np.random.default_rng(0).permutation(self.distinct).astype(np.int32)
        tables: dict[str, dict[str, Array]] = {
            ARITHMETIC: {},
            SORTED: {"document": ids},
            BY_BATCH: {"document": np.tile(ids.astype(np.int64), (self.batch, 1))},
            LIMITS: {"start": ids * self.length, "stop": (ids + 1) * self.length},
            SHUFFLED: {"document": names[ids]},
            NESTED: {"document": ids, "names": names},
        }
        return super().inputs(fill, fill_q_and_k) | tables[self.form]

    def mods(self, inputs: Arrays, maths: Any = np) -> Mods:
        length, distinct = self.length, self.distinct
        document, names, start, stop = (inputs.get(name, ()) for name in ("document", "names", "start", "stop"))
        masks: dict[str, Callable[..., Any]] = {
            ARITHMETIC: (lambda b, h, i, j: i // length == j // length)
            if self.repeats == 1
            else (lambda b, h, i, j: i // length % distinct == j // length % distinct),
            SORTED: lambda b, h, i, j: document[i] == document[j],
            BY_BATCH: lambda b, h, i, j: document[b, i] == document[b, j],
            LIMITS: lambda b, h, i, j: (start[i] <= j) & (j < stop[i]),
            NESTED: lambda b, h, i, j: names[document[i]] == names[document[j]],
        }
        same = masks[SORTED if self.form == SHUFFLED else self.form]
        return Mods(mask=(lambda b, h, i, j: same(b, h, i, j) & (j <= i)) if self.causal else same)


class DocumentCheck:
    """Checks the tokens of a few ids as a short sequence of their own, since they see no others."""

    def __init__(self, case: Case, inputs: Arrays) -> None:
        assert isinstance(case, EqualDocuments)
        tokens = np.flatnonzero(np.isin(case.ids, evenly_spaced(case.distinct, CHECKED_IDS)))
        self._tokens, ids = (torch.as_tensor(x, device=inputs["q"].device) for x in (tokens, case.ids[tokens]))
        short = replace(case, queries=len(tokens), keys=len(tokens), form=SORTED)
        self._check = Check(short, self._cut(inputs) | {"document": ids})

    def _cut(self, arrays: Arrays) -> dict[str, Any]:
        return {name: x[:, :, self._tokens] for name, x in arrays.items() if x.ndim > 2}

    def __call__(self, outputs: Arrays) -> dict[str, accuracy.Accuracy]:
        return self._check(self._cut(outputs))


def table_rows(dtype: str, heads: int, dim: int, *, gradients: bool) -> list[Benchmark]:
    plain = [EqualDocuments(dtype, 1, heads, n, n, dim, backward=gradients, form=SORTED) for n in (1 << 17, 1 << 20)]
    kinds: list[dict[str, Any]] = [
        {},
        {"causal": True, "length": 300},
        *({"form": form} for form in (BY_BATCH, LIMITS, NESTED)),
        {"form": SHUFFLED, "length": 300},
        {"repeats": 2},
    ]
    cases = [replace(case, **kind) for kind, case in product(kinds, plain)]
    return [
        Benchmark(
            case,
            backward if gradients else attention,
            {},
            extra_cases={f"ours, {ARITHMETIC}": replace(case, form=ARITHMETIC)},
            check=DocumentCheck,
        )
        for case in cases
    ]
