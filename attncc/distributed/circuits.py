"""The forward and the backward round the ring (Liu et al., "Ring attention with blockwise transformers").

Queries stay where they are. Keys and values travel, each transfer hidden under the step before it. In the backward
their gradients travel too, one step behind, and come home at the end. Every sum is in at least f32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attncc.torch.recipes import Options

from .blocks import BlockAttention, part_of
from .layouts import TokenSpan
from .ring import RankRing
from .schedule import RingStep
from .settings import accumulator_of

_HUGE_LSE = 128  # from here on, the backward may find a row's maximum and sum again


@dataclass
class Route:
    ring: RankRing
    steps: Sequence[RingStep]
    queries: Sequence[TokenSpan]  # this rank's
    len_kv: Sequence[int]  # of each rank
    has_band: bool

    def pass_on(self, tensors: Sequence[Tensor], after: int) -> Any:
        """From where they are at step `after` to the next step's place. Home comes after the last."""
        here, there = (self.steps[n % len(self.steps)].distance for n in (after, after + 1))
        return self.ring.pass_on(tensors, there - here, self.len_kv[self.ring.rank - there])

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[RingStep, Tensor, Tensor]]:
        for n, step in enumerate(self.steps[:-1]):
            arrival = self.pass_on((k, v), n)
            yield step, k, v
            k, v = arrival()
        yield self.steps[-1], k, v


class RowStatistics(NamedTuple):
    """Each row's `max` and `sum_exp`. They are kept apart, since a huge `lse` has lost `log(sum_exp)`."""

    max: Tensor
    sum_exp: Tensor

    @property
    def lse(self) -> Tensor:
        return self.max + self.sum_exp.log()

    def of(self, rows: slice) -> RowStatistics:
        return RowStatistics(self.max[:, :, rows], self.sum_exp[:, :, rows])

    def rescaled_sum(self, larger_max: Tensor) -> Tensor:
        return self.sum_exp * torch.exp(self.max - larger_max.nan_to_num(neginf=0.0))

    def share_in(self, whole: RowStatistics) -> Tensor:
        """Of each row's weight; 0 in a row with no key. A NaN row is NaN in its `out` already."""
        return (self.rescaled_sum(whole.max) / whole.sum_exp).nan_to_num_(0.0)


def _sinks_alone(q: Tensor, options: Options, spans: Sequence[TokenSpan]) -> RowStatistics:
    """Each row before it has met a key. Starting from this is what counts a sink exactly once."""
    largest = torch.full(q.shape[:3], -math.inf, dtype=accumulator_of(q), device=q.device)
    if "sinks" in options:
        largest.copy_(options["sinks"].reshape(-1, 1))
        if "seq_len_q" in options:
            positions = torch.cat([torch.arange(span.start, span.stop, device=q.device) for span in spans])
            largest.masked_fill_(positions >= options["seq_len_q"][:, None, None], -math.inf)
    return RowStatistics(largest, (largest != -math.inf).to(largest.dtype))


def _add_part(out: Tensor, whole: RowStatistics, part_out: Tensor, part: RowStatistics) -> None:
    """`attncc.merge`, but in place and in one pass over memory: it runs once for every block."""
    largest = torch.maximum(whole.max, part.max)
    whole.sum_exp.copy_(whole.rescaled_sum(largest) + part.rescaled_sum(largest))
    whole.max.copy_(largest)
    out.lerp_(part_out, part.share_in(whole)[..., None])


def forward(route: Route, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, list[RowStatistics]]:
    """`out`, and the statistics of the whole rows, then those of each block."""
    blocks, statistics = BlockAttention(options, route.has_band), []
    with route.ring.attempt():
        statistics.append(whole := _sinks_alone(q, options, route.queries))
        out = whole.max.new_zeros(*q.shape[:3], v.shape[3])
    for step, keys, values in route.circulate(k, v):
        with route.ring.attempt():
            for block in step.blocks:
                rows, (part_out, *part) = block.queries.places, blocks.forward(block, q, keys, values)
                statistics.append(RowStatistics(*part))
                _add_part(out[:, :, rows], whole.of(rows), part_out, statistics[-1])
    route.ring.agree("ring_attention", {})
    return out, statistics


def _sinks_gradient(sinks: Tensor, d_out: Tensor, d_lse: Tensor | None, out: Tensor, whole: RowStatistics) -> Tensor:
    real = whole.max.dtype
    delta = (d_out.to(real) * out.to(real)).sum(-1) - (0 if d_lse is None else d_lse)
    terms = torch.exp(sinks.reshape(-1, 1).to(real) - whole.max) / whole.sum_exp * delta
    counted = (whole.max != -math.inf) & (sinks.reshape(-1, 1) != -math.inf)  # padding may hold NaN
    return -torch.where(counted, terms, 0).sum((0, 2)).reshape(sinks.shape)


def _for_block(by_query: Sequence[Any], rows: slice, whole: RowStatistics, part: RowStatistics) -> list[Any]:
    """d_out, d_lse, q, out and lse for a block's backward, which takes its weights from `lse`.

    Where that is huge it no longer determines them, and the kernel would normalise over the block's keys alone. Such a
    row gives the block's own `lse`, and the block's share of the weight goes into d_out and d_lse.
    """
    d_out, d_lse, q, out = (None if x is None else x[:, :, rows] for x in by_query)
    whole = whole.of(rows)
    lse = whole.lse
    is_huge = lse.abs() >= _HUGE_LSE
    share = torch.where(is_huge, part.share_in(whole), 1.0)
    d_out = torch.mul(d_out, share[..., None], out=torch.empty_like(d_out))
    return [d_out, None if d_lse is None else d_lse * share, q, out, torch.where(is_huge, part.lse, lse)]


def backward(
    route: Route,
    by_query: Sequence[Any],
    statistics: Sequence[RowStatistics],
    k: Tensor,
    v: Tensor,
    options: Options,
    inputs: dict[str, Tensor],
) -> dict[str, Tensor]:
    """`by_query` is d_out, d_lse, q and out. `inputs` has the tensor of each wanted gradient, by its name."""
    (d_out, d_lse, q, out), whole, of_blocks = by_query, statistics[0], iter(statistics[1:])
    blocks, wanted = BlockAttention(options, route.has_band), [name for name in inputs if name != "dsinks"]
    travelling = [name for name in ("dk", "dv") if name in inputs]
    sums = {name: torch.zeros_like(inputs[name], dtype=accumulator_of(q)) for name in wanted}
    arrival = None
    for n, (step, keys, values) in enumerate(route.circulate(k, v) if wanted else ()):
        parts = []
        with route.ring.attempt():
            for block in step.blocks:
                rows = _for_block(by_query, block.queries.places, whole, next(of_blocks))
                for name, gradient in blocks.backward(block, rows, keys, values, wanted).items():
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
            sums["dsinks"] = _sinks_gradient(inputs["dsinks"], d_out, d_lse, out, whole)
    if arrival:
        sums.update(zip(travelling, arrival(), strict=True))
    route.ring.agree("the backward of ring_attention", {})
    return {name: sums[name].to(x.dtype) for name, x in inputs.items()}
