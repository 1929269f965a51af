"""The forward and the backward round the ring (Liu et al., "Ring attention with blockwise transformers").

Queries stay where they are. Keys and values travel, each transfer hidden under the step before it. In the backward
their gradients travel too, one step behind, and come home at the end. Every sum is in at least f32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attncc.torch.recipes import Options

from .blocks import Blocks, part_of
from .layouts import Span
from .ring import Ring
from .schedule import Step
from .settings import accumulator_of


@dataclass
class Route:
    ring: Ring
    steps: Sequence[Step]
    queries: Sequence[Span]  # this rank's
    len_kv: Sequence[int]  # of each rank
    has_band: bool

    def pass_on(self, tensors: Sequence[Tensor], after: int) -> Any:
        """From where they are at step `after` to the next step's place. Home comes after the last."""
        here, there = (self.steps[n % len(self.steps)].distance for n in (after, after + 1))
        return self.ring.pass_on(tensors, there - here, self.len_kv[self.ring.rank - there])

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[Step, Tensor, Tensor]]:
        for n, step in enumerate(self.steps[:-1]):
            arrival = self.pass_on((k, v), n)
            yield step, k, v
            k, v = arrival()
        yield self.steps[-1], k, v


def _lse_of_sinks(q: Tensor, options: Options, spans: Sequence[Span]) -> Tensor:
    """Each row's `lse` before it has met a key. Starting from this is what counts a sink exactly once."""
    lse = torch.full(q.shape[:3], -math.inf, dtype=accumulator_of(q), device=q.device)
    if "sinks" in options:
        lse.copy_(options["sinks"].reshape(-1, 1))
        if "seq_len_q" in options:
            positions = torch.cat([torch.arange(span.start, span.stop, device=q.device) for span in spans])
            lse.masked_fill_(positions >= options["seq_len_q"][:, None, None], -math.inf)
    return lse


def _add_part(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """`attncc.merge`, but in place and in one pass over memory: it runs once for every block."""
    share = torch.sigmoid(part_lse - lse).nan_to_num_(0.0)  # neither has a key; a NaN row is NaN in `part` too
    out.lerp_(part, share[..., None])
    lse.copy_(torch.logaddexp(lse, part_lse))


def forward(route: Route, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    blocks = Blocks(options, route.has_band)
    with route.ring.attempt():
        lse = _lse_of_sinks(q, options, route.queries)
        out = lse.new_zeros(*q.shape[:3], v.shape[3])
    for step, keys, values in route.circulate(k, v):
        with route.ring.attempt():
            for block in step.blocks:
                rows = block.queries.places
                _add_part(out[:, :, rows], lse[:, :, rows], *blocks.forward(block, q, keys, values))
    route.ring.agree("ring_attention", {})
    return out, lse


def _sinks_gradient(sinks: Tensor, d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor) -> Tensor:
    delta = (d_out.to(lse.dtype) * out.to(lse.dtype)).sum(-1) - (0 if d_lse is None else d_lse)
    terms = torch.exp(sinks.reshape(-1, 1).to(lse.dtype) - lse) * delta
    counted = (lse != -math.inf) & (sinks.reshape(-1, 1) != -math.inf)  # padding may hold NaN
    return -torch.where(counted, terms, 0).sum((0, 2)).reshape(sinks.shape)


def backward(
    route: Route, by_query: Sequence[Any], k: Tensor, v: Tensor, options: Options, inputs: dict[str, Tensor]
) -> dict[str, Tensor]:
    """`by_query` is d_out, d_lse, q, out and lse. `inputs` has the tensor of each wanted gradient, by its name."""
    d_out, d_lse, q, out, lse = by_query
    blocks, wanted = Blocks(options, route.has_band), [name for name in inputs if name != "dsinks"]
    travelling = [name for name in ("dk", "dv") if name in inputs]
    sums = {name: torch.zeros_like(inputs[name], dtype=accumulator_of(q)) for name in wanted}
    arrival = None
    for n, (step, keys, values) in enumerate(route.circulate(k, v) if wanted else ()):
        parts = []
        with route.ring.attempt():
            for block in step.blocks:
                for name, gradient in blocks.backward(block, by_query, keys, values, wanted).items():
                    if name in travelling:
                        parts.append((name, block.keys.places, gradient))
                    elif name == "dq":
                        sums[name][:, :, block.queries.places].add_(gradient)
                    else:
                        (part_of(sums[name], block) if name == "dbias" else sums[name]).add_(gradient)
        if arrival:
            sums.update(zip(travelling, arrival(), strict=True))
        for name, columns, gradient in parts:
            sums[name][:, :, columns].add_(gradient)
        if travelling and len(route.steps) > 1:
            arrival = route.pass_on([sums.pop(name) for name in travelling], n)
    if "dsinks" in inputs:
        with route.ring.attempt():
            sums["dsinks"] = _sinks_gradient(inputs["dsinks"], d_out, d_lse, out, lse)
    if arrival:
        sums.update(zip(travelling, arrival(), strict=True))
    route.ring.agree("the backward of ring_attention", {})
    return {name: sums[name].to(x.dtype) for name, x in inputs.items()}
