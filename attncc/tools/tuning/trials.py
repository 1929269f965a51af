"""The part of tuning that needs the device to itself: checking candidates, and timing them interleaved."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from attncc import accuracy
from attncc.bench.benchmark import random_inputs as inputs_of_benchmark
from attncc.bench.cases import Arrays, Case
from attncc.bench.implementations import Implementation, backward, torch_dtype
from attncc.bench.results import BenchSettings
from attncc.bench.timing import CLOCKS
from attncc.compiler.tuned_configs import Changes
from attncc.core.dtypes import FROM_NUMPY
from attncc.core.errors import ArgumentError
from attncc.frontend.graph import Graph
from attncc.frontend.kernel import Kernel, compile
from attncc.passes.target import Target
from attncc.random_inputs import random_inputs

from .compiling import Problem

_RAGGED_LENGTH = 613  # a prime, and longer than SHORT_KEYS
_MOST_EXACT_SCORES = 1 << 25
_FINEST = 2.0**-14  # below it, the order of a long sum in f32 matters


def inputs_of_case(case: Case, target: str, device: str) -> Arrays:
    inputs = inputs_of_benchmark(case, device)
    return {**inputs, **backward(case, inputs, target).saved} if case.backward else inputs


def inputs_of_graph(graph_text: str, dims: Mapping[str, int], captured: Arrays, device: str) -> Arrays:
    def moved(name: str, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        if min(x.strides, default=0) < 0:
            raise ArgumentError(f"{name} has a negative stride, which PyTorch cannot hold; tune a graph without one")
        strides = [stride // x.itemsize for stride in x.strides]
        count = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
        flat = torch.tensor(
            np.lib.stride_tricks.as_strided(x.reshape(x.shape or 1), (count,), (x.itemsize,)).view("u1")
        )
        return flat.to(device).view(torch_dtype(FROM_NUMPY[x.dtype])).as_strided(x.shape, strides)

    return {
        name: moved(name, x) for name, x in {**random_inputs(Graph.from_mlir(graph_text), dims), **captured}.items()
    }


@lru_cache(maxsize=64)
def _kernel(graph_text: str, target: Target) -> Kernel:
    return compile(Graph.from_mlir(graph_text), target, lazy=True)


def _implementation(problem: Problem, changes: Changes, inputs: Arrays) -> Implementation:
    kernel = _kernel(problem.graph_text, problem.target_with(changes))
    return Implementation(lambda: kernel(**inputs))


@lru_cache(maxsize=1)
def _baseline(problem: Problem) -> tuple[Arrays, Arrays]:
    """The inputs, and what the default tiling makes of them."""
    inputs = problem.inputs(BenchSettings(problem.target).device)
    return inputs, _implementation(problem, {}, inputs).call()


def agrees(found: Any, expected: Any, epsilon: float) -> bool:
    """Tilings round at different places, so an element may differ by a little of the size of its block of rows."""
    found, expected = (torch.atleast_2d(x.float()) for x in (found, expected))
    rows = expected.nan_to_num(0, 0, 0).abs().amax(-1).reshape(-1, 1, expected.shape[-2])
    blocks = torch.nn.functional.max_pool1d(rows, accuracy.BLOCK_ROWS, ceil_mode=True)
    size = blocks.repeat_interleave(accuracy.BLOCK_ROWS, -1)[..., : rows.shape[-1]].reshape(*expected.shape[:-1], 1)
    near = (found - expected).abs() <= 2 * epsilon * size
    return bool((near | (found == expected) | (found.isnan() & expected.isnan())).all())


def is_right(problem: Problem, changes: Changes) -> bool:
    """Whether every element agrees with the default tiling's."""
    inputs, expected = _baseline(problem)
    implementation, operand = _implementation(problem, changes, inputs), torch_dtype(problem.structure.split()[1])
    for x in implementation.call().values():  # the next call is given this memory, and must write all of it again
        x.copy_(torch.full((), torch.nan, device=x.device))
    del x
    return all(
        agrees(x, expected[name], max(torch.finfo(operand).eps, torch.finfo(x.dtype).eps, _FINEST))
        for name, x in implementation.call().items()
    )


def is_accurate(problem: Problem, changes: Changes) -> bool:
    """The accuracy check against float64, at lengths that leave ragged tiles. A graph that stays too large passes."""
    graph = Graph.from_mlir(problem.graph_text)
    q, k = (getattr(graph.nodes[-1], name, None) for name in "qk")
    dims = dict(problem.dims)
    if q is not None and k is not None and len(q.shape) == len(k.shape) == 4:
        for dim, most in ((q.shape[0], 1), (q.shape[2], _RAGGED_LENGTH), (k.shape[2], _RAGGED_LENGTH)):
            if isinstance(dim, str):
                dims[dim] = min(dims[dim], most)
        if math.prod(dims[x] if isinstance(x, str) else x for x in (*q.shape[:3], k.shape[2])) <= _MOST_EXACT_SCORES:
            inputs = random_inputs(graph, dims)
            outputs = _kernel(problem.graph_text, problem.target_with(changes))(**inputs)
            return all(x.passes for x in accuracy.check(graph, inputs, outputs).values())
    return True


def time_candidates(problem: Problem, candidates: Sequence[Changes], settings: BenchSettings) -> list[float]:
    """Microseconds a call."""
    inputs = _baseline(problem)[0]
    implementations = {
        str(number): _implementation(problem, changes, inputs) for number, changes in enumerate(candidates)
    }
    for implementation in implementations.values():
        implementation.call()
    return [timing.us for timing in CLOCKS[settings.family](implementations, settings).values()]
