"""Checks a forward's outputs by the accuracy rule, on as many heads and rows as NumPy gives in half a second."""

from __future__ import annotations

from typing import Any

import numpy as np

from attncc import accuracy
from attncc.core.dtypes import FROM_NUMPY
from attncc.frontend.graph import Graph
from attncc.testing.reference import as_numpy
from attncc.testing.scalar_ops import Array

from .cases import Arrays, Case

_SAMPLED_SCORES = 1 << 22
_BY_QUERY = ("q", "o", "stats")


def evenly_spaced(total: int, count: int) -> Array:
    """Up to `count` indices from 0 to `total` - 1. If there is only one, it is the last."""
    return np.linspace(total - 1, 0, min(count, total))[::-1].round().astype(np.int32)


class Sample:
    """Some of a case's heads, some or all of their rows, and what float64 gives for them."""

    def __init__(self, case: Case, inputs: Arrays) -> None:
        count = max(2, _SAMPLED_SCORES // (max(case.queries, case.dim // 4) * case.keys))
        self._case, self._most_rows = case, max(1, _SAMPLED_SCORES // (count * case.keys))
        self._heads = [divmod(int(n), case.heads) for n in evenly_spaced(case.batch * case.heads, count)]
        self._expected = []
        for b, h in self._heads:
            head = self._head(inputs, b, h)
            head["row"] = evenly_spaced(case.head_of(inputs, b, h)["q"].shape[2], self._most_rows)
            self._expected.append(accuracy.Expected(self._graph(head, h), head))

    def _head(self, arrays: Arrays, b: int, h: int) -> dict[str, Array]:
        head = {name: as_numpy(name, x) for name, x in self._case.head_of(arrays, b, h).items()}
        return {
            name: x[:, :, evenly_spaced(x.shape[2], self._most_rows)] if name in _BY_QUERY else x
            for name, x in head.items()
        }

    def _graph(self, head: dict[str, Array], h: int) -> Graph:
        """Mods see the original indices of the sampled head and rows."""
        case, graph = self._case, Graph("sample")
        x = {name: graph.tensor(name, array.shape, dtype=FROM_NUMPY[array.dtype]) for name, array in head.items()}
        (score, mask, scale), row = case.mods(x), x["row"]
        options: dict[str, Any] = {
            "scale": scale,
            "score_mod": score and (lambda s, b, zero, i, j: score(s, b, zero + h, row[i], j)),
            "mask_mod": mask and (lambda b, zero, i, j: mask(b, zero + h, row[i], j)),
        }
        forward = graph.sdpa(x["q"], x["k"], x["v"], out_dtype=case.out_dtype, **options)
        for name in case.results:
            graph.output({"o": forward.o, "stats": forward.lse}[name], name)
        return graph

    def check(self, outputs: Arrays) -> dict[str, accuracy.Accuracy]:
        heads = [x.check(self._head(outputs, *at)) for x, at in zip(self._expected, self._heads, strict=True)]
        return {name: accuracy.worst(head[name] for head in heads) for name in self._case.results}
