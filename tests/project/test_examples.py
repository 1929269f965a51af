"""The examples run as their headers say. Each checks its own results."""

import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

from attncc.bench.cases import CAPPED, XETLA
from attncc.tools.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_command_of_the_demo():
    done = CliRunner().invoke(main, ["run", f"{EXAMPLES}/capped.py", "--check"])
    assert (done.exit_code, done.output.count(": ok")) == (0, 2), done.output


def test_capped(capsys):
    example = runpy.run_path(f"{EXAMPLES}/capped.py")
    example["main"]()
    assert capsys.readouterr().out.count("largest error") == 2
    assert example["full_size"].to_mlir(locations=False) == CAPPED.graph().to_mlir(locations=False)


def test_mods(capsys):
    runpy.run_path(f"{EXAMPLES}/mods.py")["main"]()
    assert capsys.readouterr().out.count("largest error") == 5


def test_xetla(capsys, monkeypatch):
    monkeypatch.setattr("attncc.bench.cases.XETLA", XETLA[:4])  # test_xetla.py runs them all
    runpy.run_path(f"{EXAMPLES}/xetla.py")["main"]()
    assert capsys.readouterr().out.count("largest error") == 8


def test_learned_mod():
    example = runpy.run_path(f"{EXAMPLES}/learned_mod.py")
    losses, table = example["train"]()
    assert losses[-1] < losses[0] / 100
    assert example["DELAY"] in table.argmax(axis=1)


def test_continuous_batching(capsys, monkeypatch):
    pytest.importorskip("torch")
    warmed = []  # a real warm-up compiles a dozen variants; tests/hardware/ runs it
    monkeypatch.setattr("attncc.warm_up", lambda *arrays, **options: warmed.append(options))
    runpy.run_path(f"{EXAMPLES}/continuous_batching.py")["main"]()
    assert len(warmed) == 1 and "7 requests" in capsys.readouterr().out
