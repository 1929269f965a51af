"""The MLIR context, and conversions between MLIR's types and attributes and plain Python values."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any, Literal, NamedTuple

from iree.compiler import ir

from attncc.core.dtypes import FROM_MLIR

DIALECTS = ("attn", "tile", "sched", "scratch", "launch")

# Element types go by their MLIR spelling. Memory holds an i1 in a byte, and an i8 is unsigned.
# Only a graph's tensor may be si8, an int8 KV cache: a kernel loads it as i8, and converts it by `arith.sitofp`.
FLOAT_BITS = {"f64": 64, "f32": 32, "f16": 16, "bf16": 16, "f8E4M3FN": 8, "f8E5M2": 8}
INTEGER_BITS = {"index": 64, "i64": 64, "i32": 32, "i16": 16, "i8": 8, "si8": 8, "i1": 1}
BITS = FLOAT_BITS | INTEGER_BITS


def dtype_name(element: str) -> str:
    """An element type's name in messages: users write bool, u8 and i8 where MLIR has i1, i8 and si8."""
    return FROM_MLIR.get(element, element)


def itemsize(element: str) -> int:
    return -(-BITS[element] // 8)


@cache
def _context() -> ir.Context:
    # Register empty modules for our dialects: the bindings would otherwise search the disk for one on every op.
    for name in (f"iree.compiler.dialects.{dialect}" for dialect in DIALECTS):
        sys.modules.setdefault(name, ModuleType(name))
    context = ir.Context()
    context.allow_unregistered_dialects = True
    context.enable_multithreading(False)  # a thread pool would not survive a fork
    return context


@contextmanager
def ir_context() -> Iterator[None]:
    """Enters the process's one MLIR context. Everything that builds or parses IR runs inside it."""
    with _context(), ir.Location.unknown():
        yield


class TypeInfo(NamedTuple):
    """The parts of an MLIR type. A tile is a 2-D `tensor`; once scheduled, its encoding names its layout."""

    kind: Literal["scalar", "tensor", "vector", "memref"]
    element: str
    shape: tuple[int, ...] = ()  # -1 for a size known only at run time
    layout: str | None = None


@cache
def parse_type(spelling: str) -> ir.Type:
    return ir.Type.parse(spelling, _context())


@cache
def make_type(info: TypeInfo) -> ir.Type:
    element = parse_type(info.element)
    shape = [ir.ShapedType.get_dynamic_size() if size < 0 else size for size in info.shape]
    if info.kind == "tensor":
        return ir.RankedTensorType.get(shape, element, ir.StringAttr.get(info.layout) if info.layout else None)
    if info.kind == "vector":
        return ir.VectorType.get(shape, element)
    return ir.MemRefType.get(shape, element) if info.kind == "memref" else element


@cache
def type_info(type: ir.Type) -> TypeInfo:
    if not isinstance(type, ir.RankedTensorType | ir.VectorType | ir.MemRefType):
        return TypeInfo("scalar", str(type))
    element, shape = str(type.element_type), tuple(max(size, -1) for size in type.shape)
    if isinstance(type, ir.RankedTensorType):
        layout = type.encoding.value if isinstance(type.encoding, ir.StringAttr) else None
        return TypeInfo("tensor", element, shape, layout)
    return TypeInfo("vector" if isinstance(type, ir.VectorType) else "memref", element, shape)


def tensor_type(shape: Sequence[int], element: str, layout: str | None = None) -> ir.Type:
    return make_type(TypeInfo("tensor", element, tuple(shape), layout))


def vector_type(length: int, element: str) -> ir.Type:
    return make_type(TypeInfo("vector", element, (length,)))


def to_attribute(value: Any) -> ir.Attribute:
    """Numbers become i64 and f64, sequences arrays, and mappings dictionaries."""
    match value:
        case ir.Attribute():
            return value
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(parse_type("i64"), value)
        case float():
            return ir.FloatAttr.get(parse_type("f64"), value)
        case str():
            return ir.StringAttr.get(value)
        case Mapping():
            return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items() if item is not None})
    return ir.ArrayAttr.get([to_attribute(item) for item in value])


def from_attribute(attribute: ir.Attribute) -> Any:
    """The inverse of `to_attribute`, with tuples for arrays. Any other kind of attribute comes back as it is."""
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(from_attribute(item) for item in attribute)
    if isinstance(attribute, ir.DictAttr):
        return {item.name: from_attribute(item.attr) for item in (attribute[n] for n in range(len(attribute)))}
    return attribute
