"""Sorts the arrays and numbers of one `attention` call into a symbolic graph's inputs and what is bound to them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from attncc.core.errors import ArgumentError
from attncc.core.options import LENGTHS, OPTIONS, PAGE_TABLES, PER_KV_HEAD, check_value
from attncc.dialects.graph import Dim
from attncc.dialects.graph.attention import index_shape_rule, score_shape
from attncc.runtime.arrays import HOST, Array, describe
from attncc.runtime.replay import apply

from .options import ParsedOptions, is_tensor
from .traced import Captured
from .tracer import Mod


class Input(NamedTuple):
    """A graph input. One that is named after an option supplies that option."""

    name: str
    shape: tuple[Dim, ...]
    dtype: str
    by_value: bool = False


class CallInputs:
    """`scores` is (B, Hq, Sq, Skv) in this call, and `symbols` is what the graph calls those sizes.

    A `general` call is not specialised on sizes that happen to be equal or 1, so its graph serves all others too.
    """

    def __init__(self, q: Any, k: Any, v: Any, options: ParsedOptions, general: bool = False) -> None:
        self.general = general
        self.inputs: list[Input] = []
        self.bound: dict[str, Any] = {}
        self.reads: dict[Hashable, str] = {}
        self.has_lengths = any(getattr(options, name) is not None for name in LENGTHS)
        heads: dict[int, str] = {}  # equal counts share a symbol, so the compiler can tell MHA from GQA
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
        if rule := index_shape_rule(name, array.shape):
            raise ArgumentError(f"{name} has shape {array.shape}; it must be {rule}")
        if name in PAGE_TABLES:
            self.add(name, ("B", f"{name}.pages"), _axes(array, 0, len(array.shape) // 2))
        else:
            self.add(name, ("B + 1" if name.startswith("cu") else "B",), _axes(array, 0))

    def add(self, name: str, shape: tuple[Dim, ...], array: Array) -> None:
        self.inputs.append(Input(name, tuple([n if type(n) is str else int(n) for n in shape]), array.dtype))
        self.bound[name] = array

    def add_value(self, name: str, number: float, dtype: str) -> None:
        self.inputs.append(Input(name, (), dtype, by_value=True))
        self.bound[name] = number

    def add_scalar(self, name: str, x: Any, dtype: str) -> None:
        """Adds a number or a one-element tensor. A host tensor is read now, so it uses the same kernel as a number."""
        if is_per_head(name, x) or self._spans_heads(name, x):
            self._add_per_kv_head(name, describe_given(name, x))
        elif isinstance(x := checked_scalar(name, x), Array):
            self.add(name, (), x)
        else:
            self.add_value(name, apply(OPTIONS[name].choices.index, x) if isinstance(x, str) else x, dtype)

    def _spans_heads(self, name: str, x: Any) -> bool:
        """A [1, 1] beside q counts as [B, heads], so that MQA has the same kernel for one sequence as for more."""
        array = describe_given(name, x) if name in PER_KV_HEAD and is_tensor(x) else None
        return array is not None and len(array.shape) == 2 and array.device == self.q.device

    def _add_per_kv_head(self, name: str, array: Array) -> None:
        """It broadcasts by strides of 0."""
        source = next(x for x in self.inputs if x.name == OPTIONS[name].heads_of)
        full = self.scores[0], self.bound[source.name].shape[1]
        if len(array.shape) > 2 or any(n not in (1, m) for n, m in zip(array.shape[::-1], full[::-1], strict=False)):
            allowed = f"have one element, or broadcast to {full}: the batch, and the heads of {source.name}"
            raise ArgumentError(f"{name} has shape {array.shape}; it must {allowed}")
        self.add(name, (self.symbols[0], source.shape[1]), replace(array, shape=full, strides=(0, *array.steps)[-2:]))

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
            if self.general:
                if self.has_lengths:  # without the bounds that keep a size from broadcasting
                    sizes[axis], symbols[axis] = shape[axis], f"any.{name}.{axis}"
            elif shape[axis] not in (1, sizes[axis]):  # the runtime checks it against the longest length
                sizes[axis], symbols[axis] = shape[axis], shape[axis] and f"{name}.{axis}"
            elif strides[axis] == 0 and sizes[axis] > 1:
                sizes[axis] = symbols[axis] = 1
        self.add(name, tuple(symbols), replace(array, shape=tuple(sizes), strides=tuple(strides)))

    def add_bits(self, name: str, x: Any) -> None:
        array = describe_given(name, x)
        if len(array.shape) != 4 or any(
            n not in (1, full) for n, full in zip(array.shape, self.scores[:2], strict=False)
        ):
            allowed = f"[{self.scores[0]} or 1, {self.scores[1]} or 1, ceil(Sq / 128), ceil(Skv / 1024)]"
            raise ArgumentError(f"{name} has shape {array.shape}; it must be {allowed}")
        spread = replace(array, shape=(*self.scores[:2], *array.shape[2:]), strides=array.steps)
        self.add(name, (*self.symbols[:2], f"{name}.2", f"{name}.3"), spread)

    def add_per_head(self, name: str, x: Any) -> None:
        array, heads = describe_given(name, x), self.scores[1]
        if array.shape not in ((heads,), (1, heads, 1, 1)):
            raise ArgumentError(f"{name} has shape {array.shape}; it must be ({heads},) or (1, {heads}, 1, 1)")
        self.add(name, ("Hq",), _axes(array, len(array.shape) // 4))

    def add_slopes(self, name: str, x: Any) -> None:
        array, (batch, heads) = describe_given(name, x), self.scores[:2]
        if array.shape not in ((heads,), (1, heads), (batch, heads)):
            raise ArgumentError(f"{name} has shape {array.shape}; it must be ({heads},) or ({batch}, {heads})")
        self.add(name, self.symbols[:2], replace(array, shape=(batch, heads), strides=(0, *array.steps)[-2:]))

    def add_reads(self, mod: Mod) -> Mod:
        """Adds a mod's captures. An axis of length Sq indexed by `i` (or Skv by `j`) is in range, and loads by tiles.

        An array that is indexed in two ways, as in `document[i] == document[j]`, is therefore two inputs.
        """
        lengths, symbols = (dict(zip("ij", sizes[2:], strict=True)) for sizes in (self.scores, self.symbols))
        names = {}
        for read, source in mod.reads.items():
            axes = tuple(
                symbols[index.argument] if not self.general and lengths.get(index.argument) == size else None
                for index, size in zip(read.operands, source.shape, strict=True)
            )
            name = self.reads.get(key := self.read_key(mod, source, axes))
            if name is None:
                name = self.reads[key] = f"capture{len(self.reads)}"
                array = describe(f"a tensor in {mod.option}", source)
                if array.size == 0 and 0 not in self.scores:
                    raise ArgumentError(f"{mod.option} reads an array of shape {array.shape}; it must not be empty")
                if not axes and array.device == HOST and array.dtype in ("f64", "f32", "i64", "i32"):
                    self.add_value(name, array.item(), array.dtype)  # PyTorch mixes these with any device
                else:
                    self.add(name, tuple(symbol or f"{name}.{axis}" for axis, symbol in enumerate(axes)), array)
            names[read] = name
        return Mod(mod.option, mod.nodes, mod.result, names)

    def read_key(self, mod: Mod, source: Any, axes: Hashable) -> Hashable:
        """Reads with equal keys share an input."""
        return id(source), axes


def is_per_head(name: str, x: Any) -> bool:
    """Whether an option that may be a number is a tensor with a number for each sequence or KV head."""
    return name in PER_KV_HEAD and is_tensor(x) and describe_given(name, x).size != 1


def checked_scalar(name: str, x: Any) -> Any:
    """The option's checked value, or a 0-d array if the value is in device memory."""
    if isinstance(x, int | float | str):
        return x
    array = describe_given(name, x)
    if array.size != 1:
        shown = "a bound of window" if name in ("left", "right") else name
        raise ArgumentError(f"{shown} has shape {array.shape}; it must have one element")
    if array.device != HOST:
        return replace(array, shape=(), strides=())
    return apply(check_value, name, array.item()) or 0


def _axes(array: Array, *axes: int) -> Array:
    """Keeps only `axes`. The others must have size 1."""
    if len(axes) == len(array.shape):
        return array
    return replace(array, shape=tuple(array.shape[n] for n in axes), strides=tuple(array.strides[n] for n in axes))


def describe_given(name: str, x: Any) -> Array:
    return describe(name, x.array if isinstance(x, Captured) else x)
