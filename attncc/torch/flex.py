"""`torch.nn.attention.flex_attention.flex_attention`, in attncc's options."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.attention import flex_attention as flex

from attncc.core.errors import ArgumentError, ArgumentTypeError

from .dispatch import attend, check_tensors
from .launching import WITH_MAX
from .static_args import Options


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """As PyTorch's, and fused without `torch.compile`. Tensors that `score_mod` reads get their gradients."""
    check_tensors(query=query, key=key, value=value)
    if kernel_options:
        raise ArgumentError(f"kernel_options was {kernel_options!r:.80}; those steer PyTorch's kernels, so pass None")
    if return_aux is not None and not isinstance(return_aux, flex.AuxRequest):
        raise ArgumentTypeError(f"return_aux was {return_aux!r:.60}; it must be an AuxRequest or None")
    if return_aux is not None and return_lse:
        raise ArgumentError("return_lse and return_aux are both given; ask for lse with AuxRequest(lse=True)")
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != 4:
            raise ArgumentError(f"{name} has shape {tuple(x.shape)}; it must be [batch, heads, seq, dim]")
    batch, heads = query.shape[:2]
    if not enable_gqa and key.shape[1] != heads:
        raise ArgumentError(f"query has {heads} heads and key has {key.shape[1]}; they must match, or set enable_gqa")
    if key.shape[0] != batch and key.shape[0] == value.shape[0] == 1:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    options: Options = {"score_mod": score_mod, "block_mask": block_mask, "scale": scale, "return_lse": return_lse}
    if return_aux is None:
        return attend(query, key, value, options, "inputs")
    options["return_lse"] = True
    if return_aux.max_scores:
        options[WITH_MAX] = True
    out, lse, *largest = attend(query, key, value, options, "inputs")
    return out, flex.AuxOutput(lse if return_aux.lse else None, *largest)
