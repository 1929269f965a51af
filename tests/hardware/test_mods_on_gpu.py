"""Mods against the same lines run eagerly on the CPU. Each kernel holds two dozen of them."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

from eager_mods import Program, check_edges  # noqa: E402

import attncc  # noqa: E402
from attncc.testing.reference import as_numpy  # noqa: E402

libraries = pytest.mark.parametrize("lib", [torch, np], ids=["torch", "numpy"])


def on_gpu(x):
    source = x.astype(np.float32) if x.dtype.name == "bfloat16" else x
    return torch.tensor(source).to("cuda", getattr(torch, x.dtype.name))


def runner(target):
    """Captures are moved here, so that a mod still reads the arrays of its own library."""

    def run(graph, inputs):
        arrays = {name: on_gpu(as_numpy(name, x)) for name, x in (graph.captured | inputs).items()}
        found = attncc.compile(graph, target=target, lazy=True)(**arrays)
        return {name: as_numpy(name, x) for name, x in found.items()}

    return run


@libraries
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_whole_results_are_whole(lib, dtype, target):
    check_edges(lib, runner(target), dtype=dtype)


@libraries
@pytest.mark.parametrize("seed", range(2))
def test_random_mods(lib, seed, target):
    program, run = Program(lib, seed), runner(target)
    assert program.check_decisions(run) and program.check_scores(run)
    if lib is torch:
        program.check_gradients(run)
