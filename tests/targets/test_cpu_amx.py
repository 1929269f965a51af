"""bf16 on AMX: run where the processor has it, and elsewhere with its instructions emulated by mock_amx.c."""

import ctypes
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import backward_cases
import numpy as np
import pytest
from option_cases import plain_case
from range_cases import assert_close_however_small, scaled
from test_cpu_backward import on_cores

import attncc
from attncc.compiler.builder import Builder
from attncc.targets.cpu import AMX, AVX512, cpu_target, runs_here

GROUPED = (3, 4, 100, 64), (3, 2, 139, 64), (3, 2, 139, 96)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    if runs_here(AMX):
        yield cpu_target(AMX)
        return
    if not runs_here(AVX512) or not shutil.which("cc"):
        pytest.skip("emulating AMX needs AVX-512 and a C compiler")
    path = tmp_path_factory.mktemp("amx") / "mock.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("mock_amx.c")], check=True)
    mock = ctypes.CDLL(path)
    mock.start()
    yield cpu_target(replace(AMX, features=AVX512.features))
    mock.stop()
    assert ctypes.c_long.in_dll(mock, "products").value


FORWARDS = {
    "grouped": lambda: plain_case(*GROUPED, "bf16", causal=True),
    "largest-head": lambda: plain_case(*[(1, 1, 70, 256)] * 3, "bf16", softcap=3.0),
    "few-queries": lambda: plain_case((1, 2, 20, 32), (1, 2, 600, 32), (1, 2, 600, 32), "bf16"),
    "lengths": lambda: plain_case(*GROUPED, "bf16", seq_len_q=[100, 3, 0], seq_len_kv=[70, 139, 1]),
}


@pytest.mark.parametrize("name", FORWARDS)
@pytest.mark.sampled(1)
def test_forward(target, name):
    case = FORWARDS[name]()
    case.assert_right(attncc.compile(case.graph(), target, lazy=True)(**case.arrays))


@pytest.mark.sampled(1)
def test_a_nan_with_every_bit_set_stays_in_its_row(target):
    case = plain_case(*GROUPED, "bf16")
    case.add("bias", np.zeros((100, 139), np.float32))
    case.arrays["bias"].view(np.int32)[7, 9] = -1
    found = attncc.compile(case.graph(), target, lazy=True)(**case.arrays)["o"]
    assert (np.isnan(found) == (np.arange(100) == 7)[:, None]).all()


@pytest.mark.parametrize("shapes", [GROUPED, [(2, 3, 70, 256)] * 3], ids=["grouped", "largest-head"])
@pytest.mark.sampled(1)
def test_one_pass_and_two_give_the_same_bits(monkeypatch, target, shapes):
    case = backward_cases.plain_case(*shapes, "bf16", causal=True)
    one, two = (on_cores(monkeypatch, case, cores, target) for cores in (1, 64))
    case.assert_right(one)
    assert all(one[name].tobytes() == two[name].tobytes() for name in one)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_only_a_kernel_with_bf16_needs_amx(dtype):
    kernel = attncc.compile(plain_case(*GROUPED, dtype).graph(), cpu_target(AMX), lazy=True)
    assert ("AMX_BF16" in kernel._runner.target.cpu_features) == (dtype == "bf16")


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "uses"),
    [
        ((1, 1, 99, 64), "bf16", {}, True),
        ((1, 1, 99, 64), "bf16", {"mma_dtype": "f32"}, False),
        ((1, 1, 99, 64), "f16", {}, False),
        ((1, 1, 99, 80), "bf16", {}, False),
        ((1, 1, 9, 64), "bf16", {}, False),
    ],
)
@pytest.mark.sampled(2)
def test_what_takes_amx(shape, dtype, options, uses):
    builder = Builder(plain_case(*[shape] * 3, dtype, **options).graph().to_mlir(), cpu_target(AMX))
    assert ("tdpbf16ps" in builder.text(builder.variants[0], "kernel")) == uses


def test_subnormal_operands_are_left_to_the_vector_units(target):
    kernel = attncc.compile(scaled("bf16").graph(), target, lazy=True)
    for powers in ({"v": -126}, {"q": -127, "k": 125}, {"q": 125, "k": -127}, {}):
        case = scaled("bf16", **powers)
        assert_close_however_small(case, kernel(**case.arrays), 0.02)
