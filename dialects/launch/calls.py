"""Ops that launch one kernel several times with different tensors, and arguments that the launch plan supplies."""

from __future__ import annotations

from attncc.dialects.core.control import terminator
from attncc.dialects.core.op import Attr, Op, Operands, Region
from attncc.dialects.core.values import Val
from attncc.dialects.tile import ArgumentOp

OF_A_TENSOR = ("stride", "offset", "value")  # the kinds of argument whose name is a tensor's


class LaunchArgumentOp(ArgumentOp):
    """An i64 that the caller of a graph does not supply.

    "parameter": each `launch.call` of the kernel computes it; `name` is its position, in digits.
    "interrupt": on a CPU, 0 or the address of an i32 that the host sets to have the kernel stop early.
    """

    NAME = "launch.argument"
    KINDS = ("parameter", "interrupt")


class ParametersOp(Op):
    """Ends a `launch.call`."""

    NAME, RESULTS = "launch.parameters", 0
    values = Operands()

    def verify(self) -> None:
        self.require(all(str(x.type) == "i64" for x in self.values), "takes only i64")


class CallOp(Op):
    """Launches the earlier kernel that is named `kernel`, with `tensors` in place of the tensors in `replaced`.

    The host evaluates its region, which gives the parameters. A kernel that has calls is launched only by them.
    """

    NAME, RESULTS = "launch.call", 0
    body = Region()
    kernel = Attr[str](str)
    replaced = Attr[tuple[str, ...]](tuple, (), items=(str,))
    tensors = Attr[tuple[str, ...]](tuple, (), items=(str,))

    @property
    def parameters(self) -> list[Val]:
        return ParametersOp(terminator(self.body)).values

    def verify(self) -> None:
        self.require(len(self.replaced) == len(self.tensors), "needs one of tensors for each of replaced")
        ends = len(self.body.operations) > 0 and ParametersOp.match(terminator(self.body)) is not None
        self.require(ends, "must end in launch.parameters")
