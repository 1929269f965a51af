"""Checks a server's batch against the reference, by the accuracy rule, on some rows of one head of some requests."""

from __future__ import annotations

import math
import random
from typing import Any, NamedTuple

import torch

from attncc import accuracy
from attncc.frontend.graph import Graph

from .batches import Batch, Request
from .cases import Arrays, Case

_DRAWN_REQUESTS = 8


class _Piece(NamedTuple):
    """A block of a request's queries. It is a request of its own, without the keys after its last query."""

    b: int
    h: int
    rows: slice  # of the packed queries
    request: Request


def cached(batch: Batch, inputs: Arrays, name: str, b: int, keys: range, heads: slice = slice(None)) -> Any:
    """Some of a request's rows of k or v, as [1, heads, keys, dim] in the type of q, which holds them exactly."""
    first, skipped = divmod(keys.start, batch.page)
    pool, pages = inputs[name], inputs["page_table"][b, first : -(-keys.stop // batch.page)]
    gathered = pool[:, heads].view(torch.uint8)[pages].view(pool.dtype).to(inputs["q"].dtype)
    return gathered.swapaxes(0, 1).flatten(1, 2)[None, :, skipped : skipped + len(keys)]


def _pieces(batch: Batch) -> list[_Piece]:
    """The batch's two ends, its extremes, and requests that are drawn. A long request gives both its ends too."""
    rng, numbers, offsets, pieces = random.Random(0), range(batch.batch), batch.offsets, []
    queries, keys = zip(*batch.requests, strict=True)
    chosen = {0, batch.batch - 1, queries.index(batch.queries), keys.index(batch.keys), keys.index(min(keys))}
    for b in sorted(chosen | set(rng.sample(numbers, min(batch.batch, _DRAWN_REQUESTS)))):
        rows = min(queries[b], accuracy.BLOCK_ROWS)
        for end in sorted({rows, rng.randint(rows, queries[b]), queries[b]}):
            request, stop = Request(rows, keys[b] - queries[b] + end), offsets[b] + end
            pieces.append(_Piece(b, rng.randrange(batch.heads), slice(stop - rows, stop), request))
    return pieces


def _expected(batch: Batch, inputs: Arrays, piece: _Piece) -> accuracy.Expected:
    b, h, rows, request = piece
    kv_head, graph = h // batch.group, Graph("piece", io_dtype=batch.dtype)
    arrays = {
        name: cached(batch, inputs, name, b, batch.seen_keys(request), slice(kv_head, kv_head + 1)) for name in "kv"
    }
    arrays = {name: x.cpu() for name, x in ({"q": inputs["q"][None, None, rows, h]} | arrays).items()}
    options = batch.score_options | {f"descale_{x}": inputs[f"descale_{x}"][b, kv_head].item() for x in batch.narrow}
    q, k, v = (graph.tensor(name, tuple(x.shape)) for name, x in arrays.items())
    if batch.sinks:
        arrays["sinks"], options["sinks"] = inputs["sinks"][h, None].cpu(), graph.tensor("sinks", (1,), dtype="f32")
    graph.output(graph.sdpa(q, k, v, causal=True, align="bottom_right", **options).o, "o")
    return accuracy.Expected(graph, arrays)


class BatchCheck:
    """The rows that are not sampled must be finite."""

    def __init__(self, case: Case, inputs: Arrays) -> None:
        assert isinstance(case, Batch)
        self._expected = [(piece, _expected(case, inputs, piece)) for piece in _pieces(case)]

    def __call__(self, outputs: Arrays) -> dict[str, accuracy.Accuracy]:
        o = outputs["o"].cpu()
        measured = [expected.check({"o": o[None, None, x.rows, x.h]})["o"] for x, expected in self._expected]
        worst = accuracy.worst(measured)
        return {"o": worst if o.isfinite().all() else worst._replace(error=math.inf)}
