"""A group of processes on loopback, which stays up and runs one function after another on every rank."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = 300  # seconds, after which a rank that waits for another fails


def _serve(backend, rank, size, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=PATIENCE), size, rank)
    for function, arguments, keywords in iter(pipe.recv, None):
        try:
            pipe.send((function(*arguments, **keywords), ""))
        except BaseException:  # pytest's failures are no Exceptions
            pipe.send((None, f"on rank {rank}: {traceback.format_exc()}"))
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, folder, backend="gloo"):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["attncc.distributed", "pytest"])  # imported once for all the ranks
        self.size, (self.pipes, ends) = size, zip(*(context.Pipe() for _ in range(size)), strict=True)
        self.processes = [
            context.Process(target=_serve, args=(backend, rank, size, folder / "store", end), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for process in self.processes:
            process.start()

    def run(self, function, *arguments, **keywords):
        """What it returns on each rank."""
        for pipe in self.pipes:
            pipe.send((function, arguments, keywords))
        answers = [pipe.recv() if pipe.poll(PATIENCE + 30) else (None, "a rank hangs") for pipe in self.pipes]
        results, failures = zip(*answers, strict=True)
        assert not any(failures), "\n".join(failures)
        return list(results)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pipe in self.pipes:
            pipe.send(None)
        for process in self.processes:
            process.join(10)
            process.kill()
