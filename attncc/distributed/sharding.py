"""`shard` and `unshard`: between a whole sequence and a rank's part of it."""

from __future__ import annotations

from typing import Any

import torch

from attncc.core.errors import ArgumentError, ArgumentTypeError

from .layouts import check_layout, spans_of, split
from .ring import RankRing


def _checked_axis(x: Any, dim: Any, layout: Any) -> int:
    check_layout(layout)
    if not isinstance(x, torch.Tensor):
        raise ArgumentTypeError(f"x was {type(x).__name__}; it must be a PyTorch tensor")
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        raise ArgumentError(f"dim was {dim!r:.60}; it must be an axis of x, which has shape {tuple(x.shape)}")
    return dim % x.ndim


def shard(x: torch.Tensor, group: Any = None, *, layout: str = "contiguous", dim: int = 2) -> torch.Tensor:
    """A copy of this rank's part of `x`, whose axis `dim` is the whole sequence. It does not communicate."""
    dim, ring = _checked_axis(x, dim, layout), RankRing(group, x)
    spans = split(layout, x.shape[dim], ring.size)[ring.rank]
    return torch.cat([x.narrow(dim, span.start, span.size) for span in spans], dim)


def unshard(x: torch.Tensor, group: Any = None, *, layout: str = "contiguous", dim: int = 2) -> torch.Tensor:
    """The whole sequence, on every rank, from each one's part `x`. A gradient flows back to this rank's part only."""
    ring, length = RankRing(group, x), 0
    invariants: dict[str, Any] = {}
    with ring.deferring_errors():
        dim = _checked_axis(x, dim, layout)
        ring.check_device("x", x)
        length, others = x.shape[dim], [*x.shape[:dim], "S", *x.shape[dim + 1 :]]
        invariants = {"layout": layout, "the shape of x": others, "the type of x": (x.dtype, x.device.type)}
    lengths, _ = ring.synchronise("unshard", invariants, (length, 0))
    spans = spans_of("x", layout, lengths)
    padded = x.new_zeros(*x.shape[:dim], max(lengths), *x.shape[dim + 1 :])
    padded.narrow(dim, 0, length).copy_(x.detach())
    parts = ring.gather(padded)
    parts[ring.rank] = x
    ordered = sorted((span, rank) for rank, each in enumerate(spans) for span in each)
    return torch.cat([parts[rank].narrow(dim, span.local_start, span.size) for span, rank in ordered], dim)
