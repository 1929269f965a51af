"""attncc as attention back ends of vLLM, which calls `register` through its plug-in entry point."""

from __future__ import annotations

from typing import Any

__all__ = ["register"]

OLDEST_VLLM = (0, 36)


def register() -> None:
    """Adds the names ATTNCC and ATTNCC_MLA to vLLM's back ends, and ATTNCC to its MLA prefill back ends.

    vLLM uses one only if it is asked to. An older vLLM gets none, since an error here would stop it from starting.
    """
    from packaging.version import Version
    from vllm import __version__

    if __version__ != "dev" and Version(__version__).release < OLDEST_VLLM:
        return
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    _member(AttentionBackendEnum, "ATTNCC", "attncc.vllm.backend.AttnccBackend")
    _member(AttentionBackendEnum, "ATTNCC_MLA", "attncc.vllm.mla.AttnccMLABackend")
    _member(MLAPrefillBackendEnum, "ATTNCC", "attncc.vllm.mla.AttnccMLAPrefillBackend")


def _member(backends: Any, name: str, path: str) -> Any:
    """A spawned worker unpickles its configuration before it loads plug-ins, so unpickling must add the member too."""
    if name not in backends.__members__:
        backends.register(name, path).__reduce_ex__ = lambda protocol: (_member, (backends, name, path))
    return backends[name]
