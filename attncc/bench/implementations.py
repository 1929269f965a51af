"""The implementations of a case: attncc's, and the baselines (cuDNN, FlashAttention, SDPA, FlexAttention)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attncc
from attncc.core import dtypes

from .cases import Arrays, Case
from .layers import Layer
from .storage import Packed


@dataclass(frozen=True)
class Implementation:
    """`call` starts the work and returns its outputs by name. Calls run inside `setting`, which is not timed."""

    call: Callable[[], Arrays]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext
    capturable: bool = True  # in a CUDA graph; autograd's work goes to the stream of the forward
    saved: Arrays = field(default_factory=dict)  # the forward's results, which a backward takes as given


Factory = Callable[[Case, Arrays, str], Implementation]  # from a case, its inputs and the target's name


def in_rotation(copies: Sequence[Implementation]) -> Implementation:
    """Each call goes to the next of these."""
    turns = cycle(copies)
    return replace(copies[0], call=lambda: next(turns).call())


def torch_dtype(dtype: str) -> Any:
    return getattr(torch, dtypes.NUMPY[dtype].name)


def attention(case: Case, inputs: Arrays, target: str) -> Implementation:
    q, k, v, options = inputs["q"], inputs["k"], inputs["v"], case.options(inputs)
    return Implementation(lambda: {"o": attncc.attention(q, k, v, target=target, **options)})


def execute(case: Case, inputs: Arrays, target: str) -> Implementation:
    """Tensors are bound by uid where they have one. The outputs start as NaN."""
    graph, device = case.graph(), inputs["q"].device
    kernel = attncc.compile(graph, target, lazy=True)
    poisoned = partial(torch.full, fill_value=torch.nan, device=device)
    outputs = case.outputs(partial(poisoned, dtype=torch_dtype(case.dtype)), partial(poisoned, dtype=torch.float32))
    arrays = {**inputs, **outputs}
    bound: dict[int | str, Any] = {x.name if x.uid is None else x.uid: arrays[x.name] for x in graph.tensors}
    workspace = torch.empty(kernel.workspace_size_for(**case.dims), dtype=torch.uint8, device=device)

    def call() -> Arrays:
        kernel.execute(bound, workspace)
        return outputs

    return Implementation(call)


def sdpa(backend: str | None = None) -> Factory:
    """PyTorch's own choice of back end, or the one that is named."""

    def entry(case: Case, inputs: Arrays, target: str) -> Implementation:
        q, k, v, bias = inputs["q"], inputs["k"], inputs["v"], inputs.get("bias")
        return Implementation(
            lambda: {
                "o": scaled_dot_product_attention(q, k, v, bias, is_causal=case.causal, enable_gqa=case.group > 1)
            },
            partial(sdpa_kernel, getattr(SDPBackend, backend)) if backend else nullcontext,
        )

    return entry


def efficient(case: Case, inputs: Arrays, target: str) -> Implementation:
    """PyTorch's memory-efficient kernel takes wide heads. It has no GQA, so each call repeats k and v."""

    def call() -> Arrays:
        k, v = (inputs[name].repeat_interleave(case.group, 1) if case.group > 1 else inputs[name] for name in "kv")
        return {"o": scaled_dot_product_attention(inputs["q"], k, v, is_causal=case.causal)}

    return Implementation(call, partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION))


def flash(case: Case, inputs: Arrays, target: str) -> Implementation:
    """The kernel behind SDPA's flash back end and `torch.nn.attention.varlen`, for windows and packed sequences."""
    assert isinstance(case, Layer)
    left, right = case.window_bounds or (None, None)
    forward = partial(torch.ops.aten._flash_attention_forward, window_size_left=left, window_size_right=right)
    if isinstance(case, Packed):
        arrays, longest = [inputs[name] for name in ("q", "k", "v", "cu_seq_len_q", "cu_seq_len_kv")], max(case.lengths)
        return Implementation(lambda: {"o": forward(*arrays, longest, longest, 0.0, case.causal, False)[0]})
    arrays = [*(inputs[name].swapaxes(1, 2) for name in "qkv"), None, None, case.queries, case.keys]
    return Implementation(lambda: {"o": forward(*arrays, 0.0, case.causal, False)[0].swapaxes(1, 2)})


def flex(case: Case, inputs: Arrays, target: str, flash: bool = False) -> Implementation:
    """Compiled FlexAttention, on Triton or on FlashAttention 4. Its block mask is built here, outside the timing."""
    from torch import _dynamo, _functorch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    _dynamo.config.cache_size_limit = 256  # past it, PyTorch would quietly run the unfused form
    _functorch.config.donated_buffer = False  # else a backward may write over what was saved, and runs only once
    q, k, v, mods = inputs["q"], inputs["k"], inputs["v"], case.mods(inputs, torch)
    mask = create_block_mask(mods.mask, None, None, case.queries, case.keys, q.device) if mods.mask else None
    compiled, with_stats = torch.compile(flex_attention, dynamic=False), "stats" in case.results
    # With its default of three stages, the backward of a learned table needs more shared memory than an H100 has.
    options = {"BACKEND": "FLASH"} if flash else {"bwd_num_stages": 2} if case.backward and case.LEARNED else None

    def call() -> Arrays:
        found = compiled(q, k, v, mods.score, mask, scale=mods.scale, return_lse=with_stats, kernel_options=options)
        return {"o": found[0], "stats": found[1]} if with_stats else {"o": found}

    return Implementation(call)


def backward(case: Case, inputs: Arrays, target: str) -> Implementation:
    q, k, v, options = inputs["q"], inputs["k"], inputs["v"], case.options(inputs)
    o, lse = attncc.attention(q, k, v, target=target, return_lse=True, **options)
    saved = {"o": o, "stats": lse}
    if case.bias:  # a graph computes only what it is asked for, whereas the call gives a constant its gradient too
        return Implementation(partial(attncc.compile(case.graph(), target, lazy=True), **inputs, **saved), saved=saved)

    def call() -> Arrays:
        found = attncc.attention_backward(inputs["d_o"], q, k, v, o, lse, target=target, **options)
        return dict(zip(case.results, (found.dq, found.dk, found.dv, *found.captures), strict=True))

    return Implementation(call, saved=saved)


def backward_of(baseline: Factory) -> Factory:
    """The forward runs once, and autograd keeps what it saved."""

    def entry(case: Case, inputs: Arrays, target: str) -> Implementation:
        leaves = {name[1:]: inputs[name[1:]].detach().requires_grad_() for name in case.results}
        forward = baseline(case, {**inputs, **leaves}, target)
        with forward.setting():
            o = forward.call()["o"]

        def call() -> Arrays:
            gradients = torch.autograd.grad(o, list(leaves.values()), inputs["d_o"], retain_graph=True)
            return dict(zip(case.results, gradients, strict=True))

        return Implementation(call, capturable=False)

    return entry
