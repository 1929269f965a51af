"""A wheel, an sdist and a git URL each install the whole package, which then works with the checkout gone."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd):
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def modules_in(package):
    walk = os.walk(package, followlinks=True)
    return {
        Path(folder, name).relative_to(package) for folder, _, names in walk for name in names if name.endswith(".py")
    }


def as_wheel(source):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", ".", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return str(wheel)


def as_sdist(source):
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('../dist')", cwd=source)
    (sdist,) = source.parent.glob("dist/*.tar.gz")
    return str(sdist)


def as_git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    run("git", *settings, "commit", "-m", "Copy", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("publish", [as_sdist, as_wheel, as_git_url])
@pytest.mark.sampled(1)
def test_it_installs_and_runs_elsewhere(publish, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    for folder in ("attncc", "dialects", "passes"):  # the first holds links to the others
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / file, source)
    shutil.copy(ROOT / "examples/capped.py", tmp_path)
    expected = modules_in(source / "attncc")

    # The dependencies are borrowed. A folder that a .pth file names has its own .pth files ignored, and with them
    # any editable install of attncc.
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(home / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", publish(source), cwd=tmp_path)
    shutil.rmtree(source)

    assert modules_in(site / "attncc") == expected >= {Path("passes/tiling/flash/forward.py"), Path("dialects/tile.py")}
    assert (site / "attncc/py.typed").exists()
    where = run(home / "bin/python", "-c", "import attncc.passes; print(attncc.passes.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(site)
    assert run(home / "bin/attncc", "run", "capped.py", "--check", cwd=tmp_path).count(": ok") == 2


def test_without_the_compiler_the_command_says_so():
    script = "import sys; sys.modules['iree.compiler'] = None; from attncc.tools.cli import main; main()"
    helped, refused = (
        subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, cwd=ROOT)
        for arguments in (["--help"], ["run", "examples/capped.py"])
    )
    assert helped.returncode == 0 and "compile" in helped.stdout
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1) and "install iree-base-compiler" in refused.stderr
