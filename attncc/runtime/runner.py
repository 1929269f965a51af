"""Checks a caller's arrays, allocates outputs and launches. The checks and sizes are cached by the arrays' layouts."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

from attncc.core.errors import ArgumentError, ArgumentTypeError, GradientError
from attncc.core.variant import Variant

from .allocation import WORKSPACE_ALIGNMENT, as_result, copy_with_strides, new_array
from .arrays import BASE_ALIGNMENT, HOST, ITEMSIZES, Array, check_writeable, dense_strides, describe
from .autograd import mark_written, tracked
from .binary import CPU_DRIVER, TargetInfo
from .launchers import Launcher
from .overlap import has_nested_strides, overlap_check, overlaps_itself
from .plan import SizedPlan
from .planned_call import FakeTensor, InPlace, NewArray, PlannedCall
from .repacking import in_graph_order, strides_for_gpu
from .replay import apply
from .scalars import bits_of, check_option_tensor
from .signature import Signature, TensorSpec, choose_variant

T = TypeVar("T")
Strides: TypeAlias = Mapping[str, tuple[int, ...]]
_MAX_CACHED_LAYOUTS = 512
_DENSE: Strides = MappingProxyType({})


def padded_workspace(needed: int) -> int:
    return needed + WORKSPACE_ALIGNMENT if needed else 0


@dataclass
class _CheckedCall:
    """All that follows from a call's layouts. Integers index the signature's tensors in memory, then the workspace."""

    restrides: dict[int, tuple[int, ...]] = field(default_factory=dict)  # inputs to copy to the graph's byte strides
    outputs: list[NewArray] = field(default_factory=list)  # those that the caller did not pass
    arrays: list[Array] = field(default_factory=list)  # the layouts that were checked, which hold no memory
    repacks: dict[int, tuple[int, ...]] = field(default_factory=dict)  # arrays that a GPU needs in other byte strides
    launcher: Launcher | None = None  # None: the outputs are empty, or the arrays must be repacked first
    sized: SizedPlan | None = None
    workspace_bytes: int = 0
    buffers: list[int] = field(default_factory=list)
    start: Callable[[Sequence[Array]], None] | None = None
    check_overlap: Callable[[Sequence[int]], None] | None = None  # of the caller's arrays, if some are written
    check_workspace: dict[int, Callable[[Sequence[int]], None]] = field(default_factory=dict)  # likewise, by its size


class Runner:
    """`load(variant, device)` gives the launcher for a variant, compiling it if need be."""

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
        self._written = [n for n, spec in enumerate(self._specs) if spec.output]
        self._labels = [spec.label for spec in self._specs]
        self._by_value = [spec for spec in signature.tensors if spec.by_value]
        self._options = [(n, spec) for n, spec in enumerate(self._specs) if spec.options]
        self._indexed = signature.has_indices
        self._keys: dict[Any, str] = {spec.name: spec.name for spec in signature.tensors}
        self._keys |= {spec.uid: spec.name for spec in signature.tensors if spec.uid is not None}
        self._input_names = {spec.name for spec in signature.tensors if not spec.output}
        views = {name for variant in variants for pair in variant.views for name in pair}
        self._in_views = [n for n, spec in enumerate(self._inputs) if spec.name in views]
        queries = [node.q for node in signature.nodes[:1]]
        self._first_query = next((n for n, spec in enumerate(self._inputs) if spec.name in queries), 0)
        assert BASE_ALIGNMENT % target.alignment == 0
        self._calls: dict[object, _CheckedCall] = {}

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
        if needs_grad := tracked(given.values()):
            name = next(name for name, x in given.items() if x is needs_grad[0])
            raise GradientError(
                f"{name} requires a gradient, but execute has no derivative; detach it, or use torch.no_grad()"
            )
        arrays = [describe(spec.name, given[spec.name]) for spec in self._specs]
        for n in range(len(self._inputs), len(arrays)):
            if arrays[n].owner is not (x := given[self._specs[n].name]):  # a copy, in this machine's byte order
                check_writeable(f"the output {self._labels[n]}", x)
            if len(arrays[n].shape) != len(self._specs[n].shape):
                arrays[n] = _with_rank(arrays[n], len(self._specs[n].shape))
        written = [workspace, *[x.owner for x in arrays[len(self._inputs) :]]]
        values = tuple([bits_of(spec, given[spec.name]) for spec in self._by_value])
        call = self._prepared(arrays, values)
        if call.check_overlap:
            call.check_overlap([x.address for x in arrays])
        self._launch(call, arrays, values, workspace)
        mark_written(written)

    def call(self, inputs: Mapping[str, Any], strides: Strides = _DENSE, into: Sequence[Array] = ()) -> dict[str, Any]:
        """Writes the first outputs `into` the caller's arrays, and returns the others as new ones.

        `strides` are for new outputs whose strides the graph leaves free; the default is dense.
        """
        arrays, values = self._split_inputs(inputs)
        arrays += into
        call, like = self._prepared(arrays, values, strides), arrays[self._first_query]
        if call.check_overlap:
            call.check_overlap([x.address for x in arrays])
        for n, steps in call.restrides.items():
            arrays[n] = in_graph_order(self._inputs[n], arrays[n], steps)
        outputs = {name: new_array(name, like, shape, steps, dtype) for name, shape, steps, dtype in call.outputs}
        arrays += outputs.values()
        for n in range(len(arrays) - len(outputs), len(arrays)):  # an allocator may not give the layout asked for
            if arrays[n].strides != call.arrays[n].strides or arrays[n].address % BASE_ALIGNMENT:
                call = self._prepared(arrays, values)
                break
        self._launch(call, arrays, values, None)
        return {name: as_result(output, like) for name, output in outputs.items()}

    def plan(self, inputs: Mapping[str, Any], strides: Strides, into: Sequence[Array] = ()) -> PlannedCall | None:
        """`call` as data, for inputs that are fake tensors; or None if it does more than allocate and launch."""
        arrays, values = self._split_inputs(inputs)
        arrays += into
        fakes, on_host = tuple(x for x in arrays if isinstance(x, FakeTensor)), arrays[0].device == HOST
        if len(fakes) < len(arrays):
            return None
        written = tuple([n for n in self._written if n < len(arrays)])
        if not all(has_nested_strides(arrays[n]) for n in written):  # only real addresses show if it overlaps itself
            return None
        call = self._check(arrays, values, strides)
        if call.restrides or call.repacks or not isinstance(call.launcher, InPlace | None):
            return None
        new = call.outputs + [("", (padded_workspace(call.workspace_bytes),), None, "u8")] * bool(call.workspace_bytes)
        positions = [*(x.owner for x in fakes), *range(-len(new), 0), -1]  # the last is a dummy, if no workspace
        spans = tuple([(positions[n], call.arrays[n].offset, call.arrays[n].buffer_bytes) for n in call.buffers])
        has_values = bool(self._indexed or self._options) and on_host
        given = fakes if has_values or written else ()
        checks = (given, written, self._labels, values if has_values else None)
        return PlannedCall(self.signature, tuple(new), call.launcher, call.sized, spans, *checks)

    def _split_inputs(self, inputs: Mapping[str, Any]) -> tuple[list[Array], tuple[int, ...]]:
        """The inputs in memory, and the bits of those that are passed by value."""
        given = self.defaults | dict(inputs) if self.defaults else inputs
        if given.keys() != self._input_names:
            raise _wrong_names(given, [spec for spec in self.signature.tensors if not spec.output])
        arrays = [describe(spec.name, given[spec.name]) for spec in self._inputs]
        return arrays, tuple([apply(bits_of, spec, given[spec.name]) for spec in self._by_value])

    def _named(self, arrays: Sequence[Array]) -> dict[str, Array]:
        return {spec.name: array for spec, array in zip(self._specs, arrays, strict=False)}

    def _prepared(self, arrays: list[Array], values: tuple[int, ...], strides: Strides = _DENSE) -> _CheckedCall:
        """The cached result of `_check`, ready to start. Values in host memory are checked on every call."""
        layouts = [(x.shape, x.strides, x.dtype, x.device, x.writeable, x.address % BASE_ALIGNMENT) for x in arrays]
        shared = first_at_each([arrays[n].address for n in self._in_views]) if self._in_views else ()
        call = self._calls.get(key := (os.getpid(), values, shared, *strides.items(), *layouts))
        if (self._options or self._indexed) and arrays[0].device == HOST:
            if call is None:  # first the shapes, then the values, and only then is anything compiled
                self.signature.check_shapes(self._named(arrays))
            self._check_values(arrays, values)
        if call is None:
            given = [replace(x, owner=None, capsule=None) for x in arrays]
            call = self._check(list(given), values, strides)
            if written := [n for n in self._written if n < len(given)]:
                call.check_overlap = overlap_check(given, range(len(given)), written, self._labels)
            if call.launcher and call.sized:
                call.start = call.launcher.prepare(call.sized, [call.arrays[n] for n in call.buffers])
            remember(self._calls, key, call)
        return call

    def _launch(self, call: _CheckedCall, arrays: list[Array], values: tuple[int, ...], workspace: object) -> None:
        if call.repacks:
            copies = [copy_with_strides(x, call.repacks[n]) if n in call.repacks else x for n, x in enumerate(arrays)]
            self._launch(self._prepared(copies, values), copies, values, workspace)
            for n in call.repacks:
                if self._specs[n].output:
                    arrays[n].view()[...] = copies[n].view()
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
            check_option_tensor(spec, arrays[n].view())
        if self._indexed:
            named = self._named(arrays)
            self.signature.check_indices(named, lambda name: named[name].view(), values)

    def _check(self, arrays: list[Array], values: Sequence[int], strides: Strides) -> _CheckedCall:
        """Checks and sizes a call, and compiles its variant. `arrays` holds the inputs, and perhaps the outputs."""
        call = _CheckedCall(arrays=arrays)
        if len(arrays) < len(self._specs):
            self._lay_out_new_arrays(call, strides)
        named = self._named(arrays)
        dims = self.signature.check(named)
        if not any(array.size for array in arrays[len(self._inputs) :]):
            return call
        for n, (spec, array) in enumerate(zip(self._specs, arrays, strict=True)):
            if self.target.driver != CPU_DRIVER and (steps := strides_for_gpu(spec, array)) is not None:
                call.repacks[n] = steps
            elif array.buffer_bytes > self.target.max_buffer_bytes:
                raise self._too_large(spec.label, array.buffer_bytes)
        if call.repacks:
            return call
        variant = choose_variant(self.variants, dims, named, self.target.alignment)
        call.launcher = launcher = self._load(variant, arrays[0].device)
        bits = {spec.name: value for spec, value in zip(self._by_value, values, strict=True)}
        call.sized = sized = launcher.plan.sized(named, dims, bits, launcher.processors)
        if sized.workspace_bytes > self.target.max_buffer_bytes:
            raise self._too_large("the workspace", sized.workspace_bytes)
        for launch in sized.launches:
            if launch.blocks >= 2**31:
                raise ArgumentError(f"these shapes need {launch.blocks} blocks; a launch has fewer than 2^31")
        if self.target.driver == CPU_DRIVER:
            sized.work = self.signature.work(named)
        call.workspace_bytes = sized.workspace_bytes
        arrays.append(replace(_NO_WORKSPACE, shape=(sized.workspace_bytes,)))
        call.buffers = [[*named, None].index(buffer.name) for buffer in launcher.plan.buffers]
        return call

    def _lay_out_new_arrays(self, call: _CheckedCall, strides: Strides) -> None:
        """Adds the outputs to `call.arrays`, and replaces each host input that lacks the graph's strides by a copy."""

        addresses = count(WORKSPACE_ALIGNMENT, WORKSPACE_ALIGNMENT)  # NumPy cannot view 0, and equal ones mean a view

        def aligned(shape: tuple[int, ...], steps: tuple[int, ...], dtype: str) -> Array:
            in_bytes = tuple([step * ITEMSIZES[dtype] for step in steps])
            return Array(next(addresses), shape, in_bytes, dtype, device, None, True)

        symbols, device = self.signature.check_shapes(self._named(call.arrays)), call.arrays[0].device
        for n, (spec, array) in enumerate(zip(self._inputs, call.arrays, strict=False)):
            known = dict(symbols.values)
            if problem := symbols.stride_mismatch(spec, array):
                if device != HOST:
                    raise ArgumentError(problem)
                symbols.values = known
                call.arrays[n] = aligned(array.shape, symbols.strides(spec), spec.dtype)
                call.restrides[n] = call.arrays[n].strides
        for spec in self._specs[len(call.arrays) :]:
            shape, steps = symbols.shape(spec), symbols.strides(spec) if spec.strides else strides.get(spec.name)
            call.outputs.append((spec.name, shape, steps, spec.dtype))
            call.arrays.append(aligned(shape, steps or dense_strides(shape), spec.dtype))

    def _too_large(self, name: str, size: int) -> ArgumentError:
        return ArgumentError(
            f"{name} spans {size} bytes; {self.target.name} takes at most {self.target.max_buffer_bytes}"
        )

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
        if (check := call.check_workspace.get(size)) is None:
            layouts, last = [*call.arrays[: len(arrays)], replace(_NO_WORKSPACE, shape=(size,))], len(arrays)
            check = overlap_check(layouts, range(last + 1), [last], [*self._labels, "workspace"], role="")
            call.check_workspace = {size: check}
        check([x.address for x in (*arrays, workspace)])
        return _aligned(workspace, call)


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


def first_at_each(addresses: list[int]) -> tuple[int, ...]:
    """For each address, the first position that has it. This is all that a variant's views ask of the addresses."""
    return tuple(map(addresses.index, addresses))


def remember(table: dict[object, T], key: object, value: T, limit: int = _MAX_CACHED_LAYOUTS) -> T:
    """Inserts into a bounded cache. A full one is cleared, which needs no lock; hot entries soon return."""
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
