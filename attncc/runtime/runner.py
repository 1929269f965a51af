"""From a caller's arrays to a launch. What depends only on their layouts is worked out once and remembered."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from attncc.core.errors import ArgumentError, ArgumentTypeError, GradientError
from attncc.core.variant import Variant

from .allocation import WORKSPACE_ALIGNMENT, as_result, copy_with_strides, new_array
from .arrays import BASE_ALIGNMENT, HOST, ITEMSIZES, Array, dense_strides, describe
from .autograd import mark_written, tracked
from .binary import CPU_DRIVER, TargetInfo
from .launchers import Launcher
from .overlap import overlap, overlaps_itself
from .plan import BufferSpan, SizedPlan
from .planned_call import FakeTensor, InPlace, PlannedCall
from .repacking import in_graph_order, strides_for_gpu
from .replay import apply
from .scalars import bits_of, check_option
from .signature import Signature, TensorSpec, choose_variant

T = TypeVar("T")
Strides: TypeAlias = Mapping[str, tuple[int, ...]]
_REMEMBERED_LAYOUTS = 512


def padded_workspace(needed: int) -> int:
    return needed + WORKSPACE_ALIGNMENT if needed else 0


@dataclass
class _CheckedCall:
    """A checked call. Numbers are positions among the signature's tensors in memory; the workspace comes last."""

    spans: list[tuple[int, int]]
    start: Callable[[Sequence[Array]], None] | None = None  # None: there is nothing to launch, or not before a repack
    buffers: list[int] = field(default_factory=list)
    workspace_bytes: int = 0
    apart: list[int] = field(default_factory=list)  # the last addresses at which no output overlapped anything
    repacks: dict[int, tuple[int, ...]] = field(default_factory=dict)  # the strides, in bytes, to copy arrays to


@dataclass
class _Allocation:
    """The strides that inputs must be copied to, in bytes; and each output's shape and strides, in elements."""

    copies: dict[int, tuple[int, ...]]
    outputs: list[tuple[TensorSpec, tuple[int, ...], tuple[int, ...] | None]]


class Runner:
    """`load(variant, device)` gives the program for a variant, compiling it if need be."""

    def __init__(
        self,
        signature: Signature,
        target: TargetInfo,
        variants: Sequence[Variant],
        load: Callable[[Variant, str], Launcher],
        defaults: Mapping[str, Any],
    ) -> None:
        self.signature, self.target, self.variants, self.defaults = signature, target, variants, dict(defaults)
        self._load, self._specs = load, signature.in_memory
        self._inputs = [spec for spec in self._specs if not spec.output]
        self._by_value = [spec for spec in signature.tensors if spec.by_value]
        self._options = [(n, spec) for n, spec in enumerate(self._specs) if spec.options]
        self._indexed = any(node.has_indices for node in signature.nodes)
        self._keys: dict[Any, str] = {spec.name: spec.name for spec in signature.tensors}
        self._keys |= {spec.uid: spec.name for spec in signature.tensors if spec.uid is not None}
        self._input_names = {spec.name for spec in signature.tensors if not spec.output}
        queries = [node.q for node in signature.nodes[:1]]
        self._first_query = next((n for n, spec in enumerate(self._inputs) if spec.name in queries), 0)
        assert BASE_ALIGNMENT % target.alignment == 0
        self._calls: dict[object, _CheckedCall] = {}
        self._allocations: dict[object, _Allocation] = {}

    def execute(self, tensors: Mapping[Any, Any], workspace: object = None) -> None:
        if not isinstance(tensors, dict | Mapping):
            raise ArgumentTypeError(f"tensors was of type {type(tensors).__name__}; it must be a dict by uid or name")
        given = {self._keys.get(key, key): x for key, x in tensors.items()}
        if len(given) < len(tensors):
            names = [self._keys.get(key, key) for key in tensors]
            raise ArgumentError(f"{max(names, key=names.count)} was given twice, by uid and by name")
        if self.defaults:
            given = self.defaults | given
        if len(given) != len(self.signature.tensors) or not given.keys() <= self._keys.keys():
            raise _wrong_names(given, self.signature.tensors)
        if followed := tracked(given.values()):
            name = next(name for name, x in given.items() if x is followed[0])
            raise GradientError(
                f"{name} requires a gradient, but execute has no derivative; detach it, or use torch.no_grad()"
            )
        arrays = [describe(spec.name, given[spec.name]) for spec in self._specs]
        for n in range(len(self._inputs), len(arrays)):
            if (
                not arrays[n].writeable
                and isinstance(x := given[self._specs[n].name], np.ndarray)
                and not x.dtype.isnative
            ):
                raise ArgumentTypeError(
                    f"the output {self._specs[n].label} has type {x.dtype}; its byte order must be this machine's"
                )
            if len(arrays[n].shape) != len(self._specs[n].shape):
                arrays[n] = _with_rank(arrays[n], len(self._specs[n].shape))
        written = [workspace, *[x.owner for x in arrays[len(self._inputs) :]]]
        self._run(arrays, tuple([bits_of(spec, given[spec.name]) for spec in self._by_value]), workspace, False)
        mark_written(written)

    def call(self, inputs: Mapping[str, Any], strides: Strides = MappingProxyType({})) -> dict[str, Any]:
        """`strides` are for outputs whose strides the graph leaves free, which are otherwise dense."""
        arrays, values = self._sorted(inputs)
        key = tuple([(x.shape, x.strides, x.dtype, x.device) for x in arrays])
        allocation = self._allocations.get(key) or remember(self._allocations, key, self._plan_allocation(arrays))
        like = arrays[self._first_query]
        for n, steps in allocation.copies.items():
            arrays[n] = in_graph_order(self._inputs[n], arrays[n], steps)
        outputs = {
            x.name: new_array(x.name, like, shape, own or strides.get(x.name), x.dtype)
            for x, shape, own in allocation.outputs
        }
        self._run([*arrays, *outputs.values()], values, None, True)
        return {name: as_result(output, like) for name, output in outputs.items()}

    def plan(self, inputs: Mapping[str, Any], strides: Strides) -> PlannedCall | None:
        """What `call` would do, for inputs that are `FakeTensor`s; or None unless it only allocates and launches."""
        arrays, values = self._sorted(inputs)
        allocation, device = self._plan_allocation(arrays), arrays[0].device
        layouts = tuple(x for x in arrays if isinstance(x, FakeTensor))
        new = [(x.name, shape, own or strides.get(x.name), x.dtype) for x, shape, own in allocation.outputs]
        if allocation.copies or len(layouts) < len(arrays) or (self._options and device == HOST):
            return None
        for _, shape, steps, dtype in new:
            in_bytes = tuple([step * ITEMSIZES[dtype] for step in steps or dense_strides(shape)])
            arrays.append(Array(0, shape, in_bytes, dtype, device, None, True))
        repacks, program, sized = self._size(arrays, values)
        if repacks or not isinstance(program, InPlace | None):
            return None
        places: tuple[BufferSpan, ...] = ()
        if program and sized:
            if sized.workspace_bytes:
                new.append(("", (padded_workspace(sized.workspace_bytes),), None, "u8"))
            arrays.append(replace(_NO_WORKSPACE, shape=(sized.workspace_bytes,)))
            positions = [*(x.owner for x in layouts), *range(-len(new), 0), -1]  # the last: for no workspace
            places = tuple([(positions[n], arrays[n].offset, arrays[n].buffer_bytes) for n in self._buffers(program)])
        indexed = layouts if self._indexed and device == HOST else ()
        return PlannedCall(self.signature, tuple(new), program, sized, places, indexed, values if indexed else ())

    def _sorted(self, inputs: Mapping[str, Any]) -> tuple[list[Array], tuple[int, ...]]:
        """The inputs that are in memory, and the bits of those that go by value."""
        given = self.defaults | dict(inputs) if self.defaults else inputs
        if given.keys() != self._input_names:
            raise _wrong_names(given, [spec for spec in self.signature.tensors if not spec.output])
        arrays = [describe(spec.name, given[spec.name]) for spec in self._inputs]
        return arrays, tuple([apply(bits_of, spec, given[spec.name]) for spec in self._by_value])

    def _named(self, arrays: Sequence[Array]) -> dict[str, Array]:
        return {spec.name: array for spec, array in zip(self._specs, arrays, strict=True)}

    def _plan_allocation(self, arrays: Sequence[Array]) -> _Allocation:
        symbols = self.signature.check_shapes({x.name: array for x, array in zip(self._inputs, arrays, strict=True)})
        allocation = _Allocation({}, [])
        for n, (spec, array) in enumerate(zip(self._inputs, arrays, strict=True)):
            known = dict(symbols.values)
            if problem := symbols.stride_mismatch(spec, array):
                if array.device != HOST:
                    raise ArgumentError(problem)
                symbols.values = known
                allocation.copies[n] = tuple(stride * array.itemsize for stride in symbols.strides(spec))
        for spec in self._specs[len(arrays) :]:
            allocation.outputs.append((spec, symbols.shape(spec), symbols.strides(spec) if spec.strides else None))
        return allocation

    def _run(self, arrays: list[Array], values: tuple[int, ...], workspace: object, fresh_outputs: bool) -> None:
        layouts = [(x.shape, x.strides, x.dtype, x.device, x.writeable, x.address % BASE_ALIGNMENT) for x in arrays]
        key = (os.getpid(), values, *layouts)
        call = self._calls.get(key)
        if (self._options or self._indexed) and arrays[0].device == HOST:
            if call is None:  # first the shapes, then the values, and only then is anything compiled
                self.signature.check(self._named(arrays))
            self._check_values(arrays, values)
        call = call or remember(self._calls, key, self._prepare(arrays, values))
        if not fresh_outputs and (addresses := [x.address for x in arrays]) != call.apart:
            self._check_apart(arrays, call.spans)
            call.apart = addresses
        if call.repacks:
            self._run_repacked(arrays, values, workspace, call.repacks)
            return
        scratch = _NO_WORKSPACE
        if workspace is not None:
            scratch = self._callers_workspace(describe("workspace", workspace), arrays, call)
        elif call.workspace_bytes:
            size = (padded_workspace(call.workspace_bytes),)
            scratch = _aligned(new_array("the workspace", arrays[self._first_query], size, None, "u8"), call)
        if call.start:
            arrays.append(scratch)
            call.start([arrays[n] for n in call.buffers])

    def _check_values(self, arrays: Sequence[Array], values: Sequence[int]) -> None:
        for n, spec in self._options:
            if arrays[n].size == 1:
                check_option(spec, arrays[n].item())
        if self._indexed:
            named = self._named(arrays)
            self.signature.check_indices(named, lambda name: named[name].view(), values)

    def _prepare(self, arrays: Sequence[Array], values: Sequence[int]) -> _CheckedCall:
        repacks, program, sized = self._size(arrays, values)
        call = _CheckedCall([array.span for array in arrays], repacks=repacks)
        if program and sized:
            call.buffers, call.workspace_bytes = self._buffers(program), sized.workspace_bytes
            layouts = [*arrays, replace(_NO_WORKSPACE, shape=(sized.workspace_bytes,))]
            call.start = program.prepare(sized, [layouts[n] for n in call.buffers])
        return call

    def _size(
        self, arrays: Sequence[Array], values: Sequence[int]
    ) -> tuple[dict[int, tuple[int, ...]], Launcher | None, SizedPlan | None]:
        """Checks a call. Gives the arrays that must be repacked, or else what to launch, if there is any work."""
        named, repacks = self._named(arrays), {}
        dims = self.signature.check(named)
        if not any(array.size for array in arrays[len(self._inputs) :]):
            return {}, None, None
        for n, (spec, array) in enumerate(zip(self._specs, arrays, strict=True)):
            if self.target.driver != CPU_DRIVER and (strides := strides_for_gpu(spec, array)) is not None:
                repacks[n] = strides
            elif array.buffer_bytes > self.target.max_buffer_bytes:
                raise self._too_large(spec.label, array.buffer_bytes)
        if repacks:
            return repacks, None, None
        program = self._load(choose_variant(self.variants, dims, named, self.target.alignment), arrays[0].device)
        bits = {spec.name: value for spec, value in zip(self._by_value, values, strict=True)}
        sized = program.plan.sized(named, dims, bits, program.processors)
        if sized.workspace_bytes > self.target.max_buffer_bytes:
            raise self._too_large("the workspace", sized.workspace_bytes)
        for launch in sized.launches:
            if launch.blocks >= 2**31:
                raise ArgumentError(f"these shapes need {launch.blocks} blocks; a launch has fewer than 2^31")
        if self.target.driver == CPU_DRIVER:
            sized.work = self.signature.work(named)
        return {}, program, sized

    def _buffers(self, program: Launcher) -> list[int]:
        positions = {name: n for n, name in enumerate([*(spec.name for spec in self._specs), None])}
        return [positions[buffer.name] for buffer in program.plan.buffers]

    def _too_large(self, name: str, size: int) -> ArgumentError:
        return ArgumentError(
            f"{name} spans {size} bytes; {self.target.name} takes at most {self.target.max_buffer_bytes}"
        )

    def _check_apart(self, arrays: Sequence[Array], spans: Sequence[tuple[int, int]]) -> None:
        """Each array that is written, against all before it. Their bounds settle nearly every pair."""
        bounds = [(x.address + low, x.address + high) for x, (low, high) in zip(arrays, spans, strict=True)]
        for n in range(len(self._inputs), len(arrays)):
            low, high = bounds[n]
            for other in range(n):
                if bounds[other][0] < high and low < bounds[other][1] and overlap(arrays[n], arrays[other]):
                    name = f"the output {self._specs[n].label}" if n < len(self._specs) else "workspace"
                    raise ArgumentError(f"{name} overlaps {self._specs[other].label}; it must have memory of its own")

    def _callers_workspace(self, workspace: Array, arrays: Sequence[Array], call: _CheckedCall) -> Array:
        size, needed = workspace.size, padded_workspace(call.workspace_bytes)
        if workspace.dtype != "u8":
            raise ArgumentTypeError(f"workspace has type {workspace.dtype}; it must be u8")
        if workspace.device != arrays[0].device:
            raise ArgumentError(
                f"workspace is on {workspace.device}; it must be with the arrays, on {arrays[0].device}"
            )
        if size < needed:
            raise ArgumentError(f"workspace has {size} bytes; this call needs {needed}")
        if not needed:
            return _NO_WORKSPACE
        if not workspace.writeable:
            raise ArgumentError("workspace is read-only; it must be writeable")
        if workspace.strides != (1,) and (workspace.span != (0, size) or overlaps_itself(workspace)):
            raise ArgumentError(f"workspace has the strides {workspace.strides}; it must be contiguous")
        self._check_apart([*arrays, workspace], [*call.spans, (0, size)])
        return _aligned(workspace, call)

    def _run_repacked(
        self, arrays: list[Array], values: tuple[int, ...], workspace: object, repacks: Mapping[int, tuple[int, ...]]
    ) -> None:
        copies = [copy_with_strides(array, repacks[n]) if n in repacks else array for n, array in enumerate(arrays)]
        self._run(copies, values, workspace, True)
        for n in repacks:
            if self._specs[n].output:
                arrays[n].view()[...] = copies[n].view()


_NO_WORKSPACE = Array(0, (0,), (1,), "u8", HOST, None, True)


def _aligned(workspace: Array, call: _CheckedCall) -> Array:
    address = workspace.address + -workspace.address % WORKSPACE_ALIGNMENT
    return Array(
        address, (call.workspace_bytes,), (1,), "u8", workspace.device, workspace.owner, True, workspace.capsule
    )


def _with_rank(array: Array, rank: int) -> Array:
    """Outputs may come in cuDNN's shapes, which end in axes of one element: [B, H, S, 1] and [1, 1, 1, 1]."""
    if any(size != 1 for size in array.shape[rank:]) or (len(array.shape) < rank and array.size != 1):
        return array
    return replace(array, shape=(array.shape + (1,) * rank)[:rank], strides=(array.strides + (0,) * rank)[:rank])


def remember(table: dict[object, T], key: object, value: T, limit: int = _REMEMBERED_LAYOUTS) -> T:
    """A full table starts again. That takes no lock, and a call that is still in use soon comes back."""
    if len(table) >= limit:
        table.clear()
    table[key] = value
    return value


def _wrong_names(given: Mapping[Any, Any], specs: Sequence[TensorSpec]) -> ArgumentError:
    names, wanted = {spec.name for spec in specs}, ", ".join(spec.label for spec in specs)
    if unknown := [key for key in given if key not in names]:
        return ArgumentError(f"{unknown[0]!r} was given, but the tensors to pass are {wanted}")
    missing = ", ".join(spec.label for spec in specs if spec.name not in given)
    return ArgumentError(f"no array was given for {missing}; the tensors to pass are {wanted}")
