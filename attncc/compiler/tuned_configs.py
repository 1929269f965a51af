"""The best configs that `attncc tune` has found: a file for each in the cache's folder, which is never evicted."""

from __future__ import annotations

import json
import platform
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from iree.compiler import ir

from attncc.core.dtypes import FROM_MLIR
from attncc.core.errors import ArgumentError, Error
from attncc.core.options import LENGTHS, PAGE_TABLES, SCORE_SHAPED
from attncc.dialects import graph
from attncc.dialects.core.op import walk
from attncc.dialects.graph.backward import SdpaBackwardOp
from attncc.passes.target import FEW_QUERIES, Target, TileRule, Tiling
from attncc.runtime import cache
from attncc.runtime.archive import write_atomically
from attncc.targets import find_target

from .cache_key import digest_of

Changes = Mapping[Tiling, Tiling]  # from a default to what takes its place


def structure_of(module: ir.Module) -> str:
    """The features of a graph's node that shape its main loop. An equivalent `attention` call gives the same."""
    nodes = [node for node in graph.NodeOp.all_in(module.operation) if isinstance(node, graph.SdpaOp)]
    if len(nodes) != 1:
        raise ArgumentError(f"the graph has {len(nodes)} sdpa or sdpa_backward nodes; to be tuned it must have one")
    (node,) = nodes
    if node.deterministic:
        raise ArgumentError("the node has deterministic=True, so its tiling, which decides its bits, is never tuned")
    words = ["backward" if isinstance(node, SdpaBackwardOp) else "forward", FROM_MLIR[node.q.element]]
    words += [f"{name}:{FROM_MLIR[x.element]}" for name, x in (("k", node.k), ("v", node.v)) if node.is_narrow(x)]
    words.append("D" + "/".join(dict.fromkeys(str(x.shape[-1]) for x in (node.q, node.v))))
    words += ["band"] * (
        node.causal or max(node.left, node.right) >= 0 or not {"left", "right"}.isdisjoint(node.inputs)
    )
    words += [name for name in ("alibi", "softcap", "dropout") if getattr(node, name) or name in node.inputs]
    words += [f"{name}:{FROM_MLIR[node.tensors[name].element]}" for name in SCORE_SHAPED if name in node.inputs]
    words += [name for name in ("block_mask", *LENGTHS, *PAGE_TABLES) if name in node.inputs]
    words += ["unordered"] * (isinstance(node, SdpaBackwardOp) and node.unordered)
    words += ["composite"] * (node.implementation == "composite") + [f"mma:{node.mma_dtype}"] * bool(node.mma_dtype)
    for name, mod in (("score_mod", node.score_mod), ("mask_mod", node.mask_mod)):
        if mod is not None:
            steps = Counter(op.name for op in walk(mod) if op.name != "arith.constant")
            reads = sorted(read.tensor.element for read in graph.ReadOp.all_in(mod))
            words.append(f"{name}:{digest_of(sorted(steps.items()), reads)[:8]}")
    return " ".join(words)


def device_of(target: Target) -> str:
    """The device's product name. An AMD target names one chip already."""
    if target.driver == "cuda":
        from attncc.runtime.cuda_driver import open_device

        return open_device(0).name
    if target.driver == "vulkan":
        from attncc.runtime.vulkan_device import find_device

        return find_device().name
    with suppress(OSError):
        if target.name == "cpu" and (found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())):
            return found[1]
    return platform.machine() if target.name == "cpu" else target.name


def with_changes(target: Target, changes: Changes, few_queries: bool) -> Target:
    """Applies `changes` to calls of at most FEW_QUERIES queries, or else of more. Other calls keep the default."""

    def rewritten(rules: Sequence[TileRule]) -> Iterator[TileRule]:
        for rule in rules:
            if rule.tiling in changes:
                tuned = replace(rule, tiling=changes[rule.tiling])
                first, rule = (tuned, rule) if few_queries else (rule, tuned)
                yield replace(first, queries=min(first.queries, FEW_QUERIES))
            yield rule

    return replace(target, rules=(*rewritten(target.rules),), backward_rules=(*rewritten(target.backward_rules),))


def describe(changes: Changes) -> str:
    def differences(old: Tiling, new: Tiling) -> str:
        found = ", ".join(f"{name}={x}" for name, x in asdict(new).items() if x != getattr(old, name))
        return f"{old.block_m}x{old.block_n}{' dKdV' * old.dkdv}: {found}"

    return "; ".join(differences(old, new) for old, new in changes.items() if old != new) or "the default"


@dataclass(frozen=True)
class TunedConfig:
    """It serves calls, of few queries or else of more, whose default tilings are the keys of `changes`."""

    target: str
    device: str
    structure: str
    few_queries: bool
    changes: Changes
    speedup: float

    @property
    def name(self) -> str:
        return digest_of(self.target, self.device, self.structure, self.few_queries, list(self.changes))[:12]

    @property
    def path(self) -> Path:
        return _folder() / f"{self.name}.json"

    def __str__(self) -> str:
        work = self.structure + f", at most {FEW_QUERIES} queries" * self.few_queries
        return f"{self.name}  {self.target} on {self.device}: {work}\n  {self.speedup:.2f}x by {describe(self.changes)}"

    def remember(self) -> None:
        _folder().mkdir(parents=True, exist_ok=True)
        stored = vars(self) | {"changes": list(self.changes.items())}
        write_atomically(self.path, json.dumps(stored, default=vars).encode())

    def forget(self) -> None:
        self.path.unlink(missing_ok=True)


def _folder() -> Path:
    return cache.directory() / "tuned"


def all_tuned_configs() -> list[TunedConfig]:
    """Skips a file that is damaged, or whose tilings have another release's fields."""
    found = []
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads(path.read_bytes())
            changes = {Tiling(**old): Tiling(**new) for old, new in stored["changes"]}
            config = TunedConfig(**stored | {"changes": changes, "speedup": float(stored["speedup"])})
            found += [config] * (config.path == path)
    return found


def tuned(target: Target, module: ir.Module) -> Target:
    """The target with the tuned configs for this graph and device. One that the caller has varied stays as it is."""
    configs = [config for config in all_tuned_configs() if config.target == target.name]
    if configs and target is find_target(target.name):
        with suppress(Error):  # the graph cannot be tuned, or the device is not here
            structure = structure_of(module)
            for config in configs:
                if config.structure == structure and config.device == device_of(target):
                    target = with_changes(target, config.changes, config.few_queries)
    return target
