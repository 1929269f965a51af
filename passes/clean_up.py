"""clean-up: loop-invariant code motion (LICM), common subexpression elimination (CSE) and dead code elimination.

Upstream's passes skip unregistered ops, so ours does all three. Only scalars and [rows, 1] tiles are hoisted: a
larger tile would hold its registers for the whole loop. This is what moves the row-only part of a mod out of the key
loop. Pure ops cannot fault, so it is safe to hoist one out of a branch, or out of a loop that never runs.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, results
from attncc.dialects.core.op import attributes_of, blocks_of, ops_of, walk
from attncc.dialects.core.values import Val
from attncc.dialects.tile import GatherOp, LoadOp, MatmulOp, SliceOp, storage_behind

from .support.rewriting import is_pure, replace
from .target import Target


def clean_up(module: ir.Module, target: Target) -> None:
    erase_unused(module.body)
    for operation in list(walk(module.operation, inner_first=True)):
        if operation.name == "scf.for":
            _hoist_invariants(operation)
    _eliminate_common_subexpressions(module.body, ChainMap())
    erase_unused(module.body)


def erase_unused(block: ir.Block) -> None:
    for operation in reversed(ops_of(block)):
        if not any(result.users for result in results(operation)) and is_pure(operation):
            operation.erase()
        else:
            for inner in blocks_of(operation):
                erase_unused(inner)


def _is_movable(operation: ir.Operation) -> bool:
    """Whether CSE and LICM may move the op: it is pure, and reads no tensor that the kernel writes."""
    read = LoadOp.match(operation) or GatherOp.match(operation)
    storage = storage_behind(read.tensor) if read else None
    return is_pure(operation) and not (storage and storage.written)


def _hoist_invariants(loop: ir.Operation) -> None:
    inside: set[Val] = set()
    for operation in [loop, *walk(loop)]:
        small = all(not x.shape or x.shape[1:] == (1,) for x in results(operation))
        if small and not blocks_of(operation) and _is_movable(operation) and inside.isdisjoint(operands(operation)):
            operation.move_before(loop)
        else:
            inside.update(results(operation), *map(arguments, blocks_of(operation)))


def _is_matmul_rhs(operation: ir.Operation) -> bool:
    """CSE skips these loads: K and V tiles have separate lifetimes, even when they come from one tensor."""
    if not (LoadOp.match(operation) or operation.name in ("arith.extf", "arith.truncf", "arith.sitofp")):
        return False
    (result,) = results(operation)
    return any(map(SliceOp.match, result.users)) or any(
        matmul.rhs == result if (matmul := MatmulOp.match(user)) else _is_matmul_rhs(user) for user in result.users
    )


def _eliminate_common_subexpressions(block: ir.Block, visible: ChainMap[Hashable, list[Val]]) -> None:
    for operation in ops_of(block):
        if inner_blocks := blocks_of(operation):
            for inner in inner_blocks:
                _eliminate_common_subexpressions(inner, visible.new_child())
        elif _is_movable(operation) and not _is_matmul_rhs(operation):
            found = results(operation)
            key = (operation.name, *operands(operation), *attributes_of(operation).items(), *(x.type for x in found))
            if key in visible:
                replace(operation, visible[key])
            else:
                visible[key] = found
