"""Kernels with more buffers than bindings reach the surplus by addresses in the workspace."""

from dataclasses import replace

import numpy as np
import pytest
from runtime_cases import assert_accurate, many_buffers_graph

import attncc
from attncc.random_inputs import random_inputs
from attncc.runtime.vulkan_device import find_device
from attncc.simulator import simulate


def test_the_cpu_follows_arrays_that_move_between_calls():
    graph = many_buffers_graph("f32", 40)
    kernel = attncc.compile(graph, lazy=True)
    inputs = random_inputs(graph)
    assert_accurate(graph, inputs, kernel(**inputs))
    moved = inputs | {name: np.float32([0, *-np.asarray(x)])[1:] for name, x in graph.captured.items()}
    assert len(graph.captured) == 40
    assert_accurate(graph, moved, kernel(**moved))


@pytest.mark.parametrize("target", ["cuda:sm_90a", "rocm:gfx942"])
def test_simulated_gpus(target):
    graph = many_buffers_graph("f16", 40)
    inputs = random_inputs(graph)
    assert_accurate(graph, inputs, simulate(graph, target, inputs))


def test_vulkan_has_no_addresses_and_refuses():
    with pytest.raises(attncc.ArgumentError, match=r"uses 33 buffers \(.*\); vulkan:generic binds at most 32"):
        attncc.compile(many_buffers_graph("f32", 28), "vulkan:generic")


def test_vulkan_runs_32_buffers_if_the_device_does():
    try:
        device = find_device()
    except attncc.DeviceError as error:
        pytest.skip(str(error))
    with pytest.raises(attncc.DeviceError, match=r"uses 32 buffers; .* binds at most 31"):
        replace(device, max_bindings=31).check_bindings(32)
    graph = many_buffers_graph("f32", 27)  # with q, k, v, o and the workspace
    inputs = random_inputs(graph)
    assert_accurate(graph, inputs, attncc.compile(graph, "vulkan:generic", lazy=True)(**inputs))
