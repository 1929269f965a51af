"""FlashAttention 4 (`flash_attn.cute`) as a baseline. It refuses what it cannot run, with its own reason."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import distributions
from typing import Any

from .batches import Batch
from .cases import Arrays, Case
from .implementations import Implementation
from .layers import Layer
from .mods import SoftCap, Window
from .storage import Packed

VERSION = next((found.version for found in distributions(name="flash-attn-4")), None)  # None if it is not installed
SHORT_TILE = 64  # the fewest rows that its Hopper kernel takes; the default is 128 or 192
_BEST_SPLITS = 0  # its own choice. Only its Blackwell kernels have split-KV


def _interface() -> Any:
    return import_module("flash_attn.cute.interface")


def takes(case: Case) -> bool:
    """Whether `dense` has keywords for the whole case."""
    return type(case) in (Case, Layer, SoftCap, Window) and not case.bias


def _options(case: Case, inputs: Arrays) -> dict[str, Any]:
    options: dict[str, Any] = {"causal": case.causal, "deterministic": bool(case.deterministic)}
    if isinstance(case, Layer):
        options["window_size"] = case.window_bounds or (None, None)
        options |= {"softcap": case.softcap or 0.0, "learnable_sink": inputs.get("sinks")}
    if isinstance(case, SoftCap):
        options["softcap"] = case.cap
    if isinstance(case, Window):
        options["window_size"] = (case.width, 0)
    return options


def dense(case: Case, inputs: Arrays, target: str) -> Implementation:
    attention, (q, k, v) = _interface().flash_attn_func, (inputs[name].swapaxes(1, 2) for name in "qkv")
    options = _options(case, inputs) | ({} if case.backward else {"num_splits": _BEST_SPLITS})
    return Implementation(lambda: {"o": attention(q, k, v, **options)[0].swapaxes(1, 2)})


def packed(case: Case, inputs: Arrays, target: str) -> Implementation:
    assert isinstance(case, Packed)
    attention, longest = _interface().flash_attn_varlen_func, max(case.lengths)
    arguments = {name: inputs[name] for name in "qkv"} | {
        "cu_seqlens_q": inputs["cu_seq_len_q"],
        "cu_seqlens_k": inputs["cu_seq_len_kv"],
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
        **_options(case, inputs),
    }
    return Implementation(lambda: {"o": attention(**arguments)[0]})


def _paged_arguments(batch: Batch, inputs: Arrays) -> dict[str, Any]:
    """It is told the longest lengths, and packs GQA by default. MLA's rotary and latent columns go in apart."""
    q, k, v = inputs["q"], inputs["k"].swapaxes(1, 2), inputs["v"].swapaxes(1, 2)
    latent = batch.latent
    return ({"q": q[..., latent:], "k": k[..., latent:], "qv": q[..., :latent]} if latent else {"q": q, "k": k}) | {
        "v": v,
        "cu_seqlens_q": inputs["cu_seq_len_q"],
        "seqused_k": inputs["seq_len_kv"],
        "page_table": inputs["page_table"],
        "max_seqlen_q": batch.queries,
        "max_seqlen_k": batch.keys,
        "causal": True,
        "softcap": batch.softcap or 0.0,
        "learnable_sink": inputs.get("sinks"),
        "num_splits": _BEST_SPLITS,
    }


def paged(case: Case, inputs: Arrays, target: str) -> Implementation:
    assert isinstance(case, Batch)
    attention, arguments = _interface().flash_attn_varlen_func, _paged_arguments(case, inputs)
    return Implementation(lambda: {"o": attention(**arguments, window_size=(case.window, None))[0]})


def paged_in_short_tiles(case: Case, inputs: Arrays, target: str) -> Implementation:
    """Its default tiles are tuned for prefill. These waste fewer rows on a decode, and load by TMA if a page is one."""
    assert isinstance(case, Batch)
    attention, arguments = _interface()._flash_attn_fwd, _paged_arguments(case, inputs)
    tile = (SHORT_TILE, 64 if case.dim > 128 or case.page == 64 else 128)
    return Implementation(lambda: {"o": attention(**arguments, window_size_left=case.window, tile_mn=tile)[0]})
