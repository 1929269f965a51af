"""Builds tile programs by hand, and runs them on the CPU or in the interpreter."""

import ctypes
import mmap
from contextlib import contextmanager

import numpy as np
import pytest
from iree.compiler import ir

from attncc.compiler import backend, pipeline
from attncc.compiler.builder import target_info
from attncc.core import dtypes
from attncc.dialects import tile
from attncc.dialects.core.types import ir_context, parse_type
from attncc.dialects.core.values import constant
from attncc.dialects.module import to_text, verify
from attncc.interpreter import run_module
from attncc.runtime.arrays import HOST, describe
from attncc.runtime.launchers import load_launcher
from attncc.targets.cpu import ISAS, cpu_target, runs_here

every_isa = pytest.mark.parametrize("isa", list(filter(runs_here, ISAS)), ids=lambda isa: isa.name)


class Program:
    """A kernel over NumPy arrays. Their sizes are constants; offsets and strides are arguments."""

    def __init__(self, tiling):
        self.module, self.arrays = ir.Module.create(), {}
        with ir.InsertionPoint(self.module.body):
            self.body = tile.KernelOp.create(name="test", tiling=tiling).add_block("body")

    @contextmanager
    def grid(self, count=1):
        with ir.InsertionPoint(self.body):
            self._grid = tile.GridOp.create([constant(count)])
        with ir.InsertionPoint(self._grid.add_block("body", [parse_type("i32")])):
            yield self._grid.program
        verify(self.module)

    def tensor(self, array, written=False, **attributes):
        name = f"t{len(self.arrays)}"
        self.arrays[name] = array
        with ir.InsertionPoint(self._grid.operation):
            return tile.TensorOp.build(
                dtypes.MLIR[dtypes.FROM_NUMPY[array.dtype]],
                tile.ArgumentOp.build("offset", "i64", name),
                [constant(size) for size in array.shape],
                [tile.ArgumentOp.build("stride", "i64", name, axis) for axis in range(array.ndim)],
                name=name,
                written=written,
                **attributes,
            )

    def view(self, tensor, rank, locate, contig_rows):
        """Of the last two axes."""
        axes = len(tensor.shape) - 2, len(tensor.shape) - 1
        with ir.InsertionPoint(self._grid.operation):
            return tile.ViewOp.build(tensor, rank, locate, axes=axes, contig_rows=contig_rows)

    def interpret(self):
        run_module(self.module, self.arrays, {})

    def run(self, isa):
        """Lowers the module in place."""
        target = cpu_target(isa)
        pipeline.run_passes(self.module, pipeline.LEVELS["scheduled"] + pipeline.LEVELS["kernel"], target)
        binary = backend.compile_binary(to_text(self.module), backend.plan_of(self.module), target)
        program = load_launcher(binary, target_info(target), HOST)
        named = {name: describe(name, array) for name, array in self.arrays.items()}
        sized = program.plan.sized(named, {}, {}, 1)
        workspace = describe("workspace", np.zeros(sized.workspace_bytes, np.uint8))
        arrays = [named.get(buffer.name, workspace) for buffer in program.plan.buffers]
        program.prepare(sized, arrays)(arrays)


@contextmanager
def program(**tiling):
    with ir_context():
        yield Program(tiling)


def indices(*numbers):
    return [constant(n) if isinstance(n, int) else n for n in numbers]


def load(tensor, origin, axes, shape):
    return tile.LoadOp.build(tensor, indices(*origin), axes, shape)


def store(value, tensor, origin, axes):
    tile.StoreOp.create([value, tensor, *indices(*origin)], axes=axes)


def fenced(array, side):
    """A dense copy that starts (side 0) or ends (side 1) at a page that cannot be touched."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, page + side * (room - array.nbytes))
    copy[...] = array
    return copy
