"""Block-sparse masks: a mask mod with the sizes that it was built for, or one bit for each 128 x 128 tile."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.variant import MAX_DIM

from .closures import Closure, closure_of
from .traced import Indexable, capture, is_array
from .tracer import check_function

SIZE_NAMES = ("B", "H", "Sq", "Skv")


class BlockMask:
    """`BlockMask(bits)` keeps whole tiles; `attncc.block_mask` makes one that means its mod, element by element.

    `bits` is u8 [B, Hq, ceil(Sq / 128), ceil(Skv / 1024)]. With t = j // 128, bit t % 8 of [b, h, i // 128, t // 8]
    keeps that tile.
    """

    def __init__(self, bits: Any) -> None:
        if not isinstance(bits, Indexable) and not is_array(bits):
            raise ArgumentTypeError(f"bits was {type(bits).__name__}; it must be a u8 tensor")
        self.bits = bits


class ModMask(BlockMask):
    """Stores no blocks: the kernel finds a mod's empty and full blocks as it runs. A size of None fits any."""

    def __init__(
        self, mask_mod: Callable[..., Any], sizes: tuple[int | None, ...], closure: Closure | None = None
    ) -> None:
        self.bits, self.mask_mod, self.sizes, self.closure = None, mask_mod, sizes, closure

    def joined(self, other: Any) -> Callable[..., Any]:
        """The mod that keeps what both this mask and the mod `other`, if there is one, keep."""
        if other is not None:
            check_function("mask_mod", other)

        def keep(b: Any, h: Any, i: Any, j: Any) -> Any:
            kept = self.mask_mod(+b, +h, +i, +j)  # copies, which it may change in place
            return kept if other is None else kept & other(b, h, i, j)

        return keep

    def built_for(self, packed_q: bool, packed_kv: bool) -> dict[int, int]:
        """The size that each axis of the scores must have. A packed (varlen) side has no single length."""
        free = (False, False, packed_q, packed_kv)
        return {axis: size for axis, size in enumerate(self.sizes) if size is not None and not free[axis]}

    def misfit(self, axis: int, actual: object) -> ArgumentError:
        name = SIZE_NAMES[axis]
        return ArgumentError(f"block_mask was built for {name} = {self.sizes[axis]}, but {name} is {actual}")


def _is_index(x: Any) -> bool:
    """Every array has `__index__`, but it works only for one integer."""
    try:
        operator.index(x)
    except TypeError:
        return False
    return not isinstance(x, bool)


def block_mask(mask_mod: Callable[..., Any], B: int | None, H: int | None, Sq: int, Skv: int) -> BlockMask:
    """A `BlockMask` that means exactly `mask_mod`. A `B` or `H` of 1 or None fits any number, as in PyTorch."""
    check_function("mask_mod", mask_mod)
    sizes: list[int | None] = []
    for name, size in zip(SIZE_NAMES, (B, H, Sq, Skv), strict=True):
        broadcasts = name in ("B", "H")
        if not (broadcasts and size is None):
            if not _is_index(size):
                raise ArgumentTypeError(f"{name} was {size!r:.60}; it must be an integer{' or None' * broadcasts}")
            if size is None or not 0 <= size <= MAX_DIM:
                raise ArgumentError(f"{name} was {size}; it must be from 0 to {MAX_DIM}")
        sizes.append(None if size is None or (broadcasts and size == 1) else int(size))
    return ModMask(mask_mod, tuple(sizes), closure_of(mask_mod))


def bits_of(mask: BlockMask) -> Any:
    """The mask's bits, in a form that `Graph.sdpa` takes too."""
    return capture(mask.bits) if is_array(mask.bits) else mask.bits
