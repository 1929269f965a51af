"""The GPU backward with heads above 256: in chunks, and on Hopper in slices."""

import pytest
from backward_cases import plain_case
from wide_head_cases import WIDE_HEADS, shapes

import attncc
from attncc.compiler.builder import Builder
from attncc.interpreter import interpret
from attncc.simulator import simulate
from attncc.targets import find_target

OTHERS = ["cuda:sm_80", "cuda:sm_86", "vulkan:generic", "vulkan:intel-xe", "vulkan:intel-xe2"]
OTHERS += [f"rocm:gfx{chip}" for chip in ("90a", "942", "950", "1100", "1201")]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", WIDE_HEADS)
def test_on_hopper(name):
    case = WIDE_HEADS[name]()
    case.assert_right(simulate(case.graph(), "cuda:sm_90a", case.arrays))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", WIDE_HEADS)
def test_chunks_in_the_interpreter(name):
    case = WIDE_HEADS[name]()
    case.assert_right(interpret(case.graph(), find_target("cuda:sm_80"), case.arrays))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("target", OTHERS)
def test_chunks_in_the_simulator(target):
    case = WIDE_HEADS["odd"]()
    case.assert_right(simulate(case.graph(), target, case.arrays))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("target", ["cuda:sm_90a", *OTHERS])
def test_the_widest_head_fits_in_shared_memory(target, dtype):
    builder = Builder(plain_case(*shapes(576, 576, 9, 9), dtype).graph().to_mlir(), find_target(target))
    assert "backward_dq" in builder.text(builder.variants[0], "scheduled")


def test_a_dk_that_programs_split_gets_a_kernel_apart_from_a_narrow_dv():
    case = plain_case(*shapes(160, 32, 20, 20), "f32")
    case.assert_right(interpret(case.graph(), find_target("cuda:sm_80"), case.arrays))


@pytest.mark.parametrize("target", ["cuda:sm_90a", "rocm:gfx942", "vulkan:generic"])
def test_a_wider_head_is_refused(target):
    with pytest.raises(
        attncc.Error, match=f"the head sizes 64 and 577 are more than a backward of f16 takes on {target}"
    ):
        attncc.compile(plain_case(*shapes(64, 577, 9, 9), "f16").graph(), target)
