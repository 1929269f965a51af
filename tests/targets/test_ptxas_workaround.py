"""No PTX leaves the compiler with a chain of signed min or max that ptxas could fuse wrongly."""

import re

import numpy as np
import pytest

import attncc
from attncc.compiler.builder import Builder
from attncc.targets import find_target
from attncc.targets.cuda.ptxas_workaround import keep_apart


def guarded(*lines):
    """The registers that get a zero added."""
    return re.findall(r"add\.s\d+ (%\w+), \1, zero", keep_apart("".join(f"\t{line};\n" for line in lines)))


@pytest.mark.parametrize(
    ("lines", "registers"),
    [
        (["neg.s32 %n, %b", "max.s32 %x, %a, %n", "max.s32 %z, %x, %c"], ["%x"]),
        (["min.s32 %x, %a, %b", "min.s32 %y, %c, %x", "min.s32 %z, %y, 7"], ["%x", "%y"]),
        (["max.s16 %x, %a, %b", "max.s16 %z, %x, %c"], ["%x"]),
        (["max.s32 %x, %a, %b", "mov.b32 %y, %x", "mov.b32 %x, %y", "max.s32 %z, %y, %c"], ["%x"]),
        (["max.s32 %x, %a, %b", "setp.gt.s32 %p, %x, %c", "selp.b32 %z, %x, %c, %p"], ["%x"]),
        (["max.s32 %x, %a, 0", "min.s32 %z, %x, %c"], []),
        (["max.s32 %x, %a, %b", "max.s32 %z, %x1, %c"], []),
        (["max.f32 %x, %a, %b", "max.f32 %z, %x, %c"], []),
    ],
)
def test_only_chains_are_kept_apart(lines, registers):
    assert guarded(*lines) == registers


@pytest.mark.parametrize("target", ["cuda:sm_90a", "cuda:sm_80"])
def test_a_neighbourhood_of_a_width_that_is_not_compiled_in(target):
    g = attncc.Graph(io_dtype="bf16")
    q, k, v = (g.tensor(name, (1, 2, 1024, 64)) for name in "qkv")
    width = g.tensor("width", (), dtype="i32")

    def near(b, h, i, j):
        w = np.clip(width[()], 1, 2**20)
        return (abs(i // w - j // w) <= 6) & (abs(i % w - j % w) <= 6)

    g.output(g.sdpa(q, k, v, mask_mod=near).o, "o")
    builder = Builder(g.to_mlir(), find_target(target))
    binary = builder.binary(builder.variants[0])
    classify = binary.code["attncc_kernel_0.ptx"].decode()
    negated = re.findall(r"neg\.s32\s+(%r\d+)", classify)
    inner = [x for n in negated for x in re.finditer(rf"max\.s32\s+(%r\d+), %r\d+, {n};(.*)", classify)]
    chained = [x for x in inner if re.search(rf"max\.s32[^;]*, {x[1]}\b", classify)]
    assert chained and all("zero" in x[2] for x in chained)
    assert all(code in binary.vmfb for code in binary.code.values())  # host arrays run from IREE's copy
