"""A seeded fuzzer of our readers. What they are given is refused with an `attncc.Error`, or it loads and compiles.

    python tests/support/reader_fuzz.py graph|kernel|manifest|array FIRST COUNT

A case is a function of its number alone. Cases run in a child, so that a crash or a hang is reported like any fault.
"""

import copy
import io
import json
import multiprocessing
import random
import re
import sys
import tempfile
import traceback
import zipfile
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
from released_files import FORMATS

import attncc
from attncc.dialects.graph import SCALAR_OPS
from attncc.runtime import archive
from attncc.tools.cli.tensor_files import read_input

SECONDS = 300  # of one case, on a busy machine
TARGETS = ("cpu", "cpu", "cuda:sm_90a", "cuda:sm_80", "rocm:gfx942", "vulkan:generic")
GRAPHS = [
    attncc.Graph.load(path).to_mlir(locations=x) for path in sorted(FORMATS.glob("*/*.mlir")) for x in (False, True)
]
KERNELS = sorted(FORMATS.glob("*/forward.*.attn"))

TOKEN = re.compile(r'"[^"\n]*"|%\w+(?:#\d+)?|-?\d+\.\d+(?:e[+-]\d+)?|0x\w+|-?\d+|[a-zA-Z_][\w.]*|\s+|.')
ELEMENTS = ["f64", "f32", "f16", "bf16", "f8E4M3FN", "f8E5M2", "i64", "i32", "i8", "i1", "i16", "index", "f80", "ui8"]
INTEGERS = [0, 1, -1, 2, 3, 7, 64, 513, 1024, 1025, 2**16, 2**30, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63), 10**30]
FLOATS = ["0.0", "-0.0", "1.0", "-1.0", "1.0e-320", "1.0e+39", "1.0e+308", "0x7FF0000000000000", "0x7FF8000000000000"]
WORDS = ['""', '"B"', '"S"', '"B - 1"', '"a\\0Ab"', "true", "false", "unit", "[]", "{}", "dense<1>", "@a", "none"]
ATTRIBUTES = [
    "causal = true", "deterministic = true", "by_value = true", "alibi = true", "aligned = true", "uid = 1", "left = 0",
    "right = 3", "softcap = 2.0", "scale = 0.0", "dropout = 0.5", "seed = 1", 'align = "bottom_right"',
    'implementation = "composite"', 'compute_dtype = "f64"', 'mma_dtype = "f16"', 'mma_dtype = "tf32"',
    "strides = [0, 0, 0, 0]", 'strides = ["B", -1, 3, "B"]', "bounds = {B = [0, 0]}", "bounds = {S = [2, 1]}",
]  # fmt: skip
VALUES = [None, True, -1, 0, 2**70, 1.5, "", "x", "cpu", "../x", [], [[]], [None], {}, {"x": 1}]


def kind_of(token):
    return re.sub(r"[a-z_]+$|\d+", "", token) if token[0] in "%" or "." in token[1:-1] else token[0] == '"'


def another(rng, token, tokens):
    """Mostly a token that could stand there, so that many cases get past the parser."""
    if re.fullmatch(r"-?\d+", token):
        return str(rng.choice(INTEGERS))
    if re.match(r"-?\d+\.|0x", token):
        return rng.choice(FLOATS)
    if token.startswith(("arith.", "math.")):
        return rng.choice(sorted(SCALAR_OPS))
    return rng.choice([x for x in tokens if kind_of(x) == kind_of(token) and len(x) > 1] + WORDS)


def edited_graph(rng):
    text = rng.choice(GRAPHS)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        tokens, lines = TOKEN.findall(text) or [" "], text.splitlines(keepends=True) or [""]
        at = rng.choice([n for n, x in enumerate(tokens) if len(x.strip()) > 1 or x.isdigit()] or [0])
        first, second, place = rng.randrange(len(lines)), rng.randrange(len(lines)), rng.randrange(len(text) + 1)
        match rng.randrange(12):
            case 0 | 1 | 2:
                text = "".join([*tokens[:at], another(rng, tokens[at], tokens), *tokens[at + 1 :]])
            case 3:  # a size, wherever it is written
                size = rng.choice(["2", "4", "5", "6", "8", "12", "16", "80"])
                text = re.sub(rf"(?<=[<x\[ ]){size}(?=[x,\]])", str(rng.choice(INTEGERS)), text)
            case 4:  # a type, in tensors or everywhere
                text = re.sub(rng.choice(["(?<=x)", ""]) + rng.choice(ELEMENTS[:10]), rng.choice(ELEMENTS), text)
            case 5:
                lines[first] = re.sub(r"\) \{(?=\w)", f") {{{rng.choice(ATTRIBUTES)}, ", lines[first])
                text = "".join(lines)
            case 6:
                found = rng.choice([*re.finditer(r"\w+ = (\[[^]]*\]|[^,}\n]*), ", text), None])
                text = text[: found.start()] + text[found.end() :] if found else text
            case 7:
                text = "".join(lines[:first] + lines[first + 1 :])
            case 8:
                lines.insert(second, lines.pop(first) if rng.random() < 0.7 else lines[first])
                text = "".join(lines)
            case 9:
                text = text[:place] + rng.choice(["", text[rng.randrange(len(text) + 1) :]])
            case 10:
                text = text[:place] + chr(rng.randrange(300)) + text[place + rng.randrange(2) :]
            case 11:
                piece = rng.choice([*"[({<-", "tuple<", "loc(", "{a = ", '"attn.graph"() ({', "() -> (", "[>"])
                text = "".join([*tokens[:at], piece * rng.choice([2, 50, 30_000]), *tokens[at:]])
    return text


def damaged(rng, data):
    for _ in range(rng.choice([1, 1, 2, 8])):
        headers = [found.start() for found in re.finditer(b"PK[\1-\6]|NUMPY", data)] or [0]
        at = rng.choice([rng.randrange(len(data) + 1), rng.choice(headers) + rng.randrange(70)])
        length = rng.choice([1, 1, 2, 4, 100])
        new = rng.choice([rng.randbytes(length), bytes(length), b"\xff" * length, b"9" * length, b""])
        data = data[:at] if rng.random() < 0.05 else data[:at] + new + data[at + rng.choice([0, length, length]) :]
    return data


def edited_json(rng, value):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(VALUES)
    value, key = copy.copy(value), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = edited_json(rng, value[key])
    return value


@cache
def compile_once(text, target):
    attncc.compile(attncc.Graph.from_mlir(text), target)


def graph_case(rng, path):
    path.write_text(edited_graph(rng))
    graph = attncc.Graph.load(path)
    text = graph.to_mlir(locations=False)
    assert attncc.Graph.from_mlir(text).to_mlir(locations=False) == text
    repr((graph.nodes, graph.tensors))
    if text in GRAPHS:
        return "unchanged"
    try:
        compile_once(text, random.Random(text).choice(TARGETS))
    except attncc.CompileError as error:
        raise AssertionError("we gave IREE something that it could not compile") from error
    except attncc.Error:
        return "loaded, then refused"
    return "compiled"


def kernel_case(rng, path):
    original = rng.choice(KERNELS)
    path.write_bytes(damaged(rng, original.read_bytes()))
    attncc.load(path).save(again := path.with_suffix(".again"))
    assert again.read_bytes() == saved_again(original, path.parent)
    return "unchanged"


@cache
def saved_again(original, folder):
    attncc.load(original).save(folder / "original")
    return (folder / "original").read_bytes()


def manifest_case(rng, path):
    """With its checksums made right. Such a file is another program, so it is loaded but not run."""
    manifest, files = archive.read_archive(rng.choice(KERNELS))
    key = rng.choice([key for key in manifest if key not in ("checksum", "files")])
    manifest[key] = edited_json(rng, manifest[key])
    manifest["checksum"] = archive._checksum_of(manifest)
    archive.write_atomically(path, {archive.MANIFEST: json.dumps(manifest).encode(), **files})
    repr(attncc.load(path))
    return "loaded"


def array_case(rng, path):
    save, x = rng.choice([np.save, np.savez, np.savez_compressed]), np.arange(24).reshape(2, 3, 4)
    save(stream := io.BytesIO(), x.astype(rng.choice(["<f4", ">f8", "<i8", "?"])))
    path = path.with_suffix(".npy" if save is np.save else ".npz")
    path.write_bytes(damaged(rng, stream.getvalue()))
    found = read_input("x", str(path), rng.choice(["f32", "bf16", "i32", "bool"]))
    assert not zipfile.is_zipfile(path) or found.shape == x.shape
    return "loaded"


CASES = {"graph": graph_case, "kernel": kernel_case, "manifest": manifest_case, "array": array_case}


def _work(reader, numbers, folder, pipe):
    for number in numbers:
        try:
            pipe.send(CASES[reader](random.Random(f"{reader} {number}"), Path(folder, "case")))
        except attncc.Error:
            pipe.send("refused")
        except Exception:
            pipe.send(f"FAULT {traceback.format_exc(limit=-4)}")


def run(reader, numbers):
    """How many cases ended each way, and the faults by case."""
    outcomes, faults, numbers, context = Counter(), {}, list(numbers), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        while (done := outcomes.total()) < len(numbers):
            results, pipe = context.Pipe(duplex=False)
            child = context.Process(target=_work, args=(reader, numbers[done:], folder, pipe))
            child.start()
            pipe.close()
            for number in numbers[done:]:
                try:
                    outcome = results.recv() if results.poll(SECONDS) else "ENDED by a hang"
                except EOFError:
                    outcome = "ENDED by a crash"
                if outcome.startswith(("FAULT", "ENDED")):
                    faults[number] = outcome
                outcomes["fault" if number in faults else outcome] += 1
                if outcome.startswith("ENDED"):
                    break
            child.kill()
            child.join()
    return outcomes, faults


if __name__ == "__main__":
    reader, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    outcomes, faults = run(reader, range(first, first + count))
    print(*(f"{reader} {number}: {fault}\n" for number, fault in faults.items()), dict(outcomes))
    sys.exit(bool(faults))
