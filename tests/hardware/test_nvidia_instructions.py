"""The simulator's models of single instructions against an NVIDIA GPU: the same kernel must give the same bytes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import lane_kernels as kernels
import numpy as np
import pytest
from lane_kernels import Tiny, small_integers

from attncc.compiler import backend
from attncc.compiler.builder import target_info
from attncc.core.errors import DeviceError
from attncc.dialects.core.types import ir_context
from attncc.dialects.module import to_text
from attncc.runtime.cuda_driver import open_device
from attncc.runtime.cuda_launch import CudaLauncher
from attncc.targets import find_target

SECONDS = 25  # for one launch, and for the first also for starting CUDA
SPANS = (16, 32, 64, 128)


class Case(NamedTuple):
    kernel: Tiny
    data: list
    out_bytes: int
    first: int = 0  # the bytes before it are a tensor map, whose encoding is the device's own
    needs_hopper: bool = False


def mma_cases():
    for type, k in (("f16", 16), ("bf16", 16), ("f16", 8), ("tf32", 8), ("tf32", 4)):
        operands = small_integers(24 * k, type)
        if type == "tf32":  # these bits would round up, if they were not simply ignored
            operands *= np.float32(1 + 2**-11 + 2**-12)
            operands[16 * k :] = small_integers(8 * k, type, 1)
        yield f"mma-{type}-k{k}", Case(kernels.mma(type, k), [operands, small_integers(128, "f32")], 512)


def memory_cases():
    image, rows = np.arange(512, dtype=np.uint16), 16 * np.random.default_rng(0).permutation(64).astype(np.uint32)
    for count in (1, 2, 4):
        for transposed in (False, True):
            name = f"x{count}{'-trans' * transposed}"
            yield f"ldmatrix-{name}", Case(kernels.ldmatrix(count, transposed), [image, rows], 128 * count)
            yield f"stmatrix-{name}", Case(kernels.stmatrix(count, transposed), [image, rows], 1024, needs_hopper=True)
    yield "cp.async", Case(kernels.PARTIAL_COPY, [image + 0x0101], 512)


def scalar_cases():
    data = np.random.default_rng(0).standard_normal((3, 32), np.float32)
    data[:, :4] = 1 + np.array([2**-11, 3 * 2**-11, 2**-8, 3 * 2**-8], np.float32)  # ties
    for text in (
        "shfl.sync.bfly.b32 r0, r1, 5, 31, -1",
        "shfl.sync.idx.b32 r0, r1, 2, 0x1c03, -1",
        "shfl.sync.up.b32 r0, r1, 3, 0, -1",
        "shfl.sync.down.b32 r0, r1, 3, 31, -1",
        "setp.lt.s32 p, r1, 0; vote.sync.ballot.b32 r0, p, -1",
        "and.b32 r3, r3, 0xffff; prmt.b32 r0, r1, r2, r3",
        "cvt.rn.bf16x2.f32 r0, r2, r1",
        "cvt.rn.f16x2.f32 r0, r2, r1",
        "cvt.rna.tf32.f32 r0, r1",
    ):
        yield text.rpartition("; ")[2].split()[0], Case(kernels.scalar(text), [data], 128)


def wgmma_cases():
    """Any descriptor picks some numbers from the image; these have unequal offsets, and start inside a pattern."""
    forms = [("f16", 64, a, b) for a in ("registers", "shared", "transposed") for b in (False, True)]
    forms += [("bf16", 128, "registers", False), ("bf16", 128, "registers", True), ("tf32", 24, "shared", False)]
    for type, n, a_from, transpose_b in [*forms, ("tf32", 8, "registers", False)]:
        size = np.dtype(kernels.TYPES[type]).itemsize
        image, held = small_integers(kernels.WGMMA_IMAGE // size, type), small_integers((128, 16 // size), type, 1)
        for span in SPANS:

            def descriptor(start, transposed, span=span):
                if transposed:
                    return kernels.descriptor(start, span, 24 * span, 8 * span)
                return kernels.descriptor(start + max(span - 32, 0), span, 4096, 8 * span)

            data = kernels.wgmma_input(
                image, descriptor(1024, a_from == "transposed"), descriptor(0, transpose_b), held
            )
            name = f"wgmma-{type}-n{n}-a-{a_from}{'-b-transposed' * transpose_b}-swizzle{span}"
            yield name, Case(kernels.wgmma(type, n, a_from, transpose_b), data, 256 * n, needs_hopper=True)


def tma_cases():
    tensor = [np.arange(1, 4321, dtype=np.uint16)]
    copies = {f"swizzle{n}": ([69, 20, 3], [144, 2880], [n // 2, 32, 1], [72 - n // 2, -4, 2], n) for n in SPANS}
    copies["1d"] = [300], [], [256], [64], 16
    copies["5d"] = [16, 3, 4, 5, 2], [32, 480, 96, 1920], [16, 2, 2, 4, 1], [0, 1, 3, 2, 1], 32
    copies["stride0"] = [32, 100], [0], [32, 8], [0, 50], 16
    for name, copy in copies.items():
        yield f"tma-{name}", Case(kernels.tma(*copy), tensor, 128 + 2 * int(np.prod(copy[2])), 128, True)


# A fault on the device fails every launch after it, so the more daring come last.
CASES = dict([*scalar_cases(), *mma_cases(), *memory_cases(), *wgmma_cases(), *tma_cases()])


@pytest.fixture(scope="module")
def target():
    try:
        return find_target(open_device(0).best_target)
    except DeviceError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}")


def runs_on(target, case):
    return target.name == "cuda:sm_90a" or not case.needs_hopper


@pytest.fixture(scope="module")
def binaries(target):
    with ir_context():
        modules = {case.kernel: case.kernel.module(target) for case in CASES.values() if runs_on(target, case)}
        sources = [(to_text(module), backend.plan_of(module), target) for module in modules.values()]
    with ThreadPoolExecutor() as threads:
        return dict(zip(modules, threads.map(lambda source: backend.compile_binary(*source), sources), strict=True))


@pytest.fixture(scope="module")
def child(target):
    """A kernel that hangs takes only this process with it."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield pool


def run_on_gpu(binary, target, data, out_bytes):
    import torch

    out = torch.full((out_bytes,), 0xFF, dtype=torch.uint8, device="cuda")
    return kernels.launch(CudaLauncher(binary, target, 0), torch.tensor(data, device="cuda"), out).cpu().numpy()


@pytest.mark.parametrize("name", CASES)
def test_the_gpu_agrees_with_the_simulator(name, target, binaries, child):
    if not runs_on(target, case := CASES[name]):
        pytest.skip(f"needs cuda:sm_90a, and this device takes {target.name}")
    expected = case.kernel.run(case.data, case.out_bytes)
    arguments = binaries[case.kernel], target_info(target), kernels.as_bytes(case.data), case.out_bytes
    try:
        found = child.apply_async(run_on_gpu, arguments).get(SECONDS)
    except multiprocessing.TimeoutError:
        child.terminate()
        raise
    np.testing.assert_array_equal(found[case.first :].view(np.uint32), expected[case.first :].view(np.uint32))


def test_every_case_gives_varied_bytes_in_the_simulator():
    """This needs no GPU. A case that gave only zeros or poison would agree with anything."""
    for name, case in CASES.items():
        out = case.kernel.run(case.data, case.out_bytes)[case.first :]
        assert len(set(out.tolist()) - {0, 0xFF}) > 2, name
