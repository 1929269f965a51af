"""Gathers `attncc explain`'s facts from the IR of each level."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from attncc.compiler import pipeline
from attncc.compiler.builder import Builder
from attncc.compiler.specialisation import assume
from attncc.core.variant import Variant
from attncc.dialects import tile
from attncc.dialects.core.types import ir_context, itemsize
from attncc.dialects.cpu.scratch import ScratchOp, size_in_bytes
from attncc.dialects.flash import FlashBackwardOp, FlashOp
from attncc.dialects.gpu.scheduled import PipelineOp
from attncc.dialects.graph import GraphOp, shape_of
from attncc.dialects.graph.nodes import MatmulOp
from attncc.passes.cpu.codegen.isa import CpuTarget
from attncc.passes.launch.build_launch import kernel_symbol
from attncc.passes.support.hooks import greatest_sizes
from attncc.passes.target import Tiling
from attncc.passes.tiling.flash.policy import choose_tilings
from attncc.runtime.plan import Launch
from attncc.runtime.process import process_lock

from .registers import registers_of
from .roofline import least_bytes, roofline
from .tiles import TileCounts, count_tiles, size_of

Facts = dict[str, str]


class Work(NamedTuple):
    """Each attention node's key tiles, or why they are not counted; and the operations and bytes of the graph."""

    tiles: list[TileCounts | str]
    operations: int
    moved: int


def _kib(size: int) -> str:
    return f"{size / 1024:.4g} KiB"


def _variant_facts(builder: Builder, variant: Variant) -> Facts:
    facts = {"variant": variant.name}
    if variant.bounds:
        facts["serves"] = ", ".join(f"{name} from {low} to {high}" for name, low, high in variant.bounds)
    if variant.aligned:
        facts["dense, aligned"] = ", ".join(variant.aligned)
    if variant.views:
        facts["views"] = ", ".join(f"{view} of {base}" for view, base in variant.views)
    if others := [other.name for other in builder.variants if other != variant]:
        facts["other variants"] = ", ".join(others)
    return facts


def _tile_facts(kernel: tile.KernelOp) -> Facts:
    tiling, operand = Tiling(**kernel.tiling), tile.MatmulBase.all_in(kernel.body)[0].rhs.element
    rows, columns = ("keys", "queries") if tiling.dkdv else ("queries", "keys")
    if kernel.name.startswith("matmul"):
        rows, columns = "rows", "terms"
    choices = {"pack GQA": tiling.pack_gqa, "split-KV": tiling.split_kv, "block-sparse": tiling.block_sparse}
    choices |= {"work list": tiling.work_list}
    notes = "".join(f", {choice}" for choice, made in choices.items() if made)
    return {"tile": f"{tiling.block_m} {rows} x {tiling.block_n} {columns}, multiplied as {operand}{notes}"}


def _cpu_facts(kernel: tile.KernelOp, target: CpuTarget) -> Facts:
    isa, buffers = target.isa, [op.result for op in ScratchOp.all_in(kernel.body)]
    return {
        "schedule": f"{target.schedule.value}; the cores share out the blocks of rows",
        "registers": f"{isa.name}; a matmul holds {isa.panel_vectors} x {isa.block_columns} vectors of sums",
        "scratch": f"{_kib(sum(map(size_in_bytes, buffers)))} a core, in {len(buffers)} buffers",
    }


def _gpu_facts(kernel: tile.KernelOp, launch: Launch) -> Facts:
    def describe(op: PipelineOp) -> str:
        (stages, rows, columns), element = op.result.shape, op.result.element
        size = _kib(stages * rows * columns * itemsize(element))
        name = getattr(tile.storage_behind(op.tensor), "name", None) or "workspace"
        return f"{name}: {stages} of {rows} x {columns} {element}, {size}"

    computing = Tiling(**kernel.tiling).warps * (launch.subgroup or 1)
    return {
        "schedule": f"{kernel.schedule}; {launch.threads} threads a block, of which {computing} compute",
        "pipelines": "\n".join(map(describe, PipelineOp.all_in(kernel.body))) or "none",
        "shared memory": f"{_kib(launch.shared_bytes)} a block",
    }


def _describe_counts(counts: TileCounts | str) -> str:
    if isinstance(counts, str):
        return f"not counted: {counts}"
    total = max(counts.skipped + counts.partial + counts.full, 1)
    kinds = {"skipped": counts.skipped, "partial": counts.partial, "full": counts.full}
    return ", ".join(f"{count:,} {kind} ({count / total:.0%})" for kind, count in kinds.items())


def _operations_per_score(flash: FlashOp) -> int:
    """FLOPs of the matmuls that the results need, without any that a kernel repeats."""
    d_qk, d_v, outputs = flash.q.shape[-1], flash.v.shape[-1], set(flash.outputs)
    if isinstance(flash, FlashBackwardOp):
        return 2 * (d_qk * (1 + len(outputs & {"dq", "dk"})) + d_v * (("dv" in outputs) + bool(outputs - {"dv"})))
    return 2 * (d_qk + d_v * bool(outputs & {"o", "amax_o"}))


def _work(builder: Builder, variant: Variant, dims: Mapping[str, int]) -> Work:
    module = pipeline.lower(builder.graph_text, builder.target, variant, "graph")
    assume(GraphOp.all_in(module.operation)[0], variant)
    passes = pipeline.LEVELS["tile"]
    pipeline.run_passes(module, passes[: passes.index("tile-flash")], builder.target)
    counted, operations = [], 0
    for product in MatmulOp.all_in(module.operation):
        sizes = (*shape_of(product.result), shape_of(product.a)[-1])
        operations += 2 * math.prod(size_of(size, dims) for size in sizes)
    for flash in (node for node in FlashOp.all_in(module.operation) if node.results):
        tiling = choose_tilings(flash, builder.target, *greatest_sizes(flash)[2:])[0]
        counted.append(counts := count_tiles(flash, tiling, dims))
        scores = math.prod(size_of(x, dims) for x in flash.score_shape) if isinstance(counts, str) else counts.scores
        operations += scores * _operations_per_score(flash)
    return Work(counted, operations, least_bytes(builder.signature, dims))


def work_of(builder: Builder, variant: Variant, dims: Mapping[str, int]) -> Work | str:
    """The work, or a message that says which dimensions are missing."""
    if missing := [f"--dim {name}=SIZE" for name in builder.signature.dims if name not in dims]:
        return f"give {' '.join(missing)}"
    with process_lock(ir_context), ir_context():
        return _work(builder, variant, dims)


def explain(builder: Builder, variant: Variant, dims: Mapping[str, int]) -> dict[str, Facts]:
    """Facts by heading. Those about the amount of work need every symbolic dimension in `dims`."""
    target = builder.target
    launches = {x.symbol: x for x in builder.plan(variant).launches}
    registers = {} if isinstance(target, CpuTarget) else registers_of(builder, variant)
    sections, others = {target.name: _variant_facts(builder, variant)}, []
    with process_lock(ir_context), ir_context():
        module = pipeline.lower(builder.graph_text, target, variant, "scheduled")
        kernels = {kernel_symbol(n): x for n, x in enumerate(tile.KernelOp.all_in(module.operation))}
        for kernel, launch in ((x, launches[symbol]) for symbol, x in kernels.items() if symbol in launches):
            if not tile.MatmulBase.all_in(kernel.body):
                others.append(kernel.name)
            elif isinstance(target, CpuTarget):
                sections[f"kernel {kernel.name}"] = _tile_facts(kernel) | _cpu_facts(kernel, target)
            else:
                own = _gpu_facts(kernel, launch) | registers.get(launch.symbol, {})
                sections[f"kernel {kernel.name}"] = _tile_facts(kernel) | own
    if others:
        sections["kernels without matmuls"] = {"in order": ", ".join(others)}
    if isinstance(work := work_of(builder, variant, dims), str):
        return sections | {"work": {"key tiles": _describe_counts(work), "floor": f"unknown: {work}"}}
    exact = not any(isinstance(counts, str) for counts in work.tiles)
    key_tiles = {"key tiles": "\n".join(map(_describe_counts, work.tiles))} if work.tiles else {}
    return sections | {"work": key_tiles | roofline(target.name, work.operations, work.moved, exact)}
