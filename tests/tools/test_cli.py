"""The commands compile, run, targets and cache. `opt` has lit tests."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from runtime_cases import assert_accurate, qkv, static_graph, symbolic_graph

from attncc.frontend.kernel import Kernel
from attncc.targets import TARGET_NAMES
from attncc.tools.cli import main
from attncc.tools.cli.tensor_files import read_input, write_outputs

DIMS = "--dim B=1 --dim Hq=2 --dim Hk=1 --dim Sq=3 --dim Skv=9"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    script = "from runtime_cases import *\nprint('noise')\ngraph, other = static_graph(), symbolic_graph()\n"
    Path("g.py").write_text("\ufeff" + script + "assert __name__ != '__main__'\n")
    symbolic_graph().save("g.mlir")


def attncc(arguments, status=0):
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


@pytest.mark.parametrize(
    ("stage", "mark"),
    [("graph", "attn.sdpa"), ("tile", "tile.matmul"), ("scheduled", "tile.kernel"), ("kernel", "hal.executable.source"),
     ("asm", "attncc_kernel_0:")],
)  # fmt: skip
def test_each_stage_prints(stage, mark):
    text = attncc(f"compile g.py:other --emit {stage} --dim Sq=3 -o -")
    assert mark in text and "noise" not in text


def test_dim_and_variant_choose_what_is_emitted():
    short, long = (attncc(f"compile g.mlir --emit tile --dim Sq={size}") for size in (1, 4096))
    last = attncc("compile g.mlir --emit tile --dim Sq=1 --variant none", 1).split()[-1]
    assert long != short != attncc(f"compile g.mlir --emit tile --variant {last}")


def test_compile_then_run_the_file():
    attncc("compile g.py")
    attncc("compile g.py --emit vmfb")
    assert Path("g.vmfb").stat().st_size > 1000
    assert "check o: largest error" in attncc("run g.attn --check --output a.npz")
    attncc("run g.py --output b.npy")
    attncc("run g.py --seed 1 --output c.npy")
    assert np.array_equal(np.load("a.npz")["o"], np.load("b.npy"))
    assert not np.array_equal(np.load("b.npy"), np.load("c.npy"))


def test_inputs_in_any_order_and_type_give_the_sizes():
    inputs = {name: x.astype(np.float16).astype(np.float32) for name, x in qkv().items()}
    for name, dtype in zip("qkv", (">f8", "<f2", ">f4"), strict=True):
        np.save(name, np.asfortranarray(inputs[name].astype(dtype)))
    attncc("run g.mlir --input q=q.npy --input k=k.npy v=v.npy --output out.npz")
    assert_accurate(symbolic_graph(), inputs, np.load("out.npz"))


def test_bf16_survives_numpys_files():
    x = np.array([1.5, -3e38], ml_dtypes.bfloat16)
    np.save("raw.npy", x)
    write_outputs("wide.npy", {"x": x})
    assert np.load("wide.npy").dtype == np.float32
    assert all(np.array_equal(read_input("x", file, "bf16"), x) for file in ("raw.npy", "wide.npy"))


def test_simulation_is_called_that():
    text = attncc(f"run g.mlir --target cuda:sm_80 --simulate --check {DIMS}")
    assert "simulated for cuda:sm_80" in text and text.count(": ok") == 2


def test_a_wrong_result_fails_the_check(monkeypatch):
    call = Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda self, **x: {"o": call(self, **x)["o"] + 1e-3})
    assert "the reference disagrees with o" in attncc("run g.py --check", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile missing.mlir", "there is no file missing.mlir"),
        ("compile g.py:absent", "its graphs are graph, other"),
        ("compile g.py:np", "is of type module"),
        ("compile broken.py", "broken.py:2: ZeroDivisionError"),
        ("compile g.mlir --target tpu", "target was 'tpu'"),
        ("compile g.mlir -o -", "needs the name of a file"),
        ("compile g.mlir -o g.mlir", "which is also read"),
        ("compile g.mlir -o absent/g.attn", "a folder that exists"),
        ("compile g.mlir --dim Sq=1", "holds every variant"),
        ("run g.mlir --dim B=1", "give --dim Hq=SIZE"),
        ("run g.mlir --dim B=-1", "--dim B was -1"),
        ("run g.mlir --dim X=1", "--dim names X"),
        ("run g.mlir --dim B", "must be NAME=SIZE"),
        ("run g.mlir --output o.npy", "if there is one output"),
        ("run g.py --input x=small.npy", "--input names x"),
        ("run g.py --input q=small.npy", "has shape (1,); it must be (2, 3, 5, 8)"),
        ("run g.py --input left=small.npy", "do not fit in i32"),
        ("run g.py --input q=g.mlir", "is not a .npy file"),
        ("run g.py --input q=objects.npy", "is not a .npy file"),
        ("run g.py --input q=missing.npy", "cannot be read"),
        ("run g.py --simulate", "takes a GPU target"),
        ("run broken.attn", "is not a kernel saved by attncc"),
    ],
)
def test_refusals(arguments, message):
    Path("broken.py").write_text("x = 0\n1 / x\n")
    Path("broken.attn").write_text(static_graph().to_mlir())
    np.save("small.npy", np.array([2**40]))
    np.save("objects.npy", np.array([None]))
    error = attncc(arguments, 1).removeprefix("noise\n")
    assert error.startswith("Error: ") and message in error and error.count("\n") == 1


def test_targets_lists_each_with_its_reason():
    lines = attncc("targets").splitlines()
    rows = {line.split()[0]: line for line in lines[1 : 1 + len(TARGET_NAMES)]}
    assert list(rows) == list(TARGET_NAMES) and rows["cpu"].split() == ["cpu", "yes", "yes"]
    assert all(any(line.startswith(row.split()[-1]) for line in lines) for row in rows.values() if " no " in row)


def test_cache_shows_and_clears(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path))
    Path("0123.variant").write_bytes(bytes(1 << 19))
    shown = subprocess.run([sys.executable, "-m", "attncc", "cache"], capture_output=True, text=True, check=True).stdout
    assert str(tmp_path) in shown and "variants: 1" in shown and "0.5 MiB" in shown
    assert "variants: 0" in attncc("cache --clear") and Path("g.py").exists()
