"""Packed sequences, from `cu_seq_lens_*` or from `position_ids` that restart, as a mask mod.

Transformers' own masks look at `position_ids` only without a cache and an `attention_mask`, and never at the offsets.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.utils.import_utils import is_tracing

from attncc.core.errors import ArgumentError, ArgumentTypeError


class Packing(NamedTuple):
    """The layout of this forward pass's tokens, as the mask function saw it."""

    tokens: int  # queries in a row of the batch, before a model drops any
    is_causal: bool
    cached: Any = 0  # tokens before them; a tensor in a static cache
    first_key: int = 0  # the position of key 0, which a sliding cache advances
    real: Any = None  # the model's attention_mask
    in_chunks: bool = False  # whether its mod counts chunks from the start of the row
    dropped: int = 0

    def real_among(self, start: Any, shape: tuple[int, int], device: Any) -> Any:
        """Whether each of these [batch, tokens], from position `start` on, is not padding."""
        if self.real is None:
            return torch.ones(shape, dtype=torch.bool, device=device)
        places = torch.arange(shape[1], device=device) + start
        return self.real.to(device).bool()[:, places.clamp(max=self.real.shape[1] - 1)].expand(shape)


def is_readable(x: Any) -> bool:
    return not (is_tracing(x) or x.is_meta or torch._C._are_functorch_transforms_active())


def _sequence_ids(name: str, offsets: Any, real: Any) -> Any:
    """Each token's sequence. The offsets count through the batch, and skip the padding if they end at that count."""
    if not torch.is_tensor(offsets) or offsets.ndim != 1 or not len(offsets):
        raise ArgumentTypeError(f"{name} was {offsets!r:.60}; it must be a tensor of shape [sequences + 1]")
    if offsets.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"{name} has the type {offsets.dtype}; it must be int32 or int64")
    offsets = offsets.to(real.device)
    skips_padding = offsets[-1] == real.sum()
    left_out = torch.arange(real.numel(), device=real.device) >= offsets[-1]  # may be the padding that ends the batch
    covers = (offsets[-1] <= real.numel()) & ~(real.flatten() & left_out).any()
    is_valid = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (skips_padding | covers)
    rule = "must start at 0, never fall, and end at the number of tokens in the batch, with or without its padding"
    if not is_readable(is_valid):
        torch._assert_async(is_valid, f"{name} {rule}")
    elif not is_valid:
        raise ArgumentError(f"{name} was {offsets.tolist()!r:.60}; it {rule} ({int(real.sum())} of {real.numel()})")
    counted = real | ~skips_padding
    return torch.bucketize(counted.flatten().cumsum(0).view(real.shape) - 1, offsets, right=True)


def by_offsets(packing: Packing, mask_mod: Any, offsets_q: Any, offsets_k: Any, key: Any) -> Callable[..., Any]:
    batch, keys = key.shape[0], key.shape[2]
    if torch.is_tensor(packing.cached) or packing.cached or (packing.is_causal and keys != packing.tokens):
        raise ArgumentError(
            "cu_seq_lens_q was given with a cache that is static or holds earlier tokens; leave out one of the two"
        )
    real_keys = packing.real_among(0, (batch, keys), key.device)
    real = real_keys if keys == packing.tokens else real_keys.new_ones((batch, packing.tokens))
    of_query = _sequence_ids("cu_seq_lens_q", offsets_q, real)
    of_key = _sequence_ids("cu_seq_lens_k", offsets_q if offsets_k is None else offsets_k, real_keys)
    if offsets_k is not None and offsets_k.shape != offsets_q.shape:
        raise ArgumentError(f"cu_seq_lens_q has {len(offsets_q)} offsets, but cu_seq_lens_k has {len(offsets_k)}")
    shifts = (_shifts(of_query, real), _shifts(of_key, real_keys)) if packing.in_chunks else None
    return _within_sequences(packing, mask_mod, of_query, of_key, shifts)


def by_positions(packing: Packing, mask_mod: Any, position_ids: Any, key: Any) -> Any:
    """As with FlashAttention, a sequence starts at each token with the row's least position.

    The first continues whatever the cache holds. If it is the only one, the result is `mask_mod` itself.
    """
    real = packing.real_among(packing.cached, (key.shape[0], packing.tokens), key.device)
    positions = torch.where(real, position_ids.to(key.device).long(), 2**62)
    starts = real & (positions == positions.amin(1, keepdim=True)) & (real.cumsum(1) > 1)
    if is_readable(starts) and not starts.any():
        return mask_mod
    of_query = starts.cumsum(1)
    tokens = torch.arange(key.shape[2], device=key.device) + (packing.first_key - packing.cached)
    tokens = tokens.clamp(0, packing.tokens - 1)
    shifts = None
    if packing.in_chunks:
        earlier = 0 if packing.real is None else packing.real.to(key.device).sum(1, keepdim=True) - real.sum(1, True)
        shift = _shifts(of_query, real, packing.cached if packing.real is None else earlier)
        shifts = shift, shift[:, tokens]
    return _within_sequences(packing, mask_mod, of_query, of_query[:, tokens], shifts)


def _shifts(sequence: Any, real: Any, earlier: Any = 0) -> Any:
    """How far each token's sequence starts after the row's first real token. `earlier` real ones are in the cache."""
    has_begun = real.cumsum(1) > 0
    distance = has_begun.cumsum(1) - 1 + earlier
    starts = (sequence.diff(dim=1, prepend=sequence[:, :1]) != 0) & (has_begun.cumsum(1) > 1)
    return (distance * starts).cummax(1).values


def _within_sequences(packing: Packing, mask_mod: Any, of_query: Any, of_key: Any, shifts: Any) -> Callable[..., Any]:
    """`shifts` move each sequence's queries and keys to the start of the row, from where chunks are counted."""
    of_query = of_query[:, packing.dropped :]
    shift_q, shift_k = (None, None) if shifts is None else (shifts[0][:, packing.dropped :], shifts[1])

    def keep(b: Any, h: Any, i: Any, j: Any) -> Any:
        together = of_query[b, i] == of_key[b, j]
        if mask_mod is None:
            return together
        if shift_q is not None and shift_k is not None:
            i, j = i - shift_q[b, i], j - shift_k[b, j]
        return together & mask_mod(b, h, i, j)

    return keep
