"""Captures a mod under Dynamo, which cannot follow attncc's tracer.

Dynamo runs the mod on 0-d tensors, and makes a subgraph of it whose inputs are all that the mod closes over. When
the outer graph is run or lowered, the subgraph's node gives not its result but the subgraph itself, as a mod. That
is traced like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.overrides import TorchFunctionMode

from attncc.frontend.traced import Symbolic


@dataclass
class Subgraph:
    module: Callable[..., Sequence[Any]]
    inputs: Sequence[Any]

    def as_mod(self, placeholders: Sequence[Tensor]) -> Callable[..., Any]:
        def mod(*arguments: Any) -> Any:
            traced = {id(x): argument for x, argument in zip(placeholders, arguments, strict=True)}
            return self.module(*[traced.get(id(x), x) for x in self.inputs])[0]

        return mod


def _defer(module: Callable[..., Any]) -> Callable[..., tuple[Subgraph, ...] | None]:
    """The mod's result is the first output. Dynamo may add others, which nothing uses."""
    if not isinstance(module, torch.fx.GraphModule):  # after a graph break
        return lambda: None
    return lambda *inputs: (Subgraph(module, inputs),) * len(module.graph.output_node().args[0])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _read(x: Any, key: tuple[Any, ...]) -> Any:
    """`x[key]`. PyTorch itself would ask a 0-d index for its value, which is not known yet."""
    if any(isinstance(part, Symbolic) for part in (x, *key)):
        return x[key]
    axis = 0
    for n, index in enumerate(key):
        if index is Ellipsis:
            axis = x.ndim - sum(later is not None for later in key[n + 1 :])
        elif isinstance(index, Tensor):
            x = x[(*[slice(None)] * axis, index[None])].squeeze(axis)
        else:
            x = x[(*[slice(None)] * axis, index)]
            axis += index is None or isinstance(index, slice)
    return x


class _IndexBy0dTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, inputs: Sequence[Any] = (), keywords: Any = None) -> Any:
        if function is Tensor.__getitem__:
            key = inputs[1] if isinstance(inputs[1], tuple) else (inputs[1],)
            ranks = [x.ndim for x in key if isinstance(x, Tensor)]
            if ranks and not any(ranks):
                return _read(inputs[0], key)
        return function(*inputs, **(keywords or {}))


def _call_with_indexing(function: Callable[..., Any], arguments: Sequence[Tensor]) -> Any:
    with _IndexBy0dTensors():
        return function(*arguments)


def capture_mod(name: str, function: Callable[..., Any], real: torch.dtype, like: Tensor) -> tuple[Any, list[Tensor]]:
    """Returns a `Subgraph` and its placeholders. Dynamo itself sees the mod's result, or None on a graph break."""
    placeholders = [like.new_empty((), dtype=x) for x in [real] * (name == "score_mod") + [torch.int64] * 4]
    if name == "score_mod" and like.requires_grad:  # else Dynamo drops the backward of an autograd.Function
        placeholders[0] = like[None][:0].sum().to(real)

    def body() -> Tensor:
        arguments = [x.clone() for x in placeholders]  # which `score += ...` may change
        # Entering a mode counts as a side effect, which a subgraph may not have, although it is left again.
        result = _disable_side_effect_safety_checks_for_current_subtracer(_call_with_indexing, function, arguments)
        if isinstance(result, Tensor):
            return result.clone()
        if not isinstance(result, (bool, int, float)):
            torch._dynamo.graph_break(msg=f"under torch.compile, {name} must compute with PyTorch's functions")
        return placeholders[0].new_full((), result, dtype=torch.bool if isinstance(result, bool) else real)

    return dynamo_bypassing_wrapper(_defer, body), placeholders
