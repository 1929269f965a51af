"""The paths that users give to `save` and `load`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attncc.errors import ArgumentError, ArgumentTypeError


def names_a_file(name: str) -> bool:
    """`Path` would drop the slash that makes "out/" a folder, and then write a file called out."""
    with suppress(UnicodeEncodeError):
        return os.path.basename(name) not in ("", ".", "..") and b"\0" not in os.fsencode(name)
    return False


@contextmanager
def user_file(path: object, use: str) -> Iterator[Path]:
    """Inside, the system's errors become refusals. `use` is "read" or "written"."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path was {path!r:.60}; it must be a string or a Path")
    if not names_a_file(name := os.fsdecode(path)):
        raise ArgumentError(f"path was {name!r}; it must be the name of a file")
    try:
        yield Path(name)
    except OSError as error:
        raise ArgumentError(f"{name} cannot be {use}: {error.strerror}") from error
