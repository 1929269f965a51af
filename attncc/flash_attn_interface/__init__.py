"""The functions of FlashAttention 3, which also take the keywords of vLLM's and SGLang's builds of it."""

from .batches import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func
from .kv_cache import flash_attn_with_kvcache
from .split_kv import flash_attn_combine, get_scheduler_metadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
