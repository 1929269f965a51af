"""Whether a layer's model says that it works with an attention function other than its own."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel

from attncc.core.errors import ArgumentError

_FLAGS = ("_supports_attention_backend", "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")


def check_support(layer: Any) -> None:
    """Transformers lets any model name a registered back end, but vouches for a layer's `is_causal` only in these."""
    if name := _model_without_support(type(layer).__module__, type(getattr(layer, "config", None)).__name__):
        raise ArgumentError(
            f"{name} declares no support for attention back ends, so its layers may not say truly what they compute; "
            'load it with attn_implementation="eager", or set _supports_attention_backend on a model of your own'
        )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _model_without_support(source: str, config: str) -> str:
    models = _models_in(source, config)
    for model in models:
        for flag in _FLAGS:
            if getattr(model, flag, False):
                return ""
    return models[0].__name__ if models else ""


@cache
def _models_in(source: str, config: str) -> list[type]:
    """A layer does not know its model. That is defined beside it, and takes the same kind of config if any does."""
    values = vars(sys.modules[source]).values() if source in sys.modules else ()
    models = [x for x in values if isinstance(x, type) and issubclass(x, PreTrainedModel) and x.__module__ == source]
    return [x for x in models if getattr(getattr(x, "config_class", None), "__name__", None) == config] or models
