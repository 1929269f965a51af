"""Row-major programs, views, totals and puts on the CPU. Every input ends at a page that would fault."""

import numpy as np
import pytest
from tile_programs import every_isa, fenced, indices, load, program, store

from attncc.core import dtypes
from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.types import TypeInfo, tensor_type
from attncc.dialects.core.values import broadcast, constant, minimum
from attncc.targets.cpu import host_target

HOST = host_target().isa
layouts = pytest.mark.parametrize("row_major", [False, True], ids=["rows-on-lanes", "row-major"])


def integers(shape, name="f32"):
    """Small enough that every type holds them, and that their sums of products are exact."""
    return fenced(np.random.default_rng(shape).integers(-4, 5, shape).astype(dtypes.NUMPY[name]), 1)


def product(lhs, rhs, *addends, transposed=False):
    type = tensor_type((lhs.shape[0], rhs.shape[0 if transposed else 1]), "f32")
    return tile.MatmulOp.create([lhs, rhs.to("f32"), *addends], [type], transposed=transposed).result


@every_isa
@pytest.mark.sampled(1)
def test_products_of_every_type_with_rows_missing_on_both_sides(isa):
    """7 rows take a block of each height. 83 columns are some whole vectors and a part of one."""
    a, cases = integers((7, 83)), [("bf16", 13, 1), ("f16", 16, 1), ("f8E4M3FN", 2, 1), ("f32", 9, None)]
    names = {mlir: name for name, mlir in dtypes.MLIR.items()}
    pairs = []
    with program(row_major=True) as kernel:
        with kernel.grid():
            for element, rows, alignment in cases if isa == HOST else cases[:1]:
                b, out = integers((rows, 83), names[element]), fenced(np.zeros((2, 7, 83), np.float32), 1)
                lhs = load(kernel.tensor(a), (0, 0), (0, 1), (8, 83))
                rhs = load(kernel.tensor(b, alignment=alignment), (0, 0), (0, 1), (16, 83))
                dots, memory = product(lhs, rhs, transposed=True), kernel.tensor(out, written=True)
                store(dots, memory, (0, 0, 0), (1, 2))
                store(product(dots, rhs, lhs * tile.ReduceOp.build("max", lhs)), memory, (1, 0, 0), (1, 2))
                wide = b.astype(np.float32)
                expected = np.pad(a @ wide.T, [(0, 0), (0, 83 - rows)]), a @ wide.T @ wide + a * a.max(1)[:, None]
                pairs.append((out, expected))
        kernel.run(isa)
    for found, expected in pairs:
        np.testing.assert_array_equal(found, expected)


@layouts
@pytest.mark.parametrize("contig_rows", [1, 16, None])
@pytest.mark.sampled(2)
def test_views_give_zeros_when_no_rows_are_left(row_major, contig_rows):
    """A loop takes two boxes of 32 rows, for each of several lengths."""
    lengths, page = np.array([-3, 0, 1, 31, 32, 37, 64], np.int32), contig_rows or 64
    pool, a = integers((64 // page, page, 20), "bf16" if contig_rows == 16 else "f32"), integers((3, 20))
    table = fenced(np.arange(len(pool), dtype=np.int32)[::-1], 1)
    out, copied = np.ones((len(lengths), 3, 20), np.float32), np.ones((len(lengths), 32, 20), pool.dtype)
    with program(row_major=row_major) as kernel:
        with kernel.grid(len(lengths)) as number:
            pages, length = kernel.tensor(table), tile.GatherOp.build(kernel.tensor(lengths), [number])

            def locate(length, row, column):
                return [length - row, tile.GatherOp.build(pages, [minimum(row, 63) // page]), row % page, column]

            view = kernel.view(kernel.tensor(pool, alignment=1), 3, locate, contig_rows)
            lhs = load(kernel.tensor(a), (0, 0), (0, 1), (4, 20))

            def step(n, state):
                rhs = load(view, (length, n * 32, 0), (1, 2), (32, 20))
                return [product(product(lhs, rhs, transposed=True), rhs, *state)]

            (total,) = loop(0, 2, 1, [broadcast(constant(0, "f32"), TypeInfo("tensor", "f32", (4, 20)))], step)
            store(total, kernel.tensor(out, written=True), (number, 0, 0), (1, 2))
            box = load(view, (length, 32, 0), (1, 2), (32, 20))
            store(box, kernel.tensor(copied, written=True), (number, 0, 0), (1, 2))
        kernel.run(HOST)
    for n, length in enumerate(lengths):
        rows = pool[table].reshape(64, 20).astype(np.float32) * (np.arange(64) < length)[:, None]
        np.testing.assert_array_equal(out[n], a @ rows.T @ rows)
        np.testing.assert_array_equal(copied[n].astype(np.float32), rows[32:])


@layouts
def test_a_store_to_a_view_writes_only_the_rows_that_are_left(row_major):
    """The view turns its tensor upside down. The row that is added is itself a box of a view."""
    a, out = integers((16, 19)), fenced(np.full((3, 16, 19), 99, np.float32), 1)
    with program(row_major=row_major) as kernel:
        with kernel.grid(3) as number:
            source = kernel.tensor(a)
            plain = kernel.view(source, 2, lambda row, column: [16 - row, row, column], None)
            memory = kernel.tensor(out, written=True)
            turned = kernel.view(memory, 3, lambda n, row, column: [n * 8 - 5 - row, n, 15 - row, column], 1)
            total = load(source, (0, 0), (0, 1), a.shape) + load(plain, (5, 0), (0, 1), (1, 19))
            store(total, turned, (number, 0, 0), (1, 2))
        kernel.run(HOST)
    for found, rows in zip(out[:, ::-1], (0, 3, 11), strict=True):
        np.testing.assert_array_equal(found[:rows], (a + a[5])[:rows])
        assert (found[rows:] == 99).all()


@layouts
def test_totals_count_the_rows_that_no_store_writes(row_major):
    a, first, out = integers((32, 21)), np.zeros((1, 1), np.float32), fenced(np.zeros(2, np.float32), 1)
    with program(row_major=row_major) as kernel:
        with kernel.grid():
            sums = tile.ReduceOp.build("sum", load(kernel.tensor(a), (0, 0), (0, 1), a.shape))
            store(sums, kernel.tensor(first, written=True), (0, 0), (0, 1))
            memory = kernel.tensor(out, written=True)
            for n, kind in enumerate(("sum", "max")):
                tile.StoreScalarOp.create([tile.ReduceAllOp.build(kind, sums), memory, *indices(n)])
        kernel.run(HOST)
    assert [first[0, 0], *out] == [a[0].sum(), a.sum(), a.sum(1).max()]
