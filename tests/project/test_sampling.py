"""The sample of the long tests moves with its seed, and leaves no test without a case."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sampling import sample

TESTS = """
import pytest

@pytest.mark.sampled({count})
@pytest.mark.parametrize("n", range(100))
def test_long(n):
    pass
"""


@pytest.mark.parametrize(("length", "count"), [(2, 1), (7, 3), (50, 15), (4, 9)])
def test_every_case_has_its_turn(length, count):
    samples = [sample(range(length), count, str(seed)) for seed in range(100)]
    assert {len(set(x)) for x in samples} == {min(count, length)}
    assert set().union(*samples) == set(range(length))


def run_pytest(folder, count, *arguments):
    for name in ("conftest.py", "support/sampling.py"):
        shutil.copy(Path(__file__).parents[1] / name, folder)
    (folder / "test_it.py").write_text(TESTS.format(count=count))
    command = [sys.executable, "-m", "pytest", "-q", "-rp", "-p", "no:hypothesispytest", *arguments]
    environment = os.environ | {"VK_DRIVER_FILES": ""}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_the_commit_chooses_the_sample_and_what_is_printed_repeats_it(tmp_path):
    def commit():
        settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
        subprocess.run(["git", *settings, "commit", "-q", "--allow-empty", "-m", "Step"], cwd=tmp_path, check=True)

    def cases_in(output):
        found = set(re.findall(r"PASSED \S+\[(\d+)\]", output))
        assert len(found) == 10, output
        return found

    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    commit()
    first = run_pytest(tmp_path, 10, "-n", "2")
    commit()
    assert cases_in(run_pytest(tmp_path, 10)) != cases_in(first)
    assert cases_in(run_pytest(tmp_path, 10, *re.search(r"--sample \w+", first)[0].split())) == cases_in(first)


def test_a_test_may_not_opt_out(tmp_path):
    assert "every test must run at least one case" in run_pytest(tmp_path, 0)
