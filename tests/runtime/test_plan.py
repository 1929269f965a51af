"""The launch plan's arithmetic, against the kernel's own and against IREE's host function."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from iree.compiler import ir

from attncc.compiler import backend
from attncc.dialects.core.types import ir_context, parse_type
from attncc.dialects.core.values import apply, binary, ceil_div, constant, emit, maximum, minimum, where
from attncc.dialects.launch import BufferOp, ShapeOp
from attncc.dialects.module import to_text
from attncc.dialects.tile import ArgumentOp, KernelOp
from attncc.passes.launch.build_launch import build_launch
from attncc.targets import find_target

SIZES = [0, 1, 2, 5, 17, 64]
FORMULAS = [
    lambda a, b: ceil_div(a, 4) * b,
    lambda a, b: maximum(a - b, 3) + minimum(a + -9, 2) + 9,
    lambda a, b: where(a < b, a % (b + 1), binary("minui", a - 3, b)),
    lambda a, b: where((a >= 5) & b.ne(2), (a.to("i64") * (1 << 33) // (1 << 32)).to("i32"), b >> 1),
    lambda a, b: apply("arith.extui", a.eq(b), element="i32") + (a * 8) // maximum(b, 1),
]


def lowered(formulas):
    """One kernel for each formula, which sizes its grid and workspace. It stores that and the grid that it gets."""
    with ir_context():
        module = ir.Module.create()
        for n, formula in enumerate(formulas):
            with ir.InsertionPoint(module.body), ir.InsertionPoint(KernelOp.create(name="k").add_block("body")):
                size = formula(*(ArgumentOp.build("dim", "i32", name) for name in "ab"))
                ShapeOp.create([size, size.to("i64")])
                index, out = parse_type("index"), BufferOp.build("out", True, "i32")
                (grid,) = emit("hal.interface.workgroup.count", [], [index], dimension=ir.IntegerAttr.get(index, 0))
                for place, x in enumerate((size, grid.to("i32"))):
                    emit("memref.store", [x, out, constant(2 * n + place, "index")])
        build_launch(module, find_target("cpu"))
        return to_text(module), backend.plan_of(module)


def test_plan_host_function_and_kernel_agree_under_stock_iree(tmp_path):
    text, plan = lowered(FORMULAS)
    (tmp_path / "m.vmfb").write_bytes(backend.compile_binary(text, plan, find_target("cpu")).vmfb)
    tool = Path(sys.executable).parent / "iree-run-module"
    for a, b in [(0, 0), (2, 17), (5, 5), (64, 1)]:
        sized = plan.sized({}, {"a": a, "b": b}, {}, 1)
        inputs = [f"--input=&{2 * len(FORMULAS)}xi32=0", *(f"--input={x}" for x in sized.arguments)]
        subprocess.run(
            [tool, "--module=m.vmfb", "--function=main", *inputs, "--output=@o.bin"], cwd=tmp_path, check=True
        )
        blocks = {x.launch.symbol: x.blocks for x in sized.launches}
        expected = [[blocks.get(launch.symbol, 0)] * 2 for launch in plan.launches]
        assert np.fromfile(tmp_path / "o.bin", np.int32).reshape(-1, 2).tolist() == expected
        assert sized.workspace_bytes == max(blocks.values())


@pytest.mark.parametrize("formula", FORMULAS)
def test_the_workspace_bound_holds_and_is_exact_at_a_point(formula):
    _, plan = lowered([formula])
    for a, b in itertools.product(itertools.combinations_with_replacement(SIZES, 2), repeat=2):
        bound = plan.workspace_bound({"a": a, "b": b}, (1, 1))
        inside = [[n for n in SIZES if low <= n <= high] for low, high in (a, b)]
        needs = [plan.sized({}, {"a": x, "b": y}, {}, 1).workspace_bytes for x, y in itertools.product(*inside)]
        assert bound >= max(needs) if len(needs) > 1 else bound == needs[0]


def test_a_bounded_workspace_has_a_bound_whatever_the_sizes():
    _, plan = lowered([lambda a, b: minimum(ceil_div(a, 128) * b, 132) * 64])
    assert plan.workspace_bound({"a": (0, 2**20), "b": (0, 2**10)}, (1, 1)) == 132 * 64
    assert plan.workspace_bound({"a": (0, 2**30), "b": (0, 2**30)}, (1, 1)) == 132 * 64
