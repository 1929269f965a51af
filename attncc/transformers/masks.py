"""Transformers' mask function. It runs once a forward pass, so all host-device synchronisation happens here.

Query i is at position `i + q_offset` and key j at `j + kv_offset`. The offsets change at every decoding step, so they
reach a kernel only as `align` or inside tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from attncc.core.errors import ArgumentError
from attncc.core.variant import MAX_DIM

from .bands import SlidingWindow, find_band
from .mask import Mask
from .packing import Packing, is_readable


def create_mask(
    *,
    batch_size: int,
    kv_length: int,
    q_length: int = 0,
    q_offset: Any = 0,
    cache_position: Any = None,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Any = None,
    use_vmap: bool = False,
    device: Any = "cpu",
    **others: Any,
) -> Mask:
    """Never None, even where that is allowed: a model with attention of its own would take it for no mask."""
    if isinstance(attention_mask, Mask):  # `generate` made it, and the model asks again
        return attention_mask
    if cache_position is not None:  # Transformers up to 5.3 gives the queries' positions
        q_length, device = cache_position.shape[0], cache_position.device
        q_offset = _first_position(cache_position, kv_length + kv_offset)
    if attention_mask is not None and (attention_mask.ndim != 2 or attention_mask.shape[0] not in (1, batch_size)):
        shape = tuple(attention_mask.shape)
        raise ArgumentError(f"attention_mask has shape {shape}; it must be [{batch_size}, tokens] or have four axes")
    if torch.is_tensor(q_offset):  # a static cache advances its own in place, before attention runs
        q_offset = q_offset.clone()
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    chunk = getattr(others.get("config"), "attention_chunk_size", None)
    # No skip is allowed once Transformers has found the sequences itself, and restarted the chunks.
    in_chunks = chunk is not None and others.get("local_size") == chunk and bool(others.get("allow_is_causal_skip"))
    is_causal = "allow_is_bidirectional_skip" not in others
    packing = Packing(q_length, is_causal, q_offset, kv_offset, attention_mask, in_chunks)
    return _Request(*sizes, mask_function, attention_mask, use_vmap, device).mask(packing)


def _first_position(positions: Any, end_of_keys: int) -> Any:
    """A Python int if the host may read it, which spares the layers a tensor of lengths."""
    if is_readable(positions):
        return int(positions[0]) if len(positions) else 0
    return 0 if positions.shape[0] == end_of_keys else positions[0]


@dataclass
class _Request:
    """The fields are named as `sdpa_mask` names its arguments."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: Any
    kv_offset: int
    mask_function: Callable[..., Any]
    attention_mask: Any
    use_vmap: bool
    device: Any

    def mask(self, packing: Packing) -> Mask:
        band = self._band()
        options = None if band is None else self._band_options(band)
        if options is None and self.q_length == 1:  # a row is no larger than the padding, and spares layers a trace
            first = torch.zeros(1, dtype=torch.int64, device=self.device) + self.q_offset  # for Transformers up to 5.3
            options = {"mask": sdpa_mask(**vars(self), cache_position=first, allow_is_causal_skip=False)}
        else:
            options = {"mask_mod": self._mod()} if options is None else options
            options |= self._padding_options(options)
        return Mask((self.batch_size, 1, self.q_length, self.kv_length), options, partial(self._rows, packing), packing)

    def _rows(self, packing: Packing, start: int, count: int) -> Mask:
        packing = packing._replace(dropped=packing.dropped + start)
        return replace(self, q_offset=self.q_offset + start, q_length=count).mask(packing)

    def _band(self) -> SlidingWindow | None:
        if self.mask_function is causal_mask_function:
            return SlidingWindow(right=0)
        if self.mask_function is bidirectional_mask_function:
            return SlidingWindow()
        if torch.compiler.is_compiling():  # there a mod is traced only once, and our compiler finds the band
            return None
        return find_band(self.mask_function, torch.empty(0, device=self.device))

    def _keys_to_last_query(self) -> Any:
        return self.q_offset + (self.q_length - self.kv_offset)

    def _band_options(self, band: SlidingWindow) -> dict[str, Any] | None:
        """None if the queries are aligned neither top-left nor bottom-right."""
        if band.left == MAX_DIM and band.right == MAX_DIM:
            return {}
        options: dict[str, Any] = {"causal": True} if band.right == 0 else {}
        if band.left != MAX_DIM or band.right != 0:
            options["window"] = (band.left, band.right)
        keys = self._keys_to_last_query()
        on_device = torch.is_tensor(keys)
        if not on_device and keys == self.q_length:
            return options
        options["align"] = "bottom_right"
        if not on_device and keys == self.kv_length:
            return options
        if band.right == 0 and (on_device or 0 <= keys < self.kv_length):  # a static cache, which has room left
            return options | {"seq_len_kv": torch.zeros(self.batch_size, dtype=torch.int64, device=self.device) + keys}
        return None

    def _mod(self) -> Callable[..., Any]:
        """Transformers evaluates its masks at head 0."""
        function, offsets = self.mask_function, (self.q_offset, self.kv_offset)
        if not torch.is_tensor(self.q_offset) and offsets == (0, 0):  # reads at plain i and j load whole tiles
            return lambda b, h, i, j: function(b, h * 0, i, j)
        q_offset, kv_offset = (torch.zeros((), dtype=torch.int64, device=self.device) + x for x in offsets)
        return lambda b, h, i, j: function(b, h * 0, i + q_offset, j + kv_offset)

    def _padding_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Keys past the end of `attention_mask` are hidden too, unless causality already hides them."""
        if self.attention_mask is None:
            return {}
        real = self.attention_mask[:, self.kv_offset : self.kv_offset + self.kv_length].bool()
        known = real.shape[1]
        if is_readable(real):
            if real.all() and (
                known == self.kv_length or ("causal" in options and known >= self._keys_to_last_query())
            ):
                return {}
            if "align" not in options and (real[:, 1:] <= real[:, :-1]).all():  # all on the right: stop before it
                return {"seq_len_kv": real.sum(1).expand(self.batch_size)}
        return {"mask": torch.nn.functional.pad(real, (0, self.kv_length - known))[:, None, None, :]}
