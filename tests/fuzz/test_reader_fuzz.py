"""A slice of each of reader_fuzz.py's long runs."""

import pytest
from reader_fuzz import run


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("reader", "count", "accepted"),
    [("graph", 100, "compiled"), ("kernel", 300, "unchanged"), ("manifest", 80, "loaded"), ("array", 500, "loaded")],
)
def test_a_reader_refuses_or_loads(reader, count, accepted):
    outcomes, faults = run(reader, range(count))
    assert faults == {}
    assert outcomes["refused"] > count // 3 and outcomes[accepted] > 0
