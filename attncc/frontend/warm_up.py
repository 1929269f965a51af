"""`attncc.warm_up`: compiles and loads every kernel that a kind of call can reach, so that no later one waits.

A call's graph can depend on its sizes: it is specialised where a bias broadcasts, or where a captured array is as long
as the sequence. A warm-up therefore compiles the example's graph and the general one, if they differ. A later call
whose own graph is neither takes the general one.
"""

from __future__ import annotations

from typing import Any, Unpack

from attncc.core.options import AttentionOptions, shows_options
from attncc.runtime.arrays import HOST, Array
from attncc.runtime.launchers import is_present

from .attention import WARM, PreparedCall, draws_seed, kernel_for, prepare_forward
from .call_cache import split_mods
from .kernel import Kernel, warm_up_all, with_defaults


@shows_options
def warm_up(
    q: Any, k: Any, v: Any, *, target: str | None = None, out: Any = None, **options: Unpack[AttentionOptions]
) -> Kernel:
    """Compiles all that `attention` calls like this one can reach, at any sizes, strides and alignments.

    Nothing runs, and no array is read or written, so the example may be tiny. Returns a kernel for any sizes, which
    can be saved. It takes tensors by their options' names. Numbers, sinks and captures default to those given here.
    """
    draws = draws_seed(options)
    keywords, mods = split_mods(q, {**options, "seed": 0} if draws else options)
    arrays, request = (q, k, v) if out is None else (q, k, v, out), ("dense", target, None)
    exact, general = (prepare_forward(arrays, keywords, mods, request, x) for x in (False, True))  # type: ignore[arg-type]
    kernels = {call.structure: kernel_for(call.structure) for call in (exact, general)}
    runner = kernels[exact.structure]._runner
    given = {name: x for name, x in exact.inputs.items() if isinstance(x, Array)}
    runner.signature.check_shapes(given | dict(zip(["out"], exact.into, strict=False)))
    device = given["q"].device  # with host arrays, one may compile for a GPU that is elsewhere
    warm_up_all(list(kernels.values()), device if device != HOST or is_present(runner.target) else None)
    WARM.update(kernels)
    defaults = {name: x for name, x in _constants(general).items() if name != "seed" or not draws}
    return with_defaults(kernels[general.structure], defaults)


def _constants(call: PreparedCall) -> dict[str, Any]:
    """The inputs that a mod captures, and those whose shapes do not change from batch to batch."""
    found = {}
    for name, shape, *_ in call.structure.inputs:
        if not isinstance(x := call.inputs[name], Array):
            found[name] = x
        elif name.startswith("capture") or shape in ((), ("Hq",)):
            found[name] = x.owner if tuple(x.owner.shape) == x.shape else x.owner.reshape(x.shape)
    return found
