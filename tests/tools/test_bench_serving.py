"""The decoding suites of `attncc bench`, on tiny batches. Nothing here depends on how long anything takes."""

import json
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import attncc

torch = pytest.importorskip("torch")

from attncc.bench import fa4, suites, timing, workloads  # noqa: E402
from attncc.bench.batch_check import BatchCheck  # noqa: E402
from attncc.bench.batches import Request, serving  # noqa: E402
from attncc.bench.benchmark import Benchmark, random_inputs  # noqa: E402
from attncc.bench.implementations import Implementation, attention  # noqa: E402
from attncc.bench.per_request import sdpa_per_request  # noqa: E402
from attncc.bench.results import FASTEST, BenchResult, BenchRow, BenchSettings, Timing, speedups  # noqa: E402
from attncc.bench.sweep import Sweep  # noqa: E402
from attncc.tools.cli import main  # noqa: E402
from attncc.tools.cli.bench import choose_jobs  # noqa: E402

REQUESTS = [Request(1, 70), Request(40, 90), Request(3, 3), Request(1, 33)]
PLAIN = serving("plain", "f32", REQUESTS, 6, 2, 32, page=8)
FOR_SDPA = [
    PLAIN,
    replace(PLAIN, name="window", window=20, page=3),
    replace(PLAIN, name="MLA", group=6, latent=16),
    replace(PLAIN, name="fp8", dtype="bf16", cache_dtype="f8e4m3"),
    replace(PLAIN, name="int8", cache_dtype="i8", page=1),
]
BATCHES = [*FOR_SDPA, replace(PLAIN, name="capped", sinks=True, softcap=1.5)]
QUICK = BenchSettings("cpu", calls=2, rounds=1)


def reference(batch, inputs):
    return torch.as_tensor(attncc.reference(batch.graph(), **inputs)["o"]).to(inputs["q"].dtype)


def bench(monkeypatch, rows, *arguments):
    monkeypatch.setattr("attncc.bench.machine.find_ceiling", lambda settings: None)
    monkeypatch.setitem(suites.SUITES, "tiny", {"cpu": rows})
    return CliRunner().invoke(main, ["bench", "tiny", "--target", "cpu", "--calls", "2", "--rounds", "1", *arguments])


@pytest.mark.parametrize("batch", BATCHES, ids=str)
def test_the_check_passes_the_whole_batchs_reference_and_no_spoilt_request(batch):
    inputs = random_inputs(batch, "cpu")
    check, o = BatchCheck(batch, inputs), reference(batch, inputs)
    assert check({"o": o})["o"].passes
    for end in batch.offsets[1:]:
        spoilt = o.clone()
        spoilt[end - 1] *= 1.1
        assert not check({"o": spoilt})["o"].passes
    o[20, 0, 0] = torch.nan
    assert not check({"o": o})["o"].passes


@pytest.mark.parametrize("batch", FOR_SDPA, ids=str)
def test_sdpa_is_given_the_same_problem(batch):
    inputs = random_inputs(batch, "cpu")
    found = sdpa_per_request(batch, inputs, "cpu").call()["o"]
    torch.testing.assert_close(found, reference(batch, inputs), rtol=0, atol=0.03 if batch.dtype == "bf16" else 1e-5)


@pytest.mark.parametrize("batch", BATCHES, ids=str)
@pytest.mark.sampled(1)
def test_our_call_passes(batch):
    row = Benchmark(batch, attention, {}, check=BatchCheck).prepare("tiny", QUICK)
    assert row.results["attncc"].problem is None


@pytest.mark.parametrize("window", [None, 20])
def test_only_what_is_seen_is_counted(window):
    batch, scores, keys = replace(PLAIN, window=window), 0, 0
    for queries, length in REQUESTS:
        back = np.arange(length - queries, length)[:, None] - np.arange(length)
        keep = (back >= 0) & (back <= (window or length))
        scores, keys = scores + keep.sum(), keys + keep.any(0).sum()
    assert (batch.scores, batch.kv_bytes({})) == (scores, keys * 2 * 2 * 32 * 4)


def test_mla_stores_one_pool_and_counts_it_once():
    batch = FOR_SDPA[2]
    inputs = random_inputs(batch, "cpu")
    assert inputs["v"].data_ptr() == inputs["k"].data_ptr() and inputs["k"].swapaxes(1, 2).is_contiguous()
    assert batch.kv_bytes(inputs) == 196 * 32 * 4
    assert batch.operations == 2 * 6 * batch.scores * (32 + 16)


def test_calls_take_turns_over_copies_of_a_small_cache(monkeypatch, tmp_path):
    pools, file = [], tmp_path / "run.json"

    def ours(case, inputs, target):
        right = sdpa_per_request(case, inputs, target)
        return Implementation(lambda: pools.append(inputs["k"]) or right.call())

    row = Benchmark(PLAIN, ours, dict.fromkeys("AB", sdpa_per_request), cold=True, check=BatchCheck)
    assert bench(monkeypatch, [row], "--json", str(file)).exit_code == 0
    assert pools[-1].data_ptr() != pools[-2].data_ptr()
    found = json.loads(file.read_text())["rows"][0]["results"]
    assert found["attncc"]["speedup"] == min(found[name]["speedup"] for name in "AB")
    assert found["A"]["terabytes_per_second"] == pytest.approx(196 * 512 / found["A"]["timing"]["us"] / 1e6)
    assert "  A " not in bench(monkeypatch, [row], "--no-peers").output


def test_the_fastest_peer_is_summed_up_where_it_varies():
    def row(a, b):
        speeds = {"attncc": min(a, b), "A": a, "B": b}
        return BenchRow("tiny", f"{a} {b}", {name: BenchResult(speedup=x) for name, x in speeds.items()})

    assert [x for x, _ in speedups([row(1, 2), row(4, 3)])[FASTEST]] == [1, 3]
    assert list(speedups([row(1, 2), row(3, 4)])) == ["A", "B"]


def test_a_sweep_reports_its_worst_step(monkeypatch, tmp_path):
    def clock(sizes, settings):
        assert [len(x.call()["o"]) for x in sizes.values()] == [1, 41, 44, 45]
        return {size: Timing(us, us, us, us, 1, "given") for size, us in zip(sizes, (10, 11, 33, 34), strict=True)}

    monkeypatch.setitem(timing.COLD_CLOCKS, "cpu", clock)
    monkeypatch.setattr("attncc.bench.sweep.attention", sdpa_per_request)
    file = str(tmp_path / "run.json")
    done = bench(monkeypatch, [Sweep(PLAIN, 1)], "--json", file)
    assert "1 of 3 steps cost more than 1.2x. The worst:\n  3.00x from B2 to B3" in done.output
    assert CliRunner().invoke(main, ["bench", "--from", file]).stdout == done.stdout


def test_l2_is_emptied_before_each_replay_and_outside_its_time(monkeypatch):
    """On a stand-in for PyTorch, whose clock moves by what each call costs."""
    log = []

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self):
            self.place = len(log)

        def elapsed_time(self, end):
            assert log[self.place - 1] == 100
            return sum(log[self.place : end.place])

    @contextmanager
    def capture(graph, pool):
        start = len(log)
        yield
        costs = log[start:]
        graph.replay = lambda: log.extend(costs)

    nothing, evict = lambda: None, SimpleNamespace(sum=lambda: log.append(100))
    cuda = SimpleNamespace(
        Event=Event, CUDAGraph=SimpleNamespace, graph=capture, graph_pool_handle=nothing, synchronize=nothing
    )
    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda, float32=None, zeros=lambda *_, **__: evict))
    settings = BenchSettings("cuda", seconds=60)
    found = timing.time_cold_on_gpu({str(ms): Implementation(lambda ms=ms: log.append(ms)) for ms in (2, 5)}, settings)
    assert [x.us for x in found.values()] == [2000, 5000]
    assert found["2"].calls == timing.cold_copies(settings, 1000)
    assert timing.cold_copies(settings, 1 << 32) == 1


def test_draws_follow_their_seed_and_cover_the_ranges():
    titles = [[str(x.measurement) for x in choose_jobs(["decode-drawn"], "cuda", [], *how)] for how in ((5, 3), (5, 2))]
    assert titles[0][:2] == titles[1] and titles[0][2].startswith("drawn-5-2:")
    batches = [workloads.drawn(workloads.FULL, seed, number) for seed in range(10) for number in range(16)]
    assert all(0 < queries <= keys for x in batches for queries, keys in x.requests)
    assert max(x.kv_bytes({}) for x in batches) < 1.1 * workloads.FULL.most_bytes
    for field, wanted in {"group": {1, 5, 6, 7, 16}, "dim": {64, 128, 256}, "page": {1, 16, 256}}.items():
        assert wanted <= {getattr(x, field) for x in batches}


def test_flash_attention_4_joins_the_cuda_rows_that_it_can_express(monkeypatch):
    def added(suite, words, family="cuda"):
        row = choose_jobs([suite], family, [words])[0].measurement
        return [name for name in suites.with_fa4(family, row).baselines if "FA4" in name]

    monkeypatch.setattr(fa4, "VERSION", "4.0.0")
    assert added("decode", "mixed-64") == ["FA4", "FA4-m64"]
    assert added("decode", "prefill") == added("grid-backward", "causal") == added("packed", "plain") == ["FA4"]
    assert added("mods", "window") == ["FA4", "Flex-FA4"]
    assert added("mods-backward", "ALiBi") == ["Flex-FA4"]
    assert added("xetla", "bias") == added("loop", "plain") == added("decode", "mixed-64", "rocm") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decode", "--target", "cpu", "--seed", "1"], "--seed and --draws are for the suites decode-drawn and cliffs"),
        (["--no-peers", "--peer", "SDPA"], "--no-peers runs no baseline"),
        (["--draws", "0"], "--draws"),
    ],
)
def test_refusals(arguments, message):
    done = CliRunner().invoke(main, ["bench", *arguments])
    assert done.exit_code != 0
    assert message in done.output
