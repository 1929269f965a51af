"""The kernel of each node that is not attention."""

from __future__ import annotations

from attncc.dialects.core.control import operands
from attncc.dialects.graph.nodes import ArrayOp, MatmulOp, PointwiseOp, SoftmaxOp
from attncc.passes.target import Target
from attncc.passes.tiling.flash.tensors import Kernels

from .matmul import build_matmul
from .pointwise import build_pointwise
from .softmax import build_softmax


def check_types(node: ArrayOp, target: Target) -> None:
    for x in (*operands(node.operation), node.result):
        takes = f"{target.name} takes {', '.join(target.elements)}"
        node.require(not x.is_float or x.element in target.elements, f"has a tensor of type {x.element}; {takes}")


def build_unfused(kernels: Kernels, node: ArrayOp) -> None:
    match node:
        case MatmulOp():
            build_matmul(kernels, node)
        case SoftmaxOp():
            build_softmax(kernels, node)
        case PointwiseOp():
            build_pointwise(kernels, node)
