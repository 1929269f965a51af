"""Hopper's order of query blocks under a block-sparse mask, in the tile interpreter."""

from dataclasses import replace

import numpy as np
import pytest

import attncc
from attncc import accuracy
from attncc.interpreter import interpret
from attncc.passes.tiling.flash import tile_scheduler
from attncc.random_inputs import random_inputs
from attncc.targets import find_target


@pytest.mark.parametrize(("queries", "sorted_together"), [(1024, 256), (1100, 256), (1100, 4)])
@pytest.mark.sampled(1)
def test_every_block_runs_once_in_every_head(monkeypatch, queries, sorted_together):
    """With four processors the pairs move on at each head. A block that is missed leaves NaN."""
    monkeypatch.setattr(tile_scheduler, "SORTED_TOGETHER", sorted_together)
    document = attncc.capture(np.repeat(np.arange(4, dtype=np.int32), [500, 40, 400, 160]))
    graph = attncc.Graph(io_dtype="f16")
    q, k, v = (graph.tensor(name, (1, 3, queries, 96)) for name in "qkv")
    graph.output(graph.sdpa(q, k, v, mask_mod=lambda b, h, i, j: (document[i] == document[j]) & (j <= i)).o, "o")
    inputs = random_inputs(graph)
    outputs = interpret(graph, replace(find_target("cuda:sm_90a"), parallel_programs=4), inputs)
    assert accuracy.check(graph, inputs, outputs)["o"].passes
