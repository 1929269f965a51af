"""Sorts the arrays and numbers of one `attention` call into a symbolic graph's inputs and what is bound to them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from attncc.core.errors import ArgumentError
from attncc.dialects.graph import ALIGNMENTS, LENGTHS, PAGE_TABLES, Dim
from attncc.dialects.graph.attention import score_shape
from attncc.runtime.arrays import HOST, Array, describe
from attncc.runtime.replay import apply

from .options import SCALAR_CHECKS, Options
from .traced import Captured
from .tracer import Mod


class Input(NamedTuple):
    """An input that is named after an option stands for that option."""

    name: str
    shape: tuple[Dim, ...]
    dtype: str
    by_value: bool = False


class CallInputs:
    """`scores` is (B, Hq, Sq, Skv) in this call, and `symbols` is what the graph calls those sizes."""

    def __init__(self, q: Any, k: Any, v: Any, options: Options) -> None:
        self.inputs: list[Input] = []
        self.bound: dict[str, Any] = {}
        self.reads: dict[Hashable, str] = {}
        self.has_lengths = False
        heads: dict[int, str] = {}  # equal counts share a symbol, from which the compiler sees how heads are grouped
        for name, x, side, own in (("q", q, "q", "Hq"), ("k", k, "kv", "Hk"), ("v", v, "kv", "Hv")):
            array = describe(name, x)
            shape = array.shape
            if len(shape) == 3 and getattr(options, f"cu_seq_len_{side}") is not None:
                self.add(name, (f"S{side}", heads.setdefault(shape[1], own), shape[2]), array)
            elif len(shape) != 4:
                forms = f"[batch, heads, seq, dim], or [tokens, heads, dim] with cu_seq_len_{side}"
                raise ArgumentError(f"{name} has shape {shape}; it must be {forms}")
            elif name != "q" and getattr(options, f"page_table_{name}") is not None:
                self.add(name, (f"{name}.pages", heads.setdefault(shape[1], own), *shape[2:]), array)
            else:
                self.add(name, ("B", heads.setdefault(shape[1], own), f"S{side}", shape[3]), array)
        self.q: Array = self.bound["q"]
        self.scores: tuple[Any, ...] = (*self.q.shape[:3], self.bound["k"].shape[2])
        self.symbols: tuple[Dim, ...] = ("B", "Hq", "Sq", "Skv")
        for name in LENGTHS + PAGE_TABLES:
            if (x := getattr(options, name)) is not None:
                self._add_indices(name, describe_given(name, x))
        if len(self.inputs) > 3:
            self.scores = score_shape({name: array.shape for name, array in self.bound.items()})
            self.symbols = score_shape({x.name: x.shape for x in self.inputs})

    def _add_indices(self, name: str, array: Array) -> None:
        shape = array.shape
        if name in PAGE_TABLES:
            if len(shape) != 2 and (len(shape) != 4 or shape[1::2] != (1, 1)):
                raise ArgumentError(f"{name} has shape {shape}; it must be [B, pages] or [B, 1, pages, 1]")
            self.add(name, ("B", f"{name}.pages"), _axes(array, 0, len(shape) // 2))
            return
        size = "B + 1" if name.startswith("cu") else "B"
        if not shape or shape[1:] not in ((), (1, 1, 1)) or (size != "B" and not shape[0]):
            raise ArgumentError(f"{name} has shape {shape}; it must be [{size}] or [{size}, 1, 1, 1]")
        self.add(name, (size,), _axes(array, 0))
        self.has_lengths = True

    def add(self, name: str, shape: tuple[Dim, ...], array: Array) -> None:
        self.inputs.append(Input(name, tuple([n if type(n) is str else int(n) for n in shape]), array.dtype))
        self.bound[name] = array

    def add_value(self, name: str, number: float, dtype: str) -> None:
        self.inputs.append(Input(name, (), dtype, by_value=True))
        self.bound[name] = number

    def add_scalar(self, name: str, x: Any, dtype: str) -> None:
        """A number, or a tensor of one element. One on the host is read now, and so shares the numbers' kernel."""
        if isinstance(x := checked_scalar(name, x), Array):
            self.add(name, (), x)
        else:
            self.add_value(name, apply(ALIGNMENTS.index, x) if isinstance(x, str) else x, dtype)

    def add_score_shaped(self, name: str, x: Any) -> None:
        """Batch and heads broadcast by a stride of 0. Along queries or keys, the kernel is compiled to broadcast."""
        array = describe_given(name, x)
        missing, checked = 4 - len(array.shape), 2 if self.has_lengths else 4
        shape = (1,) * missing + array.shape
        if missing < 0 or any(size not in (1, full) for size, full in zip(shape[:checked], self.scores, strict=False)):
            raise ArgumentError(f"{name} has shape {array.shape}; it must broadcast to {self.scores}")
        strides = [step * (size != 1) for size, step in zip(shape, (0,) * missing + array.strides, strict=True)]
        sizes, symbols = list(self.scores), list(self.symbols)
        for axis in (2, 3):
            if shape[axis] not in (1, sizes[axis]):  # the runtime holds it to the longest length
                sizes[axis], symbols[axis] = shape[axis], shape[axis] and f"{name}.{axis}"
            elif strides[axis] == 0 and sizes[axis] > 1:
                sizes[axis] = symbols[axis] = 1
        self.add(name, tuple(symbols), replace(array, shape=tuple(sizes), strides=tuple(strides)))

    def add_bits(self, x: Any) -> None:
        array = describe_given("block_mask", x)
        if len(array.shape) != 4 or any(
            n not in (1, full) for n, full in zip(array.shape, self.scores[:2], strict=False)
        ):
            allowed = f"[{self.scores[0]} or 1, {self.scores[1]} or 1, ceil(Sq / 128), ceil(Skv / 1024)]"
            raise ArgumentError(f"block_mask has shape {array.shape}; it must be {allowed}")
        spread = replace(array, shape=(*self.scores[:2], *array.shape[2:]), strides=array.steps)
        self.add("block_mask", (*self.symbols[:2], "block_mask.2", "block_mask.3"), spread)

    def add_sinks(self, x: Any) -> None:
        array, heads = describe_given("sinks", x), self.scores[1]
        if array.shape not in ((heads,), (1, heads, 1, 1)):
            raise ArgumentError(f"sinks has shape {array.shape}; it must be ({heads},) or (1, {heads}, 1, 1)")
        self.add("sinks", ("Hq",), _axes(array, len(array.shape) // 4))

    def add_slopes(self, x: Any) -> None:
        array, (batch, heads) = describe_given("alibi", x), self.scores[:2]
        if array.shape not in ((heads,), (1, heads), (batch, heads)):
            raise ArgumentError(f"alibi has shape {array.shape}; it must be ({heads},) or ({batch}, {heads})")
        self.add("alibi", self.symbols[:2], replace(array, shape=(batch, heads), strides=(0, *array.steps)[-2:]))

    def add_reads(self, mod: Mod) -> Mod:
        """An axis that `i` or `j` walks exactly is known to be in range, so the kernel loads it a tile at a time.

        An array that is walked in two ways, as in `document[i] == document[j]`, is therefore two inputs.
        """
        lengths, symbols = (dict(zip("ij", sizes[2:], strict=True)) for sizes in (self.scores, self.symbols))
        names = {}
        for read, source in mod.reads.items():
            walks = tuple(
                symbols[index.argument] if lengths.get(index.argument) == size else None
                for index, size in zip(read.operands, source.shape, strict=True)
            )
            name = self.reads.get(key := self.read_key(mod, source, walks))
            if name is None:
                name = self.reads[key] = f"capture{len(self.reads)}"
                array = describe(f"a tensor in {mod.option}", source)
                if array.size == 0 and 0 not in self.scores:
                    raise ArgumentError(f"{mod.option} reads an array of shape {array.shape}; it must not be empty")
                if not walks and array.device == HOST and array.dtype in ("f64", "f32", "i64", "i32"):
                    self.add_value(name, array.item(), array.dtype)  # PyTorch mixes these with any device
                else:
                    self.add(name, tuple(walk or f"{name}.{axis}" for axis, walk in enumerate(walks)), array)
            names[read] = name
        return Mod(mod.option, mod.nodes, mod.result, names)

    def read_key(self, mod: Mod, source: Any, walks: Hashable) -> Hashable:
        """Reads with equal keys share an input."""
        return id(source), walks


def checked_scalar(name: str, x: Any) -> Any:
    """The option's value, or if only a device holds that, its array without axes."""
    if isinstance(x, int | float | str):
        return x
    array = describe_given(name, x)
    if array.size != 1:
        shown = "a bound of window" if name in ("left", "right") else name
        raise ArgumentError(f"{shown} has shape {array.shape}; it must have one element")
    if array.device != HOST:
        return replace(array, shape=(), strides=())
    return apply(SCALAR_CHECKS[name], array.item()) or 0


def _axes(array: Array, *axes: int) -> Array:
    """Without its other axes, which have one element each."""
    if len(axes) == len(array.shape):
        return array
    return replace(array, shape=tuple(array.shape[n] for n in axes), strides=tuple(array.strides[n] for n in axes))


def describe_given(name: str, x: Any) -> Array:
    return describe(name, x.array if isinstance(x, Captured) else x)
