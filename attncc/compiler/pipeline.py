"""The pass pipeline: one table of levels, each with the passes that reach it. `attncc compile --emit` prints one."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from iree.compiler import ir

from attncc.core.errors import ArgumentError
from attncc.core.variant import Variant
from attncc.dialects.core.types import ir_context
from attncc.dialects.graph import GraphOp
from attncc.dialects.module import parse, verify
from attncc.passes.clean_up import clean_up
from attncc.passes.cpu.assign_scratch import assign_scratch
from attncc.passes.cpu.codegen.isa import ScratchError
from attncc.passes.cpu.expand_maths import expand_maths
from attncc.passes.cpu.vectorize import vectorize
from attncc.passes.gpu.allocate_pipelines import allocate_pipelines
from attncc.passes.gpu.assign_layouts import assign_layouts
from attncc.passes.gpu.distribute import distribute
from attncc.passes.gpu.pipeline_copies import pipeline_copies
from attncc.passes.gpu.pipeline_matmuls import pipeline_matmuls
from attncc.passes.gpu.share_scores import share_scores
from attncc.passes.gpu.specialise_warps import specialise_warps
from attncc.passes.graph.bound_masks import bound_masks
from attncc.passes.graph.differentiate_scores import differentiate_scores
from attncc.passes.graph.fuse_attention import fuse_attention
from attncc.passes.graph.keep_precision import keep_precision
from attncc.passes.graph.narrow_types import narrow_types
from attncc.passes.graph.options_into_regions import options_into_regions
from attncc.passes.graph.simplify_scores import simplify_scores
from attncc.passes.launch.build_launch import build_launch
from attncc.passes.launch.precompute_scalars import precompute_scalars
from attncc.passes.target import Target
from attncc.passes.tiling.reroll_loops import reroll_loops
from attncc.passes.tiling.share_kernels import share_kernels
from attncc.passes.tiling.tile_flash import tile_flash

from .specialisation import assume, enumerate_variants

Pass = Callable[[ir.Module, Target], None]
OnLevel = Callable[[str, ir.Module], None] | None

# Every target runs every pass. A pass that does not apply to the target leaves the module unchanged.
_LEVELS: dict[str, tuple[Pass, ...]] = {
    "graph": (),
    "tile": (
        fuse_attention,
        options_into_regions,
        clean_up,
        keep_precision,
        bound_masks,
        simplify_scores,
        clean_up,
        differentiate_scores,
        clean_up,
        narrow_types,
        tile_flash,
        clean_up,
        reroll_loops,
    ),
    "scheduled": (
        share_kernels,
        assign_scratch,
        assign_layouts,
        allocate_pipelines,
        pipeline_copies,
        pipeline_matmuls,
        specialise_warps,
        share_scores,
    ),
    "kernel": (vectorize, distribute, expand_maths, precompute_scalars, build_launch),
}


def _name(run: Pass) -> str:
    return run.__name__.replace("_", "-")


LEVELS = {level: tuple(map(_name, passes)) for level, passes in _LEVELS.items()}
PASSES = {_name(run): run for passes in _LEVELS.values() for run in passes}


def run_passes(module: ir.Module, names: Iterable[str], target: Target) -> None:
    """Verifies after each pass. Call it inside `ir_context()`."""
    for name in names:
        if name not in PASSES:
            raise ArgumentError(f"there is no pass {name!r}; the passes are {', '.join(PASSES)}")
        PASSES[name](module, target)
        verify(module)


def _parse_graph(graph_text: str) -> tuple[ir.Module, GraphOp]:
    module = parse(graph_text)
    verify(module)
    (graph,) = GraphOp.all_in(module.operation)
    return module, graph


def variants_of(graph_text: str, target: Target) -> list[Variant]:
    """Variants that cover every call that the graph allows. A call takes the first whose assumptions hold."""
    with ir_context():
        module, graph = _parse_graph(graph_text)
        run_passes(module, LEVELS["tile"][: LEVELS["tile"].index("narrow-types")], target)  # tilings depend on hooks
        return enumerate_variants(graph, target)


def lower(graph_text: str, target: Target, variant: Variant, level: str, on_level: OnLevel = None) -> ir.Module:
    """The graph lowered to `level`. `on_level` sees each level on the way. Call it inside `ir_context()`."""
    module, graph = _parse_graph(graph_text)
    for reached, names in LEVELS.items():
        try:
            run_passes(module, names, target)
        except ScratchError as error:  # a mod's live tiles are known only after scratch assignment, so retry smaller
            if error.smaller is None:
                raise
            return lower(graph_text, error.smaller, variant, level, on_level)
        if on_level:
            on_level(reached, module)
        if reached == level:
            break
        if reached == "graph":
            assume(graph, variant)
    return module
