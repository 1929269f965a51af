"""Shows what the compiler does: why a compile missed the cache, for the log, and the IR dumps of ATTNCC_DUMP."""

from __future__ import annotations

import os
import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

from attncc.core.errors import ArgumentError
from attncc.core.variant import Variant
from attncc.runtime import cache

# What can tell two graphs apart: attributes, constants, op names and element types.
_FEATURE = re.compile(
    r"\b(?<!%)[a-z_]+ = (?:\[[^]]*\]|[^\s,}]+)|arith\.constant \S+|\b[a-z]+\.[a-z_]\w+|(?<=x)b?[fi]\d\w*(?=>)"
)


class Compile(NamedTuple):
    """One run of the compiler. `graph_text` has no locations, and `key` is the cache key of the graph and target."""

    graph_text: str
    target: str
    key: str
    variant: Variant


RECENT: deque[Compile] = deque(maxlen=32)


def why_not_cached(new: Compile, entry_key: str) -> str:
    """Compares with this process's recent compiles, so that a constant that changes with each call is named."""
    if cache.has_file(entry_key):
        return "its file in the cache is damaged or unreadable"
    recent = [x for x in list(RECENT)[::-1] if x.target == new.target]
    if variants := [x.variant for x in recent if x.key == new.key]:
        if new.variant in variants:
            return f"it was compiled before, but the cache in {cache.directory()} did not keep it"
        return f"this graph's other variants ({', '.join(x.name for x in variants)}) serve other sizes or alignments"
    if not recent:
        return f"the cache in {cache.directory()} has no such graph and variant for this target and this attncc"
    ours = set(_FEATURE.findall(new.graph_text))
    theirs = min((set(_FEATURE.findall(x.graph_text)) for x in recent), key=lambda other: len(other ^ ours))
    changes = [
        f"{verb} {'; '.join(sorted(x)):.200}" for verb, x in (("has", ours - theirs), ("lacks", theirs - ours)) if x
    ]
    return f"unlike the nearest graph compiled so far, it {', and '.join(changes) or 'is wired or tiled differently'}"


def dump(job: Compile, name: str, content: bytes) -> None:
    """Writes a file into this compile's own folder under ATTNCC_DUMP."""
    folder = Path(os.path.expanduser(os.environ["ATTNCC_DUMP"]))
    folder /= re.sub(r"[^\w-]", "_", f"{job.target}-{job.key[:12]}-{job.variant.name}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    except OSError as error:
        raise ArgumentError(f"ATTNCC_DUMP must name a folder that can be written: {error}") from error
