"""Ring attention (context parallelism): one sequence, split between the ranks of a `torch.distributed` group."""

from .attention import ring_attention
from .sharding import shard, unshard

__all__ = ["ring_attention", "shard", "unshard"]
