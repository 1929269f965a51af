"""`attncc bench`: checks attncc and its baselines, then times them side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from attncc.core.errors import ArgumentError, Error

from .arguments import check_destination, write_file
from .plots import check_plot, write_plot

if TYPE_CHECKING:
    from attncc.bench.results import BenchRow, BenchSettings
    from attncc.bench.running import Job

_ONLY = "Rows that have all these words, as in 'bf16 D128 S512,S4096 plain'. A comma means or, and so does repeating."
only_option = click.option("--only", multiple=True, metavar="WORDS", help=_ONLY)
rounds_option = click.option(
    "--rounds", type=click.IntRange(1, 1000), default=5, show_default=True, help="Implementations take turns."
)
seconds_option = click.option(
    "--seconds", type=click.FloatRange(0.001, 60), default=0.15, show_default=True, help="The length of a turn."
)
limit_option = click.option(
    "--limit", type=click.IntRange(1, 86_400), default=600, show_default=True, help="Seconds that a step may take."
)


def require_torch(command: str) -> None:
    if find_spec("torch") is None:
        raise Error(f"attncc {command} needs PyTorch, which is not installed; run: pip install torch")


def choose_jobs(
    names: Sequence[str], family: str, only: Sequence[str], seed: int | None = None, draws: int | None = None
) -> list[Job]:
    from attncc.bench.running import Job
    from attncc.bench.suites import DRAWN, DRAWS, SUITES, drawn_rows

    suitable = [name for name, suite in SUITES.items() if family in suite]
    for name in names:
        if name not in SUITES:
            raise ArgumentError(f"SUITE was {name!r}; it must be one of {', '.join(SUITES)}")
        if name not in suitable:
            raise ArgumentError(f"the suite {name} is not for {family} targets; theirs are {', '.join(suitable)}")
    if (seed, draws) != (None, None) and DRAWN.keys().isdisjoint(names or suitable):
        raise ArgumentError(f"--seed and --draws are for the suites {' and '.join(DRAWN)}, which are not in this run")
    how = seed or 0, draws or DRAWS
    rows = {x: drawn_rows(x, family, *how) if x in DRAWN else SUITES[x][family] for x in names or suitable}
    jobs = [Job(name, family, place, *how) for name, own in rows.items() for place in range(len(own))]
    kept: set[Job] = set()
    for words in only:
        if not (found := {x for x in jobs if all(x.words & set(word.split(",")) for word in words.split())}):
            known = " ".join(sorted(set().union(*(job.words for job in jobs))))
            raise ArgumentError(f"--only was {words!r}, which no row matches; the rows' words are: {known}")
        kept |= found
    return [job for job in jobs if job in kept or not only]


def _measure(
    jobs: list[Job], settings: BenchSettings, machine: dict[str, str], how: tuple[int, int, bool]
) -> Iterator[BenchRow]:
    """Adds the ceiling to `machine`. Rows come as they are timed; when warming, only those that failed come."""
    from tqdm import tqdm

    from attncc.bench.machine import find_ceiling
    from attncc.bench.running import Run
    from attncc.bench.suites import SUITES
    from attncc.compiler.workers import Worker

    processes, limit, warm = how
    known = {name for suite in SUITES.values() for row in suite.get(settings.family, ()) for name in row.baselines}
    if unknown := set(settings.baselines or ()) - known:
        raise ArgumentError(
            f"--peer was {min(unknown)!r}; the baselines on {settings.family} are {', '.join(sorted(known)) or 'none'}"
        )
    with ExitStack() as stack:
        run = Run(jobs, [stack.enter_context(closing(Worker(limit))) for _ in range(processes * (processes > 1))])
        checked = list(tqdm(run.prepare(settings), "compiling and checking", len(jobs), mininterval=2))
        if warm:
            yield from (row for row in checked if any(result.problem for result in row.results.values()))
            return
        if ceiling := find_ceiling(settings):
            machine["ceiling"] = str(ceiling)
        for row in tqdm(run.time(replace(settings, ceiling=ceiling)), "timing", len(jobs), leave=False, disable=None):
            with tqdm.external_write_mode():
                yield row


def _stored(files: Sequence[str]) -> tuple[dict[str, str], list[BenchRow]]:
    """Merges stored runs. A later file's row replaces an earlier one's."""
    from attncc.bench.results import read_json

    reports = [read_json(file) for file in files]
    if len(machines := {(machine.get("target"), machine.get("device")) for machine, _ in reports}) > 1:
        raise ArgumentError(f"--from names runs on {len(machines)} targets or devices; they must share one")
    return reports[-1][0], list({(row.suite, row.case): row for _, rows in reports for row in rows}.values())


@click.command("bench")
@click.argument("names", metavar="[SUITE]...", nargs=-1)
@click.option("--target", help="Default: the GPU that PyTorch sees, else cpu.")
@only_option
@click.option("--peer", "baselines", multiple=True, metavar="NAME", help="Only this baseline. Repeat for more.")
@click.option("--no-peers", is_flag=True, help="Only attncc.")
@click.option("--seed", type=click.IntRange(0), help="Of cliffs and decode-drawn. Default: 0.")
@click.option("--draws", type=click.IntRange(1, 1000), help="How many layers or batches they draw. Default: 16.")
@click.option("--json", "file", metavar="FILE", help="Also stores every figure, as each row ends.")
@click.option("--plot", metavar="FILE.png", help="Also draws them.")
@click.option("--from", "sources", multiple=True, metavar="FILE", help="Runs nothing: takes what --json has stored.")
@click.option(
    "--calls", type=click.IntRange(1, 10_000), help="In a turn. Default: those that fill --seconds, up to 200."
)
@rounds_option
@seconds_option
@click.option("--jobs", "processes", type=click.IntRange(1, 256), default=1, help="Processes that compile and check.")
@limit_option
@click.option("--warm", is_flag=True, help="Only compiles and checks, which fills the caches for a later run.")
def command(
    names: tuple[str, ...],
    target: str | None,
    only: tuple[str, ...],
    baselines: tuple[str, ...],
    no_peers: bool,
    seed: int | None,
    draws: int | None,
    file: str | None,
    plot: str | None,
    sources: tuple[str, ...],
    calls: int | None,
    rounds: int,
    seconds: float,
    processes: int,
    limit: int,
    warm: bool,
) -> None:
    """Times suites: capped, dense, cpu, mods, mods-backward, decode, decode-drawn, decode-sweep, fp8, loop, grid,
    grid-backward, grid-deterministic, models, models-backward, models-deterministic, xetla, sparse, packed, backward,
    learned, cliffs, compile.

    The default is all that suit the target.

    On a GPU, µs is the device's time for one of many calls in a row, and end to end is one call and a wait. Spread is
    the range of the rounds. TB/s counts the keys and values that must be read. Ceiling is the roofline's least time,
    over the time taken. Error is a share of what the accuracy rule allows. Speedup is a baseline's time over attncc's;
    on attncc's line, the fastest peer's.
    """
    from attncc.bench.results import HEADING, BenchSettings, as_json, summary

    if file is not None:
        if file == "-":
            raise ArgumentError("--json was '-'; it must name a file")
        check_destination("--json", file, [])
    if plot is not None:
        check_plot(plot, sources)
    if warm and (file or plot):
        raise ArgumentError("--warm times nothing, so it takes neither --json nor --plot")
    if baselines and no_peers:
        raise ArgumentError("--no-peers runs no baseline, so it takes no --peer")
    if sources:
        if names or target or only or baselines or no_peers or warm or (seed, draws) != (None, None):
            raise ArgumentError("--from runs nothing, so it takes only --json and --plot")
        machine, stored = _stored(sources)
        coming = iter(stored)
    else:
        require_torch("bench")
        from attncc.bench.machine import describe_machine, resolve_target

        settings = BenchSettings(resolve_target(target), calls, rounds, seconds, () if no_peers else baselines or None)
        jobs, machine = choose_jobs(names, settings.family, only, seed, draws), describe_machine(settings)
        coming = _measure(jobs, settings, machine, (processes, limit, warm))
    rows: list[BenchRow] = []
    for row in coming:
        if not rows:
            click.echo(", ".join(f"{key} {value}" for key, value in machine.items()) + f"\n{HEADING}")
        rows.append(row)
        click.echo("\n".join(row.lines()))
        if file is not None:
            write_file(file, as_json(machine, rows))
    for line in summary(rows):
        click.echo(line)
    if plot is not None:
        from attncc.bench.plot import draw

        write_plot(plot, draw(machine, rows))
    if wrong := [f"{who} on {row.case}" for row in rows for who, result in row.results.items() if result.wrong]:
        raise click.ClickException(f"wrong results: {'; '.join(wrong)}")
