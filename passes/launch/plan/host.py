"""The host function, in IREE's `stream` dialect with explicit memory, so that no IREE pass can add a copy.

IREE's compiler takes such a module with `--compile-from=stream`.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby
from typing import Any, TypeAlias

from iree.compiler import ir

from attncc.dialects.core.control import arguments, when
from attncc.dialects.core.types import parse_type, tensor_type, to_attribute
from attncc.dialects.core.values import Val, apply, constant, emit
from attncc.runtime.binary import INTERRUPT_SETTER

from .steps import INTERRUPT_STEP, Steps

Memory: TypeAlias = Mapping[str | None, tuple[Val, Val]]  # by buffer: its resource and its length

_READ, _READ_WRITE = 1, 3  # stream's resource access bits
_INTERRUPT = "interrupt"


def segments(*sizes: int) -> ir.Attribute:
    return ir.DenseI32ArrayAttr.get(list(sizes))


def emit_host_function(
    steps: Steps, buffers: Sequence[dict[str, Any]], launches: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """`@main(buffers..., arguments...)` runs the launches in order, and returns the tensors that it has written.

    Returns the launches that a call can make. The others are dropped here, and IREE then drops their executables.
    """
    buffer_type = parse_type("!hal.buffer")
    types = [buffer_type] * len(buffers) + [parse_type(f"i{argument.bits}") for argument in steps.arguments]
    outputs = [n for n, buffer in enumerate(buffers) if buffer["written"] and buffer["name"] is not None]
    if INTERRUPT_STEP in steps.steps:
        _emit_interrupt_setter()
    with ir.InsertionPoint(block := _public_function("main", types, [buffer_type] * len(outputs))):
        given = arguments(block)
        memory = {buffer["name"]: _import(x) for buffer, x in zip(buffers, given, strict=False)}
        values = steps.emit(given[len(buffers) :], _interrupt_address)
        # A kernel has no bindings when everything that it would accumulate is known to be 0.
        launches = [launch for launch in launches if launch["bindings"] and values[launch["blocks"]].constant != 0]
        # An empty grid is an error on GPUs, and a command buffer cannot branch. So one buffer holds all the launches
        # if no grid is empty, which saves waits. Otherwise each run of equal grids is submitted under its own test.
        groups = [(blocks, list(group)) for blocks, group in groupby(launches, operator.itemgetter("blocks"))]
        runs = {blocks: values[blocks].ne(0) for blocks in dict(groups)}
        all_run = reduce(operator.and_, runs.values(), constant(bool(runs), "i1"))
        if all_run.constant != 0:
            with when(all_run):
                _submit(launches, values, memory)
        for blocks, group in groups:
            if len(groups) > 1 and all_run.constant is None:
                with when(runs[blocks] & ~all_run):
                    _submit(group, values, memory)
        emit("util.return", [given[n] for n in outputs])
    return launches


def _public_function(name: str, takes: Sequence[ir.Type], gives: Sequence[ir.Type]) -> ir.Block:
    attributes = {
        "sym_name": to_attribute(name),
        "sym_visibility": to_attribute("public"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(list(takes), list(gives))),
    }
    return ir.Operation.create("util.func", attributes=attributes, regions=1).regions[0].blocks.append(*takes)


def _emit_interrupt_setter() -> None:
    """The Ctrl-C flag's address is a global, initially 0, so that `@main` needs no argument for it."""
    state = {"type": ir.TypeAttr.get(type := parse_type("i64")), "is_mutable": ir.UnitAttr.get(), "initial_value": 0}
    attributes = {"sym_name": _INTERRUPT, "sym_visibility": "private", **state}
    ir.Operation.create("util.global", attributes={name: to_attribute(x) for name, x in attributes.items()})
    with ir.InsertionPoint(block := _public_function(INTERRUPT_SETTER, [type], [])):
        emit("util.global.store", arguments(block), **{"global": ir.FlatSymbolRefAttr.get(_INTERRUPT)})
        emit("util.return")


def _interrupt_address() -> Val:
    return emit("util.global.load", [], [parse_type("i64")], **{"global": ir.FlatSymbolRefAttr.get(_INTERRUPT)})[0]


def _import(buffer: Val) -> tuple[Val, Val]:
    """A `!hal.buffer` as a stream resource, and its length."""
    (length,) = emit("hal.buffer.length", [buffer], [parse_type("index")])
    encoding, type = ir.TypeAttr.get(tensor_type([-1], "i8")), parse_type("!stream.resource<external>")
    return emit("stream.tensor.import", [buffer, length, length], [type], result_encoding=encoding)[0], length


def _submit(launches: Sequence[dict[str, Any]], values: Sequence[Val], memory: Memory) -> None:
    """Runs kernels from one command buffer, where IREE puts a barrier after each, and waits for the last."""
    names = list(dict.fromkeys(binding["name"] for launch in launches for binding in launch["bindings"]))
    resources, lengths = zip(*(memory[name] for name in names), strict=True)
    zero, numbers = constant(0, "index"), [_grid_and_constants(launch, values) for launch in launches]
    attributes = {"once": ir.UnitAttr.get(), "operandSegmentSizes": segments(len(names), len(names), 0)}
    inputs = [x.value for x in (*resources, *lengths)]
    execute = ir.Operation.create("stream.cmd.execute", [parse_type("!stream.timepoint")], inputs, attributes, None, 1)
    block = execute.regions[0].blocks.append(*(x.type for x in resources))
    inside = dict(zip(names, arguments(block), strict=True))
    with ir.InsertionPoint(block):
        for launch, leading in zip(launches, numbers, strict=True):
            bound, count = [binding["name"] for binding in launch["bindings"]], len(launch["bindings"])
            sizes = [memory[name][1] for name in bound]
            accesses = [_READ_WRITE if binding["written"] else _READ for binding in launch["bindings"]]
            emit(
                "stream.cmd.dispatch",
                [*leading, *(inside[name] for name in bound), *sizes, *[zero] * count, *sizes],
                entry_points=[ir.SymbolRefAttr.get([launch["symbol"]] * 2)],
                resource_accesses=[ir.IntegerAttr.get(parse_type("i32"), access) for access in accesses],
                operandSegmentSizes=segments(1, len(leading) - 1, count, count, count, count),
            )
        emit("stream.yield")
    (fence,) = emit("stream.timepoint.export", [Val(execute.result)], [parse_type("!hal.fence")])
    (status,) = emit("hal.fence.await", [constant(-1), fence], [parse_type("i32")], flags=0)  # -1: no time limit
    symbols = dict.fromkeys(launch["symbol"] for launch in launches)
    emit("util.status.check_ok", [status], message=f"{' or '.join(symbols)} failed")


def _grid_and_constants(launch: dict[str, Any], values: Sequence[Val]) -> list[Val]:
    grid = apply("arith.index_castui", values[launch["blocks"]], element="index")
    return [grid, *((values[step] >> 32 * word).to("i32") for step, word in launch["constants"])]
