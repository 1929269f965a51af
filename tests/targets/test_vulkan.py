"""The Vulkan targets without a device: their SPIR-V is validated, and their kernels are simulated."""

import re
import shutil
import struct
import subprocess
from collections import Counter
from dataclasses import replace

import pytest
from vulkan_cases import ARC, H100, LAVAPIPE, TARGETS, assert_accurate, capped, gathered, graph, masked

import attncc
from attncc.compiler import pipeline
from attncc.compiler.builder import Builder
from attncc.core.errors import DeviceError
from attncc.passes.target import Target, TileRule, Tiling
from attncc.random_inputs import random_inputs
from attncc.simulator import simulate
from attncc.targets import find_target
from attncc.targets.vulkan import target_for

MULTIPLY_ADD, SHUFFLE_XOR = 4459, 346  # SPIR-V's opcodes


def builder_of(g, target):
    return Builder(g.to_mlir(), target if isinstance(target, Target) else find_target(target))


def valid_shaders(g, target, variant=0):
    if not shutil.which("spirv-val"):
        pytest.skip("spirv-val is not installed; .ci/lavapipe installs it")
    builder = builder_of(g, target)
    shaders = list(builder.binary(builder.variants[variant]).code.values())
    for shader in shaders:
        done = subprocess.run(["spirv-val", "--target-env", "vulkan1.3", "-"], input=shader, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
    return shaders


def opcodes(shader):
    found, at = Counter(), 20
    while at < len(shader):
        opcode, words = struct.unpack_from("HH", shader, at)
        found[opcode] += 1
        at += 4 * words
    return found


@pytest.mark.parametrize("name", TARGETS)
def test_the_capped_graph_is_valid_and_uses_the_matrix_units(name):
    (shader,) = valid_shaders(graph("f16", 128, 256, 32, more=capped), TARGETS[name])
    assert (opcodes(shader)[MULTIPLY_ADD] > 0) == (name != "generic")
    assert (opcodes(shader)[SHUFFLE_XOR] > 0) == (name != "intel-xe")  # there a lane has a row to itself


def test_a_barrier_of_the_block_follows_every_fill_in_the_spirv():
    """The simulator sees the IR before IREE, which merges neighbouring barriers."""
    target = replace(target_for(H100), rules=(TileRule(Tiling(64, 32, warps=4, stages=1, lhs_in_registers=False)),))
    builder = builder_of(graph("f16", 128, 256, 32), target)
    (listing,) = builder.listings(builder.variants[0]).values()
    after_loads = re.split(r'(?:spirv.Load "StorageBuffer")', listing.decode())[1:]
    scopes = [found[1] for text in after_loads if (found := re.search(r"ControlBarrier <(\w+)>", text))]
    assert scopes == ["Workgroup"] * 3  # q, k and v


@pytest.mark.parametrize(("mma_dtype", "on_units"), [(None, False), ("f16", True)])
@pytest.mark.sampled(1)
def test_bf16_reaches_the_matrix_units_only_on_request(mma_dtype, on_units):
    (shader,) = valid_shaders(graph("bf16", 40, 48, 32, mma_dtype=mma_dtype), "vulkan:intel-xe2")
    assert (opcodes(shader)[MULTIPLY_ADD] > 0) == on_units


def test_arguments_past_the_push_constants_come_from_a_valid_set_up_kernel():
    shaders = valid_shaders(graph("f16", "Sq", "Skv", 16, more=masked), "vulkan:intel-xe", variant=-1)
    assert len(shaders) == 2


CASES = {
    "causal": graph("f16", 70, 45, 32, causal=True),
    "one query": graph("f16", 1, 33, 32, more=capped),
    "empty rows": graph("f16", 40, 24, 32, window=(5, 2), align="bottom_right"),
    "odd sizes": graph("f16", 19, 37, 21, 9, more=masked),
    "bf16": graph("bf16", 17, 32, 24, more=masked),
    "f32": graph("f32", 9, 21, 40, more=gathered),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["intel-xe", "intel-xe2", "generic", "16x16x16"])
@pytest.mark.sampled(6)
def test_simulated(name, case):
    inputs = random_inputs(CASES[case], None)
    assert_accurate(CASES[case], inputs, simulate(CASES[case], TARGETS[name], inputs))


@pytest.mark.parametrize("name", ["intel-xe2", "generic", "16x8x16"])
@pytest.mark.sampled(1)
def test_the_largest_head_simulated(name):
    g = graph("f16", 3, 18, 576, 144)
    inputs = random_inputs(g, None)
    assert_accurate(g, inputs, simulate(g, TARGETS[name], inputs))


@pytest.mark.parametrize("target", ["vulkan:intel-xe2", target_for(H100), target_for(LAVAPIPE)], ids=["xe2", "16", "8"])
@pytest.mark.sampled(1)
def test_every_rule_fits_the_shared_memory(target):
    target = target if isinstance(target, Target) else find_target(target)
    for rule in target.rules:
        g = graph("f16" if rule.itemsize == 2 else "f32", 256, 256, rule.head)
        alone = replace(target, rules=(replace(rule, queries=256, keys=256),))
        builder = builder_of(g, alone)
        assert "sched.pipeline" in builder.text(builder.variants[0], "scheduled")
    assert {(rule.head, rule.itemsize) for rule in target.rules} >= {(576, 2 if target.matrix else 4), (576, 4)}


def test_a_larger_head_is_refused():
    with pytest.raises(attncc.Error, match="head size 600 is more than vulkan:generic takes"):
        pipeline.variants_of(graph("f16", 8, 8, 600).to_mlir(), find_target("vulkan:generic"))


@pytest.mark.parametrize(
    ("device", "matrix", "subgroup"),
    [
        (H100, (16, 16, 16), 32),
        (ARC, (8, 8, 16), 8),
        (replace(ARC, subgroups=(16, 32), matrices=((8, 16, 16),)), (8, 16, 16), 16),
        (LAVAPIPE, (8, 8, 8), 8),
        (replace(H100, subgroups=(64,)), None, 4),
        (replace(H100, matrices=()), None, 4),
    ],
)
def test_the_bare_target_follows_the_device(device, matrix, subgroup):
    target = target_for(device)
    assert (target.matrix, target.subgroup, target.shared_bytes) == (matrix, subgroup, device.shared_bytes)


def test_a_device_refuses_what_it_lacks_by_name():
    with pytest.raises(DeviceError, match="xe needs 8x8x16 cooperative matrices; H100 has 16x16x16, 16x8x16"):
        H100.check_target("xe", 8, (8, 8, 16))
    with pytest.raises(DeviceError, match="needs subgroups of 64; Arc has 8, 16, 32"):
        ARC.check_target("wide", 64, (8, 8, 16))
    with pytest.raises(DeviceError, match="subgroups of 4 or more that can shuffle; Arc has 1"):
        replace(ARC, subgroups=(1,)).check_target("generic", 0, ())
    with pytest.raises(DeviceError, match="40000 bytes of shared memory; lavapipe has 32768"):
        LAVAPIPE.check_shaders([], 40000)
    shaders = valid_shaders(graph("f16", 128, 256, 32, more=capped), "vulkan:intel-xe2")
    replace(ARC, lacks=(10,)).check_shaders(shaders, 0)
    with pytest.raises(DeviceError, match="needs shaderFloat16, which Arc lacks"):
        replace(ARC, lacks=(9, 10)).check_shaders(shaders, 0)


def test_a_graph_without_work_compiles():
    g = attncc.Graph()
    g.output(g.softmax(g.tensor("x", (2, 0, 8))), "o")
    builder = Builder(g.to_mlir(), find_target("vulkan:generic"))
    assert builder.binary(builder.variants[0]).code == {}
