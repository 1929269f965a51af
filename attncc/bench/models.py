"""The layers of real models, at the sizes that they are trained at."""

from __future__ import annotations

from typing import Any

from .layers import Layer
from .storage import Packed


def _layer(name: str, batch: int, heads: int, kv_heads: int, length: int, dim: int, **options: Any) -> Layer:
    kind, options = Packed if "shortest" in options else Layer, {"causal": True} | options
    return kind("bf16", batch, heads, length, length, dim, order="BSHD", group=heads // kv_heads, name=name, **options)


MODELS = (
    _layer("gqa-2k", 8, 32, 8, 2048, 128),  # Llama 3 8B
    _layer("gqa-8k", 2, 32, 8, 8192, 128),
    _layer("packed", 16, 32, 8, 4096, 128, shortest=16),
    _layer("packed-short", 64, 32, 8, 1024, 128, shortest=16),
    _layer("window-4k", 1, 32, 8, 16384, 128, window=4096),  # Mistral 7B
    _layer("window-1k", 2, 16, 8, 8192, 256, window=1024),  # Gemma 3 12B
    _layer("gpt-oss", 2, 64, 8, 8192, 64, sinks=True),
    _layer("gpt-oss-window", 2, 64, 8, 8192, 64, sinks=True, window=128),
    _layer("d80", 8, 32, 32, 2048, 80),  # Phi-2
    _layer("d96", 4, 32, 32, 4096, 96),  # Phi-3 mini
    _layer("d192", 4, 16, 16, 4096, 192, value_dim=128),  # DeepSeek V2 Lite
    _layer("vit", 256, 16, 16, 197, 64, causal=False),  # ViT-L/16
    _layer("d512", 1, 32, 4, 4096, 512),  # the global layers of Gemma 4 31B
)
