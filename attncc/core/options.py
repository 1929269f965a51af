"""Every option of attention, declared once in `AttentionOptions`.

The front end's parser, the verifier of `attn.sdpa`, the value checks on the host and on the device, the PyTorch adapter
and the reference all read this table. A new option needs an entry here, its lowering in the hook that the entry names
(`passes/graph/options_into_regions.py`), and its float64 meaning (`attncc/testing/reference/formula.py`).
"""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeAlias, TypedDict, TypeVar

import numpy as np

from attncc.core.labels import check_label

from . import dtypes
from .errors import ArgumentError, ArgumentTypeError
from .variant import MAX_DIM

ALIGNMENTS = ("top_left", "bottom_right")  # as a tensor, `align` holds an index into this list
IMPLEMENTATIONS = ("auto", "unified", "composite")
LARGEST_FACTOR = {"f32": 1e30, "f64": 1e300}  # of a scale or softcap, by accumulator: score / cap must not underflow
ROUNDING_SLACK = 1 + 2**-7  # so that a limit is still accepted once it is rounded to a tensor's dtype
MASK_TILE = 128  # each bit of a block mask keeps a square of scores with this side
_FLOAT_MAX, _INTEGERS = sys.float_info.max, ("i32", "i64")


class GivenAs(Enum):
    """What an option is given as. This fixes the shape of its tensor."""

    SETTING = "a Python value"
    MOD = "a function"
    SCALAR = "a number or a tensor of one element"
    PER_KV_HEAD = "a number, or a tensor that broadcasts to [B, Hk] (for descale_v, [B, Hv])"
    SCORES = "a tensor that broadcasts to [B, Hq, Sq, Skv]"
    PER_HEAD = "a tensor [Hq] or [1, Hq, 1, 1]"
    SLOPES = "a flag, or a tensor [Hq] or [B, Hq]"
    BLOCK_BITS = "a tensor [B, Hq, ceil(Sq / 128), ceil(Skv / 1024)]"
    LENGTHS = "a list or tensor [B], or [B + 1] if cumulative"
    PAGE_TABLE = "a tensor [B, pages]"


class Limits(NamedTuple):
    """The numbers that an option takes. The magnitude of a factor is also limited by `LARGEST_FACTOR`."""

    rule: str
    least: float
    most: float
    is_factor: bool = False

    def within(self, largest: float) -> tuple[float, float]:
        """The range of a factor's nonzero values."""
        return -largest if self.least < 0 else 1 / largest, largest

    def violated_by(self, x: float, largest: float | None = None, slack: float = 1.0) -> str:
        """What `x` must be and is not, or "" if it is allowed."""
        if not (largest and self.is_factor):
            return "" if self.least <= x <= self.most else self.rule
        least, most = self.within(largest * slack)
        if least <= x <= most or x == 0:
            return ""
        return "0 or " * (least > 0) + "from {:g} to {:g}".format(*self.within(largest))


@dataclass(frozen=True)
class Option:
    kind: GivenAs
    hook: str = ""  # the `attn.flash` region that it lowers into; "" if it has none (align, seed, lengths, dtypes)
    check: Callable[[str, Any], Any] | None = None  # from a Python value to its canonical form; None: tensors only
    attribute: type | None = None  # the type of the `attn.sdpa` attribute that holds that form
    default: Any = None
    limits: Limits | None = None
    choices: tuple[str, ...] = ()
    elements: tuple[str, ...] = dtypes.FLOATS  # the dtypes of its tensor
    advice: str = ""  # for a tensor of another dtype
    static: bool = False  # its Python value is compiled in; any other is a launch argument, or picks the outputs
    differentiable: bool = False
    parts: tuple[str, ...] = ()  # a keyword that takes a tuple is one option for each of these names
    heads_of: str = ""  # "k" or "v": whose heads a PER_KV_HEAD tensor has


def is_integer(x: object) -> bool:
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def _float(name: str, x: Any) -> Any:
    option, x = OPTIONS[name], x.item() if isinstance(x, np.generic) else x
    if isinstance(x, bool) or not isinstance(x, int | float):
        allowed = option.kind.value if name in SCALARS else "a number"
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be {allowed}")
    x, limits = math.inf if isinstance(x, int) and abs(x) > _FLOAT_MAX else float(x), option.limits or _FINITE
    if rule := limits.violated_by(x):
        raise ArgumentError(f"{name} was {x}; it must be {rule}")
    return option.default if x == 0 == limits.least else x  # 0 turns softcap and dropout off


def _window_bound(name: str, x: Any) -> int:
    if x is not None and not is_integer(x):
        raise ArgumentTypeError(f"window has the bound {x!r:.60}; each must be an integer, None or a tensor")
    if x is not None and x < _BOUND.least:
        raise ArgumentError(f"window has the bound {x}; each must be at least 0, or -1 or None for no bound")
    return -1 if x is None or x >= MAX_DIM else int(x)  # no query is that far from a key


def _choice(name: str, x: Any) -> str:
    option = OPTIONS[name]
    if option.limits and is_integer(x) and not option.limits.violated_by(x):
        return str(option.choices[x])
    if not isinstance(x, str) or x not in option.choices:
        raise ArgumentError(f"{name} was {x!r:.60}; it must be {' or '.join(map(repr, option.choices))}")
    return str(x)


def _dtype(name: str, x: object) -> str:
    return _choice(name, "tf32" if dtypes.spelled(x) == "tf32" else dtypes.canonical(x, name))


def _flag(name: str, x: Any) -> bool | str:
    option = OPTIONS[name]
    if isinstance(x, int | np.bool_) and x in (0, 1):
        return bool(x)
    if isinstance(x, str) and x in option.choices:
        return str(x)
    allowed = ["True", "False", *map(repr, option.choices), *["a tensor of slopes"] * (option.kind is GivenAs.SLOPES)]
    raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be {', '.join(allowed[:-1])} or {allowed[-1]}")


def _int64(name: str, x: Any) -> int:
    """Takes 64 bits, signed or unsigned, and returns them signed."""
    if not is_integer(x):
        raise ArgumentTypeError(f"{name} was {x!r:.60}; it must be an integer or a tensor of one")
    if not -(2**63) <= int(x) < 2**64:
        raise ArgumentError(f"{name} has {int(x).bit_length()} bits; it must fit in 64")
    return (int(x) + 2**63) % 2**64 - 2**63


def _label(name: str, x: object) -> str:
    return x if isinstance(x, str) and not x else check_label(name, x)


class TensorLike(Protocol):
    """An array of any library, a capture, or a graph's tensor."""

    @property
    def shape(self) -> Any: ...


_Tensor: TypeAlias = TensorLike | None
_Float: TypeAlias = float | _Tensor
_Int: TypeAlias = int | _Tensor
_Lengths: TypeAlias = Sequence[int] | _Tensor
_Auto: TypeAlias = Literal["auto"] | None
_Mod: TypeAlias = Callable[..., Any] | None

_FINITE = Limits("finite", -_FLOAT_MAX, _FLOAT_MAX, is_factor=True)
_CAP = Limits("positive and finite, or 0 or None for no cap", 0, _FLOAT_MAX, is_factor=True)
_BOUND = Limits("at least 0, or -1 for no window bound", -1, math.inf)
_ALIGN = Limits("0 (top left) or 1 (bottom right)", 0, 1)
_RATE = Limits("at least 0 and below 1", 0, math.nextafter(1, 0))

_SCORE_FACTOR = Option(GivenAs.SCALAR, "score", _float, float, limits=_FINITE)
_OUT_FACTOR = replace(_SCORE_FACTOR, hook="out_scales")
_SCORE_DESCALE = replace(_SCORE_FACTOR, kind=GivenAs.PER_KV_HEAD, heads_of="k")
_OUT_DESCALE = replace(_OUT_FACTOR, kind=GivenAs.PER_KV_HEAD, heads_of="v")
_MASK_TYPES = tuple(dtype for dtype in dtypes.NUMPY if dtype != "i8")
_PHILOX_WORD = Option(GivenAs.SCALAR, "", _int64, int, elements=_INTEGERS)
_LENGTHS, _PAGE_TABLE = Option(GivenAs.LENGTHS, elements=_INTEGERS), Option(GivenAs.PAGE_TABLE, elements=_INTEGERS)


def _setting(check: Callable[[str, Any], Any], attribute: type | None, default: Any = None, **more: Any) -> Option:
    return Option(GivenAs.SETTING, check=check, attribute=attribute, default=default, **more)


class AttentionOptions(TypedDict, total=False):
    """The keywords of `attncc.attention` and `Graph.sdpa`, in the order of `attn.sdpa`'s operands. None is the default.

    `deterministic="auto"` gives the same bits on every run. True also makes a row's bits independent of the rest of
    the batch, and False lets a backward accumulate dQ with atomics.
    """

    bias: Annotated[_Tensor, Option(GivenAs.SCORES, "score", differentiable=True, advice="to hide keys, use mask")]
    mask: Annotated[_Tensor, Option(GivenAs.SCORES, "mask", elements=("bool",), advice="for numbers, use bias")]
    dropout_mask: Annotated[_Tensor, Option(GivenAs.SCORES, "dropout_keep", elements=_MASK_TYPES)]
    scale: Annotated[_Float, _SCORE_FACTOR]
    softcap: Annotated[_Float, Option(GivenAs.SCALAR, "score", _float, float, limits=_CAP, static=True)]
    dropout_scale: Annotated[_Float, _OUT_FACTOR]
    descale_q: Annotated[_Float, _SCORE_DESCALE]
    descale_k: Annotated[_Float, _SCORE_DESCALE]
    descale_v: Annotated[_Float, _OUT_DESCALE]
    descale_s: Annotated[_Float, _OUT_FACTOR]
    scale_s: Annotated[_Float, _OUT_FACTOR]
    scale_o: Annotated[_Float, _OUT_FACTOR]
    window: Annotated[
        Sequence[_Int] | None,
        Option(GivenAs.SCALAR, "mask", _window_bound, int, -1, _BOUND, elements=_INTEGERS, parts=("left", "right")),
    ]
    align: Annotated[str | _Int, Option(GivenAs.SCALAR, "", _choice, str, "top_left", _ALIGN, ALIGNMENTS, _INTEGERS)]
    seed: Annotated[_Int, _PHILOX_WORD]
    offset: Annotated[_Int, _PHILOX_WORD]
    alibi: Annotated[bool | _Tensor, Option(GivenAs.SLOPES, "score", _flag, bool, False, static=True)]
    sinks: Annotated[_Tensor, Option(GivenAs.PER_HEAD, "sink", differentiable=True)]
    block_mask: Annotated[object, Option(GivenAs.BLOCK_BITS, "mask", elements=("u8",))]
    seq_len_q: Annotated[_Lengths, _LENGTHS]
    seq_len_kv: Annotated[_Lengths, _LENGTHS]
    cu_seq_len_q: Annotated[_Lengths, _LENGTHS]
    cu_seq_len_kv: Annotated[_Lengths, _LENGTHS]
    page_table_k: Annotated[_Tensor, _PAGE_TABLE]
    page_table_v: Annotated[_Tensor, _PAGE_TABLE]
    score_mod: Annotated[_Mod, Option(GivenAs.MOD, "score")]
    mask_mod: Annotated[_Mod, Option(GivenAs.MOD, "mask")]
    causal: Annotated[bool | None, _setting(_flag, bool, False, hook="mask")]
    dropout: Annotated[float | None, _setting(_float, float, 0.0, hook="dropout_keep", limits=_RATE, static=True)]
    padding_mask: Annotated[bool | None, _setting(_flag, None)]
    return_lse: Annotated[bool | None, _setting(_flag, None, False)]
    name: Annotated[str | None, _setting(_label, str, "")]
    out_dtype: Annotated[object, _setting(_dtype, None, choices=dtypes.FLOATS, static=True)]
    compute_dtype: Annotated[object, _setting(_dtype, str, "f32", choices=("f64", "f32", "f16", "bf16"), static=True)]
    mma_dtype: Annotated[object, _setting(_dtype, str, choices=(*dtypes.FLOATS, "tf32"), static=True)]
    implementation: Annotated[str | None, _setting(_choice, str, "auto", choices=IMPLEMENTATIONS, static=True)]
    deterministic: Annotated[_Auto | bool, _setting(_flag, bool, "auto", choices=("auto",), static=True)]


KEYWORDS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in AttentionOptions.__annotations__.items()}
OPTIONS = {part: option for name, option in KEYWORDS.items() for part in option.parts or (name,)}


def _names(*kinds: GivenAs) -> tuple[str, ...]:
    return tuple(name for name, option in OPTIONS.items() if option.kind in kinds)


MODS, SCORE_SHAPED, PER_KV_HEAD = _names(GivenAs.MOD), _names(GivenAs.SCORES), _names(GivenAs.PER_KV_HEAD)
SCALARS = _names(GivenAs.SCALAR, GivenAs.PER_KV_HEAD)  # all that may be a number or a tensor of one element
LENGTHS, PAGE_TABLES = _names(GivenAs.LENGTHS), _names(GivenAs.PAGE_TABLE)
TENSOR_OPTIONS = _names(*set(GivenAs) - {GivenAs.SETTING, GivenAs.MOD})
NODE_OPTIONS = tuple(name for name, x in OPTIONS.items() if x.attribute or name in TENSOR_OPTIONS)  # of `attn.sdpa`
FACTORS = tuple(name for name in SCALARS if OPTIONS[name].limits is _FINITE and name != "scale")  # 1 by default
DIFFERENTIABLE = tuple(name for name, option in OPTIONS.items() if option.differentiable)
LIMITS = {name: option.limits for name, option in OPTIONS.items() if option.limits}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def check_value(name: str, x: object) -> Any:
    """The canonical form of an option's Python value."""
    check = OPTIONS[name].check
    assert check, f"{name} takes no Python value"
    return check(name, x)


def shows_options(function: _Function) -> _Function:
    """Lists the keywords behind `**options` for `inspect.signature` and `help`. It adds no wrapper, so no call time."""
    signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    *own, rest = signature.parameters.values()
    named = [inspect.Parameter(name, keyword, default=None if x.parts else x.default) for name, x in KEYWORDS.items()]
    function.__dict__["__signature__"] = signature.replace(parameters=[*own, *named, rest])
    return function
