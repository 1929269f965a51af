"""A guarded trace gives what its function would, or nothing."""

import math
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attncc.runtime.replay import apply, trace_with_guards


@dataclass
class Pair:
    first: object
    second: object


FUNCTIONS = [
    lambda a, b: (a * b - 3, 7 - a, -b % 4, abs(a) >> 1, 100 // (b * b + 1)),
    lambda a, b: (max(a, b), sorted([(a, 0), (b, 1)])[0][1], math.prod((a, b)), a in (1, b), 0 in (a, b)),
    lambda a, b: Pair(a or "none", Pair(b, 1) if 2 < b <= a else None),
    lambda a, b: ({0: "zero", 1: "one"}.get(a), f"{b:02}", "xyz"[int(b) % 3], sum(range(a))),
    lambda a, b: (isinstance(found := apply(lambda x: x if x > 0 else "no", a), str), found, apply(min, b, 2)),
]
PAIRS = st.tuples(st.integers(-2, 4), st.integers(-2, 4))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(FUNCTIONS), PAIRS, st.lists(PAIRS, max_size=20))
def test_a_recording_agrees_wherever_it_holds(function, first, others):
    replay = trace_with_guards(lambda numbers: function(*numbers), first)
    assert replay(*first) == function(*first)
    assert all(replay(*x) in (None, function(*x)) for x in others)


def test_only_what_was_looked_at_is_guarded():
    replay = trace_with_guards(lambda x: (x[0] * x[1], apply(max, x[1], 5)) if x[0] > 64 else (), (100, 2))
    assert (replay(65, 9), replay(64, 2)) == ((585, 9), None)


def test_an_applied_check_raises_again():
    replay = trace_with_guards(lambda x: (apply(math.sqrt, x[0]),), (4.0,))
    assert replay(9.0) == (3.0,)
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        replay(-1.0)
