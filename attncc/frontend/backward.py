"""`attncc.attention_backward`: one call, run like `attncc.attention` by a symbolic graph."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Unpack

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.options import AttentionOptions, shows_options
from attncc.dialects.graph import Dim
from attncc.dialects.graph.attention import output_shapes
from attncc.runtime.autograd import forbid_derivative

from .attention import Request, prepare_call
from .call import CallInputs, describe_given
from .call_cache import BoundKernel, arrays_in, cached_call, trace_score_mod
from .graph import require_backward
from .layouts import ResultLayout
from .options import ParsedOptions, parse_options
from .tensors import Gradients
from .tracer import Mod

NO_SECOND_DERIVATIVE = "attention is differentiated twice; it has first derivatives only"


class _BackwardInputs(CallInputs):
    """A gradient has the shape that the graph declares for its input, so such inputs are not broadcast first."""

    def __init__(self, q: Any, k: Any, v: Any, options: ParsedOptions, wanted: frozenset[str] | None) -> None:
        super().__init__(q, k, v, options)
        self.has_dbias = wanted is None or "dbias" in wanted
        self.stored = {x.name: x.shape for x in self.inputs}

    def add_saved(self, name: str, x: Any, like: str) -> None:
        array = describe_given(name, x)
        expected = output_shapes({name: self.bound[name].shape for name in self.stored})[like]
        if array.shape != expected:
            raise ArgumentError(f"{name} has shape {array.shape}; it must be {expected}, as the forward gives {like}")
        if array.dtype not in dtypes.FLOATS:
            raise ArgumentTypeError(f"{name} has type {array.dtype}; it must be a float type")
        self.add(name, output_shapes(self.stored)[like], array)

    def add_score_shaped(self, name: str, x: Any) -> None:
        super().add_score_shaped(name, x)
        if name == "bias" and self.has_dbias:
            array, symbols = describe_given(name, x), list[Dim]()
            for axis, size in enumerate(array.shape, 4 - len(array.shape)):
                own = f"bias.{axis}" if size > 1 else size
                symbols.append(self.symbols[axis] if size == self.scores[axis] else own)
            if len(symbols) == 4:  # 1 or B, decided per call: a batch of 1 could mean either
                symbols[0] = "bias.0"
            self.inputs.pop()
            self.add(name, tuple(symbols), array)

    def add_per_head(self, name: str, x: Any) -> None:
        super().add_per_head(name, x)
        if len((array := describe_given(name, x)).shape) == 4:
            self.inputs.pop()
            self.add(name, (1, "Hq", 1, 1), array)

    def read_key(self, mod: Mod, source: Any, axes: Hashable) -> Hashable:
        """A capture that requires grad is one input, however it is indexed."""
        trainable = mod.option == "score_mod" and dtypes.canonical(source.dtype) in dtypes.FLOATS
        return id(source) if trainable else super().read_key(mod, source, axes)


def _bind(arrays: Sequence[Any], keywords: Mapping[str, Any], mods: Sequence[Mod], request: Request) -> BoundKernel:
    options, (q, k, v, d_out, out, lse, d_lse) = parse_options(keywords), arrays
    if options.dropout and options.seed is None:
        raise ArgumentError(f"dropout is {options.dropout} and there is no seed; the backward needs the forward's")
    require_backward(mods)
    call = _BackwardInputs(q, k, v, options, request[2])
    for name, x, like in (("d_out", d_out, "o"), ("out", out, "o"), ("lse", lse, "lse")):
        call.add_saved(name, x, like)
    if d_lse is not None:
        call.add_saved("d_lse", d_lse, "lse")
    return prepare_call(call, options, keywords.get("window") is not None, mods, request).bound()


def gradients(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    d_lse: Any,
    options: Mapping[str, Any],
    wanted: frozenset[str] | None = None,
    layout: ResultLayout = "dense",
    target: str | None = None,
) -> dict[str, Any]:
    """For adapters: those of "dq", "dk", "dv", "dbias", "dsinks", "dcapture0", ... that are `wanted`, or else all."""
    return cached_call(_bind, (q, k, v, d_out, out, lse, d_lse), options, (layout, target, wanted))


@shows_options
def attention_backward(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    d_lse: Any = None,
    *,
    target: str | None = None,
    **options: Unpack[AttentionOptions],
) -> Gradients[Any]:
    """The gradients of a loss, given its gradients `d_out` and `d_lse` for the results of `attention`.

    `out` and `lse` are those results, and `options` are the ones that gave them. Each gradient has its input's shape
    and type (for a narrow k or v, the type of `q`), and is an array of the kind of `q`, on its device. The gradients
    cannot be differentiated in turn.
    """
    if options.get("score_mod") is not None:  # only its trace shows which tensors it reads
        options["score_mod"] = trace_score_mod(q, options)
    found = gradients(d_out, q, k, v, out, lse, d_lse, options, None, "dense", target)
    forbid_derivative(NO_SECOND_DERIVATIVE, found.values(), (d_out, q, k, v, out, lse, d_lse, *arrays_in(options)))
    return Gradients.from_names(found)
