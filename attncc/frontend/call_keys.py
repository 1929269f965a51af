"""Call-cache keys: an exact one, and a symbolic signature, which leaves shapes, strides and scalars open."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from attncc.runtime.arrays import BASE_ALIGNMENT, HOST, describe, numpy_address
from attncc.runtime.planned_call import FakeTensor

from .block_masks import ModMask


class NotSymbolic(Exception):
    """No fake tensor can stand for an argument: it is a tuple of lengths, or its byte order must be changed."""


def _read_plain(x: Any, parts: list[Any], addresses: list[int]) -> None:
    parts += type(x), x or repr(x)  # 1 equals True, and 0.0 equals -0.0


def _read_tuple(x: tuple[Any, ...], parts: list[Any], addresses: list[int]) -> None:
    parts += tuple, len(x)
    for item in x:
        READERS[type(item)](item, parts, addresses)


def _read_mod_mask(x: ModMask, parts: list[Any], addresses: list[int]) -> None:
    parts += ModMask, x.sizes


def _read_numpy(x: Any, parts: list[Any], addresses: list[int]) -> None:
    addresses.append(address := numpy_address(x))
    parts += x.dtype, x.shape, x.strides, address % BASE_ALIGNMENT
    if x.size == 1:
        _read_plain(x.item(), parts, addresses)


def _read_torch(x: Any, parts: list[Any], addresses: list[int]) -> None:
    addresses.append(address := x.data_ptr())
    parts += x.dtype, x.shape, x.stride(), x.device, x.is_neg(), address % BASE_ALIGNMENT if address else None
    if x.is_cpu and x.numel() == 1 and address:
        _read_plain(x.item(), parts, addresses)


class _Readers(dict[type, Callable[[Any, list[Any], list[int]], None]]):
    """By type, a function that appends to the exact key all that the general path can read from a value."""

    def __missing__(self, kind: type) -> Callable[[Any, list[Any], list[int]], None]:
        torch = sys.modules.get("torch")
        if torch and kind in (torch.Tensor, torch.nn.Parameter):
            return self.setdefault(kind, _read_torch)
        if (torch and kind is torch.dtype) or (kind.__module__.startswith("numpy") and issubclass(kind, _NUMPY_PLAIN)):
            return self.setdefault(kind, _read_plain)
        raise KeyError(kind)


_NUMPY_PLAIN = (np.integer, np.floating, np.bool_, np.dtype)
READERS = _Readers({np.ndarray: _read_numpy, tuple: _read_tuple, ModMask: _read_mod_mask})
READERS |= dict.fromkeys((bool, int, float, str, type(None), type), _read_plain)


class SymbolicSignature:
    """Splits arguments into `numbers`, which may change without a recompile, and a hashable description of the rest."""

    def __init__(self) -> None:
        self.numbers: list[Any] = []
        self.arrays = 0
        self._fake_addresses: dict[int, int] = {}

    def of(self, x: Any, by_value: bool = False) -> tuple[Any, ...]:
        reader = READERS[type(x)]
        if reader is _read_plain:
            if by_value and isinstance(x, int | float | np.number):
                self.numbers.append(x)
                return ("number",)
            return "constant", type(x), x
        if reader is _read_mod_mask:
            return "sizes", self.of(x.sizes, by_value=True)
        if reader is _read_tuple:
            if not by_value:
                raise NotSymbolic
            return "tuple", *[self.of(item, by_value) for item in x]
        array = describe("an array", x)
        if array.owner is not x:
            raise NotSymbolic
        value = x.item() if array.device == HOST and array.size == 1 else None
        fake = len(self._fake_addresses) * BASE_ALIGNMENT + array.address % BASE_ALIGNMENT
        self.numbers += self._fake_addresses.setdefault(array.address, fake), value, *array.shape, *array.strides
        self.arrays += 1
        return "array", self.arrays - 1, len(array.shape), array.dtype, array.device


def _traced_already(*indices: Any) -> Any:
    raise AssertionError("a mod is traced once a call")


def fake_argument(description: tuple[Any, ...], numbers: Iterator[Any]) -> Any:
    """Rebuilds an argument from `SymbolicSignature.of`'s description, with fake tensors for arrays."""
    match description:
        case ("number",):
            return next(numbers)
        case "constant", _, x:
            return x
        case "sizes", sizes:
            return ModMask(_traced_already, fake_argument(sizes, numbers))
        case "array", position, rank, dtype, device:
            address, value, *sizes = [next(numbers) for _ in range(2 + 2 * rank)]
            return FakeTensor(address, tuple(sizes[:rank]), tuple(sizes[rank:]), dtype, device, position, True, value)
    return tuple(fake_argument(item, numbers) for item in description[1:])
