"""A benchmark run's settings and results, and how they are printed and stored. Nothing here needs PyTorch."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from attncc.core.errors import FormatError

OURS, FASTEST = "attncc", "the fastest peer"
CLIFFS = "cliffs"  # the suite whose summary lists them
MOST_BEHIND = 1.05  # the goal for attncc's time over a peer's
MOST_STEP = 1.2  # the goal for what one more request may multiply a batch's time by


@dataclass(frozen=True)
class Ceiling:
    """The roofline: a large matmul's TFLOP/s for each operand type, and the memory bandwidth."""

    tflops: Mapping[str, float]
    terabytes_per_second: float

    def __str__(self) -> str:
        rates = ", ".join(f"{dtype} {rate:.4g}" for dtype, rate in self.tflops.items())
        return f"TFLOP/s in {rates}; {self.terabytes_per_second:.3g} TB/s"

    def floor_us(self, dtype: str, operations: int, moved: int) -> float:
        return max(operations / self.tflops[dtype], moved / self.terabytes_per_second) / 1e6


@dataclass(frozen=True)
class BenchSettings:
    """Each round times `calls` calls, or if None as many as fill `seconds`. `baselines` of None means all."""

    target: str
    calls: int | None = None
    rounds: int = 5
    seconds: float = 0.15
    baselines: tuple[str, ...] | None = None
    ceiling: Ceiling | None = None

    @property
    def family(self) -> str:
        return self.target.partition(":")[0]

    @property
    def device(self) -> str:
        """Where PyTorch keeps the arrays. It calls AMD's devices "cuda" too."""
        return "cuda" if self.family in ("cuda", "rocm") else "cpu"


@dataclass(frozen=True)
class Timing:
    """Microseconds a call: the median, least and greatest of the rounds. `method` says how they were taken."""

    us: float
    least_us: float
    most_us: float
    end_to_end_us: float
    calls: int
    method: str


@dataclass
class BenchResult:
    """One implementation on one case. `error` is its worst output's, as a share of what the accuracy rule allows.

    `speedup` is a baseline's time over attncc's, and for attncc itself the fastest peer's. `terabytes_per_second`
    counts keys and values. `problem` says why there is no time; `wrong` makes the run fail.
    """

    error: float | None = None
    timing: Timing | None = None
    tflops: float | None = None
    speedup: float | None = None
    problem: str | None = None
    wrong: bool = False
    share_of_ceiling: float | None = None
    terabytes_per_second: float | None = None

    def __str__(self) -> str:
        if self.timing is None and self.problem is None:
            return "right, and not timed"
        if self.timing is None:
            return f"{'WRONG' if self.wrong else 'did not run'}: {self.problem}"
        x, speedup = self.timing, f"{self.speedup:.2f}x" if self.speedup else ""
        share = f"{self.share_of_ceiling:.0%}" if self.share_of_ceiling else ""
        times = f"{x.us:11.1f} {(x.most_us - x.least_us) / x.us:7.1%} {x.end_to_end_us:11.1f}"
        read = f"{self.terabytes_per_second:.3g}" if self.terabytes_per_second else ""
        return f"{times} {self.tflops:8.4g} {read:>8} {share:>8} {self.error:6.2f} {speedup:>8}"


@dataclass
class BenchRow:
    """`seconds` holds times that have no baseline, such as a compile's. `us_by_batch` holds a sweep's."""

    suite: str
    case: str
    results: dict[str, BenchResult] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    us_by_batch: dict[str, float] = field(default_factory=dict)

    @property
    def causal(self) -> bool:
        return self.case.endswith("causal")

    def lines(self) -> Iterator[str]:
        yield f"{self.suite}: {self.case}" + (f" ({'; '.join(self.notes)})" if self.notes else "")
        yield from (f"  {name:14} {result}".rstrip() for name, result in self.results.items())
        yield from (f"  {name:46} {seconds:7.3f} s" for name, seconds in self.seconds.items())
        if times := list(self.us_by_batch.items()):
            steps = sorted(pairwise(times), key=lambda x: x[0][1] / x[1][1])
            over = sum(after > MOST_STEP * before for (_, before), (_, after) in steps)
            whole = " to ".join(f"{us:.1f} µs at B{size}" for size, us in (times[0], times[-1]))
            yield f"  {whole}; {over} of {len(steps)} steps cost more than {MOST_STEP}x. The worst:"
            for (size, before), (larger, after) in steps[:_WORST]:
                yield f"  {after / before:.2f}x from B{size} to B{larger}: {before:.1f} to {after:.1f} µs"


HEADING = (
    f"{'':16} {'µs':>11} {'spread':>7} {'end to end':>11} {'TFLOP/s':>8} {'TB/s':>8} "
    f"{'ceiling':>8} {'error':>6} {'speedup':>8}"
)
_WORST, _FURTHEST = 3, 5


def by_suite(rows: Sequence[BenchRow]) -> dict[str, list[BenchRow]]:
    suites: dict[str, list[BenchRow]] = {}
    for row in rows:
        suites.setdefault(row.suite, []).append(row)
    return suites


def speedups(rows: Sequence[BenchRow]) -> dict[str, list[tuple[float, BenchRow]]]:
    """For each baseline, the rows that both it and attncc ran. The fastest peer is left out if it is always one."""
    found: dict[str, list[tuple[float, BenchRow]]] = {}
    for row in rows:
        for name, result in row.results.items():
            if result.speedup:
                found.setdefault(name, []).append((result.speedup, row))
    fastest = found.pop(OURS, [])
    return {FASTEST: fastest} | found if fastest and fastest not in found.values() else found


def _mean(ran: Sequence[tuple[float, BenchRow]]) -> float:
    return statistics.geometric_mean(speedup for speedup, _ in ran)


def _cliffs(rows: Sequence[BenchRow]) -> Iterator[str]:
    ours = [(row.results[OURS], row) for row in rows if row.results[OURS].timing]
    shares = sorted((x.share_of_ceiling, row.case) for x, row in ours if x.share_of_ceiling)
    if shares:
        yield f"{CLIFFS}: furthest from the roofline"
        yield from (f"  {share:.0%} on {case}" for share, case in shares[:_FURTHEST])
    compared = sorted(((x.speedup, row) for x, row in ours if x.speedup), key=lambda x: x[0])
    behind = [(speedup, row) for speedup, row in compared if speedup * MOST_BEHIND < 1]
    yield f"{CLIFFS}: {len(behind)} of the {len(compared)} rows that a peer ran take over {MOST_BEHIND}x its time"
    for speedup, row in behind:
        peer = next(name for name, x in row.results.items() if name != OURS and x.speedup == speedup)
        yield f"  {speedup:.2f}x the speed of {peer} on {row.case}"


def summary(rows: Sequence[BenchRow]) -> Iterator[str]:
    for suite, own in by_suite(rows).items():
        for baseline, ran in speedups(own).items():
            count = len(ran) if len(ran) == len(own) else f"{len(ran)} of {len(own)}"
            line = f"{suite}: {_mean(ran):.2f}x the speed of {baseline}, as the geometric mean of {count} cases"
            plain, causal = ([x for x in ran if x[1].causal == wanted] for wanted in (False, True))
            yield line + (f" (plain {_mean(plain):.2f}x, causal {_mean(causal):.2f}x)" if plain and causal else "")
            if len(ran) > _WORST and suite != CLIFFS:
                yield from (f"  {x:.2f}x on {row.case}" for x, row in sorted(ran, key=lambda x: x[0])[:_WORST])
        if suite == CLIFFS:
            yield from _cliffs(own)


def as_json(machine: Mapping[str, str], rows: Sequence[BenchRow]) -> bytes:
    means = {
        suite: {baseline: _mean(ran) for baseline, ran in speedups(own).items()}
        for suite, own in by_suite(rows).items()
    }
    report = {"format_version": 1, "machine": machine, "rows": rows, "geometric_means": means}
    return json.dumps(report, default=vars).encode()


def read_json(file: str) -> tuple[dict[str, str], list[BenchRow]]:
    try:
        report = json.loads(Path(file).read_bytes())
        rows = [BenchRow(**row) for row in report["rows"]]
        for row, stored in zip(rows, report["rows"], strict=True):
            row.results = {
                name: BenchResult(**x | {"timing": x["timing"] and Timing(**x["timing"])})
                for name, x in stored["results"].items()
            }
            list(row.lines())  # which fails on a figure that is not a number
        return dict(report["machine"]), rows
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise FormatError(f"{file} is not what `attncc bench --json` writes: {error!r}") from None
