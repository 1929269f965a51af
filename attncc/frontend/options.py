"""The keywords of `attention` and `Graph.sdpa`, checked and put into the form of `attn.sdpa`'s fields."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.variant import MAX_DIM
from attncc.dialects.graph import (
    ALIGNMENTS,
    COMPUTE_DTYPES,
    FACTORS,
    IMPLEMENTATIONS,
    IO_DTYPES,
    LENGTHS,
    MMA_DTYPES,
    PAGE_TABLES,
    SCORE_SHAPED,
)
from attncc.runtime.arrays import Array
from attncc.runtime.replay import apply

from .block_masks import BlockMask, ModMask, bits_of
from .closures import check_closure
from .labels import check_label
from .traced import Indexable, capture, is_array

# The options that a node always holds as attributes.
SETTINGS = ("causal", "dropout", "name", "compute_dtype", "mma_dtype", "implementation", "deterministic")
# Those whose numbers travel with the launch of a call, and so may change without a new kernel.
BY_VALUE = frozenset(("scale", "window", "seed", "offset", *FACTORS))


@dataclass(slots=True)
class Options:
    """Those that `SdpaOp.TENSOR_OPTIONS` names may hold a tensor or an array in place of their number."""

    scale: Any = None
    bias: Any = None
    mask: Any = None
    softcap: Any = None
    score_mod: Any = None
    mask_mod: Any = None
    causal: bool = False
    left: Any = -1
    right: Any = -1
    align: Any = "top_left"
    return_lse: bool = False
    name: str = ""
    compute_dtype: str = "f32"
    mma_dtype: str | None = None
    implementation: str = "auto"
    deterministic: bool = False
    unordered: bool = False  # deterministic=False was given, which frees a backward to add atomically
    alibi: Any = False
    sinks: Any = None
    block_mask: Any = None  # bits. One that was built from a mod is `mod_mask`, and is part of `mask_mod`
    mod_mask: ModMask | None = None
    seq_len_q: Any = None
    seq_len_kv: Any = None
    cu_seq_len_q: Any = None
    cu_seq_len_kv: Any = None
    padding_mask: bool | None = None
    page_table_k: Any = None
    page_table_v: Any = None
    dropout: float = 0.0
    seed: Any = None
    offset: Any = None
    dropout_mask: Any = None
    dropout_scale: Any = None
    descale_q: Any = None
    descale_k: Any = None
    descale_v: Any = None
    descale_s: Any = None
    scale_s: Any = None
    scale_o: Any = None
    out_dtype: str | None = None

    def accumulator(self, dtype: str) -> str:
        return "f64" if "f64" in (dtype, self.compute_dtype) else "f32"


def is_tensor(x: object) -> bool:
    return isinstance(x, Indexable | Array) or is_array(x)


def is_integer(x: object) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def _number(name: str, x: Any) -> float:
    x = x.item() if isinstance(x, np.generic) else x
    if isinstance(x, bool) or not isinstance(x, int | float):
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be a number or a tensor of one element")
    if not abs(x) <= sys.float_info.max:
        raise ArgumentError(f"{name} was {math.inf if isinstance(x, int) else x}; it must be finite")
    return float(x)


def check_softcap(x: object) -> float | None:
    cap = _number("softcap", x)
    if cap < 0:
        raise ArgumentError(f"softcap was {cap}; it must be positive, or 0 or None for no cap")
    return cap or None


def check_bound(x: Any) -> int:
    if x is None:
        return -1
    if not is_integer(x):
        raise ArgumentTypeError(f"window has the bound {x!r:.60}; each must be an integer, None or a tensor")
    if x < -1:
        raise ArgumentError(f"window has the bound {x}; each must be at least 0, or -1 or None for no bound")
    return int(x) if x < MAX_DIM else -1  # no query is that far from a key


def check_align(x: Any) -> str:
    if is_integer(x) and x in (0, 1):
        return ALIGNMENTS[x]
    return _choice("align", x, ALIGNMENTS)


def _choice(name: str, x: object, choices: tuple[str, ...]) -> str:
    if not isinstance(x, str) or x not in choices:
        raise ArgumentError(f"{name} was {x!r:.60}; it must be {' or '.join(map(repr, choices))}")
    return str(x)


def _dtype(name: str, x: object, choices: tuple[str, ...]) -> str:
    return _choice(name, "tf32" if dtypes.spelled(x) == "tf32" else dtypes.canonical(x, name), choices)


def _flag(name: str, x: Any) -> bool:
    if not isinstance(x, int | np.bool_) or x not in (0, 1):
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be True or False")
    return bool(x)


def _word(name: str, x: Any) -> int:
    """64 bits, as a signed integer."""
    if not is_integer(x):
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be an integer or a tensor of one")
    if not -(2**63) <= int(x) < 2**64:
        raise ArgumentError(f"{name} has {int(x).bit_length()} bits; it must fit in 64")
    return (int(x) + 2**63) % 2**64 - 2**63


def check_dropout(name: str, x: Any) -> float:
    x = x.item() if isinstance(x, np.generic) else x
    if isinstance(x, bool) or not isinstance(x, int | float):
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be a number")
    if not 0 <= x < 1:
        raise ArgumentError(f"{name} was {_number(name, x)}; it must be at least 0 and below 1")
    return float(x)


def _tensor(name: str, x: object) -> object:
    if not is_tensor(x):
        raise ArgumentTypeError(f"{name} was {type(x).__name__}; it must be a tensor")
    return x


def _lengths(name: str, x: object) -> object:
    if isinstance(x, list | tuple) and all(is_integer(n) and abs(n) < 2**63 for n in x):
        return capture(np.array(x, np.int64))
    return _tensor(name, x)


def _alibi(name: str, x: Any) -> object:
    if not is_tensor(x) and not (isinstance(x, int | np.bool_) and x in (0, 1)):
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be True, False or a tensor of slopes")
    return x if is_tensor(x) else bool(x)


def _block_mask(name: str, x: object) -> object:
    if not isinstance(x, BlockMask) and not is_tensor(x):
        raise ArgumentTypeError(f"{name} was {type(x).__name__}; it must be an attncc.BlockMask or a u8 tensor of bits")
    return bits_of(x) if isinstance(x, BlockMask) and not isinstance(x, ModMask) else x


def _window(name: str, x: object) -> tuple[object, ...]:
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be a pair (left, right)")
    return tuple(bound if is_tensor(bound) else apply(check_bound, bound) for bound in x)


# The options that are a number or a tensor of one element, each with the check of its number.
SCALAR_CHECKS: dict[str, Callable[[Any], Any]] = {
    **{name: partial(_number, name) for name in ("scale", *FACTORS)},
    **{name: partial(_word, name) for name in ("seed", "offset")},
    "softcap": check_softcap,
    "left": check_bound,
    "right": check_bound,
    "align": check_align,
}


def _scalar(name: str, x: object) -> object:
    return x if is_tensor(x) else apply(SCALAR_CHECKS[name], x)


_KEYWORDS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(("scale", "softcap", "align", "seed", "offset", *FACTORS), _scalar),
    **dict.fromkeys((*SCORE_SHAPED, "sinks", *PAGE_TABLES), _tensor),
    **dict.fromkeys(LENGTHS, _lengths),
    **dict.fromkeys(("causal", "deterministic", "return_lse", "padding_mask"), _flag),
    **dict.fromkeys(("score_mod", "mask_mod"), lambda name, x: x),  # tracing checks them
    "window": _window,
    "alibi": _alibi,
    "block_mask": _block_mask,
    "dropout": check_dropout,
    "out_dtype": partial(_dtype, choices=IO_DTYPES),
    "compute_dtype": partial(_dtype, choices=COMPUTE_DTYPES),
    "mma_dtype": partial(_dtype, choices=MMA_DTYPES),
    "implementation": partial(_choice, choices=IMPLEMENTATIONS),
    "name": lambda name, x: x if isinstance(x, str) and not x else check_label(name, x),
}


def parse_options(keywords: Mapping[str, Any]) -> Options:
    """None gives any option its default."""
    options = Options()
    for name, value in keywords.items():
        if name not in _KEYWORDS:
            hint = "".join(f" (did you mean {close}?)" for close in get_close_matches(name, _KEYWORDS, 1))
            raise ArgumentTypeError(
                f"there is no option {name!r}{hint}; the options are {', '.join(sorted(_KEYWORDS))}"
            )
        if value is not None and name == "window":
            options.left, options.right = _window(name, value)
        elif value is not None:
            setattr(options, name, _KEYWORDS[name](name, value))
    options.unordered = keywords.get("deterministic") is not None and not options.deterministic
    if isinstance(mask := options.block_mask, ModMask):
        check_closure(mask.mask_mod, mask.closure)
        options.block_mask, options.mod_mask, options.mask_mod = None, mask, mask.joined(options.mask_mod)
    if options.padding_mask is not None:
        lengths = [name for name in LENGTHS if getattr(options, name) is not None]
        if options.padding_mask != bool(lengths):
            why = f"{lengths[0]} implies it" if lengths else "there are no lengths, such as seq_len_q and seq_len_kv"
            raise ArgumentError(f"padding_mask was {options.padding_mask}, but {why}; leave it out")
    return options
