"""tile-flash: each `attn.flash` of a graph becomes a `tile.kernel`, with the tile sizes that the target asks for.

The kernels are in `flash/forward.py` and `flash/backward.py`. The scores never exist beyond one tile. Small kernels
may come before, for block-sparse indices or a work list, and after, to combine split-KV or to find fp8's amax. Every
other node but a transpose, which only swaps strides, gets a kernel from `unfused/`.
"""

from __future__ import annotations

from iree.compiler import ir

from attncc.dialects import graph
from attncc.dialects.core.op import error_at
from attncc.dialects.flash import CheckReadsOp, FlashBackwardOp, FlashOp
from attncc.dialects.graph.append import AppendKvOp
from attncc.dialects.graph.nodes import MatmulOp, PointwiseOp, SoftmaxOp
from attncc.passes.support.hooks import greatest_sizes
from attncc.passes.target import Target, Tiling

from .flash.backward import Backward
from .flash.diagonal_tables import tabulate_diagonals
from .flash.dropout_dump import dump_dropout_mask
from .flash.faults import check_reads
from .flash.forward import Forward
from .flash.output_buffers import bound_behind
from .flash.policy import backward_tiling, choose_tilings
from .flash.range_check import range_check_for
from .flash.sequence_checks import check_sequences
from .flash.serial_backward import SerialBackward, suits_one_core
from .flash.tensors import Kernels
from .unfused.append_kv import build_append_kv
from .unfused.composite import Composite
from .unfused.matmul import build_matmul
from .unfused.pointwise import build_copy, build_pointwise
from .unfused.softmax import build_softmax


def tile_flash(module: ir.Module, target: Target) -> None:
    for sdpa in graph.SdpaOp.all_in(module.operation):
        raise error_at(sdpa.operation, "still has options; run options-into-regions before tile-flash")
    for source in graph.GraphOp.all_in(module.operation):
        kernels = Kernels(source.operation, target)
        if target.reports_faults and CheckReadsOp.all_in(source.body):
            kernels.status()
        for node in graph.NodeOp.all_in(source.body):
            with node.operation.location:
                match node:
                    case CheckReadsOp():
                        check_reads(kernels, node)
                    case FlashOp():
                        _build_attention(kernels, node)
                    case AppendKvOp():
                        build_append_kv(kernels, node)
                    case MatmulOp():
                        build_matmul(kernels, node)
                    case SoftmaxOp():
                        build_softmax(kernels, node)
                    case PointwiseOp():
                        build_pointwise(kernels, node)
        for output in graph.OutputOp.all_in(source.body):
            buffer = bound_behind(output.source)
            if buffer is None or buffer.name != output.name:
                with output.operation.location:
                    build_copy(kernels, output)
        source.operation.erase()


def _build_attention(kernels: Kernels, flash: FlashOp) -> None:
    flash.require(flash.narrowed, "has wide hooks; run narrow-types first")
    if flash.outputs != ("rng_dump",):
        tabulate_diagonals(kernels, flash)
        if checking := range_check_for(flash, kernels.target):
            check = checking(kernels, flash)
            with kernels.only_if(check.passed):
                _build_programs(kernels, flash)
            flash.mma_dtype = kernels.target.wider_operand(check.operand)
            with kernels.only_if(lambda kernel: ~check.passed(kernel)):
                _build_programs(kernels, flash)
        else:
            _build_programs(kernels, flash)
        if not _tilings(kernels, flash)[0].work_list:
            check_sequences(kernels, flash)
    if "rng_dump" in flash.outputs:
        dump_dropout_mask(kernels, flash, flash.results[flash.outputs.index("rng_dump")])


def _tilings(kernels: Kernels, flash: FlashOp) -> list[Tiling]:
    return choose_tilings(flash, kernels.target, *greatest_sizes(flash)[2:])


def _build_programs(kernels: Kernels, flash: FlashOp) -> None:
    tilings = _tilings(kernels, flash)
    if isinstance(flash, FlashBackwardOp):
        flash.require(flash.gradient is not None, "has no gradient; run differentiate-scores first")
        keys = greatest_sizes(flash)[3]
        dq, dkdv = (backward_tiling(flash, kernels.target, keys, dkdv=x) for x in (False, True))
        builder = SerialBackward if suits_one_core(flash, kernels.target, dq, dkdv) else Backward
        builder(kernels, flash, (dq, dkdv)).build()
    else:
        for tiling in tilings:
            (Composite if flash.implementation == "composite" else Forward)(kernels, flash, tiling).build()
