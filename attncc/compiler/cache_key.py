"""The compile cache's key. It covers the graph, attncc's own source, IREE, the target and the machine."""

from __future__ import annotations

import hashlib
import os
import platform
import re
from dataclasses import fields
from pathlib import Path

from iree.compiler.version import VERSION as IREE_VERSION

from attncc.passes.target import Target

_ROOT = Path(__file__).parents[1]
# These cannot change a binary: they either write the graph's text, which is in the key, or run after the compile.
_NOT_THE_COMPILER = {"__init__", "__main__", "accuracy", "api", "bench", "distributed", "flash_attn", "frontend",
                     "interpreter", "random_inputs", "runtime", "simulator", "testing", "tools", "torch",
                     "transformers"}  # fmt: skip
_SERIALISED = ("binary.py", "nodes.py", "plan.py", "scalars.py", "signature.py")  # runtime/'s cached types


def compiler_sources() -> list[str]:
    paths = [os.path.join(_ROOT, "runtime", name) for name in _SERIALISED]
    for folder, folders, names in os.walk(_ROOT, followlinks=True):
        left_out = _NOT_THE_COMPILER if folder == str(_ROOT) else ()
        folders[:] = sorted(name for name in folders if name not in left_out and name != "__pycache__")
        paths += [os.path.join(folder, x) for x in sorted(names) if x.endswith(".py") and x[:-3] not in left_out]
    return paths


def _digest_of_source() -> str:
    digest = hashlib.sha256()
    for path in compiler_sources():
        with open(path, "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()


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
