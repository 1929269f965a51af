"""`attn.flash`: attention whose options have become hooks, regions of scalar code that tiling inlines in the loop."""

from __future__ import annotations

from typing import ClassVar

from attncc.core.options import LENGTHS, PAGE_TABLES

from .core.control import arguments, yielded
from .core.op import Attr, Op, Operand, Operands, OptionalRegion, Region
from .core.types import parse_type
from .core.values import Val
from .graph import AttentionOp, Dim, ReadOp
from .graph.backward import SAVED, GradientsOp

# What each hook takes and gives. "s" is a real number, "keep" a boolean, "wide" any number of i64, and any other name
# an index.
SIGNATURES = {
    "score": ("s b h i j", "s"),
    "factor": ("b h", "s"),
    "mask": ("b h i j", "keep"),
    "key_range": ("b h i i", "j j"),
    "is_full": ("b h i i j j", "keep"),
    "non_empty": ("b h i i j j", "keep"),
    "terms": ("b h i j", "wide"),
    "sink": ("b h", "s"),
    "dropout_keep": ("b h i j", "keep"),
    "out_scales": ("b h", "s s"),
    "gradient_scale": ("b h", "s"),
    "gradient": ("s s b h i j", "s"),
    "possible": ("b h i j", "keep keep"),
}
ADDRESSING = LENGTHS + PAGE_TABLES


def hook_types(names: str, real: str, index: str) -> list[str]:
    return [{"s": real, "keep": "i1", "wide": "i64"}.get(name, index) for name in names.split()]


class FlashOp(AttentionOp):
    """where(dropout_keep, softmax(where(mask, factor * score(q @ k.T), -inf), sink), 0) @ v * out_scales.

    factor      is the last multiplication of the score, which is folded into the scale of exp2
    key_range   takes a block's first and last query, and gives a [start, stop) outside which they see no key
    is_full     also takes a first and a last key, and is true only if the mask keeps that whole block
    non_empty   takes the same, and is false only if the mask hides that whole block
    terms       gives integers that depend on only one of i and j. Those two hooks may take their `attn.summary`
    out_scales  are the factors of the output before and after `amax_o` is taken

    Its extra inputs say where sequences lie (ADDRESSING). `in_bounds` names tensors that have an element for every
    query and key within the lengths. With `banded` (causal, sliding window), only the edges of `key_range` are masked.

    `window` is there if some keys may lie outside the window of every query, and so must not be loaded. It holds the
    left bound, the right one and the alignment, each as a number or as the name of an input.
    """

    NAME = "attn.flash"
    score = Region()
    mask = OptionalRegion()
    key_range = OptionalRegion()
    is_full = OptionalRegion()
    non_empty = OptionalRegion()
    factor = OptionalRegion()
    sink = OptionalRegion()
    dropout_keep = OptionalRegion()
    out_scales = OptionalRegion()
    terms = OptionalRegion()
    in_bounds = Attr[tuple[str, ...]](tuple, (), items=(str,))
    banded = Attr[bool](bool, False)
    window = Attr[tuple[int | str, ...]](tuple, (), items=(int, str))

    @property
    def narrowed(self) -> bool:
        """Hooks start out on f64 and i64, and narrow-types takes them to the accumulator's type and i32."""
        return [x.element for x in arguments(self.score)[1:2]] == ["i32"]

    def takes(self, name: str) -> bool:
        return name in ADDRESSING or name in self.window

    def verify(self) -> None:
        super().verify()
        for name in self.inputs:
            self.require(self.takes(name), f"has the input {name!r}; it takes {', '.join(ADDRESSING)}")
        named = all(isinstance(x, int) or x in self.inputs for x in self.window)
        self.require(len(self.window) in (0, 3) and named, "window must hold three numbers or names of inputs")
        types = (self.accumulator, "i32") if self.narrowed else ("f64", "i64")
        for name, (takes, gives) in SIGNATURES.items():
            block = getattr(self, name, None)
            count = len(yielded(block)) if gives == "wide" and block is not None and len(block.operations) else 1
            self.verify_region(name, block, hook_types(takes, *types), hook_types(gives, *types) * count)


class FlashBackwardOp(GradientsOp, FlashOp):
    """The gradients of an `attn.flash` with the same hooks. The tensors that get one are among its inputs.

    gradient        takes q @ k.T and a cotangent, and gives the score hook's VJP for q @ k.T. The VJP for each
                    `attn.grad_read` goes to an `attn.accumulate`.
    gradient_scale  is a factor that `gradient` leaves out, the same for a GQA group; dQ and dK get it at the end
    """

    NAME = "attn.flash_backward"
    gradient = OptionalRegion()
    gradient_scale = OptionalRegion()

    def takes(self, name: str) -> bool:
        return super().takes(name) or name in SAVED or f"d{name}" in self.outputs


class CheckReadsOp(FlashOp):
    """Bounds-checks the reads in the mods of the preceding node, whose results are among its inputs.

    score      gives 0, or 1 + the index in `faults` of a read that is out of range at this (b, h, i, j)
    mask       is false only where the score is 0, whatever the product
    possible   takes the last index of each axis. It tells whether any fault can happen, and any that depends on h

    `sizes` has the size of the axis that each of `faults` is about.
    """

    NAME, RESULTS = "attn.check_reads", 0
    possible = Region()
    faults = Attr[tuple[str, ...]](tuple, items=(str,))
    sizes = Attr[tuple[Dim, ...]](tuple, items=(int, str))

    @property
    def checked(self) -> dict[str, Val]:
        return {name: x for name, x in self.tensors.items() if not FlashOp.takes(self, name)}

    def takes(self, name: str) -> bool:
        return True

    def verify(self) -> None:
        super().verify()
        self.require(len(self.faults) == len(self.sizes), "needs a size for each fault")


class GradReadOp(ReadOp):
    """A read of a bias or capture that requires grad. Its gradient goes to the node's `output`."""

    NAME = "attn.grad_read"
    output = Attr[str](str)


class AccumulateOp(Op):
    """Adds `value` to `output`, the gradient of `tensor`, at the element that a read of those indices gives."""

    NAME, RESULTS = "attn.accumulate", 0
    value, tensor = Operand(), Operand()
    indices = Operands()
    output = Attr[str](str)

    def verify(self) -> None:
        self.require(self.value.is_float and not self.value.shape, "adds one float")
        self.require(len(self.indices) == len(self.tensor.shape), "needs an index for each axis of the tensor")


class SummaryOp(Op):
    """In `is_full` or `non_empty`: a bound on a result of the `terms` hook, over the block's queries or its keys.

    It is at most their "min", at least their "max", or has the bits of their "or". UNKNOWN bounds any.
    """

    NAME, PURE = "attn.summary", True
    UNKNOWN: ClassVar = {"min": -(2**63), "max": 2**63 - 1, "or": -1}
    term = Attr[int](int)
    kind = Attr[str](str)

    @classmethod
    def build(cls, term: int, kind: str) -> Val:
        return cls.create([], [parse_type("i64")], term=term, kind=kind).result

    def verify(self) -> None:
        self.require(self.kind in self.UNKNOWN, f'kind is {self.kind!r}; it must be "min", "max" or "or"')
        self.require(str(self.result.type) == "i64", "gives an i64")
        flash = FlashOp.match(self.operation.parent)
        count = len(yielded(flash.terms)) if flash and flash.terms is not None else 0
        self.require(0 <= self.term < count, f"term is {self.term}; the terms hook gives {count}")


class KvHeadOp(Op):
    """In a hook, the head of k or v that query head `h` reads: h // group size. A GQA group agrees on it."""

    NAME, PURE = "attn.kv_head", True
    h = Operand()
    of = Attr[str](str)

    def verify(self) -> None:
        self.require(self.of in ("k", "v"), f'of is {self.of!r}; it must be "k" or "v"')
        self.require(
            {str(self.h.type), str(self.result.type)} in ({"i32"}, {"i64"}), "takes and gives an i32 or an i64"
        )


class LengthOp(Op):
    """In a hook, how many queries (axis 2 of the scores) or keys (axis 3) sequence `b` has."""

    NAME, PURE = "attn.length", True
    b = Operand()
    axis = Attr[int](int)

    def verify(self) -> None:
        self.require(self.axis in (2, 3), f"axis is {self.axis}; it must be 2 for queries or 3 for keys")
        self.require(str(self.result.type) in ("i32", "i64"), "gives an i32 or an i64")
