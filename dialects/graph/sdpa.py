"""`attn.sdpa`: the attention node as the user wrote it, with all its options."""

from __future__ import annotations

from collections.abc import Callable

from attncc.dialects.core.op import Attr, OptionalRegion
from attncc.dialects.core.types import dtype_name
from attncc.dialects.core.values import Val

from .attention import LENGTHS, PAGE_TABLES, AttentionOp, may_equal
from .mods import verify_mod
from .tensors import Dim, shape_of

LARGEST_FACTOR = {"f32": 1e30, "f64": 1e300}  # by accumulator, of a scale or a cap: score / cap must not underflow
ALIGNMENTS = ("top_left", "bottom_right")  # a tensor holds the position in this list
FILL_LIMIT = -8192.0  # a bias below it stands for a mask, so its score skips the cap and the score mod
MASK_TILE = 128  # each bit of a block mask keeps a square of scores with this side

FACTORS = ("dropout_scale", "descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")
SCORE_SHAPED = ("bias", "mask", "dropout_mask")
_INTEGERS = ("left", "right", "align", "seed", "offset")
_SINGLE = ("scale", "softcap", *FACTORS, *_INTEGERS)


class SdpaOp(AttentionOp):
    """Scaled dot-product attention with its options.

    An option that is a tensor is an extra operand, named by `inputs`; otherwise it is the attribute of that name.
    `left` and `right` are the window's bounds, -1 for none. Without a scale it is 1/sqrt(d_qk).
    """

    NAME = "attn.sdpa"
    TENSOR_OPTIONS = (*SCORE_SHAPED, *_SINGLE, "alibi", "sinks", "block_mask", *LENGTHS, *PAGE_TABLES)

    score_mod = OptionalRegion()  # (score, b, h, i, j) -> score
    mask_mod = OptionalRegion()  # (b, h, i, j) -> keep
    scale = Attr[float | None](float, None)
    softcap = Attr[float | None](float, None)
    causal = Attr[bool](bool, False)
    left = Attr[int](int, -1)
    right = Attr[int](int, -1)
    align = Attr[str](str, "top_left")
    alibi = Attr[bool](bool, False)  # the standard slopes
    dropout = Attr[float](float, 0.0)
    seed, offset = Attr[int | None](int, None), Attr[int | None](int, None)  # 64 bits each, held as signed
    dropout_scale = Attr[float | None](float, None)
    descale_q, descale_k = Attr[float | None](float, None), Attr[float | None](float, None)
    descale_v, descale_s = Attr[float | None](float, None), Attr[float | None](float, None)
    scale_s, scale_o = Attr[float | None](float, None), Attr[float | None](float, None)

    @property
    def options(self) -> dict[str, Val]:
        """The extra inputs that are options."""
        return self.tensors

    @property
    def window(self) -> tuple[int | str, ...]:
        """Left, right and align, each a number or the name of an input, if that may hide keys from every query."""
        fixed = {"left": self.left, "right": self.right, "align": ALIGNMENTS.index(self.align)}
        left, right, align = (name if name in self.inputs else number for name, number in fixed.items())
        right, (queries, keys) = 0 if self.causal else right, self.score_shape[2:]
        no_spare_keys = queries >= keys if isinstance(queries, int) and isinstance(keys, int) else queries == keys
        hides = (left != -1 and align != 0) or (right != -1 and align != 1)
        return (left, right, align) if hides and (self.has_lengths or not no_spare_keys) else ()

    def verify(self) -> None:
        super().verify()
        for name, tensor in self.options.items():
            self.require(name in self.TENSOR_OPTIONS, f"has the input {name!r}; it takes {self.TENSOR_OPTIONS}")
            if name not in LENGTHS + PAGE_TABLES:
                self._verify_type(name, tensor)
                self._verify_shape(name, shape_of(tensor))
        largest, softcap = LARGEST_FACTOR[self.accumulator], self.softcap or 0
        for name in ("scale", *FACTORS):
            factor = getattr(self, name) or 0
            self.require(abs(factor) <= largest, f"{name} is {factor}; it must be from {-largest:g} to {largest:g}")
        fits = softcap == 0 or 1 / largest <= softcap <= largest
        self.require(fits, f"softcap is {softcap}; it must be 0 or from {1 / largest:g} to {largest:g}")
        for name, bound in (("left", self.left), ("right", self.right)):
            self.require(bound >= -1, f"{name} is {bound}; it must be at least 0, or -1 for no bound")
        self._verify_dropout()
        self.require_choice("align", ALIGNMENTS)
        self.verify_region("score_mod", self.score_mod, ["f64"] + ["i64"] * 4, ["f64"])
        self.verify_region("mask_mod", self.mask_mod, ["i64"] * 4, ["i1"])
        for name, block in (("score_mod", self.score_mod), ("mask_mod", self.mask_mod)):
            if block is not None:
                verify_mod(self, name, block)

    def spanning(self, least: Callable[[Dim], int]) -> list[Val]:
        """The tensors like the scores in which only an axis of the number 1 broadcasts along queries or keys.

        A symbol of a tensor's own may turn out to be 1 too, unless its `least` value rules that out. rng_dump reads
        dropout_mask past the lengths, where it may have ended.
        """

        def is_settled(size: Dim, full: Dim) -> bool:
            return isinstance(size, int) or size == full or least(size) > 1

        dumps = any(name == "rng_dump" and x.users for name, x in zip(self.outputs, self.results, strict=True))
        tensors = [x for name, x in self.tensors.items() if name in (("bias", "mask") if dumps else SCORE_SHAPED)]
        return [x for x in tensors if all(map(is_settled, shape_of(x)[::-1], self.score_shape[:1:-1]))]

    def _verify_dropout(self) -> None:
        dropout = self.dropout
        self.require(0 <= dropout < 1, f"dropout is {dropout}; it must be at least 0 and below 1")
        if dropout:
            for name in ("dropout_mask", "dropout_scale"):
                absent = name not in self.inputs and name not in self.operation.attributes
                self.require(absent, f"{name} is given and dropout is {dropout}; with {name}, dropout must be 0")
            seeded = "seed" in self.inputs or self.seed is not None
            self.require(seeded, f"dropout is {dropout} and there is no seed; a graph needs an integer or a tensor")

    def _verify_type(self, name: str, tensor: Val) -> None:
        if name == "mask":
            fits, allowed = tensor.element == "i1", "bool (to add numbers to the scores, use bias)"
        elif name == "block_mask":
            fits, allowed = tensor.element == "i8", "u8"
        elif name in _INTEGERS:
            fits, allowed = tensor.element in ("i32", "i64"), "i32 or i64"
        else:
            fits = tensor.is_float or name == "dropout_mask"
            allowed = "a float type" + " (to hide keys by bools, use mask)" * (name == "bias")
        self.require(fits, f"{name} has type {dtype_name(tensor.element)}; it must be {allowed}")

    def _verify_shape(self, name: str, shape: tuple[Dim, ...]) -> None:
        scores = self.score_shape
        batch, heads, queries, keys = scores
        # A size that only arithmetic gives has no name that the user could repeat, so the runtime compares it.
        named = {size for stored in self.stored_shapes.values() for size in stored}

        def spans(size: Dim, full: Dim) -> bool:
            return size in (1, full) or (isinstance(full, str) and full not in named)

        if name in SCORE_SHAPED:
            padded = (1,) * (4 - len(shape)) + shape
            if isinstance(padded[0], str) and padded[0] not in named:  # 1 or B: the runtime checks, and reads clamp
                padded = (1, *padded[1:])
            fits = len(shape) <= 4 and all(map(spans, padded[: 2 if self.has_lengths else 4], scores))
            allowed = f"broadcast to {scores}"
        elif name == "block_mask":
            rows = -(-queries // MASK_TILE) if isinstance(queries, int) else "ceil(Sq / 128)"
            columns = -(-keys // (8 * MASK_TILE)) if isinstance(keys, int) else "ceil(Skv / 1024)"
            fits = len(shape) == 4 and spans(shape[0], batch) and spans(shape[1], heads)
            fits = fits and (self.has_lengths or all(map(may_equal, shape[2:], (rows, columns))))
            allowed = f"be [{batch} or 1, {heads} or 1, {rows}, {columns}]"
        elif name == "alibi":
            fits = shape[-1:] == (heads,) and len(shape) <= 2 and all(spans(size, batch) for size in shape[:-1])
            allowed = f"be ({heads},) or ({batch}, {heads})"
        elif name == "sinks":
            fits, allowed = shape in ((heads,), (1, heads, 1, 1)), f"be ({heads},) or (1, {heads}, 1, 1)"
        else:
            fits, allowed = all(size == 1 for size in shape), "have one element"
        self.require(fits, f"{name} has shape {shape}; it must {allowed}")
