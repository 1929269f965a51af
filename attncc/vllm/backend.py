"""The back end ATTNCC: one call serves a batch's decodes and prefill chunks, from vLLM's own buffers.

Nothing is planned on the host, so a full CUDA graph replays any batch.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from attncc.core.errors import ArgumentError
from attncc.flash_attn.conventions import add_alibi

from .common import CACHE_TYPES, Capabilities, Launcher, write_slots

_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@dataclass
class AttnccMetadata:
    """Views of vLLM's persistent buffers, under the names that its other back ends give them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class AttnccMetadataBuilder(AttentionMetadataBuilder[AttnccMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> AttnccMetadata:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise ArgumentError("causal was given for each request; with ATTNCC it must be one bool for the batch")
        return AttnccMetadata(
            batch.num_actual_tokens, batch.query_start_loc, batch.seq_lens, batch.block_table_tensor,
            batch.slot_mapping, batch.causal,
        )  # fmt: skip

    def update_block_table(self, metadata: AttnccMetadata, blk_table: Tensor, slot_mapping: Tensor) -> AttnccMetadata:
        return replace(metadata, block_table=blk_table, slot_mapping=slot_mapping)

    def update_draft_decode_metadata(self, metadata: AttnccMetadata) -> None:
        """The drafter advances the buffers themselves, and nothing is derived from them."""


class AttnccImpl(AttentionImpl[AttnccMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.sinks = sinks
        self._fp8 = CACHE_TYPES[kv_cache_dtype]
        self._launch = Launcher()
        self._options: dict[str, Any] = {"scale": self.scale, "align": "bottom_right"}
        if sliding_window is not None:  # it counts the query's own key, and reaches both ways unless causal
            self._options["window"] = sliding_window - 1, sliding_window - 1
        if logits_soft_cap:
            self._options["softcap"] = float(logits_soft_cap)
        if envs.VLLM_BATCH_INVARIANT:
            self._options["deterministic"] = True

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM stores [blocks, heads, block_size, k and v], and fp8 as bytes."""
        cache = kv_cache if self._fp8 is None else kv_cache.view(self._fp8)
        return cache[..., : self.head_size], cache[..., self.head_size :]

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in _WITHOUT_CACHE and kv_cache.numel():
            scales = (None, None) if self._fp8 is None else (layer._k_scale, layer._v_scale)
            write_slots(key, value, self._caches(kv_cache), slot_mapping, scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AttnccMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ArgumentError("output_scale or output_block_scale was given; ATTNCC does not quantise its output")
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        tokens, starts = attn_metadata.num_actual_tokens, attn_metadata.query_start_loc
        options = self._options | {"cu_seq_len_q": starts, "sinks": self.sinks}
        if self.attn_type in _WITHOUT_CACHE:
            k, v, options["cu_seq_len_kv"] = key[:tokens], value[:tokens], starts
        else:
            (k, v), table = self._caches(kv_cache), attn_metadata.block_table
            options.update(causal=attn_metadata.causal, seq_len_kv=attn_metadata.seq_lens)
            options.update(page_table_k=table, page_table_v=table)
            if self._fp8 is not None:
                options.update(descale_k=layer._k_scale, descale_v=layer._v_scale)
        q = query[:tokens]
        add_alibi(q, k, self.alibi_slopes, options)
        self._launch(q, k, v, output[:tokens], options)
        return output


class AttnccBackend(Capabilities, AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_TYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "ATTNCC"

    @staticmethod
    def get_impl_cls() -> type[AttnccImpl]:
        return AttnccImpl

    @staticmethod
    def get_builder_cls() -> type[AttnccMetadataBuilder]:
        return AttnccMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 576

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_WITHOUT_CACHE)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
