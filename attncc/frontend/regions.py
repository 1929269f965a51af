"""Emits a traced mod as the scalar ops of an MLIR region."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir

from attncc.dialects.core.control import arguments
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import FLOAT_PREDICATES, INTEGER_PREDICATES, Val, constant, emit
from attncc.dialects.graph import SdpaOp, YieldOp
from attncc.dialects.graph.mods import STEPS, TIE, WIDE, AddGradientOp

from .promotion import nearest_of
from .tape import ARGUMENT, CONSTANT, DOUBLE, READ, REAL, SEED, SINGLE, Expr, needed_by
from .tracer import Mod


def emit_region(sdpa: SdpaOp, mod: Mod, tensors: Mapping[Expr, Val]) -> None:
    """Fills the mod's region of `sdpa`. `tensors` gives the input that each read is from."""
    types = [parse_type(node.element) for node in mod.nodes.values() if node.op == ARGUMENT]
    emit_body(sdpa.add_block(mod.option, types), mod, tensors)


def emit_body(block: ir.Block, mod: Mod, tensors: Mapping[Expr, Val]) -> None:
    values = dict(zip(mod.nodes.values(), arguments(block), strict=False))
    nodes = needed_by(mod.nodes, mod.result)
    discretised, doubles = _discretised(nodes), set[Expr]()
    with ir.InsertionPoint(block):
        for node in nodes:
            if node not in values:
                inputs = [tensors[node]] if node.op == READ else []
                takes_double = node.element == REAL and not doubles.isdisjoint(node.operands)
                if node.op == DOUBLE or (takes_double and node.op.startswith("attn.")):
                    doubles.add(node)
                with node.site.location() if node.site else block.owner.location:
                    inputs += [values[x] for x in node.operands]
                    values[node] = _emit_node(node, inputs, node in discretised, takes_double and node not in doubles)
        YieldOp.create([values[mod.result]])


def _discretised(nodes: Sequence[Expr]) -> set[Expr]:
    """The floats that feed a comparison, a rounding or an integer cast, where one ulp can change the result."""
    found = set[Expr]()
    for node in reversed(nodes):
        tests_for_nan = node.op == "arith.cmpf" and node.operands[0] is node.operands[1]
        rounds = node.op == "arith.truncf" and node.element != "f32"
        if node in found or rounds or (node.op in STEPS and not tests_for_nan):
            inputs = node.operands[:1] if node.op == AddGradientOp.NAME else node.operands
            found.update(x for x in inputs if x.element.startswith(("f", "b")))
    return found


def _emit_node(node: Expr, inputs: list[Val], is_discretised: bool, is_wide: bool) -> Val:
    detail: Any = node.detail
    if node.op == SINGLE and (is_discretised or node.operands[0].op == "arith.sitofp"):
        number = inputs[0].constant
        return inputs[0].to("f32").to(REAL) if number is None else constant(nearest_of(number, "f32"), REAL)
    if node.op in (SINGLE, DOUBLE):
        return inputs[0]
    if node.op == SEED:
        return constant(1.0, REAL)
    if node.op == CONSTANT:
        return constant(float.fromhex(detail) if node.element == REAL else detail, node.element)
    attributes: dict[str, Any] = {WIDE: True} if is_wide else {}
    if predicates := {"arith.cmpi": INTEGER_PREDICATES, "arith.cmpf": FLOAT_PREDICATES}.get(node.op):
        attributes["predicate"] = predicates.index(detail)
    elif node.op in ("arith.minimumf", "arith.maximumf") and detail is not None:
        attributes[TIE] = detail
    return emit(node.op, inputs, [parse_type(node.element)], **attributes)[0]
