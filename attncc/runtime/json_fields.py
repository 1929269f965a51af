"""Reads the dataclasses of a manifest back from JSON, and checks each field against its annotation."""

from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_type_hints

_annotations = cache(get_type_hints)


def from_json(kind: Any, data: Any) -> Any:
    """The inverse of `dataclasses.asdict`, for dataclasses, tuples, unions and plain values."""
    if kind is Any or type(data) is kind:
        return data
    parts = get_args(kind)
    if isinstance(kind, UnionType):
        for part in parts:
            with suppress(TypeError):
                return from_json(part, data)
    elif parts and isinstance(data, list | tuple):
        return tuple(
            from_json(*x) for x in zip(parts[:1] * len(data) if parts[-1] is ... else parts, data, strict=True)
        )
    elif isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        return kind(**{name: from_json(_annotations(kind)[name], x) for name, x in data.items()})
    raise TypeError(f"a field has another type: {type(data).__name__}, not {kind}")
