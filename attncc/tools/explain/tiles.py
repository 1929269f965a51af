"""Counts the key tiles that a kernel skips, masks and takes whole, by running its hooks on every tile in NumPy."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from attncc.compiler.signature import name_of
from attncc.dialects.core.control import arguments, operands, yielded
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.values import Val
from attncc.dialects.flash import FlashOp, LengthOp
from attncc.dialects.graph import Dim, DimOp, ReadOp, shape_of
from attncc.passes.target import Tiling
from attncc.testing.scalar_ops import Array, function_of

MAX_TILES = 1 << 24  # that are looked at one by one


@dataclass(frozen=True)
class TileCounts:
    """`scores` is how many of the Sq x Skv scores, over all heads, lie in tiles that are not skipped.

    `kinds` is, for the first head's tiles: 0 if skipped, 1 if partial, 2 if full. `tile` is their queries and keys.
    """

    skipped: int
    partial: int
    full: int
    scores: int
    kinds: Array
    tile: tuple[int, int]


def size_of(dim: Dim, dims: Mapping[str, int]) -> int:
    return dims[dim] if isinstance(dim, str) else dim


def _run(hook: ir.Block, dims: Mapping[str, int], *inputs: Array) -> list[Array]:
    values = dict(zip(arguments(hook), (x.astype(np.int32) for x in inputs), strict=True))
    for operation in ops_of(hook)[:-1]:
        if dim := DimOp.match(operation):
            result = np.asarray(size_of(shape_of(dim.tensor)[dim.axis], dims), np.int32)
        elif length := LengthOp.match(operation):
            result = np.asarray(size_of(FlashOp(hook.owner.operation).score_shape[length.axis], dims), np.int32)
        else:
            result = function_of(operation)(*(values[x] for x in operands(operation)))
        values[Val(operation.result)] = result
    return [values[x] for x in yielded(hook)]


@np.errstate(all="ignore")
def count_tiles(flash: FlashOp, tiling: Tiling, dims: Mapping[str, int]) -> TileCounts | str:
    """The counts, or why there are none. The rules are those of `passes/tiling/flash/forward.py`."""
    hooks = [hook for hook in (flash.key_range, flash.non_empty, flash.is_full) if hook is not None]
    data = [op.tensor for hook in (*hooks, flash.mask) if hook is not None for op in ReadOp.all_in(hook)]
    data += [x for name, x in flash.tensors.items() if "seq_len" in name]
    if read := {name_of(x) for x in data}:
        return f"they depend on the values of {', '.join(sorted(read))}"
    batch, heads, queries, keys = (size_of(dim, dims) for dim in flash.score_shape)
    if not batch * heads * queries * keys:
        return TileCounts(0, 0, 0, 0, np.zeros((0, 0)), (tiling.block_m, tiling.block_n))
    varies = [any(arguments(hook)[axis].users for hook in hooks) for axis in (0, 1)]
    blocks = -(-queries // tiling.block_m), -(-keys // tiling.block_n)
    shape = (batch if varies[0] else 1, heads if varies[1] else 1, *blocks)
    if math.prod(shape) > MAX_TILES:
        return f"there are more than {MAX_TILES:,} different ones"
    b, h, block, tile = np.ogrid[tuple(slice(size) for size in shape)]
    first_i, first_j = block * tiling.block_m, tile * tiling.block_n
    last_i, last_j = np.minimum(first_i + tiling.block_m, queries) - 1, first_j + tiling.block_n - 1
    rectangle = (b, h, first_i, last_i, first_j, last_j)

    visited = np.ones(shape, bool)
    if flash.key_range is not None:
        start, stop = _run(flash.key_range, dims, *rectangle[:4])
        stop = np.minimum(stop, keys)
        visited &= (last_j >= np.minimum(start, stop)) & (first_j < stop)
    if tiling.block_sparse and flash.non_empty is not None:  # the kernel may find more, by evaluating the mask
        visited &= _run(flash.non_empty, dims, *rectangle)[0]
    full = visited & (last_j < keys)
    if flash.mask is not None:
        full &= flash.is_full is not None and _run(flash.is_full, dims, *rectangle)[0]

    area = (last_i + 1 - first_i) * (np.minimum(last_j + 1, keys) - first_j)
    alike = batch * heads // (shape[0] * shape[1])
    skipped, partial, whole, scores = (alike * int(x.sum()) for x in (~visited, visited & ~full, full, visited * area))
    kinds = visited[0, 0].astype(np.int8) + full[0, 0]
    return TileCounts(skipped, partial, whole, scores, kinds, (tiling.block_m, tiling.block_n))
