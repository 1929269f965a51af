"""Recognises file formats, so that a failed load can say what kind of file it was given."""

from __future__ import annotations

import io
import re
import zipfile
from contextlib import suppress

HEAD_BYTES = 4096

_COMMENTS = rb"(?:\s|//[^\n]*+)*+"
_KERNEL = "a saved kernel, which attncc.load opens and a command takes as FILE.attn"
GRAPH = "a saved graph, which Graph.load opens and a command takes as FILE.mlir"
OTHER_MLIR, NPZ, ZIP = "MLIR of other dialects", "a NumPy .npz file", "a zip file"
# By how the file starts. The first that matches counts.
_STARTS = {
    rb"\s*\Z": "empty",
    rb"\x93NUMPY": "a NumPy .npy file",
    rb"ML\xefR": "MLIR bytecode",
    rb"\x7fELF": "a program or a library (ELF)",
    rb"\x03\x02\x23\x07": "a SPIR-V shader",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\x89HDF": "an HDF5 file",
    rb"GGUF": "a GGUF model",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb'.{4}\0{4}\{"': "a safetensors file",
    # ONNX has no magic number. A ModelProto starts with its field 1, ir_version, and one of fields 2 to 8 follows.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model (the manual's page on porting covers ONNX)",
    rb"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
    rb"(?i:\s*<(?:!doctype )?html)": "a web page",
    rb'\s*(?:\{\s*["}]|\[\s*["{\d\]])': "JSON",
    _COMMENTS + rb"\.version \d": "PTX",
    rb"(?:.*\n)?module attributes \{attn\.format_version": GRAPH,
    rb"(?:.*\n)?(?:import \w|from [\w.]+ import )": "a Python script, which a command takes as FILE.py",
    rb"(?:.*\n)? *(?:func|util)\.func ": OTHER_MLIR,
    rb"#loc\d* = loc\(": GRAPH,  # a large graph's locations fill the whole head
}
# By the name of a member.
_ZIPS = {
    r"graph\.mlir": _KERNEL,
    r"module\.fb": "a module of IREE's (.vmfb)",
    r".*/(?:data\.pkl|archive_format)": "a PyTorch checkpoint or program",
    r".*\.npy": NPZ,
}


def kind_of(head: bytes) -> str | None:
    """As in "it is ...", from the first bytes of a file. The kind of a zip file needs all of its bytes."""
    if head.startswith(b"PK\3\4"):
        with suppress(Exception), zipfile.ZipFile(io.BytesIO(head)) as archive:
            return kind_of_zip(archive)
        return ZIP
    start = head[:HEAD_BYTES].removeprefix(b"\xef\xbb\xbf")
    return next((kind for pattern, kind in _STARTS.items() if re.match(pattern, start, re.DOTALL)), None)


def kind_of_zip(archive: zipfile.ZipFile) -> str:
    names = archive.namelist()
    found = (kind for pattern, kind in _ZIPS.items() if any(re.fullmatch(pattern, name) for name in names))
    return next(found, ZIP)
