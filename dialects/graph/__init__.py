"""The graph dialect: what the user asked for. Its text is the saved form of a graph.

This module has the graph itself, and gathers its tensors, nodes and mods from the modules that define them.
"""

from __future__ import annotations

from attncc.core.dtypes import FLOATS
from attncc.core.variant import MAX_DIM
from attncc.dialects.core.control import arguments
from attncc.dialects.core.op import Attr, Op, Region, error_at, ops_of

from .attention import MAX_HEAD_SIZE, OUTPUTS, AttentionOp
from .mods import MAX_MOD_OPS, SCALAR_OPS, DimOp, FloorDivOp, FloorModOp, FloorOp, ReadOp, YieldOp
from .sdpa import FILL_LIMIT, SdpaOp
from .tensors import MAX_RANK, BoundOp, Dim, NodeOp, OutputOp, TensorOp, graph_tensor_type, shape_of

__all__ = [
    "FILL_LIMIT", "FORMAT_VERSION", "FORMAT_VERSION_ATTRIBUTE", "MAX_HEAD_SIZE", "MAX_MOD_OPS", "MAX_RANK", "OUTPUTS",
    "SCALAR_OPS", "AttentionOp", "BoundOp", "Dim", "DimOp", "FloorDivOp", "FloorModOp", "FloorOp", "GraphOp", "NodeOp",
    "OutputOp", "ReadOp", "SdpaOp", "TensorOp", "YieldOp", "graph_tensor_type", "shape_of",
]  # fmt: skip

FORMAT_VERSION = 3  # each is a superset of the last: 2 has more ops in mods; 3 narrow caches, descales by head and gaps
FORMAT_VERSION_ATTRIBUTE = "attn.format_version"


class GraphOp(Op):
    """Declared tensors, then nodes, then outputs. `bounds` gives [least, greatest] of symbolic dimensions."""

    NAME, RESULTS = "attn.graph", 0
    body = Region()
    name = Attr[str](str)
    io_dtype = Attr[str](str)
    bounds = Attr[dict[str, tuple[int, int]]](dict, {})

    def range_of(self, size: Dim) -> tuple[int, int]:
        return self.bounds.get(size, (0, MAX_DIM)) if isinstance(size, str) else (size, size)

    def verify(self) -> None:
        self.require(self.io_dtype in FLOATS, f"io_dtype is {self.io_dtype!r}; it must be one of {FLOATS}")
        self.require(not arguments(self.body), "its block takes no arguments")
        for symbol, bounds in self.bounds.items():
            fits = type(bounds) is tuple and [type(x) for x in bounds] == [int, int]
            fits = fits and 0 <= bounds[0] <= bounds[1] <= MAX_DIM
            self.require(fits, f"{symbol} has bounds {bounds}; they must be [least, greatest] from 0 to {MAX_DIM}")
        kinds, latest, bound = (TensorOp, NodeOp, OutputOp), 0, []
        for operation in ops_of(self.body):
            kind = next((n for n, kind in enumerate(kinds) if kind.match(operation)), None)
            if kind is None:
                raise error_at(operation, "a graph holds only tensors, nodes and outputs")
            if kind < latest:
                raise error_at(operation, "a graph holds its tensors first, then its nodes, then its outputs")
            latest = kind
            if op := BoundOp.match(operation):
                bound.append(op)
        taken: dict[object, str] = {}
        for op in bound:
            self.claim(op, taken)

    def claim(self, op: BoundOp, taken: dict[object, str]) -> None:
        """No two tensors share a name, a uid or a result. `taken` holds the others', and gains those of `op`."""
        for what, key in (("name", op.name), ("uid", op.uid)):
            self.require(key is None or (what, key) not in taken, f"two tensors have the {what} {key!r}")
            taken[what, key] = op.name
        first = taken.setdefault(op.tensor, op.name)
        op.require(first == op.name, f"{op.name} is the same result as {first}; each may be output once")
