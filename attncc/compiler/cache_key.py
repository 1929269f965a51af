"""The compile cache's key. It covers the graph, attncc's own source, IREE, the target and the machine."""

from __future__ import annotations

import hashlib
import platform
import re
from dataclasses import fields
from pathlib import Path

from iree.compiler.version import VERSION as IREE_VERSION

from attncc.passes.target import Target

_ROOT = Path(__file__).parents[1]
# The compiler and the layers below it, with the runtime files that define a cache entry. The layers above only write
# the graph's text, which is in the key.
_COMPILER = ("compiler", "targets", "passes", "dialects", "core")
_SERIALISED = ("archive.py", "binary.py", "cache.py", "nodes.py", "plan.py", "scalars.py", "signature.py")


def compiler_sources() -> list[Path]:
    paths = [path for package in _COMPILER for path in sorted((_ROOT / package).rglob("*.py"))]
    return paths + [_ROOT / "runtime" / name for name in _SERIALISED]


def _digest_of_source() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, compiler_sources()))).hexdigest()


SOURCE_DIGEST = _digest_of_source()


def source_is_unchanged() -> bool:
    """False after an upgrade or an edit. Passes are imported lazily, so they may then be newer than the digest."""
    return _digest_of_source() == SOURCE_DIGEST


def key_of(graph_text: str, target: Target) -> str:
    """A function in a target's field counts by its name, not its address; the source digest covers its body."""
    described = re.sub(r" at 0x[0-9a-f]+", "", repr([type(target), *(getattr(target, x.name) for x in fields(target))]))
    return digest_of(SOURCE_DIGEST, IREE_VERSION, platform.machine(), described, graph_text)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
