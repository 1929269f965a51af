"""The direct CUDA launch of real PTX, against a mock for the driver. Host memory poses as the device's."""

import ctypes
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from backward_cases import capture_without_a_gradient
from option_cases import plain_case
from runtime_cases import D, Foreign, many_buffers_graph, symbolic_graph

import attncc
from attncc.compiler.builder import Builder, target_info
from attncc.core import dtypes
from attncc.frontend.attention import _kernel_for
from attncc.frontend.call_cache import clear_call_cache
from attncc.runtime import cuda_driver, cuda_launch, dlpack
from attncc.runtime.arrays import default_target, describe
from attncc.runtime.cache import find_or_build
from attncc.runtime.saved import SavedKernel
from attncc.runtime.signature import choose_variant
from attncc.targets import find_target

STREAM, SHAPE = 0x7F00_1234_5678, (2, 4, 300, D)
DIMS = {"B": 2, "Hq": 4, "Hk": 4, "Sq": 300, "Skv": 300}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("building the mock for libcuda needs a C compiler")
    path = tmp_path_factory.mktemp("cuda") / "mock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("mock_cuda.c")], check=True)
    return path


@pytest.fixture
def mock(library, tmp_path, monkeypatch):
    """A fresh driver. `mock[name]` is one of its variables."""
    monkeypatch.setattr(cuda_driver, "LIBRARY", str(shutil.copy(library, tmp_path)))
    driver = cuda_driver.Driver()
    open_device = cache(lambda index: cuda_driver.CudaDevice(driver, index))
    monkeypatch.setattr(cuda_driver, "open_driver", lambda: driver)
    monkeypatch.setattr(cuda_driver, "open_device", open_device)
    monkeypatch.setattr(cuda_launch, "open_device", open_device)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM + index, raising=False)
    names = ("major", "minor", "shared", "refuse_ptx", "launch_status", "loads", "depth")
    log = (ctypes.c_char * (1 << 16)).in_dll(driver.library, "mock_log")
    return {name: ctypes.c_int.in_dll(driver.library, f"mock_{name}") for name in names} | {"log": log}


def taken(log):
    lines, log.value = [line.split() for line in log.value.decode().splitlines()], b""
    return [(name, *map(int, numbers)) for name, *numbers in lines]


def tensors(index=0):
    found = {name: torch.zeros(SHAPE, dtype=torch.float16) for name in "qkvo"} | {"lse": torch.zeros(25 + 2400)}
    found["lse"] = found["lse"][25:].view(SHAPE[:3])  # not at a multiple of 16 bytes
    return {name: replace(describe(name, x), device=f"cuda:{index}") for name, x in found.items()}


@cache
def built(target):
    builder = Builder(symbolic_graph("f16").to_mlir(), find_target(target))
    variant = choose_variant(builder.variants, DIMS, tensors(), 16)
    return builder, variant, builder.binary(variant)


def fresh(binary):
    return replace(binary, loaded={})


def kernel_for(target):
    """One that no earlier test has loaded."""
    builder, variant, binary = built(target)
    info, binaries = target_info(builder.target), {variant: fresh(binary)}
    return attncc.Kernel(SavedKernel(builder.graph_text, info, builder.signature, binaries, {}), info, {})


def workspace_for(kernel, index=0):
    return replace(describe("w", torch.zeros(kernel.workspace_size, dtype=torch.uint8)), device=f"cuda:{index}")


@pytest.mark.parametrize("target", ["cuda:sm_90a", "cuda:sm_80"])
def test_the_plan_is_launched_on_the_current_stream_of_the_arrays_device(mock, target):
    kernel, plan = kernel_for(target), built(target)[2].plan
    for index, processors in [(0, 132), (1, 3), (0, 132)]:
        arrays, workspace = tensors(index), workspace_for(kernel, index)
        kernel.execute(arrays, workspace)
        bases = {name: x.address // 16 * 16 for name, x in arrays.items()} | {None: -(-workspace.address // 256) * 256}
        expected = [
            (
                *(x.launch.symbol, index, STREAM + index, x.blocks, x.launch.threads, x.launch.shared_bytes),
                *(bases[binding.name] for binding in x.launch.bindings),
                *x.constants,
            )
            for x in plan.sized(arrays, DIMS, {}, processors).launches
        ]
        assert taken(mock["log"]) == expected != []
    assert (mock["loads"].value, mock["depth"].value) == (2 * len(plan.launches), 0)


def test_launches_that_share_a_kernel_load_it_once_and_bind_their_own_buffers(mock):
    g = attncc.Graph()
    for n in range(3):
        g.output(g.tensor(f"x{n}", (2, 8)) * 2, f"y{n}")
    arrays = {x.name: replace(describe(x.name, torch.zeros(x.shape)), device="cuda:0") for x in g.tensors}
    attncc.compile(g, "cuda:sm_80").execute(arrays)
    names = {x.address: name for name, x in arrays.items()}
    bound = [{names[number] for number in line if number in names} for line in taken(mock["log"])]
    assert bound == [{f"x{n}", f"y{n}"} for n in range(3)] and mock["loads"].value == 1


def test_buffers_past_the_limit_are_handed_to_set_up_kernels(mock):
    graph = many_buffers_graph("f16", 40)
    kernel = attncc.compile(graph, "cuda:sm_90a")
    given = {name: torch.zeros(1, 2, 16, D, dtype=torch.float16) for name in "qkvo"}
    given |= {name: torch.zeros(2) for name in graph.captured}
    arrays = {name: replace(describe(name, x), device="cuda:0") for name, x in given.items()}
    kernel.execute(arrays, workspace_for(kernel))
    *setups, last = taken(mock["log"])
    assert last[0] == "attncc_kernel_0" and all(x[0].startswith("attncc_setup_0_") for x in setups)
    addresses = {x.address for x in arrays.values()}
    bound = [[number for number in line if number in addresses] for line in (*setups, last)]
    assert sorted(address for line in bound for address in line) == sorted(addresses)
    assert max(map(len, bound)) == 15  # and the workspace


@pytest.mark.parametrize(
    ("case", "launched"),
    [(plain_case((8, 16, 1, 64), *[(8, 16, 600, 64)] * 2, "f16"), 1), (capture_without_a_gradient(), 6)],
    ids=["a merge of one split", "a sum of nothing"],
)
def test_a_kernel_that_has_nothing_to_do_is_neither_loaded_nor_launched(mock, case, launched):
    graph = case.graph()
    builder = Builder(graph.to_mlir(), find_target("cuda:sm_90a"))
    assert len(builder.plan(builder.variants[0]).launches) == launched
    given = {x.name: torch.zeros(x.shape, dtype=getattr(torch, dtypes.NUMPY[x.dtype].name)) for x in graph.tensors}
    kernel = attncc.compile(graph, "cuda:sm_90a", lazy=True)
    kernel.execute(
        {name: replace(describe(name, x), device="cuda:0") for name, x in given.items()}, workspace_for(kernel)
    )
    assert len(taken(mock["log"])) == launched


def test_a_cached_call_launches_what_the_general_path_does(mock, monkeypatch, request):
    monkeypatch.setattr("attncc.runtime.arrays._torch_device", lambda device: "cuda:1")
    monkeypatch.setattr("attncc.runtime.cache.find_or_build", lambda *given: fresh(find_or_build(*given)))
    monkeypatch.setattr(torch, "empty_strided", cache(torch.empty_strided))  # so that both have the same outputs
    request.addfinalizer(lambda: (clear_call_cache(), _kernel_for.cache_clear()))
    storage = torch.zeros(2, 4, 900, D + 8, dtype=torch.float16)
    for seed, (start, keys) in enumerate([(0, 600), (0, 600), (0, 601), (8, 777), (8, 777), (0, 900)]):
        q, k = storage[:, :, :3, :D], storage[:, :2, :keys, start : start + D]
        options = {"dropout": 0.5, "seed": -(seed // 2), "causal": True}
        attncc.attention(q, describe("k", k), k, **options)
        expected = taken(mock["log"])
        attncc.attention(q, k, k, **options)
        assert taken(mock["log"]) == expected and {line[1:3] for line in expected} == {(1, STREAM + 1)}
    assert mock["depth"].value == 0


def test_every_call_checks_that_v_is_a_view_of_k(mock, monkeypatch, request):
    """All these calls have the same strides. The kernel for a view is not given v, nor its page table."""
    monkeypatch.setattr("attncc.runtime.arrays._torch_device", lambda device: "cuda:1")
    monkeypatch.setattr("attncc.runtime.cache.find_or_build", lambda *given: fresh(find_or_build(*given)))
    request.addfinalizer(lambda: (clear_call_cache(), _kernel_for.cache_clear()))
    caches, tables = torch.zeros(2, 6, 1, 64, 320, dtype=torch.float16), torch.zeros(2, 4, 2, dtype=torch.int32)
    q = torch.zeros(4, 2, 1, 320, dtype=torch.float16)
    for batch in (2, 2, 3, 4):  # the general path, the exact key, a new trace and its replay
        for cache_of_v, table_of_v in [(0, 0), (1, 0), (0, 0), (0, 1)]:
            v, table = caches[cache_of_v][..., :256], tables[table_of_v, :batch]
            for wrap in (lambda x: x, lambda x: describe("k", x)):  # with the call cache, and with the runner's alone
                attncc.attention(q[:batch], wrap(caches[0]), v, page_table_k=tables[0, :batch], page_table_v=table)
                bound = [number for line in taken(mock["log"]) for number in line]
                assert table.data_ptr() in bound
                assert bound.count(v.data_ptr()) == 1 + (table_of_v == 1)


def test_a_kernel_that_waits_for_the_one_before_it_is_started_early(mock):
    """The mock refuses a launch whose attributes do not suit its PTX."""
    builder, variant, binary = built("cuda:sm_80")
    code = {name: ptx + b"// griddepcontrol.wait" for name, ptx in binary.code.items()}
    info, binaries = target_info(builder.target), {variant: replace(fresh(binary), code=code)}
    kernel = attncc.Kernel(SavedKernel(builder.graph_text, info, builder.signature, binaries, {}), info, {})
    kernel.execute(tensors(), workspace_for(kernel))
    assert taken(mock["log"])


def test_the_callers_context_is_kept(mock):
    kernel = kernel_for("cuda:sm_80")
    for index in (0, 1):
        with cuda_driver.open_device(0).current():
            kernel.execute(tensors(index), workspace_for(kernel, index))
            assert mock["depth"].value == 1
        assert {line[1] for line in taken(mock["log"])} == {index}


class OnDevice(Foreign):
    """An array of a library that follows the array API, on the first device."""

    device = "the device"

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, stream, **options):
        assert stream == 1
        return self.array.__dlpack__(**options)

    def __array_namespace__(self):
        return SimpleNamespace(empty=lambda shape, dtype, device: OnDevice(np.empty(shape, dtype)))


def test_another_library_allocates_and_is_waited_for(mock):
    outputs = kernel_for("cuda:sm_90a")(**{name: OnDevice(np.zeros(SHAPE, np.float16)) for name in "qkv"})
    *launches, last = taken(mock["log"])
    assert {launch[2] for launch in launches} == {1} and last == ("wait", 1)
    assert all(x.array.ctypes.data in launches[-1] for x in outputs.values())


def test_libraries_mix(mock):
    kernel = kernel_for("cuda:sm_80")
    kernel.execute(tensors() | {"k": OnDevice(np.zeros(SHAPE, np.float16))}, workspace_for(kernel))
    first, *launches, last = taken(mock["log"])
    assert (first, last) == (("wait", 1), ("wait", STREAM)) and {launch[2] for launch in launches} == {STREAM}


@pytest.mark.parametrize(
    ("capability", "kib", "best", "refused"),
    [
        ((8, 0), 163, "sm_80", ["sm_86", "sm_89", "sm_90a"]),
        ((8, 6), 99, "sm_86", ["sm_89", "sm_90a"]),
        ((8, 9), 99, "sm_89", ["sm_90a"]),
        ((9, 0), 227, "sm_90a", []),
        ((10, 0), 227, "sm_80", ["sm_90a"]),
        ((12, 0), 99, "sm_89", ["sm_90a"]),
    ],
)
def test_compute_capabilities(mock, capability, kib, best, refused):
    (mock["major"].value, mock["minor"].value), mock["shared"].value = capability, kib * 1024
    assert default_target(tensors()["q"]) == f"cuda:{best}"
    device = cuda_driver.open_device(0)
    for chip in ("sm_80", "sm_86", "sm_89", "sm_90a"):
        if chip in refused:
            with pytest.raises(attncc.DeviceError, match=f"{chip} needs .*compile for cuda:{best}"):
                device.check_runs(f"cuda:{chip}")
        else:
            device.check_runs(f"cuda:{chip}")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("major", 7, "capability 7.0; attncc needs 8.0"),
        ("shared", 1024, "bytes of shared memory and Mock 100 has 1024"),
        ("refuse_ptx", 1, "CUDA_ERROR_INVALID_PTX. ptxas: line 7 is wrong"),
        ("launch_status", 719, "cuLaunchKernelEx failed with error 719"),
    ],
)
def test_failures_are_reported_and_leave_no_context(mock, variable, value, message):
    mock[variable].value, kernel = value, kernel_for("cuda:sm_90a")
    with pytest.raises(attncc.DeviceError, match=message):
        kernel.execute(tensors(), workspace_for(kernel))
    assert mock["depth"].value == 0


def test_misaligned_elements_and_missing_devices_are_refused(mock):
    kernel, arrays = kernel_for("cuda:sm_80"), tensors()
    with pytest.raises(attncc.ArgumentError, match=r"q \(uid 1\) is misaligned"):
        kernel.execute(arrays | {"q": replace(arrays["q"], address=arrays["q"].address + 1)})
    with pytest.raises(attncc.DeviceError, match="no CUDA device 2"):
        kernel.execute(tensors(2))


def test_a_missing_driver_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_driver, "LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(attncc.DeviceError, match="needs an NVIDIA GPU and NVIDIA's driver"):
        cuda_driver.Driver()


def test_warming_a_loaded_kernel_has_the_driver_compile_it(mock):
    builder, variant, binary = built("cuda:sm_80")
    target = target_info(builder.target)
    saved = SavedKernel(builder.graph_text, target, builder.signature, {variant: replace(binary, loaded={})}, {})
    kernel = attncc.Kernel(saved, target, {})
    kernel.warm_up(torch.device("cuda", 1))
    assert mock["loads"].value == len(binary.code) and not taken(mock["log"])
    kernel.execute(tensors(1))
    assert mock["loads"].value == len(binary.code) and taken(mock["log"])
    with pytest.raises(attncc.ArgumentError, match="device was 'gpu'"):
        kernel.warm_up("gpu")
