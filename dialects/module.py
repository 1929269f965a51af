"""Reading, verifying and printing whole modules, at any level."""

from __future__ import annotations

from collections.abc import Collection

from iree.compiler import ir

from attncc.core.errors import IRError

from . import flash, graph, launch, tile  # noqa: F401 (to register ops)
from .core.op import OP_CLASSES, blocks_of, error_at, ops_of, place, walk
from .core.types import DIALECTS
from .cpu import scratch  # noqa: F401 (to register ops)
from .gpu import scheduled  # noqa: F401 (to register ops)
from .graph import append, backward, nodes  # noqa: F401 (to register ops)
from .graph.tensors import remembering_shapes
from .launch import calls  # noqa: F401 (to register ops)


def _diagnostics(error: ir.MLIRError) -> str:
    # Only by way of its attribute does a diagnostic's location take its own class.
    messages = (place(ir.Location.from_attr(x.location.attr)) + x.message for x in error.error_diagnostics)
    return "; ".join(messages) or error.message


def verify(module: ir.Module) -> None:
    """MLIR's own checks, which accept any unregistered op, and then ours."""
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise IRError(_diagnostics(error)) from None
    ours = []
    # Inner ops first: an op may rely on those inside it, as it may on those that define its operands.
    for operation in walk(module.operation, inner_first=True):
        if (name := operation.name).partition(".")[0] in DIALECTS:
            if name not in OP_CLASSES:
                raise error_at(operation, "there is no such op")
            ours.append(OP_CLASSES[name](operation))
    for op in ours:
        op.verify_structure()
    with remembering_shapes({}):
        for op in ours:
            op.verify()


def verify_order(block: ir.Block, outer: Collection[ir.Value] = ()) -> None:
    """Checks dominance, which MLIR skips inside unregistered ops. A pass would crash on a use before its definition."""
    defined = {*outer, *block.arguments}
    for operation in ops_of(block):
        if not defined.issuperset(operation.operands):
            raise error_at(operation, "uses a value before it is defined")
        for inner in blocks_of(operation):
            verify_order(inner, defined)
        defined.update(operation.results)


def parse(text: str) -> ir.Module:
    """Parses without verifying our ops: a caller may want to look at the format version first."""
    try:
        return ir.Module.parse(text)
    except ir.MLIRError as error:
        raise IRError(_diagnostics(error)) from None


def to_text(module: ir.Module, *, locations: bool = False) -> str:
    return module.operation.get_asm(enable_debug_info=locations)
