"""Block-sparse indices: which tiles they list, how much work finds them, and attention that follows them."""

from dataclasses import replace

import numpy as np
import pytest
import table_cases
from option_cases import plain_case

import attncc
from attncc import interpreter
from attncc.compiler import pipeline
from attncc.dialects import tile
from attncc.dialects.core.types import ir_context
from attncc.interpreter import interpret
from attncc.passes.target import TileRule, Tiling
from attncc.passes.tiling.flash import block_sparse, tile_scheduler
from attncc.simulator import simulate
from attncc.targets import find_target

# With four children to a node and tiles of 16, a thousand tokens use every level of the pyramid.
TILE = 16
SMALL = replace(
    find_target("cpu"), plain_tiling=Tiling(4, 16), parallel_programs=1, rules=(TileRule(Tiling(TILE, TILE)),)
)


class Counting(interpreter._Interpreter):
    steps = 0

    def _function(self, operation):
        function = super()._function(operation)

        def counted(*inputs):
            Counting.steps += 1
            return function(*inputs)

        return counted


def indices(case, target=SMALL):
    """Each block's list, and the ops that all kernels but the forward took."""
    text, workspace, Counting.steps = case.graph().to_mlir(), {}, 0
    with ir_context(), np.errstate(all="ignore"):
        module = pipeline.lower(
            text, replace(target, reports_faults=False), pipeline.variants_of(text, target)[-1], "tile"
        )
        for kernel in tile.KernelOp.all_in(module.operation):
            if not kernel.name.startswith("forward"):
                Counting(case.arrays | outputs_of(case), {}, 1, workspace, 0).block(kernel.body)()
    tiles = -(-case.arrays["k"].shape[2] // TILE)
    width = min(tiles, block_sparse.MAX_ENTRIES) + len(block_sparse.Header)
    return workspace[0].view(np.int32).reshape(-1, width), Counting.steps


def outputs_of(case):
    return {"o": np.empty_like(case.arrays["q"]), "lse": np.empty(case.arrays["q"].shape[:3], np.float32)}


def one_head(name, length):
    return table_cases.with_tables(plain_case(*[(1, 1, length, 4)] * 3), name, length, 1)


@pytest.mark.parametrize("name", table_cases.MASKS)
@pytest.mark.sampled(2)
def test_the_list_has_just_the_tiles_that_the_mask_keeps(name):
    case, at = one_head(name, 1040), np.arange(1040)
    with np.errstate(all="ignore"):
        keep = case.options["mask_mod"].reading(case.arrays)(0, 0, at[:, None], at)
    tiles = np.broadcast_to(keep, (1040, 1040)).reshape(-1, TILE, 1040 // TILE, TILE)
    for row, kept, full in zip(indices(case)[0], tiles.any((1, 3)), tiles.all((1, 3)), strict=True):
        assert row[: 2 + kept.sum()].tolist() == [kept.sum(), 0, *(2 * n + full[n] for n in np.flatnonzero(kept))]


@pytest.mark.parametrize("name", ["documents", "limits", "shuffled", "hashed", "repeated", "difference", "f32", "f64"])
@pytest.mark.sampled(1)
def test_the_work_of_a_block_does_not_grow_with_the_length(name):
    """It would double, if every tile were tested."""
    (short, few), (long, many) = (indices(one_head(name, length)) for length in (1040, 2080))
    assert many / long[:, 0].sum() < 1.3 * few / short[:, 0].sum()


@pytest.mark.parametrize("most", [1, 2, 3, 6])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.sampled(1)
def test_a_list_that_does_not_fit_has_larger_cells(monkeypatch, most, backward):
    monkeypatch.setattr(block_sparse, "MAX_ENTRIES", most)
    case = table_cases.square("prefix", 600, backward=backward)
    case.assert_right(interpret(case.graph(), replace(find_target("cpu"), plain_tiling=Tiling(4, 32)), case.arrays))


@pytest.mark.parametrize("name", table_cases.MASKS)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.sampled(1)
def test_on_the_cpu(name, backward):
    case = table_cases.square(name, 700, backward=backward)
    case.assert_right(case.backward() if backward else case.attention())


def test_a_large_lse_is_recomputed_from_the_listed_tiles():
    forward = table_cases.with_tables(plain_case(*[(1, 1, 600, 16)] * 3, scale=1e4), "causal", 600, 1)
    case = table_cases.backward_of(forward)
    assert case.arrays["lse"].max() > 1e4
    case.assert_right(interpret(case.graph(), replace(find_target("cpu"), parallel_programs=1), case.arrays))


def test_the_same_kernels_follow_a_table_that_changes():
    case = table_cases.square("documents", 600)
    kernel = attncc.compile(case.graph(), "cpu")
    for document in (np.arange(600) // 64, np.arange(600) % 3, np.zeros(600)):
        case.arrays["document"][:] = document
        case.assert_right(kernel(**case.arrays))


@pytest.mark.parametrize("name", ["causal", "by-batch", "repeated", "by-head", "keys-only"])
@pytest.mark.parametrize("storage", ["padded", "packed", "gaps", 32])
@pytest.mark.parametrize(("queries", "backward"), [([270, 0, 40], False), ([3, 1, 2], False), ([270, 0, 40], True)])
@pytest.mark.sampled(2)
def test_every_storage(name, storage, queries, backward):
    case = table_cases.in_storage(name, storage, queries, [1100, 30, 300], backward=backward)
    target = replace(find_target("cuda:sm_90a"), plain_tiling=Tiling(4, 32), parallel_programs=1)
    case.assert_right(interpret(case.graph(), target, case.arrays))


@pytest.mark.parametrize("target", ["cuda:sm_90a", "cuda:sm_80", "rocm:gfx942", "rocm:gfx1100", "vulkan:generic"])
@pytest.mark.sampled(1)
def test_in_the_simulator(target):
    case = table_cases.with_tables(plain_case((1, 1, 70, 32), *[(1, 1, 600, 32)] * 2, "f16"), "hashed", 600, 1)
    case.assert_right(simulate(case.graph(), replace(find_target(target), parallel_programs=1), case.arrays))


def test_a_read_out_of_range_is_found_deep_in_the_pyramid():
    case = one_head("repeated", 1100)
    case.arrays["document"][1050] = 999
    with pytest.raises(attncc.Error, match="indexes axis 0 of table_group out of range"):
        interpret(case.graph(), replace(find_target("cpu"), plain_tiling=Tiling(4, 16)), case.arrays)


@pytest.mark.parametrize(("heads", "together"), [(3, 256), (5, 4)])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.sampled(1)
def test_the_queue_gives_every_block_of_every_head(monkeypatch, heads, together, backward):
    """With ten processors a section has two heads, and the first is short. A block that is missed leaves NaN."""
    monkeypatch.setattr(tile_scheduler, "SORTED_TOGETHER", together)
    case = table_cases.with_tables(plain_case(*[(1, heads, 1100, 96)] * 3, "f16"), "causal", 1100, 1)
    case = table_cases.backward_of(case) if backward else case
    case.assert_right(interpret(case.graph(), replace(find_target("cuda:sm_90a"), parallel_programs=10), case.arrays))


@pytest.mark.parametrize("name", ["causal", "repeated", "by-head"])
@pytest.mark.parametrize("storage", ["plain", "packed"])
@pytest.mark.sampled(1)
def test_a_deterministic_block_skips_only_turns_that_no_earlier_block_precedes(monkeypatch, name, storage):
    turns, take_turn = [], interpreter._take_turn

    def record(op, progress, program, *inputs):
        if isinstance(op, tile.AwaitTurnOp):
            turns.append([int(program), *map(int, inputs)])
        elif isinstance(op, tile.PassTurnOp):
            turns[-1].append(int(inputs[0]))
        return take_turn(op, progress, program, *inputs)

    monkeypatch.setattr(interpreter, "_take_turn", record)
    case = table_cases.in_storage(name, storage, [900], [900], backward=True)
    target = replace(find_target("cuda:sm_90a"), parallel_programs=1)
    case.assert_right(interpret(case.graph(), target, case.arrays))
    skipped = [turn for turn in turns if turn[1] and turn[2] < turn[3]]
    for program, earlier, awaited, passed in skipped:
        assert not [turn for turn in turns if program - earlier <= turn[0] < program and awaited < turn[3] <= passed]
    assert skipped or name == "by-head"
