"""Inputs from .npy and .npz files, and outputs to them."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from attncc.core.dtypes import FLOATS, NUMPY
from attncc.core.errors import ArgumentError, ArgumentTypeError, Error, FormatError
from attncc.runtime.archive import DAMAGE, check_compression
from attncc.runtime.foreign_files import HEAD_BYTES, NPZ, ZIP, kind_of, kind_of_zip
from attncc.testing.scalar_ops import round_to

from .arguments import parse_pairs, write_file

MAX_UNPACKED_BYTES = 16 << 30  # of the arrays in one .npz file


def _foreign_kind(file: str) -> str | None:
    if not Path(file).is_file():  # a pipe cannot be read again
        return None
    with open(file, "rb") as stream:
        head = stream.read(HEAD_BYTES)
    return None if head.startswith((b"\x93NUMPY", b"PK")) else kind_of(head)


@contextmanager
def _reading(argument: str, file: str) -> Iterator[None]:
    try:
        with np.errstate(over="ignore"):  # in the size that a header claims
            yield
    except Error:
        raise
    except OSError as error:
        raise ArgumentError(f"{argument}: {file} cannot be read: {error.strerror or error}") from None
    except MemoryError as error:
        raise FormatError(f"{argument}: {file} is damaged or too large: {error}") from None
    except (*DAMAGE, SyntaxError, TokenError) as error:
        why = f"it is {kind}" if (kind := _foreign_kind(file)) else error
        raise FormatError(f"{argument}: {file} is not a .npy file of numbers, or a .npz of such: {why}") from None


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    check_compression(archive)
    if (kind := kind_of_zip(archive)) not in (NPZ, ZIP):
        raise FormatError(f"{archive.filename} is not a .npz file: it is {kind}")
    if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNPACKED_BYTES:
        raise FormatError(f"{archive.filename} unpacks to {size} bytes; the limit is {MAX_UNPACKED_BYTES >> 30} GiB")
    return {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}


def input_files(given: Iterable[str], names: Collection[str]) -> dict[str, str]:
    """The file of each input. A .npz file alone gives all the arrays that it holds."""
    pairs = []
    for argument in given:
        if argument.lower().endswith(".npz") and ("=" not in argument or Path(argument).exists()):
            with _reading("--input", argument), zipfile.ZipFile(argument) as archive:
                if not (members := _members(archive)):
                    raise ArgumentError(f"--input: {argument} holds no array; it must hold inputs, by their names")
                pairs += [(name, argument) for name in members]
        else:
            pairs += parse_pairs("--input", [argument], "NAME=FILE.npy or FILE.npz", names).items()
    found: dict[str, str] = {}
    for name, file in pairs:
        if found.setdefault(name, file) != file:
            raise ArgumentError(f"--input gives {name} twice, as {found[name]} and as {file}")
    return found


def _stored(name: str, file: str) -> NDArray[Any]:
    with open(file, "rb") as stream:  # given an open file, NumPy saves either kind under any name
        is_zip = stream.read(2) == b"PK"
    if not is_zip:
        # Mapped, so a header that promises more than the file holds is refused before anything is allocated.
        return np.lib.format.open_memmap(file, "r")
    with zipfile.ZipFile(file) as archive:
        members = _members(archive)
        if name not in members and len(members) != 1:
            raise ArgumentError(f"--input {name}: {file} holds {list(members)}; it must hold {name}, or one array")
        with archive.open(members[name] if name in members else members.popitem()[1]) as member:
            return np.lib.format.read_array(member)


def read_input(name: str, file: str, dtype: str) -> NDArray[Any]:
    """Reads an input and converts it to the graph's type, whatever the file's order, byte order and width."""
    with _reading(f"--input {name}", file):
        stored = _stored(name, file)
    wanted, kind = NUMPY[dtype], stored.dtype.kind
    # np.save keeps only the width of ml_dtypes' types. Two bytes can only be bf16.
    if kind == "V" and not stored.dtype.names and stored.itemsize == 2:
        stored, kind = np.array(stored).view(NUMPY["bf16"]), "f"
    if kind == "V" and stored.itemsize == 1 and dtype in FLOATS:
        if wanted.itemsize == 1:
            return np.array(stored).view(wanted)
        raise ArgumentTypeError(f"--input {name}: {file} does not say which fp8 type it holds; save it as float32")
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype in FLOATS and kind in "fiu":
            rounded = np.asarray(round_to(np.array(stored, np.float64), wanted))
            if lost := np.count_nonzero(np.isfinite(stored) & ~np.isfinite(rounded)):
                click.echo(f"warning: --input {name}: {lost} values in {file} overflow {dtype}", err=True)
            return rounded
        if dtype not in FLOATS and kind in ("iub" if dtype == "bool" else "iubf"):  # a float mask may be one to add
            if np.array_equal(converted := np.array(stored, wanted), stored):
                return converted
            raise ArgumentError(f"--input {name}: {file} holds values that do not fit in {dtype}")
    raise ArgumentTypeError(f"--input {name}: {file} has type {stored.dtype}, which does not convert to {dtype}")


def write_outputs(file: str, outputs: Mapping[str, NDArray[Any]]) -> None:
    """NumPy's files have no bf16 or fp8, so those are widened to f32, which is exact."""
    members = {}
    for name, x in outputs.items():
        np.save(stream := io.BytesIO(), x if x.dtype.isbuiltin == 1 else x.astype(np.float32))
        members[f"{name}.npy"] = stream.getvalue()
    write_file(file, members.popitem()[1] if file.lower().endswith(".npy") else members)
