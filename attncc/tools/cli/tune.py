"""`attncc tune`: searches tilings on the device that is present, and remembers the best configs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

import click

from attncc.core.errors import ArgumentError

from .arguments import dim_option, load_graph, parse_dims
from .bench import choose_jobs, limit_option, only_option, require_torch, rounds_option, seconds_option

if TYPE_CHECKING:
    from attncc.bench.results import BenchSettings
    from attncc.tools.tuning.compiling import Problem
    from attncc.tools.tuning.search import Search

_NEAR = 1.05  # a default counts as near the best config if that is at most this much faster


def _graph_problem(source: str, target: str, pairs: Sequence[str]) -> Problem:
    from attncc.compiler.builder import Builder
    from attncc.random_inputs import symbols_of
    from attncc.targets import find_target
    from attncc.testing.reference import as_numpy
    from attncc.tools.tuning.compiling import Problem
    from attncc.tools.tuning.trials import inputs_of_graph

    graph = load_graph(source)
    text = graph.to_mlir()
    dims = parse_dims(pairs, Builder(text, find_target(target)).signature.dims)
    if missing := [f"--dim {name}=SIZE" for name in symbols_of(graph) if not dims.get(name)]:
        raise ArgumentError(f"tuning needs a size above 0 for every symbolic dimension; give {' '.join(missing)}")
    captured = {name: as_numpy(name, x).copy() for name, x in graph.captured.items()}
    label = " ".join([source, *(f"{name}={size}" for name, size in dims.items())])
    return Problem(label, target, text, dims, partial(inputs_of_graph, text, dims, captured))


def _bench_problems(suites: Sequence[str], only: Sequence[str], settings: BenchSettings) -> list[Problem]:
    from attncc.bench.benchmark import Benchmark
    from attncc.tools.tuning.compiling import Problem
    from attncc.tools.tuning.trials import inputs_of_case

    rows = [job.measurement for job in choose_jobs(suites, settings.family, only)]
    if not (
        cases := dict.fromkeys(row.case for row in rows if isinstance(row, Benchmark) and not row.case.deterministic)
    ):
        raise ArgumentError(
            f"--suite was {', '.join(suites)}, which runs no kernel to tune; name another, such as grid"
        )
    target = settings.target
    return [Problem(str(x), target, x.graph().to_mlir(), x.dims, partial(inputs_of_case, x, target)) for x in cases]


def _list_or_forget(forget: Sequence[str]) -> None:
    from attncc.compiler.tuned_configs import all_tuned_configs

    configs = {config.name: config for config in all_tuned_configs()}
    if unknown := set(forget) - {"all", *configs}:
        raise ArgumentError(f"--forget was {min(unknown)!r}; it must be one of {', '.join(['all', *configs])}")
    for name, config in configs.items():
        if not forget:
            click.echo(config)
        elif {name, "all"} & set(forget):
            config.forget()
            click.echo(f"forgot {config}")
    if not configs:
        click.echo("nothing is tuned")


def _report(search: Search, steps: int, settings: BenchSettings, remembers: bool) -> None:
    for number, climb in enumerate(search.run(steps, settings)):
        if not number:
            click.echo(f"{'':46} {'default µs':>10} {'best µs':>10} {'gain':>7}")
        if remembers:
            search.confirm(climb, settings)
        click.echo("\n".join(climb.lines()))
        if remembers and climb.best == climb.defaults:
            climb.best_config().forget()
            click.echo("  the default stays")
        elif remembers:
            climb.best_config().remember()
            click.echo(f"  remembered {climb.best_config()}")
    best = [gains[climb.fastest(problem)] for climb in search.climbs for problem, gains in climb.gains.items()]
    near = sum(gain <= _NEAR for gain in best)
    click.echo(f"the default is within 5% of the best in {near} of {len(best)}; the largest gain is {max(best):.2f}x")


@click.command("tune")
@click.argument("source", metavar="[GRAPH]", required=False)
@click.option("--target", help="Default: the GPU that PyTorch sees, else cpu.")
@dim_option
@click.option("--suite", "suites", multiple=True, metavar="NAME", help="In place of GRAPH: rows of `attncc bench`.")
@only_option
@click.option("--steps", type=click.IntRange(1, 100), default=3, show_default=True, help="Of hill climbing, at most.")
@rounds_option
@seconds_option
@click.option("--jobs", "processes", type=click.IntRange(1, 256), help="Processes that compile. Default: up to 8.")
@limit_option
@click.option("--dry-run", is_flag=True, help="Prints the default against the best, and remembers nothing.")
@click.option("--warm", is_flag=True, help="Only compiles the first step, which fills the caches for a later run.")
@click.option("--list", "lists", is_flag=True, help="Shows what is remembered.")
@click.option("--forget", multiple=True, metavar="NAME", help="One that --list shows, or all.")
def command(
    source: str | None,
    target: str | None,
    dims: tuple[str, ...],
    suites: tuple[str, ...],
    only: tuple[str, ...],
    steps: int,
    rounds: int,
    seconds: float,
    processes: int | None,
    limit: int,
    dry_run: bool,
    warm: bool,
    lists: bool,
    forget: tuple[str, ...],
) -> None:
    """Tries tilings near the default for GRAPH's node on this device, checks and times them, and remembers the best.

    Later compiles and calls of attncc.attention use it for nodes of the same structure and class of shape.
    """
    if sum(map(bool, (source is not None, suites, lists, forget))) != 1:
        raise ArgumentError("give exactly one of GRAPH, --suite, --list and --forget")
    if (dims and source is None) or (only and not suites):
        raise ArgumentError("--dim goes with GRAPH, and --only with --suite")
    if lists or forget:
        if target or dry_run or warm:
            raise ArgumentError("--list and --forget take none of --target, --dry-run and --warm")
        _list_or_forget(forget)
        return
    require_torch("tune")
    from attncc.bench.machine import describe_machine, resolve_target
    from attncc.bench.results import BenchSettings
    from attncc.compiler.workers import Worker
    from attncc.tools.tuning.search import Search

    settings = BenchSettings(resolve_target(target), None, rounds, seconds)
    machine = describe_machine(settings)
    asked = (
        _bench_problems(suites, only, settings) if source is None else [_graph_problem(source, settings.target, dims)]
    )
    problems = [problem.described() for problem in asked]
    click.echo(", ".join(f"{key} {value}" for key, value in machine.items()))
    with ExitStack() as stack:
        count = processes or min(os.cpu_count() or 1, 8)
        device, *compilers = (stack.enter_context(closing(Worker(limit))) for _ in range(1 + count))
        search = Search(problems, compilers, device)
        if warm:
            search.compile(search.climbs)
        else:
            _report(search, steps, settings, remembers=not dry_run)
