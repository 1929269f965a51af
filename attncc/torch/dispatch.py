"""What every function of this package ends in: it settles the options, and picks the thinnest way to the kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attncc.errors import ArgumentTypeError
from attncc.frontend.tracer import trace

from . import launching
from .autograd import Attention
from .block_masks import lower_block_mask
from .recipes import Options, split

_CAST = (torch.float32, torch.float16, torch.bfloat16)


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attncc.attention` with autograd, for `q`, `k`, `v`, `bias`, `sinks` and the tensors that `score_mod` reads.

    `lse` is differentiable too. Without a `seed`, dropout draws one from PyTorch's generator for the device.
    """
    return attend(q, k, v, options, "dense")


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, layout: str) -> Any:
    """`layout` says how out and the gradients lie in memory. `options` is the caller's to lose."""
    check_tensors(q=q, k=k, v=v)
    if torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(dtype) if x.dtype in _CAST else x for x in (q, k, v))
    if options.get("block_mask") is not None:
        lower_block_mask(q, k, v, options)
    if options.get("dropout") and options.get("seed") is None:
        options["seed"] = torch.randint(2**62, (), device=q.device)
    real = "f64" if q.dtype == torch.float64 or options.get("compute_dtype") in ("f64", torch.float64) else "f32"
    for name in ("score_mod", "mask_mod"):
        if options.get(name) is not None:
            options[name] = trace(name, options[name], real, q, fold=False)
    if torch.is_grad_enabled():
        recipe, tensors, _ = split(options)
        if any(x.requires_grad for x in (q, k, v, *tensors)):
            results = Attention.apply(recipe, layout, q, k, v, *tensors)
            return results if options.get("return_lse") else results[0]
    return launching.forward(q, k, v, options, layout)


def check_tensors(**named: object) -> None:
    for name, x in named.items():
        if not isinstance(x, Tensor):
            raise ArgumentTypeError(f"{name} was of type {type(x).__name__}; it must be a PyTorch tensor")
