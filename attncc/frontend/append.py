"""One call of `append_kv`, run by a graph of one node. Only types, head counts and head sizes are compiled in."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

import numpy as np

from attncc.compiler.builder import Builder, target_info
from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.variant import MAX_DIM
from attncc.dialects.graph import Dim, graph_tensor_type
from attncc.dialects.graph.append import (
    CACHES,
    DESCALES,
    INDICES,
    INPUTS,
    OFFSETS,
    PER_TOKEN,
    TABLES,
    AppendKvOp,
    append_problem,
    batch_of,
    tokens_of,
)
from attncc.runtime.arrays import HOST, Array, check_writeable, default_target, describe
from attncc.runtime.autograd import mark_written
from attncc.runtime.replay import apply
from attncc.runtime.runner import Runner
from attncc.targets import find_target

from .append_checks import AppendSignature, checked_descale
from .call_cache import BoundKernel, cached_call
from .graph import Graph
from .kernel import Kernel
from .tensors import Result

FLAGS = ("rotary_interleaved", "q_advances")
_Declared = tuple[str, tuple[Dim, ...], str, tuple[Dim, ...] | None]  # a name, a shape, a type and strides
_Structure = tuple[tuple[_Declared, ...], tuple[bool, ...]]  # the inputs and caches; and the flags


def append(given: Mapping[str, Any], target: str | None = None) -> tuple[Any, Any]:
    """`attncc.append_kv` without PyTorch's tracing. `given` holds the arguments that are not None."""
    caches = [given.get(name) for name in CACHES]
    for name, cache in zip(CACHES, caches, strict=True):
        check_writeable(name, cache)
    others = dict(given)
    outputs = cached_call(_bind, (others.pop("k", None),), others, target)
    mark_written(caches)
    return outputs.get("q_rotated"), outputs.get("seq_len_kv")


def _bind(arrays: Sequence[Any], others: Mapping[str, Any], mods: object, target: str | None) -> BoundKernel:
    if not isinstance(target, str | None):
        raise ArgumentTypeError(f'target was {target!r:.60}; it must be a name such as "cpu" or "cuda"')
    structure, bound = structure_of({"k": arrays[0], **others})
    runner = _runner_for(structure, default_target(bound["k"]) if target is None else target)
    caches = [bound.pop(name) for name in CACHES if name in bound]
    return BoundKernel(runner, bound, {}, caches)


def structure_of(given: Mapping[str, Any]) -> tuple[_Structure, dict[str, Any]]:
    """Checks a call's types and sizes. Returns all that its code depends on, and what is bound to each tensor."""
    for name in FLAGS:
        if not isinstance(flag := given[name], bool | np.bool_):
            raise ArgumentTypeError(f"{name} was {flag!r:.60}; it must be True or False")
    names = [name for name in (*INPUTS, *CACHES) if name in given]
    arrays = {name: describe(name, given[name]) for name in names if name not in DESCALES}
    bound: dict[str, Any] = arrays | {
        name: _descale(name, given[name], arrays["k"]) for name in DESCALES if name in given
    }
    real = "f64" if any(x.dtype == "f64" for x in arrays.values()) else "f32"
    types = {name: x.dtype if isinstance(x, Array) else real for name, x in bound.items()}
    shapes = {name: x.shape for name, x in arrays.items()}
    if problem := append_problem(shapes, types):
        raise (ArgumentTypeError if " has type " in problem else ArgumentError)(problem)
    _check_sizes(shapes)
    for name in DESCALES:
        if isinstance(x := bound.get(name), Array):
            bound[name] = _broadcast(name, x, (batch_of(shapes), shapes["k"][1]))
    symbols = _symbolic_shapes(shapes)
    declared = [
        (name, symbols[name], x.dtype, _strides(name, x)) if isinstance(x, Array) else (name, (), real, None)
        for name, x in bound.items()
    ]
    return (tuple(declared), tuple([bool(given[name]) for name in FLAGS])), bound


def _descale(name: str, x: Any, k: Array) -> Array | float:
    """A number, if it is one or if PyTorch would take it for one beside a tensor on any device."""
    if not isinstance(x, int | float) or isinstance(x, bool):
        if not hasattr(x, "shape"):
            raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be a number or a tensor")
        x = describe(name, x)
        if x.device != HOST or x.size != 1 or (x.shape and k.device == HOST):
            return x
        x = x.item()
    return apply(checked_descale, name, x)


def _broadcast(name: str, x: Array, shape: tuple[Any, int]) -> Array:
    if len(x.shape) > 2 or any(size not in (1, full) for size, full in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ArgumentError(f"{name} has shape {x.shape}; it must broadcast to {shape}")
    return replace(x, shape=shape, strides=(0, 0, *x.steps)[-2:])


def _check_sizes(shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Keeps every index within 32 bits, and gives the kernel something to read wherever it clamps one."""
    rows = {name: math.prod(shapes.get(name, (0, 0))[:-1]) for name in "kq"}
    pages, _, page_size, _ = shapes["k_cache"]
    entries = shapes["page_table"][1] if "page_table" in shapes else pages if "slot_mapping" in shapes else 1
    if rows["k"] + rows["q"] > MAX_DIM or entries * page_size > MAX_DIM:
        raise ArgumentError("k and q may have up to 2^30 rows between them, and an index may reach up to 2^30 keys")
    for name, shape in shapes.items():
        needed = rows["k"] if name in (*CACHES, "page_table") else rows["k"] + rows["q"]
        if name in (*CACHES, *TABLES, *INDICES) and needed and 0 in shape:
            raise ArgumentError(f"{name} has shape {shape}; it must not be empty while there are new tokens")
    batch = shapes.get("cache_seqlens", (0,))[0]
    if "page_table" not in shapes and "cache_batch_idx" not in shapes and pages < batch:
        raise ArgumentError(
            f"k_cache has {pages} rows; without cache_batch_idx it needs one for each of {batch} sequences"
        )


def _symbolic_shapes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[Dim, ...]]:
    def rows(name: str, tokens: str) -> tuple[Dim, ...]:
        heads, size = int(shapes[name][1]), int(shapes[name][-1])
        return ("B", heads, tokens, size) if len(shapes[name]) == 4 else (tokens, heads, size)

    found: dict[str, tuple[Dim, ...]] = dict.fromkeys(INDICES, ("B",)) | dict.fromkeys(OFFSETS, ("B + 1",))
    found |= {
        name: rows(name, "Sq" if name == "q" and "positions" not in shapes else "S") for name in "kvq" if name in shapes
    }
    heads = found["k"][1]
    found |= {name: ("pages", heads, "page_size", found[name[0]][-1]) for name in CACHES if name in shapes}
    found |= {name: ("positions", int(shapes[name][1])) for name in TABLES if name in shapes}
    found |= dict.fromkeys(PER_TOKEN, tokens_of(found["k"])) | {"page_table": ("B", "entries")}
    return found | dict.fromkeys(DESCALES, (batch_of({name: found[name] for name in shapes}), heads))


def _strides(name: str, x: Array) -> tuple[Dim, ...] | None:
    """Dense indices say so, which keeps a full call's arguments within what one launch can pass."""
    if name in INDICES and (x.strides[-1] == x.itemsize or x.shape[-1] <= 1) and x.elements_aligned:
        return (f"{name}.stride", 1)[-len(x.shape) :]
    return None


def graph_of(structure: _Structure) -> Graph:
    (declared, flags), graph = structure, Graph("append_kv")
    inputs = {
        name: graph.tensor(name, shape, dtype=dtype, strides=strides) if shape else graph._declare_value(name, dtype)
        for name, shape, dtype, strides in declared
        if name not in CACHES
    }
    like = {name: (shape, dtype) for name, shape, dtype, _ in declared}
    like |= {"q_rotated": like.get("q", ((), "")), "seq_len_kv": (("B",), "i32")}
    outputs = AppendKvOp.outputs_for(tuple(inputs))
    with graph._building(), graph._after_nodes():
        types = [graph_tensor_type(like[name][0], dtypes.MLIR[like[name][1]]) for name in outputs]
        attributes = dict(zip(FLAGS, flags, strict=True)) | {"cache_shape": like["k_cache"][0][:3]}
        node = AppendKvOp.create(
            [x._value for x in inputs.values()], types, inputs=list(inputs), outputs=outputs, **attributes
        )
        results = [Result.of(x, graph) for x in node.results]
    for result in results:
        graph.output(result, result.name, strides=None if result.name in CACHES else _token_major(result.shape))
    return graph


def _token_major(shape: Sequence[Any]) -> tuple[Dim, ...]:
    """Strides by which a token's heads lie together, as a projection leaves them."""
    if len(shape) == 1:
        return (1,)
    heads, size = shape[1], shape[-1]
    return (heads * size, size, 1) if len(shape) == 3 else ("q_rotated.stride", size, heads * size, 1)


@lru_cache(maxsize=64)
def _runner_for(structure: _Structure, target: str) -> Runner:
    builder = Builder(text := graph_of(structure).to_mlir(), find_target(target))
    plain = {field.name: getattr(builder.signature, field.name) for field in fields(builder.signature)}
    builder.signature = AppendSignature(**plain, q_advances=structure[1][FLAGS.index("q_advances")])
    return Kernel(builder, target_info(builder.target, "bf16" in text), {})._runner
