"""Splits the options of a whole-sequence call into those that the ring applies itself and those for its blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.options import OPTIONS, PAGE_TABLES, SCORE_SHAPED, check_value
from attncc.frontend.options import is_tensor, parse_options
from attncc.frontend.traced import capture
from attncc.frontend.tracer import trace
from attncc.testing.reference.formula import standard_slopes
from attncc.torch.block_masks import lower_block_mask
from attncc.torch.launching import accumulator_of, torch_dtype
from attncc.torch.static_args import PLAIN, Options, join, split

from .schedule import UNBOUNDED, KeyBand

_APPLIED_BY_RING = ("causal", "window", "align", "alibi", "block_mask", "padding_mask", "return_lse", "out_dtype")
_NO_PACKING = "give padded tensors, with seq_len_q and seq_len_kv or a mask_mod that keeps documents apart"
_REFUSED = dict.fromkeys(("cu_seq_len_q", "cu_seq_len_kv"), _NO_PACKING) | dict.fromkeys(
    PAGE_TABLES, "give k and v whole"
)


@dataclass
class RingOptions:
    """The mods in `options` take positions in the whole sequence. `invariants` must be the same on every rank."""

    options: Options
    band: KeyBand | None
    out_dtype: torch.dtype
    return_lse: bool
    invariants: dict[str, Any]


def resolve_options(q: torch.Tensor, len_q: int, len_kv: int, given: Options) -> RingOptions:
    """`len_q` and `len_kv` are the whole sequence's lengths."""
    options, scores = {name: x for name, x in given.items() if x is not None}, (*q.shape[:2], len_q, len_kv)
    for name, advice in _REFUSED.items():
        if name in options:
            raise ArgumentError(f"{name} was given, which ring_attention does not take; {advice}")
    if "block_mask" in options:
        whole_q, whole_k = (torch.empty(*q.shape[:2], n, 1, device="meta") for n in scores[2:])
        lower_block_mask(whole_q, whole_k, whole_k, options)
    options = join(*split(options | _traced(q, options))[:2])  # every array is now a tensor
    parsed = parse_options({name: x for name, x in options.items() if name != "target"})
    if parsed.dropout:
        raise ArgumentError(f"dropout was {parsed.dropout}; in ring_attention it must be 0, or give a dropout_mask")
    _check_shapes(options, scores)
    for name, length in (("seq_len_q", len_q), ("seq_len_kv", len_kv)):
        if name in options:
            options[name] = _lengths(name, options[name], q, length)

    left, right = (check_value("left", _value("window", x)) for x in (parsed.left, parsed.right))
    align, has_band = check_value("align", _value("align", parsed.align)), parsed.causal or "window" in options
    diagonal = len_kv - len_q if align == "bottom_right" else 0
    has_lengths = "seq_len_q" in options or "seq_len_kv" in options
    if align == "bottom_right" and has_lengths and (has_band or parsed.alibi is not False):
        raise ArgumentError('align was "bottom_right" beside lengths; ring_attention then takes only "top_left"')
    reach = [UNBOUNDED if bound < 0 else bound for bound in (left, 0 if parsed.causal else right)]
    if parsed.alibi is not False:
        options["score_mod"] = _with_alibi(_slopes(parsed.alibi, q), diagonal, options.pop("softcap", None), options)
    if "block_mask" in options:
        options["mask_mod"] = _with_tile_bits(options["block_mask"], options.get("mask_mod"))

    invariants = {x: _shown(getattr(parsed, x)) for x in OPTIONS if x not in ("left", "right", "name")}
    return RingOptions(
        {name: x for name, x in options.items() if name not in _APPLIED_BY_RING} | _traced(q, options),
        KeyBand(diagonal - reach[0], diagonal + reach[1]) if has_band else None,
        torch_dtype(parsed.out_dtype) if parsed.out_dtype else q.dtype,
        parsed.return_lse,
        invariants | {"window": (left, right) if has_band else None, "align": align},
    )


def _traced(q: torch.Tensor, options: Options) -> Options:
    """Traces the mods once, so that the backward uses the same code and tensors as the forward."""
    real = "f64" if "f64" in map(dtypes.canonical, (q.dtype, options.get("compute_dtype") or "f32")) else "f32"
    return {x: trace(x, options[x], real, q, fold=False) for x in ("score_mod", "mask_mod") if x in options}


def _shown(x: Any) -> Any:
    return x if type(x) in PLAIN else "a tensor" if is_tensor(x) else "a function"


def _value(name: str, x: Any) -> Any:
    """Reads a scalar option on the host, which needs the band to schedule the transfers."""
    if isinstance(x, torch.Tensor) and x.numel() != 1:
        raise ArgumentError(f"{name} has a tensor of shape {tuple(x.shape)}; it must have one element")
    return x.item() if isinstance(x, torch.Tensor) else x


def _check_shapes(options: Options, scores: tuple[int, ...]) -> None:
    """Checks the tensors that are sliced into blocks, since no kernel sees their full shapes."""
    batch, heads, queries, keys = scores
    for name in SCORE_SHAPED:
        shape = tuple(options[name].shape) if name in options else ()
        if len(shape) > 4 or any(n not in (1, full) for n, full in zip(shape[::-1], scores[::-1], strict=False)):
            raise ArgumentError(f"{name} has shape {shape}; it must broadcast to the whole sequence's {scores}")
    tiles = (-(-queries // 128), -(-keys // 1024))
    allowed: dict[str, list[tuple[int, ...]]] = {
        "sinks": [(heads,), (1, heads, 1, 1)],
        "alibi": [(heads,), (1, heads), (batch, heads)],
        "block_mask": [(b, h, *tiles) for b in (batch, 1) for h in (heads, 1)],
    }
    for name, shapes in allowed.items():
        if isinstance(x := options.get(name), torch.Tensor):
            if x.shape not in shapes:
                raise ArgumentError(f"{name} has shape {tuple(x.shape)}; it must be {' or '.join(map(str, shapes))}")
            if not (x.dtype == torch.uint8 if name == "block_mask" else x.is_floating_point()):
                wanted = "u8" if name == "block_mask" else "a float type"
                raise ArgumentTypeError(f"{name} has type {x.dtype}; it must be {wanted}")


def _lengths(name: str, given: Any, q: torch.Tensor, room: int) -> torch.Tensor:
    lengths, batch = torch.as_tensor(given), q.shape[0]
    if lengths.shape not in ((batch,), (batch, 1, 1, 1)):
        raise ArgumentError(f"{name} has shape {tuple(lengths.shape)}; it must be ({batch},)")
    if lengths.is_cpu and (wrong := (lengths < 0) | (lengths > room)).any():
        raise ArgumentError(f"{name} holds {lengths[wrong][0].item()}; it must be from 0 to {room}, the whole length")
    return (lengths if lengths.is_cpu else lengths.masked_fill(lengths > room, -1)).flatten().to(q.device)


def _slopes(alibi: Any, q: torch.Tensor) -> torch.Tensor:
    if alibi is True:
        alibi = torch.tensor(standard_slopes(q.shape[1]), dtype=accumulator_of(q), device=q.device)
    return alibi.expand(q.shape[:2])


def _with_alibi(slopes: torch.Tensor, diagonal: int, softcap: Any, options: Options) -> Any:
    """ALiBi as a score mod, since the `alibi` option counts from the block's corner. The soft cap must follow it."""
    score_mod = options.get("score_mod")

    def biased(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        s = s - slopes[b, h] * abs(i + diagonal - j)
        if isinstance(softcap, torch.Tensor):
            cap: Any = capture(softcap.reshape(()))
            s = np.where(cap > 0, np.tanh(s / cap) * cap, s)
        elif softcap:
            s = np.tanh(s * (1 / softcap)) * softcap
        return s if score_mod is None else score_mod(s, b, h, i, j)

    return biased


def _with_tile_bits(bits: torch.Tensor, mask_mod: Any) -> Any:
    """A block mask's bits as a mask mod, since a block need not start on a tile boundary. Axes of size 1 broadcast."""
    by_batch, by_head = (size > 1 for size in bits.shape[:2])

    def keep(b: Any, h: Any, i: Any, j: Any) -> Any:
        kept = ((bits[b if by_batch else 0, h if by_head else 0, i // 128, j // 1024] >> (j // 128 % 8)) & 1) == 1
        return kept if mask_mod is None else np.where(kept, mask_mod(b, h, i, j), False)

    return keep
