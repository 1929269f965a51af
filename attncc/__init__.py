"""attncc compiles attention, with any score mod or mask, into fused flash kernels."""

from importlib import import_module
from typing import TYPE_CHECKING

from attncc.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    DeviceError,
    Error,
    FormatError,
    IRError,
    TraceError,
)
from attncc.core.version import VERSION as __version__

if TYPE_CHECKING:
    from attncc.api.append import append_kv
    from attncc.api.attention import attention
    from attncc.api.merge import merge
    from attncc.frontend.backward import attention_backward
    from attncc.frontend.block_masks import BlockMask, block_mask
    from attncc.frontend.graph import Graph
    from attncc.frontend.kernel import Kernel, compile, load
    from attncc.frontend.traced import capture
    from attncc.frontend.warm_up import warm_up
    from attncc.testing.reference import reference

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "BlockMask",
    "CompileError",
    "DeviceError",
    "Error",
    "FormatError",
    "Graph",
    "IRError",
    "Kernel",
    "TraceError",
    "__version__",
    "append_kv",
    "attention",
    "attention_backward",
    "block_mask",
    "capture",
    "compile",
    "load",
    "merge",
    "reference",
    "warm_up",
]

# Imported on first use, so that loading and running a saved kernel never imports IREE's compiler.
_MODULES = {
    "BlockMask": "frontend.block_masks",
    "Graph": "frontend.graph",
    "Kernel": "frontend.kernel",
    "append_kv": "api.append",
    "attention": "api.attention",
    "attention_backward": "frontend.backward",
    "block_mask": "frontend.block_masks",
    "capture": "frontend.traced",
    "compile": "frontend.kernel",
    "load": "frontend.kernel",
    "merge": "api.merge",
    "reference": "testing.reference",
    "warm_up": "frontend.warm_up",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'attncc' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"attncc.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
