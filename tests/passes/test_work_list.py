"""A server's batches, which a plan kernel schedules by their true lengths."""

from dataclasses import replace

import numpy as np
import pytest
from option_cases import Case
from serving_cases import BAD_BATCHES, BATCHES, assert_batch_fails, assert_decoding_repeats_prefill, served

from attncc import interpreter
from attncc.interpreter import interpret
from attncc.passes.tiling.flash import work_list
from attncc.simulator import simulate
from attncc.targets import find_target

HOPPER = "cuda:sm_90a"


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.sampled(3)
def test_hoppers_tile_programs(name):
    case = BATCHES[name]()
    case.assert_right(interpret(case.graph(), HOPPER, case.arrays))


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("target", [HOPPER, "cuda:sm_80", "rocm:gfx942", "rocm:gfx1100", "vulkan:intel-xe2"])
@pytest.mark.sampled(2)
def test_simulated(target, name):
    case = BATCHES[name]()
    case.assert_right(simulate(case.graph(), target, case.arrays))


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.sampled(1)
def test_on_the_cpu(name):
    case = BATCHES[name]()
    case.assert_right(case.attention())


@pytest.mark.parametrize("name", BAD_BATCHES)
@pytest.mark.sampled(2)
def test_an_index_out_of_range_gives_nan(name):
    assert_batch_fails(name, lambda case: interpret(case.graph(), HOPPER, case.arrays))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(2)
def test_drawn_lengths_fit_the_workspace(seed, monkeypatch):
    """The interpreter refuses a store past a buffer. With few processors, a planner takes a run of sequences."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(work_list, "WAVES_OF_SMALL_PROGRAMS", 1)
    count, target = rng.integers(1, 12), replace(find_target(HOPPER), parallel_programs=int(rng.choice([2, 7, 132])))
    queries, keys = (
        rng.choice([0, 1, 1, 3, 70], count),
        np.geomspace(1, 3000, 50).astype(int)[rng.integers(50, size=count)],
    )
    case = served((queries.tolist(), keys.tolist()), heads=(2, 1), head=32, spare=int(rng.integers(1, 90)))
    case.assert_right(interpret(case.graph(), target, case.arrays))


def test_a_long_request_is_split_and_goes_first(monkeypatch):
    """The buffers of the workspace start with the totals, the records and the entries."""
    workspaces, start = [], interpreter._Interpreter.__init__
    monkeypatch.setattr(interpreter._Interpreter, "__init__", lambda *x: (workspaces.append(x[4]), start(*x))[1])
    case = served(([1, 1, 1], [100, 9000, 300]), heads=(4, 1))
    interpret(case.graph(), replace(find_target(HOPPER), parallel_programs=4), case.arrays)
    totals, records, entries = (x.view(np.int32) for _, x in sorted(workspaces[0].items())[:3])
    listed = entries[: totals[work_list.Total.UNITS]].tolist()
    splits = records.reshape(-1, len(work_list.Field))[:3, work_list.Field.SPLITS].tolist()
    assert splits[0] == 1 < splits[1] and [listed.count(b) for b in range(3)] == splits and listed[-1] == 0


@pytest.mark.sampled(1)
@pytest.mark.parametrize("run", [Case.attention, lambda case: interpret(case.graph(), HOPPER, case.arrays)])
def test_deterministic_decoding_repeats_prefill(run):
    assert_decoding_repeats_prefill(run)
