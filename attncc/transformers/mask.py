"""The lazy mask that a model passes from its mask function to its layers, in place of a tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from attncc.core.errors import ArgumentError
from attncc.frontend.tracer import Mod, trace

from .packing import Packing, by_offsets, by_positions


class _NoSuchAttribute(ArgumentError, AttributeError):
    """Libraries probe their arguments for attributes, and expect an AttributeError."""


def _refusal(use: str) -> str:
    return (
        f'the model uses its attention_mask as a tensor ({use}), but with attn_implementation="attncc" a mask is a '
        'function that only attention can read; load this model, or this part of it, with "sdpa" or "eager"'
    )


class Mask:
    """Options of `attncc.torch.attention` that mean a mask of `shape`, which is [B, 1, Sq, Skv].

    Some models compute attention themselves, or edit their masks. Any use of this one as a tensor raises, so that
    no model silently runs without its mask.
    """

    ndim = 4

    def __init__(
        self, shape: tuple[int, ...], options: dict[str, Any], rows: Callable[[int, int], Mask], packing: Packing
    ) -> None:
        """`rows(start, count)` makes the mask of some of the queries."""
        self.shape, self.options, self.rows, self.packing = shape, options, rows, packing
        self.traced: Mod | None = None  # `mask_mod`, once a layer has needed it
        self.packed: tuple[tuple[Any, ...], Mask] | None = None  # `for_packed_sequences`' last arguments and result

    def for_packed_sequences(self, offsets_q: Any, offsets_k: Any, position_ids: Any, key: Any) -> Mask:
        """This mask, restricted to each packed sequence. The first layer computes it, and the others reuse it."""
        given, is_eager = (offsets_q, offsets_k, position_ids), not torch.compiler.is_compiling()
        if is_eager and self.packed and all(map(operator.is_, self.packed[0], given)):
            return self.packed[1]
        mod = self.options.get("mask_mod")
        if offsets_q is not None:
            mod = by_offsets(self.packing, mod, offsets_q, offsets_k, key)
        else:
            mod = by_positions(self.packing, mod, position_ids, key)
        options = self.options if mod is None else self.options | {"mask_mod": mod}
        mask = Mask(self.shape, options, self.rows, self.packing)
        if is_eager:
            self.packed = given, mask
        return mask

    def options_for(self, query: Any, key: Any) -> dict[str, Any]:
        """A copy of the options for one layer, checked against its shapes."""
        options, (batch_size, _, q_length, _), kv_length = self.options.copy(), query.shape, key.shape[2]
        if options and self.shape != (batch_size, 1, q_length, kv_length):
            rows_fit = self.shape[2] == q_length or options.keys() <= {"mask", "seq_len_kv"}  # then all are the same
            if not rows_fit or self.shape[0] not in (1, batch_size) or self.shape[3] != kv_length:
                scores = f"a batch of {batch_size}, {q_length} queries and {kv_length} keys"
                raise ArgumentError(f"attention_mask was made with shape {self.shape}, but a layer has {scores}")
            if "seq_len_kv" in options:
                options["seq_len_kv"] = options["seq_len_kv"].expand(batch_size)
        if "mask_mod" in options and not torch.compiler.is_compiling():
            if self.traced is None:  # its tensors follow the layer, in a model that is spread over devices
                traced = trace("mask_mod", options["mask_mod"], "f32", query, fold=False)
                self.traced = traced.reading(lambda x: x.to(query.device) if torch.is_tensor(x) else x)
            options["mask_mod"] = self.traced
        return options

    def dim(self) -> int:
        return self.ndim

    def to(self, device: Any = None, non_blocking: bool = False, **others: Any) -> Mask:
        """A model that is spread over devices moves each layer's arguments."""
        if others or not isinstance(device, (torch.device, str, int)):
            raise ArgumentError(_refusal("a cast"))
        moved = {
            name: x.to(device, non_blocking=non_blocking) for name, x in self.options.items() if torch.is_tensor(x)
        }
        return Mask(self.shape, self.options | moved, self.rows, self.packing)

    def __getitem__(self, key: Any) -> Mask:
        """Slices the queries, as in `mask[:, :, -1:, :]`: Gemma 4 drops the others before its last layers."""
        if isinstance(key, tuple) and len(key) == self.ndim and all(isinstance(part, slice) for part in key):
            kept = [range(size)[part] for size, part in zip(self.shape, key, strict=True)]
            if kept[2].step == 1 and all(kept[axis] == range(self.shape[axis]) for axis in (0, 1, 3)):
                return self.rows(kept[2].start, len(kept[2]))
        raise ArgumentError(_refusal("an index"))

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(_refusal(f".{name}"))

    @classmethod
    def __torch_function__(cls, function: Any, *others: Any, **keywords: Any) -> NoReturn:
        raise ArgumentError(_refusal(function.__name__))

    def _refuse(self, *operands: Any) -> NoReturn:
        raise ArgumentError(_refusal("an operator"))

    __setitem__ = __invert__ = __neg__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __rand__ = __or__ = __ror__ = _refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<attncc mask of shape {self.shape}: {', '.join(self.options) or 'keeps every key'}>"
