"""What `attncc bench` checks and reports, on tiny cases. Nothing here depends on how long anything takes."""

import json
import os
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from xetla_cases import require

import attncc

torch = pytest.importorskip("torch")

from attncc import accuracy  # noqa: E402
from attncc.bench import check, implementations, suites, timing  # noqa: E402
from attncc.bench.benchmark import Benchmark, random_inputs  # noqa: E402
from attncc.bench.cases import Capped, Case, random_fill  # noqa: E402
from attncc.bench.cold import ColdCompile  # noqa: E402
from attncc.bench.implementations import Implementation, attention, execute, sdpa  # noqa: E402
from attncc.bench.layers import Layer  # noqa: E402
from attncc.bench.mods import Alibi, Bias, BiasThenCap, Documents, Neighbourhood, Prefix, Relative, SoftCap, Window  # noqa: E402
from attncc.bench.results import BenchResult, BenchRow, BenchSettings, Ceiling, Timing, summary  # noqa: E402
from attncc.bench.sample import Sample  # noqa: E402
from attncc.bench.storage import Packed, Paged  # noqa: E402
from attncc.compiler.workers import Worker  # noqa: E402
from attncc.tools.cli import main  # noqa: E402

CASE = Case("f32", 2, 3, 40, 40, 64, causal=True)
CAPPED = Capped("bf16", 2, 3, 40, 40, 64)
MASKED = [
    Window("f32", 2, 3, 90, 90, 64, width=7),
    Documents("f32", 2, 3, 90, 90, 64, count=4),
    Prefix("f32", 2, 3, 90, 90, 64, length=20),
    Neighbourhood("f32", 2, 3, 81, 81, 64, reach=2),
]
SCORED = [form("bf16", 2, 4, 40, 40, 64) for form in (Alibi, Bias, Relative)]
SCORED += [form("bf16", 2, 4, 40, 40, 64, cap=2.0) for form in (SoftCap, BiasThenCap)]
STORED = [
    Paged("f32", 2, 4, 1, 64, 64, group=2),
    Packed("f32", 5, 2, 70, 70, 64, causal=True),
    Case("f8e4m3", 2, 4, 30, 30, 64, group=2),
]
QUICK = BenchSettings("cpu", calls=2, rounds=2)


def run(benchmark, settings=QUICK):
    return benchmark.time(benchmark.prepare("tiny", settings), settings)


def bench(monkeypatch, benchmarks, *arguments):
    monkeypatch.setattr("attncc.bench.machine.find_ceiling", lambda settings: Ceiling({"f32": 0.1}, 1.0))
    monkeypatch.setitem(suites.SUITES, "tiny", {"cpu": benchmarks})
    return CliRunner().invoke(main, ["bench", "tiny", "--target", "cpu", "--calls", "2", "--rounds", "2", *arguments])


def spoiled(case, inputs, target):
    right = sdpa()(case, inputs, target)

    def call():
        o = right.call()["o"]
        o[-1, -1, 7, 5] += 0.01
        return {"o": o}

    return Implementation(call)


def test_rows_hold_ratios_and_rates(monkeypatch, tmp_path):
    file = tmp_path / "figures.json"
    done = bench(monkeypatch, [Benchmark(CASE, attention, {"SDPA": sdpa()})] * 3, "--json", str(file))
    assert done.exit_code == 0, done.output
    assert "geometric mean of 3 cases" in done.output
    report = json.loads(file.read_text())
    assert report["machine"]["PyTorch"] == torch.__version__
    ours, baseline = (report["rows"][0]["results"][name] for name in ("attncc", "SDPA"))
    assert baseline["speedup"] == pytest.approx(baseline["timing"]["us"] / ours["timing"]["us"])
    assert ours["tflops"] == pytest.approx(2 * 2 * 3 * 40 * 40 * 64 / ours["timing"]["us"] / 1e6)
    assert ours["share_of_ceiling"] == pytest.approx(ours["tflops"] / 0.1)
    a, b, c = (row["results"]["SDPA"]["speedup"] for row in report["rows"])
    assert report["geometric_means"]["tiny"]["SDPA"] == pytest.approx((a * b * c) ** (1 / 3))


@pytest.mark.parametrize(
    ("ours", "baseline", "culprit"), [(spoiled, sdpa(), "attncc"), (attention, spoiled, "baseline")]
)
def test_one_wrong_element_fails_the_run(monkeypatch, ours, baseline, culprit):
    done = bench(monkeypatch, [Benchmark(CASE, ours, {"baseline": baseline})])
    assert done.exit_code == 1
    assert f"wrong results: {culprit} on f32 B2 H3 S40 D64 causal" in done.output


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_peer_that_cannot_run_does_not_lose_the_others():
    results = run(Benchmark(CASE, attention, {"cuDNN": sdpa("CUDNN_ATTENTION"), "SDPA": sdpa()})).results
    assert "did not run: RuntimeError" in str(results["cuDNN"])
    assert not results["cuDNN"].wrong
    assert results["SDPA"].speedup > 0


def test_the_capped_graph_repeats_its_bits():
    assert "the same bits in 5 runs" in run(Benchmark(CAPPED, execute, {}, repeats=5)).notes


def test_a_run_that_writes_nothing_is_caught():
    def once(case, inputs, target):
        outputs = execute(case, inputs, target).call()
        return Implementation(lambda: outputs)

    assert run(Benchmark(CAPPED, once, {}, repeats=2)).results["attncc"].wrong


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [CAPPED, *MASKED, *SCORED], ids=str)
@pytest.mark.sampled(1)
def test_flex_attention_is_given_the_same_problem(monkeypatch, case):
    """Unfused, since on a CPU the compiled form has no return_lse."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend="eager"))
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    result = run(Benchmark(case, implementations.flex, {})).results["attncc"]
    assert result.problem is None


@pytest.mark.parametrize("case", MASKED + STORED, ids=str)
@pytest.mark.sampled(2)
def test_every_form_is_checked_on_some_of_its_rows(monkeypatch, case):
    def rolled(case, inputs, target):
        return Implementation(lambda: {"o": attention(case, inputs, target).call()["o"].roll(1, 0)})

    monkeypatch.setitem(check.SAMPLED_SCORES, "cpu", 2000)
    results = run(Benchmark(case, attention, {"rolled": rolled})).results
    assert results["attncc"].problem is None
    assert results["rolled"].wrong


@pytest.mark.parametrize("case", MASKED, ids=str)
def test_only_visible_scores_are_counted(case):
    keep = case.mods(case.inputs(random_fill("f32"))).mask(0, 0, *np.ogrid[: case.queries, : case.keys])
    assert case.scores == case.batch * keep.sum()


@pytest.mark.parametrize("case", [CASE, *SCORED, *MASKED], ids=str)
@pytest.mark.sampled(1)
def test_gradients_are_checked(case):
    """SDPA is given no mod but the bias, so it is wrong for the others."""
    baselines = {} if case.LEARNED else {"SDPA": implementations.backward_of(sdpa())}
    results = run(Benchmark(replace(case, backward=True), implementations.backward, baselines)).results
    assert results["attncc"].problem is None
    assert not baselines or results["SDPA"].wrong != (type(case) in (Case, Bias))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        Layer("bf16", 2, 6, 50, 50, 48, True, order="BSHD", group=3, value_dim=32, window=9, sinks=True, softcap=2.0),
        Packed("bf16", 3, 4, 60, 60, 32, True, group=2, window=20, sinks=True),
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_a_layer_is_checked_with_its_options(layer, backward):
    ours = implementations.backward if backward else attention

    def without_sinks(case, inputs, target):
        return ours(case, {name: x for name, x in inputs.items() if name != "sinks"}, target)

    results = run(Benchmark(replace(layer, backward=backward), ours, {"no sinks": without_sinks})).results
    assert results["attncc"].problem is None
    assert results["no sinks"].wrong


@pytest.mark.parametrize("case", [CASE, CAPPED, *SCORED, *MASKED, *STORED], ids=str)
def test_the_check_agrees_with_the_reference(case):
    inputs = random_inputs(case, "cpu")
    found, expected = check.Check(case, inputs), Sample(case, inputs)
    for n, head in enumerate(expected._expected):
        for name, exact in head._exact.items():
            np.testing.assert_allclose(found.exact[name][n].ravel(), exact.ravel(), atol=1e-7)
            allowed = accuracy.measure(
                *(x[name][n] for x in (found.exact, found.exact, found._baseline, found._bounds))
            )
            assert allowed.allowed == pytest.approx(head.check(head._exact)[name].allowed, rel=0.2, abs=2e-6)


@pytest.mark.parametrize("spoilt", [None, "dq", "dk", "dv", "dtable"])
def test_the_checks_gradients_agree_with_autograd(monkeypatch, spoilt):
    monkeypatch.setitem(check.SAMPLED_SCORES, "cpu", 1000)
    case = Relative("f32", 2, 3, 40, 40, 64, backward=True)
    inputs, i = random_inputs(case, "cpu"), torch.arange(40)
    q, k, v, table = leaves = [inputs[name[1:]].double().requires_grad_() for name in case.results]
    o = (q @ k.mT / 8 + table[:, i[:, None] - i + 39]).softmax(-1) @ v
    found = dict(zip(case.results, torch.autograd.grad(o, leaves, inputs["d_o"].double()), strict=True))
    if spoilt:
        found[spoilt][(-1,) * found[spoilt].ndim] += 0.01
    assert [name for name, x in check.Check(case, inputs)(found).items() if not x.passes] == [spoilt] * bool(spoilt)


def test_every_backward_may_add_in_any_order():
    cases = [x.case for name in ("grid-backward", "mods-backward", "backward") for x in suites.SUITES[name]["cuda"]]
    assert all("unordered = true" in case.graph().to_mlir() for case in {type(x): x for x in cases}.values())


def test_rows_are_chosen_by_their_words():
    from attncc.tools.cli.bench import choose_jobs

    assert len(choose_jobs(["grid", "grid-backward"], "cuda", [])) == 144
    jobs = choose_jobs([], "cuda", ["grid f16 D128 S512,S16384 plain", "mods-backward ALiBi"])
    assert [str(job.measurement) for job in jobs] == [
        "backward bf16 B4 H16 S4096 D128 ALiBi",
        "f16 B32 H16 S512 D128",
        "f16 B1 H16 S16384 D128",
    ]


def test_drawn_layers_follow_their_seed_and_cover_the_options():
    from attncc.tools.cli.bench import choose_jobs

    many, few = ([x.measurement.case for x in choose_jobs(["cliffs"], "cuda", [], 5, draws)] for draws in (60, 2))
    assert many[:4] == few and str(many[5]).startswith("layer-5-2: backward")
    assert many[0] != suites.SUITES["cliffs"]["cuda"][0].case
    for option in ("backward", "causal", "window", "sinks", "softcap", "deterministic"):
        assert {bool(getattr(x, option)) for x in many} == {False, True}, option
    assert {type(x) for x in many} == {Layer, Packed} and any(x.queries != x.keys for x in many)


def test_the_sweep_ends_with_its_cliffs():
    def row(name, share, **peers):
        timing = Timing(1, 1, 1, 1, 1, "")
        ours = BenchResult(0.1, timing, 1, min(peers.values(), default=None), share_of_ceiling=share)
        return BenchRow("cliffs", name, {"attncc": ours} | {x: BenchResult(speedup=y) for x, y in peers.items()})

    rows = [row("level", 0.7, a=0.96), row("behind", 0.5, a=1.2, b=0.9), row("alone", 0.2)]
    assert list(summary([*rows, BenchRow("cliffs", "failed", {"attncc": BenchResult(problem="no")})]))[-6:] == [
        "cliffs: furthest from the roofline",
        "  20% on alone",
        "  50% on behind",
        "  70% on level",
        "cliffs: 1 of the 2 rows that a peer ran take over 1.05x its time",
        "  0.90x the speed of b on behind",
    ]


def test_a_row_that_fails_does_not_lose_the_others(monkeypatch):
    def refused(case, inputs, target):
        raise attncc.Error("no room")

    done = bench(monkeypatch, [Benchmark(CASE, refused, {}), Benchmark(CASE, attention, {"SDPA": sdpa()})])
    assert done.exit_code == 1
    assert "WRONG: no room" in done.output
    assert "geometric mean of 1 of 2 cases" in done.output


def test_a_stored_run_is_printed_and_drawn_again(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    file, plot = str(tmp_path / "figures.json"), tmp_path / "figures.png"
    first = bench(monkeypatch, [Benchmark(CASE, attention, {"SDPA": sdpa()})], "--json", file)
    again = CliRunner().invoke(main, ["bench", "--from", file, "--from", file, "--plot", str(plot)])
    assert again.stdout == first.stdout
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("call", "message"), [((time.sleep, 600), "no end after"), ((os._exit, 1), "died"), ((int, "x"), "ValueError")]
)
@pytest.mark.sampled(1)
def test_a_worker_is_replaced_after_a_failure(call, message):
    worker = Worker(120)
    first = worker(os.getpid)
    assert worker(os.getpid) == first
    worker._limit = 0.1 if call[0] is time.sleep else 120
    with pytest.raises(attncc.Error, match=message):
        worker(*call)
    worker._limit = 120
    assert worker(os.getpid) != first
    worker.close()


def test_a_twin_is_held_to_our_own_rule_and_rated_by_its_own_work():
    plain = Case("f32", 2, 3, 40, 40, 64)
    extra_case = run(Benchmark(CASE, attention, {}, extra_cases={"plain": plain})).results["plain"]
    assert extra_case.tflops == pytest.approx(plain.operations / extra_case.timing.us / 1e6)
    assert extra_case.speedup > 0
    assert run(Benchmark(CASE, spoiled, {}, extra_cases={"plain": plain})).results["plain"].wrong


@pytest.mark.parametrize("queued", [True, False])
def test_gpu_time_is_the_batch_over_its_calls(monkeypatch, queued):
    """On a stand-in for torch.cuda, whose clock moves by what each call costs."""
    device = SimpleNamespace(ms=0.0)

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.ms = device.ms

        def elapsed_time(self, end):
            return end.ms - self.ms

    def spend(ms):
        device.ms += ms

    @contextmanager
    def capture(graph, pool):
        start = device.ms
        yield
        cost, device.ms = device.ms - start, start
        graph.replay = lambda: spend(cost)

    cuda = SimpleNamespace(Event=Event, CUDAGraph=SimpleNamespace, graph=capture, synchronize=lambda: None)
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(timing, "_trial_us", lambda implementation: (10 if queued else 900, 1000))
    found = timing.time_on_gpu(
        {"a": Implementation(lambda: spend(2)), "b": Implementation(lambda: spend(5))},
        BenchSettings("cuda", seconds=0.03),
    )
    assert [x.us for x in found.values()] == pytest.approx([2000, 5000])
    assert ("queued" in found["a"].method) == queued


def test_vulkan_is_timed_without_its_copies():
    require("vulkan")
    benchmark = Benchmark(Case("f16", 1, 2, 40, 40, 64), attention, {})
    assert "dispatch" in run(benchmark, BenchSettings("vulkan", rounds=1)).results["attncc"].timing.method


def test_a_cold_compile_leaves_the_cache_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path))
    assert list(run(ColdCompile()).seconds) == [
        "compile, cold",
        "import, trace and compile",
        "compile, from the disk cache",
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quick"], "SUITE was 'quick'; it must be one of capped, dense"),
        (["dense", "--target", "cpu"], "the suite dense is not for cpu targets"),
        (["--json", "/no/such/folder/x.json"], "--json was"),
        (["--calls", "0"], "--calls"),
        (["grid", "--target", "cpu", "--only", "f32 D96"], "--only was 'f32 D96', which no row matches"),
        (["grid", "--target", "cpu", "--peer", "cuDNN"], "--peer was 'cuDNN'; the baselines on cpu are SDPA"),
        (["--plot", "x.txt"], "--plot was 'x.txt'; it must end in one of .png"),
        (["--warm", "--json", "x.json"], "--warm times nothing"),
        (["grid", "--from", "x.json"], "--from runs nothing"),
        (["--from", __file__], "is not what `attncc bench --json` writes"),
    ],
)
def test_refusals(arguments, message):
    done = CliRunner().invoke(main, ["bench", *arguments])
    assert done.exit_code != 0
    assert message in done.output


def test_without_pytorch(monkeypatch):
    monkeypatch.setattr("attncc.tools.cli.bench.find_spec", lambda name: None)
    assert "pip install torch" in CliRunner().invoke(main, ["bench"]).output
