"""`simulate` on compiled attention, and faults planted in the compiler's own kernels."""

import re
from functools import cache

import numpy as np
import pytest

import attncc
from attncc import accuracy
from attncc.compiler import pipeline
from attncc.dialects.module import parse, to_text
from attncc.random_inputs import random_inputs
from attncc.simulator import Kind, SimulationError, Statistics, graph, simulate

AMPERE, HOPPER = "cuda:sm_80", "cuda:sm_90a"


@cache
def problem():
    """Two programs, each with ragged edges and more steps than pipeline stages. The output's rows are padded."""
    attention = attncc.Graph(io_dtype="f16")
    q, k, v = (attention.tensor(name, (1, 2, "Sq" if name == "q" else "Skv", 64)) for name in "qkv")
    results = attention.sdpa(q, k, v, bias=attention.tensor("bias", (1, 1, "Sq", "Skv")))
    attention.output(results.o, "o", strides=(16000, 8000, 80, 1))
    return attention, random_inputs(attention, {"Sq": 100, "Skv": 392})


@pytest.fixture
def plant(monkeypatch):
    """Simulates the problem on one multiprocessor, after a substitution in its kernel."""
    lower = pipeline.lower

    def run(target, pattern, replacement):
        def mutated(*arguments):
            text, count = re.subn(pattern, replacement, kernel_text(lower, *arguments))
            assert count, f"the kernel has no {pattern}"
            return parse(text)

        monkeypatch.setattr(pipeline, "lower", mutated)
        monkeypatch.setattr(graph, "_decoded", graph._decoded.__wrapped__)
        attention, inputs = problem()
        return simulate(attention, target, inputs, processors=1)

    return run


@cache
def kernel_text(lower, *arguments):
    return to_text(lower(*arguments))


@pytest.mark.parametrize("target", [AMPERE, HOPPER])
@pytest.mark.sampled(1)
def test_the_sound_kernel_is_right_on_any_number_of_multiprocessors(target):
    (attention, inputs), statistics = problem(), Statistics()
    outputs = simulate(attention, target, inputs, 1, statistics)
    assert accuracy.check(attention, inputs, outputs)["o"].passes
    assert statistics.matrix_instructions and statistics.shared_accesses
    np.testing.assert_array_equal(outputs["o"], simulate(attention, target, inputs, 3)["o"])


@pytest.mark.parametrize(
    ("target", "pattern", "replacement", "kind"),
    [
        (AMPERE, r"bar\.sync 0;", "", Kind.RACE),
        (AMPERE, r"cp\.async\.wait_group \d+;", "", Kind.MISSING_WAIT),
        (AMPERE, r"cp\.async\.cg[^;]*;", "", Kind.UNWRITTEN),
        (AMPERE, r"(cp\.async\.cg[^;]*, 16), \$\d+;", r"\1;", Kind.OUT_OF_BOUNDS),
        (HOPPER, r"fence\.proxy\.async[^;]*; (bar\.warp)", r"\1", Kind.MISSING_FENCE),
        (HOPPER, r"fence\.proxy\.tensormap[^;]*;", "", Kind.MISSING_FENCE),
        (HOPPER, r"wait_group\.sync\.aligned 1;", "wait_group.sync.aligned 2;", Kind.MISSING_WAIT),
        (HOPPER, r"\w+: mbarrier\.try_wait[^}]*", "", Kind.MISSING_WAIT),
        (HOPPER, r"@\S+ (mbarrier\.arrive\.shared)", r"\1", Kind.DEADLOCK),  # every lane arrives: phases are skipped
        (HOPPER, r"@\S+ mbarrier\.arrive\.shared[^;]*;", "", Kind.DEADLOCK),
        (HOPPER, r"(expect_tx[^;]*, )(\d+);", lambda match: f"{match[1]}{int(match[2]) + 16};", Kind.DEADLOCK),
        (HOPPER, r"(box_dim[^;]*, 0), \d+;", r"\1, 128;", Kind.ILLEGAL),
    ],
)
def test_a_fault_planted_in_a_compiled_kernel_is_caught(plant, target, pattern, replacement, kind):
    with pytest.raises(SimulationError) as caught:
        plant(target, pattern, replacement)
    assert caught.value.kind == kind, caught.value


@pytest.mark.parametrize(
    ("target", "pattern", "replacement"),
    [(AMPERE, r"x4\.trans", "x4"), (HOPPER, r"(swizzle_mode[^;]*), 3;", r"\1, 0;")],
)
@pytest.mark.sampled(1)
def test_a_wrong_layout_gives_wrong_numbers(plant, target, pattern, replacement):
    assert not accuracy.check(*problem(), plant(target, pattern, replacement))["o"].passes


def test_what_is_never_written_is_nan(plant):
    assert np.isnan(plant(AMPERE, r"llvm\.store .*!llvm\.ptr<1>\n", "\n")["o"]).all()


def test_a_write_between_the_rows_of_an_output_is_caught(plant):
    with pytest.raises(SimulationError, match="of o, which lies between its elements"):
        plant(AMPERE, r"arith\.constant 160 : i64", "arith.constant 144 : i64")


def test_bad_arguments_are_refused():
    attention, inputs = problem()
    with pytest.raises(attncc.ArgumentError, match="target was cpu; the simulator takes a GPU target"):
        simulate(attention, "cpu", inputs)
    with pytest.raises(attncc.ArgumentError, match="processors was 0"):
        simulate(attention, AMPERE, inputs, processors=0)
    with pytest.raises(attncc.ArgumentError, match="no array was given for k"):
        simulate(attention, AMPERE, {"q": inputs["q"]})
