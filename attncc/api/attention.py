"""`attncc.attention`, for the arrays of any library. A call that PyTorch tracks goes through `attncc.torch`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, Unpack

from attncc.core.errors import GradientError
from attncc.core.options import AttentionOptions, shows_options
from attncc.frontend.attention import attend, draws_seed
from attncc.frontend.call_cache import arrays_in, trace_score_mod
from attncc.runtime.autograd import tracked


@shows_options
def attention(
    q: Any, k: Any, v: Any, *, target: str | None = None, out: Any = None, **options: Unpack[AttentionOptions]
) -> Any:
    """softmax(scale * q @ k.T) @ v, with `options`, over arrays of shape [batch, heads, seq, dim].

    Returns an array of the inputs' kind, or `(out, lse)` with `return_lse=True`. The default target is the device
    that `q` lives on. PyTorch's tensors get their gradients, as from `attncc.torch.attention`.
    With `out`, the result is written to that array, which is returned. Such a call has no derivative.
    """
    if (torch := sys.modules.get("torch")) is None:
        return attend(q, k, v, options, "dense", target, out)
    is_tensor = isinstance(q, torch.Tensor)
    if not (is_tensor and _needs_torch(torch, options)):
        if options.get("score_mod") is not None:  # only its trace shows which tensors it reads
            options["score_mod"] = trace_score_mod(q, options)
        if not tracked((q, k, v, out, *arrays_in(options))):
            return attend(q, k, v, options, "dense", target, out)
        if not is_tensor:
            raise GradientError(
                f"a tensor requires a gradient, but q is of type {type(q).__name__}, so the result could carry none; "
                "pass q, k and v as PyTorch tensors, or detach that tensor"
            )
    from attncc.torch.dispatch import attend_uncast

    return attend_uncast(q, k, v, {**options, "target": target} | ({} if out is None else {"out": out}))


def is_traced(torch: Any) -> bool:
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._is_tracing() or torch._C._len_torch_dispatch_stack())


def _needs_torch(torch: Any, options: Mapping[str, Any]) -> bool:
    """Whether PyTorch records the call, or may recompute it and so must draw the dropout seed itself."""
    if is_traced(torch):
        return True
    return torch._C._are_functorch_transforms_active() or ("dropout" in options and draws_seed(options))
