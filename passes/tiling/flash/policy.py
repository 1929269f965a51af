"""The shape of a node's programs: the target's tile sizes, and the choices that are the same on every target."""

from __future__ import annotations

from dataclasses import replace

from attncc.core.variant import MAX_DIM
from attncc.dialects.core.control import arguments, results, yielded
from attncc.dialects.core.op import error_at, ops_of
from attncc.dialects.flash import FlashBackwardOp, FlashOp
from attncc.dialects.graph import ReadOp, shape_of
from attncc.passes.support.hooks import depends_on
from attncc.passes.support.rewriting import dependents
from attncc.passes.target import FEW_QUERIES, SHORT_KEYS, Schedule, Target, Tiling

from .node import round_up
from .scores import operand_bytes

SPECIAL_FUNCTIONS = {f"math.{name}" for name in ("tanh", "exp", "exp2")}  # that one slow instruction computes


def _reads_tiles(flash: FlashOp) -> bool:
    """Whether a hook that runs on every tile reads an element for each score."""
    for hook in (flash.score, flash.dropout_keep):
        if hook is not None:
            on_i, on_j = (dependents(hook, [x]) for x in arguments(hook)[-2:])
            if any(read.result in on_i and read.result in on_j for read in ReadOp.all_in(hook)):
                return True
    return False


def _has_special_functions(flash: FlashOp) -> bool:
    """Whether each score takes one besides its exponential."""
    varying = dependents(flash.score, arguments(flash.score)[:1])
    return any(op.name in SPECIAL_FUNCTIONS and results(op)[0] in varying for op in ops_of(flash.score))


def needs_true_maximum(flash: FlashOp) -> bool:
    return not {"max", "sum_exp", "amax_s"}.isdisjoint(flash.outputs)


def _gains_by_hope(flash: FlashOp, target: Target) -> bool:
    """Weights in fp8, or lifted, leave no room for a lag. Beside special functions or dropout, the search is hidden.

    A bias that climbs would fail most tries in the plain order of the keys, which `deterministic` keeps.
    """
    may_lag = operand_bytes(flash, target) == 2 and not (target.flushes_f16 or needs_true_maximum(flash))
    climbs = flash.deterministic and depends_on(flash, "score", "j")
    return may_lag and flash.dropout_keep is None and not (climbs or _has_special_functions(flash))


def _may_add_dq(flash: FlashOp, target: Target, tiling: Tiling) -> bool:
    depth = round_up(flash.q.shape[-1], target.head_multiple)
    able = target.has_dq_mma(tiling, depth)
    return able and isinstance(flash, FlashBackwardOp) and flash.unordered and {"dq", "dk"} <= set(flash.outputs)


def backward_tiling(flash: FlashOp, target: Target, keys: int, *, by_keys: bool) -> Tiling:
    """A step holds tiles of both head sizes on each side, as a forward does whose head is their sum."""
    sizes, size = [x.shape[-1] for x in (flash.q, flash.v)], operand_bytes(flash, target)
    lists = flash.mask is not None and not flash.banded and keys > SHORT_KEYS
    # Anything but a multiple of the product keeps another tile in registers, as a read does.
    heavy = yielded(flash.score)[0] != arguments(flash.score)[0] or flash.dropout_keep is not None
    for rule in target.backward_rules:
        allowed = not rule.tiling.atomic_dq or _may_add_dq(flash, target, rule.tiling)
        fits = rule.fits(MAX_DIM, keys, max(sizes), size, heavy, flash.mask is not None)
        if rule.tiling.dkdv == by_keys and allowed and fits:
            # Short of registers, ptxas 13.0 and 12.8 overwrite a held left operand of wgmma with a later product's.
            holds = rule.tiling.lhs_in_registers and target.schedule is not Schedule.SPECIALISED
            return replace(rule.tiling, block_sparse=lists, lhs_in_registers=holds)
    width = sum(round_up(head, target.head_multiple) for head in sizes)
    if (tiling := target.tiling_for(MAX_DIM, MAX_DIM, width, size, mod_tiles=True)) is None:
        takes = f"a backward of {flash.q.element} takes on {target.name}"
        raise error_at(flash.operation, f"the head sizes {sizes[0]} and {sizes[1]} are more than {takes}")
    tiling = replace(tiling, dkdv=by_keys, block_sparse=lists)
    q_row, kv_row = width * size, 2 * width * size  # a step's tiles may be staged twice, once transposed
    too_large = target.schedule is Schedule.MULTISTAGE and tiling.shared_bytes(q_row, kv_row) > target.shared_bytes
    if too_large and tiling.lhs_in_registers:
        return tiling if tiling.shared_bytes(0, kv_row) <= target.shared_bytes else replace(tiling, stages=1)
    return replace(tiling, lhs_in_registers=False)


def choose_tiling(flash: FlashOp, target: Target, queries: int, keys: int) -> Tiling:
    """For at most that many queries and keys. Raises if the target cannot run this node."""
    takes = f"{target.name} takes {', '.join(target.elements)}"
    flash.require(flash.q.element in target.elements, f"q, k and v have type {flash.q.element}; {takes}")
    flash.require(flash.accumulator in ("f32", *target.elements), f"compute_dtype is {flash.accumulator}; {takes}")
    if isinstance(flash, FlashBackwardOp):
        by_queries, by_keys = (backward_tiling(flash, target, keys, by_keys=order) for order in (False, True))
        return by_keys if by_keys.atomic_dq else by_queries
    if flash.deterministic:  # lengths include padding and other sequences, on which a row's bits must not depend
        queries = keys = MAX_DIM
    head = max(flash.q.shape[-1], flash.v.shape[-1])
    tiling = target.tiling_for(
        queries, keys, head, operand_bytes(flash, target), _reads_tiles(flash), flash.mask is not None
    )
    if tiling is None:
        raise error_at(flash.operation, f"the head size {head} is more than {target.name} takes for {flash.q.element}")
    grouped = all(shape_of(x)[1] != flash.score_shape[1] for x in (flash.k, flash.v))
    # A block's range of keys and its factor are scalars, so its heads must agree on them.
    heads_agree = not depends_on(flash, "mask", "h") and not depends_on(flash, "factor", "h")
    return replace(
        tiling,
        speculative_softmax=tiling.speculative_softmax and tiling.conditional_rescale and _gains_by_hope(flash, target),
        late_pv_wait=_has_special_functions(flash),
        pack_gqa=queries <= FEW_QUERIES and grouped and heads_agree,
        split_kv=queries <= FEW_QUERIES and keys > SHORT_KEYS,
        block_sparse=flash.mask is not None and not flash.banded and keys > SHORT_KEYS,
    )
