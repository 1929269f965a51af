"""Chooses a node's `Tiling`: a rule of the target, and then what any target gets: pack GQA, split-KV, a work list."""

from __future__ import annotations

from dataclasses import replace

from iree.compiler import ir

from attncc.core.variant import MAX_DIM
from attncc.dialects.core.control import arguments, results, yielded
from attncc.dialects.core.op import error_at, ops_of
from attncc.dialects.core.types import itemsize
from attncc.dialects.flash import FlashBackwardOp, FlashOp
from attncc.dialects.graph import shape_of
from attncc.passes.support.hooks import depends_on, reads_each_score
from attncc.passes.support.rewriting import dependents
from attncc.passes.target import FEW_QUERIES, SHORT_KEYS, WARPGROUP_ROWS, Schedule, Target, Tiling

from .node import round_up
from .read_gradients import linear_gradients, read_gradients
from .scores import operand_bytes
from .shared_kv import is_v_in_k

SPECIAL_FUNCTIONS = {f"math.{name}" for name in ("tanh", "exp", "exp2")}  # each takes one slow instruction (MUFU)
WHOLE_HEAD = 256  # the widest whose Q, K, V and dO every GPU can hold together


def _reads_bias_tile(flash: FlashOp, *others: ir.Block | None) -> bool:
    """Whether a hook that runs on every tile, or one of the `others`, reads an element for each score."""
    return any(map(reads_each_score, (flash.score, flash.dropout_keep, *others)))


def _has_special_functions(flash: FlashOp) -> bool:
    """Whether each score needs a special function besides the softmax's exponential."""
    varying = dependents(flash.score, arguments(flash.score)[:1])
    return any(op.name in SPECIAL_FUNCTIONS and results(op)[0] in varying for op in ops_of(flash.score))


def _divisible_columns(flash: FlashOp) -> int:
    """The columns of o that column parts may divide. An amax is recorded once for each program, so it allows none."""
    records = any(output.startswith("amax") for output in flash.outputs)
    return flash.v.shape[-1] if "o" in flash.outputs and not records and flash.implementation != "composite" else 0


def needs_exact_max(flash: FlashOp) -> bool:
    return not {"max", "sum_exp", "amax_s"}.isdisjoint(flash.outputs)


def _speculation_pays(flash: FlashOp, target: Target) -> bool:
    """Speculate only for 16-bit P with no `max_offset`. With tanh, exp or dropout, the row max is already hidden.

    `deterministic` visits keys in ascending order, where a bias that grows with j would force a redo in most blocks.
    """
    may_be_stale = operand_bytes(flash, target) == 2 and not (target.flushes_f16 or needs_exact_max(flash))
    grows = flash.deterministic and depends_on(flash, "score", "j")
    return may_be_stale and flash.dropout_keep is None and not (grows or _has_special_functions(flash))


def _allows_atomic_dq(flash: FlashOp, target: Target, tiling: Tiling) -> bool:
    """Only a staged dQ can wait its turn. Of the gradients of what the score reads, it sums linear ones exactly.

    Blocks in order are not in step, so a GQA group's queries overflow L2. Two passes then win, but for small heads.
    """
    if not (isinstance(flash, FlashBackwardOp) and {"dq", "dk"} <= set(flash.outputs)):
        return False
    can_order = tiling.epilogue_bytes > 0 and linear_gradients(flash, target) == read_gradients(flash)
    depth = round_up(flash.q.shape[-1], target.head_multiple)
    pays = depth <= 64 or shape_of(flash.k)[1] == flash.score_shape[1]
    return target.has_dq_mma(tiling, depth) and (flash.unordered or (can_order and pays))


def _chunked_tiling(target: Target, head: int, size: int) -> Tiling | None:
    """For a head that the forward takes. Its chunks need the room of a forward's tiles at WHOLE_HEAD."""
    takes, tiling = (target.tiling_for(MAX_DIM, MAX_DIM, x, size, bias_tile=True) for x in (head, WHOLE_HEAD))
    return takes and tiling and replace(tiling, block_d=WHOLE_HEAD // 2, stages=1)


def backward_tiling(flash: FlashOp, target: Target, keys: int, *, dkdv: bool) -> Tiling:
    """Of the dKdV or the dQ kernel. Without a backward rule, that of a forward whose head is d_qk + d_v serves."""
    sizes, size = [x.shape[-1] for x in (flash.q, flash.v)], operand_bytes(flash, target)
    keys = MAX_DIM if flash.deterministic else keys  # the routes' bits differ, and padding must not choose between them
    sparse = flash.mask is not None and not flash.banded and keys > SHORT_KEYS
    # A score mod or dropout keeps another tile in registers, as a bias does.
    bias_tile = yielded(flash.score)[0] != arguments(flash.score)[0] or flash.dropout_keep is not None
    # Column parts would each add the terms of a gradient that the score mod gives.
    divisible = max(sizes) if set(flash.outputs) <= {"dq", "dk", "dv", "dsinks"} else 0
    for rule in target.backward_rules:
        allowed = not rule.tiling.atomic_dq or _allows_atomic_dq(flash, target, rule.tiling)
        fits = rule.fits(MAX_DIM, keys, max(sizes), size, bias_tile, flash.mask is not None, divisible)
        if rule.tiling.dkdv == dkdv and allowed and fits:
            # Short of registers, ptxas 13.0 and 12.8 overwrite wgmma's register operand (RS) with a later matmul's.
            in_registers = rule.tiling.lhs_in_registers and target.schedule is not Schedule.SPECIALISED
            ordered = rule.tiling.atomic_dq and not getattr(flash, "unordered", False)
            return replace(rule.tiling, block_sparse=sparse, lhs_in_registers=in_registers, ordered_dq=ordered)
    width = sum(round_up(head, target.head_multiple) for head in sizes)
    chunked = max(sizes) > WHOLE_HEAD and target.schedule is not Schedule.SERIAL
    whole = target.tiling_for(MAX_DIM, MAX_DIM, width, size, bias_tile=True)
    if (tiling := _chunked_tiling(target, max(sizes), size) if chunked else whole) is None:
        takes = f"a backward of {flash.q.element} takes on {target.name}"
        raise error_at(flash.operation, f"the head sizes {sizes[0]} and {sizes[1]} are more than {takes}")
    tiling = replace(tiling, dkdv=dkdv, block_sparse=sparse)
    if chunked:
        return tiling
    q_row, kv_row = width * size, 2 * width * size  # a step's tiles may be staged twice, once transposed
    too_large = target.schedule is Schedule.MULTISTAGE and tiling.shared_bytes(q_row, kv_row) > target.shared_bytes
    if too_large and tiling.lhs_in_registers:
        return tiling if tiling.shared_bytes(0, kv_row) <= target.shared_bytes else replace(tiling, stages=1)
    return replace(tiling, lhs_in_registers=False)


def _uses_work_list(flash: FlashOp, queries: int, keys: int) -> bool:
    """For batches as a server has them, and for packed ones. Every program of a node with an amax must record one."""
    if (
        not flash.has_lengths
        or flash.implementation == "composite"
        or not {"amax_s", "amax_o"}.isdisjoint(flash.outputs)
    ):
        return False
    packed_q, packed_kv, paged = len(flash.q.shape) == 3, len(flash.k.shape) == 3, "page_table_k" in flash.inputs
    if keys <= SHORT_KEYS:
        return packed_q and not packed_kv and queries > FEW_QUERIES
    return queries <= FEW_QUERIES or packed_q or paged or flash.deterministic


def _forward_tiling(flash: FlashOp, target: Target, queries: int, keys: int) -> Tiling:
    head = max(flash.q.shape[-1], flash.v.shape[-1])
    bias_tile, masked, v_in_k = _reads_bias_tile(flash), flash.mask is not None, is_v_in_k(flash, target)
    size, columns = operand_bytes(flash, target), _divisible_columns(flash)
    tiling = target.tiling_for(queries, keys, head, size, bias_tile, masked, columns, v_in_k)
    if tiling is None:
        raise error_at(flash.operation, f"the head size {head} is more than {target.name} takes for {flash.q.element}")
    if size == 2 and 1 in (itemsize(flash.k.element), itemsize(flash.v.element)):
        d_qk, d_v = (round_up(x.shape[-1], target.head_multiple) for x in (flash.q, flash.v))
        of_v = 0 if v_in_k else min(d_v, tiling.block_dv * tiling.column_parts)
        tiling = target.for_narrow_kv(tiling, d_qk, d_qk + of_v)
    speculates = tiling.speculative_softmax and tiling.conditional_rescale and _speculation_pays(flash, target)
    return replace(tiling, speculative_softmax=speculates, late_pv_wait=_has_special_functions(flash))


def choose_tilings(flash: FlashOp, target: Target, queries: int, keys: int) -> list[Tiling]:
    """For at most that many queries and keys. Raises if the target cannot run this node.

    A batch may mix decodes with prefills. Unless one tiling serves both, a second takes the sequences of few rows.
    """
    takes = f"{target.name} takes {', '.join(target.elements)}"
    flash.require(flash.q.element in target.elements, f"q, k and v have type {flash.q.element}; {takes}")
    flash.require(flash.accumulator in ("f32", *target.elements), f"compute_dtype is {flash.accumulator}; {takes}")
    if isinstance(flash, FlashBackwardOp):
        dq, dkdv = (backward_tiling(flash, target, keys, dkdv=x) for x in (False, True))
        return [dkdv if dkdv.atomic_dq else dq]
    if flash.deterministic:  # lengths include padding and other sequences, on which a row's bits must not depend
        queries = keys = MAX_DIM
    few, listed = queries <= FEW_QUERIES, _uses_work_list(flash, queries, keys)
    grouped = all(shape_of(x)[1] != flash.score_shape[1] for x in (flash.k, flash.v))
    # With packed heads a tile's queries are not consecutive, so bias tiles become gathers and dropout shares no draws.
    packs_freely = flash.dropout_keep is None and not _reads_bias_tile(flash, flash.mask)

    def tiling_for(queries: int) -> Tiling:
        tiling = _forward_tiling(flash, target, queries, MAX_DIM if listed else keys)
        specialised = target.schedule is Schedule.SPECIALISED and operand_bytes(flash, target) <= 2
        return replace(
            tiling,
            pack_gqa=grouped and (queries <= FEW_QUERIES or (listed and packs_freely)),
            split_kv=(few or listed) and keys > SHORT_KEYS and not flash.deterministic,
            block_sparse=flash.mask is not None and not flash.banded and keys > SHORT_KEYS,
            work_list=listed,
            skips_idle_rows=listed and specialised and tiling.block_m > WARPGROUP_ROWS,
            streams_kv=few,
        )

    tiling = tiling_for(queries)
    mixed = listed and not flash.deterministic and not {"seq_len_q", "cu_seq_len_q"}.isdisjoint(flash.inputs)
    if not mixed or (tiling.skips_idle_rows and tiling.pack_gqa == grouped) or (small := tiling_for(1)) == tiling:
        return [tiling]
    return [replace(tiling, least_rows=small.block_m + 1), replace(small, most_rows=small.block_m)]
