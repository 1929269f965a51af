"""Hill climbing from the default tilings. Problems that must share a tuned config are searched together."""

from __future__ import annotations

import operator
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from attncc.bench.results import BenchSettings
from attncc.compiler.tuned_configs import Changes, TunedConfig, describe, device_of
from attncc.compiler.workers import Caller, share
from attncc.core.errors import DeviceError
from attncc.passes.target import Tiling
from attncc.targets import find_target

from . import compiling, trials
from .candidates import neighbours
from .compiling import Problem

LEAST_GAIN = 1.02  # anything less may be noise
Choice = tuple[Tiling, ...]  # what takes the place of each default


@dataclass
class HillClimb:
    """`gains` holds, for each problem, each timed choice's speed over the default's in the same benchmark run."""

    defaults: Choice
    best: Choice
    gains: dict[Problem, dict[Choice, float]] = field(default_factory=dict)
    default_us: dict[Problem, float] = field(default_factory=dict)
    status: dict[Choice, str] = field(default_factory=dict)
    code: set[str] = field(default_factory=set)

    def changes(self, choice: Choice) -> Changes:
        return dict(zip(self.defaults, choice, strict=True))

    def gain(self, choice: Choice) -> float:
        return statistics.geometric_mean(gains[choice] for gains in self.gains.values())

    def untried(self) -> list[Choice]:
        schedule, best = find_target(next(iter(self.gains)).target).schedule, self.best
        near = [(*best[:n], x, *best[n + 1 :]) for n in range(len(best)) for x in neighbours(best[n], schedule)]
        return [choice for choice in dict.fromkeys((self.defaults, *near)) if choice not in self.status]

    def fastest(self, problem: Problem) -> Choice:
        gains = self.gains[problem]
        return max((choice for choice in gains if self.status[choice] == "timed"), key=gains.__getitem__)

    def lines(self) -> Iterator[str]:
        counts = ", ".join(f"{count} {status}" for status, count in Counter(self.status.values()).items())
        yield f"{next(iter(self.gains)).structure} ({counts})"
        for problem, gains in self.gains.items():
            us, choice = self.default_us[problem], self.fastest(problem)
            figures = f"{us:10.1f} {us / gains[choice]:10.1f} {gains[choice]:6.2f}x"
            yield f"  {problem.label:44} {figures}  {describe(self.changes(choice))}"
        yield from (f"  WRONG: {describe(self.changes(x))}" for x, status in self.status.items() if status == "wrong")

    def best_config(self) -> TunedConfig:
        problem = next(iter(self.gains))
        where = problem.target, device_of(find_target(problem.target)), problem.structure, problem.few_queries
        return TunedConfig(*where, self.changes(self.best), self.gain(self.best))


def _attempt(worker: Caller, function: Callable[..., Any], problem: Problem, changes: Changes) -> Any:
    """None after an error, a crash or a hang."""
    with suppress(DeviceError):
        return worker(function, problem, changes)
    return None


class Search:
    """The `compilers` workers run in parallel. The `device` worker, which times, runs alone."""

    def __init__(self, problems: Sequence[Problem], compilers: Sequence[Caller], device: Caller) -> None:
        self._compilers, self._device = compilers, device
        climbs: dict[object, HillClimb] = {}
        defaults = self._in_parallel(
            "reading the defaults", operator.call, [(compiling.default_tilings, x) for x in problems]
        )
        for problem, found in zip(problems, defaults, strict=True):
            climb = climbs.setdefault((problem.structure, problem.few_queries, found), HillClimb(found, found))
            climb.gains[problem] = {}
        self.climbs = list(climbs.values())

    def _in_parallel(self, label: str, work: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """`work` takes a worker, and then a call's arguments."""
        done = share(self._compilers, lambda worker, n: (n, work(worker, *calls[n])), range(len(calls)))
        found = dict(tqdm(done, label, len(calls), mininterval=2))
        return [found[number] for number in range(len(calls))]

    def compile(self, climbs: Sequence[HillClimb]) -> list[list[Choice]]:
        """For each climb, its untried choices that give new code."""
        jobs = [(climb, choice) for climb in climbs for choice in climb.untried()]
        calls = [(compiling.build, next(iter(climb.gains)), climb.changes(choice)) for climb, choice in jobs]
        for (climb, choice), code in zip(jobs, self._in_parallel("compiling", _attempt, calls), strict=True):
            known = choice != climb.defaults and (code is None or code in climb.code)
            climb.status[choice] = ("impossible" if code is None else "the same code") if known else "compiled"
            climb.code.add(code)
        return [[choice for choice, status in climb.status.items() if status == "compiled"] for climb in climbs]

    def _benchmark(self, climb: HillClimb, choices: Sequence[Choice], settings: BenchSettings) -> None:
        candidates = [choice for choice in dict.fromkeys((climb.best, *choices)) if choice != climb.defaults]
        climb.status |= dict.fromkeys((climb.defaults, *candidates), "timed")
        for problem, gains in climb.gains.items():
            self._device(trials.is_right, problem, {})  # which raises, with the reason, if even the default cannot run
            for choice in candidates:
                if not _attempt(self._device, trials.is_right, problem, climb.changes(choice)):
                    climb.status[choice] = "wrong"
            candidates = [choice for choice in candidates if climb.status[choice] == "timed"]
            times = self._device(trials.time_candidates, problem, [{}, *map(climb.changes, candidates)], settings)
            climb.default_us[problem] = times[0]
            gains |= {choice: times[0] / us for choice, us in zip((climb.defaults, *candidates), times, strict=True)}

    def run(self, steps: int, settings: BenchSettings) -> Iterator[HillClimb]:
        """Yields each climb as it ends, so a search that is cut short keeps what it has found."""
        climbing = self.climbs
        for step in range(1, steps + 1):
            found, moved = list(zip(climbing, self.compile(climbing), strict=True)), []
            for climb, choices in tqdm(found, "checking and timing", mininterval=2):
                self._benchmark(climb, choices, settings)
                climb.best = climb.best if climb.status[climb.best] == "timed" else climb.defaults
                fastest = max((x for x in (climb.best, *choices) if climb.status[x] == "timed"), key=climb.gain)
                if moves := climb.gain(fastest) >= LEAST_GAIN * climb.gain(climb.best):
                    climb.best = fastest
                if moves and step < steps:
                    moved.append(climb)
                else:
                    with tqdm.external_write_mode():
                        yield climb
            if not (climbing := moved):
                break

    def confirm(self, climb: HillClimb, settings: BenchSettings) -> None:
        """Times the best again, since the fastest of many was partly lucky, and checks it on other sizes."""
        if climb.best != climb.defaults:
            problem, changes = next(iter(climb.gains)), climb.changes(climb.best)
            self._benchmark(climb, [], settings)
            if not _attempt(self._device, compiling.builds_for_any_strides, problem, changes):
                climb.status[climb.best] = "impossible"
            elif not _attempt(self._device, trials.is_accurate, problem, changes):
                climb.status[climb.best] = "wrong"
            if climb.status[climb.best] != "timed" or climb.gain(climb.best) < LEAST_GAIN:
                climb.best = climb.defaults
