"""A mod means what the same code means when PyTorch or NumPy runs it."""

import re

import numpy as np
import pytest
import torch
from eager_mods import Program, check_edges

import attncc
from attncc.compiler.builder import Builder
from attncc.frontend.tracer import trace
from attncc.interpreter import interpret
from attncc.simulator import simulate
from attncc.targets import find_target
from attncc.testing.reference import as_numpy
from attncc.torch import flex_attention

libraries = pytest.mark.parametrize("lib", [torch, np], ids=["torch", "numpy"])
GPUS = ["cuda:sm_80", "cuda:sm_90a", "rocm:gfx942", "vulkan:generic"]


def runner(way):
    def run(graph, inputs):
        if way == "reference":
            return attncc.reference(graph, **inputs)
        if way == "interpreter":
            return interpret(graph, "cpu", inputs)
        if way == "cpu":
            return attncc.compile(graph, lazy=True)(**inputs)
        return simulate(graph, way, inputs | {name: as_numpy(name, x) for name, x in graph.captured.items()})

    return run


def check(program, way):
    run = runner(way)
    compared = program.check_decisions(run), program.check_scores(run)  # an inexact value is compared only as a score
    assert min(compared) > 2 * len(program.lines)
    if program.lib is torch:
        program.check_gradients(run)


@libraries
@pytest.mark.parametrize("seed", range(100))
@pytest.mark.sampled(16)
def test_random_mods_in_the_reference(lib, seed):
    check(Program(lib, seed, real="float64" if seed % 4 == 3 else "float32"), "reference")


@libraries
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(2)
def test_random_mods_in_the_interpreter(lib, seed):
    check(Program(lib, seed, real="float64" if seed % 4 == 3 else "float32"), "interpreter")


@libraries
@pytest.mark.parametrize("way", ["cpu", *GPUS])
@pytest.mark.sampled(1)
def test_random_mods_in_kernels(lib, way):
    check(Program(lib, way.encode()[-1], count=8), way)


@libraries
@pytest.mark.parametrize("way", ["reference", "interpreter"])
def test_whole_results_are_whole(lib, way):
    check_edges(lib, runner(way))


@pytest.mark.parametrize(
    ("lib", "way"), [*((lib, way) for lib in (torch, np) for way in ["cpu", *GPUS]), (torch, "vulkan:intel-xe")]
)
@pytest.mark.sampled(1)
def test_whole_results_are_whole_in_kernels(lib, way):
    check_edges(lib, runner(way), dtype="f16")


def scores_of(mod, rows=16, way="interpreter", q=0.0):
    g = attncc.Graph()
    inputs = {"q": np.zeros((1, 1, rows, 1), np.float32) + q, "k": np.ones((1, 1, 1, 1), np.float32)}
    q, k = (g.tensor(name, x.shape) for name, x in inputs.items())
    g.output(g.sdpa(q, k, k, score_mod=mod).lse, "lse")
    return runner(way)(g, inputs)["lse"].ravel()


def test_a_causal_mask_of_f64_times():
    t, x = torch.arange(16.0).double() * 10 + 1.7e9, np.zeros((1, 1, 16, 8), np.float32)
    _, lse = attncc.attention(x, x, x, mask_mod=lambda b, h, i, j: t[j] <= t[i], return_lse=True)
    np.testing.assert_allclose(np.exp(lse.ravel()), np.arange(1, 17), rtol=1e-6)


TIMES = 1.7e9 + 10 * torch.arange(16.0).double()
SECONDS, STAMPS = TIMES.long(), attncc.capture(TIMES.int().numpy())


@pytest.mark.parametrize(
    "mod",
    [
        lambda s, b, h, i, j: s + (TIMES[i] - TIMES[j]) / 10,
        lambda s, b, h, i, j: (s + TIMES[i] - TIMES[j] - s) / 10 + s,
        lambda s, b, h, i, j: s + (TIMES[i] - 1.7e9 - 0.25) / 10 + 0.025,
        lambda s, b, h, i, j: s + SECONDS[i].double() / 10 - SECONDS[j].double() / 10,
        lambda s, b, h, i, j: s + (STAMPS[i] / 10 - STAMPS[j] / 10),
    ],
)
def test_f64_data_stays_f64_until_it_meets_the_score(mod):
    np.testing.assert_allclose(scores_of(mod, q=0.3), np.arange(16) + 0.3, rtol=1e-6)


def test_a_number_from_a_closure_travels_as_f64_beside_f64_data():
    start = 1.7e9 + 0.5
    mod = trace("score_mod", lambda s, b, h, i, j: TIMES[i] - start, "f32", TIMES, fold=False)
    assert len(mod.reads) == 2
    assert scores_of(mod).tolist() == (TIMES - start).tolist()


def test_a_target_without_f64_refuses_it():
    with pytest.raises(attncc.Error, match="computes in f64, which vulkan:intel-xe does not have"):
        scores_of(lambda s, b, h, i, j: s + (TIMES[j] <= TIMES[i]), way="vulkan:intel-xe")


def test_what_the_score_decides_is_exact_too():
    found = scores_of(lambda s, b, h, i, j: torch.log2(s * (i + 1) / 49).floor(), 2, "cuda:sm_80", q=49 * 8192.0)
    assert found.round().tolist() == [13, 14]


def test_integers_wrap():
    expected = torch.arange(16).int() * 1103515245 >> 16
    assert scores_of(lambda s, b, h, i, j: i.int() * 1103515245 >> 16).tolist() == expected.tolist()
    with pytest.raises(attncc.TraceError, match="uses 300 with a value of type u8"):
        scores_of(lambda s, b, h, i, j: i.astype(np.uint8) * 300)


def test_a_mod_follows_the_library_that_it_uses_or_else_that_of_q():
    def type_in(expression, like):
        found = []
        trace("score_mod", lambda s, b, h, i, j: found.append(eval(expression, globals(), {"i": i})) or s, "f32", like)
        return found[-1].typed.dtype

    for like, own in ((TIMES, "f32"), (None, "f64")):
        assert [type_in(x, like) for x in ("i / 3", "np.abs(i / 3)", "torch.abs(i / 3)")] == [own, "f64", "f32"]
        assert [type_in(x, like) for x in ("STAMPS[i] / 3", "SECONDS[i] / 3", "i.abs() / 3")] == ["f64", "f32", "f32"]


@pytest.mark.parametrize("width", [1, 3])
def test_a_computed_row_can_be_indexed(width):
    x = torch.arange(16.0 * width).view(16, width) ** 2
    gaps = x - x[0]
    assert scores_of(lambda s, b, h, i, j: (x[i] - x[j])[0]).tolist() == gaps[:, 0].tolist()
    assert scores_of(lambda s, b, h, i, j: (x[i] - x[j]).abs()[..., -1]).tolist() == gaps[:, -1].tolist()
    assert scores_of(lambda s, b, h, i, j: (x[i] - x[j])[:2].sum()).tolist() == gaps[:, :2].sum(1).tolist()
    assert scores_of(lambda s, b, h, i, j: sum(x[i] - x[j])).tolist() == gaps.sum(1).tolist()
    for key, message in ((width, "must lie within"), ((0, 0), "use an integer or a slice")):
        with pytest.raises(attncc.TraceError, match=message):
            scores_of(lambda s, b, h, i, j, key=key: (x[i] - x[j])[key])
    with pytest.raises(attncc.TraceError, match="has no axes"):
        scores_of(lambda s, b, h, i, j: s[0])


def listing(mod, target):
    g = attncc.Graph(io_dtype="f16")
    x = g.tensor("x", (1, 2, 16, 32))
    g.output(g.sdpa(x, x, x, score_mod=mod).o, "o")
    builder = Builder(g.to_mlir(), find_target(target))
    (text,) = builder.listings(builder.variants[0]).values()
    return text.decode()


@pytest.mark.parametrize(
    ("target", "product"), [("cuda:sm_80", r"mul\.rn\.f32.*0f4640E400"), ("rocm:gfx942", r"v_mul_f32.*0x4640e400")]
)
@pytest.mark.sampled(1)
def test_iree_neither_fuses_nor_approximates_what_decides(target, product):
    """The simulator sees a kernel before IREE does. The constant is 12345."""
    text = listing(lambda s, b, h, i, j: s + (i.sqrt() * 12345.0 + 777 > i), target)
    assert re.search(product, text) and "sqrt.approx" not in text


def test_what_only_flows_into_the_score_stays_approximate():
    slopes = attncc.capture(np.array([0.5, 0.25]))
    text = listing(lambda s, b, h, i, j: 30 * np.tanh((s - slopes[h] * abs(i - j)) / 30) + 2.0 ** (j / 7), "cuda:sm_80")
    assert "tanh.approx" in text and not re.search(r"(mul|add|fma|div)\.rn\.f64", text)


def test_flex_attention_with_a_hash_and_buckets():
    def mod(s, b, h, i, j):
        bucket = (torch.log((i - j).abs().clamp(min=1) / 2) / np.log(16) * 8).long()
        return s + bucket * 0.25 + ((i * 31 + j).int() * 1103515245 >> 16) % 5

    q, k, v = torch.randn(3, 1, 1, 40, 8, generator=torch.Generator().manual_seed(0))
    expected = mod(q @ k.mT / 8**0.5, 0, 0, torch.arange(40)[:, None], torch.arange(40)).softmax(-1) @ v
    torch.testing.assert_close(flex_attention(q, k, v, mod), expected)
