"""The compile cache, in memory and on disk. A disk error costs a compile and nothing else.

It also stores each graph's metadata as JSON (signature and variants), so that a cache hit needs no pass.
"""

from __future__ import annotations

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from attncc.core.errors import FormatError

from .archive import TEMPORARY_SUFFIX, pack_binary, read_archive, unpack_binary, write_archive
from .binary import Binary
from .process import process_lock

MAX_DISK_BYTES = 1 << 30
MAX_IN_MEMORY = 256
_LOCK_SECONDS = 120  # after this, the lock's holder is assumed to be stuck
_TEMPORARY_SECONDS = 3600  # after this, a temporary file's writer is assumed to be dead
_VARIANT, _METADATA = ".variant", ".attncc-note"
_memory: OrderedDict[str, Binary] = OrderedDict()


def directory() -> Path:
    if given := os.environ.get("ATTNCC_CACHE_DIR"):
        return Path(os.path.expanduser(given))
    import platformdirs

    return platformdirs.user_cache_path("attncc")


def entries(suffixes: tuple[str, ...] = (_VARIANT,)) -> list[tuple[Path, os.stat_result]]:
    """The variants on disk, least recently used first."""
    found = []
    with suppress(OSError), os.scandir(directory()) as listing:
        for entry in listing:
            with suppress(OSError):  # another process has just removed it
                if entry.name.endswith(suffixes) and entry.is_file():
                    found.append((Path(entry), entry.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime)


def all_files() -> list[tuple[Path, os.stat_result]]:
    """The cache's own files, except for its empty lock files. Anything else in the folder is left alone."""
    return entries((_VARIANT, _METADATA, TEMPORARY_SUFFIX))


def clear() -> None:
    with process_lock(__name__):
        _memory.clear()
    for path, _ in all_files():
        path.unlink(missing_ok=True)


def _read(key: str, suffix: str) -> tuple[dict[str, Any], dict[str, bytes]] | None:
    path = directory() / (key + suffix)
    try:
        manifest, files = read_archive(path)
    except (OSError, FormatError):
        return None
    with suppress(OSError):
        os.utime(path)
    return (manifest, files) if manifest.get("key") == key else None


def _write(key: str, suffix: str, description: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    with suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)
        write_archive(directory() / (key + suffix), {"key": key, **description}, files)


def find_metadata(key: str) -> Any:
    return stored[0]["metadata"] if (stored := _read(key, _METADATA)) else None


def store_metadata(key: str, metadata: Any) -> None:
    _write(key, _METADATA, {"metadata": metadata}, {})
    if key.startswith("0"):  # one time in 16: listing the folder is slow, and storing a variant trims too
        _trim()


def has_file(key: str) -> bool:
    return os.path.exists(directory() / (key + _VARIANT))


def find(key: str) -> Binary | None:
    with process_lock(__name__):
        if key in _memory:
            _memory.move_to_end(key)
            return _memory[key]
    return _keep(key, unpack_binary(stored[0]["binary"], stored[1])) if (stored := _read(key, _VARIANT)) else None


def find_or_build(key: str, build: Callable[[], Binary], is_current: Callable[[], bool] = lambda: True) -> Binary:
    """Of the threads and processes that want one key at once, one builds it and the others wait.

    The result is written to disk only if `is_current()` still holds after the build.
    """
    if binary := find(key):
        return binary
    from filelock import FileLock

    locks = directory() / "locks"
    with process_lock((__name__, key[:2])), ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a timeout, or a file system without locks
            locks.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(locks / f"{key[:2]}.lock", timeout=_LOCK_SECONDS))
        if binary := find(key):
            return binary
        binary = build()
        if is_current():
            entry, files = pack_binary(binary, "binary")
            _write(key, _VARIANT, {"binary": entry}, files)
            _trim()
        return _keep(key, binary)


def _keep(key: str, binary: Binary) -> Binary:
    with process_lock(__name__):
        binary = _memory.setdefault(key, binary)
        if len(_memory) > MAX_IN_MEMORY:
            _memory.popitem(last=False)
    return binary


def _trim() -> None:
    found, abandoned = all_files(), time.time() - _TEMPORARY_SECONDS
    excess = sum(status.st_size for _, status in found) - MAX_DISK_BYTES
    for path, status in found:
        if excess > 0 or (path.name.endswith(TEMPORARY_SUFFIX) and status.st_mtime < abandoned):
            with suppress(OSError):  # it may be another user's
                path.unlink(missing_ok=True)
                excess -= status.st_size
