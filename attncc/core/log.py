"""The logger `attncc`. ATTNCC_LOG names the level from which it prints to stderr."""

import logging
import os
from functools import cache

from .errors import ArgumentError

_LEVELS = ("debug", "info", "warning", "error")
_STDERR = logging.StreamHandler()
_STDERR.setFormatter(logging.Formatter("attncc: %(message)s"))


@cache
def logger() -> logging.Logger:
    log = logging.getLogger("attncc")
    if level := os.environ.get("ATTNCC_LOG", "").strip():
        if level.lower() not in _LEVELS:
            raise ArgumentError(f"ATTNCC_LOG was {level!r:.60}; it must be one of {', '.join(_LEVELS)}")
        log.addHandler(_STDERR)
        log.setLevel(level.upper())
    return log
