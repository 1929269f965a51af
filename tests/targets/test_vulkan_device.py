"""Vulkan kernels run through IREE on the device that is present. `.ci/lavapipe` installs one."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mod_cases import EXPRESSIONS, operands, value_of
from range_cases import scaled
from vulkan_cases import assert_accurate, capped, gathered, graph, masked

import attncc
from attncc.core.errors import DeviceError
from attncc.random_inputs import random_inputs
from attncc.runtime.iree_launch import timed_without_copies
from attncc.runtime.vulkan_device import find_device
from attncc.targets import find_target

GENERIC = "vulkan:generic"


@pytest.fixture(autouse=True)
def device():
    try:
        return find_device()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=[GENERIC, "vulkan"])
def target(request, device):
    if request.param == "vulkan" and not find_target("vulkan").matrix:
        pytest.skip(f"{device.name} has no cooperative matrices")
    return request.param


def check(g, target, inputs=None):
    inputs = inputs or random_inputs(g, None)
    outputs = attncc.compile(g, target, lazy=True)(**inputs)
    assert_accurate(g, inputs, outputs)
    return outputs


@pytest.mark.sampled(1)
def test_the_capped_graph(target):
    check(graph("f16", 40, 48, 16, more=capped), target)


@pytest.mark.sampled(1)
def test_rows_without_keys_are_exact(target):
    """Whole blocks have none, so their loops over keys never run. With few blocks, each then takes another program."""
    g = graph("f16", 300, 24, 16, window=(5, 2), align="bottom_right")
    outputs = check(g, replace(find_target(target), max_blocks=2))
    assert not outputs["o"][:, :, :274].any() and outputs["o"][:, :, 274].any()
    assert (outputs["lse"][:, :, :274] == -np.inf).all()


@pytest.mark.sampled(1)
def test_any_lengths_and_strides(target):
    g = graph("f16", "Sq", "Skv", 13, 7, more=masked)
    for queries, keys in ((19, 70), (33, 101)):
        inputs = random_inputs(g, {"Sq": queries, "Skv": keys})
        inputs["q"] = np.asfortranarray(inputs["q"])
        inputs["k"] = inputs["k"][:, :, ::-1]
        inputs["bias"][:, 3:40] = -np.inf
        check(g, target, inputs)


@pytest.mark.parametrize("g", [graph("bf16", 33, 40, 24, causal=True), graph("f32", 70, 45, 72, more=gathered)])
@pytest.mark.sampled(1)
def test_types_that_stay_off_the_matrix_units(g):
    check(g, "vulkan")


def test_every_expression_of_a_mod():
    """With one key whose score is 0, the log-sum-exp is what the mod adds. Head h takes expression h."""
    values, g = operands(32), attncc.Graph("g", io_dtype="f32")
    tables = {name: g.tensor(name, (32,), dtype="f32" if name in "xy" else "i32") for name in values}

    def finite(x):
        return np.where(np.isnan(x * 1.0), 777.0, np.clip(x * 1.0, -1e12, 1e12))

    def mod(s, b, h, i, j):
        row = {name: table[i] if name in "xy" else table[i].astype(np.int64) for name, table in tables.items()}
        return s + sum(np.where(h == n, finite(value_of(x, row)), 0.0) for n, x in enumerate(EXPRESSIONS))

    q, k = g.tensor("q", (1, len(EXPRESSIONS), 32, 16)), g.tensor("k", (1, 1, 1, 16))
    g.output(g.sdpa(q, k, k, score_mod=mod).lse, "lse")
    inputs = {name: x.astype(np.float32 if name in "xy" else np.int32) for name, x in values.items()}
    inputs |= {"q": np.zeros((1, len(EXPRESSIONS), 32, 16), np.float32), "k": np.zeros((1, 1, 1, 16), np.float32)}
    found, expected = attncc.compile(g, GENERIC)(**inputs)["lse"][0], attncc.reference(g, **inputs)["lse"][0]
    wrong = [x for x, a, b in zip(EXPRESSIONS, found, expected, strict=True) if not np.allclose(a, b, 1e-5, 1e-6)]
    assert not wrong


def test_the_generic_kernel_runs_on_narrower_subgroups(device):
    """It also shows that a process which has used the device ends cleanly."""
    if "llvmpipe" not in device.name:
        pytest.skip("only lavapipe lets a test choose the size of a subgroup")
    script = (
        "import attncc, vulkan_cases as cases; from attncc.runtime.vulkan_device import find_device\n"
        "from attncc.random_inputs import random_inputs\n"
        "g = cases.graph('f16', 40, 48, 16, more=cases.capped); inputs = random_inputs(g, None)\n"
        "cases.assert_accurate(g, inputs, attncc.compile(g, 'vulkan:generic')(**inputs))\n"
        "print(find_device().subgroups)"
    )
    environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": "128"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1] / "support", env=environment, capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b"(4,)\n"), done.stderr.decode()


@pytest.mark.sampled(1)
def test_a_saved_kernel_for_other_matrices_is_rebuilt(device, tmp_path):
    if (8, 16, 16) in device.matrices:
        pytest.skip(f"{device.name} has these matrices")
    g = graph("f16", 8, 16, 16)
    kernel, inputs = attncc.compile(g, "vulkan:intel-xe2"), random_inputs(g, None)
    with pytest.raises(DeviceError, match="vulkan:intel-xe2 needs 8x16x16 cooperative matrices"):
        kernel(**inputs)
    kernel.save(tmp_path / "xe2.attn")
    assert_accurate(g, inputs, attncc.load(tmp_path / "xe2.attn")(**inputs))


def test_a_buffer_past_the_devices_limit_is_refused(monkeypatch, device):
    monkeypatch.setattr("attncc.runtime.iree_launch.find_device", lambda: replace(device, max_buffer_bytes=3000))
    with pytest.raises(attncc.Error, match=r"bias spans \d+ bytes; .* takes at most 3000"):
        check(graph("f16", 40, 48, 16, more=capped), GENERIC)


def test_a_call_can_be_repeated_without_its_copies():
    with timed_without_copies(3) as seconds:
        check(graph("f16", 40, 48, 16, more=capped), GENERIC)
    check(graph("f16", 40, 48, 16, more=capped), GENERIC)
    assert len(seconds) == 3


@pytest.mark.parametrize("name", ["vulkan", "vulkan:generic"])
@pytest.mark.sampled(1)
def test_subnormal_f16_is_kept(name):
    case = scaled("f16", q=-14, k=13, v=-15)
    case.assert_right(attncc.compile(case.graph(), name, lazy=True)(**case.arrays))
