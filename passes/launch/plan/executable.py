"""Wraps one kernel as a `hal.executable.source`, which IREE compiles without its own codegen pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from iree.compiler import ir

from attncc.dialects.core.control import arguments
from attncc.dialects.core.types import parse_type, to_attribute
from attncc.dialects.core.values import Val, constant, emit
from attncc.passes.target import Target

from .host import segments

BASE_ALIGNMENT = 16  # the runtime rounds each buffer's start down to this, and passes the rest as the offset


def _index(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(parse_type("index"), number)


def _block_of(name: str, regions: int = 1, types: tuple[ir.Type, ...] = (), **attributes: Any) -> ir.Block:
    converted = {key: to_attribute(value) for key, value in attributes.items()}
    return ir.Operation.create(name, attributes=converted, regions=regions).regions[0].blocks.append(*types)


class Executable:
    """Built at the insertion point from a launch of the plan. The kernel's ops go into `body`, before its return."""

    def __init__(self, launch: Mapping[str, Any], function_attributes: Mapping[str, Any], target: Target) -> None:
        self.launch, self.target = launch, target
        bindings = ", ".join(
            f"#hal.pipeline.binding<storage_buffer{'' if binding['written'] else ', ReadOnly'}>"
            for binding in launch["bindings"]
        )
        self.layout = ir.Attribute.parse(
            f"#hal.pipeline.layout<constants = {len(launch['constants'])}, bindings = [{bindings}]>"
        )
        subgroup = f" subgroup_size = {launch['subgroup']}" if launch["subgroup"] and target.pins_subgroup else ""
        translation = ir.Attribute.parse(
            "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline "
            f"workgroup_size = [{launch['threads']}, 1, 1]{subgroup}>"
        )
        symbol, nothing = launch["symbol"], ir.TypeAttr.get(ir.FunctionType.get([], []))
        with ir.InsertionPoint(_block_of("hal.executable.source", sym_name=symbol, sym_visibility="private")):
            self._export()
            with ir.InsertionPoint(_block_of("builtin.module")):
                attributes = {"sym_name": symbol, "function_type": nothing, "translation_info": translation}
                self.body = _block_of("func.func", **function_attributes, **attributes)
            emit("hal.executable.source_end")
        with ir.InsertionPoint(self.body):
            emit("func.return")

    def _export(self) -> None:
        types = (parse_type("!hal.device"), parse_type("index"))
        attributes = {"sym_name": self.launch["symbol"], "sym_visibility": "public", "ordinal": _index(0)}
        count = _block_of("hal.executable.export", 2, types, layout=self.layout, **attributes)
        with ir.InsertionPoint(count):
            one = constant(1, "index")
            emit("hal.return", [arguments(count)[1], one, one])

    def push_constant(self, ordinal: int) -> Val:
        type = parse_type("i32")
        return emit("hal.interface.constant.load", [], [type], layout=self.layout, ordinal=_index(ordinal))[0]

    def buffer(self, name: str | None, type: ir.Type) -> Val:
        """The binding of tensor `name` as a flat memref of `type`. The kernel is not told its length."""
        number, binding = next((n, x) for n, x in enumerate(self.launch["bindings"]) if x["name"] == name)
        flags = {} if binding["written"] else {"descriptor_flags": ir.IntegerAttr.get(parse_type("i32"), 1)}
        return emit(
            "hal.interface.binding.subspan",
            [constant(self.target.max_buffer_bytes, "index")],
            [type],
            layout=self.layout,
            binding=_index(number),
            alignment=_index(BASE_ALIGNMENT),
            operandSegmentSizes=segments(0, 1),
            **flags,
        )[0]
