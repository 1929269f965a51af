"""A kernel can be pickled and copied, however it was got and whether or not it has run."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from released_files import FORMATS, assert_as_released

import attncc
from attncc.runtime import saved

COPIERS = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
X = np.arange(16, dtype=np.float32).reshape(2, 8)


def scaling(factors):
    g = attncc.Graph()
    g.output(g.tensor("x", (2, 8)) * attncc.capture(factors), "y")
    return g


@pytest.mark.parametrize("copier", COPIERS)
def test_a_compiled_kernel_keeps_its_captures_and_its_graph_as_it_was(copier):
    graph = scaling(factors := np.full(8, 3, np.float32))
    kernel = attncc.compile(graph)
    kernel(x=X)
    graph.tensor("later", (1,))
    twin = copier(kernel)
    factors[:] = 5
    assert isinstance(twin, attncc.Kernel) and repr(twin) == repr(kernel)
    assert np.array_equal(twin(x=X)["y"], X * (5 if copier is copy.copy else 3))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_loaded_kernel_keeps_its_code(copier):
    assert_as_released(path := FORMATS / "2/forward.cpu.attn", kernel := attncc.load(path))
    twin = copier(kernel)
    assert isinstance(twin._source, saved.SavedKernel)
    assert_as_released(path, twin)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_gpus_kernel_is_copied_without_its_device(copier):
    compiled = attncc.compile(scaling(X), "cuda:sm_80", lazy=True)
    assert copier(compiled).target == "cuda:sm_80"
    twin = copier(attncc.load(FORMATS / "2/forward.sm_90a.attn"))
    assert twin._chosen.cache_info().misses == 0
    assert repr(twin).startswith("<attncc.Kernel (q, k, v, capture0) -> (o, lse)")


def test_a_loaded_kernel_is_unpickled_without_the_compiler():
    script = "import sys, pickle; sys.modules['iree.compiler'] = None; print(pickle.load(sys.stdin.buffer).target)"
    data = pickle.dumps(attncc.load(FORMATS / "2/forward.cpu.attn"))
    assert subprocess.run([sys.executable, "-c", script], input=data, capture_output=True).stdout == b"cpu\n"


def test_the_copy_of_a_model_captures_its_own_parameter():
    torch = pytest.importorskip("torch")
    model, x = torch.nn.Module(), torch.from_numpy(X)
    model.factors = torch.nn.Parameter(torch.full((8,), 3.0))
    model.kernel, model.of_a_result = (attncc.compile(scaling(y)) for y in (model.factors, model.factors * 2))
    twin = copy.deepcopy(model)
    with torch.no_grad():
        twin.factors.fill_(5)
        found = [kernel(x=x)["y"] for kernel in (model.kernel, twin.kernel, twin.of_a_result)]
    assert all(torch.equal(y, x * factor) for y, factor in zip(found, (3, 5, 6), strict=True))
