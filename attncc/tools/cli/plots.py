"""`--plot`, for the commands that have it."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import Any

from attncc.core.errors import ArgumentError, Error

from .arguments import check_destination, write_file

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(file: str, sources: Iterable[str]) -> None:
    """Refuses a bad `--plot` up front, before any work is done."""
    if Path(file).suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"--plot was {file!r}; it must end in one of {', '.join(_SUFFIXES)}")
    check_destination("--plot", file, sources)
    if find_spec("matplotlib") is None:
        raise Error("--plot draws with matplotlib, which is not installed; run: pip install matplotlib")


def write_plot(file: str, figure: Any) -> None:
    figure.savefig(image := BytesIO(), format=Path(file).suffix[1:].lower())
    write_file(file, image.getvalue())
