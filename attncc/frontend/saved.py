"""Reads saved graphs as untrusted input, and writes them atomically."""

from __future__ import annotations

import os
import re

from iree.compiler import ir

from attncc.core.errors import ArgumentError, ArgumentTypeError, FormatError, IRError
from attncc.core.labels import check_label
from attncc.dialects.core.op import attributes_of, ops_of
from attncc.dialects.core.types import from_attribute
from attncc.dialects.graph import FORMAT_VERSION, FORMAT_VERSION_ATTRIBUTE, BoundOp, GraphOp, SdpaOp
from attncc.dialects.graph.nodes import MatmulOp, PointwiseOp, SoftmaxOp, TransposeOp
from attncc.dialects.module import parse, verify
from attncc.runtime.archive import write_atomically
from attncc.runtime.paths import user_file

from . import mlir_text

MAX_PARTS = 4096  # of one graph: its inputs, nodes and outputs
_VERSION = re.compile(rf"^module attributes {{{re.escape(FORMAT_VERSION_ATTRIBUTE)} = (\d{{1,18}})\b", re.MULTILINE)
_SAVED_NODES = (SdpaOp, MatmulOp, SoftmaxOp, TransposeOp, PointwiseOp)


def _check_not_too_new(version: int) -> None:
    if version > FORMAT_VERSION:
        raise FormatError(
            f"the graph has format version {version}, and this attncc reads up to {FORMAT_VERSION}; upgrade attncc"
        )


def _check_module(module: ir.Module) -> None:
    stored = attributes_of(module.operation).get(FORMAT_VERSION_ATTRIBUTE)
    version = None if stored is None else from_attribute(stored)
    if type(version) is not int or version < 1:
        found = "missing" if stored is None else f"{stored!s:.60}"
        raise FormatError(f"this is not a saved graph: {FORMAT_VERSION_ATTRIBUTE} is {found}; it must be 1 or more")
    _check_not_too_new(version)
    if [operation.name for operation in ops_of(module.body)] != [GraphOp.NAME]:
        raise FormatError(f"the module must hold one {GraphOp.NAME} and nothing else")
    graph = GraphOp(ops_of(module.body)[0])
    graph.verify_structure()
    if (count := len(graph.body.operations)) > MAX_PARTS:
        raise FormatError(f"the graph has {count} tensors and nodes; it may have up to {MAX_PARTS}")
    verify(module)
    for operation in ops_of(graph.body):
        bound = BoundOp.match(operation)
        assumed = bound and (bound.aligned or "view_of" in operation.attributes)
        if assumed if bound else not any(kind.match(operation) for kind in _SAVED_NODES):
            raise FormatError(f"passes have been run on this graph's {operation.name}; use the graph as saved")
        if bound:
            for label in (bound.name, *getattr(bound, "shape", ()), *(bound.strides or ())):
                if isinstance(label, str):
                    check_label("a name", label)


def parse_graph(text: str) -> ir.Module:
    if not isinstance(text, str):
        raise ArgumentTypeError(f"text was {type(text).__name__}; it must be a string of MLIR")
    text = text.removeprefix("\ufeff")
    with mlir_text.naming_foreign(text, "a saved graph"):
        mlir_text.check_text(text)
        if stated := _VERSION.search(text):  # before parsing, since a newer format may have a newer syntax
            _check_not_too_new(int(stated[1]))
        mlir_text.check_vocabulary(text)
        try:
            _check_module(module := parse(text))
        except (IRError, ArgumentError, UnicodeDecodeError) as error:
            raise FormatError(f"the graph is damaged: {error!s:.1000}") from None
    return module


def read_text(path: str | os.PathLike[str]) -> str:
    with user_file(path, "read") as file, file.open("rb") as stream:
        return mlir_text.read_text(stream)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    if len(data := text.encode()) > mlir_text.MAX_BYTES:
        raise FormatError(f"{path} would have {len(data)} bytes; a saved graph may have up to {mlir_text.MAX_BYTES}")
    with user_file(path, "written") as file:
        write_atomically(file, data)
