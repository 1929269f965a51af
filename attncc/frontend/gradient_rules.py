"""Lets a score_mod use `torch.no_grad()` and `torch.autograd.Function`.

A function's backward is traced straight after its forward, with an incoming gradient of 1. It must be linear in that
gradient, so what it returns is the derivative:

    Round.apply(s)        add_gradient(detach(round(s)), s, 1)
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from attncc.core.errors import TraceError
from attncc.runtime.arrays import is_torch

from . import scalars
from .promotion import ELEMENT_OF, Typed, convert
from .tape import CONSTANT, DETACH, DOUBLE, REAL, RECORDING, SEED, SINGLE, Expr, Tape, needed_by, record, refusal
from .traced import Indexable, Symbolic, Traced, TracedRow, as_term

_PASSING = (SINGLE, DOUBLE, DETACH, "arith.negf", "arith.extf", "arith.truncf", "arith.addf", "arith.subf")
_LOCK = threading.Lock()
_tracers = 0  # threads that are inside a score_mod


def following_autograd(tape: Tape, function: Callable[..., Any], inputs: Sequence[Traced]) -> Any:
    """Calls a score_mod with gradients on, so that a `no_grad` block inside it can be detected.

    PyTorch has no hook for `Function.apply`, which ends in `super().apply`. So ours is patched into that base.
    """
    global _tracers
    torch = sys.modules.get("torch")
    if torch is None:
        return function(*inputs)
    base, was_enabled = torch.autograd.Function.__base__, torch.is_grad_enabled()
    tape.records_gradients = torch.is_grad_enabled
    with _LOCK:
        if not _tracers:
            base.apply = classmethod(_apply)
        _tracers += 1
    try:
        if was_enabled:
            return function(*inputs)
        with torch.enable_grad():
            return function(*inputs)
    finally:
        with _LOCK:
            _tracers -= 1
            if not _tracers:
                del base.apply


class _Context:
    """What a function's forward and backward take as `ctx`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._dirty: tuple[Any, ...] = ()
        self._constant: tuple[Any, ...] = ()

    def save_for_backward(self, *values: Any) -> None:
        self.saved_tensors = values

    def mark_dirty(self, *values: Any) -> None:
        self._dirty = values

    def mark_non_differentiable(self, *values: Any) -> None:
        self._constant = values

    def save_for_forward(self, *values: Any) -> None:
        """There is no forward-mode derivative."""

    def set_materialize_grads(self, value: bool) -> None:
        """Gradients are always materialised as zeros."""


def _is_float(x: object) -> bool:
    return type(x) is Traced and ELEMENT_OF[x.typed.dtype] == REAL


def _may_require_grad(x: Any) -> bool:
    return _is_float(x) or isinstance(x, Indexable | TracedRow) or (is_torch(x) and x.requires_grad)


def _apply(function: Any, /, *given: Any, **keywords: Any) -> Any:
    torch, tape = sys.modules["torch"], RECORDING.get()
    if tape is None or not any(isinstance(x, Symbolic) for x in (*given, *keywords.values())):
        return super(torch.autograd.Function.__base__, function).apply(*given, **keywords)
    tape.uses.add(True)
    switch = tape.records_gradients
    grad_on = switch is not None and switch()
    sources = [Traced(tape, x.typed) if type(x) is Traced else x for x in given]  # as they are before the forward
    context = _Context(tuple(map(_may_require_grad, given)))
    tape.records_gradients = None
    try:
        with torch.no_grad():
            if function.setup_context is torch.autograd.Function.setup_context:
                returned = function.forward(context, *given, **keywords)
            else:
                returned = function.forward(*given, **keywords)
                function.setup_context(context, given, returned)
            outputs = returned if isinstance(returned, tuple) else (returned,)
            found = [_output(tape, function, context, outputs, n, sources, grad_on) for n in range(len(outputs))]
    finally:
        tape.records_gradients = switch
    for old, new in zip(outputs, found, strict=True):
        if isinstance(old, Traced) and any(old is x for x in context._dirty):
            old.become(new)
    return tuple(found) if isinstance(returned, tuple) else found[0]


def _output(
    tape: Tape,
    function: Any,
    context: _Context,
    outputs: Sequence[Any],
    n: int,
    sources: Sequence[Any],
    grad_on: bool,
) -> Any:
    """Output `n`, with the gradient that the backward gives it. A mod whose backward cannot be traced still runs."""
    output = outputs[n]
    if isinstance(output, Indexable | TracedRow) or (is_torch(output) and output.numel() == 1):
        output = term if isinstance(term := as_term(tape, output), TracedRow) else Traced(tape, term)
    grad_on = grad_on and not any(outputs[n] is x for x in context._constant)
    if isinstance(output, TracedRow):
        if grad_on:
            tape.no_backward = str(refusal(f"gets a row from {function.__name__}; apply that to single values"))
        return output.detach()
    if not _is_float(output):
        return output
    value = scalars.detach(output.typed.term)
    if grad_on:
        seed = record(SEED, REAL, detail=len(tape.nodes))
        seeds = [Traced(tape, Typed(seed if m == n else 0.0, tape.accumulator)) for m in range(len(outputs))]
        try:
            for source, slope in _slopes(tape, function, context, seeds, sources, seed):
                value = scalars.add_gradient(value, source, slope)
        except TraceError as error:
            tape.no_backward = str(error)
    return Traced(tape, Typed(value, output.typed.dtype))


def _slopes(
    tape: Tape, function: Any, context: _Context, seeds: Sequence[Traced], sources: Sequence[Any], seed: Expr
) -> list[tuple[Expr, Expr]]:
    """Each input that gets a gradient, and the derivative by it."""
    name = f"{function.__name__}.backward"
    has_vjp = function.vjp is not sys.modules["torch"].autograd.Function.vjp
    try:
        gradients = (function.vjp if has_vjp else function.backward)(context, *seeds)
    except NotImplementedError:
        raise refusal(f"needs {name}, which is not implemented") from None
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    if len(gradients) < len(sources):
        raise refusal(f"gets {len(gradients)} gradients from {name}; it has {len(sources)} inputs")
    found = []
    for x, gradient in zip(sources, gradients, strict=False):
        if gradient is None or not _may_require_grad(x):
            continue
        source, term = as_term(tape, x), as_term(tape, gradient)
        if isinstance(source, TracedRow) or isinstance(term, TracedRow):
            raise refusal(f"needs the gradient of a row from {name}; apply the function to single values")
        slope = scalars.promote(convert(term, "f64") if type(term) is not Typed else term.term, REAL)
        if not _is_linear(tape, slope, seed):
            raise refusal(f"uses {name}, which is not linear in the gradient that it is given; no kernel can do that")
        if isinstance(source.term, Expr) and source.term.element == REAL:
            found.append((source.term, slope))
    return found


def _is_linear(tape: Tape, value: Expr, seed: Expr) -> bool:
    """Whether `value` is `seed` times something that does not depend on it."""
    linear, dependent = {seed}, {seed}
    for node in needed_by(tape.nodes, value):
        if not dependent.isdisjoint(node.operands):
            dependent.add(node)
        are_linear, are_free = [x in linear for x in node.operands], [x not in dependent for x in node.operands]
        if node.op == CONSTANT:
            holds = node.element == REAL and float.fromhex(str(node.detail)) == 0
        elif node.op == "arith.select":
            holds = are_free[0] and all(are_linear[1:])
        elif node.op in ("arith.mulf", "arith.divf"):
            holds = (are_linear[0] and are_free[1]) or (node.op == "arith.mulf" and are_free[0] and are_linear[1])
        else:
            holds = node.op in _PASSING and all(are_linear)
        if holds:
            linear.add(node)
    return value in linear
