"""Builds `attn.pointwise` from an operator or function on graph tensors, by tracing it on one element like a mod."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.dialects.core.types import BITS, FLOAT_BITS, dtype_name, parse_type
from attncc.dialects.core.values import Val
from attncc.dialects.graph.nodes import PointwiseOp, common_float, wide_element

from .functions import FUNCTIONS
from .regions import emit_body
from .tape import INT, REAL
from .tensors import GraphValue
from .traced import Captured, Traced, call, is_array
from .tracer import trace_elements

_FIXED_CASTS = {"double": "f64", "float": "f32", "half": "f16", "bfloat16": "bf16", "long": "i64", "int": "i32"}
_CASTS = ("astype", "type", "to", "type_as")
_REDUCING = ("min", "max")  # on a whole tensor, x.max(-1) would not mean what it does in a mod


def build_pointwise(
    name: str, operands: Sequence[Any], keywords: Mapping[str, Any], value_of: Callable[[str, Any], Val], io_dtype: str
) -> PointwiseOp:
    """Builds the op at the insertion point. `value_of(argument, x)` gives the graph's value for a tensor or capture."""
    if name not in FUNCTIONS or name in _REDUCING or name.startswith("new_"):
        raise ArgumentError(
            f"{name} was called on a graph's tensor; that takes Graph.matmul, Graph.softmax, Graph.transpose, "
            "and the operators and elementwise functions that a mod may use"
        )
    requested = _requested_type(name, operands, keywords)
    if requested and (name in _CASTS or name in _FIXED_CASTS):  # between floats, only the node's store rounds
        name, operands, keywords = "astype", [operands[0], "f64" if requested in dtypes.FLOATS else requested], {}
    given = [*operands, *keywords.values()]
    tensors = {id(x): x for x in given if isinstance(x, GraphValue | Captured)}
    for x in given:
        if id(x) not in tensors and is_array(x) and (x.shape or not hasattr(x, "__array_interface__")):
            raise ArgumentTypeError(
                f"{name} was given an array of shape {tuple(x.shape)}; declare it with Graph.tensor, "
                "or pass attncc.capture(array)"
            )

    def function(*elements: Traced) -> Any:
        traced = dict(zip(tensors, elements, strict=True))
        return call(
            name, *(traced.get(id(x), x) for x in operands), **{k: traced.get(id(x), x) for k, x in keywords.items()}
        )

    inputs = [value_of(f"an operand of {name}", x) for x in tensors.values()]
    if requested == "i8" or any(dtype_name(x.element) == "i8" for x in inputs):
        raise ArgumentTypeError(f"{name} would take or give a tensor of i8; only attention's k and v may have that")
    code = trace_elements(f"{name} on a graph's tensor", function, [x.element for x in inputs])
    element = dtypes.MLIR[requested] if requested else _result_type(code.result.element, inputs, io_dtype)
    op = PointwiseOp.build(inputs, element)
    emit_body(op.add_block("body", [parse_type(wide_element(x.element)) for x in inputs]), code, {})
    return op


def _requested_type(name: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> str | None:
    dtype = keywords.get("dtype", operands[1] if name in _CASTS and len(operands) > 1 else _FIXED_CASTS.get(name))
    if dtype is None:
        return None
    return dtypes.canonical(dtype.dtype if isinstance(dtype, GraphValue) else dtype, f"the type given to {name}")


def _result_type(computed: str, inputs: Sequence[Val], io_dtype: str) -> str:
    """As in PyTorch, Python numbers and tensors of a lower kind (bool < int < float) take the others' dtype."""
    elements = [x.element for x in inputs]
    if computed == REAL:
        return common_float([x for x in elements if x in FLOAT_BITS] or [dtypes.MLIR[io_dtype]])
    integers = [x for x in elements if wide_element(x) == INT]
    return max(integers, key=BITS.__getitem__, default=INT) if computed == INT else computed
