"""How a CPU kernel answers Ctrl-C: once the host has set a flag, no program starts, and long ones skip their loops.

A skipped loop leaves garbage, which must never be used as an index. So later kernels do not start, and only loops
around a matmul are skipped, just as when a query block sees no key.
"""

from __future__ import annotations

from iree.compiler import ir

from attncc.dialects.core.control import Loop, branch
from attncc.dialects.core.op import walk
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, constant, emit, where
from attncc.dialects.launch.calls import LaunchArgumentOp
from attncc.dialects.tile import KernelOp, MatmulOp


def not_interrupted() -> Val:
    address = LaunchArgumentOp.build("interrupt", "i64")

    def is_clear() -> list[Val]:
        pointer = emit("llvm.inttoptr", [address], [parse_type("!llvm.ptr")])
        return [emit("llvm.load", pointer, [parse_type("i32")], volatile_=ir.UnitAttr.get())[0].eq(0)]

    return branch(address.ne(0), is_clear, lambda: [constant(True, "i1")])[0]


def poll_in_nested_loops(kernel: KernelOp) -> None:
    """Only nested loops run long: they may cover whole heads, where a single loop covers one block's keys."""
    loops = [operation for operation in walk(kernel.body) if operation.name == "scf.for"]
    nested = {inner for outer in loops for inner in walk(outer)}
    for operation in loops:
        if operation in nested and MatmulOp.all_in(operation):
            loop = Loop.of(operation)
            with ir.InsertionPoint(operation), operation.location:
                operation.operands[1] = where(not_interrupted(), loop.stop, loop.start).value
