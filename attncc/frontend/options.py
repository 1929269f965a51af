"""Parses the keywords of `attention` and `Graph.sdpa` by the table in `attncc.core.options`."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches
from types import SimpleNamespace
from typing import Any

import numpy as np

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.options import KEYWORDS, LENGTHS, OPTIONS, SCALARS, GivenAs, check_value, is_integer
from attncc.runtime.arrays import Array
from attncc.runtime.replay import apply

from .block_masks import BlockMask, ModMask, bits_of
from .closures import check_closure
from .traced import Indexable, capture, is_array

# The keywords whose numbers are launch arguments, and so may change without a recompile.
BY_VALUE = frozenset(
    name for name, x in KEYWORDS.items() if (x.parts or (name,))[0] in SCALARS and not (x.static or x.choices)
)
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}


class ParsedOptions(SimpleNamespace):
    """Has an attribute for each of `OPTIONS`, which holds a tensor or a checked Python value."""

    mod_mask: ModMask | None = None  # a block mask that was built from a mod; it has been joined to `mask_mod`

    def accumulator(self, dtype: str) -> str:
        return "f64" if "f64" in (dtype, self.compute_dtype) else "f32"


def is_tensor(x: object) -> bool:
    return isinstance(x, Indexable | Array) or is_array(x)


def _parse(name: str, x: Any) -> object:
    kind = OPTIONS[name].kind
    if kind is GivenAs.MOD or (kind is not GivenAs.SETTING and is_tensor(x)):  # tracing and the verifier check these
        return x
    if OPTIONS[name].check:
        return apply(check_value, name, x) if name in SCALARS else check_value(name, x)
    if kind is GivenAs.LENGTHS and isinstance(x, list | tuple) and all(is_integer(n) and abs(n) < 2**63 for n in x):
        return capture(np.array(x, np.int64))
    if kind is GivenAs.BLOCK_BITS and isinstance(x, BlockMask):
        return x if isinstance(x, ModMask) else bits_of(x)
    allowed = "an attncc.BlockMask or a u8 tensor of bits" if kind is GivenAs.BLOCK_BITS else "a tensor"
    raise ArgumentTypeError(f"{name} was {type(x).__name__}; it must be {allowed}")


def parse_options(keywords: Mapping[str, Any]) -> ParsedOptions:
    """None gives any option its default."""
    options = ParsedOptions(**_DEFAULTS)
    for name, value in keywords.items():
        if name not in KEYWORDS:
            hint = "".join(f" (did you mean {close}?)" for close in get_close_matches(name, KEYWORDS, 1))
            raise ArgumentTypeError(f"there is no option {name!r}{hint}; the options are {', '.join(sorted(KEYWORDS))}")
        if value is None:
            continue
        parts = KEYWORDS[name].parts
        if parts and (not isinstance(value, tuple | list) or len(value) != len(parts)):
            raise ArgumentTypeError(f"{name} was {value!r:.60}; it must be a pair ({', '.join(parts)})")
        for part, x in zip(parts, value, strict=True) if parts else [(name, value)]:
            setattr(options, part, _parse(part, x))
    if isinstance(mask := options.block_mask, ModMask):
        check_closure(mask.mask_mod, mask.closure)
        options.block_mask, options.mod_mask, options.mask_mod = None, mask, mask.joined(options.mask_mod)
    if options.padding_mask is not None:
        lengths = [name for name in LENGTHS if getattr(options, name) is not None]
        if options.padding_mask != bool(lengths):
            why = f"{lengths[0]} implies it" if lengths else "there are no lengths, such as seq_len_q and seq_len_kv"
            raise ArgumentError(f"padding_mask was {options.padding_mask}, but {why}; leave it out")
    return options
