"""A quick slice of the fuzzer, and proof that it sees what it is meant to."""

import numpy as np
import pytest
from click.testing import CliRunner
from xetla_cases import require

import attncc
import attncc.torch
from attncc.passes.target import SHORT_KEYS
from attncc.targets import TARGET_NAMES
from fuzz.campaign import main
from fuzz.options import Drawing
from fuzz.shapes import Scope, Shapes
from fuzz.torch_calls import ENTRIES, Call
from fuzz.trial import assert_sound, judge

GPUS = [name for name in TARGET_NAMES if name != "cpu"]
FORWARD_GRAPH = 16  # a seed that draws one, with the output o
FORWARD_FLEX = 11  # one that draws a forward of flex_attention, with a block mask


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(3)
def test_on_the_cpu(seed):
    assert_sound(Scope(), seed, range(10))


@pytest.mark.parametrize(("seed", "target"), list(enumerate(GPUS * 3, 100)))
@pytest.mark.sampled(4)
def test_in_the_simulator(seed, target):
    assert_sound(Scope(target, small=True), seed, range(2), simulated=True)


@pytest.mark.parametrize(("seed", "target"), list(enumerate(["vulkan", "vulkan:generic"] * 2, 200)))
@pytest.mark.sampled(1)
def test_on_vulkan(seed, target):
    require(target)
    assert_sound(Scope(target, small=True), seed, range(4))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sampled(1)
def test_through_pytorch(seed):
    assert_sound(Scope(torch=True), seed, range(3))


def test_calls_through_pytorch_often_have_a_neighbourhood_of_run_time_width_over_many_keys():
    calls = [Call(Scope(torch=True, heads=(8,)), seed, 0) for seed in range(40)]
    masks = [x.sources.get("mask", "") for x in calls if x.shape[3] > 512 and x.entry != "sdpa"]
    assert sum("// width" in mask and "% width" in mask for mask in masks) >= 5
    assert {x.entry for x in calls} == set(ENTRIES)


@pytest.mark.parametrize("small", [False, True])
def test_forwards_are_often_a_servers_batch_of_unequal_sequences_that_may_be_split(small):
    drawn = [Shapes(Scope(small=small, direction="forward", heads=(8,)), seed, 0) for seed in range(80)]
    served = [x for x in drawn if x.packed[0] and x.page and x.room[1] > SHORT_KEYS and len(set(x.lengths[1])) > 1]
    assert len(served) >= 8


def test_a_visible_tile_that_is_taken_for_empty_is_found(monkeypatch):
    create = attncc.torch.create_block_mask

    def faulty(mod, *sizes, **keywords):
        return create(lambda b, h, i, j: mod(b, h, i, j) & (j // 64 != 1 + i // 64), *sizes, **keywords)

    monkeypatch.setattr(attncc.torch, "create_block_mask", faulty)
    assert "out is off by" in "; ".join(judge(Scope(torch=True), False, FORWARD_FLEX, 0).faults)


@pytest.mark.parametrize("seed", range(12))
def test_the_cases_of_a_seed_share_a_graph(seed):
    drawings = [Drawing(Scope(small=True), seed, number) for number in range(3)]
    assert len({x.case.graph().to_mlir(locations=False) for x in drawings}) == 1
    assert len({x.case.arrays["q"].tobytes() for x in drawings}) == 3


@pytest.mark.parametrize(
    ("name", "where", "value", "message"),
    [
        ("o", lambda x: x[0, 0, 0, :1], np.nan, "o is off by inf"),
        ("o", lambda x: x[0, 0, 0, :1], 9, "o is off by"),
        ("o", lambda x: np.lib.stride_tricks.as_strided(x, (2,), (-64,))[1:], 0, "bytes around o were written"),
        ("v", lambda x: x[0, 0, 0, :1], 9, "the input v was written"),
    ],
    ids=["unwritten", "wrong", "stray", "input"],
)
def test_a_planted_fault_is_found(monkeypatch, name, where, value, message):
    execute = attncc.Kernel.execute

    def faulty(kernel, tensors, workspace):
        execute(kernel, tensors, workspace)
        where(tensors[name])[...] = value

    monkeypatch.setattr(attncc.Kernel, "execute", faulty)
    assert message in "; ".join(judge(Scope(), False, FORWARD_GRAPH, 0).faults)


def test_the_command_counts_and_reports():
    done = CliRunner().invoke(main, ["--seeds", str(FORWARD_GRAPH), "--cases", "0:3"])
    assert (done.exit_code, done.output) == (0, "cpu: 3 cases, 1 kernels, 0 refusals, 0 failures\n")
    done = CliRunner().invoke(main, ["cuda:sm_80", "--simulate", "--types", "f64", "--seeds", "3"])
    assert done.exit_code == 1
    assert "REFUSED scripts/fuzz cuda:sm_80 --simulate --types f64 --seeds 3 --cases 0 --show" in done.output
