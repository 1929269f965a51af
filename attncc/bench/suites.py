"""The suites. Each has a list of measurements for every family of targets that it suits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

from . import drawn_layers, fa4, learned, workloads
from .batch_check import BatchCheck
from .batches import Batch
from .benchmark import Benchmark
from .cases import CAPPED, XETLA, Case
from .cold import ColdCompile
from .implementations import Factory, attention, backward, backward_of, efficient, execute, flash, flex, sdpa
from .layers import Layer
from .models import MODELS
from .mods import MODS, Alibi, Documents, Prefix, SoftCap, Window
from .per_request import sdpa_per_request
from .results import CLIFFS
from .storage import Packed, Paged
from .sweep import Sweep
from .tables import table_rows
from .timing import time_loop

Measurement = Benchmark | ColdCompile | Sweep
FLEX, FA4 = "FlexAttention", "FA4"
DRAWS = 16
_GPUS = ("cuda", "rocm")
_SIZES = {"cuda": workloads.FULL, "rocm": workloads.FULL, "cpu": workloads.SMALL}
_CUDNN, _FLASH = {"cuDNN": sdpa("CUDNN_ATTENTION")}, {"flash": sdpa("FLASH_ATTENTION")}
_SDPA, _FLEX = {"SDPA": sdpa()}, {FLEX: flex}


def _forwards(cases: Iterable[Case], baselines: Mapping[str, Factory]) -> list[Benchmark]:
    return [Benchmark(case, attention, baselines) for case in cases]


def _backwards(cases: Iterable[Case], baselines: Mapping[str, Factory]) -> list[Benchmark]:
    gradients = {name: backward_of(baseline) for name, baseline in baselines.items()}
    return [Benchmark(replace(case, backward=True), backward, gradients) for case in cases]


def _grid(dtypes: Sequence[str], lengths: Sequence[int], width: int) -> list[Case]:
    """A batch has as many tokens as the longest sequence, and `width` is heads times D."""
    return [
        Case(dtype, lengths[-1] // length, width // dim, length, length, dim, causal)
        for dtype, dim, causal, length in product(dtypes, (64, 128, 256), (False, True), lengths)
    ]


def _plain_and_causal(case: Case) -> list[Case]:
    return [case, replace(case, causal=True)]


def _layer_peers(family: str, layer: Layer) -> dict[str, Factory]:
    """PyTorch's kernels that have the layer's options."""
    if layer.sinks or layer.softcap:
        return {}
    if family == "cpu":
        return {} if layer.window or isinstance(layer, Packed) else _SDPA
    if layer.window or isinstance(layer, Packed):
        return {"flash": flash}
    cudnn = _CUDNN if family == "cuda" else {}
    return cudnn | ({"efficient": efficient} if layer.dim > 256 else _FLASH)


def _models(family: str, rows: Callable[[list[Case], Mapping[str, Factory]], list[Benchmark]]) -> list[Benchmark]:
    return [row for layer in MODELS for row in rows([layer], _layer_peers(family, layer))]


def _deterministic(cases: Iterable[Case]) -> list[Benchmark]:
    """The default of `attention_backward`. FlashAttention 4 is the only peer."""
    return _backwards((replace(case, deterministic="auto") for case in cases), {})


def _decode(baselines: Mapping[str, Factory]) -> list[Benchmark]:
    return [
        Benchmark(
            Case(*shape, group=group),
            attention,
            baselines,
            extra_cases={"ours, paged": Paged(*shape, group=group)},
            cold=True,
        )
        for shape, group in ((("bf16", 1, 32, 1, 16384, 128), 1), (("bf16", 32, 32, 1, 8192, 128), 4))
    ]


def _serving(family: str, batch: Batch) -> Benchmark:
    row = partial(Benchmark, batch, attention, cold=True, check=BatchCheck)
    if batch.deterministic:
        return row({}, extra_cases={"ours, default": replace(batch, deterministic=False)})
    return row({"SDPA": sdpa_per_request} if family == "cpu" else {})


def _table(family: str) -> list[Benchmark]:
    return [_serving(family, batch) for batch in workloads.table(_SIZES[family])]


def _drawn_batch(family: str, seed: int, number: int) -> list[Benchmark]:
    return [_serving(family, workloads.drawn(_SIZES[family], seed, number))]


def _drawn_layer(family: str, seed: int, number: int) -> list[Benchmark]:
    """Its forward and its backward. On a GPU, every fourth backward is the deterministic one."""
    layer = drawn_layers.drawn(drawn_layers.SMALL if family == "cpu" else drawn_layers.FULL, seed, number)
    peers, deterministic = _layer_peers(family, layer), family != "cpu" and number % 4 == 3
    return _forwards([layer], peers) + (_deterministic([layer]) if deterministic else _backwards([layer], peers))


DRAWN = {"decode-drawn": _drawn_batch, CLIFFS: _drawn_layer}


@cache
def drawn_rows(suite: str, family: str, seed: int, draws: int) -> list[Measurement]:
    return [with_fa4(family, row) for number in range(draws) for row in DRAWN[suite](family, seed, number)]


def with_fa4(family: str, row: Measurement) -> Measurement:
    """Adds FlashAttention 4, if installed: directly where its keywords cover the case, and under FlexAttention."""
    if family != "cuda" or not fa4.VERSION or not isinstance(row, Benchmark) or row.clock:
        return row
    if row.case.deterministic is True:  # batch-invariant, which it is not
        return row
    case, peers = row.case, dict[str, Factory]()
    if isinstance(case, Batch):
        peers[FA4] = fa4.paged
        few_rows = min(x.queries for x in case.requests) * case.group <= fa4.SHORT_TILE
        if few_rows and not (case.latent or case.narrow):
            peers[f"{FA4}-m{fa4.SHORT_TILE}"] = fa4.paged_in_short_tiles
    elif isinstance(case, Packed):
        peers[FA4] = fa4.packed
    elif fa4.takes(case):
        peers[FA4] = fa4.dense
    if FLEX in row.baselines:
        peers[f"Flex-{FA4}"] = partial(flex, flash=True)
    peers = {name: backward_of(peer) if case.backward else peer for name, peer in peers.items()}
    return replace(row, baselines={**row.baselines, **peers})


def _backward(baselines: Mapping[str, Factory]) -> list[Benchmark]:
    plain = _backwards(_DENSE, baselines)
    repeatable = [replace(x, extra_cases={"deterministic": replace(x.case, deterministic=True)}) for x in plain]
    return repeatable + _backwards((SoftCap("bf16", *_USUAL), Alibi("bf16", *_USUAL)), _FLEX)


_USUAL, _LONG, _ON_CPU = (4, 16, 4096, 4096, 128), (4, 16, 8192, 8192, 128), ("f32", 1, 8, 4096, 4096, 64)
_DENSE, _MODS = _plain_and_causal(Case("bf16", *_USUAL)), [kind("bf16", *_USUAL) for kind in MODS]
_GPU_GRID = _grid(("bf16", "f16"), (512, 1024, 2048, 4096, 8192, 16384), 2048)
_CPU_GRID = _grid(("f32", "bf16"), (512, 1024, 2048), 1024)
_GRIDS = {"cuda": (_GPU_GRID, _CUDNN | _FLASH), "rocm": (_GPU_GRID, _FLASH), "cpu": (_CPU_GRID, _SDPA)}
_FP8 = [
    Benchmark(case, attention, {}, extra_cases={"ours, bf16": replace(case, dtype="bf16")})
    for shape in ((1, 16, 16384, 16384, 128), (1, 8, 16384, 16384, 256), _LONG)
    for case in _plain_and_causal(Case("f8e4m3", *shape))
]

_ROWS: dict[str, dict[str, Sequence[Measurement]]] = {
    "capped": dict.fromkeys(_GPUS, (Benchmark(CAPPED, execute, _FLEX, repeats=200),)),
    "dense": {
        "cuda": _forwards(_DENSE, _CUDNN | _FLASH),
        "rocm": _forwards(_DENSE, _FLASH),
        "vulkan": _forwards(
            _plain_and_causal(Case("f16", *_USUAL)), {}
        ),  # it takes no bf16, and PyTorch has no attention for it
    },
    "cpu": {
        "cpu": [
            Benchmark(Case("f32", 1, 8, length, length, dim, causal), attention, _SDPA)
            for length, dim, causal in product((1024, 2048), (64, 128), (False, True))
        ]
    },
    "mods": dict.fromkeys(_GPUS, _forwards(_MODS, _FLEX)),
    "learned": dict.fromkeys(_GPUS, learned.rows("bf16", 16, 8192, 128)) | {"cpu": learned.rows("f32", 4, 1024, 64)},
    "mods-backward": dict.fromkeys(_GPUS, _backwards(_MODS, _FLEX)),
    "decode": {
        "cuda": _table("cuda") + _decode(_CUDNN),
        "rocm": _table("rocm") + _decode(_FLASH),
        "cpu": _table("cpu") + _forwards([Case("f32", 1, 32, 1, 16384, 128, group=group) for group in (1, 4)], _SDPA),
    },
    **{suite: {family: drawn_rows(suite, family, 0, DRAWS) for family in _SIZES} for suite in DRAWN},
    "decode-sweep": {family: [Sweep(*x) for x in workloads.sweeps(size)] for family, size in _SIZES.items()},
    "fp8": dict.fromkeys(_GPUS, _FP8),
    "loop": {
        "cuda": [Benchmark(case, attention, {}, extra_cases={"its kernels": case}, clock=time_loop) for case in _DENSE]
    },
    "grid": {family: _forwards(*grid) for family, grid in _GRIDS.items()},
    "grid-backward": {family: _backwards(*grid) for family, grid in _GRIDS.items()},
    "grid-deterministic": dict.fromkeys(_GPUS, _deterministic(_GPU_GRID)),
    "models": {family: _models(family, _forwards) for family in _GPUS},
    "models-backward": {family: _models(family, _backwards) for family in _GPUS},
    "models-deterministic": dict.fromkeys(_GPUS, _deterministic(MODELS)),
    "xetla": dict.fromkeys(("cpu", *_GPUS), tuple(Benchmark(case, execute, _SDPA) for case in XETLA)),
    "sparse": {
        **dict.fromkeys(_GPUS, _forwards([kind("bf16", *_LONG) for kind in (Window, Documents, Prefix)], _FLEX)),
        "cpu": [Benchmark(Window(*_ON_CPU, width=256), attention, {}, extra_cases={"ours, unmasked": Case(*_ON_CPU)})],
    },
    **{
        name: {"cpu": table_rows("f32", 1, 64, gradients=gradients)}
        | dict.fromkeys(_GPUS, table_rows("bf16", 4, 128, gradients=gradients))
        for name, gradients in (("tables", False), ("tables-backward", True))
    },
    "packed": dict.fromkeys(
        _GPUS, _forwards(_plain_and_causal(Packed("bf16", 64, 16, 4096, 4096, 128)), {"flash": flash})
    ),
    "backward": {
        "cuda": _backward(_CUDNN),
        "rocm": _backward(_FLASH),
        "cpu": _backwards(_plain_and_causal(Case("f32", 1, 8, 1024, 1024, 64)), _SDPA),
    },
    "compile": {"cpu": [ColdCompile()]} | {x: [ColdCompile(), ColdCompile("cpu")] for x in (*_GPUS, "vulkan")},
}
SUITES: dict[str, dict[str, Sequence[Measurement]]] = {
    name: {family: [with_fa4(family, row) for row in rows] for family, rows in suite.items()}
    for name, suite in _ROWS.items()
}
