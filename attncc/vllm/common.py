"""What the back ends share: their capabilities, the write to the cache, and the warm-up before a layer's first call."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

import attncc

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
CACHE_TYPES = {  # vLLM's names, and how to view the bytes of an fp8 cache
    "auto": None,
    "float16": None,
    "bfloat16": None,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class Capabilities:
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Launcher:
    """A layer's calls. The first compiles every kernel that a later batch can need."""

    def __init__(self) -> None:
        self._warm: set[bool] = set()  # by `return_lse`, the only option of a layer that varies and is compiled in

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, options: dict[str, Any]) -> Any:
        if (has_lse := options.get("return_lse", False)) not in self._warm:
            attncc.warm_up(q, k, v, out=out, **options)
            self._warm.add(has_lse)
        return attncc.attention(q, k, v, out=out, **options)


def write_slots(k: Tensor, v: Tensor, caches: tuple[Tensor, Tensor], slots: Tensor, scales: tuple[Any, Any]) -> None:
    """vLLM may pad `k` and `v` past the slots, and marks other padding by a slot of -1."""
    tokens = slots.shape[0]
    attncc.append_kv(k[:tokens], v[:tokens], *caches, slot_mapping=slots, descale_k=scales[0], descale_v=scales[1])
