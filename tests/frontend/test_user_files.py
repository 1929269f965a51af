"""Files as people save them give the clean result. Bad ones get one message, and at once."""

import codecs
import io
import json
import os
import struct
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from released_files import FORMATS

import attncc
from attncc.frontend import mlir_text, saved
from attncc.tools.cli import main
from attncc.tools.cli.tensor_files import read_input

GRAPH = (FORMATS / "1/forward.mlir").read_text()
KERNEL_FILE = FORMATS / "1/forward.cpu.attn"
KERNEL = KERNEL_FILE.read_bytes()
SCRIPT = """# größe
import attncc
graph = attncc.Graph("größe")
q = graph.tensor("q", (1, 1, 2, 8))
graph.output(graph.sdpa(q, q, q).o, "o")
"""
ENCODINGS = [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (b"", "utf-16-le"),
             (codecs.BOM_UTF16_BE, "utf-16-be"), (codecs.BOM_UTF32_LE, "utf-32-le")]  # fmt: skip
VALUES = np.arange(-6, 6).reshape(3, 4) / 4


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("g.mlir").write_text(GRAPH)


def output_of(arguments):
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def refusal_of(arguments):
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.output
    assert result.stderr.startswith("Error: ") and len(result.stderr) < 1500
    return result.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("mark", "encoding"), ENCODINGS)
def test_any_encoding_and_line_ending(mark, encoding, newline):
    for command, name, text in [
        ("compile --emit graph", "G.PY", SCRIPT),
        ("compile --emit graph", "G.MLIR", "// größe\n" + GRAPH.replace("forward", "größe")),
        ("opt --split-input-file", "two.mlir", f"{GRAPH}// -----\n{GRAPH}"),
    ]:
        Path(name).write_bytes(text.encode())
        clean = output_of(f"{command} {name}")
        Path(name).write_bytes(mark + text.replace("\n", newline).encode(encoding))
        assert output_of(f"{command} {name}") == clean


def test_a_script_may_declare_its_encoding():
    Path("g.py").write_bytes(f"# coding: latin-1\n{SCRIPT}".encode("latin-1"))
    assert '"gr\\C3\\B6\\C3\\9Fe"' in output_of("compile g.py --emit graph")


@pytest.mark.parametrize("target", ["CUDA:SM_90A", "cuda:sm_90", "sm_90", "SM90"])
def test_spellings_of_a_target(target):
    assert attncc.compile(attncc.Graph.from_mlir(GRAPH), target, lazy=True).target == "cuda:sm_90a"
    assert "attn.sdpa" in output_of(f"compile g.mlir --target {target} --emit GRAPH")


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("stored", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", np.longdouble, ml_dtypes.bfloat16])
def test_floats_in_any_order_and_type(save, order, stored):
    save("x", VALUES.astype(stored, order=order))
    for dtype in ("f64", "f32", "f16", "bf16", "f8e4m3"):
        found = read_input("x", "x.npy" if save is np.save else "x.npz", dtype)
        assert attncc.core.dtypes.FROM_NUMPY[found.dtype] == dtype and np.array_equal(found, VALUES)


def test_values_that_overflow_the_type_are_reported(capsys):
    np.save("x", [1e5, -np.inf, 3, -1e30])
    assert read_input("x", "x.npy", "f16").tolist() == [np.inf, -np.inf, 3, -np.inf]
    assert capsys.readouterr().err == "warning: --input x: 2 values in x.npy overflow f16\n"


def test_arrays_under_any_name():
    for save, name in [(np.savez, "x.npy"), (np.savez, "x"), (np.save, "x.npz")]:
        with open(name, "wb") as file:
            save(file, VALUES)
        assert np.array_equal(read_input("x", name, "f32"), VALUES)


@pytest.mark.parametrize("stored", ["<i8", ">i8", ">i4", "u1", ">f8"])
def test_lengths_in_any_type(stored):
    np.save("x", np.array([0, 200], stored))
    assert (found := read_input("x", "x.npy", "i32")).tolist() == [0, 200] and found.dtype == np.int32


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        (np.array([1.5]), "i32", "do not fit in i32"),
        (np.array([np.nan]), "i64", "do not fit in i64"),
        (np.array([2]), "bool", "do not fit in bool"),
        (np.zeros(2), "bool", "does not convert to bool"),
        (np.ones(2, complex), "f32", "does not convert to f32"),
        (np.array(["1"]), "f32", "does not convert to f32"),
        (np.ones(2, ml_dtypes.float8_e4m3fn), "f32", "which fp8 type"),
    ],
)
def test_values_that_do_not_convert(values, dtype, message):
    np.save("x", values)
    with pytest.raises(attncc.Error, match=message):
        read_input("x", "x.npy", dtype)


def test_one_npz_file_gives_the_inputs():
    released = np.load(FORMATS / "1/forward.npz")
    inputs = {name: released[f"in.{name}"] for name in "qkv"}
    for name, x in inputs.items():
        np.save(name, x)
    np.savez("ALL.npz", **{name: np.asfortranarray(x.astype(">f8")) for name, x in inputs.items()})
    Path("k.attn").write_bytes(KERNEL)
    output_of("run k.attn --input q=q.npy k=k.npy v=v.npy --output a.npz")
    output_of("run k.attn --input ALL.npz --output b.npz")
    assert Path("a.npz").read_bytes() == Path("b.npz").read_bytes()
    assert "gives q twice" in refusal_of("run k.attn --input ALL.npz q=q.npy")


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def declaring(data, size):
    """The zip file, with another size for its last member."""
    at = data.rindex(b"PK\1\2") + 24
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


def kernel_files():
    with zipfile.ZipFile(io.BytesIO(KERNEL)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def npy(shape):
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return stream.getvalue()


BAD_KERNELS = {
    "is not a kernel": lambda: b"",
    "is damaged": lambda: KERNEL[: len(KERNEL) // 2],
    "no item named 'manifest.json'": lambda: zipped({"graph.mlir": GRAPH}),
    "no item named 'graph.mlir'": lambda: zipped(
        {name: x for name, x in kernel_files().items() if "graph" not in name}
    ),
    "graph.mlir does not match": lambda: zipped(kernel_files() | {"graph.mlir": GRAPH.replace("3.0", "4.0")}),
    "newer attncc": lambda: zipped({"manifest.json": json.dumps({"format_version": 99})}),
    "the limits are 1 GiB": lambda: declaring(zipped(kernel_files() | {"bomb": bytes(1 << 20)}), 2**32 - 2),
    "Bad CRC": lambda: declaring(zipped({"manifest.json": bytes(1 << 24)}), 10),
    "stored or deflated": lambda: declaring(zipped({"manifest.json": bytes(1 << 20)}, zipfile.ZIP_BZIP2), 10),
}


@pytest.mark.parametrize("message", BAD_KERNELS)
@pytest.mark.parametrize("command", ["run", "compile --emit graph"])
def test_bad_kernels(command, message):
    Path("bad.attn").write_bytes(BAD_KERNELS[message]())
    assert "bad.attn" in (found := refusal_of(f"{command} bad.attn")) and message in found


def test_a_huge_file_is_not_read():
    for name in ("huge.attn", "huge.mlir"):
        with open(name, "wb") as file:
            file.truncate(8 << 30)
    assert "at most 1 GiB" in refusal_of("run huge.attn")
    assert all("longer than" in refusal_of(f"{command} huge.mlir") for command in ("run", "opt"))


def test_a_pipe_is_not_waited_for():
    os.mkfifo("pipe.attn")
    assert "not a regular file" in refusal_of("run pipe.attn")


NAME, TANH = '"forward"', "%9 = math.tanh %8 : f64"
BAD_GRAPHS = {
    "two tensors have the uid 1": lambda: GRAPH.replace("uid = 2", "uid = 1"),
    "two tensors have the name 'q'": lambda: GRAPH.replace('"k"', '"q"'),
    "format version 99.*upgrade": lambda: GRAPH.replace("version = 1", "version = 99").replace("math.", "novel."),
    r"bad.mlir:\d+:\d+: ": lambda: GRAPH[: len(GRAPH) // 2],
    "nest more than 64 deep at line 22": lambda: GRAPH.replace(NAME, "[" * 10**6),
    "affine": lambda: GRAPH.replace(TANH, f"%9 = affine.load %8[{'-' * 10**6}1]"),
    r"line 22 has '<\(d\)": lambda: GRAPH.replace(NAME, f"affine_map<(d) -> ({'-' * 10**6}d)>"),
    r"line 22 has '<\(e\)": lambda: GRAPH.replace(NAME, "[affine_set<(e):(e>=0,e>=0)>," * 10**4),
    r"line 1 has '<loc": lambda: '#a = loc(fused<loc(#b)>["x"])\n' + GRAPH,
    "it may have up to 10000": lambda: GRAPH.replace(
        TANH, "".join(f"%x{n} = math.tanh %8 : f64\n" for n in range(10_001)) + TANH
    ),
    "tensors and nodes": lambda: GRAPH.replace(
        '"attn.output"', '"attn.output"() : () -> ()\n' * 4096 + '"attn.output"', 1
    ),
    "NUL": lambda: GRAPH.replace('"q"', '"q\\00"'),
    "not in UTF-8": lambda: GRAPH.replace("forward", "größe").encode("latin-1"),
    "it is a saved kernel": lambda: KERNEL,
}


@pytest.mark.parametrize("message", BAD_GRAPHS)
def test_bad_graphs(message):
    content = BAD_GRAPHS[message]()
    Path("bad.mlir").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(attncc.FormatError, match=f"^bad.mlir: .*{message}"):
        attncc.Graph.load("bad.mlir")
    refusal_of("compile bad.mlir")
    assert not Path("bad.attn").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("func.func @f(", "bad.mlir:1:13: "), ('"x.y"() {a = ' + "[" * 10**6, "nest more than"), ("\0\1\2", "not text")],
    ids=["cut", "deep", "binary"],
)
def test_opt_names_the_file(text, message):
    Path("bad.mlir").write_text(text)
    assert "bad.mlir" in (found := refusal_of("opt bad.mlir")) and message in found


BAD_INPUTS = {
    "short.npy": (lambda: npy((1, 2, 80, 16)), "is not a .npy file"),
    "huge.npy": (lambda: npy((2**40, 2**40)), "is not a .npy file"),
    "empty.npy": (lambda: b"", "is not a .npy file"),
    "short.npz": (lambda: zipped({"q.npy": npy((1, 2, 80, 16))}), "is not a .npy file"),
    "huge.npz": (lambda: zipped({"q.npy": npy((2**24, 2**24))}), "huge.npz"),
    "cut.npz": (lambda: zipped({"q.npy": npy((0,))})[:-9], "is not a .npy file"),
    "others.npz": (lambda: zipped({"a.npy": b"", "b.npy": b""}), "it must hold q, or one array"),
    "lzma.npz": (lambda: zipped({"q.npy": npy((0,))}, zipfile.ZIP_LZMA), "stored or deflated"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_inputs(name):
    Path(name).write_bytes(BAD_INPUTS[name][0]())
    assert BAD_INPUTS[name][1] in refusal_of(f"run g.mlir --input q={name}")


@pytest.mark.parametrize("path", ["", ".", "/", "new/", "a\0b", "\ud800"], ids=ascii)
def test_a_path_that_names_no_file(path):
    for use in (attncc.Graph.load, attncc.Graph.load("g.mlir").save, attncc.load, attncc.load(KERNEL_FILE).save):
        with pytest.raises(attncc.ArgumentError, match="must be the name of a file"):
            use(path)
    for arguments in (["compile", "g.mlir", "-o", path], ["compile", path]):
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).stderr.startswith("Error: ")
    assert [x.name for x in Path().iterdir()] == ["g.mlir"]


def test_what_could_not_be_loaded_is_not_built_or_saved(monkeypatch):
    g = attncc.Graph.from_mlir(GRAPH)
    monkeypatch.setattr(saved, "MAX_PARTS", 7)
    with pytest.raises(attncc.ArgumentError, match="up to 7 tensors and nodes"):
        g.tensor("more", (1,))
    assert g.to_mlir() == GRAPH
    monkeypatch.setattr(mlir_text, "MAX_BYTES", 1000)
    with pytest.raises(attncc.FormatError, match="may have up to 1000"):
        g.save("g.mlir")
    assert Path("g.mlir").read_text() == GRAPH


def test_a_chain_of_nodes_that_is_too_deep():
    g = attncc.Graph()
    x = g.tensor("x", (2, 3))
    for _ in range(300):
        x = g.transpose(x)
    g.output(x, "o")
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(250)
    try:
        with pytest.raises(attncc.ArgumentError, match="nest deeper"):
            attncc.compile(g)
    finally:
        sys.setrecursionlimit(limit)
