"""Zip files with checksums, which are verified first: a damaged vmfb can crash the process that loads it."""

from __future__ import annotations

import hashlib
import io
import json
import os
import secrets
import shutil
import struct
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from attncc.core.errors import FormatError

from .binary import Binary
from .foreign_files import HEAD_BYTES, kind_of, kind_of_zip
from .json_fields import from_json
from .plan import Plan

FORMAT_VERSION = 3  # a superset of the earlier ones, whose readers would not check gaps or descales by head
MANIFEST, GRAPH = "manifest.json", "graph.mlir"
MAX_BYTES = 1 << 30  # unpacked
_MAX_MANIFEST_BYTES = 16 << 20
TEMPORARY_SUFFIX = ".attncc-draft"
# What zipfile and json raise on damaged input, and what indexing does if the JSON has another form.
DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, LookupError, ValueError, RuntimeError,
          TypeError, AttributeError, OverflowError)  # fmt: skip


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum_of(manifest: Mapping[str, Any]) -> str:
    return _checksum(json.dumps({key: x for key, x in manifest.items() if key != "checksum"}, sort_keys=True).encode())


def _zipped(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)  # without a date: the same kernel gives the same file
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_STORED if name.endswith(".npy") else zipfile.ZIP_DEFLATED)
    return stream.getvalue()


def write_atomically(path: Path, data: bytes | Mapping[str, bytes]) -> None:
    """Writes bytes, or a zip of files. A reader sees the old file or the new one, never a part."""
    content = data if isinstance(data, bytes) else _zipped(data)
    if path.exists() and not path.is_file():  # /dev/null or a pipe must not be replaced
        path.write_bytes(content)
        return
    final = Path(os.path.realpath(path))
    temporary = final.with_name(f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("xb") as file:
            if final.exists():
                shutil.copymode(final, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
        os.replace(temporary, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def pack_archive(name: object, description: Mapping[str, Any], files: Mapping[str, bytes]) -> bytes:
    """`name` is for messages."""
    if (size := sum(map(len, files.values()))) > MAX_BYTES - _MAX_MANIFEST_BYTES:
        raise FormatError(f"{name} would hold {size} bytes with its captured arrays; a kernel file holds at most 1 GiB")
    checksums = {member: _checksum(content) for member, content in files.items()}
    manifest = {"format_version": FORMAT_VERSION, **description, "files": checksums}
    manifest["checksum"] = _checksum_of(manifest)
    return _zipped({MANIFEST: json.dumps(manifest, indent=1).encode(), **files})


def write_archive(path: Path, description: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    write_atomically(path, pack_archive(path, description, files))


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    if path.exists() and not path.is_file():  # a zip is read from its end, which a device or a pipe may not have
        raise FormatError(f"{path} is not a regular file, so it is not a kernel saved by attncc")
    with path.open("rb") as file:
        return unpack_archive(path, file)


def unpack_archive(name: object, file: BinaryIO) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and the files that it lists, all verified."""
    head = file.read(HEAD_BYTES)
    if not head.startswith(b"PK") and (kind := kind_of(head)):
        raise FormatError(f"{name} is not a kernel saved by attncc: it is {kind}")
    if (size := file.seek(0, os.SEEK_END)) > 2 * MAX_BYTES:
        raise FormatError(f"{name} has {size} bytes; a kernel file holds at most 1 GiB")
    try:
        with zipfile.ZipFile(file) as archive:
            if {MANIFEST, GRAPH}.isdisjoint(archive.namelist()):
                raise FormatError(f"{name} is not a kernel saved by attncc: it is {kind_of_zip(archive)}")
            return _read(name, archive)
    except FormatError:
        raise
    except DAMAGE as error:
        raise FormatError(f"{name} is damaged, or is not a kernel saved by attncc: {error}") from None


def check_compression(archive: zipfile.ZipFile) -> None:
    """With any other method, zipfile unpacks all that it reads at once, however large that becomes."""
    for entry in archive.infolist():
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile(f"{entry.filename!r:.60} must be stored or deflated, and is neither")


def _read(path: object, archive: zipfile.ZipFile) -> tuple[dict[str, Any], dict[str, bytes]]:
    def content(name: str) -> bytes:
        with archive.open(name) as member:  # a bounded read never unpacks more than the entry declares
            return member.read(archive.getinfo(name).file_size)

    check_compression(archive)
    size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_BYTES or archive.getinfo(MANIFEST).file_size > _MAX_MANIFEST_BYTES:
        raise FormatError(f"{path} unpacks to {size} bytes; the limits are 1 GiB in all and 16 MiB for the manifest")
    manifest = json.loads(content(MANIFEST))
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        advice = "; a newer attncc is needed" if type(version) is int and version > FORMAT_VERSION else ""
        raise FormatError(f"{path} has format_version {version!r}, and this attncc reads 1 to {FORMAT_VERSION}{advice}")
    if manifest.get("checksum") != _checksum_of(manifest):
        raise FormatError(f"{path} is damaged: {MANIFEST} does not match its checksum")
    files = {name: content(name) for name in manifest["files"]}
    for name, checksum in manifest["files"].items():
        if _checksum(files[name]) != checksum:
            raise FormatError(f"{path} is damaged: {name} does not match its checksum")
    return manifest, files


def pack_binary(binary: Binary, folder: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """A binary's manifest entry, and its files."""
    files = {f"{folder}/{name}": content for name, content in {"module.vmfb": binary.vmfb, **binary.code}.items()}
    return {"folder": folder, "code": list(binary.code), "plan": asdict(binary.plan)}, files


def unpack_binary(entry: Mapping[str, Any], files: Mapping[str, bytes]) -> Binary:
    code = {name: files[f"{entry['folder']}/{name}"] for name in entry["code"]}
    return Binary.of(from_json(Plan, entry["plan"]), files[f"{entry['folder']}/module.vmfb"], code)
