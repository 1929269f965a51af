"""Importing this module registers `attn_implementation="attncc"` with Hugging Face Transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from .layer import attention_forward
from .masks import create_mask

__all__: list[str] = []

AttentionInterface.register("attncc", attention_forward)
AttentionMaskInterface.register("attncc", create_mask)  # without it, Transformers would drop every mask
