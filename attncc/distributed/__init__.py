"""Attention over a sequence that is split between the ranks of a `torch.distributed` group."""

from .attention import ring_attention
from .sharding import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]
