"""Runs one drawn case and judges it."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256

import numpy as np

import attncc
from attncc.accuracy import Expected
from attncc.core import dtypes
from attncc.simulator import simulate
from attncc.testing.reference import as_numpy

from .dice import Dice
from .memory import ALIGNMENT, GUARD, NAN, InTorch, Layout, OnHost, draw_strides, stretched, unwritten
from .options import Drawing

MAIN = ("q", "k", "v", "o", "d_o", "dq", "dk", "dv")
TILED = ("bias", "mask", "dropout_mask", "capture0", "capture1")


@dataclass
class Verdict:
    """`kernel` is a digest of the graph. `tags` say what is special about the case."""

    kernel: str = ""
    tags: set = field(default_factory=set)
    measured: dict = field(default_factory=dict)
    faults: list = field(default_factory=list)

    @property
    def misses(self):
        return [f"{name} is off by {x.error:.3g}; {x.allowed:.3g} is allowed" for name, x in self.measured.items()
                if not x.passes]  # fmt: skip


@lru_cache(maxsize=4)
def _prepared(text, target, simulated):
    graph = attncc.Graph.from_mlir(text)
    return graph if simulated else attncc.compile(graph, target, lazy=True)


class Trial:
    def __init__(self, scope, simulated, seed, number):
        self.drawing = drawing = Drawing(scope, seed, number)
        self.target, self.simulated, self.number, self.case = scope.target, simulated, number, drawing.case
        self.place = InTorch if scope.target.startswith("cuda") and not simulated else OnHost
        self.alignment = Dice(seed, "alignment").pick("all", "all", "all", "qkv", "none")
        self.alignment = "all" if "misalignment" in scope.without else self.alignment
        self.graph = self.case.graph()
        self.expected = Expected(self.graph, self.case.arrays)
        types = {x.name: dtypes.NUMPY[x.dtype] for x in self.graph.tensors}
        self.outputs = {name: unwritten(shape, types[name]) for name, shape in self.expected.shapes.items()}
        self.layouts = {name: self.draw_layout(name, x) for name, x in (self.case.arrays | self.outputs).items()}
        if drawing.interface == "static":
            self.case.strides = {name: layout.strides for name, layout in self.layouts.items()}
            self.graph = self.case.graph()
        elif number % 10 == 5 and not simulated and not scope.target.startswith("vulkan"):
            self.stretch_one()
        self.text = self.graph.to_mlir(locations=False)
        self.verdict = Verdict(sha256(f"{self.target}{self.text}".encode()).hexdigest(), drawing.tags)

    def draw_layout(self, name, x):
        """The seed decides which tensors are aligned, since that picks the binary."""
        drawing, on_host = self.drawing, self.place is OnHost
        drawing.enter(f"layout of {name}")
        aligned = self.alignment != "none" if name in MAIN else self.alignment == "all" and name in TILED
        spoiler = name in TILED or name == "q"
        step = 1 if aligned else 2 if spoiler else drawing.sized.pick(1, 1, 1, 3)
        repeats = [axis for axis, stride in enumerate(x.strides) if stride == 0 and x.size and x.shape[axis] > 1]
        strides = draw_strides(drawing.sized, x.shape, x.itemsize, step, aligned, on_host, repeats)
        declared = next(tensor.strides for tensor in self.graph.tensors if tensor.name == name)
        if drawing.interface == "symbolic" and declared is not None:
            strides = declared
        unit = ALIGNMENT if aligned else 1 if self.target == "cpu" and drawing.varied.chance(0.1) else x.itemsize
        margin = 512 if name in self.outputs or drawing.varied.chance(0.5) else 0
        return Layout(strides, margin + unit * drawing.varied.between(0, 7), margin)

    def stretch_one(self):
        """Past what 32 bits count. On a GPU the memory is real, so only narrow types are stretched, and less far."""
        self.drawing.enter("stretch")
        dice, on_host = self.drawing.varied, self.place is OnHost
        arrays = self.case.arrays | (self.outputs if self.drawing.interface != "call" else {})
        free = {x.name for x in self.graph.tensors if x.strides is None}
        names = [name for name, x in arrays.items() if name in free and x.ndim > 1 and x.itemsize <= 2 + 2 * on_host]
        if names:
            name = dice.pick(*names)
            elements = dice.pick(2**31, 2**32) if arrays[name].itemsize <= 1 + on_host else 2**31
            if strides := stretched(dice, arrays[name].shape, self.layouts[name].strides, elements):
                self.layouts[name] = Layout(strides, self.layouts[name].before, self.layouts[name].after)
                self.drawing.tags.add("over 2^31 elements apart")

    def __str__(self):
        layouts = "\n".join(f"{name}: {layout}" for name, layout in self.layouts.items())
        return f"{self.drawing.interface} {'backward' if self.drawing.backward else 'forward'}\n{self.case}\n{layouts}"

    def run(self):
        faults, inputs = self.verdict.faults, self.case.arrays
        placed = {name: self.place(x, self.layouts[name], NAN) for name, x in inputs.items()}
        arrays = {name: x.array for name, x in placed.items()}
        found = self.launch(arrays)
        repeatable = not self.drawing.backward or self.case.options.get("deterministic", True)
        if repeatable and self.number % 2 and not self.simulated:
            again = self.launch(arrays)
            faults += [f"{x} has other bits in a second run" for x in found if found[x].tobytes() != again[x].tobytes()]
        faults += [f"the input {x} was written" for x in inputs if placed[x].read().tobytes() != inputs[x].tobytes()]
        faults += [f"{name} is not 0 in the padding" for name in self.case.unclean_padding(found)]
        self.verdict.measured = self.expected.check(found)
        return self.verdict

    def launch(self, arrays):
        if self.simulated:  # the simulator poisons and guards what is written
            processors = 1 + self.number % 3
            return simulate(_prepared(self.text, self.target, True), self.target, arrays, processors)
        if self.drawing.interface == "call":
            call = self.case.backward if self.drawing.backward else self.case.attention
            return {name: as_numpy(name, x) for name, x in call(arrays, target=self.target).items()}
        kernel = _prepared(self.text, self.target, False)
        written = {name: self.place(x, self.layouts[name], GUARD) for name, x in self.outputs.items()}
        tensors = arrays | {name: x.array for name, x in written.items()}
        try:  # the refusal gives the least size that will do, without lowering the other variants
            kernel.execute(tensors, self.workspace(0).array)
        except attncc.ArgumentError as error:
            if not (needed := re.search(r"workspace has 0 bytes; this call needs (\d+)", str(error))):
                raise
            written["the workspace"] = self.workspace(int(needed[1]))
            kernel.execute(tensors, written["the workspace"].array)
        found = {name: written[name].read() for name in self.outputs}
        self.verdict.faults += [
            f"bytes around {n} were written" for n, x in written.items() if not x.only_filler_is_around()
        ]
        return found

    def workspace(self, size):
        return self.place(np.full(size, NAN, np.uint8), Layout((1,), 513, 512), GUARD)


def draw(scope, simulated, seed, number):
    if not scope.torch:
        return Trial(scope, simulated, seed, number)
    from .torch_calls import Call  # PyTorch takes seconds to import

    return Call(scope, seed, number)


def judge(scope, simulated, seed, number):
    case = draw(scope, simulated, seed, number)
    verdict = Verdict(str(seed), {f"of {case.entry}"}, case.measure()) if scope.torch else case.run()
    verdict.faults += verdict.misses
    return verdict


def assert_sound(scope, seed, numbers, simulated=False):
    for number in numbers:
        faults = judge(scope, simulated, seed, number).faults
        assert not faults, f"{scope.command(simulated, seed, number)}\n{faults}"
