"""Whatever a name holds, it stays a name: in IR, in saved files, in device code and on the command line."""

import os
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from runtime_cases import assert_accurate

import attncc
from attncc import simulator
from attncc.compiler.builder import Builder
from attncc.random_inputs import random_inputs
from attncc.targets import find_target
from attncc.tools.cli import main

NAMES = [
    'q"} : () -> ()\n// MARK',
    "../../k/MARK\\",
    "v=\t\r\n$(MARK)",
    "tabla ñ 表 {0} %s MARK",
    "/tmp/o\x7f\u2028MARK",
]
# What attncc itself calls things, and what MLIR's text or a check of it could take for something else.
LOOKALIKES = ["workspace", "capture0", "self", "None", "attncc_kernel_0", "main", "tile.load", "#a", "[" * 99, " q"]


def named_graph(q, k, v, table, o, batch="B\n\"'", label='a/"b"\nMARK'):
    g = attncc.Graph(label, io_dtype="f16")
    inputs = [g.tensor(name, (batch, 2, 5, 8), strides=(batch + "/", 40, 8, 1)) for name in (q, k, v)]
    gain = g.tensor(table, (2,))
    g.output(g.sdpa(*inputs, score_mod=lambda s, b, h, i, j: s * gain[h], name=label).o, o)
    return g, random_inputs(g, {batch: 2})


def test_through_text_and_a_saved_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g, inputs = named_graph(*NAMES)
    g.save(path := 'a "graph"\n.mlir')
    loaded = attncc.Graph.load(path)
    assert [x.name for x in loaded.tensors] == NAMES and loaded.name == loaded.nodes[0].name == g.name
    attncc.compile(loaded, lazy=True).save("k.attn")
    assert_accurate(g, inputs, attncc.load("k.attn")(**inputs))
    with zipfile.ZipFile("k.attn") as archive:
        assert not any("MARK" in name or ".." in name for name in archive.namelist())
        assert not any(b"MARK" in archive.read(name) for name in archive.namelist() if name.startswith("variants"))

    np.save("v.npy", inputs[NAMES[2]])
    np.savez("rest.npz", **{name: x for name, x in inputs.items() if name != NAMES[2]})
    arguments = ["run", "k.attn", "--input", f"{NAMES[2]}=v.npy", "rest.npz", "--output", "o.npz"]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    assert_accurate(g, inputs, np.load("o.npz"))
    assert set(os.listdir()) == {path, "k.attn", "v.npy", "rest.npz", "o.npz"}


@pytest.mark.parametrize("target", ["cuda:sm_90a", "rocm:gfx942", "vulkan:generic"])
@pytest.mark.sampled(1)
def test_on_a_gpu(target):
    g, inputs = named_graph(*NAMES)
    assert_accurate(g, inputs, simulator.simulate(g, target, inputs))
    builder = Builder(g.to_mlir(), find_target(target))
    assert b"MARK" not in builder.binary(builder.variants[0]).vmfb


@pytest.mark.parametrize("names", [LOOKALIKES[:5], LOOKALIKES[5:]])
def test_lookalikes(names):
    g, inputs = named_graph(*names, batch=names[0], label=names[1])
    g = attncc.Graph.from_mlir(g.to_mlir())
    assert_accurate(g, inputs, attncc.compile(g, lazy=True)(**inputs))


@pytest.mark.parametrize(
    ("name", "message"),
    [("", "empty"), ("a\0", "NUL"), ("\ud800", "surrogates"), ("x" * 10**6, "10000"), ("nodes[0]\u00a0o", "results")],
    ids=lambda x: repr(x)[:12],
)
def test_what_cannot_be_a_name(name, message):
    with pytest.raises(attncc.ArgumentError, match=message):
        attncc.Graph().tensor(name, (1,))
