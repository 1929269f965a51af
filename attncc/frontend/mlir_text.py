"""Checks on text before it is parsed. MLIR's parser recurses, and a stack overflow kills the process."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from attncc.core.errors import FormatError
from attncc.runtime.foreign_files import GRAPH, HEAD_BYTES, kind_of

MAX_BYTES = 16 * 2**20
MAX_NESTING = 64

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = r"//[^\r\n]*+"
_BRACKET = re.compile(rf"{_STRING}|{_COMMENT}|->|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])")
_CONTROL = re.compile(r"[\0-\x08]")
_ESCAPE = re.compile(rb"\\(?:([0-9a-fA-F]{2})|.)")

# Aliases, affine maps and the syntax of other dialects can all hide depth, and a saved graph needs none of them.
_HARMLESS = rf"{_COMMENT}|loc\(#\w++\)|#\w++(?=\s*+=)|#arith\.|%[\w$.-]++(?:#\d++)?|<[\w?\s,]*+>|<(?={{)|\d[\w.]*+"
_TOKEN = re.compile(
    rf'{_HARMLESS}|"(?P<quoted>\w++\.[\w.]++)"(?=\s*+\()|{_STRING}|(?P<alias>[#!][\w$.-]++)|(?P<word>\w[\w$.]*+)|(?P<angle><)'
)
_DIALECTS = ("attn", "arith", "math", "builtin")


def read_text(stream: BinaryIO) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line endings."""
    data = stream.read(MAX_BYTES + 1)
    with naming_foreign(data, "MLIR text"):
        if len(data) > MAX_BYTES:
            raise FormatError(f"it is longer than {MAX_BYTES} bytes")
        try:
            text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise FormatError(f"it is damaged, or not text: line {line} is not in UTF-8 or UTF-16") from None
        if _CONTROL.search(text, 0, HEAD_BYTES):
            raise FormatError("it is damaged: it is not text")
    return text


@contextmanager
def naming_foreign(content: bytes | str, wanted: str) -> Iterator[None]:
    """If `content` is refused inside, and is of a known kind, then the refusal names that kind instead."""
    try:
        yield
    except FormatError:
        head = content if isinstance(content, bytes) else content[:HEAD_BYTES].encode(errors="replace")
        if (kind := kind_of(head)) not in (None, GRAPH):
            raise FormatError(f"it is not {wanted}: it is {kind}") from None
        raise


def _at(token: re.Match[str]) -> str:
    return f"line {token.string.count(chr(10), 0, token.start()) + 1}"


def check_text(text: str) -> None:
    """Limits the size, encoding and nesting of IR at any level."""
    if len(text) > MAX_BYTES:
        raise FormatError(f"it is longer than {MAX_BYTES} bytes")
    if re.search("[\0\ud800-\udfff]", text):
        raise FormatError("it is damaged: it is not text")
    depth = 0
    for token in _BRACKET.finditer(text):
        depth = max(0, depth + (token.lastgroup == "open") - (token.lastgroup == "close"))
        if depth > MAX_NESTING:
            raise FormatError(f"its brackets nest more than {MAX_NESTING} deep at {_at(token)}")
        if token[0].startswith('"') and "\\" in token[0]:
            try:  # the bindings cannot hand over a string whose escaped bytes are not UTF-8
                _ESCAPE.sub(lambda byte: bytes.fromhex((byte[1] or b"20").decode()), token[0].encode()).decode()
            except UnicodeDecodeError:
                raise FormatError(f"it is damaged: the string at {_at(token)} is not UTF-8") from None


def check_vocabulary(text: str) -> None:
    """Refuses syntax and dialects that a saved graph never has."""
    for token in _TOKEN.finditer(text):
        if token.lastgroup == "alias":
            raise FormatError(f"{_at(token)} uses the alias {token[0]:.40}; only locations may have one, as loc(#name)")
        dialect, dot, _ = (token["word"] or token["quoted"] or "").partition(".")
        if token.lastgroup == "angle" or (dot and dialect not in _DIALECTS):
            found = text[token.start() : token.start() + 30]
            raise FormatError(f"it is damaged, or is not a graph as saved: {_at(token)} has {found!r}")


def naming(file: object, message: object) -> str:
    """Puts the file's name into a diagnostic, where MLIR writes "-"."""
    return re.sub(r"(?<!\S)-(?=:\d+:\d+: )", lambda _: str(file), str(message))
