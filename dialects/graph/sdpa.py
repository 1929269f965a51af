"""`attn.sdpa`: the attention node as the user wrote it, with all its options."""

from __future__ import annotations

from collections.abc import Callable

from attncc.core.dtypes import FLOATS
from attncc.core.options import (
    ALIGNMENTS,
    LARGEST_FACTOR,
    LENGTHS,
    LIMITS,
    MASK_TILE,
    OPTIONS,
    PAGE_TABLES,
    SCORE_SHAPED,
    TENSOR_OPTIONS,
    GivenAs,
)
from attncc.dialects.core.op import Attr, OptionalRegion
from attncc.dialects.core.types import dtype_name
from attncc.dialects.core.values import Val

from .attention import AttentionOp, may_equal
from .mods import verify_mod
from .tensors import Dim, shape_of

FILL_LIMIT = -8192.0  # a bias below it stands for a mask, so its score skips the cap and the score mod
_OPTION_ATTRIBUTES = {
    name: Attr(x.attribute, x.default) for name, x in OPTIONS.items() if x.attribute and name not in vars(AttentionOp)
}


class SdpaOp(AttentionOp):
    """Scaled dot-product attention with its options.

    An option that is a tensor is an extra operand, named by `inputs`; otherwise it is the attribute of that name.
    `left` and `right` are the window's bounds, -1 for none. Without a scale it is 1/sqrt(d_qk).
    """

    NAME = "attn.sdpa"

    score_mod = OptionalRegion()  # (score, b, h, i, j) -> score
    mask_mod = OptionalRegion()  # (b, h, i, j) -> keep
    vars().update(_OPTION_ATTRIBUTES)
    scale: float | None  # these annotations type the ones that passes read by name
    softcap: float | None
    causal: bool
    left: int
    right: int
    seed: int | None
    align: str
    alibi: bool  # true for the standard slopes
    dropout: float

    @property
    def options(self) -> dict[str, Val]:
        """The extra inputs that are options."""
        return self.tensors

    @property
    def window(self) -> tuple[int | str, ...]:
        """(left, right, align), each a number or an input's name; empty unless some key may be outside all windows."""
        fixed = {"left": self.left, "right": self.right, "align": ALIGNMENTS.index(self.align)}
        left, right, align = (name if name in self.inputs else number for name, number in fixed.items())
        right, (queries, keys) = 0 if self.causal else right, self.score_shape[2:]
        no_spare_keys = queries >= keys if isinstance(queries, int) and isinstance(keys, int) else queries == keys
        hides = (left != -1 and align != 0) or (right != -1 and align != 1)
        return (left, right, align) if hides and (self.has_lengths or not no_spare_keys) else ()

    def verify(self) -> None:
        super().verify()
        for name, tensor in self.options.items():
            self.require(name in TENSOR_OPTIONS, f"has the input {name!r}; it takes {TENSOR_OPTIONS}")
            if name not in LENGTHS + PAGE_TABLES:
                self._verify_type(name, tensor)
                self._verify_shape(name, shape_of(tensor))
        for name, limits in LIMITS.items():
            if isinstance(x := getattr(self, name), int | float):
                rule = limits.violated_by(x, LARGEST_FACTOR[self.accumulator])
                self.require(not rule, f"{name} is {x}; it must be {rule}")
        self._verify_dropout()
        self.verify_region("score_mod", self.score_mod, ["f64"] + ["i64"] * 4, ["f64"])
        self.verify_region("mask_mod", self.mask_mod, ["i64"] * 4, ["i1"])
        for name, block in (("score_mod", self.score_mod), ("mask_mod", self.mask_mod)):
            if block is not None:
                verify_mod(self, name, block)

    def in_bounds(self, least: Callable[[Dim], int]) -> list[Val]:
        """The score-shaped tensors whose query and key axes are each statically 1, or known to span the scores.

        A symbol that only this tensor has may be 1 at run time, unless its `least` value rules that out. rng_dump reads
        dropout_mask past the lengths, where that tensor may have ended.
        """

        def is_known(size: Dim, full: Dim) -> bool:
            return isinstance(size, int) or size == full or least(size) > 1

        dumps = any(name == "rng_dump" and x.users for name, x in zip(self.outputs, self.results, strict=True))
        tensors = [x for name, x in self.tensors.items() if name in (("bias", "mask") if dumps else SCORE_SHAPED)]
        return [x for x in tensors if all(map(is_known, shape_of(x)[::-1], self.score_shape[:1:-1]))]

    def _verify_dropout(self) -> None:
        if dropout := self.dropout:
            for name in ("dropout_mask", "dropout_scale"):
                absent = name not in self.inputs and name not in self.operation.attributes
                self.require(absent, f"{name} is given and dropout is {dropout}; with {name}, dropout must be 0")
            seeded = "seed" in self.inputs or self.seed is not None
            self.require(seeded, f"dropout is {dropout} and there is no seed; a graph needs an integer or a tensor")

    def _verify_type(self, name: str, tensor: Val) -> None:
        option, dtype = OPTIONS[name], dtype_name(tensor.element)
        allowed = "a float type" if option.elements == FLOATS else " or ".join(option.elements)
        advice = option.advice and f" ({option.advice})"
        self.require(dtype in option.elements, f"{name} has type {dtype}; it must be {allowed}{advice}")

    def _verify_shape(self, name: str, shape: tuple[Dim, ...]) -> None:
        kind, scores = OPTIONS[name].kind, self.score_shape
        batch, heads, queries, keys = scores
        # A derived size has no symbol that the user could repeat, so the runtime compares it.
        named = {size for stored in self.stored_shapes.values() for size in stored}

        def spans(size: Dim, full: Dim) -> bool:
            return size in (1, full) or (isinstance(full, str) and full not in named)

        if kind is GivenAs.SCORES:
            padded = (1,) * (4 - len(shape)) + shape
            if isinstance(padded[0], str) and padded[0] not in named:  # 1 or B: the runtime checks, and reads clamp
                padded = (1, *padded[1:])
            fits = len(shape) <= 4 and all(map(spans, padded[: 2 if self.has_lengths else 4], scores))
            allowed = f"broadcast to {scores}"
        elif kind is GivenAs.BLOCK_BITS:
            rows = -(-queries // MASK_TILE) if isinstance(queries, int) else "ceil(Sq / 128)"
            columns = -(-keys // (8 * MASK_TILE)) if isinstance(keys, int) else "ceil(Skv / 1024)"
            fits = len(shape) == 4 and spans(shape[0], batch) and spans(shape[1], heads)
            fits = fits and (self.has_lengths or all(map(may_equal, shape[2:], (rows, columns))))
            allowed = f"be [{batch} or 1, {heads} or 1, {rows}, {columns}]"
        elif kind is GivenAs.SLOPES:
            fits = shape[-1:] == (heads,) and len(shape) <= 2 and all(spans(size, batch) for size in shape[:-1])
            allowed = f"be ({heads},) or ({batch}, {heads})"
        elif kind is GivenAs.PER_KV_HEAD:
            full = batch, shape_of(getattr(self, OPTIONS[name].heads_of))[1]
            fits = all(size == 1 for size in shape) or (len(shape) <= 2 and all(map(spans, shape[::-1], full[::-1])))
            allowed = f"have one element, or broadcast to {full}"
        elif kind is GivenAs.PER_HEAD:
            fits, allowed = shape in ((heads,), (1, heads, 1, 1)), f"be ({heads},) or (1, {heads}, 1, 1)"
        else:
            fits, allowed = all(size == 1 for size in shape), "have one element"
        self.require(fits, f"{name} has shape {shape}; it must {allowed}")
