"""The keywords that vLLM's and SGLang's builds of FlashAttention add, and that are renamed, unused or refused here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attncc.core.errors import ArgumentError, ArgumentTypeError

# They choose a build or a schedule, or describe an argument that is refused.
_UNUSED = frozenset(
    {"fa_version", "ver", "scheduler_metadata", "max_seqlen_k", "cp_rank", "cp_tot_seqused_k"}
    | {"aux_tensor_leading_dims", "rel_bias_prep_cache", "rel_bias_presheared"}
)
_MODS = "FlashAttention 4's mods are CuTe code; call attncc.attention, whose mods are Python"
_GATHER = "keys are found only by offsets or a page table"
_BLOCK_SCALES = "there are no block scales, only q_descale, k_descale and v_descale"
_REFUSED = {
    "score_mod": _MODS,
    "mask_mod": _MODS,
    "aux_tensors": _MODS,
    "block_sparse_tensors": "call attncc.attention with a mask_mod or a block_mask",
    "dynamic_causal": "causal holds for the whole batch; call attncc.attention with a mask_mod",
    "rel_bias": "call attncc.attention with a score_mod",
    "output_scale": "call attncc.attention with scale_o and out_dtype",
    "gather_kv_indices": _GATHER,
    "gather_kv_valid_length": _GATHER,
    "sfq": _BLOCK_SCALES,
    "sfk": _BLOCK_SCALES,
    "sfv": _BLOCK_SCALES,
}


def check_others(function: str, others: Mapping[str, Any]) -> None:
    for name, value in others.items():
        if name in _REFUSED:
            if value is not None:
                raise ArgumentError(f"{name} was given; it must be None: {_REFUSED[name]}")
        elif name == "cp_world_size":
            if value != 1:
                raise ArgumentError(
                    f"cp_world_size was {value!r:.60}; it must be 1, as there is no context parallelism"
                )
        elif name not in _UNUSED:
            raise ArgumentTypeError(f"{function} has no argument named {name!r:.60}")


def either(**names: Any) -> Any:
    """The value of an argument that has two names."""
    (first, x), (second, y) = names.items()
    if x is not None and y is not None:
        raise ArgumentError(f"{first} and {second} were both given; they are two names of one argument")
    return y if x is None else x
