"""A kernel that was saved for another GPU of the family is rebuilt, or refused by name. The drivers are mocks."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from released_files import FORMATS
from test_cuda_launch import library, mock  # noqa: F401 (fixtures)

import attncc
from attncc import targets
from attncc.frontend.kernel import read_saved
from attncc.runtime import cuda_driver, other_gpu, vulkan_device
from attncc.runtime.saved import SavedKernel
from attncc.targets import cuda

HOPPER = FORMATS / "2/forward.sm_90a.attn"


def assert_refused_without_the_compiler(path, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    with pytest.raises(attncc.DeviceError, match=f"{message}; install iree-base-compiler=="):
        attncc.load(path)()


@pytest.mark.parametrize(("capability", "target"), [((8, 0), "cuda:sm_80"), ((10, 0), "cuda:sm_80")])
def test_another_nvidia_gpu(mock, monkeypatch, capability, target):  # noqa: F811
    mock["major"].value, mock["minor"].value = capability
    monkeypatch.setattr(cuda, "open_device", cuda_driver.open_device)
    monkeypatch.setattr(targets, "_find", targets._find.__wrapped__)
    kernel = attncc.load(HOPPER)
    assert kernel.target == target and not isinstance(kernel._source, SavedKernel)
    assert list(kernel._runner.defaults) == ["capture0"]
    assert_refused_without_the_compiler(HOPPER, "built for cuda:sm_90a, which does not run on Mock 100", monkeypatch)


def test_its_own_gpu_runs_the_stored_code_and_loading_starts_no_driver(mock):  # noqa: F811
    kernel = attncc.load(HOPPER)
    assert cuda_driver.open_device.cache_info().currsize == 0
    assert kernel.target == "cuda:sm_90a" and isinstance(kernel._source, SavedKernel)


def relabelled(path, **target):
    saved = read_saved(HOPPER)
    replace(saved, target=replace(saved.target, **target)).write(path)
    return path


def test_another_amd_gpu(tmp_path, monkeypatch):
    path = relabelled(tmp_path / "k.attn", name="rocm:gfx942", driver="hip")
    monkeypatch.setattr(other_gpu, "amd_chip", lambda: "gfx942")
    assert isinstance(attncc.load(path)._source, SavedKernel)
    monkeypatch.setattr(other_gpu, "amd_chip", lambda: "gfx90a")
    assert_refused_without_the_compiler(path, "built for rocm:gfx942, which does not run on gfx90a", monkeypatch)


def test_another_vulkan_device(tmp_path, monkeypatch):
    path = relabelled(tmp_path / "k.attn", name="vulkan:intel-xe", driver="vulkan", subgroup=8, matrix=(8, 8, 16))
    device = SimpleNamespace(name="Plain", matrices=[], subgroups=[32])
    device.check_target = lambda *arguments: vulkan_device.VulkanDevice.check_target(device, *arguments)
    monkeypatch.setattr(vulkan_device, "find_device", lambda: device)
    assert_refused_without_the_compiler(path, "built for vulkan:intel-xe, which does not run on Plain", monkeypatch)
