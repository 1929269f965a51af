"""One case: every contender is checked, and those that are right are timed."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import torch

from .cases import Arrays, Case
from .check import Check
from .contenders import Contender, Entry, torch_dtype
from .results import OURS, Result, Row, Settings
from .timing import CLOCKS, Clock

PEER_SLACK = 10  # peers do not promise our accuracy; this much shows that they compute the same function


def _same_bits(contender: Contender, runs: int) -> bool:
    """A race that spoils a few rows passes any tolerance, but not this. The contender writes its outputs in place."""
    outputs = list(contender.call().values())
    first = [x.clone() for x in outputs]
    for _ in range(runs):
        for x in outputs:
            x.fill_(torch.nan)
        contender.call()
        if not all(torch.equal(x.view(torch.uint8), y.view(torch.uint8)) for x, y in zip(outputs, first, strict=True)):
            return False
    return not any(x.isnan().any() for x in first)


def checked(contender: Contender, check: Check, slack: float = 1) -> Result:
    with contender.setting():
        measured = check(contender.call())
    name, worst = max(measured.items(), key=lambda item: item[1].share)
    if worst.share > slack:
        return Result(problem=f"{name} is off by {worst.error:.3g}; {slack * worst.allowed:.3g} is allowed", wrong=True)
    return Result(worst.share)


def random_inputs(case: Case, device: str) -> Arrays:
    generator, dtype = torch.Generator(device).manual_seed(0), torch_dtype(case.dtype)
    draw = partial(torch.randn, generator=generator, dtype=torch_dtype(case.out_dtype), device=device)  # not in fp8
    return {name: torch.as_tensor(x, device=device) for name, x in case.inputs(lambda n: draw(n).to(dtype)).items()}


def _least_bytes(case: Case, inputs: Arrays) -> int:
    """Every input is read once, and every output written once. A backward reads `o` too."""
    written = inputs["q"].numel() * torch_dtype(case.out_dtype).itemsize
    gradients = [inputs[name[1:]] for name in case.results if case.backward]
    return written + sum(x.nbytes for x in (*inputs.values(), *gradients))


@dataclass(frozen=True)
class Race:
    """`repeats` is how many runs of ours must give the same bits. `twins` are other cases that ours runs beside it."""

    case: Case
    ours: Entry
    peers: Mapping[str, Entry]
    repeats: int = 0
    twins: Mapping[str, Case] = field(default_factory=dict)
    clock: Clock | None = None  # in place of the device's own

    def __str__(self) -> str:
        return str(self.case)

    def prepare(self, suite: str, settings: Settings) -> Row:
        """Compiles and checks. It keeps no arrays, and other processes may use the device meanwhile."""
        case, row, inputs = self.case, Row(suite, str(self)), random_inputs(self.case, settings.device)
        shared, ours = cache(partial(Check, case, inputs)), self.ours(case, inputs, settings.target)
        row.results[OURS] = checked(ours, Check(case, {**inputs, **ours.saved}) if ours.saved else shared())
        if self.repeats and not row.results[OURS].wrong:
            if _same_bits(ours, self.repeats):
                row.notes.append(f"the same bits in {self.repeats} runs")
            else:
                row.results[OURS] = Result(problem="runs differ, or leave outputs unwritten", wrong=True)
        for name, twin in self.twins.items():
            own = random_inputs(twin, settings.device)
            contender = self.ours(twin, own, settings.target)
            row.results[name] = checked(contender, Check(twin, {**own, **contender.saved}))
        for name in (name for name in self.peers if name in (settings.peers or self.peers)):
            with warnings.catch_warnings(record=True) as warned:  # in which PyTorch says why a back end refuses
                warnings.simplefilter("always")
                try:
                    row.results[name] = checked(self.peers[name](case, inputs, settings.target), shared(), PEER_SLACK)
                except Exception as error:  # its back ends and compiler refuse with errors of many kinds
                    reasons = [str(x.message) for x in warned if x.category is UserWarning]
                    why = [f"{type(error).__name__}: {error}", *reasons[-1:]]
                    row.results[name] = Result(problem=" ".join(x.partition("\n")[0][:200] for x in why))
        return row

    def time(self, row: Row, settings: Settings) -> Row:
        """Needs the device to itself. The inputs are those that were checked, since their seed is the same."""
        cases = {name: self.twins.get(name, self.case) for name, x in row.results.items() if x.problem is None}
        if not cases:
            return row
        inputs = {case: random_inputs(case, settings.device) for case in set(cases.values())}
        contenders = {
            name: self.peers.get(name, self.ours)(case, inputs[case], settings.target) for name, case in cases.items()
        }
        timings = (self.clock or CLOCKS[settings.family])(contenders, settings)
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
