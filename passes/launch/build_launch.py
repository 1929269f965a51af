"""build-launch: turns lowered kernels into IREE executables, a host function and a launch plan.

Before:  tile.kernel { %n = tile.argument dim; %q = launch.buffer q; launch.shape(blocks(%n), bytes); ... }
After:   module attributes {attn.launch_plan = ...} {
           hal.executable.source @attncc_kernel_0 { %n = constant.load 0; %q = binding.subspan 0; ... }
           util.func @main(%q, %n) { if blocks(%n) != 0: dispatch @attncc_kernel_0 } }

A kernel that has `launch.call`s is built once, and dispatched for each of them.

A call uploads nothing, so a CUDA graph can capture it. If a kernel has more arguments than push constants (CUDA's
kernel parameters), or more buffers than bindings, one-thread set-up kernels write the surplus values and addresses
into a spill table at the end of the workspace.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import reduce
from typing import Any, TypeAlias

from iree.compiler import ir

from attncc.core.errors import ArgumentError
from attncc.dialects.core.control import results
from attncc.dialects.core.op import OP_CLASSES, Op, error_at, ops_of, walk
from attncc.dialects.core.types import BITS, itemsize, parse_type, to_attribute, type_info
from attncc.dialects.core.values import Val, apply, constant, emit
from attncc.dialects.launch import BufferOp, PrecomputedOp, ShapeOp
from attncc.dialects.launch.calls import CallOp
from attncc.dialects.tile import ArgumentOp, KernelOp
from attncc.passes.clean_up import erase_unused
from attncc.passes.gpu.codegen.memory import RawMemory
from attncc.passes.support.rewriting import backward_slice, replace
from attncc.passes.target import Target

from .plan.calls import WHOLE_WORKSPACE, CallSite, LaunchTemplate
from .plan.executable import Executable
from .plan.host import emit_host_function
from .plan.steps import Steps, Word

Written: TypeAlias = dict[str | None, bool]  # by buffer, where None is the workspace: whether it is written

_LOWERED = (ArgumentOp, BufferOp, PrecomputedOp, ShapeOp)
PLAN_ATTRIBUTE = "attn.launch_plan"
_TABLE_TYPE = "memref<?xi32, #hal.descriptor_type<storage_buffer>>"


def build_launch(module: ir.Module, target: Target) -> None:
    steps, kernels = Steps(), KernelOp.all_in(module.operation)
    faults = [fault for kernel in kernels for fault in kernel.faults]
    builders = {kernel.operation: _KernelPackager(number, kernel, target) for number, kernel in enumerate(kernels)}
    calls = _take_calls(module, builders, steps)
    needs = sorted({call.workspace_bytes for call in calls}) or [steps.add("constant", 64, 0)]
    workspace = reduce(lambda a, b: steps.add("maxui", 64, a, b), needs)
    for operation, builder in builders.items():
        with ir.InsertionPoint(operation), operation.location:
            builder.build()
        operation.erase()
    launches = [launch for call in calls for launch in call.launches(workspace)]
    if table_words := max((builder.table_words for builder in builders.values()), default=0):
        workspace = _with(steps, "muli", _with(steps, "addi", _table_start(steps, workspace), table_words), 4)
    buffers = _bindings(_merged(x for launch in launches for x in launch["bindings"] + launch["unbound"]))
    with ir.InsertionPoint(module.body):
        launches = emit_host_function(steps, buffers, launches)
    plan = {"buffers": buffers, "launches": launches, "workspace_bytes": workspace}
    plan |= {"faults": faults} if faults else {}
    attributes = module.operation.attributes
    attributes[PLAN_ATTRIBUTE] = to_attribute(plan | {"arguments": map(asdict, steps.arguments), "steps": steps.steps})
    if target.iree_device:
        attributes["hal.device.targets"] = to_attribute([ir.Attribute.parse(target.iree_device)])


def kernel_symbol(number: int) -> str:
    return f"attncc_kernel_{number}"


def _take_calls(module: ir.Module, builders: Mapping[ir.Operation, _KernelPackager], steps: Steps) -> list[CallSite]:
    """The call sites in order, with their ops erased. A kernel that no `launch.call` names is its own call site."""
    called, earlier, calls = {op.kernel for op in CallOp.all_in(module.operation)}, dict[str, _KernelPackager](), []
    for operation in ops_of(module.body):
        if builder := builders.get(operation):
            name = builder.kernel.name
            builder.kernel.require(name not in called or name not in earlier, "is called, so needs a name of its own")
            earlier[name] = builder
            if name not in called:
                calls.append(CallSite(steps, builder.template, operation))
        elif op := CallOp.match(operation):
            op.require(op.kernel in earlier, f"there is no earlier kernel {op.kernel!r}")
            calls.append(CallSite(steps, earlier[op.kernel].template, operation))
            operation.erase()
    return calls


def _with(steps: Steps, op: str, step: int, number: int) -> int:
    return steps.add(op, 64, step, steps.add("constant", 64, number))


def _table_start(steps: Steps, workspace: int) -> int:
    """The step that gives the table's place in the workspace, in 32-bit words."""
    return _with(steps, "divui", _with(steps, "addi", workspace, 3), 4)


def _merged(uses: Iterable[dict[str, Any]]) -> Written:
    written: Written = {}
    for use in uses:
        written[use["name"]] = written.get(use["name"], False) or use["written"]
    return written


def _bindings(written: Written) -> list[dict[str, Any]]:
    """In order of first use, with the workspace last."""
    return [{"name": name, "written": written[name]} for name in sorted(written, key=lambda name: name is None)]


def _take_shape(kernel: KernelOp, steps: Steps) -> dict[str, Any]:
    """Moves the kernel's `launch.shape`, and the arithmetic that only it uses, into the plan."""
    for operation in walk(kernel.operation):
        if operation.name in OP_CLASSES and not any(kind.match(operation) for kind in _LOWERED):
            raise error_at(operation, "is not lowered yet; build-launch takes one thread's program")
    shapes = [shape for operation in ops_of(kernel.body) if (shape := ShapeOp.match(operation))]
    kernel.require(len(shapes) == len(ShapeOp.all_in(kernel.body)) == 1, "needs one launch.shape, at its top level")
    shape, known = shapes[0], dict[Val, int]()
    size = {name: getattr(shape, name) for name in ("threads", "subgroup", "shared_bytes")}
    size |= {"blocks": steps.record(shape.blocks, known), "workspace": steps.record(shape.workspace_bytes, known)}
    size["shared_bytes"] = max(shape.shared_bytes, _allocated_shared_bytes(kernel))
    given = shape.operation.attributes
    size["attributes"] = {name: given["function_attributes"][name] for name in shape.function_attributes}
    needed = backward_slice(kernel.body, [shape.blocks, shape.workspace_bytes])
    shape.operation.erase()
    for operation in reversed(needed):
        if not any(x.users for x in results(operation)):
            operation.erase()
    for argument in ArgumentOp.all_in(kernel.body):
        if not argument.result.users:
            argument.operation.erase()
    return size


def _take_arguments(kernel: KernelOp, steps: Steps) -> list[tuple[Op, list[Word]]]:
    """The ops whose values the launch passes, with their words. Arithmetic that moves to the host is erased."""
    known = dict[Val, int]()
    words = {op.result: steps.words(steps.record(op.source, known)) for op in PrecomputedOp.all_in(kernel.body)}
    for x in words:
        assert x.owner is not None
        with ir.InsertionPoint(x.owner), x.owner.location:
            x.owner.operands[0] = constant(0, x.element).value
    if words:
        erase_unused(kernel.body)
    arguments: list[tuple[Op, list[Word]]] = [
        (op, steps.words(steps.argument(op))) for op in ArgumentOp.all_in(kernel.body)
    ]
    return arguments + [(op, words[op.result]) for op in PrecomputedOp.all_in(kernel.body)]


def _allocated_shared_bytes(kernel: KernelOp) -> int:
    """IREE turns these allocations into dynamic shared memory, so a direct launch must ask for at least as much."""
    total = 0
    for operation in walk(kernel.operation):
        if operation.name == "memref.alloc" and "address_space<workgroup>" in str(type := operation.result.type):
            element = type_info(type.element_type)
            width = itemsize(element.element) * math.prod(element.shape)
            alignment = operation.attributes["alignment"].value if "alignment" in operation.attributes else width
            total += -total % alignment + width * math.prod(type.shape)
    return total


class _KernelPackager:
    """Builds one kernel's executables, and its launch template, which has `Steps` of its own."""

    def __init__(self, number: int, kernel: KernelOp, target: Target) -> None:
        self.number, self.kernel, self.target, self.steps = number, kernel, target, Steps()
        self.size = _take_shape(kernel, self.steps)
        self.launches: list[dict[str, Any]] = []
        self.template = LaunchTemplate(self.steps, self.size["blocks"], self.size["workspace"], self.launches)
        self.table_words = 0

    def table_start(self) -> int:
        return _table_start(self.steps, self.steps.supplied(WHOLE_WORKSPACE))

    def build(self) -> None:
        number, kernel, size, steps, target = self.number, self.kernel, self.size, self.steps, self.target
        arguments = _take_arguments(kernel, steps)
        pushed, surplus = list(dict.fromkeys(word for _, words in arguments for word in words)), list[Word]()
        buffers, unbound = BufferOp.all_in(kernel.body), Written()
        bound = _merged({"name": buffer.name, "written": buffer.written} for buffer in buffers)
        if len(pushed) > target.max_constants or len(bound) > target.max_bindings:
            room = target.max_constants - 2
            pushed, surplus = steps.words(self.table_start()) + pushed[:room], pushed[room:]
            bound, unbound = _split_bindings({None: False} | bound, target)
            self._add_setups(number, surplus, list(unbound), size)
        launch = {"symbol": kernel_symbol(number), "bindings": _bindings(bound), "constants": pushed}
        launch |= {name: size[name] for name in ("blocks", "threads", "subgroup", "shared_bytes")}
        self.launches.append(launch | {"unbound": _bindings(unbound)})
        executable = Executable(launch, size["attributes"], target)
        end = ops_of(executable.body)[0]
        for operation in ops_of(kernel.body):
            operation.move_before(end)

        def from_table(position: int) -> Val:
            return emit("memref.load", _table_entry(executable, position), [parse_type("i32")])[0]

        def load(word: Word) -> Val:
            return executable.push_constant(pushed.index(word)) if word in pushed else from_table(surplus.index(word))

        for op, words in arguments:
            with ir.InsertionPoint(op.operation), op.operation.location:
                value = _join([load(word) for word in words], op.result.element)
            replace(op.operation, [value])
        for buffer in buffers:
            with ir.InsertionPoint(buffer.operation), buffer.operation.location:
                if buffer.name in bound:
                    replace(buffer.operation, [executable.buffer(buffer.name, buffer.result.type)])
                else:
                    position = len(surplus) + 2 * list(unbound).index(buffer.name)
                    _reach_by_address(buffer, _join([from_table(position), from_table(position + 1)], "i64"), target)

    def _add_setups(self, number: int, words: list[Word], names: list[str | None], size: dict[str, Any]) -> None:
        """Adds kernels to fill the spill table: `words`, then two words an address. They run only if it is read."""
        self.table_words = len(words) + 2 * len(names)
        room, bindings = self.target.max_constants - 2, self.target.max_bindings - 1
        for part in range(max(-(-len(words) // room), -(-len(names) // bindings))):
            own_words, own_names = words[part * room :][:room], names[part * bindings :][:bindings]
            launch = {
                "symbol": f"attncc_setup_{number}_{part}",
                "bindings": _bindings(dict.fromkeys(own_names, False) | {None: True}),
                "constants": [*self.steps.words(self.table_start()), *own_words],
                "blocks": self.steps.add("minui", 32, size["blocks"], self.steps.add("constant", 32, 1)),
                "threads": 1,
                "subgroup": None,
                "shared_bytes": 0,
                "unbound": [],
            }
            self.launches.append(launch)
            executable = Executable(launch, {}, self.target)
            with ir.InsertionPoint.at_block_begin(executable.body):
                table, start = _table_entry(executable, 0)
                entries = {part * room + n: executable.push_constant(2 + n) for n in range(len(own_words))}
                for n, name in enumerate(own_names, part * bindings):
                    address = RawMemory.of(executable.buffer(name, parse_type(_TABLE_TYPE)), "i64").base
                    entries |= {len(words) + 2 * n + half: (address >> 32 * half).to("i32") for half in (0, 1)}
                for position, word in entries.items():
                    emit("memref.store", [word, table, start + position])


def _split_bindings(written: Written, target: Target) -> tuple[Written, Written]:
    """The buffers that a kernel binds, and those that it reaches by address. The workspace comes first in `written`."""
    if len(written) > target.max_bindings and not target.has_addresses:
        names = ", ".join("the workspace" if name is None else name for name in written)
        raise ArgumentError(
            f"one kernel uses {len(written)} buffers ({names}); {target.name} binds at most {target.max_bindings}. "
            "Stack some of the captured tensors into one"
        )
    uses = list(written.items())
    return dict(uses[: target.max_bindings]), dict(uses[target.max_bindings :])


def _reach_by_address(buffer: BufferOp, address: Val, target: Target) -> None:
    """Replaces an unbound buffer. GPU code only takes its address; other uses get an LLVM memref descriptor."""
    for user in buffer.result.users:
        if user.name == "memref.extract_aligned_pointer_as_index":
            replace(user, [address.to("index")])
    if not buffer.result.users:
        buffer.operation.erase()
        return
    (pointer,) = emit("llvm.inttoptr", [address], [parse_type("!llvm.ptr")])
    type = parse_type("!llvm.struct<(ptr, ptr, i64, array<1 x i64>, array<1 x i64>)>")
    offset, length, stride = (constant(number, "i64") for number in (0, target.max_buffer_bytes, 1))
    (descriptor,) = emit("llvm.mlir.poison", [], [type])
    for *position, field in ((0, pointer), (1, pointer), (2, offset), (3, 0, length), (4, 0, stride)):
        (descriptor,) = emit(
            "llvm.insertvalue", [descriptor, field], [type], position=ir.DenseI64ArrayAttr.get(position)
        )
    replace(buffer.operation, emit("builtin.unrealized_conversion_cast", [descriptor], [buffer.result.type]))


def _table_entry(executable: Executable, position: int) -> list[Val]:
    """The table's memref and an index into it. The first two push constants say where the table starts."""
    start = _join([executable.push_constant(0), executable.push_constant(1)], "i64")
    return [executable.buffer(None, parse_type(_TABLE_TYPE)), start.to("index") + position]


def _join(words: Sequence[Val], element: str) -> Val:
    """The value of type `element` whose bits are in `words`, low word first."""
    if len(words) == 1:
        return words[0].to(f"i{BITS[element]}").bitcast(element)
    low, high = (apply("arith.extui", word, element="i64") for word in words)
    return (low | high << 32).bitcast(element)
