"""The graphs and kernels in tests/formats, as releases wrote them, with inputs and the results that they had."""

from pathlib import Path

import numpy as np
import pytest

import attncc
from attncc.accuracy import low_precision_baseline, measure
from attncc.core.dtypes import NUMPY

FORMATS = Path(__file__).parents[1] / "formats"


def each(pattern):
    paths = sorted(FORMATS.glob(f"*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}-{path.name}")


def case_of(path):
    """The graph, its inputs and its outputs."""
    name = path.name.partition(".")[0]
    graph, stored = attncc.Graph.load(path.with_name(f"{name}.mlir")), np.load(path.with_name(f"{name}.npz"))
    inputs = {x.name: stored[f"in.{x.name}"].astype(NUMPY[x.dtype]) for x in graph.tensors if not x.is_output}
    return graph, inputs, {x.name: stored[f"out.{x.name}"] for x in graph.tensors if x.is_output}


def assert_as_released(path, run):
    """`run` is not given the captured array: a saved kernel has its own."""
    graph, inputs, expected = case_of(path)
    outputs = run(**{name: x for name, x in inputs.items() if not name.startswith("capture")})
    baseline = low_precision_baseline(graph, inputs)
    measured = {name: measure(outputs[name], x, baseline[name]) for name, x in expected.items()}
    assert all(x.passes for x in measured.values()), measured
