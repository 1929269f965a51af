"""Times a batch as it grows by one request at a time, to find a cliff in the kernel's schedule."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from .batch_check import BatchCheck
from .batches import Batch
from .benchmark import checked, random_inputs
from .implementations import attention
from .results import OURS, BenchRow, BenchSettings
from .timing import COLD_CLOCKS


@dataclass(frozen=True)
class Sweep:
    """Every size from `least` requests to the whole batch runs on one cache, through the same call."""

    batch: Batch
    least: int
    baselines: ClassVar[dict[str, object]] = {}

    def __str__(self) -> str:
        return str(self.batch).replace(f" B{self.batch.batch} ", f" B{self.least}-{self.batch.batch} ")

    @property
    def _sizes(self) -> range:
        return range(self.least, self.batch.batch + 1)

    def prepare(self, suite: str, settings: BenchSettings) -> BenchRow:
        """Runs every size, which compiles any variant that it needs, and checks the first, middle and last."""
        inputs, sizes, results = random_inputs(self.batch, settings.device), self._sizes, []
        for size in sizes:
            batch, own = self.batch.first(size, inputs)
            ours = attention(batch, own, settings.target)
            if size in (sizes[0], sizes[len(sizes) // 2], sizes[-1]):
                results.append(checked(ours, BatchCheck(batch, own)))
            else:
                ours.call()
        return BenchRow(suite, str(self), {OURS: max(results, key=lambda x: (x.wrong, x.error or 0))})

    def time(self, row: BenchRow, settings: BenchSettings) -> BenchRow:
        """A turn is one call, since a second would find a small batch in L2."""
        if row.results[OURS].wrong:
            return row
        inputs = random_inputs(self.batch, settings.device)
        sizes = {str(size): attention(*self.batch.first(size, inputs), settings.target) for size in self._sizes}
        timings = COLD_CLOCKS[settings.family](sizes, replace(settings, calls=1))
        row.results, row.us_by_batch = {}, {size: timing.us for size, timing in timings.items()}
        row.notes.append(timings[str(self.least)].method)
        return row
