"""Most tests compile a kernel, so by default the long ones run a sample of their cases. `--full` runs them all."""

import os
import time
from itertools import groupby
from pathlib import Path

from attncc.runtime.iree_devices import open_device


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of the tests that are marked `sampled`")


def pytest_collection():
    """While lavapipe is open, two of IREE's threads spin in it. They may have only the time that tests leave."""
    if "lavapipe" in os.environ.get("VK_DRIVER_FILES", ""):
        threads = Path("/proc/self/task")
        before = set(threads.iterdir())
        open_device("vulkan", 0)
        time.sleep(0.2)
        for thread in set(threads.iterdir()) - before:
            if "R (running)" in (thread / "status").read_text():
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


def sample(cases):
    """One case from each of `count` equal stretches, at places that differ, so that every parameter varies."""
    if (mark := cases[0].get_closest_marker("sampled")) is None or (count := mark.args[0]) >= len(cases):
        return cases
    return [cases[n * len(cases) // count + n % (len(cases) // count)] for n in range(count)]


def pytest_collection_modifyitems(config, items):
    if config.getoption("full") or any("::" in argument for argument in config.args):
        return
    kept = {x for _, cases in groupby(items, lambda x: x.nodeid.partition("[")[0]) for x in sample(list(cases))}
    config.hook.pytest_deselected(items=[x for x in items if x not in kept])
    items[:] = [x for x in items if x in kept]
