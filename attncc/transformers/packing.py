"""`cu_seq_lens_q` and `cu_seq_lens_k`, as a mask mod.

Transformers finds packed sequences from `position_ids`, but does not look beside a cache or an `attention_mask`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attncc.errors import ArgumentError, ArgumentTypeError


class Packing(NamedTuple):
    """What a mask knows of the tokens that the offsets count."""

    tokens: int  # queries in a row of the batch, before a model drops any
    cached: Any  # tokens before them; a tensor in a static cache
    real: Any  # the model's attention_mask
    is_causal: bool
    in_chunks: bool  # whether its mod counts chunks from the start of the row
    dropped: int = 0


def _sequences(name: str, offsets: Any, real: Any, x: Any, tokens: int) -> tuple[Any, Any]:
    """Each token's sequence, and its place in that. The offsets count through the whole batch."""
    if not torch.is_tensor(offsets) or offsets.ndim != 1 or not len(offsets):
        raise ArgumentTypeError(f"{name} was {offsets!r:.60}; it must be a tensor of shape [sequences + 1]")
    offsets, numbers = offsets.to(x.device), torch.arange(x.shape[0] * tokens, device=x.device).view(x.shape[0], tokens)
    if real is not None:  # as with FlashAttention, padding turns the offsets off
        offsets = offsets * real.bool().all().to(x.device)
    sequence = torch.bucketize(numbers, offsets, right=True)
    return sequence, torch.minimum(numbers - offsets[sequence - 1], numbers[:1])


def within_sequences(
    packing: Packing, mask_mod: Any, offsets_q: Any, offsets_k: Any, query: Any, key: Any
) -> Callable[..., Any]:
    if torch.is_tensor(packing.cached) or packing.cached or (packing.is_causal and key.shape[2] != packing.tokens):
        raise ArgumentError(
            "cu_seq_lens_q was given with a cache that is static or holds earlier tokens; leave out one of the two"
        )
    kept, offsets_k = slice(packing.dropped, None), offsets_q if offsets_k is None else offsets_k
    of_query, in_query = (
        x[:, kept] for x in _sequences("cu_seq_lens_q", offsets_q, packing.real, query, packing.tokens)
    )
    of_key, in_key = _sequences("cu_seq_lens_k", offsets_k, packing.real, key, key.shape[2])

    def keep(b: Any, h: Any, i: Any, j: Any) -> Any:
        together = of_query[b, i] == of_key[b, j]
        if mask_mod is None:
            return together
        if packing.in_chunks:  # the mod adds the dropped queries itself
            i, j = in_query[b, i] - packing.dropped, in_key[b, j]
        return together & mask_mod(b, h, i, j)

    return keep
