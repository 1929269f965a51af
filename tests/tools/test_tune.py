"""`attncc tune`, with a clock that is made up: nothing here depends on how long anything takes."""

import json
import operator
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner

import attncc
from attncc.compiler import tuned_configs
from attncc.compiler.builder import Builder
from attncc.compiler.tuned_configs import TunedConfig, all_tuned_configs, device_of, structure_of
from attncc.dialects.core.types import ir_context
from attncc.dialects.module import parse
from attncc.passes.target import Schedule, Tiling
from attncc.targets import TARGET_NAMES, find_target
from attncc.tools.cli import main
from attncc.tools.tuning import compiling
from attncc.tools.tuning.candidates import neighbours

torch = pytest.importorskip("torch")

from attncc.bench import suites  # noqa: E402
from attncc.bench.benchmark import Benchmark  # noqa: E402
from attncc.bench.cases import Case  # noqa: E402
from attncc.bench.results import BenchSettings  # noqa: E402
from attncc.compiler import workers  # noqa: E402
from attncc.tools.cli.tune import _bench_problems  # noqa: E402
from attncc.tools.tuning import search, trials  # noqa: E402

CPU = find_target("cpu")
DEFAULT = CPU.tiling_for(1000, 1000, 24, 4)
FAST, SLOW = (replace(DEFAULT, block_n=keys) for keys in (48, 16))
IMPOSSIBLE = replace(DEFAULT, partial_sums=7)  # it does not divide block_n


@pytest.fixture(autouse=True)
def own_configs(monkeypatch, tmp_path):
    """Compiled variants stay in the usual cache."""
    monkeypatch.setattr(tuned_configs, "_folder", lambda: tmp_path / "tuned")


def graph_of(queries="S", dim=24, **options):
    graph = attncc.Graph(io_dtype="f32")
    q, k, v = (graph.tensor(name, (1, 2, n, dim)) for name, n in zip("qkv", (queries, "S", "S"), strict=True))
    graph.output(graph.sdpa(q, k, v, **options).o, "o")
    return graph


def structure(graph):
    with ir_context():
        return structure_of(parse(graph.to_mlir()))


def tiling_of(graph, queries=1000, target=CPU):
    return Builder(graph.to_mlir(), target).target.tiling_for(queries, 1000, 24, 4)


def tune(*arguments):
    return CliRunner().invoke(main, ["tune", *arguments])


@pytest.fixture
def tune_causal(monkeypatch, tmp_path):
    """In this process, among three candidates."""

    class Here:
        def __init__(self, limit):
            self.close = lambda: None

        __call__ = staticmethod(operator.call)

    def benchmark(problem, candidates, settings):
        return [{FAST: 80, SLOW: 150}.get(changes.get(DEFAULT), 100) for changes in candidates]

    monkeypatch.setattr(workers, "Worker", Here)
    monkeypatch.setattr(search, "neighbours", lambda tiling, schedule: [FAST, SLOW, IMPOSSIBLE])
    monkeypatch.setattr(trials, "time_candidates", benchmark)
    graph_of(causal=True).save(tmp_path / "g.mlir")
    return partial(tune, str(tmp_path / "g.mlir"), "--target", "cpu", "--dim", "S=150", "--jobs", "1")


def test_the_best_config_is_remembered_listed_and_forgotten(tune_causal):
    assert "1.25x" in tune_causal("--dry-run").output
    assert tune("--list").output == "nothing is tuned\n"
    done = tune_causal()
    assert "forward f32 D24 band (3 timed, 1 impossible)" in done.output, done.output
    (config,) = all_tuned_configs()
    assert (config.changes, config.speedup) == ({DEFAULT: FAST}, pytest.approx(1.25))
    assert tiling_of(graph_of(causal=True)) == FAST
    assert "block_n=48" in tune("--list").output
    assert tune("--forget", config.name).exit_code == 0
    assert tiling_of(graph_of(causal=True)) == DEFAULT


def test_a_search_that_is_interrupted_has_reported_the_rows_that_ended(monkeypatch, tune_causal):
    cases = [Case("f32", 1, 2, 150, 150, 24, causal) for causal in (True, False)]
    monkeypatch.setitem(suites.SUITES, "grid", {"cpu": [Benchmark(case, None, {}) for case in cases]})
    monkeypatch.setattr(search, "neighbours", lambda tiling, schedule: [])

    def benchmark(problem, candidates, settings):
        if "causal" not in problem.label:
            raise KeyboardInterrupt
        return [100]

    monkeypatch.setattr(trials, "time_candidates", benchmark)
    done = tune("--suite", "grid", "--target", "cpu", "--jobs", "1")
    assert done.exit_code == 1
    assert "forward f32 D24 band (1 timed)" in done.output


@pytest.mark.parametrize("lengths", [(150, 613), (613,)], ids=["always", "only when ragged"])
def test_a_fast_candidate_that_is_wrong_does_not_win(monkeypatch, tune_causal, lengths):
    kernel = trials._kernel

    def spoiling(graph_text, target):
        def run(**inputs):
            outputs = kernel(graph_text, target)(**inputs)
            if target.tiling_for(1000, 1000, 24, 4) == FAST and (150 in lengths or isinstance(inputs["q"], np.ndarray)):
                outputs["o"][0, 1, 70, 3] += 0.01
            return outputs

        return run

    monkeypatch.setattr(trials, "_kernel", spoiling)
    output = tune_causal().output
    assert "WRONG: " in output and "the default stays" in output
    assert not all_tuned_configs()


def remembered(few_queries=False, device=None, default=DEFAULT, **options):
    config = TunedConfig(
        "cpu", device or device_of(CPU), structure(graph_of(**options)), few_queries, {default: FAST}, 1.1
    )
    config.remember()
    return config


def test_a_tuned_config_serves_its_own_structure_class_and_device():
    remembered(causal=True)
    remembered(device="another", softcap=5.0)
    assert tiling_of(graph_of(window=(9, 0))) == tiling_of(graph_of(700, causal=True)) == FAST
    assert tiling_of(graph_of(causal=True), queries=64) == CPU.tiling_for(64, 1000, 24, 4)
    assert tiling_of(graph_of(causal=True), target=replace(CPU)) == DEFAULT
    for options in ({}, {"softcap": 5.0}, {"causal": True, "deterministic": True}, {"causal": True, "dim": 16}):
        assert tiling_of(graph_of(**options)) == DEFAULT


def test_few_queries_are_a_class_even_within_one_rule():
    target = find_target("cuda:sm_80")
    default = target.tiling_for(1000, 1000, 64, 4)
    for few in (False, True):
        changed = tuned_configs.with_changes(target, {default: FAST}, few)
        assert [changed.tiling_for(n, 1000, 64, 4) == FAST for n in (64, 65)] == [few, not few]


@pytest.mark.parametrize("options", [{"causal": True}, {"score_mod": lambda s, b, h, i, j: 9 * np.tanh(s / 9)}])
def test_attention_calls_use_the_tuned_config(monkeypatch, options):
    class Seen(Exception):
        pass

    def binary(self, variant):
        raise Seen(self.target.tiling_for(1000, 1000, 23, 4))

    remembered(dim=23, **options)
    monkeypatch.setattr(Builder, "binary", binary)
    with pytest.raises(Seen) as seen:
        attncc.attention(*np.ones((3, 2, 2, 99, 23), np.float32), **options)
    assert seen.value.args == (FAST,)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "[]",
        lambda text: text.replace('"block_n": 48', '"block_n": "48"'),
        lambda text: text.replace('"block_m"', '"rows"'),
        lambda text: json.dumps(json.loads(text) | {"speedup": None}),
    ],
)
def test_a_damaged_file_is_passed_over(damage):
    path = remembered().path
    path.write_text(damage(path.read_text()))
    assert tiling_of(graph_of()) == DEFAULT
    assert tune("--list").output == "nothing is tuned\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stages": 0}, "sizes must be positive integers"),
        ({"ping_pong": 1}, "flags must be booleans"),
        ({"atomic_dq": True}, "atomic_dq needs dkdv"),
        ({"dkdv": True, "split_kv": True}, "dkdv excludes"),
        ({"epilogue_bytes": 8}, "epilogue_bytes must be"),
    ],
)
def test_each_part_of_a_tiling_checks_itself(change, message):
    with pytest.raises(attncc.Error, match=message):
        replace(DEFAULT, **change)


@pytest.mark.parametrize("name", TARGET_NAMES)
def test_every_default_has_neighbours(name):
    target = find_target(name)
    for rule in (*target.rules, *target.backward_rules):
        found = list(neighbours(rule.tiling, target.schedule))
        assert len(set(found) - {rule.tiling}) == len(found) > 0
        assert all(x.dkdv == rule.tiling.dkdv and min(x.block_m, x.block_n, x.warps, x.stages) > 0 for x in found)
    assert Tiling(192, 64, warps=12) in neighbours(Tiling(128, 64, warps=8), Schedule.SPECIALISED)


@pytest.mark.parametrize(
    ("dtype", "change"),
    [("bf16", {"block_m": 96, "warps": 6}), ("bf16", {"block_m": 384, "warps": 24}), ("f8e4m3", {"block_n": 96})],
)
def test_a_neighbour_that_would_fault_on_hopper_is_not_built(dtype, change):
    case = Case(dtype, 1, 1, 4096, 4096, 64)
    problem = compiling.Problem("", "cuda:sm_90a", case.graph().to_mlir(), case.dims, None).described()
    (default,) = compiling.default_tilings(problem)
    builder = Builder(problem.graph_text, problem.target_with({default: replace(default, **change)}))
    with pytest.raises(attncc.Error, match=r"whole warpgroups|64 rows at a time"):
        builder.plan(problem.variant_of(builder))


def test_a_backward_on_hopper_never_keeps_its_rows_in_registers():
    """ptxas 13.0 gives this one a wrong dq."""
    case = Case("bf16", 1, 1, 512, 512, 128, backward=True)
    problem = compiling.Problem("", "cuda:sm_90a", case.graph().to_mlir(), case.dims, None).described()
    held = {x: replace(x, lhs_in_registers=True) for x in compiling.default_tilings(problem)}
    builder = Builder(problem.graph_text, problem.target_with(held))
    kernels = [x for x in builder.text(problem.variant_of(builder), "tile").splitlines() if 'name = "backward_' in x]
    assert len(kernels) == 2 and all("lhs_in_registers = false" in x for x in kernels)


@pytest.mark.parametrize("suite", [name for name in suites.SUITES if name not in ("cpu", "compile", "decode-sweep")])
@pytest.mark.sampled(1)
def test_the_suites_rows_are_problems(suite):
    cases = {str(x.case): x.case for x in suites.SUITES[suite]["cuda"]}
    for problem in _bench_problems([suite], [], BenchSettings("cuda:sm_90a"))[:9]:
        case, problem = cases[problem.label], problem.described()
        assert problem.structure.startswith(f"{'backward' if case.backward else 'forward'} {case.dtype} D{case.dim}")
    assert set(compiling.default_tilings(problem)) <= {
        rule.tiling for rule in (*problem.target_with({}).rules, *problem.target_with({}).backward_rules)
    }


def test_a_real_search(tmp_path):
    graph_of().save(tmp_path / "g.mlir")
    done = tune(str(tmp_path / "g.mlir"), "--dim", "S=200", "--steps", "1", "--seconds", "0.01", "--target", "cpu")
    assert done.exit_code == 0 and "WRONG" not in done.output, done.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give exactly one of"),
        (["--list", "--forget", "all"], "give exactly one of"),
        (["--forget", "../x"], "--forget was '../x'; it must be one of all"),
        (["--suite", "grid", "--dim", "S=1"], "--dim goes with GRAPH"),
        (["--suite", "compile"], "runs no kernel"),
        (["plain.mlir"], "give --dim S=SIZE"),
        (["same.mlir", "--dim", "S=9"], "deterministic=True"),
    ],
)
def test_refusals(monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    graph_of().save("plain.mlir")
    graph_of(deterministic=True).save("same.mlir")
    done = tune(*arguments)
    assert done.exit_code != 0
    assert message in done.output
