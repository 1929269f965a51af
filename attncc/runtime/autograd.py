"""Keeps PyTorch's autograd sound around calls that have no derivative. It never imports PyTorch itself."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, NoReturn

from attncc.core.errors import GradientError


def tracked(values: Iterable[object]) -> list[Any]:
    """The tensors among `values` that require grad now, or that carry a forward-mode tangent."""
    if (torch := sys.modules.get("torch")) is None:
        return []
    forward_ad, records = torch.autograd.forward_ad, torch.is_grad_enabled()
    if forward_ad._current_level >= 0:
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        return [x for x in tensors if (records and x.requires_grad) or forward_ad.unpack_dual(x).tangent is not None]
    return [x for x in values if getattr(x, "requires_grad", 0) and isinstance(x, torch.Tensor)] if records else []


@cache
def _refusing_function() -> Any:
    class NoDerivative(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, why: str, results: Sequence[Any], *sources: Any) -> tuple[Any, ...]:
            ctx.why = why
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> NoReturn:
            raise GradientError(ctx.why)

        jvp = backward

    return NoDerivative


def forbid_derivative(why: str, results: Collection[Any], sources: Iterable[object]) -> None:
    """Links `results` to `sources` in the autograd graph, so that differentiating raises `why` instead of giving 0."""
    if results and (needs_grad := tracked(sources)):
        if not all(isinstance(x, sys.modules["torch"].Tensor) for x in results):
            raise GradientError(f"a tensor requires a gradient, but the results are not PyTorch's, and {why}")
        _refusing_function().apply(why, list(results), *needs_grad)


def mark_written(values: Iterable[object]) -> None:
    """Bumps the tensors' version counters, so that autograd notices an in-place write to a saved tensor."""
    if (torch := sys.modules.get("torch")) and (tensors := [x for x in values if isinstance(x, torch.Tensor)]):
        torch.autograd.graph.increment_version(tensors)
