"""Ctrl-C ends a long call on the CPU at once, and only after its threads have left the arrays alone."""

import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import attncc
from attncc.runtime.interrupts import run_interruptibly
from attncc.runtime.iree_devices import thread_count

LONG = 1 << 17  # keys and queries: over a minute of work for each head


@contextmanager
def interrupted_after(seconds, again=0):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds, again)
            try:
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, previous)


def forward(x, lse):
    return attncc.attention(x, x, x)


def backward(x, lse):
    return attncc.attention_backward(x, x, x, x, x, lse).dq


def unfused(x, lse):
    g = attncc.Graph()
    q = g.tensor("q", ("B", "H", "S", 64))
    g.output(g.sdpa(q, q, q).o * 2, "o")
    return attncc.compile(g, lazy=True)(q=x)["o"]


@pytest.mark.parametrize("call", [forward, backward, unfused])
@pytest.mark.sampled(2)
def test_a_long_call_ends_at_once_and_the_next_is_whole(call):
    """With a head for each thread, one program of the backward takes a whole head."""
    head = np.random.default_rng(0).standard_normal((1, 1, LONG, 64), np.float32)
    x, lse = np.broadcast_to(head, (1, thread_count(), LONG, 64)), np.full((1, thread_count(), LONG), 20, np.float32)
    short = x[:, :, :3000], lse[:, :, :3000]
    expected, start = call(*short), time.process_time()
    with interrupted_after(0.3):
        call(x, lse)
    assert time.process_time() - start < 2 * thread_count()
    assert np.array_equal(call(*short), expected)


def test_nothing_is_written_after_the_interrupt():
    g = attncc.Graph()
    q = g.tensor("q", (1, 1, LONG, 64))
    g.output(g.sdpa(q, q, q).o, "o")
    kernel, arrays = attncc.compile(g), {name: np.ones((1, 1, LONG, 64), np.float32) for name in "qo"}
    with interrupted_after(0.2):
        kernel.execute(arrays)
    arrays["o"][:] = 0
    time.sleep(0.2)
    assert not arrays["o"].any()


def test_further_interrupts_do_not_cut_the_wait_short():
    ended = []

    def slow_to_stop(flag):
        time.sleep(0.3)
        ended.append(flag)

    with interrupted_after(0.1, again=0.05):
        run_interruptibly(slow_to_stop, threading.Lock())
    assert ended


def test_a_call_that_waits_for_its_turn_is_abandoned():
    started = []
    with (turn := threading.Lock()), interrupted_after(0.05):
        run_interruptibly(started.append, turn)
    for thread in threading.enumerate():
        if thread.name == "attncc call":
            thread.join()
    assert not started


def test_a_failure_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_interruptibly(lambda flag: flag / 0, threading.Lock())
