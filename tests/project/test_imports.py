"""import-linter's contracts in pyproject.toml: the layers, and no import circles."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def lint(folder):
    command = [Path(sys.executable).parent / "lint-imports", "--no-cache"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_the_contracts_hold():
    done = lint(ROOT)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("added", "broken"),
    [
        ({"dialects/a.py": "import attncc.passes.target"}, "layers below it BROKEN"),
        ({"passes/a.py": "from . import b", "passes/b.py": "def f(): from . import a"}, "No import circles BROKEN"),
    ],
    ids=["an import from above", "a circle"],
)
def test_the_linter_sees_through_the_links_to_passes_and_dialects(tmp_path, added, broken):
    for folder in ("attncc", "passes", "dialects"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for name, text in added.items():
        (tmp_path / name).write_text(text)
    done = lint(tmp_path)
    assert done.returncode == 1 and broken in done.stdout, done.stdout + done.stderr
