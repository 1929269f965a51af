"""The graph dialect's mods: regions of scalar code over i1, i64 and f64, whatever the tensors hold."""

from __future__ import annotations

from typing import NamedTuple

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, results
from attncc.dialects.core.op import Attr, Op, Operand, Operands, error_at, ops_of
from attncc.dialects.core.values import Val

from .tensors import ELEMENTS, NodeOp, is_graph_tensor

MAX_MOD_OPS = 10_000

# What a mod may hold besides our own ops. No result is poison: the tracer clamps shift counts and float-to-int casts.
SCALAR_OPS = frozenset(
    [f"arith.{name}" for name in (
        "constant", "addi", "subi", "muli", "andi", "ori", "xori", "shli", "shrsi", "minsi", "maxsi", "cmpi",
        "addf", "subf", "mulf", "divf", "remf", "negf", "minimumf", "maximumf", "cmpf", "select",
        "extsi", "extui", "trunci", "extf", "truncf", "sitofp", "uitofp", "fptosi",
    )]
    + [f"math.{name}" for name in (
        "absf", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos", "sqrt", "powf",
        "floor", "ceil", "roundeven",
    )]
)  # fmt: skip

# Discontinuous ops: they turn an error of one ulp into a whole step.
STEPS = ("arith.cmpf", "arith.fptosi", "arith.remf", "math.floor", "math.ceil", "math.roundeven")

# Attributes of float ops. Without the first two, an f64 may be computed approximately, in the accumulator's type.
WIDE = "attn.wide"  # it stays in f64
EXACT = "attn.exact"  # it is rounded as IEEE 754 asks, and never fused or regrouped
TIE = "attn.tie"  # of a minimum or a maximum: the first operand's share of the gradient at a tie; a half if absent


def verify_mod(node: NodeOp, name: str, block: ir.Block) -> None:
    body = ops_of(block)
    node.require(len(body) <= MAX_MOD_OPS, f"{name} has {len(body)} ops; it may have up to {MAX_MOD_OPS}")
    defined = set(arguments(block))
    for n, operation in enumerate(body, 1):
        reads = ReadOp.match(operation) is not None
        ours = reads or FloorOp.match(operation) or GradientRuleOp.match(operation)
        if not (ours or operation.name in SCALAR_OPS or n == len(body)):
            raise error_at(operation, f"{name} may not hold this op")
        if TIE in operation.attributes and not isinstance(operation.attributes[TIE], ir.FloatAttr):
            raise error_at(operation, f"{TIE} must be a float")
        if reads:
            node.require_earlier(f"a tensor that {name} reads", ReadOp(operation).tensor)
        # MLIR does not check the order of ops in the region of an op that it does not know.
        if not defined.issuperset(operands(operation)[reads:]):
            raise error_at(operation, f"{name} may use only its arguments and the values that it defined earlier")
        if any(str(x.type) not in ELEMENTS for x in results(operation)):
            raise error_at(operation, f"{name} computes only with scalars of type {', '.join(ELEMENTS)}")
        defined.update(results(operation))


def tie_of(operation: ir.Operation) -> float:
    return float(operation.attributes[TIE].value) if TIE in operation.attributes else 0.5


class Guard(NamedTuple):
    condition: Val
    holds: bool


def guards_of(operation: ir.Operation, indexed: set[Val]) -> dict[int, Guard]:
    """By position, the operands that reach the result only while a condition has a value.

    `&` and `|` guard their right side by their left. They also guard the left by the right, unless that is `indexed`:
    made from a read that may itself be out of range.
    """
    inputs = operands(operation)
    if operation.name == "arith.select":
        return {1: Guard(inputs[0], True), 2: Guard(inputs[0], False)}
    if operation.name not in ("arith.andi", "arith.ori") or inputs[0].element != "i1" or inputs[0] == inputs[1]:
        return {}
    holds = operation.name == "arith.andi"
    return {1: Guard(inputs[0], holds)} | ({} if inputs[1] in indexed else {0: Guard(inputs[1], holds)})


class YieldOp(Op):
    NAME, RESULTS = "attn.yield", 0
    values = Operands()


class ReadOp(Op):
    """One element of a tensor. A negative index counts from the end; one still out of range is an error."""

    NAME, PURE = "attn.read", True
    tensor = Operand()
    indices = Operands()

    def verify(self) -> None:
        self.require(is_graph_tensor(self.tensor), "reads only the graph's inputs and its nodes' results")
        rank, count = len(self.tensor.shape), len(self.indices)
        self.require(count == rank, f"has {count} indices for a tensor with {rank} axes")
        self.require(all(str(x.type) in ("i32", "i64") for x in self.indices), "indices must be i32 or i64")
        self.require(str(self.result.type) == self.tensor.element, f"gives the tensor's type, {self.tensor.element}")


class DimOp(Op):
    """The size of one axis of a tensor."""

    NAME, PURE = "attn.dim", True
    tensor = Operand()
    axis = Attr[int](int)

    def verify(self) -> None:
        self.require(is_graph_tensor(self.tensor), "measures only the graph's inputs and its nodes' results")
        self.require(0 <= self.axis < len(self.tensor.shape), f"the tensor has no axis {self.axis}")
        self.require(str(self.result.type) in ("i32", "i64"), "gives an i32 or an i64")


class FloorOp(Op):
    """Integer division with Python's signs. Division by zero gives 0, as in NumPy."""

    PURE = True
    lhs, rhs = Operand(), Operand()

    def verify(self) -> None:
        types = {str(x.type) for x in (self.lhs, self.rhs, self.result)}
        self.require(types in ({"i32"}, {"i64"}), "operands and result must be all i32 or all i64")


class FloorDivOp(FloorOp):
    NAME = "attn.floor_div"


class FloorModOp(FloorOp):
    NAME = "attn.floor_mod"


class GradientRuleOp(Op):
    """The identity on `value`, with a custom gradient."""

    PURE = True
    value = Operand()

    def verify(self) -> None:
        types = {str(x.type) for x in (*operands(self.operation), self.result)}
        self.require(types == {"f64"}, "operands and result must be f64")


class DetachOp(GradientRuleOp):
    """Passes no gradient."""

    NAME = "attn.detach"


class AddGradientOp(GradientRuleOp):
    """Passes its gradient to `value`, and `slope` times that to `source`."""

    NAME = "attn.add_gradient"
    source, slope = Operand(), Operand()
