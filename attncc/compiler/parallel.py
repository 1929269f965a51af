"""Compiles many variants at once, each in a worker process."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

from attncc.core.variant import Variant

from .builder import Builder
from .workers import Caller, Worker, share

MAX_WORKERS = 16  # each takes about 0.5 GB, with IREE's compiler
Job = tuple[Builder, Variant]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_all(jobs: Sequence[Job]) -> Generator[Job, None, None]:
    """Yields each job once its builder has the binary. Closing the generator ends the workers."""

    def build(worker: Caller | None, job: Job) -> Job:
        job[0].binary(job[1], worker)
        return job

    count = min(sum(not builder.is_cached(variant) for builder, variant in jobs), usable_cores(), MAX_WORKERS)
    if count < 2:
        yield from (build(None, job) for job in jobs)
        return
    with ExitStack() as stack:
        yield from share([stack.enter_context(closing(Worker())) for _ in range(count)], build, jobs)
