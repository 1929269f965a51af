"""Most tests compile a kernel, so by default the long ones run a sample of their cases. `--full` runs them all."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from sampling import sample

from attncc.runtime.iree_devices import open_device


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case of the tests that are marked `sampled`")
    parser.addoption("--sample", metavar="SEED", help="any text, which chooses the sample; by default, the commit")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.option.sample = config.workerinput["sample"]
    elif config.option.sample is None:
        found = subprocess.run("git rev-parse HEAD", shell=True, cwd=config.rootpath, capture_output=True, text=True)
        config.option.sample = "0" if found.returncode else found.stdout[:12]  # a copy may have no history


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """xdist's workers must collect the same cases, even if a commit is made while they start."""
    node.workerinput["sample"] = node.config.option.sample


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


def is_sampling(config):
    return not config.option.full and not any("::" in argument for argument in config.args)


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the sample is drawn from what they select
def pytest_collection_modifyitems(config, items):
    functions = {}
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            functions.setdefault((item.nodeid.partition("[")[0], *mark.args), []).append(item)
    left_out = set()
    for (name, count), cases in functions.items():
        if count < 1:
            raise pytest.UsageError(f"{name} is marked sampled({count}); every test must run at least one case")
        if is_sampling(config):
            left_out |= set(cases) - set(sample(cases, count, f"{config.option.sample} {name}"))
    config.hook.pytest_deselected(items=[x for x in items if x in left_out])
    items[:] = [x for x in items if x not in left_out]


def pytest_terminal_summary(terminalreporter, config):
    if is_sampling(config):
        terminalreporter.write_line(f"The long tests ran a sample. To repeat it, pass --sample {config.option.sample}")
