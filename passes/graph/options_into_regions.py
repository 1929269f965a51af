"""options-into-regions: every option of `attn.sdpa` becomes code in the hooks of `attn.flash`.

Before:  sdpa(q, k, v, bias) {scale = 0.5, causal}
After:   flash(q, k, v)  score: s * 0.5 + bias[b, h, i, j]  mask: j <= i

Only lengths, page tables and the window stay, since they decide what is loaded. Results that nothing uses are dropped,
and so is a node left with none. One whose mods may read out of range is followed by a check (see `read_checks.py`).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from iree.compiler import ir

from attncc.core.options import MASK_TILE, OPTIONS
from attncc.core.variant import MAX_DIM
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, apply, binary, constant, maximum, minimum, where
from attncc.dialects.flash import ADDRESSING, FlashBackwardOp, FlashOp, GradReadOp, KvHeadOp, LengthOp
from attncc.dialects.graph import FILL_LIMIT, DimOp, GraphOp, ReadOp, SdpaOp, TensorOp, shape_of
from attncc.dialects.graph.backward import SAVED, SdpaBackwardOp, is_capture
from attncc.passes.support.hooks import MAX_TILE, add_hook
from attncc.passes.support.rewriting import Copier
from attncc.passes.target import Target

from .lowering import philox
from .lowering.option_checks import are_valid, device_options
from .lowering.read_checks import ReadChecks

UNBOUNDED = 4 * MAX_DIM  # a window's bound that no two positions can exceed
OUT_SCALES = ("scale_s", "descale_s", "descale_v", "dropout_scale")
BLOCK_BITS = MASK_TILE.bit_length() - 1


def options_into_regions(module: ir.Module, target: Target) -> None:
    for sdpa in SdpaOp.all_in(module.operation):
        used = {output: result for output, result in zip(sdpa.outputs, sdpa.results, strict=True) if result.users}
        if used:
            lowering = _Lowering(sdpa, target)
            flash = lowering.build(used)
            for old, new in zip(used.values(), flash.results, strict=True):
                old.value.replace_all_uses_with(new.value)
            ReadChecks(sdpa, flash, lowering.allowed, target).add()
        sdpa.operation.erase()


def _read(tensor: Val, *indices: Val | int) -> Val:
    """One element of a tensor that broadcasts against `indices` by NumPy's rules."""
    shape = shape_of(tensor)
    trailing = [0 if size == 1 else indices[axis] for axis, size in enumerate(shape, -len(shape))]
    operands = [x if isinstance(x, Val) else constant(x, "i64") for x in trailing]
    return ReadOp.create([tensor, *operands], [parse_type(tensor.element)]).result


def _grad_read(value: Val, output: str) -> Val:
    read = ReadOp.defining(value)
    return GradReadOp.create([read.tensor, *read.indices], [value.type], output=output).result


class _GradReadMarker(Copier):
    """Copies a mod, marking its reads of the tensors that get a gradient."""

    def __init__(self, outputs: dict[Val, str]) -> None:
        super().__init__()
        self.outputs = outputs

    def rewrite(self, operation: ir.Operation) -> Sequence[Val]:
        copies, read = super().rewrite(operation), ReadOp.match(operation)
        return [_grad_read(copies[0], self.outputs[read.tensor])] if read and read.tensor in self.outputs else copies


class _Lowering:
    def __init__(self, sdpa: SdpaOp, target: Target) -> None:
        self.unchecked = device_options(sdpa, target)
        self.sdpa, self.tensors, self.is_backward = sdpa, sdpa.tensors, isinstance(sdpa, SdpaBackwardOp)
        self.wanted = [output for output, result in zip(sdpa.outputs, sdpa.results, strict=True) if result.users]

    def build(self, outputs: dict[str, Val]) -> FlashOp:
        sdpa = self.sdpa
        operands = (*ADDRESSING, *sdpa.window, *SAVED)
        kept = {name: x for name, x in self.tensors.items() if name in operands or f"d{name}" in outputs}
        in_bounds = sdpa.in_bounds(lambda size: GraphOp(sdpa.operation.parent).range_of(size)[0])
        with ir.InsertionPoint(sdpa.operation), sdpa.operation.location:
            flash = (FlashBackwardOp if self.is_backward else FlashOp).create(
                [sdpa.q, sdpa.k, sdpa.v, *kept.values()],
                [result.type for result in outputs.values()],
                inputs=tuple(kept) or None,
                outputs=tuple(outputs),
                in_bounds=[source.name for x in in_bounds if (source := TensorOp.match(x.owner))] or None,
                window=sdpa.window or None,
                **{name: getattr(sdpa, name) for name in ("name", "compute_dtype", "mma_dtype", "implementation")},
                deterministic=sdpa.deterministic or None,
                unordered=(isinstance(sdpa, SdpaBackwardOp) and sdpa.unordered) or None,
            )
        add_hook(flash, "score", self._score)
        if self._needs_hook("mask"):
            add_hook(flash, "mask", self._mask)
        if self._needs_hook("sink") or (self.unchecked and not self.is_backward):
            add_hook(flash, "sink", self._sink)
        if self._needs_hook("dropout_keep"):
            add_hook(flash, "dropout_keep", self._dropout_keep)
        if self._needs_hook("out_scales") or sdpa.dropout or (self.unchecked and self.is_backward):
            add_hook(flash, "out_scales", self._out_scales)
        return flash

    def _needs_hook(self, hook: str) -> bool:
        """Whether the node has an option that is lowered into this hook."""
        for name in (name for name, option in OPTIONS.items() if option.hook == hook):
            x, default = getattr(self.sdpa, name, None), OPTIONS[name].default
            if name in self.tensors or (x is not None if default is None else x != default):
                return True
        return False

    def _element(self, name: str, head: Sequence[Val]) -> Val:
        """The one element of an option's tensor. A descale may have one for each sequence and KV head."""
        tensor = self.tensors[name]
        if all(size == 1 for size in shape_of(tensor)):
            return _read(tensor)
        b, h = head
        return _read(tensor, b, KvHeadOp.create([h], [h.type], of=OPTIONS[name].heads_of).result)

    def _number(self, name: str, default: float, element: str = "f64", head: Sequence[Val] = ()) -> Val:
        """An option that is a tensor or an attribute. `head` is (b, h)."""
        if name in self.tensors:
            return self._element(name, head).to(element)
        fixed = getattr(self.sdpa, name)
        return constant(default if fixed is None else fixed, element)

    def _diagonal(self, b: Val) -> Val:
        """The offset of the causal diagonal: 0 for top-left alignment, Skv - Sq for bottom-right."""
        if "align" in self.tensors:
            bottom_right = _read(self.tensors["align"]).ne(0)
        else:
            bottom_right = constant(self.sdpa.align == "bottom_right", "i1")
        len_q, len_kv = (LengthOp.create([b], [b.type], axis=axis).result for axis in (2, 3))
        return where(bottom_right, len_kv - len_q, 0)

    def _score(self, s: Val, b: Val, h: Val, i: Val, j: Val) -> Val:
        scale = self._number("scale", self.sdpa.q.shape[-1] ** -0.5)
        s = s * (self._number("descale_q", 1, head=(b, h)) * self._number("descale_k", 1, head=(b, h)) * scale)
        bias = None
        if "bias" in self.tensors:
            bias = _read(self.tensors["bias"], b, h, i, j)
            bias = (_grad_read(bias, "dbias") if "dbias" in self.wanted else bias).to("f64")
            s = s + bias
        if self.sdpa.alibi or "alibi" in self.tensors:
            # The diagonal offset is clamped to just under +-2^30, so that the ALiBi distance fits in an i32.
            position = i + maximum(minimum(self._diagonal(b), MAX_DIM - 2 * MAX_TILE), 2 * MAX_TILE - MAX_DIM)
            s = s - self._alibi_slope(b, h) * apply("math.absf", (position - j).to("f64"))
        modified = self._softcap_and_score_mod(s, b, h, i, j)
        return modified if bias is None or modified == s else where(bias < FILL_LIMIT, s, modified)

    def _softcap_and_score_mod(self, s: Val, b: Val, h: Val, i: Val, j: Val) -> Val:
        if self.sdpa.softcap or "softcap" in self.tensors:
            cap = self._number("softcap", 0)
            s = where(cap > 0.0, apply("math.tanh", s / cap) * cap, s)
        captures = {x: f"d{name}" for name, x in self.tensors.items() if is_capture(name) and f"d{name}" in self.wanted}
        mod = self.sdpa.score_mod
        return s if mod is None else _GradReadMarker(captures).inline(mod, [s, b, h, i, j])[0]

    def _alibi_slope(self, b: Val, h: Val) -> Val:
        if "alibi" in self.tensors:
            return _read(self.tensors["alibi"], b, h).to("f64")
        ones = DimOp.create([self.sdpa.q], [h.type], axis=1).result
        for distance in (1, 2, 4, 8, 16):
            ones |= binary("shrsi", ones, distance)
        power = binary("shrsi", ones + 1, 1)  # the largest power of two that is at most the number of heads
        halves = where(h < power, 2 * h + 2, 2 * (h - power) + 1)
        return apply("math.exp2", halves.to("f64") * -4.0 / power.to("f64"))

    def _has_band(self, side: str) -> bool:
        return side in self.tensors or getattr(self.sdpa, side) >= 0 or (side == "right" and self.sdpa.causal)

    def _mask(self, b: Val, h: Val, i: Val, j: Val) -> Val:
        keep = self.allowed(b, h, i, j)
        return keep if self.sdpa.mask_mod is None else keep & Copier().inline(self.sdpa.mask_mod, [b, h, i, j])[0]

    def allowed(self, b: Val, h: Val, i: Val, j: Val) -> Val:
        """The mask of all options but the mask_mod."""

        def reach(side: str) -> Val:
            bound = self._number(side, -1, "i64")
            return where(bound < 0, UNBOUNDED, minimum(maximum(bound, 0), UNBOUNDED))

        def bounded(offset: Val) -> Val:
            # Past any distance between two positions, and within 32 bits, whichever of i and j lies along the lanes.
            return maximum(minimum(offset, MAX_DIM + 2 * MAX_TILE), -MAX_DIM - 2 * MAX_TILE)

        def within(offset: Val, holds: Callable[[Val, Val], Val]) -> Val:
            return holds(j, i) if offset.constant == 0 else holds(j - i, bounded(offset))

        keep, diagonal = constant(True, "i1"), self._diagonal(b)
        if self._has_band("left"):
            keep &= within(diagonal - reach("left"), operator.ge)
        if self._has_band("right"):
            keep &= within(diagonal if self.sdpa.causal else diagonal + reach("right"), operator.le)
        if "mask" in self.tensors:
            keep &= _read(self.tensors["mask"], b, h, i, j)
        if "block_mask" in self.tensors:
            row, column = binary("shrsi", i, BLOCK_BITS), binary("shrsi", j, BLOCK_BITS)
            byte = _read(self.tensors["block_mask"], b, h, row, binary("shrsi", column, 3)).to("i64")
            keep &= (binary("shrsi", byte, column & 7) & 1).ne(0)
        return keep

    def _sink(self, b: Val, h: Val) -> Val:
        if (sinks := self.tensors.get("sinks")) is None:
            sink = constant(-math.inf, "f64")
        else:
            sink = (_read(sinks, h) if len(sinks.shape) == 1 else _read(sinks, 0, h, 0, 0)).to("f64")
        return sink if self.is_backward else self._nan_unless_valid(sink, b, h)

    def _nan_unless_valid(self, x: Val, b: Val, h: Val) -> Val:
        values = {name: self._element(name, (b, h)) for name in self.unchecked}
        return where(are_valid(values, self.sdpa.accumulator), x, math.nan) if values else x

    def _dropout_keep(self, b: Val, h: Val, i: Val, j: Val) -> Val:
        if "dropout_mask" in self.tensors:
            keep = _read(self.tensors["dropout_mask"], b, h, i, j)
            return keep if keep.element == "i1" else keep.to("f64" if keep.is_float else "i64").ne(0)
        draw = philox.draw(self._number("seed", 0, "i64"), self._number("offset", 0, "i64"), b, h, i, j)
        return draw >= math.floor(self.sdpa.dropout * 65536 + 0.5)

    def _out_scales(self, b: Val, h: Val) -> list[Val]:
        scale = constant(1 / (1 - self.sdpa.dropout), "f64")
        for name in OUT_SCALES:
            scale *= self._number(name, 1, head=(b, h))
        return [self._nan_unless_valid(scale, b, h) if self.is_backward else scale, self._number("scale_o", 1)]
