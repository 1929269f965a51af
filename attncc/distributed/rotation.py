"""Ring attention's forward and backward loops (Liu et al., "Ring attention with blockwise transformers").

Q stays on its rank while K and V rotate, and each transfer overlaps the previous step's compute. In the backward, dK
and dV rotate too, one step behind, and return to their owner at the end. Every sum is in at least f32.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attncc.torch.launching import accumulator_of
from attncc.torch.static_args import Options

from .blocks import BlockAttention, block_view
from .layouts import TokenSpan
from .ring import RankRing
from .schedule import RingStep

_HUGE_LSE = 128  # from this magnitude on, the backward kernel may recompute a row's max and sum


@dataclass
class RingPlan:
    ring: RankRing
    steps: Sequence[RingStep]
    queries: Sequence[TokenSpan]  # this rank's
    len_kv: Sequence[int]  # of each rank
    has_band: bool

    def send_recv(self, tensors: Sequence[Tensor], after: int) -> Any:
        """Sends tensors on from step `after` to the next step. After the last step they return to their owner."""
        here, there = (self.steps[n % len(self.steps)].distance for n in (after, after + 1))
        return self.ring.send_recv(tensors, there - here, self.len_kv[self.ring.rank - there])

    def rotate_kv(self, k: Tensor, v: Tensor) -> Iterator[tuple[RingStep, Tensor, Tensor]]:
        for n, step in enumerate(self.steps[:-1]):
            receive = self.send_recv((k, v), n)
            yield step, k, v
            k, v = receive()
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

    def weight_in(self, whole: RowStatistics) -> Tensor:
        """This part's fraction of each row's weight; 0 in a row with no key. A NaN row is already NaN in `out`."""
        return (self.rescaled_sum(whole.max) / whole.sum_exp).nan_to_num_(0.0)


def _initial_statistics(q: Tensor, options: Options, spans: Sequence[TokenSpan]) -> RowStatistics:
    """The row statistics before any key: the sink alone, which is thus counted exactly once."""
    largest = torch.full(q.shape[:3], -math.inf, dtype=accumulator_of(q), device=q.device)
    if "sinks" in options:
        largest.copy_(options["sinks"].reshape(-1, 1))
        if "seq_len_q" in options:
            positions = torch.cat([torch.arange(span.start, span.stop, device=q.device) for span in spans])
            largest.masked_fill_(positions >= options["seq_len_q"][:, None, None], -math.inf)
    return RowStatistics(largest, (largest != -math.inf).to(largest.dtype))


def _merge_block(out: Tensor, whole: RowStatistics, part_out: Tensor, part: RowStatistics) -> None:
    """`attncc.merge`, but in place and in one pass over memory: it runs once for every block."""
    largest = torch.maximum(whole.max, part.max)
    whole.sum_exp.copy_(whole.rescaled_sum(largest) + part.rescaled_sum(largest))
    whole.max.copy_(largest)
    out.lerp_(part_out, part.weight_in(whole)[..., None])


def forward(plan: RingPlan, q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, list[RowStatistics]]:
    """`out`, and the statistics of the whole rows, then those of each block."""
    blocks, statistics = BlockAttention(options, plan.has_band), []
    with plan.ring.deferring_errors():
        statistics.append(whole := _initial_statistics(q, options, plan.queries))
        out = whole.max.new_zeros(*q.shape[:3], v.shape[3])
    for step, keys, values in plan.rotate_kv(k, v):
        with plan.ring.deferring_errors():
            for block in step.blocks:
                rows, (part_out, *part) = block.queries.local, blocks.forward(block, q, keys, values)
                statistics.append(RowStatistics(*part))
                _merge_block(out[:, :, rows], whole.of(rows), part_out, statistics[-1])
    plan.ring.synchronise("ring_attention", {})
    return out, statistics


def _sinks_gradient(sinks: Tensor, d_out: Tensor, d_lse: Tensor | None, out: Tensor, whole: RowStatistics) -> Tensor:
    real = whole.max.dtype
    delta = (d_out.to(real) * out.to(real)).sum(-1) - (0 if d_lse is None else d_lse)
    terms = torch.exp(sinks.reshape(-1, 1).to(real) - whole.max) / whole.sum_exp * delta
    counted = (whole.max != -math.inf) & (sinks.reshape(-1, 1) != -math.inf)  # padding may hold NaN
    return -torch.where(counted, terms, 0).sum((0, 2)).reshape(sinks.shape)


def _for_block(row_tensors: Sequence[Any], rows: slice, whole: RowStatistics, part: RowStatistics) -> list[Any]:
    """d_out, d_lse, q, out and lse for a block's backward, which takes its weights from `lse`.

    Where `lse` is huge the kernel recomputes it, and would normalise over the block's keys alone. Such a row gets the
    block's own `lse`, and d_out and d_lse are scaled by the block's fraction of the row's weight.
    """
    d_out, d_lse, q, out = (None if x is None else x[:, :, rows] for x in row_tensors)
    whole = whole.of(rows)
    lse = whole.lse
    is_huge = lse.abs() >= _HUGE_LSE
    share = torch.where(is_huge, part.weight_in(whole), 1.0)
    d_out = torch.mul(d_out, share[..., None], out=torch.empty_like(d_out))
    return [d_out, None if d_lse is None else d_lse * share, q, out, torch.where(is_huge, part.lse, lse)]


def backward(
    plan: RingPlan,
    row_tensors: Sequence[Any],
    statistics: Sequence[RowStatistics],
    k: Tensor,
    v: Tensor,
    options: Options,
    inputs: dict[str, Tensor],
) -> dict[str, Tensor]:
    """`row_tensors` is d_out, d_lse, q and out. `inputs` has the tensor of each wanted gradient, by its name."""
    (d_out, d_lse, q, out), whole, of_blocks = row_tensors, statistics[0], iter(statistics[1:])
    blocks, wanted = BlockAttention(options, plan.has_band), [name for name in inputs if name != "dsinks"]
    kv_gradients = [name for name in ("dk", "dv") if name in inputs]
    sums = {name: torch.zeros_like(inputs[name], dtype=accumulator_of(q)) for name in wanted}
    receive = None
    for n, (step, keys, values) in enumerate(plan.rotate_kv(k, v) if wanted else ()):
        parts = []
        with plan.ring.deferring_errors():
            for block in step.blocks:
                rows = _for_block(row_tensors, block.queries.local, whole, next(of_blocks))
                for name, gradient in blocks.backward(block, rows, keys, values, wanted).items():
                    if name in kv_gradients:
                        parts.append((name, block.keys.local, gradient))
                    elif name == "dq":
                        sums[name][:, :, block.queries.local].add_(gradient)
                    else:
                        (block_view(sums[name], block) if name == "dbias" else sums[name]).add_(gradient)
        if receive:
            sums.update(zip(kv_gradients, receive(), strict=True))
        for name, columns, gradient in parts:
            sums[name][:, :, columns].add_(gradient)
        if kv_gradients and len(plan.steps) > 1:
            receive = plan.send_recv([sums.pop(name) for name in kv_gradients], n)
    if "dsinks" in inputs:
        with plan.ring.deferring_errors():
            sums["dsinks"] = _sinks_gradient(inputs["dsinks"], d_out, d_lse, out, whole)
    if receive:
        sums.update(zip(kv_gradients, receive(), strict=True))
    plan.ring.synchronise("the backward of ring_attention", {})
    return {name: sums[name].to(x.dtype) for name, x in inputs.items()}
