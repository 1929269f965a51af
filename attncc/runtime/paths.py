"""Checks the paths given to `save` and `load`, and strips the user's folders from saved source locations."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attncc.core.errors import ArgumentError, ArgumentTypeError

# MLIR prints a quote inside a string as \22, and a backslash as two. Every string matches, so quotes stay in pairs.
_STRING = re.compile(r'"[^"]*"(?P<position>:\d)?')


def without_folders(mlir: str) -> str:
    """Text that MLIR has printed, with only the name of the file left in each source location."""

    def shortened(string: re.Match[str]) -> str:
        if not string["position"]:
            return string[0]
        return '"' + re.split(r"/|\\\\", string[0][1:])[-1]

    return _STRING.sub(shortened, mlir)


def names_a_file(name: str) -> bool:
    """`Path` would drop the slash that makes "out/" a folder, and then write a file called out."""
    with suppress(UnicodeEncodeError):
        return os.path.basename(name) not in ("", ".", "..") and b"\0" not in os.fsencode(name)
    return False


@contextmanager
def user_file(path: object, use: str) -> Iterator[Path]:
    """Inside, an OSError becomes an ArgumentError. `use` is "read" or "written"."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path was {path!r:.60}; it must be a string or a Path")
    if not names_a_file(name := os.fsdecode(path)):
        raise ArgumentError(f"path was {name!r}; it must be the name of a file")
    try:
        yield Path(name)
    except OSError as error:
        raise ArgumentError(f"{name} cannot be {use}: {error.strerror}") from error
