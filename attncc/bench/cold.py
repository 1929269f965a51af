"""Times a compile of the capped graph in fresh processes: with empty caches, and then from the disk cache."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import ClassVar

from attncc.core.errors import CompileError

from .results import BenchRow, BenchSettings

_CHILD = (
    "import sys, time; start = time.perf_counter(); from attncc.bench import cold; cold.measure(start, *sys.argv[1:])"
)


def measure(start: float, name: str, state: str) -> None:
    import attncc
    from attncc.compiler.builder import Builder, target_info
    from attncc.runtime.launchers import check_device, load_launcher
    from attncc.targets import find_target

    from .cases import CAPPED

    target, graph = find_target(name), CAPPED.graph()
    traced = time.perf_counter()
    attncc.compile(graph, target)
    end = time.perf_counter()
    seconds = {f"compile, {state}": end - traced}
    if state == "cold":
        seconds["import, trace and compile"] = end - start
        if (family := name.partition(":")[0]) in ("cuda", "rocm"):  # it compiles PTX, or loads a code object
            builder, info = Builder(graph.to_mlir(), target), target_info(target)
            binary = builder.binary(builder.variants[0])
            check_device(info, f"{family}:0")
            start = time.perf_counter()
            load_launcher(binary, info, f"{family}:0")
            seconds["the driver's work at the first launch"] = time.perf_counter() - start
    print(json.dumps(seconds))


@dataclass(frozen=True)
class ColdCompile:
    """`target`, if given, overrides the run's target."""

    target: str | None = None
    baselines: ClassVar[dict[str, object]] = {}

    def __str__(self) -> str:
        return "the capped graph" + (f" for {self.target}" if self.target else "")

    def prepare(self, suite: str, settings: BenchSettings) -> BenchRow:
        return BenchRow(suite, str(self))

    def time(self, row: BenchRow, settings: BenchSettings) -> BenchRow:
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"ATTNCC_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
            for state in ("cold", "from the disk cache"):
                command = [sys.executable, "-c", _CHILD, self.target or settings.target, state]
                child = subprocess.run(command, env=environment, capture_output=True, text=True)
                if child.returncode:
                    raise CompileError(f"the cold compile failed: {child.stderr.strip()[-400:]}")
                row.seconds |= json.loads(child.stdout.splitlines()[-1])
        return row
