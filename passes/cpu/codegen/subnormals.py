"""Preserves subnormal numbers, although IREE sets its threads to flush them (FTZ and DAZ).

On x86, a multiplication that takes or gives a subnormal can cost a hundred times as much, and softmax weights near
2^-126 would give many that cannot matter. So a program with matmuls first runs with FTZ on. It runs again with FTZ off
if it read a subnormal, or if something underflowed and it then stored a tile of only tiny numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from attncc.dialects.core.control import loop, repeat, when
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, apply, constant, maximum, unpack, where
from attncc.dialects.tile import NO_AXIS, GridOp, LoadOp, MatmulOp, ScatterOp, StoreOp, storage_behind

from .avx512 import LANES, intrinsic
from .isa import Isa
from .memory import COLUMNS, Scratch, splat

# Intel's manual, MXCSR: six sticky flags, and the modes "denormals are zeros" and "flush to zero".
_FLAGS, _READ_SUBNORMAL, _UNDERFLOWED, _DAZ, _FTZ = 0x3F, 1 << 1, 1 << 4, 1 << 6, 1 << 15
_FZ = 1 << 24  # of Arm's FPCR
_TINY = {"f32": 2.0**-80, "f64": 2.0**-940}  # beside anything larger, a million flushed terms are less than a rounding
_MXCSR, _AGAIN = 0, 1  # words of the state
STATE_BYTES = 8


def _may_run_twice(grid: GridOp) -> bool:
    """Whether the program is idempotent. It clears the workspace sums that it loads, but not atomic ones."""
    loaded = [storage_behind(load.tensor) for load in LoadOp.all_in(grid.body)]
    updates = any(tensor and tensor.written and tensor.name for tensor in loaded)
    return not updates and all(scatter.kind != "sum" for scatter in ScatterOp.all_in(grid.body))


class Subnormals:
    """Sets the floating-point mode around one program. `flushes` says whether the current attempt has FTZ on."""

    def __init__(self, grid: GridOp, isa: Isa) -> None:
        self.grid, self.architecture, self.flushes = grid, isa.architecture, constant(False, "i1")
        self.loaded = {load.tensor for load in LoadOp.all_in(grid.body)}
        if self.architecture == "x86_64":
            self.state = Scratch((1, 2), "i32", 1, row_major=True)

    def run(self, program: Callable[[], None]) -> None:
        if self.architecture == "aarch64":
            (mode,) = intrinsic("llvm.aarch64.get.fpcr", [], [parse_type("i64")])
            intrinsic("llvm.aarch64.set.fpcr", [mode & ~_FZ])
            program()
            intrinsic("llvm.aarch64.set.fpcr", [mode])
        elif self.architecture == "x86_64":
            self._run_on_x86(self.state, program)
        else:  # IREE changes no other processor's mode
            program()

    def _run_on_x86(self, state: Scratch, program: Callable[[], None]) -> None:
        def attempt(number: Val) -> None:
            with when(state.load(0, _AGAIN).ne(0)):
                self.flushes = number.eq(0)
                state.store(constant(0), 0, _AGAIN)
                self._set_mxcsr(where(self.flushes, keeping | _FTZ, keeping))
                program()
                self.rerun_if(self._has(_READ_SUBNORMAL))

        before = self._mxcsr()
        self._set_mxcsr(keeping := before & ~(_FLAGS | _DAZ | _FTZ))  # also for what LLVM hoists out of the loop
        if MatmulOp.all_in(self.grid.body) and _may_run_twice(self.grid):
            state.store(constant(1), 0, _AGAIN)
            repeat(0, 2, 1, attempt, unroll=False)
        else:
            program()
        self._set_mxcsr(before)

    def rerun_if(self, condition: Val) -> None:
        with when(condition):
            self.state.store(constant(1), 0, _AGAIN)

    def check(self, store: StoreOp, tile: Scratch, rows: Val, unflagged: bool) -> None:
        """Asks for a rerun if flushing may have changed the tile. `unflagged`: AMX, which sets no flags, is in use."""
        is_result = store.axes[COLUMNS] != NO_AXIS and store.tensor not in self.loaded
        if self.flushes.constant is not None or not is_result or tile.element not in _TINY:
            return
        underflowed = self._has(_UNDERFLOWED)
        with when(self.flushes & (underflowed | unflagged)):
            largest = _largest(tile, rows)
            self.rerun_if((largest < _TINY[tile.element]) & (underflowed | (largest > 0.0)))

    def _has(self, flag: int) -> Val:
        return (self._mxcsr() & flag).ne(0)

    def _mxcsr(self) -> Val:
        intrinsic("llvm.x86.sse.stmxcsr", [self.state.pointer(0, _MXCSR)])
        return self.state.load(0, _MXCSR)

    def _set_mxcsr(self, word: Val) -> None:
        self.state.store(word, 0, _MXCSR)
        intrinsic("llvm.x86.sse.ldmxcsr", [self.state.pointer(0, _MXCSR)])


def _largest(tile: Scratch, rows: Val) -> Val:
    """The largest magnitude in the first `rows` rows, or in their panels. Other rows may hold garbage."""
    width = min(tile.shape[COLUMNS] & -tile.shape[COLUMNS] if tile.row_major else tile.panel, LANES)
    down, across = (1, width) if tile.row_major else (width, 1)

    def scan_row(row: Val, state: list[Val]) -> list[Val]:
        def step(column: Val, state: list[Val]) -> list[Val]:
            sizes = apply("math.absf", tile.load(row, column, width))
            return [where(sizes > state[0], sizes, state[0])]

        return loop(0, constant(tile.shape[COLUMNS], "index"), across, state, step, unroll=False)

    (most,) = loop(0, rows, down, [splat(constant(0.0, tile.element), width)], scan_row, unroll=False)
    return reduce(maximum, unpack(most))
