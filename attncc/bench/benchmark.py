"""One benchmark: checks every implementation of a case, and times those that are correct."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from .cases import Arrays, Case
from .check import Check
from .implementations import Factory, Implementation, torch_dtype
from .results import OURS, BenchResult, BenchRow, BenchSettings
from .timing import CLOCKS, Clock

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


def checked(implementation: Implementation, check: Check, slack: float = 1) -> BenchResult:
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
    return {name: torch.as_tensor(x, device=device) for name, x in case.inputs(lambda n: draw(n).to(dtype)).items()}


def _least_bytes(case: Case, inputs: Arrays) -> int:
    """The least memory traffic: each input is read once, and each output written once. A backward also reads `o`."""
    written = inputs["q"].numel() * torch_dtype(case.out_dtype).itemsize
    gradients = [inputs[name[1:]] for name in case.results if case.backward]
    return written + sum(x.nbytes for x in (*inputs.values(), *gradients))


@dataclass(frozen=True)
class Benchmark:
    """`repeats` runs of attncc must give the same bits. attncc also runs `extra_cases`, for comparison."""

    case: Case
    ours: Factory
    baselines: Mapping[str, Factory]
    repeats: int = 0
    extra_cases: Mapping[str, Case] = field(default_factory=dict)
    clock: Clock | None = None  # in place of the device's own

    def __str__(self) -> str:
        return str(self.case)

    def prepare(self, suite: str, settings: BenchSettings) -> BenchRow:
        """Compiles and checks. It keeps no arrays, and other processes may use the device meanwhile."""
        case, row, inputs = self.case, BenchRow(suite, str(self)), random_inputs(self.case, settings.device)
        shared, ours = cache(partial(Check, case, inputs)), self.ours(case, inputs, settings.target)
        row.results[OURS] = checked(ours, Check(case, {**inputs, **ours.saved}) if ours.saved else shared())
        if self.repeats and not row.results[OURS].wrong:
            if _same_bits(ours, self.repeats):
                row.notes.append(f"the same bits in {self.repeats} runs")
            else:
                row.results[OURS] = BenchResult(problem="runs differ, or leave outputs unwritten", wrong=True)
        for name, extra_case in self.extra_cases.items():
            own = random_inputs(extra_case, settings.device)
            implementation = self.ours(extra_case, own, settings.target)
            row.results[name] = checked(implementation, Check(extra_case, {**own, **implementation.saved}))
        for name in (name for name in self.baselines if name in (settings.baselines or self.baselines)):
            with warnings.catch_warnings(record=True) as warned:  # in which PyTorch says why a back end refuses
                warnings.simplefilter("always")
                try:
                    row.results[name] = checked(
                        self.baselines[name](case, inputs, settings.target), shared(), BASELINE_SLACK
                    )
                except Exception as error:  # its back ends and compiler refuse with errors of many kinds
                    reasons = [str(x.message) for x in warned if x.category is UserWarning]
                    why = [f"{type(error).__name__}: {error}", *reasons[-1:]]
                    row.results[name] = BenchResult(problem=" ".join(x.partition("\n")[0][:200] for x in why))
        return row

    def time(self, row: BenchRow, settings: BenchSettings) -> BenchRow:
        """Needs the device to itself. The inputs are those that were checked, since their seed is the same."""
        cases = {name: self.extra_cases.get(name, self.case) for name, x in row.results.items() if x.problem is None}
        if not cases:
            return row
        inputs = {case: random_inputs(case, settings.device) for case in set(cases.values())}
        implementations = {
            name: self.baselines.get(name, self.ours)(case, inputs[case], settings.target)
            for name, case in cases.items()
        }
        timings = (self.clock or CLOCKS[settings.family])(implementations, settings)
        for name, timing in timings.items():
            case, result = cases[name], row.results[name]
            result.timing, result.tflops = timing, case.operations / timing.us / 1e6
            if settings.ceiling:
                floor = settings.ceiling.floor_us(case.dtype, case.operations, _least_bytes(case, inputs[case]))
                result.share_of_ceiling = floor / timing.us
            if name != OURS and OURS in timings:
                result.speedup = timing.us / timings[OURS].us
        row.notes.append(timing.method)
        return row
