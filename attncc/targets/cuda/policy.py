"""Tile sizes for NVIDIA chips, by shape. The first rule that fits is taken."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from attncc.passes.target import FEW_QUERIES, SHORT_KEYS, TileRule, Tiling


def _hopper(rows: int, keys: int, held: bool = True, slots: int = 2) -> Tiling:
    tiling = Tiling(rows, keys, block_dv=256, warps=rows // 16, stages=slots, lhs_in_registers=held)
    return replace(tiling, conditional_rescale=True, partial_sums=8)


def _hopper_plain(rows: int, keys: int, held: bool = True, slots: int = 2, resident: int = 1) -> Tiling:
    """Where no mod's tiles need the memory."""
    return replace(
        _hopper(rows, keys, held, slots), epilogue_bytes=2048, blocks_per_sm=resident, speculative_softmax=True
    )


def _hopper_fp8(rows: int, keys: int, slots: int) -> Tiling:
    """The softmax is the longer half. With one matmul at a time, a third warpgroup has room to work on it."""
    return replace(_hopper(rows, keys, held=False, slots=slots), intra_warpgroup_overlap=False)


# With heads of 64, the softmax is the longer half, and it takes three or four warpgroups to hide its latency.
_small_heads = partial(TileRule, head=64, itemsize=2, mod_tiles=False)
HOPPER_RULES = (
    TileRule(_hopper_fp8(64, 64, 2), queries=FEW_QUERIES, keys=SHORT_KEYS, head=128, itemsize=1),
    TileRule(_hopper_fp8(64, 128, 4), queries=FEW_QUERIES, head=128, itemsize=1),
    TileRule(_hopper_fp8(64, 64, 4), queries=FEW_QUERIES, head=256, itemsize=1),
    TileRule(_hopper_fp8(64, 64, 2), queries=FEW_QUERIES, head=576, itemsize=1),
    TileRule(_hopper_fp8(192, 128, 3), head=128, itemsize=1, mod_tiles=False),
    TileRule(_hopper_fp8(128, 128, 3), head=128, itemsize=1),
    TileRule(_hopper_fp8(128, 128, 2), head=256, itemsize=1, mod_tiles=False),
    TileRule(_hopper_fp8(128, 64, 2), head=576, itemsize=1),
    TileRule(_hopper(64, 64), queries=FEW_QUERIES, keys=SHORT_KEYS, head=128, itemsize=2),
    TileRule(_hopper(64, 128), queries=FEW_QUERIES, head=128, itemsize=2),
    _small_heads(_hopper_plain(64, 64, held=False, resident=3), keys=1024, needs_mask=True),
    _small_heads(_hopper_plain(256, 64, False, 4), keys=2048),
    _small_heads(_hopper_plain(192, 128, held=False)),
    TileRule(_hopper_plain(128, 128), head=128, itemsize=2, mod_tiles=False),
    TileRule(replace(_hopper(128, 128), speculative_softmax=True), head=128, itemsize=2),
    TileRule(_hopper(64, 64, held=False), queries=FEW_QUERIES, head=256, itemsize=2),
    TileRule(_hopper(128, 64, held=False), head=256, itemsize=2),
    TileRule(_hopper(64, 32, held=False), head=576, itemsize=2),
)

# With 64 columns, a product of two tiles in shared memory needs all of that memory's bandwidth. Beside the two sums of
# the pass by keys there are registers for no more, unless the heads are small.
_BY_KEYS = replace(_hopper(128, 64, held=False, slots=3), dkdv=True)
_SHORT_STEPS = replace(_BY_KEYS, tma_row_vectors=True, ping_pong=False)
_SMALL_HEADS, _LARGE_HEADS = replace(_SHORT_STEPS, block_n=128, stages=2), replace(_BY_KEYS, block_n=32, stages=2)
_LARGE_AND_PLAIN = replace(_LARGE_HEADS, tma_row_vectors=True)
_ONE_PASS = replace(_SHORT_STEPS, atomic_dq=True, stages=2, epilogue_bytes=4096)
HOPPER_BACKWARD_RULES = (
    TileRule(_hopper(128, 128, held=False), head=128, itemsize=2, mod_tiles=False),
    TileRule(_hopper(128, 64, held=False), head=128, itemsize=2),
    TileRule(_hopper(128, 32, held=False, slots=3), head=256, itemsize=2),
    # With few keys, clearing and rounding the sums of dq costs more than a second pass.
    TileRule(_SMALL_HEADS, keys=256, head=64, itemsize=2, mod_tiles=False),
    TileRule(replace(_ONE_PASS, block_n=128), head=64, itemsize=2, mod_tiles=False),
    TileRule(_SMALL_HEADS, head=64, itemsize=2, mod_tiles=False),
    TileRule(_SHORT_STEPS, keys=1024, head=128, itemsize=2, mod_tiles=False),
    TileRule(_BY_KEYS, keys=256, head=128, itemsize=2),
    TileRule(_ONE_PASS, head=128, itemsize=2),
    TileRule(_SHORT_STEPS, head=128, itemsize=2, mod_tiles=False),
    TileRule(_BY_KEYS, head=128, itemsize=2),
    TileRule(_LARGE_AND_PLAIN, keys=SHORT_KEYS, head=256, itemsize=2, mod_tiles=False),
    TileRule(_LARGE_AND_PLAIN, keys=1024, head=256, itemsize=2, needs_mask=True, mod_tiles=False),
    TileRule(_LARGE_HEADS, keys=SHORT_KEYS, head=256, itemsize=2),
    TileRule(replace(_ONE_PASS, stages=1, epilogue_bytes=0), head=256, itemsize=2),
    TileRule(_LARGE_AND_PLAIN, head=256, itemsize=2, mod_tiles=False),
    TileRule(_LARGE_HEADS, head=256, itemsize=2),
)


def _ring(rows: int, keys: int, warps: int, slots: int = 2, columns: int = 256, held: bool = False) -> Tiling:
    return Tiling(rows, keys, block_dv=columns, warps=warps, stages=slots, lhs_in_registers=held)


_MMA_SYNC_RULES = (
    TileRule(_ring(16, 32, 1, held=True), queries=16, keys=SHORT_KEYS, head=128, itemsize=2),
    TileRule(_ring(64, 64, 4, held=True), queries=FEW_QUERIES, head=128, itemsize=2),
    TileRule(_ring(128, 64, 4, held=True), head=64, itemsize=2, mod_tiles=False),
    TileRule(_ring(128, 64, 4), head=128, itemsize=2, mod_tiles=False),
    TileRule(_ring(128, 64, 8, held=True), head=128, itemsize=2),
    TileRule(_ring(64, 32, 4), head=256, itemsize=2),
    TileRule(_ring(64, 16, 4), head=576, itemsize=2),
    TileRule(_ring(32, 16, 2), head=576, itemsize=2),
    TileRule(_ring(64, 32, 4), head=128, itemsize=4),
    TileRule(_ring(64, 16, 4, columns=128), head=256, itemsize=4),
    TileRule(_ring(32, 16, 2, columns=128), head=256, itemsize=4),
    TileRule(_ring(16, 16, 1, slots=1, columns=128), head=576, itemsize=4),
)


def mma_sync_rules(shared_bytes: int, itemsizes: tuple[int, ...]) -> tuple[TileRule, ...]:
    """The rules whose tiles fit in a chip's shared memory."""
    return tuple(rule for rule in _MMA_SYNC_RULES if rule.itemsize in itemsizes and rule.shared_bytes <= shared_bytes)
