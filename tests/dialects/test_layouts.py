"""Layouts and the bit tricks on a thread's indices, by enumeration."""

import itertools
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from scalar_evaluation import evaluate, unknowns

from attncc.dialects.core.values import constant
from attncc.dialects.gpu.layouts import CHUNK, SharedLayout, StripLayout, describe_layout, read_layout
from attncc.passes.gpu.codegen.index_bits import masked_identity, shifted_identity
from attncc.passes.gpu.codegen.target import GpuTarget
from attncc.passes.target import Tiling
from attncc.targets import TARGET_NAMES, find_target

GPUS = [target for target in map(find_target, TARGET_NAMES) if isinstance(target, GpuTarget)]
REGISTERS = {target.register_layout(Tiling(64, 64, warps=2), x): target.name for target in GPUS for x in ("f16", "f32")}
SHARED = {
    (target.shared_layout(columns, element, transposed), columns * size): f"{target.name}-{columns}x{element}"
    for target in GPUS
    for columns in (32, 96, 128)
    for element, size in (("f16", 2), ("f32", 4))
    for transposed in (False, True)
}
ROWS = 32


@pytest.mark.parametrize("layout", REGISTERS, ids=REGISTERS.get)
def test_each_element_in_registers_has_one_holder(layout):
    shape = (2 * layout.rows * layout.warps, 3 * layout.columns)
    threads = np.indices((2 ** len(layout.lane), layout.warps), np.int32).reshape(2, -1)
    with unknowns(2) as lane_and_warp:
        known = dict(zip(lane_and_warp, threads, strict=True))
        starts = np.broadcast_arrays(*(evaluate(layout.start(axis, *lane_and_warp), known) for axis in (0, 1)))
    own = list(itertools.product(layout.offsets(0, shape[0]), layout.offsets(1, shape[1])))
    held = Counter((top + row, left + column) for top, left in zip(*starts, strict=True) for row, column in own)
    assert held == Counter(np.ndindex(shape))
    assert layout.fits(shape) and layout.fits((1, 1)) and not layout.fits((shape[0] + layout.rows, shape[1]))
    assert layout.offsets(1, shape[1])[: layout.vec] == list(range(layout.vec))
    assert read_layout(describe_layout(layout)) == layout


def element_bytes(layout):
    return layout.transposes[1] if getattr(layout, "transposes", ()) else 2


@pytest.mark.parametrize(("layout", "width"), SHARED, ids=SHARED.values())
def test_each_element_in_shared_memory_has_its_own_place(layout, width):
    size = element_bytes(layout)
    places = [layout.offset(ROWS, row, byte) for row in range(ROWS) for byte in range(0, width, size)]
    assert len(set(places)) == len(places) and all(place % size == 0 for place in places)
    assert min(places) >= 0 and max(places) + size <= layout.size(ROWS, width)
    assert read_layout(describe_layout(layout)) == layout


@pytest.mark.parametrize(("layout", "width"), SHARED, ids=SHARED.values())
def test_a_step_from_an_offset_is_the_offset_of_the_sum(layout, width):
    """For starts and steps that share no set bit."""
    rng, size = random.Random(0), element_bytes(layout)
    rows, bytes_ = (x.ravel() for x in np.meshgrid(np.arange(ROWS), np.arange(0, width, size)))
    with unknowns(2) as (row, byte):
        start = layout.offset(ROWS, row, byte)
        known = {row: rows.astype(np.int32), byte: bytes_.astype(np.int32)}
        for down, across in [(0, 0)] + [(rng.randrange(ROWS), rng.randrange(0, width, CHUNK)) for _ in range(6)]:
            allowed = (rows & down == 0) & (bytes_ & across == 0) & (bytes_ + across < width)
            found = evaluate(layout.step(ROWS, start, down, across), known)
            assert np.array_equal(found[allowed], layout.offset(ROWS, rows + down, bytes_ + across)[allowed])


@pytest.mark.parametrize("row_bytes", [32, 64, 128])
def test_a_swizzle_is_that_of_tma(row_bytes):
    """The PTX ISA's swizzles flip the low bits of a chunk's number by the bits from 7 on of its address."""
    layout = SharedLayout(row_bytes, swizzled=True)
    for row, byte in itertools.product(range(ROWS), range(row_bytes)):
        plain = row * row_bytes + byte
        assert layout.offset(ROWS, row, byte) == plain ^ (plain >> 3 & row_bytes - CHUNK)


def test_the_worked_example_of_strips():
    layout = StripLayout(row_flips=(0, 0, 0, 4), strip_flips=(3,))
    assert layout.offset(ROWS, 8, CHUNK) == (ROWS + (8 ^ 4 ^ 3)) * CHUNK


def test_a_lanes_keys_fall_into_fours_under_the_mask_of_dropout():
    with unknowns(2) as (tile, lane):
        first = tile * 64 + (lane & 3) * 2
        groups = defaultdict(list)
        for offset in (0, 1, 8, 9, 16, 17, 24, 25):
            groups[masked_identity(first + offset, ~9)].append(offset)
    assert list(groups.values()) == [[0, 1, 8, 9], [16, 17, 24, 25]]


@pytest.mark.parametrize(
    ("identity", "operation", "numbers"),
    [
        (masked_identity, np.bitwise_and, [~1, ~2, ~3, ~5, ~8, ~9, ~16, 0, 5, 7, -1]),
        (shifted_identity, np.right_shift, [0, 1, 2, 3, 4]),
    ],
)
def test_indices_with_one_identity_give_one_result(identity, operation, numbers):
    rng, merged = random.Random(0), 0

    def term(x):
        for _ in range(rng.randrange(1, 4)):
            x = rng.choice([x.__and__, x.__mul__, x.__mul__, x.__floordiv__])(rng.choice([2, 3, 4, 6, 8, 12, 16, 32]))
        return x

    for _ in range(150):
        with unknowns(2) as inputs:
            known = dict(zip(inputs, np.indices((64, 64), np.int32) - np.int32(16), strict=True))
            start = sum((term(rng.choice(inputs)) for _ in range(rng.randrange(1, 4))), constant(0))
            number, firsts = rng.choice(numbers), {}
            for x in (start + offset for offset in range(-4, 12)):
                first = firsts.setdefault(identity(x, number), x)
                assert np.array_equal(*(operation(evaluate(y, known), number) for y in (x, first)))
                merged += first != x
    assert merged > 100
