"""Instantiates a kernel's launches for each call site, with that site's tensors and parameters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from attncc.core.errors import IRError
from attncc.dialects.core.control import results
from attncc.dialects.core.op import ops_of, place
from attncc.dialects.core.values import Val
from attncc.dialects.launch.calls import OF_A_TENSOR, CallOp
from attncc.runtime.plan import Argument

from .steps import INTERRUPT_STEP, Steps

WHOLE_WORKSPACE = Argument("workspace", 64)  # the most bytes that any kernel needs


@dataclass(frozen=True)
class LaunchTemplate:
    """A kernel's launches, in its own tensor names. `blocks`, `workspace_bytes` and `launches` index `steps`."""

    steps: Steps
    blocks: int
    workspace_bytes: int
    launches: list[dict[str, Any]]


class CallSite:
    """`operation` is a `launch.call`, or a kernel that has none. `steps` are the plan's."""

    def __init__(self, steps: Steps, template: LaunchTemplate, operation: ir.Operation) -> None:
        self._steps, self._template, self._place = steps, template, place(operation.location)
        self._names: dict[str | None, str] = {}
        self._known: dict[Argument, int] = {}
        if call := CallOp.match(operation):
            self._names = dict(zip(call.replaced, call.tensors, strict=True))
            recorded: dict[Val, int] = {}
            for inner in ops_of(call.body):  # in order, so that a long sum does not recurse
                for x in results(inner):
                    steps.record(x, recorded)
            self._known = {Argument("parameter", 64, str(n)): recorded[x] for n, x in enumerate(call.parameters)}
        self._import = steps.importer(template.steps, self._supply)
        self._import(template.blocks)
        self.workspace_bytes = self._import(template.workspace_bytes)

    def _supply(self, argument: Argument) -> int:
        if argument in self._known:
            return self._known[argument]
        if argument.kind == "parameter":
            raise IRError(f"{self._place}the kernel needs a launch.call that gives its parameter {argument.name}")
        if argument.kind == "interrupt":
            return self._steps.add(*INTERRUPT_STEP)
        if argument.kind in OF_A_TENSOR:
            argument = replace(argument, name=self._names.get(argument.name, argument.name))
        return self._steps.supplied(argument)

    def launches(self, whole_workspace: int) -> list[dict[str, Any]]:
        self._known[WHOLE_WORKSPACE] = whole_workspace
        return [self._launch(launch) for launch in self._template.launches]

    def _launch(self, launch: dict[str, Any]) -> dict[str, Any]:
        buffers = {
            key: [x | {"name": self._names.get(x["name"], x["name"])} for x in launch[key]]
            for key in ("bindings", "unbound")
        }
        constants = [(self._import(step), word) for step, word in launch["constants"]]
        return launch | buffers | {"blocks": self._import(launch["blocks"]), "constants": constants}
