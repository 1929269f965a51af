"""Helpers for passes that write or rewrite hooks: the regions of scalar code in `attn.flash`, such as its score mod."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, results, terminator, yielded
from attncc.dialects.core.op import attributes_of, blocks_of, error_at, ops_of
from attncc.dialects.core.types import BITS, parse_type
from attncc.dialects.core.values import Val
from attncc.dialects.flash import SIGNATURES, AccumulateOp, FlashOp, KvHeadOp, hook_types
from attncc.dialects.graph import AttentionOp, GraphOp, ReadOp, YieldOp

from .rewriting import dependents

MAX_TILE = 1024  # hooks also run on a tile's padding, so i and j may pass their lengths by up to this


def add_hook(
    flash: FlashOp, name: str, body: Callable[..., Val | Sequence[Val]], real: str = "f64", index: str = "i64"
) -> None:
    """Fills the region `name` with what `body` emits, given the block's arguments."""
    block = flash.add_block(name, [parse_type(element) for element in hook_types(SIGNATURES[name][0], real, index)])
    with ir.InsertionPoint(block), flash.operation.location:
        given = body(*arguments(block))
        YieldOp.create([given] if isinstance(given, Val) else given)


def hooks_of(flash: FlashOp) -> dict[str, ir.Block]:
    return {name: block for name in SIGNATURES if (block := getattr(flash, name, None)) is not None}


def require_scalar_code(flash: FlashOp) -> None:
    """Checks that hooks are straight-line scalar code. The verifier checks only a user's mods, as hooks can be long."""
    for name, block in hooks_of(flash).items():
        defined, end = set(arguments(block)), terminator(block)
        for operation in ops_of(block):
            found = results(operation)
            exempt = operation == end or (name == "gradient" and AccumulateOp.match(operation))
            if not exempt and (blocks_of(operation) or [str(x.type) in BITS for x in found] != [True]):
                raise error_at(operation, f"{name} may hold only ops that give one scalar")
            if not defined.issuperset(x for x in operands(operation) if not x.is_tile):
                raise error_at(operation, f"{name} may use only its arguments and the values that it defined earlier")
            defined.update(found)


def depends_on(flash: FlashOp, hook: str, argument: str) -> bool:
    """Whether the result of a hook, if there is one, depends on "s", "b", "h", "i" or "j"."""
    if (block := getattr(flash, hook)) is None:
        return False
    roots = [x for name, x in zip(SIGNATURES[hook][0].split(), arguments(block), strict=True) if name == argument]
    return not dependents(block, roots).isdisjoint(yielded(block))


def varies_by_batch(flash: FlashOp, hook: str) -> bool:
    """Whether sequences differ in what a hook gives, or in the positions at which it runs."""
    return depends_on(flash, hook, "b") or any("seq_len" in name for name in flash.inputs)


def reads_each_score(hook: ir.Block | None) -> bool:
    """Whether a hook that ends in i and j reads an element which depends on both."""
    if hook is None:
        return False
    on_i, on_j = (dependents(hook, [x]) for x in arguments(hook)[-2:])
    return any(read.result in on_i and read.result in on_j for read in ReadOp.all_in(hook))


def varying_within_group(block: ir.Block, h: Val, of: str = "k") -> set[Val]:
    """The results of a hook's ops that may differ between the query heads which share a head of k, or of v."""
    own = [user for user in h.users if not ((head := KvHeadOp.match(user)) and head.of == of)]
    return dependents(block, [x for user in own for x in results(user)])


def copy_without_hooks(flash: FlashOp) -> FlashOp:
    """The same op without hooks, placed before `flash`."""
    with ir.InsertionPoint(flash.operation), flash.operation.location:
        types = [result.type for result in flash.results]
        return type(flash).create(operands(flash.operation), types, **attributes_of(flash.operation))


def graph_of(operation: ir.Operation) -> GraphOp:
    while (graph := GraphOp.match(operation)) is None:
        operation = operation.parent
    return graph


def greatest_sizes(node: AttentionOp) -> list[int]:
    """The most batches, heads, queries and keys that a call can have."""
    graph = graph_of(node.operation)
    return [graph.range_of(size)[1] for size in node.score_shape]


def index_limits(flash: FlashOp, hook: str) -> list[int]:
    """The greatest value that each index argument of a hook can have."""
    padded = zip("bhij", greatest_sizes(flash), (0, 0, MAX_TILE, MAX_TILE), strict=True)
    limits = {name: max(size - 1, 0) + padding for name, size, padding in padded}
    return [limits[name] for name in SIGNATURES[hook][0].split() if name != "s"]
