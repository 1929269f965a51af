"""Layers that share their kernels, launched one straight after another."""

import pickle

import pytest
from layer_cases import assert_right, layers

import attncc
from attncc.random_inputs import random_inputs

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("shape", [(2, 4, 700, 64), ("B", 4, "S", 64)], ids=["static", "symbolic"])
def test_each_layer_has_its_own_tensors(target, shape):
    graph = layers(6, shape, "f16")
    inputs = random_inputs(graph, {"B": 2, "S": 700} if "B" in shape else {})
    kernel = attncc.compile(graph, target, lazy=True)
    assert_right(graph, inputs, kernel(**inputs))  # through IREE's host function
    on_device = {name: torch.from_numpy(x).cuda() for name, x in inputs.items()}
    for each in (kernel, pickle.loads(pickle.dumps(kernel))):
        assert_right(graph, inputs, {"o": each(**on_device)["o"].cpu().numpy()})
