"""Runs the tile level in NumPy, so that any target's tiling can be checked without its device.

Every value is rounded to its element type, and memory is addressed by the offsets and strides that the kernel states.
What the dialect leaves undefined, such as an index out of range or a broken promise of alignment, is an error.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from iree.compiler import ir

from attncc.compiler import pipeline
from attncc.compiler.signature import shapes_in, signature_of
from attncc.core import dtypes
from attncc.core.errors import ArgumentError
from attncc.dialects import tile
from attncc.dialects.core.control import Branch, Loop, arguments, operands, results
from attncc.dialects.core.op import Op, error_at, ops_of
from attncc.dialects.core.types import ir_context
from attncc.dialects.core.values import Val
from attncc.frontend.graph import Graph
from attncc.passes.support import superaccumulator
from attncc.passes.target import Target
from attncc.random_inputs import strided_zeros
from attncc.runtime.arrays import describe
from attncc.runtime.signature import choose_variant
from attncc.targets import find_target
from attncc.testing.reference import as_numpy
from attncc.testing.scalar_ops import DTYPES, Array, function_of

# Each op is translated once, to a function from its operands' arrays to its results' arrays.
Evaluator: TypeAlias = Callable[..., Sequence[Any]]


def interpret(graph: Graph, target: Target | str, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The graph's outputs, from the tile program that `target` would run for these inputs. Unwritten ones are NaN."""
    target = find_target(target) if isinstance(target, str) else target
    arrays = {name: as_numpy(name, x) for name, x in (graph.captured | dict(inputs)).items()}
    dims: dict[str, int] = {}
    for tensor in graph.tensors:
        if not tensor.is_output:
            if tensor.name not in arrays:
                raise ArgumentError(f"inputs lacks {tensor.name}; it must hold each of the graph's inputs")
            sizes = zip(tensor.shape, arrays[tensor.name].shape, strict=False)
            dims = {dim: size for dim, size in sizes if isinstance(dim, str)} | dims
    shapes = shapes_in(graph._op, {name: x.shape for name, x in arrays.items()})
    for node in signature_of(graph._op).nodes:
        scores = zip(node.scores, node.sizes(shapes), strict=True)
        dims |= {dim: size for dim, size in scores if isinstance(dim, str)}
    outputs = {}
    for tensor in graph.tensors:
        if tensor.is_output:
            shape = [dims[dim] if isinstance(dim, str) else dim for dim in tensor.shape]
            outputs[tensor.name] = _unwritten(shape, tensor.strides, dtypes.NUMPY[tensor.dtype])
    text, arrays = graph.to_mlir(), arrays | outputs
    in_memory = {x.name: describe(x.name, arrays[x.name]) for x in graph.tensors if not x.by_value}
    variant = choose_variant(pipeline.variants_of(text, target), dims, in_memory, target.alignment)
    with ir_context():
        run_module(pipeline.lower(text, target, variant, "tile"), arrays, dims)
    return outputs


def run_module(module: ir.Module, arrays: Mapping[str, Array], dims: Mapping[str, int], processors: int = 1) -> None:
    """Runs each `tile.kernel` on NumPy arrays, by name; outputs are written in place. Call it inside `ir_context()`."""
    workspace: dict[int, Array] = {}
    kernels = tile.KernelOp.all_in(module.operation)
    faults, status = [fault for kernel in kernels for fault in kernel.faults], np.zeros(2, np.uint32)
    if faults:
        workspace[0] = status.view(np.uint8)
    with np.errstate(all="ignore"):
        for kernel in kernels:
            for part in range(kernel.tiling.get("column_parts", 1)):
                _Interpreter(arrays, dims, processors, workspace, part).block(kernel.body)()
    if status[0]:
        raise ArgumentError(f"{faults[status[0] - 1]}; that axis has the size {status[1]}")


def _unwritten(shape: Sequence[int], strides: Sequence[int | str] | None, dtype: np.dtype[Any]) -> Array:
    fixed = [stride for stride in strides or () if isinstance(stride, int)]
    if len(fixed) < len(shape):
        fixed = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    array = strided_zeros(shape, fixed, dtype)
    array[...] = np.nan if dtypes.FROM_NUMPY[dtype] in dtypes.FLOATS else 99
    return array


def _inside(op: Op, axes: Sequence[int], memory: Array, origin: Sequence[Array], shape: Sequence[int]) -> Array:
    """A 2-D view of the part of a box that lies inside its tensor."""
    starts = [int(index) for index in origin]
    fits = all(0 <= start < size for start, size in zip(starts, memory.shape, strict=True))
    op.require(fits, f"the origin {tuple(starts)} is outside its tensor, of shape {memory.shape}")
    lengths = [1] * memory.ndim
    for axis, length in zip(axes, shape, strict=True):
        if axis != tile.NO_AXIS:
            lengths[axis] = length
    part = memory[(*(slice(start, start + n) for start, n in zip(starts, lengths, strict=True)), ...)]
    sides = [(1, 0) if axis == tile.NO_AXIS else (part.shape[axis], part.strides[axis]) for axis in axes]
    return np.lib.stride_tricks.as_strided(part.view(f"u{part.itemsize}"), *zip(*sides, strict=True)).view(part.dtype)


@dataclass(frozen=True)
class _ArrayView:
    op: tile.ViewOp
    memory: Array
    locate: Evaluator


def _row_runs(
    op: tile.BoxOp, memory: Array | _ArrayView, origin: Sequence[Array], shape: Sequence[int]
) -> Iterator[tuple[int, Array]]:
    """Splits a box's rows at page boundaries. Yields each run's first row, and its in-bounds part."""
    if not isinstance(memory, _ArrayView):
        yield 0, _inside(op, op.axes, memory, origin, shape)
        return
    run = math.gcd(shape[0], memory.op.contig_rows or shape[0])
    for first in range(0, shape[0], run):
        left, *indices = memory.locate(*(x + np.int32(first * (axis == op.axes[0])) for axis, x in enumerate(origin)))
        rows = max(min(int(left), run), 0)
        part = _inside(op, memory.op.axes, memory.memory, indices, (rows, shape[1]))
        op.require(len(part) == rows, f"its view has {left} rows left, but the tensor has {len(part)}")
        skipped = 0 if memory.op.first is None else max(int(origin[memory.op.first] - origin[op.axes[0]]) - first, 0)
        yield first + skipped, part[skipped:]
        if rows < run:
            break


class _Interpreter:
    """`workspace` holds its tensors by offset. Each starts out with every bit set, which is NaN in a float."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        dims: Mapping[str, int],
        processors: int,
        workspace: dict[int, Array],
        part: int,
    ) -> None:
        self.arrays, self.dims, self.processors, self.workspace = arrays, dims, processors, workspace
        self.part = np.int32(part)
        self.slots: dict[Val, int] = {}
        self.values: dict[int, Array] = {}

    def _slots(self, values: Sequence[Val]) -> list[int]:
        return [self.slots.setdefault(x, len(self.slots)) for x in values]

    def block(self, block: ir.Block) -> Evaluator:
        """Translates a block to a function from its arguments to what it yields."""
        inputs, operations, values = self._slots(arguments(block)), ops_of(block), self.values
        outputs = (
            self._slots(operands(operations.pop())) if operations and operations[-1].name.endswith(".yield") else []
        )
        steps = [(self._evaluator(op), self._slots(operands(op)), self._slots(results(op))) for op in operations]

        def run(*given: Array) -> list[Array]:
            values.update(zip(inputs, given, strict=True))
            for step, takes, gives in steps:
                values.update(zip(gives, step(*[values[slot] for slot in takes]), strict=True))
            return [values[slot] for slot in outputs]

        return run

    def _evaluator(self, operation: ir.Operation) -> Evaluator:
        if operation.name == "scf.for":
            return self._loop(Loop.of(operation))
        if operation.name == "scf.if":
            branch = Branch.of(operation)
            then, otherwise = self.block(branch.then), self.block(branch.otherwise) if branch.otherwise else tuple
            return lambda condition: then() if condition else otherwise()
        if grid := tile.GridOp.match(operation):
            return self._grid(grid)
        if store := tile.StoreOp.match(operation):
            return lambda value, memory, *origin: _store(_row_runs(store, memory, origin, value.shape), value)
        if add := tile.AtomicAddOp.match(operation):
            return lambda x, memory, is_first, *at: _add(add, _inside(add, add.axes, memory, at, x.shape), x, is_first)
        if put := tile.StoreScalarOp.match(operation):
            axes = (tile.NO_AXIS, tile.NO_AXIS)
            return lambda x, memory, *at: _store([(0, _inside(put, axes, memory, at, (1, 1)))], np.full((1, 1), x))
        if scatter := tile.ScatterOp.match(operation):
            return lambda terms, memory, *indices: _scatter(scatter, terms, memory, indices)
        if view := tile.ViewOp.match(operation):
            locate = self.block(view.locate)
            return lambda memory, *row_range: [_ArrayView(view, memory, locate)]
        if turn := tile.TurnOp.match(operation):
            return partial(_take_turn, turn)
        if tile.WorkspaceOp.match(operation) or tile.LiveRowsOp.match(operation):
            return lambda size: []
        function = self._function(operation)
        return lambda *inputs: [function(*inputs)]

    def _loop(self, loop: Loop) -> Evaluator:
        body, index = self.block(loop.body), DTYPES[loop.index.element].type

        def run(start: Array, stop: Array, step: Array, *initial: Array) -> Sequence[Array]:
            state: Sequence[Array] = initial
            for number in range(int(start), int(stop), int(step)):
                state = body(index(number), *state)
            return state

        return run

    def _grid(self, grid: tile.GridOp) -> Evaluator:
        body = self.block(grid.body)

        def run(count: Array, *gates: Array) -> Sequence[Array]:
            if not (count and all(gates[: len(grid.conditions)])):
                return []
            if grid.queue is not None:
                fits = gates[-1][0] >= 0 and gates[-1][1] == 0
                grid.require(fits, f"has {count} programs, but its queue starts with {gates[-1][:2]}")
                count = np.minimum(count, gates[-1][0])
            for number in range(int(count)):
                body(np.int32(number))
            return []

        return run

    def _function(self, operation: ir.Operation) -> Callable[..., Array]:
        """Translates an op that has one result and no regions."""
        if not operation.name.startswith("tile."):
            return function_of(operation)
        shape, dtype = results(operation)[0].shape, DTYPES[results(operation)[0].element]
        if argument := tile.ArgumentOp.match(operation):
            number = np.asarray(self._argument(argument)).astype(dtype)
            return lambda: number
        if tensor := tile.TensorOp.match(operation):
            return lambda offset, *extents: self._tensor(tensor, int(offset), [int(x) for x in extents])
        if load := tile.LoadOp.match(operation):
            return lambda memory, *origin: _padded(_row_runs(load, memory, origin, shape), shape, dtype)
        if gather := tile.GatherOp.match(operation):
            return lambda memory, *indices: _gather(gather, _readable(memory), indices)
        if matmul := tile.MatmulOp.match(operation):
            left, right = ((1, 0) if swapped else (0, 1) for swapped in (matmul.transposed_lhs, matmul.transposed))
            return lambda a, b, addend=0: _matmul(a.transpose(left), b.transpose(right), dtype) + addend
        if reduce := tile.ReduceOp.match(operation):
            combine = np.add if reduce.kind == "sum" else np.fmax
            return lambda x: combine.reduce(x.reshape(shape[0], -1, shape[1]), axis=1)
        if total := tile.ReduceAllOp.match(operation):
            join = {"sum": np.add, "max": np.fmax, "min": np.fmin, "or": np.bitwise_or}[total.kind]
            return partial(join.reduce, axis=None, dtype=dtype)
        if tile.IotaOp.match(operation):
            return lambda: np.arange(max(shape), dtype=dtype).reshape(shape)
        if tile.PartOp.match(operation):
            return lambda: self.part
        if sliced := tile.SliceOp.match(operation):
            return partial(_slice, sliced)
        if tile.BroadcastOp.match(operation):
            return lambda x: np.broadcast_to(x, shape)
        if tile.SwapPairsOp.match(operation):
            return lambda x: x[:, np.arange(shape[1]) ^ 1]
        if tile.AnyOp.match(operation):
            return np.any
        raise error_at(operation, "this op has no meaning in a kernel")

    def _argument(self, op: tile.ArgumentOp) -> Array:
        if op.kind in ("dim", "processors"):
            return self.dims[op.name] if op.kind == "dim" else self.processors
        if op.kind == "value":
            return np.asarray(self.arrays[op.name]).item()
        array = describe(op.name, self.arrays[op.name])
        return -array.span[0] if op.axis is None else array.steps[op.axis]

    def _tensor(self, op: tile.TensorOp, offset: int, extents: Sequence[int]) -> Array:
        """A view of the bytes that the caller's array spans."""
        sizes, strides, dtype = tuple(extents[: len(op.sizes)]), extents[len(op.sizes) :], DTYPES[op.result.element]
        if op.name is None:
            size = dtype.itemsize + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True))
            storage = self.workspace.setdefault(offset, np.full(size, 0xFF, np.uint8)) if all(sizes) else None
            return np.ndarray(sizes, dtype, storage, 0, strides)
        given = self.arrays[op.name]
        held = np.dtype(np.uint8) if given.dtype in (np.bool_, np.int8) else given.dtype
        fits = held == dtype and Counter(n for n in given.shape if n != 1) <= Counter(sizes)  # axes may be rearranged
        op.require(fits, f"{op.name} is {given.dtype} of shape {given.shape}; it must be {dtype} of shape {sizes}")
        if not all(sizes):
            return np.empty(sizes, dtype)
        array = describe(op.name, given)
        low, high = array.span
        span = replace(array, address=array.address + low, shape=(high - low,), strides=(1,), dtype="u8").view()
        try:
            memory: Array = np.ndarray(sizes, dtype, span, offset, strides)
        except (ValueError, TypeError):
            raise error_at(op.operation, f"the strides {tuple(strides)} lead outside {op.name}") from None
        if op.alignment and sizes:
            kept = all(n >= 0 and n % op.alignment == 0 for n in (memory.ctypes.data, *strides[:-1]))
            kept = kept and (sizes[-1] == 1 or strides[-1] == dtype.itemsize)
            op.require(kept, f"{op.name} is not dense and aligned to {op.alignment} bytes")
        return memory


def _padded(runs: Iterator[tuple[int, Array]], shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    whole = np.zeros(shape, dtype)
    for first, part in runs:
        whole[first : first + part.shape[0], : part.shape[1]] = part
    return whole


def _slice(op: tile.SliceOp, x: Array, first: Array) -> Array:
    part = x[:, int(first) : int(first) + op.result.shape[1]]
    op.require(part.shape == op.result.shape and first % op.COLUMNS == 0, f"cannot start at column {first}")
    return part


def _store(runs: Iterable[tuple[int, Array]], value: Array) -> Sequence[Array]:
    for first, part in runs:
        part[...] = value[first : first + part.shape[0], : part.shape[1]]
    return []


def _add(op: Op, box: Array, value: Array, is_first: Array) -> Sequence[Array]:
    op.require(box.shape == value.shape, "its box reaches past the tensor's end")
    box[...] = value if is_first else box + value
    return []


def _take_turn(op: tile.TurnOp, progress: Array, program: Array, *inputs: Array) -> Sequence[Array]:
    """Programs run one by one, so those that come earlier must have ended. The words hold that, and the position."""
    words = progress.reshape(-1, op.WORDS)
    op.require(not words[program, 0], "comes after the program's end")
    if isinstance(op, tile.AwaitTurnOp):
        earlier = inputs[0]
        op.require(earlier <= program and words[program - earlier : program, 0].all(), "waits for a later program")
    else:
        op.require(not inputs or inputs[0] >= words[program, 1], "goes back to an earlier position")
        words[program] = (0, inputs[0] + 1) if inputs else 1
    return []


def _matmul(a: Array, b: Array, dtype: np.dtype[Any]) -> Array:
    """As in a kernel, an element has the same bits whichever operand is on the left. BLAS does not promise that."""
    if dtype == np.float64:
        return sum((column[:, None] * row for column, row in zip(a.T.astype(dtype), b, strict=True)), np.zeros(()))
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)


def _scatter(op: tile.ScatterOp, terms: Array, memory: Array, indices: Sequence[Array]) -> Sequence[Array]:
    elements = memory[..., 0] if op.kind == "exact_sum" else memory
    _gather(op, elements, indices)  # it checks them
    places = tuple(np.broadcast_to(x, terms.shape) for x in (0, *indices))
    if op.kind != "exact_sum":
        (np.add if op.kind == "sum" else np.maximum).at(memory[None], places, terms)
        return []
    is_finite, width = np.isfinite(terms), superaccumulator.WIDTH
    rest = np.ldexp(np.where(is_finite, terms, 0).astype(np.float64), 150)
    for word in range(1, superaccumulator.WORDS):
        rest, part = np.trunc(rest / 2**width), np.fmod(rest, 2**width)
        np.add.at(memory[None, ..., word], places, part.astype(np.int64))
    counts = ~(terms < np.inf) * superaccumulator.RISES + ~(terms > -np.inf) * superaccumulator.FALLS
    np.add.at(memory[None, ..., 0], places, counts)
    return []


def _readable(memory: Array) -> Array:
    """A gather from an empty first axis gives any value."""
    return _unwritten((1, *memory.shape[1:]), None, memory.dtype) if memory.shape[:1] == (0,) else memory


def _gather(op: Op, memory: Array, indices: Sequence[Array]) -> Array:
    for axis, (index, size) in enumerate(zip(indices, memory.shape, strict=True)):
        least, greatest = index.min(), index.max()
        if least < 0 or greatest >= size:
            raise error_at(op.operation, f"axis {axis} has {size} elements; its indices run from {least} to {greatest}")
    return memory[tuple(indices)]
