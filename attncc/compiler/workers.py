"""Processes that keep their state from one call to the next, and that are replaced if a call fails or never ends.

The passes hold Python's lock, so compiling in parallel takes processes. So do benchmarks: a kernel's fault spoils its
process's CUDA context for good, and a kernel that hangs ends only with its process.

A worker is a new interpreter. A fork would not survive CUDA, and `multiprocessing` would run the user's script again.
"""

from __future__ import annotations

import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, TypeVar

from tqdm import tqdm

from attncc.core.errors import DeviceError

T = TypeVar("T")
Caller = Callable[..., Any]  # calls a function with arguments: a `Worker`, or `operator.call`
_START = f"import sys; _, pipe, *sys.path = sys.argv; from {__name__} import serve; serve(int(pipe))"


def serve(descriptor: int) -> None:
    pipe = Connection(descriptor)
    tqdm.set_lock(threading.RLock())  # Inductor's bars would make a semaphore, which a killed process leaks
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((function(*arguments), None))
            except Exception as error:
                pipe.send((None, f"{type(error).__name__}: {error}"))


class Worker:
    """`limit` is the seconds that a call may take. Its functions must be importable."""

    def __init__(self, limit: float | None = None) -> None:
        self._limit = limit
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._running is None:
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
                self._running = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]), ours
        pipe = self._running[1]
        try:
            pipe.send((function, arguments))
            result, problem = pipe.recv() if pipe.poll(self._limit) else (None, f"no end after {self._limit:g} s")
        except (EOFError, OSError):
            result, problem = None, "its process died"
        if problem:
            self.close()
            raise DeviceError(problem)
        return result  # type: ignore[return-value]

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running[0].kill()
            running[0].wait()


def share(workers: Sequence[Caller], work: Callable[[Caller, Any], T], jobs: Iterable[Any]) -> Iterator[T]:
    """Each job goes to the first worker that is free. Results come as they are ready."""
    free: SimpleQueue[Caller] = SimpleQueue()
    for worker in workers:
        free.put(worker)

    def run(job: Any) -> T:
        worker = free.get()
        try:
            return work(worker, job)
        finally:
            free.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        yield from (done.result() for done in as_completed([threads.submit(run, job) for job in jobs]))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
