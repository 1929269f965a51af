"""attncc for PyTorch: drop-in replacements for SDPA and FlexAttention, and `attncc.attention` with autograd."""

from . import append  # noqa: F401 (to register its op, which an exported program may call)
from .block_masks import create_block_mask
from .dispatch import attention
from .flex import flex_attention
from .sdpa import scaled_dot_product_attention

__all__ = ["attention", "create_block_mask", "flex_attention", "scaled_dot_product_attention"]
