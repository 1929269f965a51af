"""Memory without pointers: SPIR-V reaches it only as arrays of one type, by 32-bit indices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from attncc.dialects import launch
from attncc.dialects.core.control import operands
from attncc.dialects.core.types import BITS, itemsize, parse_type
from attncc.dialects.core.values import Val, binary, compare, emit, pack, unpack, where
from attncc.dialects.gpu.layouts import CHUNK

CHUNK_TYPE = "vector<4xi32>"


def allocate_shared(count: int, element: str) -> Val:
    type = parse_type(f"memref<{count}x{element}, #gpu.address_space<workgroup>>")
    return emit("memref.alloc", [], [type], operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 0]))[0]


def _low_word(x: Val) -> Val:
    """Recomputes an i64 offset in 32 bits, which gives the same value for any offset within a buffer."""
    if (owner := x.owner) is not None:
        if owner.name in ("arith.addi", "arith.muli"):
            return binary(owner.name.removeprefix("arith."), *map(_low_word, operands(owner)))
        if owner.name in ("arith.extsi", "arith.extui"):
            return operands(owner)[0].to("i32")
    return x.to("i32")


def _chunk_of(at: Val) -> Val:
    """`at // CHUNK`, with a constant term left where a driver can make it an immediate."""
    if at.owner is not None and at.owner.name == "arith.addi":
        start, step = operands(at.owner)
        if (known := step.constant) is not None and known > 0 and known % CHUNK == 0:
            return _chunk_of(start) + known // CHUNK
    return at // CHUNK


def _split(words: Sequence[Val], element: str) -> list[Val]:
    """The elements in 32-bit words."""
    if BITS[element] == 32:
        return [word.bitcast(element) for word in words]
    return [(word >> shift).to(element) for word in words for shift in range(0, 32, BITS[element])]


@dataclass(frozen=True)
class BufferMemory:
    """A tensor's binding. Each access views it as an array of the type that it moves."""

    name: str | None
    written: bool

    def _place(self, at: Val, element: str, count: int) -> list[Val]:
        view = launch.BufferOp.build(self.name, self.written, element if count == 1 else f"vector<{count}x{element}>")
        return [view, (_low_word(at) // (count * itemsize(element))).to("index")]

    def load(self, at: Val, element: str, count: int = 1) -> list[Val]:
        if count > 4:  # no vector is longer
            return _split(self.load(at, "i32", count * itemsize(element) // 4), element)
        place = self._place(at, element, count)
        (loaded,) = emit("memref.load", place, [place[0].type.element_type])
        return [loaded] if count == 1 else unpack(loaded)

    def store(self, at: Val, values: Sequence[Val]) -> None:
        whole = values[0] if len(values) == 1 else pack(values)
        emit("memref.store", [whole, *self._place(at, values[0].element, len(values))])

    def atomic(self, kind: str, at: Val, term: Val) -> None:
        """A 64-bit sum is two 32-bit atomics, as IREE enables no wider. The thread that overflows adds the carry."""
        if kind == "max":
            self._atomic_word(kind, at, term)
            return
        low = term.to("i32")
        before = self._atomic_word(kind, at, low)
        self._atomic_word(kind, at + 4, (term >> 32).to("i32") + compare("ult", before + low, before).to("i32"))

    def _atomic_word(self, kind: str, at: Val, term: Val) -> Val:
        number = {"sum": 1, "max": 6}[kind]  # addi and maxs, in arith's enum of atomic kinds
        return emit("memref.atomic_rmw", [term, *self._place(at, "i32", 1)], [term.type], kind=number)[0]


@dataclass(frozen=True)
class WorkgroupMemory:
    """An array of 16-byte chunks, from byte `start`. Arrays cannot alias, so each access moves a whole chunk."""

    chunks: Val
    start: int

    def place(self, at: Val) -> list[Val]:
        return [self.chunks, _chunk_of(at + self.start).to("index")]

    def load(self, at: Val, element: str, count: int = 1) -> list[Val]:
        found = _split(unpack(emit("memref.load", self.place(at), [parse_type(CHUNK_TYPE)])[0]), element)
        while len(found) > count:
            half = len(found) // 2
            upper = (at & half * itemsize(element)).ne(0)
            found = [where(upper, high, low) for low, high in zip(found[:half], found[half:], strict=True)]
        return found

    def store(self, at: Val, values: Sequence[Val]) -> None:
        assert len(values) * itemsize(values[0].element) == CHUNK
        emit("memref.store", [pack([x.bitcast("i32") for x in values]), *self.place(at)])
