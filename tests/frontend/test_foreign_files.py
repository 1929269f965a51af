"""A file of another kind is called what it is, by every reader and under any name."""

import gzip
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from iree.compiler import ir
from released_files import FORMATS

import attncc
from attncc.tools.cli import main

GRAPH, KERNEL = (FORMATS / "1/forward.mlir").read_bytes(), (FORMATS / "1/forward.cpu.attn").read_bytes()


def written_by(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def member(suffix):
    with zipfile.ZipFile(io.BytesIO(KERNEL)) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith(suffix)))


def bytecode(stream):
    with ir.Context():
        ir.Module.parse("module {}").operation.write_bytecode(stream)


FILES = {
    "an ONNX model": lambda: b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x0c\x12\x0amain_graph",
    "an ONNX model ": lambda: b"\x08\x0a:\xa0\x01" + bytes(160),
    "JSON": lambda: json.dumps({"nodes": [{"op": "sdpa"}]}, indent=1).encode(),
    "JSON ": lambda: b'[{"a": 1.5}]',
    "a safetensors file": lambda: (64).to_bytes(8, "little") + b'{"w": {"dtype": "F32"}}',
    "a Python pickle": lambda: pickle.dumps({"a": 1}),
    "a PyTorch checkpoint": lambda: written_by(lambda file: pytest.importorskip("torch").save({}, file)),
    "a NumPy .npy file": lambda: written_by(lambda file: np.save(file, np.ones(3))),
    "a NumPy .npz file": lambda: written_by(lambda file: np.savez(file, q=np.ones(3))),
    "a Python script": lambda: b'"""A graph."""\nimport attncc\n',
    "compressed with gzip": lambda: gzip.compress(GRAPH),
    "MLIR bytecode": lambda: written_by(bytecode),
    "MLIR of other dialects": lambda: b"module {\n  func.func @f() {\n    return\n  }\n}\n",
    "a module of IREE's": lambda: member(".vmfb"),
    "a program or a library": lambda: member(".so"),
    "a Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "a web page": lambda: b"\n<!DOCTYPE html>\n<html></html>",
    "empty": lambda: b"",
    "a saved graph": lambda: GRAPH,
    "a saved kernel": lambda: KERNEL,
}
# Each with the kinds that it does read.
COMMANDS = {
    "compile x.onnx": ("a saved graph",),
    "run x.attn": ("a saved kernel",),
    "opt x.onnx": ("a saved graph", "MLIR of other dialects", "empty"),
    "run g.mlir --input q=x.onnx": ("a NumPy .npy file", "a NumPy .npz file"),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_reader_names_the_kind(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content, named = FILES[kind](), f"it is {kind.strip()}"
    for name, data in {"x.onnx": content, "x.attn": content, "g.mlir": GRAPH}.items():
        Path(name).write_bytes(data)
    for load, own in ((attncc.Graph.load, "a saved graph"), (attncc.load, "a saved kernel")):
        if kind != own:
            with pytest.raises(attncc.FormatError, match=f"^x.onnx.*{named}") as refusal:
                load("x.onnx")
            assert "damaged" not in str(refusal.value)
    for command, own in COMMANDS.items():
        if kind not in own:
            done = CliRunner().invoke(main, command.split(), catch_exceptions=False)
            assert done.exit_code == 1 and named in done.stderr, (command, done.stderr)


def test_json_in_utf16_and_as_a_string(tmp_path):
    (tmp_path / "g.json").write_text('{"a": 1}', "utf-16")
    for read in (lambda: attncc.Graph.load(tmp_path / "g.json"), lambda: attncc.Graph.from_mlir('{"a": 1}')):
        with pytest.raises(attncc.FormatError, match="it is JSON"):
            read()
