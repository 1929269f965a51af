"""V as a view of K. In MLA's absorbed form a cache row of 576 columns is the key, and its first 512 are the value.

The runtime finds that from the addresses, and takes a variant that says so. One tile then serves both matmuls.
"""

from __future__ import annotations

from attncc.dialects.flash import FlashBackwardOp, FlashOp
from attncc.dialects.graph import TensorOp
from attncc.dialects.tile import SliceOp
from attncc.passes.target import Target

# Up to this head a step overlaps QK with the previous PV, which needs K and V to be released separately.
LARGEST_PLAIN_HEAD = 256


def views_for_v_in_k(flash: FlashOp, target: Target) -> list[tuple[TensorOp, TensorOp]] | None:
    """The inputs that must be views, each with its base. None if this node would gain nothing, or v cannot be one."""
    k, v = flash.k, flash.v
    fused = not isinstance(flash, FlashBackwardOp) and flash.implementation != "composite" and "o" in flash.outputs
    wide = k.shape[-1] > LARGEST_PLAIN_HEAD <= v.shape[-1] <= k.shape[-1] and v.shape[-1] % (2 * SliceOp.COLUMNS) == 0
    if not (target.slices_tiles and fused and wide):
        return None
    found = []
    for view, base in ((v, k), (flash.tensors.get("page_table_v"), flash.tensors.get("page_table_k"))):
        if view is None or base is None:
            if view is not base:
                return None
        elif view != base:
            inner, outer = TensorOp.match(view.owner), TensorOp.match(base.owner)
            if inner is None or outer is None or not _may_be_view(inner, outer):
                return None
            found.append((inner, outer))
    return found


def _may_be_view(view: TensorOp, base: TensorOp) -> bool:
    """False if what the graph declares rules it out."""
    if view.by_value or base.by_value or view.result.element != base.result.element:
        return False
    steps = zip(view.strides or (), base.strides or (), base.shape, strict=False)
    pairs = [*zip(view.shape[:-1], base.shape, strict=False), *((a, b) for a, b, size in steps if size != 1)]
    return len(view.shape) == len(base.shape) and all(a == b or str in (type(a), type(b)) for a, b in pairs)


def is_v_in_k(flash: FlashOp, target: Target) -> bool:
    views = views_for_v_in_k(flash, target)
    return views is not None and all(base.name in view.view_of for view, base in views)
