"""Runs one block of the score matrix as an attention call. Offsets are run-time values, so blocks share kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attncc.core.options import SCORE_SHAPED
from attncc.frontend.attention import UNROUNDED, results
from attncc.frontend.backward import gradients
from attncc.frontend.traced import capture
from attncc.frontend.tracer import Mod
from attncc.torch.static_args import Options

from .schedule import ScoreBlock

MAX_TOKENS = 2**28  # so that a position, and the distance between two, are known to fit in 32 bits
_PARTIAL = frozenset(("out", "max", "sum_exp"))


def block_view(x: Tensor, block: ScoreBlock) -> Tensor:
    """The block's part of a tensor that broadcasts to the whole sequence's scores."""
    for axis, span in ((-1, block.keys), (-2, block.queries)):
        if x.ndim >= -axis and x.shape[axis] != 1:
            x = x.narrow(axis, span.start, span.size)
    return x


def _shifted(mod: Mod, block: ScoreBlock) -> Any:
    starts = [capture(np.array(span.start, np.int32)) for span in (block.queries, block.keys)]

    def shifted(*arguments: Any) -> Any:
        positions = (index + start.clip(0, MAX_TOKENS) for index, start in zip(arguments[-2:], starts, strict=True))
        return mod(*arguments[:-2], *positions)

    return shifted


class BlockAttention:
    """`options` are those of the whole sequence. Sinks are left out: the caller must count them only once."""

    def __init__(self, options: Options, has_band: bool) -> None:
        self.options = {name: x for name, x in options.items() if name not in ("sinks", "target")}
        self.target, self.has_band = options.get("target"), has_band

    def _options_of(self, block: ScoreBlock) -> Options:
        options = self.options | ({"window": block.window} if self.has_band else {})
        for name, x in self.options.items():
            if name in SCORE_SHAPED:
                options[name] = block_view(x, block)
            elif name in ("score_mod", "mask_mod"):
                options[name] = _shifted(x, block)
            elif name in ("seq_len_q", "seq_len_kv"):
                span = block.queries if name == "seq_len_q" else block.keys
                options[name] = torch.where(x < 0, x, (x - span.start).clamp_(0, span.size))  # -1 stays invalid
        return options

    def forward(self, block: ScoreBlock, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`out`, in at least f32, and each row's `max` and `sum_exp`. The tensors are whole shards."""
        options = self._options_of(block)
        if q.dtype not in (torch.float32, torch.float64):
            options["out_dtype"] = "f32"
        rows, columns = block.queries.local, block.keys.local
        found = results(q[:, :, rows], k[:, :, columns], v[:, :, columns], options, _PARTIAL, "dense", self.target)
        return found["out"], found["max"], found["sum_exp"]

    def backward(
        self, block: ScoreBlock, row_tensors: Sequence[Any], k: Tensor, v: Tensor, wanted: list[str]
    ) -> dict[str, Tensor]:
        """The block's part of each gradient. `row_tensors` is d_out, d_lse, q, out and lse, for the block's rows."""
        d_out, d_lse, q, out, lse = row_tensors
        k, v, names = k[:, :, block.keys.local], v[:, :, block.keys.local], frozenset((*wanted, UNROUNDED))
        options = self._options_of(block)
        if torch.are_deterministic_algorithms_enabled():
            options["deterministic"] = True
        return gradients(d_out, q, k, v, out, lse, d_lse, options, names, "dense", self.target)
