"""A call that has been checked and sized. Repeating it takes only the addresses of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from attncc.core.errors import DeviceError

from .allocation import WORKSPACE_ALIGNMENT, allocator
from .arrays import BASE_ALIGNMENT, Array, address_getter, describe
from .cuda_launch import CudaLauncher
from .iree_launch import CpuLauncher
from .plan import BufferSpan, SizedPlan
from .signature import Signature

WarmCall: TypeAlias = Callable[[list[int]], dict[str, Any]]
InPlace = CpuLauncher | CudaLauncher


@dataclass(frozen=True, eq=False, init=False)
class FakeTensor(Array):
    """Stands for an array while a call is planned. Its `address` is right only modulo 16, and is never followed.

    `owner` is its position among the addresses of a call. `capsule` is the value of a host array of one element.
    """

    def item(self) -> Any:
        return self.capsule

    def view(self) -> Any:
        raise AssertionError("a layout has no memory")


@dataclass(slots=True)
class PlannedCall:
    """Each of `new` is (name, shape, strides or None, type), and the workspace, which has no name, is the last.

    `places` count the inputs' addresses from the first, and those of `new` from the last, as negative indices.
    `indexed` holds all the inputs, if some are lengths or page numbers whose values the host can check.
    `values` then has the bits of the by-value tensors, among which a window decides what pages are used.
    """

    signature: Signature
    new: tuple[tuple[str, tuple[int, ...], tuple[int, ...] | None, str], ...]
    program: InPlace | None
    sized: SizedPlan | None
    places: tuple[BufferSpan, ...]
    indexed: tuple[FakeTensor, ...]
    values: tuple[int, ...]

    def warm_call(self, like: Any) -> WarmCall:
        """The result gives new arrays of the kind of `like`, by name. It appends to the list that it is given."""
        makers = [(name, allocator(name, like, shape, strides, dtype)) for name, shape, strides, dtype in self.new]
        launch = self.program.launcher(self.sized, self.places) if self.program and self.sized else None
        address_of, check = address_getter(like), self._check_indices if self.indexed else None

        def repeat(addresses: list[int]) -> dict[str, Any]:
            if check:
                check(addresses)
            outputs = {}
            for name, make in makers:
                new = outputs[name] = make()
                address = address_of(new)
                if address % BASE_ALIGNMENT or not address:
                    _check_new(name, new)
                addresses.append(address if name else address + -address % WORKSPACE_ALIGNMENT)
            if launch:
                launch(addresses)
            outputs.pop("", None)
            return outputs

        return repeat

    def _check_indices(self, addresses: Sequence[int]) -> None:
        layouts = {spec.name: x for spec, x in zip(self.signature.in_memory, self.indexed, strict=False)}

        def read(name: str) -> Any:
            return Array.view(replace(layouts[name], address=addresses[layouts[name].owner]))

        self.signature.check_indices(layouts, read, self.values)


def _check_new(name: str, new: Any) -> None:
    """An empty array may lie anywhere. Under PyTorch's fake mode, none has memory."""
    label = name or "the workspace"
    if (array := describe(label, new)).size:
        raise DeviceError(f"{label} was allocated at {array.address:#x}; it must lie at a multiple of {BASE_ALIGNMENT}")
