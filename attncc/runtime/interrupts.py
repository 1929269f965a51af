"""Ctrl-C in a long call on the CPU.

Python runs signal handlers only on the main thread, and not while that is inside IREE. So another thread makes the
call, and the main one waits. If a handler raises, it sets a flag that the kernels poll, and lets the exception go on
only when they have stopped: until then they use memory that the caller would free.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

_POLL_SECONDS = 0.05  # a signal that is delivered to another thread does not end the wait


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def run_interruptibly(run: Callable[[int], None], lock: AbstractContextManager[Any]) -> None:
    """Calls `run` while `lock` is held, with the address of the flag."""
    libc, flag, failures = _libc(), ctypes.c_int32(), list[BaseException]()
    # A pthread mutex, because a second Ctrl-C could interrupt the wait for a Python lock.
    mutex, wait_for_worker = (ctypes.c_uint64 * 16)(), libc.pthread_mutex_lock
    libc.pthread_mutex_init(mutex, None)
    (busy := threading.Lock()).acquire()

    def work() -> None:
        with lock:
            if libc.pthread_mutex_trylock(mutex) == 0:  # or the caller has given up already
                try:
                    run(ctypes.addressof(flag))
                except BaseException as error:
                    failures.append(error)
                libc.pthread_mutex_unlock(mutex)
        busy.release()

    try:
        threading.Thread(target=work, name="attncc call", daemon=True).start()
        while not busy.acquire(timeout=_POLL_SECONDS):
            pass
    except BaseException:
        flag.value = 1
        wait_for_worker(mutex)
        raise
    if failures:
        raise failures.pop()
