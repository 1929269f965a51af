"""Calling a kernel on the CPU: what it takes, what it gives and what it refuses."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from runtime_cases import (
    D,
    Foreign,
    assert_accurate,
    misaligned,
    poisoned_outputs,
    qkv,
    spilling_kernel,
    static_graph,
    symbolic_graph,
    symbolic_kernel,
)

import attncc
from attncc.core.variant import Variant
from attncc.random_inputs import random_inputs
from attncc.runtime import iree_launch, launchers, runner
from attncc.runtime.arrays import describe
from attncc.runtime.scalars import bits_of
from attncc.runtime.signature import TensorSpec, choose_variant

GRAPH, STATIC = symbolic_graph(), static_graph()
SIZES = {"B": 2, "Hq": 4, "Hk": 2, "Sq": 5, "Skv": 7}


def awkward_inputs():
    x = qkv()
    k = np.broadcast_to(x["k"][:1, :, ::-1, ::-1], x["k"].shape)
    return {"q": misaligned(x["q"]), "k": k, "v": np.asfortranarray(x["v"])}


def check_awkward_layouts(kernel):
    """Both outputs lie in the rows of one array, with gaps between them."""
    inputs, storage = awkward_inputs(), misaligned(np.full((2, 4, 5, D + 3), 7, np.float32), pad=0)
    outputs = {"o": storage[:, ::-1, :, 1 : D + 1], "lse": storage[..., -1]}
    kernel.execute(inputs | outputs)
    assert_accurate(GRAPH, inputs, outputs)
    assert (storage[..., [0, -2]] == 7).all()


def test_any_strides_and_alignment_in_place():
    check_awkward_layouts(symbolic_kernel())


def test_offsets_past_32_bits():
    inputs = qkv(batch=3)
    far = as_strided(np.zeros(2**30 + 2**10, np.float32), inputs["k"].shape, (2**31, *inputs["k"].strides[1:]))
    far[...] = inputs["k"]
    assert np.array_equal(symbolic_kernel()(**inputs | {"k": far})["o"], symbolic_kernel()(**inputs)["o"])


def test_uids_and_names_mix():
    inputs = qkv()
    outputs = poisoned_outputs(inputs)
    symbolic_kernel().execute(
        {1: inputs["q"], "k": inputs["k"], np.int64(3): inputs["v"], 4: outputs["o"], 5: outputs["lse"]}
    )
    assert_accurate(GRAPH, inputs, outputs)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}, {"heads": 0, "kv_heads": 0}])
def test_empty_sizes(sizes):
    inputs = qkv(**sizes)
    outputs = symbolic_kernel()(**inputs)
    assert outputs["o"].shape == inputs["q"].shape
    assert (outputs["o"] == 0).all() and (outputs["lse"] == -np.inf).all()


def test_results_are_of_the_callers_library():
    class Library(Foreign):
        def __array_namespace__(self):
            return SimpleNamespace(from_dlpack=Library)

    inputs = qkv()
    expected = symbolic_kernel()(**inputs)["o"]
    for wrap, kind in ((torch.from_numpy, torch.Tensor), (Library, Library), (Foreign, np.ndarray)):
        out = symbolic_kernel()(**{name: wrap(x) for name, x in inputs.items()})["o"]
        assert type(out) is kind and np.array_equal(np.from_dlpack(out), expected)


def test_a_call_copies_to_the_graphs_strides_and_execute_refuses():
    kernel, inputs = attncc.compile(STATIC), random_inputs(STATIC)
    inputs["k"] = np.asfortranarray(inputs["k"])
    outputs = kernel(**inputs)
    assert outputs["o"].strides == (192, 64, 384, 4)
    assert_accurate(STATIC, inputs, outputs)
    assert kernel(**{name: torch.from_numpy(x) for name, x in inputs.items()})["o"].stride() == (48, 16, 96, 1)
    with pytest.raises(attncc.ArgumentError, match=r"k \(uid 2\) has strides \(1, 2, 6, 30\).*axis 0 must be 120"):
        kernel.execute(inputs | outputs)


def test_symbolic_strides_agree_and_repeated_elements_are_not_dropped():
    g = attncc.Graph()
    q, k = (g.tensor(name, (2, 1, 3, D), strides=("batch", 0, "row", 1)) for name in "qk")
    g.output(g.sdpa(q, k, g.tensor("v", (2, 1, 3, D), strides=(0, 0, D, 1))).o, "o", strides=("other", 0, "row", 1))
    kernel, inputs = attncc.compile(g), qkv(2, 1, 1, 3, 3)
    with pytest.raises(attncc.ArgumentError, match="must repeat its values"):
        kernel(**inputs)
    inputs |= {"q": np.tile(inputs["q"], 2)[..., :D], "v": inputs["v"][[0, 0]]}
    outputs = kernel(**inputs)
    assert outputs["o"].strides[2] == 2 * D * 4
    assert_accurate(g, inputs, outputs)
    with pytest.raises(attncc.ArgumentError, match="must be batch, which is 48 in q"):
        kernel.execute(inputs | outputs)


def test_captured_arrays_are_read_at_each_run():
    g = static_graph()
    kernel, inputs = attncc.compile(g), random_inputs(g)
    gain = inputs.pop("capture0")
    before = kernel(**inputs)["o"]
    gain *= 3
    assert_accurate(g, inputs, kernel(**inputs))
    assert np.array_equal(kernel(**inputs, capture0=gain / 3)["o"], before)


@pytest.mark.parametrize(("name", "value"), [("scale", np.nan), ("softcap", -1), ("left", -2), ("align", 2)])
def test_option_values_are_checked_on_every_call(name, value):
    kernel, inputs = attncc.compile(STATIC), random_inputs(STATIC)
    kernel(**inputs)
    inputs[name][0] = value
    with pytest.raises(attncc.ArgumentError, match=f"{name} holds"):
        kernel(**inputs)


def test_values_travel_as_their_bits():
    scale, left = (TensorSpec(x, None, t, (), None, options=(x,)) for x, t in (("scale", "f32"), ("left", "i32")))
    assert {bits_of(scale, x) for x in (-2.0, -2, np.float16(-2), np.array([-2.0]), torch.tensor(-2))} == {0xC0000000}
    assert bits_of(left, -1) == 0xFFFFFFFF
    for spec, value in [(scale, 1e39), (scale, np.inf), (scale, "1"), (left, 2**31), (left, 1.5), (left, np.ones(2))]:
        with pytest.raises(attncc.Error, match=spec.name):
            bits_of(spec, value)


def test_a_limit_is_allowed_however_it_rounds():
    cap = TensorSpec("cap", None, "f32", (), None, options=("softcap",), largest=1e30)
    for value in np.array([0, 1e-30, 1e30], np.float32):
        assert bits_of(cap, value) == value.view(np.uint32)


def repeated(*shape):
    return np.broadcast_to(np.float32(0), shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("k"), r"no array was given for k \(uid 2\)"),
        (lambda x: x.update({9: x["q"]}), "9 was given, but the tensors to pass are q"),
        (lambda x: x.update({1: x["q"]}), "q was given twice"),
        (lambda x: x.update(q=x["q"].astype(np.float64)), "has type f64; it must be f32"),
        (lambda x: x.update(q=x["q"][0]), r"has shape \(4, 5, 8\)"),
        (lambda x: x.update(q=x["q"][..., :4]), "axis 3 must be 8"),
        (lambda x: x.update(v=x["v"][:, :, :3]), "must be Skv, which is 7 in k"),
        (lambda x: x.update(o=x["o"][:1]), "must be B, which is 2 in q"),
        (lambda x: x.update(qkv(kv_heads=3)), "k has 3 heads; that must divide the 4 of q"),
        (lambda x: x.update(qkv(kv_heads=0)), "k has 0 heads"),
        (lambda x: x.update(k=repeated(2, 2, 2**30 + 1, D)), "must be from 0 to 1073741824"),
        (
            lambda x: x.update(q=repeated(2, 4, 2**28, D), o=repeated(2, 4, 2**28, D), lse=repeated(2, 4, 2**28)),
            r"2\^31",
        ),
        (lambda x: x.update(o=repeated(2, 4, 5, D)), "is read-only"),
        (lambda x: x.update(o=as_strided(x["o"], strides=(640, 160, 16, 4))), "overlaps itself"),
        (lambda x: x.update(o=x["q"]), r"output o \(uid 4\) overlaps q"),
        (lambda x: x.update(lse=x["o"][..., 0]), r"output lse \(uid 5\) overlaps o"),
        (lambda x: x.update(k=replace(describe("k", x["k"]), device="cuda:0")), "must be on one device"),
        (lambda x: x.update({n: replace(describe(n, x[n]), device="cuda:0") for n in x}), "the kernel is for cpu"),
    ],
)
def test_refusals_even_after_a_good_call(change, message):
    tensors = qkv() | poisoned_outputs(qkv())
    symbolic_kernel().execute(tensors)
    change(tensors)
    with pytest.raises(attncc.Error, match=message):
        symbolic_kernel().execute(tensors)


def test_an_empty_tensor_that_a_mod_reads_is_refused_only_when_there_is_work():
    g = attncc.Graph()
    q, k, v = (g.tensor(name, ("B", 1, 3, D)) for name in "qkv")
    table = g.tensor("table", ("N",))
    g.output(g.sdpa(q, k, v, score_mod=lambda s, b, h, i, j: s + table[j]).o, "o")
    kernel, empty = attncc.compile(g, lazy=True), np.zeros(0, np.float32)
    assert kernel(**qkv(0, 1, 1, 3, 3), table=empty)["o"].size == 0
    with pytest.raises(attncc.ArgumentError, match="must not be empty"):
        kernel(**qkv(1, 1, 1, 3, 3), table=empty)


def test_a_row_is_not_read_from_an_empty_tensor_when_there_are_no_keys():
    g = attncc.Graph(io_dtype="f32")
    q, (k, v) = g.tensor("q", (1, 1, 4, D)), (g.tensor(name, (1, 1, "S", D)) for name in "kv")
    table = g.tensor("table", (4, "S"), strides=(2**40, 1))
    g.output(g.sdpa(q, k, v, score_mod=lambda s, b, h, i, j: s * table[i, 0]).o, "o")
    assert not attncc.compile(g, lazy=True)(**qkv(1, 1, 1, 4, 0), table=np.zeros((4, 0), np.float32))["o"].any()


@pytest.mark.parametrize(
    ("changes", "size", "expected"),
    [
        ({}, 65, "long"),
        ({}, 64, "aligned"),
        ({"strides": (0, 7, 2)}, 1, "aligned"),
        ({"address": 4104}, 1, "any"),
        ({"strides": (72, 32, 2)}, 1, "any"),
        ({"strides": (-64, 32, 2)}, 1, "any"),
        ({"strides": (2**40, 32, 2)}, 1, "any"),
        ({"strides": (64, 32, 4)}, 1, "any"),
    ],
)
def test_the_first_variant_whose_facts_hold_is_chosen(changes, size, expected):
    variants = [Variant("long", (("S", 65, 2**30),), ("x",)), Variant("aligned", (), ("x",)), Variant("any")]
    x = replace(describe("x", np.zeros((2, 1, 8), np.float16)), **{"address": 4096, "strides": (64, 32, 2)} | changes)
    assert choose_variant(variants, {"S": size}, {"x": x}, 16).name == expected


def test_surplus_arguments_go_through_the_workspace():
    kernel, inputs = spilling_kernel(), qkv()
    expected, size = symbolic_kernel()(**inputs), kernel.workspace_size_for(Sq=5, Skv=7)
    assert symbolic_kernel().workspace_size_for(Sq=5, Skv=7) == 0 < size
    assert np.array_equal(kernel(**inputs)["o"], expected["o"])
    for start in (1, 64):
        storage, outputs = np.full(size + 128, 255, np.uint8), poisoned_outputs(inputs)
        kernel.execute(inputs | outputs, workspace=storage[start : start + size])
        assert np.array_equal(outputs["o"], expected["o"])
        assert (storage != 255).any() and (storage[:start] == 255).all() and (storage[start + size :] == 255).all()


@pytest.mark.parametrize(
    ("workspace", "message"),
    [
        (lambda x: np.zeros(16, np.uint8), "workspace has 16 bytes; this call needs"),
        (lambda x: np.zeros(4096, np.float32), "it must be u8"),
        (lambda x: np.zeros(8192, np.uint8)[::2], "must be contiguous"),
        (lambda x: np.frombuffer(bytes(4096), np.uint8), "read-only"),
        (lambda x: x["q"].view(np.uint8), "workspace overlaps q"),
        (lambda x: replace(describe("w", np.zeros(4096, np.uint8)), device="cuda:0"), "workspace is on cuda:0"),
    ],
)
def test_a_wrong_workspace_is_refused(workspace, message):
    tensors = qkv() | poisoned_outputs(qkv())
    with pytest.raises(attncc.Error, match=message):
        spilling_kernel().execute(tensors, workspace=workspace(tensors))


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a"])
@pytest.mark.sampled(1)
def test_ten_times_the_length_takes_about_ten_times_the_memory(target):
    """The five arrays and the workspace. A mask with holes is the worst case: its lists of tiles grow for a while."""
    g = attncc.Graph(io_dtype="bf16")
    d_o, q, k, v = (g.tensor(name, (1, 2, "S", 64)) for name in ("d_o", "q", "k", "v"))
    document = g.tensor("document", ("S",), dtype="i32")
    options = {"mask_mod": lambda b, h, i, j: document[i] == document[j]}
    forward = g.sdpa(q, k, v, **options)
    g.output(g.sdpa_backward(d_o, q, k, v, forward.o, forward.lse, **options).dk, "dk")
    kernel = attncc.compile(g, target, lazy=True)
    for length in (4096, 2**17):
        short, long = (kernel.workspace_size_for(S=n) + 5 * 2 * n * 64 * 2 for n in (length, 10 * length))
        assert long < 12 * short


def test_a_kernel_keeps_no_array_alive():
    inputs = qkv(queries=6)
    alive = [weakref.ref(x) for x in (*inputs.values(), *symbolic_kernel()(**inputs).values())]
    del inputs
    gc.collect()
    assert not any(reference() is not None for reference in alive)


def with_launcher(monkeypatch, launcher):
    """A GPU's launcher, driving IREE's CPU device."""
    monkeypatch.setattr(
        attncc.frontend.kernel, "load_launcher", lambda binary, target, device: launcher(binary, target, 0)
    )
    return attncc.compile(GRAPH, lazy=True)


def test_copying_to_a_device_repacks_and_keeps_gaps(monkeypatch):
    monkeypatch.setattr(runner, "CPU_DRIVER", None)
    kernel = with_launcher(monkeypatch, launchers.CopyingLauncher)
    check_awkward_layouts(kernel)
    for inputs in (qkv(), qkv(keys=0)):
        storage = np.full((2, 4, 5, D + 3), 7, np.float32)
        outputs = {"o": storage[..., 1 : D + 1], "lse": storage[..., -1]}
        kernel.execute(inputs | outputs)
        assert_accurate(GRAPH, inputs, outputs)
        assert (storage[..., [0, -2]] == 7).all()


def test_the_rocm_launcher_imports_spans_in_place_after_waiting(monkeypatch):
    calls = []
    monkeypatch.setattr(iree_launch, "call_hip", lambda name, *arguments: calls.append(name))
    kernel, inputs = with_launcher(monkeypatch, launchers.RocmLauncher), random_inputs(GRAPH, SIZES)
    outputs = {"o": random_inputs(GRAPH, SIZES)["q"], "lse": random_inputs(GRAPH, SIZES)["q"][..., 0]}
    kernel.execute(inputs | outputs)
    assert_accurate(GRAPH, inputs, outputs)
    assert "hipStreamSynchronize" in calls


def test_threads_share_a_kernel():
    kernel, cases = attncc.compile(GRAPH, lazy=True), [qkv(keys=n) for n in range(1, 9)]
    expected = [symbolic_kernel()(**inputs)["o"] for inputs in cases]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda inputs: kernel(**inputs)["o"], cases * 50))
    assert all(map(np.array_equal, found, expected * 50))


def test_a_forked_child_runs_and_exits():
    script = """
import os, sys, numpy as np, runtime_cases as cases
kernel, inputs = cases.symbolic_kernel(), cases.qkv()
expected = kernel(**inputs)["o"]
if os.fork() == 0:
    sys.exit(0 if np.array_equal(kernel(**inputs)["o"], expected) else 1)
sys.exit(os.wait()[1] != 0)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1] / "support", timeout=120, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
