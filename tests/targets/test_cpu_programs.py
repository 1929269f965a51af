"""Tile programs that are not attention, compiled for the CPU, against the interpreter."""

import numpy as np
import pytest
from tile_programs import every_isa, indices, load, program, store

from attncc.core import dtypes
from attncc.dialects import tile
from attncc.dialects.core.control import branch, loop
from attncc.dialects.core.types import TypeInfo, tensor_type
from attncc.dialects.core.values import apply, broadcast, constant, maximum, where
from attncc.targets.cpu import host_target

SIZE = 16
SHAPES = [(SIZE, SIZE), (SIZE, SIZE), (SIZE, 1), (1, SIZE)]


class RandomProgram:
    """Draws ops on whatever tiles are in scope. Two tiles that wrongly share a buffer change what is stored."""

    def __init__(self, kernel, number, seed):
        self.rng, self.number = np.random.default_rng(seed), number
        self.data = kernel.tensor(self.rng.uniform(-1, 1, (SIZE + 5, SIZE + 3)).astype(np.float32))

    def pick(self, scope, shape=None):
        fitting = [x for x in scope if shape in (None, x.shape)]
        return fitting[-1 - min(self.rng.geometric(0.35) - 1, len(fitting) - 1)]

    def box(self, shape):
        origin = [int(n) for n in self.rng.integers(0, 10, 2)]
        return load(self.data, origin, (0, 1) if self.rng.random() < 0.5 else (1, 0), shape)

    def grow(self, scope, steps, depth, counter):
        scope = list(scope)
        for _ in range(steps):
            scope += self.step(scope, depth, counter)
        return scope

    def step(self, scope, depth, counter):
        a, b, full = self.pick(scope), self.pick(scope), self.pick(scope, SHAPES[0])
        shapes = [SHAPES[n] for n in self.rng.integers(0, 4, 3)]

        def block(scope, counter):
            inner = self.grow(scope, self.rng.integers(0, 4), depth - 1, counter)
            return [self.pick(inner, shape) for shape in shapes]

        match self.rng.integers(10 if depth else 7):
            case 0:
                return [(a + b) * 0.5 + 0.125]
            case 1:
                return [maximum(a, -b) - 0.25]
            case 2:
                return [self.box(shapes[0]) * a + b * 0.5]
            case 3:
                return [tile.ReduceOp.build("sum", full) * 0.125, tile.ReduceOp.build("max", full)]
            case 4 | 5:
                addends = [[], [self.pick(scope, full.shape)], [full * a]][self.rng.integers(3)]
                operands, transposed = [full, self.box(full.shape), *addends], bool(self.rng.integers(2))
                return [tile.MatmulOp.create(operands, [full.type], transposed=transposed).result * 0.5]
            case 6:
                i, j = tile.IotaOp.build(0, SIZE), tile.IotaOp.build(1, SIZE)
                return [where(i < j + counter, a, tile.GatherOp.build(self.data, [(i + j) % 7, j]))]
            case 7:
                start = [self.pick(scope, shape) for shape in shapes]
                return loop(0, self.number, 1, start, lambda n, state: block(scope + state, counter + n))
            case _:
                return branch((counter & 1).eq(0), lambda: block(scope, counter), lambda: block(scope, counter))


@pytest.mark.parametrize(("seed", "row_major"), [(seed, seed > 2) for seed in range(5)])
@pytest.mark.sampled(2)
def test_random_programs_agree_with_the_interpreter(seed, row_major):
    programs, stored = 4, 10
    out = np.zeros((programs, stored, SIZE - 3 * row_major, SIZE), np.float32)
    with program(row_major=row_major) as kernel:
        with kernel.grid(programs) as number:
            random, memory = RandomProgram(kernel, number, seed), kernel.tensor(out, written=True)
            scope = [random.box(shape) for shape in SHAPES]
            for n in range(stored):
                scope = random.grow(scope, 2, 2, number)
                store(random.pick(scope), memory, (number, n, 0, 0), (2, 3))
        kernel.interpret()
        expected, out[...] = out.copy(), 0
        kernel.run(host_target().isa)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


@every_isa
@pytest.mark.sampled(1)
def test_boxes_are_copied_in_either_order_with_zeros_past_the_end(isa):
    rng, pairs = np.random.default_rng(0), []
    with program() as kernel:
        with kernel.grid():
            for name, step, axes in (("f32", 1, (0, 1)), ("bf16", 1, (1, 0)), ("u8", 1, (0, 1)), ("i64", -2, (0, 1))):
                source = rng.integers(1, 200, (41, 80)).astype(dtypes.NUMPY[name])[:, ::step][:, :39]
                whole, part = np.ones((64, 48), source.dtype), np.ones((70, 50), source.dtype)
                box = load(kernel.tensor(source), (2, 1), axes, (64, 48))
                store(box, kernel.tensor(whole, written=True), (0, 0), (0, 1))
                store(box, kernel.tensor(part[3:40, 2:37], written=True), (0, 0), axes)
                inside, untouched = source[2:, 1:].transpose(axes), np.ones_like(part)
                untouched[3:40, 2:37] = source[2:39, 1:36]
                padding = [(0, size - live) for size, live in zip(whole.shape, inside.shape, strict=True)]
                pairs += [(whole, np.pad(inside, padding)), (part, untouched)]
        kernel.run(isa)
    for found, expected in pairs:
        np.testing.assert_array_equal(found, expected)


def test_more_boxes_than_scratch_can_hold_are_read_where_they_lie():
    rng, count = np.random.default_rng(0), 17
    boxes, out = rng.integers(0, 99, (count, 10, 1000)).astype(np.float32), np.ones((16, 1024), np.float32)
    with program() as kernel:
        with kernel.grid():
            source = kernel.tensor(boxes)
            total = sum(load(source, (n, 0, 0), (1, 2), out.shape) for n in range(count))
            store(total, kernel.tensor(out, written=True), (0, 0), (0, 1))
        kernel.run(host_target().isa)
    np.testing.assert_array_equal(out, np.pad(boxes.sum(0), [(0, 6), (0, 24)]))


def test_scalar_gathers_and_odd_tile_shapes():
    table, out = np.arange(35, dtype=np.float16).reshape(5, 7), np.zeros((3, 5), np.float32)
    with program() as kernel:
        with kernel.grid():
            source = kernel.tensor(table)
            root = apply("math.sqrt", tile.GatherOp.build(source, indices(2, 2)).to("f32"))
            ones = broadcast(constant(1, "f32") * root, TypeInfo("tensor", "f32", (3, 7)))
            operands = [ones, load(source, (0, 0), (0, 1), (5, 7))]
            product = tile.MatmulOp.create(operands, [tensor_type((3, 5), "f32")], transposed=True).result
            store(product, kernel.tensor(out, written=True), (0, 0), (0, 1))
        kernel.run(host_target().isa)
    np.testing.assert_array_equal(out, np.tile(4 * table.sum(1), (3, 1)))
