"""One benchmark: checks every implementation of a case, and times those that are correct."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from attncc.accuracy import Accuracy

from .cases import NARROW_SPREAD, Arrays, Case
from .check import Check
from .implementations import Factory, Implementation, in_rotation, torch_dtype
from .results import OURS, BenchResult, BenchRow, BenchSettings
from .timing import CLOCKS, COLD_CLOCKS, Clock, cold_copies

Checker = Callable[[Arrays], Mapping[str, Accuracy]]  # measures each output
BASELINE_SLACK = 10  # times our tolerance, which they do not promise; it shows that they compute the same function


def _same_bits(implementation: Implementation, runs: int) -> bool:
    """Catches a data race that spoils too few rows to fail a tolerance. Outputs must be written in place."""
    outputs = list(implementation.call().values())
    first = [x.clone() for x in outputs]
    for _ in range(runs):
        for x in outputs:
            x.fill_(torch.nan)
        implementation.call()
        if not all(torch.equal(x.view(torch.uint8), y.view(torch.uint8)) for x, y in zip(outputs, first, strict=True)):
            return False
    return not any(x.isnan().any() for x in first)


def checked(implementation: Implementation, check: Checker, slack: float = 1) -> BenchResult:
    with implementation.setting():
        measured = check(implementation.call())
    name, worst = max(measured.items(), key=lambda item: item[1].share)
    if worst.share > slack:
        return BenchResult(
            problem=f"{name} is off by {worst.error:.3g}; {slack * worst.allowed:.3g} is allowed", wrong=True
        )
    return BenchResult(worst.share)


def random_inputs(case: Case, device: str) -> Arrays:
    generator, dtype = torch.Generator(device).manual_seed(0), torch_dtype(case.dtype)
    draw = partial(torch.randn, generator=generator, dtype=torch_dtype(case.out_dtype), device=device)  # not in fp8
    inputs = {name: torch.as_tensor(x, device=device) for name, x in case.inputs(lambda n: draw(n).to(dtype)).items()}
    for name, narrow in case.narrow.items():
        inputs[name] = inputs[name].mul_(NARROW_SPREAD).clamp_(-127, 127).to(torch_dtype(narrow))
    return inputs


def _least_bytes(case: Case, inputs: Arrays) -> int:
    """The least memory traffic: each input is read once, and each output written once. A backward also reads `o`."""
    written = inputs["q"].numel() // case.dim * case.dim_v * torch_dtype(case.out_dtype).itemsize
    gradients = [inputs[name[1:]] for name in case.results if case.backward]
    others = [x for name, x in inputs.items() if name not in ("k", "v") and not name.startswith("page_table")]
    return written + case.kv_bytes(inputs) + sum(x.nbytes for x in (*others, *gradients))


@dataclass(frozen=True)
class Benchmark:
    """`repeats` runs of attncc must give the same bits. attncc also runs `extra_cases`, for comparison."""

    case: Case
    ours: Factory
    baselines: Mapping[str, Factory]
    repeats: int = 0
    extra_cases: Mapping[str, Case] = field(default_factory=dict)
    clock: Clock | None = None  # in place of the device's own
    cold: bool = False  # no call may find its keys and values in the processor's caches
    check: Callable[[Case, Arrays], Checker] = Check

    def __str__(self) -> str:
        return str(self.case)

    def prepare(self, suite: str, settings: BenchSettings) -> BenchRow:
        """Compiles and checks. It keeps no arrays, and other processes may use the device meanwhile."""
        case, row, inputs = self.case, BenchRow(suite, str(self)), random_inputs(self.case, settings.device)
        shared, ours = cache(partial(self.check, case, inputs)), self.ours(case, inputs, settings.target)
        row.results[OURS] = checked(ours, self.check(case, {**inputs, **ours.saved}) if ours.saved else shared())
        if self.repeats and not row.results[OURS].wrong:
            if _same_bits(ours, self.repeats):
                row.notes.append(f"the same bits in {self.repeats} runs")
            else:
                row.results[OURS] = BenchResult(problem="runs differ, or leave outputs unwritten", wrong=True)
        for name, extra_case in self.extra_cases.items():
            own = random_inputs(extra_case, settings.device)
            implementation = self.ours(extra_case, own, settings.target)
            row.results[name] = checked(implementation, self.check(extra_case, {**own, **implementation.saved}))
        for name in (name for name in self.baselines if settings.baselines is None or name in settings.baselines):
            with warnings.catch_warnings(record=True) as warned:  # in which PyTorch says why a back end refuses
                warnings.simplefilter("always")
                try:
                    row.results[name] = checked(
                        self.baselines[name](case, inputs, settings.target), shared(), BASELINE_SLACK
                    )
                except Exception as error:  # its back ends and compiler refuse with errors of many kinds
                    reasons = [str(x.message) for x in warned if x.category is UserWarning]
                    why = [f"{type(error).__name__}: {str(error).strip()}", *reasons[-1:]]
                    row.results[name] = BenchResult(problem=" ".join(x.partition("\n")[0][:200] for x in why))
        return row

    def _copies(self, case: Case, inputs: Arrays, settings: BenchSettings) -> list[Arrays]:
        count = cold_copies(settings, case.kv_bytes(inputs)) if self.cold else 1
        return [inputs, *(random_inputs(case, settings.device) for _ in range(1, count))]

    def time(self, row: BenchRow, settings: BenchSettings) -> BenchRow:
        """Needs the device to itself. The inputs are those that were checked, since their seed is the same."""
        cases = {name: self.extra_cases.get(name, self.case) for name, x in row.results.items() if x.problem is None}
        if not cases:
            return row
        inputs = {case: random_inputs(case, settings.device) for case in set(cases.values())}
        copies = {case: self._copies(case, x, settings) for case, x in inputs.items()}
        implementations = {
            name: in_rotation([self.baselines.get(name, self.ours)(case, x, settings.target) for x in copies[case]])
            for name, case in cases.items()
        }
        timings = (self.clock or (COLD_CLOCKS if self.cold else CLOCKS)[settings.family])(implementations, settings)
        for name, timing in timings.items():
            case, result = cases[name], row.results[name]
            result.timing, result.tflops = timing, case.operations / timing.us / 1e6
            result.terabytes_per_second = case.kv_bytes(inputs[case]) / timing.us / 1e6
            if settings.ceiling:
                floor = settings.ceiling.floor_us(case.dtype, case.operations, _least_bytes(case, inputs[case]))
                result.share_of_ceiling = floor / timing.us
            if name != OURS and OURS in timings:
                result.speedup = timing.us / timings[OURS].us
        if OURS in timings:
            peers = (row.results[name].speedup for name in timings if name in self.baselines)
            row.results[OURS].speedup = min(filter(None, peers), default=None)
        row.notes.append(timing.method)
        return row
