"""share-kernels: kernels that differ only in where their tensors lie become one, which is compiled once.

Before:  kernel a { tensor(offset 0); tensor "w0"; ... }    kernel b { tensor(offset 512); tensor "w1"; ... }
After:   kernel a { tensor(parameter 0); tensor "w0"; ... }    call a(0)    call a(512) with "w1" for "w0"

A kernel without a duplicate is left as it is.
"""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, results
from attncc.dialects.core.op import attributes_of, blocks_of, ops_of
from attncc.dialects.core.values import Val
from attncc.dialects.launch.calls import OF_A_TENSOR, CallOp, LaunchArgumentOp, ParametersOp
from attncc.dialects.tile import ArgumentOp, KernelOp, TensorOp, WorkspaceOp
from attncc.passes.clean_up import erase_unused
from attncc.passes.support.rewriting import Copier, backward_slice, is_pure
from attncc.passes.target import Target

T = TypeVar("T")


def share_kernels(module: ir.Module, target: Target) -> None:
    called = {call.kernel for call in CallOp.all_in(module.operation)}
    kernels = [kernel for kernel in KernelOp.all_in(module.operation) if kernel.name not in called]
    for alike in _repeated(kernels, lambda kernel: kernel.name.rstrip(string.digits)):
        for copies in _repeated(map(_Fingerprint, alike), lambda fingerprint: tuple(fingerprint.parts)):
            _share(copies)


def _repeated(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return [group for group in groups.values() if len(group) > 1]


class _Fingerprint:
    """A kernel's ops as hashable `parts`, with values, tensors and workspace offsets numbered by first use.

    A pure op in the prologue counts only once something else needs it, so those that compute offsets do not.
    """

    def __init__(self, kernel: KernelOp) -> None:
        self.kernel = kernel
        self.parts: list[Hashable] = [x for x in attributes_of(kernel.operation).items() if x[0] != "name"]
        self.tensors: dict[str, int] = {}
        self.offsets: dict[Val, int] = {}
        self.offset_users: list[ir.Operation] = []  # each has an offset as its first operand
        self._values: dict[Val, int] = {}
        for operation in ops_of(kernel.body):
            if not is_pure(operation):
                self._add(operation)

    def _number(self, x: Val) -> int:
        if x not in self._values:
            assert x.owner is not None
            self._add(x.owner)
        return self._values[x]

    def _add(self, operation: ir.Operation) -> None:
        inputs, attributes = operands(operation), dict[str, Hashable](attributes_of(operation))
        tensor, argument, offset = TensorOp.match(operation), ArgumentOp.match(operation), None
        if WorkspaceOp.match(operation) or (tensor and tensor.name is None):
            offset = self.offsets.setdefault(inputs.pop(0), len(self.offsets))
            self.offset_users.append(operation)
        elif name := tensor.name if tensor else argument.name if argument and argument.kind in OF_A_TENSOR else None:
            attributes["name"] = self.tensors.setdefault(name, len(self.tensors))
        self.parts.append((operation.name, offset, tuple(map(self._number, inputs)), tuple(attributes.items())))
        for block in blocks_of(operation):
            self._define(arguments(block))
            for inner in ops_of(block):
                self._add(inner)
            self.parts.append(None)
        self._define(results(operation))

    def _define(self, values: list[Val]) -> None:
        self.parts.append(tuple(x.type for x in values))
        for x in values:
            self._values[x] = len(self._values)


def _share(copies: list[_Fingerprint]) -> None:
    first = copies[0]
    for copy in copies:
        before = copy.kernel.operation
        with ir.InsertionPoint.after(before), before.location:
            call = CallOp.create(kernel=first.kernel.name, replaced=list(first.tensors), tensors=list(copy.tensors))
            with ir.InsertionPoint(call.add_block("body")):
                (copier := Copier()).copy(backward_slice(copy.kernel.body, copy.offsets))
                ParametersOp.create(copier.each(copy.offsets))
        if copy is not first:
            before.erase()
    with ir.InsertionPoint.at_block_begin(first.kernel.body), first.kernel.operation.location:
        parameters = {x: LaunchArgumentOp.build("parameter", "i64", str(n)) for x, n in first.offsets.items()}
    for operation in first.offset_users:
        operation.operands[0] = parameters[Val(operation.operands[0])].value
    erase_unused(first.kernel.body)
