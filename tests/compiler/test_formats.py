"""Every release opens and runs the files of every earlier one. If a test here fails, mend the code, not the file."""

import sys

import numpy as np
import pytest
from released_files import FORMATS, assert_as_released, case_of, each

import attncc
from attncc import simulator, targets
from attncc.dialects.graph import FORMAT_VERSION
from attncc.frontend.kernel import read_saved
from attncc.runtime import archive, cpu_features, saved
from attncc.targets import cpu


def test_each_version_has_its_files():
    versions = {int(path.name) for path in FORMATS.glob("[0-9]*")}
    assert versions == set(range(1, max(FORMAT_VERSION, archive.FORMAT_VERSION) + 1))
    assert all(len(list(FORMATS.glob(f"{n}/*.{kind}"))) >= 4 for n in versions for kind in ("mlir", "attn"))


@each("*.mlir")
def test_a_graph_keeps_its_meaning(path):
    graph, inputs, expected = case_of(path)
    for name, x in attncc.reference(graph, **inputs).items():
        np.testing.assert_allclose(x, expected[name], rtol=1e-6, atol=1e-12)  # stored as f32


@each("*.mlir")
@pytest.mark.sampled(6)
def test_a_graph_compiles_and_runs(path):
    graph, inputs, _ = case_of(path)
    kernel = attncc.compile(graph, lazy=True)
    assert_as_released(path, lambda **_: kernel(**inputs))


@each("*.cpu.attn")
def test_a_kernel_runs_without_the_compiler(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    assert_as_released(path, attncc.load(path))


@each("forward.cpu.attn")
def test_only_a_release_with_known_faults_is_rebuilt(path):
    kernel, stored = attncc.load(path), read_saved(path)
    assert isinstance(kernel._source, saved.SavedKernel) == (stored.attncc_version != "0.1.0")
    assert saved.SavedKernel.from_bytes("a copy", stored.to_bytes("a copy")).attncc_version == stored.attncc_version
    assert_as_released(path, kernel)


@pytest.mark.parametrize("change", ["another CPU", "another IREE"])
@each("*.cpu.attn")
def test_a_kernel_is_rebuilt_or_else_refused(path, change, monkeypatch):
    if change == "another CPU":
        features = cpu_features.__cpu_features__ | {"AVX2": False}
        monkeypatch.setattr(cpu_features, "__cpu_features__", features)
        monkeypatch.setattr(targets, "find_target", lambda name: cpu.host_target())  # which remembers nothing
    else:
        monkeypatch.setattr(saved, "IREE_VERSION", "99.0.0")
    kernel = attncc.load(path)
    assert not isinstance(kernel._source, saved.SavedKernel)
    assert_as_released(path, kernel)
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    with pytest.raises(attncc.FormatError, match=r"(AVX2|IREE 99).*install iree-base-compiler"):
        attncc.load(path)


@each("*.sm_90a.attn")
def test_a_hopper_kernel_opens_and_is_rebuilt(path, monkeypatch):
    """tests/hardware runs the stored code. Here its rebuilt kernels are simulated."""
    stored = read_saved(path)
    assert attncc.load(path).target == "cuda:sm_90a"
    assert all(f"{x.symbol}.ptx" in found.code for found in stored.binaries.values() for x in found.plan.launches)
    monkeypatch.setattr(saved, "IREE_VERSION", "99.0.0")
    rebuilt = attncc.load(path)
    assert rebuilt.target == "cuda:sm_90a" and not isinstance(rebuilt._source, saved.SavedKernel)
    graph = attncc.Graph.from_mlir(rebuilt._source.graph_text)
    assert_as_released(path, lambda **inputs: simulator.simulate(graph, rebuilt.target, inputs | dict(stored.captured)))
