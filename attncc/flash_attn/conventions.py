"""flash_attn's arguments as attncc's options, and attncc's results as flash_attn's."""

from __future__ import annotations

import math
from typing import Any

import torch

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.torch import dispatch

from .checks import check_tensor, is_integer, is_non_scalar

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def _number(name: str, x: Any) -> float:
    if isinstance(x, bool) or is_non_scalar(x) or not (isinstance(x, (int, float)) or hasattr(x, "__float__")):
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be a number")
    if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"{name} requires a gradient, but it is a constant; detach it")
    if not -math.inf < (number := float(x)) < math.inf:
        raise ArgumentError(f"{name} was {number}; it must be finite")
    return number


def score_options(softmax_scale: Any, causal: Any, window_size: Any, softcap: Any) -> dict[str, Any]:
    if is_non_scalar(causal) or causal not in (False, True):
        raise ArgumentTypeError(f"causal was {causal!r:.60}; it must be True or False")
    options: dict[str, Any] = {"causal": bool(causal), "align": "bottom_right"}
    if isinstance(softmax_scale, torch.Tensor):  # the kernel reads it, so the host does not synchronise
        options["scale"] = softmax_scale
    elif softmax_scale is not None:
        options["scale"] = _number("softmax_scale", softmax_scale)
    is_pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not is_pair or not all(map(is_integer, window_size)):
        raise ArgumentTypeError(f"window_size was {window_size!r:.60}; it must be two integers, -1 for no bound")
    if window_size[0] >= 0 or window_size[1] >= 0:
        options["window"] = max(int(window_size[0]), -1), max(int(window_size[1]), -1)
    if softcap is not None and (cap := _number("softcap", softcap)) > 0:
        options["softcap"] = cap
    return options


def training_options(dropout_p: Any, deterministic: Any, return_attn_probs: Any) -> dict[str, Any]:
    if not 0 <= (dropout := _number("dropout_p", dropout_p)) < 1:
        raise ArgumentError(f"dropout_p was {dropout_p}; it must be at least 0 and below 1")
    if dropout and return_attn_probs:
        raise ArgumentError(
            f"return_attn_probs was True and dropout_p {dropout_p}; S_dmask is not computed, so one must be off"
        )
    return {"dropout": dropout, "deterministic": deterministic, "return_lse": bool(return_attn_probs)}


def check_slopes(q: torch.Tensor, slopes: Any, batch: int) -> None:
    if slopes is not None:
        heads = q.shape[-2]
        check_tensor(q, "alibi_slopes", slopes, (batch, heads) if getattr(slopes, "ndim", 1) > 1 else (heads,), FLOATS)


def _lengths(x: torch.Tensor, side: str, options: dict[str, Any]) -> Any:
    if (lengths := options.get(f"seq_len_{side}")) is not None:
        return lengths
    if (offsets := options.get(f"cu_seq_len_{side}")) is not None:
        return offsets.diff()
    return x.shape[2] * (options["page_table_k"].shape[1] if side == "kv" and "page_table_k" in options else 1)


def query_offsets(q: torch.Tensor, k: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """Lkv - Lq of each sequence: the first query's position among the keys. `q` and `k` are in attncc's layout."""
    offsets = _lengths(k, "kv", options) - _lengths(q, "q", options)
    if isinstance(offsets, torch.Tensor):
        return offsets
    return torch.full(q.shape[:1], offsets, dtype=torch.int32, device=q.device)


def _alibi_mod(slopes: torch.Tensor, offsets: torch.Tensor) -> Any:
    """ALiBi as a score mod. attncc's `alibi` has no gradient, and precedes the soft cap; flash_attn's follows it."""
    slopes = slopes.expand(offsets.shape[0], -1)

    def score_mod(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        position = (i + offsets[b]).clamp(-(2**29), 2**30)  # literals, which prove that the distance fits in 32 bits
        return s - slopes[b, h] * abs(position - j)

    return score_mod


def add_alibi(q: torch.Tensor, k: torch.Tensor, slopes: Any, options: dict[str, Any]) -> None:
    """`q` and `k` are in attncc's layout."""
    if slopes is not None and ("softcap" in options or (slopes.requires_grad and torch.is_grad_enabled())):
        options["score_mod"] = _alibi_mod(slopes, query_offsets(q, k, options))
    elif slopes is not None:
        options["alibi"] = slopes


def transposed(x: torch.Tensor) -> torch.Tensor:
    """From flash_attn's layout to attncc's, or back. Packed tensors are the same in both."""
    return x.transpose(1, 2) if x.ndim == 4 else x


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slopes: Any, options: dict[str, Any]) -> Any:
    """`out`, or `(out, lse)` if the options ask. Heads are the last axis but one of every tensor."""
    q, k, v = transposed(q), transposed(k), transposed(v)
    add_alibi(q, k, slopes, options)
    if not options["return_lse"]:
        return transposed(dispatch.attend(q, k, v, options, "bshd"))
    out, lse = dispatch.attend(q, k, v, options, "bshd")
    return transposed(out), lse.masked_fill(lse == -math.inf, math.inf)  # version 2's mark of a row with no key
