"""The launch dialect: a lowered kernel's buffers, grid size and host-computed values.

Once a kernel's tiles are lowered, its body is upstream ops, `tile.argument`, and the ops here. The `build-launch`
pass replaces those with IREE's bindings and push constants, and derives the launch plan from them.
"""

from __future__ import annotations

from typing import Any

from attncc.dialects.core.op import Attr, Op, Operand
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, emit


class BufferOp(Op):
    """The memory of tensor `name`, or the workspace when there is no name, as a flat memref of any element type."""

    NAME, PURE = "launch.buffer", True
    name = Attr[str | None](str, None)
    written = Attr[bool](bool, False)

    @classmethod
    def build(cls, name: str | None, written: bool, element: str = "i8") -> Val:
        type = parse_type(f"memref<?x{element}, #hal.descriptor_type<storage_buffer>>")
        return cls.create([], [type], name=name, written=written).result

    def verify(self) -> None:
        self.require(self.result.info.kind == "memref" and self.result.shape == (-1,), "gives a flat memref")


class PrecomputedOp(Op):
    """`source`, which depends only on arguments. The host computes it, and passes it as one more argument."""

    NAME, PURE = "launch.precomputed", True
    source = Operand()

    def verify(self) -> None:
        fits = str(self.source.type) in ("i32", "i64") and self.result.type == self.source.type
        self.require(fits, "takes an i32 or an i64, and gives the same type")


class ShapeOp(Op):
    """How the kernel is launched. The host computes both operands, so they depend only on arguments.

    `blocks` (i32) is the one-dimensional grid, and may be 0. `workspace_bytes` (i64) is what the kernel needs from
    the start of the workspace. `function_attributes` go onto the kernel's function.
    """

    NAME, RESULTS = "launch.shape", 0
    blocks, workspace_bytes = Operand(), Operand()
    threads = Attr[int](int, 1)
    subgroup = Attr[int | None](int, None)  # the warp size; none on a CPU
    shared_bytes = Attr[int](int, 0)
    function_attributes = Attr[dict[str, Any]](dict, {})

    def verify(self) -> None:
        types = str(self.blocks.type), str(self.workspace_bytes.type)
        self.require(types == ("i32", "i64"), "takes an i32 count of blocks and an i64 count of bytes")


def join_atomically(kind: str, pointer: Val, term: Val, **scope: str) -> Val:
    """An atomic "sum" or "max", which gives the old value. Relaxed ordering is enough: it guards no other memory."""
    operation, monotonic = {"sum": 1, "max": 7}[kind], 2  # in LLVM's enums
    return emit("llvm.atomicrmw", [pointer, term], [term.type], bin_op=operation, ordering=monotonic, **scope)[0]
