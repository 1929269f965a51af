"""Times implementations in turns, so that each sees the same clock speed, temperature and background load."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from attncc.runtime.iree_launch import timed_without_copies

from .implementations import Implementation
from .results import OURS, BenchSettings, Timing

Clock = Callable[[Mapping[str, Implementation], BenchSettings], dict[str, Timing]]
_MOST_CALLS = 200
_TRIAL_CALLS = 3
_LOOP_CALLS = 100
_MOST_COLD_CALLS = 40
_COLD_BYTES = {"cuda": 1 << 30, "cpu": 1 << 28}  # several times the last cache: an H100 has 50 MB, and an MI300X 256


def _turns(names: Iterable[str], rounds: int) -> Iterator[str]:
    """ABC, ACB, ...: the order varies, because one that draws less power leaves the next a faster card."""
    first, *others = names
    for number in range(rounds):
        yield from (first, *(others[::-1] if number % 2 else others))


def _calls(settings: BenchSettings, us: float, most: int = _MOST_CALLS) -> int:
    return settings.calls or min(most, 1 + int(settings.seconds * 1e6 / us))


def _repeat(implementation: Implementation, calls: int) -> None:
    with implementation.setting():
        for _ in range(calls):
            implementation.call()


def _wall_us(implementation: Implementation, calls: int, wait: Callable[[], None] = lambda: None) -> float:
    times = []
    with implementation.setting():
        for _ in range(calls):
            start = time.perf_counter()
            implementation.call()
            wait()
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def _summary(times: list[float], single: float, calls: int, method: str) -> Timing:
    return Timing(statistics.median(times), min(times), max(times), single, calls, method)


def time_on_cpu(implementations: Mapping[str, Implementation], settings: BenchSettings) -> dict[str, Timing]:
    calls = {name: _calls(settings, _wall_us(x, 1)) for name, x in implementations.items()}
    times: dict[str, list[float]] = {name: [] for name in implementations}
    for name in _turns(implementations, settings.rounds):
        _repeat(implementations[name], calls[name] // 4)  # the threads of the one before still spin for a while
        times[name].append(_wall_us(implementations[name], calls[name]))
    return {name: _summary(x, statistics.median(x), calls[name], "wall clock") for name, x in times.items()}


def _trial_us(implementation: Implementation, calls: int = _TRIAL_CALLS) -> tuple[float, float]:
    """The mean time of a call in a loop: on the host alone, and until the device finishes."""
    torch.cuda.synchronize()
    with implementation.setting():
        start = time.perf_counter()
        for _ in range(calls):
            implementation.call()
        issued = time.perf_counter()
    torch.cuda.synchronize()
    return (issued - start) * 1e6 / calls, (time.perf_counter() - start) * 1e6 / calls


def _captured(implementation: Implementation, calls: int, pool: Any = None) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        _repeat(implementation, calls)
    return graph.replay


def _device_us(
    batches: Mapping[str, Callable[[], None]], rounds: int, before: Callable[[], Any] = lambda: None
) -> dict[str, list[float]]:
    """The host waits only at the end, so the card never rests. A first round, which is not timed, warms it."""
    for batch in batches.values():
        batch()
    event = partial(torch.cuda.Event, enable_timing=True)
    turns = [(name, event(), event()) for name in _turns(batches, rounds)]
    for name, start, end in turns:
        before()
        start.record()
        batches[name]()
        end.record()
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(end) * 1e3 for x, start, end in turns if x == name] for name in batches}


def _device_timings(
    implementations: Mapping[str, Implementation],
    calls: Mapping[str, int],
    turns: Mapping[str, list[float]],
    method: str,
) -> dict[str, Timing]:
    return {
        name: _summary(
            [us / calls[name] for us in turns[name]],
            _wall_us(x, 1 + calls[name] // 10, torch.cuda.synchronize),
            calls[name],
            method,
        )
        for name, x in implementations.items()
    }


def time_on_gpu(implementations: Mapping[str, Implementation], settings: BenchSettings) -> dict[str, Timing]:
    """Calls run back to back. If any implementation's host cannot keep up, all are replayed from CUDA graphs."""
    for implementation in implementations.values():
        _repeat(implementation, 1)  # the allocator's first requests are slow
    trials = {name: _trial_us(x) for name, x in implementations.items()}
    calls = {name: _calls(settings, total) for name, (_, total) in trials.items()}
    keeps_up = all(total > 2 * host for host, total in trials.values())
    queued = keeps_up or not all(x.capturable for x in implementations.values())
    batches = {
        name: partial(_repeat, x, calls[name]) if queued else _captured(x, calls[name])
        for name, x in implementations.items()
    }
    method = "events around queued calls" if queued else "events around a CUDA graph"
    return _device_timings(implementations, calls, _device_us(batches, settings.rounds), method)


def cold_copies(settings: BenchSettings, nbytes: int) -> int:
    """How many copies of the inputs take turns: one for each call of a turn, or enough to overflow the last cache."""
    return min(settings.calls or _MOST_COLD_CALLS, -(-_COLD_BYTES[settings.device] // nbytes))


def time_cold_on_gpu(implementations: Mapping[str, Implementation], settings: BenchSettings) -> dict[str, Timing]:
    """A turn is one CUDA graph. A large read before it empties L2; a write would leave dirty lines to the turn."""
    for implementation in implementations.values():
        _repeat(implementation, 1)
    calls = {
        name: settings.calls or _calls(settings, _trial_us(x)[1], _MOST_COLD_CALLS)
        for name, x in implementations.items()
    }
    pool = torch.cuda.graph_pool_handle()  # the graphs never overlap, and nothing reads their results
    batches = {name: _captured(x, calls[name], pool) for name, x in implementations.items()}
    evict = torch.zeros(_COLD_BYTES["cuda"] // 4, dtype=torch.float32, device=settings.device).sum
    times = _device_us(batches, settings.rounds, before=evict)
    return _device_timings(implementations, calls, times, "events around a CUDA graph, with a cold L2")


def time_loop(implementations: Mapping[str, Implementation], settings: BenchSettings) -> dict[str, Timing]:
    """Ours runs in a Python loop, from an idle device to an idle device. The others are replayed without the host."""
    calls = settings.calls or _LOOP_CALLS
    replays = {name: _captured(x, calls) for name, x in implementations.items() if name != OURS}
    times: dict[str, list[float]] = {name: [] for name in implementations}
    for name in _turns(implementations, settings.rounds + 1):
        whole = Implementation(replays[name]) if name in replays else None
        times[name].append(_trial_us(whole, 1)[1] / calls if whole else _trial_us(implementations[name], calls)[1])
    method = "wall clock around a loop, and around a CUDA graph"
    return {
        name: _summary(times[name][1:], _wall_us(x, _TRIAL_CALLS, torch.cuda.synchronize), calls, method)
        for name, x in implementations.items()
    }


def _dispatch_us(implementation: Implementation, calls: int) -> float:
    with timed_without_copies(calls) as seconds:
        implementation.call()
    return statistics.median(seconds) * 1e6


def time_on_vulkan(implementations: Mapping[str, Implementation], settings: BenchSettings) -> dict[str, Timing]:
    """A dispatch is repeated on buffers that stay on the device. End to end includes the copies there and back."""
    timings = {}
    for name, implementation in implementations.items():
        count = _calls(settings, _dispatch_us(implementation, 1))
        times = [_dispatch_us(implementation, count) for _ in range(settings.rounds)]
        timings[name] = _summary(times, _wall_us(implementation, 1), count, "wall clock around a dispatch and its wait")
    return timings


CLOCKS: dict[str, Clock] = {"cpu": time_on_cpu, "cuda": time_on_gpu, "rocm": time_on_gpu, "vulkan": time_on_vulkan}
COLD_CLOCKS = CLOCKS | {"cuda": time_cold_on_gpu, "rocm": time_cold_on_gpu}
