"""Lists a graph's variants, one for each class of shape and alignment, and specialises the graph to one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import groupby

from attncc.core.variant import MAX_ALIGNED_STRIDE, MAX_DIM, Variant
from attncc.dialects.core.control import arguments, operands
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val
from attncc.dialects.flash import FlashOp
from attncc.dialects.graph import BoundOp, Dim, GraphOp, ReadOp, TensorOp, shape_of
from attncc.dialects.graph.append import TABLES, AppendKvOp
from attncc.dialects.graph.nodes import ArrayOp, MatmulOp, PointwiseOp, SoftmaxOp
from attncc.passes.support.hooks import greatest_sizes
from attncc.passes.target import FEW_QUERIES, SHORT_KEYS, Target
from attncc.passes.tiling.flash.output_buffers import bound_behind
from attncc.passes.tiling.flash.policy import choose_tilings
from attncc.passes.tiling.flash.shared_kv import views_for_v_in_k

Bounds = tuple[tuple[str, int, int], ...]
_MAIN = ("o", "d_o", "dq", "dk", "dv")  # beside q, k and v: inputs and outputs whose last axis is a head


def enumerate_variants(graph: GraphOp, target: Target) -> list[Variant]:
    """Variants for long, aligned inputs come first. The last variant of each shape class takes any strides."""
    nodes = FlashOp.all_in(graph.body)
    for node in nodes:
        choose_tilings(node, target, *greatest_sizes(node)[2:])
    others, takes = ArrayOp.all_in(graph.body), f"{target.name} takes {', '.join(target.elements)}"
    for other in others:
        for x in (*operands(other.operation), other.result):
            other.require(not x.is_float or x.element in target.elements, f"has a tensor of type {x.element}; {takes}")
    appends = AppendKvOp.all_in(graph.body)
    for append in appends:
        append.require(append.accumulator in target.elements, f"has a tensor of type f64; {takes}")
    alignments, variants = _alignments(nodes, others, appends, target), []
    pairs = [pair for node in nodes for pair in views_for_v_in_k(node, target) or ()]
    views = tuple(dict.fromkeys((view.name, base.name) for view, base in pairs))
    for bounds in _shape_classes(nodes[0], target) if nodes else [()]:
        sizes = "".join(f"-to{greatest}" if greatest < MAX_DIM else "-long" for _, _, greatest in bounds)
        for aligned, name in alignments.items():
            if views and name != "strided":
                variants.append(Variant(f"{name}-v-in-k{sizes}", bounds, aligned, views))
            variants.append(Variant(name + sizes, bounds, aligned))
    return variants


def assume(graph: GraphOp, variant: Variant) -> None:
    if variant.bounds:
        graph.bounds = graph.bounds | {symbol: (least, greatest) for symbol, least, greatest in variant.bounds}
    for bound in BoundOp.all_in(graph.body):
        if bound.name in variant.aligned:
            bound.aligned = True
    for tensor in TensorOp.all_in(graph.body):
        if bases := tuple(base for view, base in variant.views if view == tensor.name):
            tensor.view_of = bases


def _shape_classes(node: FlashOp, target: Target) -> list[Bounds]:
    """Ranges of the symbolic lengths within which the target's tiling stays the same."""
    len_q, len_kv = node.score_shape[2:]

    def steps(size: Dim) -> list[tuple[int, int]]:
        if isinstance(size, int):
            return [(size, size)]
        limits = {FEW_QUERIES, *(rule.queries for rule in target.rules)} if size == len_q else set()
        if size == len_kv:
            limits |= {SHORT_KEYS, *(rule.keys for rule in target.rules + target.backward_rules)}
        tops = sorted(limits | {MAX_DIM})
        return list(zip([0] + [top + 1 for top in tops], tops, strict=False))[::-1]

    def tiling(queries: tuple[int, int], keys: tuple[int, int]) -> object:
        return choose_tilings(node, target, queries[1], keys[1])

    def merged(size: Dim, choice: Callable[[tuple[int, int]], object]) -> list[tuple[int, int]]:
        runs = [list(run) for _, run in groupby(steps(size), choice)]
        return [(run[-1][0], run[0][1]) for run in runs]

    def bound(size: Dim, span: tuple[int, int]) -> Bounds:
        return ((size, *span),) if isinstance(size, str) else ()

    if len_q == len_kv:
        return [bound(len_q, span) for span in merged(len_q, lambda span: tiling(span, span))]
    return [
        bound(len_q, queries) + bound(len_kv, keys)
        for queries in merged(len_q, lambda span: [tiling(span, keys) for keys in steps(len_kv)])
        for keys in merged(len_kv, partial(tiling, queries))
    ]


def _alignments(
    nodes: list[FlashOp], others: list[ArrayOp], appends: list[AppendKvOp], target: Target
) -> dict[tuple[str, ...], str]:
    """The sets of tensors that may be taken as aligned, each with a name for it."""

    def candidates(tensors: list[Val]) -> list[BoundOp]:
        return [bound for x in tensors if (bound := bound_behind(x)) and _may_be_aligned(bound, target)]

    multiplied = [x for node in others if isinstance(node, MatmulOp) for x in _matrices(node)]
    swept = [x for node in others if isinstance(node, SoftmaxOp | PointwiseOp) for x in _matrices(node)]
    for append in appends:  # a rotary table may be too narrow to be aligned, which must not slow the rows
        multiplied += [x for x in append.tensors.values() if len(x.shape) > 2]
        swept += [append.tensors[name] for name in TABLES if name in append.inputs]
    main = candidates([x for node in nodes for x in _main_tensors(node)] + multiplied)
    bias_tiles = candidates([x for node in nodes for x in _bias_tile_tensors(node)] + swept)
    always = [bound for bound in main + bias_tiles if target.alignment == 1 and _has_static_strides(bound)]
    classes: dict[tuple[str, ...], str] = {}
    for name, group in (("aligned", main + bias_tiles), ("qkv-aligned", main + always), ("strided", always)):
        classes.setdefault(tuple(sorted({bound.name for bound in group})), name if group else "strided")
    return classes


def _main_tensors(node: FlashOp) -> list[Val]:
    named = [*node.tensors.items(), *zip(node.outputs, node.results, strict=True)]
    return [node.q, node.k, node.v, *(x for name, x in named if name in _MAIN)]


def _matrices(node: ArrayOp) -> list[Val]:
    return [x for x in (*operands(node.operation), node.result) if len(x.shape) >= 2 and x.shape[-1] != 1]


def _bias_tile_tensors(node: FlashOp) -> list[Val]:
    """Inputs that are read a tile at a time, with the keys along their last axis."""
    found = []
    for mod in (node.score, node.mask, node.dropout_keep):
        if mod is not None:
            i, j = arguments(mod)[-2:]
            found += [read.tensor for read in ReadOp.all_in(mod) if read.indices[-1:] == [j] and i in read.indices]
    return [x for x in found if len(x.shape) >= 2]


def _has_static_strides(bound: BoundOp) -> bool:
    return bound.strides is not None and all(isinstance(stride, int) for stride in bound.strides)


def _may_be_aligned(bound: BoundOp, target: Target) -> bool:
    shape, size = shape_of(bound.tensor), itemsize(bound.tensor.element)
    for axis, stride in enumerate(bound.strides or ()):
        if isinstance(stride, int) and shape[axis] != 1:
            outer_fits = 0 <= stride * size < MAX_ALIGNED_STRIDE and stride * size % target.alignment == 0
            if not (stride == 1 if axis == len(shape) - 1 else outer_fits):
                return False
    return True
