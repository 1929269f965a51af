"""The warm path: a call that has been checked and sized, so that repeating it needs only its inputs' addresses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from attncc.core.errors import DeviceError

from .allocation import WORKSPACE_ALIGNMENT, allocator
from .arrays import BASE_ALIGNMENT, Array, address_getter, describe
from .cuda_launch import CudaLauncher
from .iree_launch import CpuLauncher
from .overlap import overlap_check
from .plan import BufferSpan, SizedPlan
from .scalars import check_option_tensor
from .signature import Signature

WarmCall: TypeAlias = Callable[[list[int]], dict[str, Any]]
NewArray: TypeAlias = tuple[str, tuple[int, ...], tuple[int, ...] | None, str]  # name, shape, strides or None, type
InPlace = CpuLauncher | CudaLauncher


@dataclass(frozen=True, eq=False, init=False)
class FakeTensor(Array):
    """An array's metadata, for planning a call. Its `address` is never dereferenced.

    That is right modulo 16, and equals another fake tensor's only if the real ones are equal.
    `owner` is its position among the addresses of a call. `capsule` is the value of a host array of one element.
    """

    def item(self) -> Any:
        return self.capsule

    def view(self) -> Any:
        raise AssertionError("a fake tensor has no memory")


@dataclass(slots=True)
class PlannedCall:
    """`new` lists the arrays to allocate: the outputs, then the workspace, whose name is empty.

    `spans` index a call's addresses: the inputs' from the front, and those of `new` from the back (negative).
    `given` holds all the caller's arrays if every call must check them. The `written` ones must overlap no other.
    Lengths, page tables and descales in host memory are checked if there are `values`: the bits of the by-value
    tensors, since the window decides which pages are used.
    """

    signature: Signature
    new: tuple[NewArray, ...]
    launcher: InPlace | None
    sized: SizedPlan | None
    spans: tuple[BufferSpan, ...]
    given: tuple[FakeTensor, ...]
    written: tuple[int, ...]
    labels: Sequence[str]
    values: tuple[int, ...] | None

    def warm_call(self, like: Any) -> WarmCall:
        """A function from the inputs' addresses, to which it appends, to new outputs of the library of `like`."""
        makers = [(name, allocator(name, like, shape, strides, dtype)) for name, shape, strides, dtype in self.new]
        launch = self.launcher.bind(self.sized, self.spans) if self.launcher and self.sized else None
        address_of, check = address_getter(like), None if self.values is None else self._check_values
        places = [x.owner for x in self.given]
        check_overlap = overlap_check(self.given, places, self.written, self.labels) if self.written else None

        def run(addresses: list[int]) -> dict[str, Any]:
            if check:
                check(addresses)
            if check_overlap:
                check_overlap(addresses)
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

        return run

    def _check_values(self, addresses: Sequence[int]) -> None:
        layouts = {spec.name: x for spec, x in zip(self.signature.in_memory, self.given, strict=False)}

        def read(name: str) -> Any:
            return Array.view(replace(layouts[name], address=addresses[layouts[name].owner]))

        for spec in self.signature.in_memory:
            if spec.options:
                check_option_tensor(spec, read(spec.name))
        self.signature.check_indices(layouts, read, self.values or ())


def _check_new(name: str, new: Any) -> None:
    """Refuses a misaligned allocation, unless it is empty, and one without memory, as in PyTorch's fake mode."""
    label = name or "the workspace"
    if (array := describe(label, new)).size:
        raise DeviceError(f"{label} was allocated at {array.address:#x}; it must lie at a multiple of {BASE_ALIGNMENT}")
