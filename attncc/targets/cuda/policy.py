"""Tile sizes for NVIDIA chips, by shape. The first rule that fits is taken."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from attncc.passes.target import FEW_QUERIES, SHORT_KEYS, TileRule, Tiling, multistage


def _hopper(block_m: int, block_n: int, rs: bool = True, stages: int = 2) -> Tiling:
    """One consumer warpgroup for each 64 rows. With `rs`, wgmma takes Q from registers."""
    tiling = Tiling(block_m, block_n, block_dv=256, warps=block_m // 16, stages=stages, lhs_in_registers=rs)
    return replace(tiling, conditional_rescale=True, partial_sums=8)


def _speculative(block_m: int, block_n: int, rs: bool = True, stages: int = 2, blocks: int = 1) -> Tiling:
    """Speculative softmax, and an epilogue through the shared memory that no bias tile needs."""
    tiling = _hopper(block_m, block_n, rs, stages)
    return replace(tiling, epilogue_bytes=2048, blocks_per_sm=blocks, speculative_softmax=True)


def _hopper_fp8(block_m: int, block_n: int, stages: int) -> Tiling:
    """The softmax outlasts fp8 matmuls. Giving up intra-warpgroup overlap frees registers for a third warpgroup."""
    return replace(_hopper(block_m, block_n, rs=False, stages=stages), intra_warpgroup_overlap=False)


def _wide_v(block_n: int) -> Tiling:
    """For MLA: two warpgroups share 64 rows, and own 256 columns of O each.

    Q and two stages fill shared memory. Intra-warpgroup overlap would hold both stages, and so stall the copies.
    """
    tiling = replace(_hopper(64, block_n, rs=False), warps=8, column_parts=2, share_scores=True)
    return replace(tiling, intra_warpgroup_overlap=False, speculative_softmax=True)


def _wide_backward_rules() -> list[TileRule]:
    """For heads above 256. The 64 rows of K and V, and one stage of Q and dO, fill shared memory.

    Two warpgroups own half of a gradient's columns each, and share dS. Where they may not, programs split the columns.
    """
    alone = replace(_hopper(64, 32, rs=False, stages=1), slices_head=True, intra_warpgroup_overlap=False)
    halves = replace(alone, block_dv=320, warps=8, column_parts=2, share_scores=True)
    tilings = [replace(x, dkdv=dkdv, tma_row_vectors=dkdv) for x in (halves, alone) for dkdv in (False, True)]
    return [TileRule(tiling, head=576, itemsize=2) for tiling in tilings]


# With heads of 64, the softmax outlasts the matmuls, and it takes three or four warpgroups to hide its latency.
_small_heads = partial(TileRule, head=64, itemsize=2, bias_room=False)
HOPPER_RULES = (
    TileRule(_hopper_fp8(192, 128, 3), head=128, itemsize=1, bias_room=False),
    TileRule(_hopper_fp8(128, 128, 3), head=128, itemsize=1),
    TileRule(_hopper_fp8(128, 128, 2), head=256, itemsize=1, bias_room=False),
    TileRule(_hopper_fp8(128, 64, 2), head=576, itemsize=1),
    TileRule(_hopper(64, 64), queries=FEW_QUERIES, keys=SHORT_KEYS, head=128, itemsize=2),
    TileRule(_hopper(64, 128), queries=FEW_QUERIES, head=128, itemsize=2),
    _small_heads(_speculative(64, 64, rs=False, blocks=3), keys=1024, needs_mask=True),
    _small_heads(_speculative(256, 64, rs=False, stages=4), keys=2048),
    _small_heads(_speculative(192, 128, rs=False)),
    TileRule(_speculative(128, 128), head=128, itemsize=2, bias_room=False),
    TileRule(replace(_hopper(128, 128), speculative_softmax=True), head=128, itemsize=2),
    TileRule(_hopper(64, 64, rs=False), queries=FEW_QUERIES, head=256, itemsize=2),
    TileRule(_speculative(128, 128, rs=False), head=192, widest_v=128, itemsize=2, bias_room=False),
    TileRule(_hopper(128, 64, rs=False), head=256, itemsize=2),
    TileRule(_wide_v(64), head=576, itemsize=2, needs_v_in_k=True),
    TileRule(_wide_v(32), head=576, itemsize=2),
    TileRule(_hopper(64, 32, rs=False), head=576, itemsize=2),
)

# At block_n = 64, a wgmma with both operands in shared memory (SS) needs all of that memory's bandwidth. But the dK and
# dV accumulators leave no registers for a larger block_n, unless the heads are small.
_DKDV = replace(_hopper(128, 64, rs=False, stages=3), dkdv=True)
_SHORT_STEPS = replace(_DKDV, tma_row_vectors=True, ping_pong=False)
_SMALL_HEADS, _LARGE_HEADS = replace(_SHORT_STEPS, block_n=128, stages=2), replace(_DKDV, block_n=32, stages=2)
_LARGE_NO_MODS = replace(_LARGE_HEADS, tma_row_vectors=True)
_ATOMIC_DQ = replace(_SHORT_STEPS, atomic_dq=True, stages=2, epilogue_bytes=4096)
HOPPER_BACKWARD_RULES = (  # the dQ kernel's, and then the dKdV kernel's
    TileRule(_hopper(128, 128, rs=False), head=128, itemsize=2, bias_room=False),
    TileRule(_hopper(128, 64, rs=False), head=128, itemsize=2),
    TileRule(_hopper(128, 32, rs=False, stages=3), head=256, itemsize=2),
    TileRule(replace(_ATOMIC_DQ, block_n=128), head=64, itemsize=2, bias_room=False),
    TileRule(_SMALL_HEADS, head=64, itemsize=2, bias_room=False),
    # With few keys, clearing and converting the dQ accumulator costs more than a dQ kernel.
    TileRule(_SHORT_STEPS, keys=1024, head=128, itemsize=2, bias_room=False),
    TileRule(_DKDV, keys=256, head=128, itemsize=2),
    TileRule(replace(_ATOMIC_DQ, dq_last=False, ping_pong=True), head=128, itemsize=2),
    TileRule(_SHORT_STEPS, head=128, itemsize=2, bias_room=False),
    TileRule(_DKDV, head=128, itemsize=2),
    TileRule(_LARGE_NO_MODS, keys=SHORT_KEYS, head=256, itemsize=2, bias_room=False),
    TileRule(_LARGE_NO_MODS, keys=1024, head=256, itemsize=2, needs_mask=True, bias_room=False),
    TileRule(_LARGE_HEADS, keys=SHORT_KEYS, head=256, itemsize=2),
    TileRule(replace(_ATOMIC_DQ, stages=1, epilogue_bytes=6144), head=192, itemsize=2),
    TileRule(replace(_ATOMIC_DQ, stages=1, epilogue_bytes=0), head=256, itemsize=2),
    TileRule(_LARGE_NO_MODS, head=256, itemsize=2, bias_room=False),
    TileRule(_LARGE_HEADS, head=256, itemsize=2),
    *_wide_backward_rules(),
)


_MMA_SYNC_RULES = (
    TileRule(multistage(16, 32, 1), queries=16, keys=SHORT_KEYS, head=128, itemsize=2),
    TileRule(multistage(64, 64, 4), queries=FEW_QUERIES, head=128, itemsize=2),
    TileRule(multistage(128, 64, 4), head=64, itemsize=2, bias_room=False),
    TileRule(multistage(128, 64, 4, rs=False), head=128, itemsize=2, bias_room=False),
    TileRule(multistage(128, 64, 8), head=128, itemsize=2),
    TileRule(multistage(64, 32, 4, rs=False), head=256, itemsize=2),
    TileRule(multistage(64, 16, 4, rs=False), head=576, itemsize=2),
    TileRule(multistage(32, 16, 2, rs=False), head=576, itemsize=2),
    TileRule(multistage(64, 32, 4, rs=False), head=128, itemsize=4),
    TileRule(multistage(64, 16, 4, block_dv=128, rs=False), head=256, itemsize=4),
    TileRule(multistage(32, 16, 2, block_dv=128, rs=False), head=256, itemsize=4),
    TileRule(multistage(16, 16, 1, stages=1, block_dv=128, rs=False), head=576, itemsize=4),
)


def mma_sync_rules(shared_bytes: int, itemsizes: tuple[int, ...]) -> tuple[TileRule, ...]:
    """The rules whose tiles fit in a chip's shared memory."""
    return tuple(rule for rule in _MMA_SYNC_RULES if rule.itemsize in itemsizes and rule.shared_bytes <= shared_bytes)
