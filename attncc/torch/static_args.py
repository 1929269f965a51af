"""Splits a call's options into static arguments and tensors, which autograd saves and a custom op takes as a list."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.options import DIFFERENTIABLE, MODS
from attncc.frontend.traced import Captured, is_array
from attncc.frontend.tracer import Mod, mod_from_data, mod_to_data

Options = dict[str, Any]
PLAIN = frozenset((type(None), bool, int, float, str))


@dataclass(slots=True)
class Slot:
    """A position in the list of tensors, or in the list of torch.compile's symbolic integers."""

    position: int
    is_tensor: bool


def _map(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is Mod:
        return x.reading(function)
    return tuple(map(function, x)) if isinstance(x, tuple | list) else function(x)


def _as_tensor(name: str, array: Any) -> torch.Tensor:
    """A copy, since autograd cannot see a change that another library makes."""
    try:
        return torch.from_dlpack(array.copy()) if isinstance(array, np.ndarray) else torch.from_dlpack(array).clone()
    except (BufferError, RuntimeError) as error:
        raise ArgumentTypeError(f"{name} has an array that PyTorch cannot take ({error}); pass a tensor") from None


def split(options: Mapping[str, Any]) -> tuple[Options, list[torch.Tensor], list[Any]]:
    """Returns the static arguments, tensors and symbolic integers. A tensor has a slot for each option using it."""
    tensors: list[torch.Tensor] = []
    numbers: list[Any] = []
    slots: dict[tuple[str, int], Slot] = {}

    def take(name: str, x: Any) -> Any:
        x = x.array if type(x) is Captured else x
        if isinstance(x, np.generic) or (isinstance(x, np.ndarray) and not x.ndim and name in MODS):
            return x.item()
        if isinstance(x, torch.SymFloat | torch.SymBool):
            return float(x) if isinstance(x, torch.SymFloat) else bool(x)
        if isinstance(x, torch.SymInt):
            numbers.append(x)
            return Slot(len(numbers) - 1, False)
        if not is_array(x):
            return x
        if (name, id(x)) not in slots:
            slots[name, id(x)] = Slot(len(tensors), True)
            tensors.append(x if isinstance(x, torch.Tensor) else _as_tensor(name, x))
            if name not in DIFFERENTIABLE + MODS and tensors[-1].requires_grad and torch.is_grad_enabled():
                raise ArgumentError(
                    f"{name} requires a gradient, but it is a constant; detach it, or apply it in a score_mod"
                )
        return slots[name, id(x)]

    static_args = {name: x if type(x) in PLAIN else _map(partial(take, name), x) for name, x in options.items()}
    return static_args, tensors, numbers


def join(static_args: Options, tensors: Sequence[torch.Tensor], numbers: Sequence[Any] = ()) -> Options:
    def put(x: Any) -> Any:
        return (tensors if x.is_tensor else numbers)[x.position] if type(x) is Slot else x

    return {name: x if type(x) in PLAIN else _map(put, x) for name, x in static_args.items()}


def gradient_names(static_args: Options, tensor_count: int) -> list[str | None]:
    """What the backward calls the gradients of q, k, v and each tensor. None where there is none."""
    sources = {f"d{name}": static_args.get(name) for name in DIFFERENTIABLE}
    if (mod := static_args.get("score_mod")) is not None:
        sources |= {f"dcapture{n}": x for n, x in enumerate(mod.trainable)}
    names = {x.position: name for name, x in sources.items() if type(x) is Slot and x.is_tensor}
    return ["dq", "dk", "dv", *map(names.get, range(tensor_count))]


def to_text(static_args: Options) -> str:
    """JSON that includes the mods' code, so a compiled or exported graph needs nothing else from this process."""

    def encode(name: str, x: Any) -> Any:
        if type(x) is Slot:
            return {"position": x.position, "is_tensor": x.is_tensor}
        if type(x) is Mod:
            return mod_to_data(x)
        if isinstance(x, np.ndarray):
            return x.item()
        if isinstance(x, torch.dtype):
            return str(x)
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be a tensor, a number, a string or a PyTorch type")

    items = [f"{json.dumps(name)}: {json.dumps(x, default=partial(encode, name))}" for name, x in static_args.items()]
    return "{" + ", ".join(items) + "}"


@lru_cache(maxsize=1024)
def from_text(text: str) -> Options:
    slots: dict[tuple[int, bool], Slot] = {}  # reads of one tensor are recognised by identity

    def read(x: dict[str, Any]) -> Any:
        if "position" in x:
            return slots.setdefault((x["position"], x["is_tensor"]), Slot(**x))
        return mod_from_data(**x) if "steps" in x else x

    return json.loads(text, object_hook=read)
