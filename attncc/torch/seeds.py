"""Dropout's seed, from PyTorch's generator. It stays on the device, so each replay of a CUDA graph draws anew.

To save memory, `torch.compile` may run any op of the forward again in the backward, without restoring the generator.
So in a graph the draw is marked to be saved. A memory budget of 0 saves nothing: there it is marked as recomputed, like
the ops in a checkpoint, for which the generator is restored.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch._functorch import config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

_SCHEMA = "(Tensor like) -> Tensor"


def _random_seed(like: Tensor) -> Tensor:
    return torch.randint(2**62, (), device=like.device)


# A custom op, because Inductor's rewrite of randint drops the node's `recompute` (CheckpointPolicy) metadata.
_random_seed_op = torch.library.custom_op(
    "attncc::random_seed", _random_seed, mutates_args=(), schema=_SCHEMA, tags=(torch.Tag.nondeterministic_seeded,)
)
_random_seed_op.register_fake(lambda like: like.new_empty((), dtype=torch.int64))


def _marked_seed(like: Tensor) -> Tensor:
    """PyTorch decomposes this op as it differentiates a graph, so the mark reaches an exported program too."""
    seed = _random_seed_op(torch.empty((), device=like.device))  # CSE merges equal ops, but never two of `empty`
    if (mode := get_proxy_mode()) is not None:
        draw = next(x for x in reversed(mode.tracer.graph.nodes) if x.target is torch.ops.attncc.random_seed.default)
        budget = draw.meta.get("custom", {}).get("_region_activation_memory_budget", config.activation_memory_budget)
        policy = CheckpointPolicy.MUST_SAVE if budget else CheckpointPolicy.MUST_RECOMPUTE
        draw.meta.update(recompute=policy, ac_graph_id=2**62)  # no later checkpoint has it as an input to save
    return seed


torch.library.define("attncc::draw_seed", _SCHEMA, tags=(torch.Tag.nondeterministic_seeded,))
torch.library.impl("attncc::draw_seed", "CompositeImplicitAutograd", _marked_seed)


def draw_seed(like: Tensor) -> Tensor:
    """A 0-d tensor on the device of `like`."""
    return torch.ops.attncc.draw_seed(like) if torch.compiler.is_compiling() else _random_seed(like)
