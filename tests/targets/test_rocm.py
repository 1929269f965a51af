"""The ROCm targets: simulated against the float64 reference, and compiled by IREE. Nothing here needs an AMD GPU."""

import itertools
import re

import numpy as np
import pytest

import attncc
from attncc import accuracy
from attncc.compiler.builder import Builder
from attncc.core.errors import DeviceError
from attncc.dialects.graph import SCALAR_OPS
from attncc.random_inputs import random_inputs, strided_zeros
from attncc.runtime import iree_devices
from attncc.simulator import Statistics, simulate
from attncc.targets import find_target
from attncc.targets.rocm import TARGETS, present_target, resources, units


def build(dtype, queries, keys, d_qk, d_v, options, batch=1, heads=1):
    graph = attncc.Graph(io_dtype=dtype)
    q, k = graph.tensor("q", (batch, heads, queries, d_qk)), graph.tensor("k", (batch, heads, keys, d_qk))
    results = graph.sdpa(q, k, graph.tensor("v", (batch, heads, keys, d_v)), **options(graph, batch, queries, keys))
    graph.output(results.o, "o")
    graph.output(results.lse, "lse")
    return graph


def plain(graph, batch, queries, keys):
    return {}


def causal(graph, batch, queries, keys):
    return {"causal": True, "align": "bottom_right"}


def capped(graph, batch, queries, keys):
    bias = graph.tensor("bias", (batch, 1, queries, keys))
    return {"scale": 0.123, "score_mod": lambda s, b, h, i, j: 0.8 * np.tanh((s + bias[b, 0, i, j]) / 0.8)}


def gathered(graph, batch, queries, keys):
    table, mask = graph.tensor("table", (16,), dtype="f32"), graph.tensor("mask", (queries, keys), dtype="bool")
    return {"score_mod": lambda s, b, h, i, j: s + table[(i - j) % 16], "mask": mask}


def every_function(graph, batch, queries, keys):
    """Of the query alone, which keeps the code small; the scores are multiplied by it, so it shows."""

    def weight(x):
        terms = np.exp(-x) + np.exp2(-x) + np.expm1(-x) + np.log(x) + np.log1p(x) + np.tanh(x) + np.sin(x) + np.cos(x)
        terms += np.log2(x) - np.log10(x)
        return terms + np.sqrt(x) + x ** (0.1 * x) + np.floor(x) - np.ceil(x) + np.rint(x) / abs(x)

    return {"score_mod": lambda s, b, h, i, j: s * weight(0.25 + i / 8) / 4}


def check(graph, chip, inputs=None):
    inputs, statistics = inputs or random_inputs(graph), Statistics()
    measured = accuracy.check(graph, inputs, simulate(graph, TARGETS[chip], inputs, statistics=statistics))
    assert all(x.passes for x in measured.values()), measured
    assert statistics.shared_accesses > 0 and statistics.bank_conflicts == 0, statistics.conflicts_by_op
    return statistics


def listing(graph, chip):
    builder = Builder(graph.to_mlir(), TARGETS[chip])
    texts = [text.decode() for text in builder.listings(builder.variants[0]).values()]
    return texts[-2] if len(texts) > 1 else texts[0]  # after a range check, the last has the wider operands


@pytest.mark.parametrize(
    ("chip", "dtype", "queries", "keys", "d_qk", "d_v", "options"),
    [
        ("gfx90a", "f16", 70, 70, 40, 24, causal),
        ("gfx90a", "f16", 1, 33, 19, 37, gathered),
        ("gfx942", "bf16", 130, 72, 128, 128, capped),
        ("gfx942", "f32", 20, 35, 72, 36, causal),
        ("gfx942", "f16", 3, 40, 576, 32, plain),
        ("gfx950", "bf16", 70, 72, 96, 64, capped),
        ("gfx950", "f16", 34, 70, 32, 96, gathered),
        ("gfx950", "f32", 5, 40, 19, 21, capped),
        ("gfx1100", "bf16", 70, 40, 64, 72, capped),
        ("gfx1100", "f16", 1, 33, 19, 37, gathered),
        ("gfx1100", "f32", 20, 35, 24, 36, causal),
        ("gfx1201", "f16", 70, 70, 128, 40, causal),
        ("gfx1201", "bf16", 20, 40, 160, 160, capped),
    ],
)
@pytest.mark.sampled(5)
def test_simulated_kernels_are_accurate_and_free_of_bank_conflicts(chip, dtype, queries, keys, d_qk, d_v, options):
    statistics = check(build(dtype, queries, keys, d_qk, d_v, options), chip)
    assert (statistics.matrix_instructions > 0) == (dtype != "f32" or chip.startswith("gfx9"))


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201"])
def test_strides_may_be_odd_and_negative(chip):
    graph = build("f16", 20, 40, 32, 32, plain, batch="B")
    inputs = random_inputs(graph, {"B": 2})
    for name, x in inputs.items():
        inputs[name] = strided_zeros(x.shape, (4001, 0, -67, 2), x.dtype)
        inputs[name][...] = x
    check(graph, chip, inputs)


def test_gfx90a_keeps_weights_that_f16_would_hold_as_subnormals():
    """Its matrix unit takes those for zero. Here the first key has nearly all the weight, and the rest all of v."""
    graph = build("f16", 1, 64, 32, 32, lambda *_: {"scale": 1.0})
    inputs = {name: np.zeros_like(x) for name, x in random_inputs(graph).items()}
    inputs["q"][..., 0], inputs["k"][..., 0, 0], inputs["v"][..., 1:, :] = 1, 10, 100
    check(graph, "gfx90a", inputs)


@pytest.mark.parametrize("cap", [0.5, 50.0, 1e5])
@pytest.mark.sampled(1)
def test_the_cheap_tanh_is_accurate_at_any_cap(cap):
    check(build("f16", 4, 32, 32, 32, lambda *_: {"softcap": cap, "scale": 1.0}), "gfx1201")


@pytest.mark.parametrize(("chip", "dtype"), [("gfx90a", "f32"), ("gfx1201", "f16")])
@pytest.mark.sampled(1)
def test_every_function_is_accurate_and_compiles_without_calls(chip, dtype):
    graph = build(dtype, 16, 16, 32, 32, every_function)
    assert {name for name in SCALAR_OPS if name.startswith("math.")} <= set(re.findall(r"math\.\w+", graph.to_mlir()))
    check(graph, chip)
    assert "s_swappc" not in listing(graph, chip)


@pytest.mark.parametrize("chip", TARGETS)
def test_the_capped_graph_uses_matrix_units_and_wide_accesses_without_spills(chip):
    text = listing(build("bf16", 2048, 2048, 128, 128, capped, batch=16, heads=32), chip)
    used = resources(text)
    assert re.search(r"v_(mfma|wmma)_f32_\w+bf16", text)
    assert used["spills"] == used["scratch_bytes"] == 0 and used["registers"] <= 256
    assert 0 < used["shared_bytes"] <= TARGETS[chip].shared_bytes
    assert set(re.findall(r"\t(?:global_load|ds_read|ds_load)_?(\w+)", text)) <= {"dwordx4", "b128"}


@pytest.mark.parametrize("chip", TARGETS)
def test_every_rule_fits_in_lds(chip):
    target = TARGETS[chip]
    for rule in target.rules:
        held = rule.tiling.block_m * rule.head * rule.itemsize if rule.tiling.lhs_in_registers else 0
        assert rule.shared_bytes - held <= target.shared_bytes, rule


@pytest.mark.parametrize(("element", "size"), [("f16", 2), ("f32", 4)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_lds_layout_gives_each_element_a_place_of_its_own(element, size, transposed):
    layout = units.lds_layout(96, element, transposed)
    places = [layout.offset(48, row, column * size) for row, column in itertools.product(range(48), range(96))]
    assert sorted(places) == list(range(0, layout.size(48, 96 * size), size))


def pretend(monkeypatch, name):
    def describe(function, properties, index):
        properties[1160 : 1160 + len(name)] = name

    monkeypatch.setattr(iree_devices, "open_device", lambda driver, index: None)
    monkeypatch.setattr(iree_devices, "call_hip", describe)


def test_the_present_chip_is_read_from_hip(monkeypatch):
    pretend(monkeypatch, b"gfx90a:sramecc+:xnack-")
    assert present_target() is find_target("rocm:gfx90a")


def test_a_chip_without_a_target_is_named(monkeypatch):
    pretend(monkeypatch, b"gfx1030")
    with pytest.raises(DeviceError, match="the AMD GPU is gfx1030; attncc has targets for gfx90a"):
        present_target()
