"""Transformers' attention function. It runs once a layer, so it only renames arguments; the mask does the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.torch.dispatch import attend

from .mask import Mask
from .packing import Packing, by_offsets
from .support import check_support

_REFUSED = {
    "output_attentions": "attncc never stores the attention weights",
    "head_mask": "attncc does not scale single heads",
    "block_indices": "only the model knows the size of their blocks",
}


def attention_forward(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    sinks: Any = None,
    position_bias: Any = None,
    indices: Any = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    position_ids: Any = None,
    deterministic: bool = False,
    **others: Any,
) -> tuple[Any, None]:
    """Takes [B, H, L, D] and gives [B, L, H, D]. A `sliding_window` among `others` only repeats what the mask says."""
    check_support(module)
    for name, reason in _REFUSED.items():
        if (given := others.get(name)) is not None and given is not False:
            raise ArgumentError(f'{name} was given, but {reason}; leave it out, or use attn_implementation="eager"')
    if query.shape[0] != key.shape[0]:  # learned queries have a batch of 1
        query, key, value = _common_batch(query, key, value)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if isinstance(attention_mask, Mask):
        attention_mask = _packed(module, attention_mask, cu_seq_lens_q, cu_seq_lens_k, position_ids, key)
    if attention_mask is None:
        options: dict[str, Any] = {"causal": True} if causal and query.shape[2] > 1 else {}
    else:
        options = _mask_options(attention_mask, query, key)
    if position_bias is not None:
        bias = _like_scores("position_bias", position_bias, query, key)
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if indices is not None:
        chosen = _chosen_keys(indices, key.shape[2])
        options["mask"] = chosen & options["mask"] if "mask" in options else chosen
    if cu_seq_lens_q is not None and not isinstance(attention_mask, Mask):
        has_no_mask = attention_mask is None and hasattr(module, "config")  # as in the encoder of a speech model
        if causal or (_reads_text(module) and not has_no_mask):
            options["mask_mod"] = by_offsets(Packing(query.shape[2], causal), None, cu_seq_lens_q, cu_seq_lens_k, key)
    if softcap:
        options["softcap"] = softcap
        if "bias" in options:  # Transformers adds after the cap, and `bias` before it
            options["score_mod"] = _adding(options.pop("bias"))
    if scaling is None and hasattr(module, "scale_attn_by_inverse_layer_idx"):
        scaling = _gpt2_scaling(module, value.shape[-1])
    if scaling is not None:
        options["scale"] = scaling
    if s_aux is not None:
        options["sinks"] = s_aux
    if dropout:
        options["dropout"] = dropout
    if deterministic:
        options["deterministic"] = True
    if sinks is None:
        out = attend(query, key, value, options, "bshd")
    else:  # a sink for each query: it takes its share of the softmax, and adds no value
        out, lse = attend(query, key, value, options | {"return_lse": True}, "bshd")
        out = (out * torch.sigmoid(lse.unsqueeze(-1) - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _gpt2_scaling(module: Any, head_size: int) -> float:
    """In early versions of Transformers 5, GPT-2 and its copies pass none, and scale inside their eager attention."""
    scaling = head_size**-0.5 if module.scale_attn_weights else 1.0
    return scaling / (module.layer_idx + 1) if module.scale_attn_by_inverse_layer_idx else scaling


def _reads_text(module: Any) -> bool:
    """False for a vision tower, which gets the text's keywords too, although they do not describe its patches."""
    return not hasattr(module, "config") or hasattr(module.config, "vocab_size")


def _packed(module: Any, mask: Mask, offsets_q: Any, offsets_k: Any, position_ids: Any, key: Any) -> Mask:
    packing = mask.packing
    if offsets_q is None:
        if position_ids is None or packing.tokens == 1:
            return mask
        if position_ids.shape not in ((1, packing.tokens), (key.shape[0], packing.tokens)):
            return mask
        # Of an encoder's inputs, only one flattened row counts as packed, as with FlashAttention.
        is_flattened = key.shape[0] == 1 and key.shape[2] == packing.tokens
        if not packing.is_causal and (not is_flattened or getattr(module, "is_cross_attention", False)):
            return mask
    if not (packing.is_causal or _reads_text(module)):
        return mask
    return mask.for_packed_sequences(offsets_q, offsets_k, position_ids, key)


def _common_batch(*tensors: Any) -> list[Any]:
    batch = max(x.shape[0] for x in tensors)
    return [x.expand(batch, *x.shape[1:]) if x.shape[0] == 1 else x for x in tensors]


def _mask_options(mask: Any, query: Any, key: Any) -> dict[str, Any]:
    if isinstance(mask, Mask):
        return mask.options_for(query, key)
    if isinstance(mask, BlockMask):
        return {"block_mask": mask}
    if not torch.is_tensor(mask) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        shown = mask.dtype if torch.is_tensor(mask) else type(mask).__name__
        raise ArgumentTypeError(f"attention_mask was {shown}; it must be a bool or float tensor, or a BlockMask")
    return {"mask" if mask.dtype == torch.bool else "bias": _like_scores("attention_mask", mask, query, key)}


def _like_scores(name: str, x: Any, query: Any, key: Any) -> Any:
    """Checks that `x` broadcasts to the scores, and returns it with four axes."""
    scores = (*query.shape[:3], key.shape[2])
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(x.shape[::-1], scores[::-1], strict=False)):
        raise ArgumentError(f"{name} has shape {tuple(x.shape)}; it must broadcast to {scores}")
    return x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def _adding(bias: Any) -> Callable[..., Any]:
    varies = [size != 1 for size in bias.shape]
    return lambda s, *place: s + bias[tuple(index if used else 0 for index, used in zip(place, varies, strict=True))]


def _chosen_keys(indices: Any, kv_length: int) -> Any:
    """`indices` is [B, L, n] or [B, H, L, n], and lists each query's keys. One out of range stands for none."""
    indices = indices.unsqueeze(1) if indices.ndim == 3 else indices
    chosen = indices.new_zeros((*indices.shape[:3], kv_length + 1), dtype=torch.bool)
    slots = torch.where((indices >= 0) & (indices < kv_length), indices, kv_length)
    return chosen.scatter_(3, slots.long(), True)[..., :kv_length]
