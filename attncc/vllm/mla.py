"""The back end ATTNCC_MLA, which attends to the latent cache, and the prefill back end that goes with it.

vLLM's own MLA layer absorbs the projections for decodes and short chunks, and expands K and V for longer prefills.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from attncc.core.errors import ArgumentError

from .common import CACHE_TYPES, DTYPES, Capabilities, Launcher, write_slots


@dataclass
class AttnccMLADecodeMetadata(MLACommonDecodeMetadata):
    query_start_loc: Tensor


class AttnccMLAMetadataBuilder(MLACommonMetadataBuilder[Any]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # vLLM plans a prefill's chunks on the host
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 128  # at DeepSeek's sizes, expanding K and V takes fewer FLOPs from about 170 queries

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, query_start_loc_device: Tensor, **hints: Any
    ) -> AttnccMLADecodeMetadata:
        return AttnccMLADecodeMetadata(block_table_tensor, seq_lens_device, None, query_start_loc_device)


class AttnccMLAImpl(MLACommonImpl[Any]):
    supports_pcp = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks"):
            if keywords.get(name) is not None:
                raise ArgumentError(f"{name} was given; with ATTNCC_MLA it must be None")
        super().__init__(*arguments, **keywords)
        self.supports_quant_query_input = False  # an fp8 cache is widened as it loads
        self._fp8 = CACHE_TYPES[self.kv_cache_dtype]
        self._launch = Launcher()
        self._options = {"scale": self.scale, "causal": True, "align": "bottom_right"}
        if envs.VLLM_BATCH_INVARIANT:
            self._options["deterministic"] = True

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            rows = (kv_cache if self._fp8 is None else kv_cache.view(self._fp8)).unsqueeze(1)
            caches = rows[..., : self.kv_lora_rank], rows[..., self.kv_lora_rank :]
            scales = (None, None) if self._fp8 is None else (k_scale, k_scale)
            write_slots(kv_c_normed.unsqueeze(1), k_pe, caches, slot_mapping.flatten(), scales)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        k, decode = kv_c_and_k_pe_cache.unsqueeze(1), attn_metadata.decode
        options = self._options | {"cu_seq_len_q": decode.query_start_loc, "seq_len_kv": decode.seq_lens}
        options.update(page_table_k=decode.block_table, page_table_v=decode.block_table)
        if self._fp8 is not None:
            options.update(descale_k=layer._k_scale, descale_v=layer._k_scale)
        return self._launch(q, k, k[..., : self.kv_lora_rank], None, options), None


class AttnccMLABackend(Capabilities, MLACommonBackend):
    # vLLM's layer views every fp8 cache as e4m3.
    supported_kv_cache_dtypes: ClassVar[list[str]] = [name for name in CACHE_TYPES if name != "fp8_e5m2"]

    @staticmethod
    def get_name() -> str:
        return "ATTNCC_MLA"

    @staticmethod
    def get_impl_cls() -> type[AttnccMLAImpl]:
        return AttnccMLAImpl

    @staticmethod
    def get_builder_cls() -> type[AttnccMLAMetadataBuilder]:
        return AttnccMLAMetadataBuilder


class AttnccMLAPrefillBackend(MLAPrefillBackend):
    """Attention over expanded K and V: the new tokens, and then each chunk of their context. vLLM merges the parts."""

    supported_dtypes = DTYPES

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._launch = Launcher()

    @staticmethod
    def get_name() -> str:
        return "ATTNCC"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise ArgumentError("output_scale was given; ATTNCC does not quantise its output")
        starts = self._prefill_metadata.query_start_loc
        return self._attend(q, k, v, out, starts, starts, causal=True, return_lse=return_softmax_lse)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        return self._attend(q, k, v, out, chunk.query_start_loc, chunk.cu_seq_lens, causal=False, return_lse=True)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, out: Any, q_starts: Any, k_starts: Any, **options: Any) -> Any:
        options.update(scale=self.scale, cu_seq_len_q=q_starts, cu_seq_len_kv=k_starts)
        options["deterministic"] = envs.VLLM_BATCH_INVARIANT or None
        return self._launch(q, k, v, out, options)
