"""Per-process locks and singletons. Threads do not survive a fork, so neither do locks and devices."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
_LOCKS: dict[tuple[int, Hashable], threading.RLock] = {}


def process_lock(name: Hashable) -> threading.RLock:
    """A forked child gets a new lock, whatever a thread of its parent was holding."""
    return _LOCKS.setdefault((os.getpid(), name), threading.RLock())


def once_per_process(function: Callable[P, T]) -> Callable[P, T]:
    """Caches the result for each tuple of positional arguments. An exception is not cached."""
    results: dict[tuple[Any, ...], T] = {}

    @wraps(function)
    def cached(*args: P.args, **kwargs: P.kwargs) -> T:
        key = (os.getpid(), *args)
        if key not in results:
            with process_lock(function):
                if key not in results:
                    results[key] = function(*args, **kwargs)
        return results[key]

    return cached
