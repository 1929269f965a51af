"""Runs rows of the suites: all are compiled and checked, perhaps in many processes, and then timed one at a time.

A row is timed by the process that checked it, because cuDNN and Dynamo keep what they compile in memory.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from attncc.compiler.workers import Caller, Worker, share
from attncc.core.errors import Error

from .results import OURS, BenchResult, BenchRow, BenchSettings
from .suites import DRAWN, DRAWS, FLEX, SUITES, Measurement, drawn_rows


class Job(NamedTuple):
    suite: str
    family: str
    place: int
    seed: int = 0  # of a suite that is drawn
    draws: int = DRAWS

    @property
    def measurement(self) -> Measurement:
        if self.suite in DRAWN:
            return drawn_rows(self.suite, self.family, self.seed, self.draws)[self.place]
        return SUITES[self.suite][self.family][self.place]

    @property
    def words(self) -> set[str]:
        """What `--only` matches."""
        words = {self.suite, *str(self.measurement).replace(",", "").replace(":", "").split()}
        return words | {word for word, unless in (("plain", "causal"), ("forward", "backward")) if unless not in words}


def _step(job: Job, settings: BenchSettings, row: BenchRow | None) -> BenchRow:
    """Compiles and checks the job or, given the `row` from that step, times it."""
    try:
        return job.measurement.time(row, settings) if row else job.measurement.prepare(job.suite, settings)
    finally:
        torch.cuda.empty_cache()


def _attempt(worker: Caller, job: Job, settings: BenchSettings, row: BenchRow | None = None) -> BenchRow:
    """One row's failure must not lose the others."""
    try:
        return worker(_step, job, settings, row)
    except (Error, torch.OutOfMemoryError) as error:
        return BenchRow(job.suite, str(job.measurement), {OURS: BenchResult(problem=str(error)[:600], wrong=True)})


class Run:
    """Without workers, everything happens in this process."""

    def __init__(self, jobs: Sequence[Job], workers: Sequence[Worker]) -> None:
        self._jobs, self._workers = jobs, workers
        self._prepared: dict[Job, tuple[Caller, BenchRow]] = {}

    def prepare(self, settings: BenchSettings) -> Iterator[BenchRow]:
        def prepare(worker: Caller, job: Job) -> BenchRow:
            self._prepared[job] = (worker, _attempt(worker, job, settings))
            return self._prepared[job][1]

        if not self._workers:
            return (prepare(operator.call, job) for job in self._jobs)
        # Neighbours share a kernel, and would wait for each other. FlexAttention takes longest, so it starts first.
        shuffled = random.Random(0).sample(self._jobs, len(self._jobs))
        return share(self._workers, prepare, sorted(shuffled, key=lambda job: FLEX not in job.measurement.baselines))

    def time(self, settings: BenchSettings) -> Iterator[BenchRow]:
        for job in self._jobs:
            worker, row = self._prepared.pop(job)
            yield _attempt(worker, job, settings, row)
