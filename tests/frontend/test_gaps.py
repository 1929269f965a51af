"""Packed sequences with lengths as well as offsets."""

import numpy as np
import pytest
from backward_cases import backward_of
from bounds_cases import spoiled, stored
from option_cases import plain_case

import attncc
from attncc.interpreter import interpret
from attncc.random_inputs import random_inputs
from attncc.simulator import simulate

LENGTHS = {"decoding": ([1, 0, 2, 1], [700, 30, 0, 65]), "prefill": ([70, 3, 130], [100, 150, 130])}
BAND = {"causal": True, "align": "bottom_right"}


def test_gaps_change_no_used_row_and_get_zeros_even_with_a_sink():
    case = stored("gaps", *LENGTHS["prefill"], "f32", **BAND)
    case.add("sinks", np.ones(4, np.float32))
    used = {name: ~np.isnan(case.arrays[name][:, 0, 0]) for name in "qkv"}
    closed = case.arrays | {name: case.arrays[name][rows] for name, rows in used.items()}
    for side in ("q", "kv"):
        closed[f"cu_seq_len_{side}"] = np.cumsum([0, *closed.pop(f"seq_len_{side}")])
    found, expected = case.attention(), case.attention(closed)
    np.testing.assert_array_equal(found["o"][used["q"]], expected["o"])
    np.testing.assert_array_equal(found["lse"][:, used["q"]], expected["lse"])
    assert not found["o"][~used["q"]].any() and (found["lse"][:, ~used["q"]] == -np.inf).all()


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a", "rocm:gfx942"])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.sampled(2)
def test_against_the_reference(lengths, target, backward):
    case = stored("gaps", *LENGTHS[lengths], **BAND)
    case = backward_of(case) if backward else case
    case.assert_right(found := interpret(case.graph(), target, case.arrays))
    assert not case.unclean_padding(found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("seq_len_kv", 1, 151), "seq_len_kv gives sequence 1 the length 151; it must be from 0 to 150, the room"),
        (("seq_len_q", 2, -1), "seq_len_q gives sequence 2 the length -1"),
        (("cu_seq_len_q", 1, 69), "seq_len_q gives sequence 0 the length 70; it must be from 0 to 69"),
        (("cu_seq_len_kv", 3, 10**4), "cu_seq_len_kv ends at 10000"),
    ],
)
def test_a_length_past_its_room_is_refused(change, message):
    case = spoiled(stored("gaps", *LENGTHS["prefill"]), *change)
    for run in (case.attention, lambda: attncc.reference(case.graph(), **case.arrays)):
        with pytest.raises(attncc.ArgumentError, match=message):
            run()


def test_random_inputs_fit_their_rooms():
    graph = stored("gaps", *LENGTHS["decoding"]).graph()
    inputs = random_inputs(graph)
    spare = np.diff(inputs["cu_seq_len_kv"]) - inputs["seq_len_kv"]
    assert spare.min() >= 0 < spare.max() and np.isfinite(attncc.reference(graph, **inputs)["o"]).all()


def test_tokens_of_no_sequence_read_no_offset_past_the_first():
    case = plain_case((5, 2, 16), (7, 2, 16), (7, 2, 16), cu_seq_len_q=[0], cu_seq_len_kv=[0])
    assert not interpret(case.graph(), "cpu", case.arrays)["o"].any()


@pytest.mark.parametrize("run", [interpret, simulate])
def test_tokens_of_no_sequence_get_zeros_whatever_its_empty_lengths_and_scales_read_as(run):
    case = plain_case((5, 4, 32), (2, 2, 16, 32), (2, 2, 16, 32), "bf16", cu_seq_len_q=[0], **BAND)
    empty = {"seq_len_q": (0,), "seq_len_kv": (0,), "page_table_k": (0, 40), "page_table_v": (0, 40)}
    for name, shape in empty.items():
        case.add(name, np.zeros(shape, np.int32), ("B", "pages")[: len(shape)])
    for name in ("descale_k", "descale_v"):
        case.add(name, np.zeros((0, 2), np.float32), ("B", 2))
    found = run(case.graph(), "cuda:sm_90a", case.arrays)
    assert not found["o"].any() and (found["lse"] == -np.inf).all()


@pytest.mark.parametrize("offsets", [[0, -5, 8, 9], [-5, 2, 8, 9], [0, 2, 2**32, 10]])
def test_offsets_that_fall_outside_the_tokens_give_nan_in_every_row_of_a_planned_batch(offsets):
    """Clamped, they would be in order, and a sequence's rows would pass for another's gap."""
    case = plain_case((9, 2, 32), (3, 1, 600, 32), (3, 1, 600, 32), seq_len_q=[1, 3, 1], seq_len_kv=[600, 9, 70])
    case.add("cu_seq_len_q", np.int64(offsets))
    assert all(np.isnan(x).all() for x in interpret(case.graph(), "cuda:sm_80", case.arrays).values())
