"""The part of tuning that many processes do at once. It needs no PyTorch, and launches nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from attncc.compiler import pipeline
from attncc.compiler.builder import Builder, target_info
from attncc.compiler.cache_key import digest_of
from attncc.compiler.tuned_configs import Changes, structure_of, with_changes
from attncc.core.variant import Variant
from attncc.dialects.core.types import ir_context
from attncc.dialects.graph import NodeOp, SdpaOp
from attncc.dialects.graph.backward import SdpaBackwardOp
from attncc.dialects.module import parse
from attncc.passes.target import FEW_QUERIES, Target, TileRule, Tiling
from attncc.runtime.launchers import load_launcher
from attncc.runtime.signature import within
from attncc.targets import find_target


@dataclass(frozen=True)
class Problem:
    """A graph at certain sizes. `inputs(device)` gives its arrays, as PyTorch's."""

    label: str
    target: str
    graph_text: str
    dims: Mapping[str, int] = field(compare=False)
    inputs: Callable[[str], Mapping[str, Any]] = field(compare=False)
    structure: str = ""
    few_queries: bool = False

    def described(self) -> Problem:
        """With the facts about its node. Raises if that cannot be tuned."""
        with ir_context():
            module = parse(self.graph_text)
            structure = structure_of(module)
            node = next(node for node in NodeOp.all_in(module.operation) if isinstance(node, SdpaOp))
            queries = node.score_shape[2]
            few = self.dims.get(queries, FEW_QUERIES + 1) if isinstance(queries, str) else queries
            few_queries = few <= FEW_QUERIES and not isinstance(node, SdpaBackwardOp)
            return replace(self, structure=structure, few_queries=few_queries)

    def target_with(self, changes: Changes) -> Target:
        """The target is a copy, so no tuned config applies to it."""
        return with_changes(find_target(self.target), changes, self.few_queries)

    def variant_of(self, builder: Builder) -> Variant:
        return next(variant for variant in builder.variants if within(variant, self.dims) and not variant.views)


def default_tilings(problem: Problem) -> tuple[Tiling, ...]:
    """The tilings that the passes pick for the problem, leaving out those for inputs that fail a range check."""
    target, picked = problem.target_with({}), dict[int, list[Tiling]]()

    class RecordingRule(TileRule):
        def fits(self, queries: int, keys: int, head: int, itemsize: int, *more: Any, **named: Any) -> bool:
            if found := super().fits(queries, keys, head, itemsize, *more, **named):
                picked.setdefault(itemsize, []).append(self.tiling)
            return found

    rules, backward_rules = ([RecordingRule(**vars(x)) for x in own] for own in (target.rules, target.backward_rules))
    recording = replace(target, rules=tuple(rules), backward_rules=tuple(backward_rules))
    variant = problem.variant_of(Builder(problem.graph_text, target))
    with ir_context():
        pipeline.lower(problem.graph_text, recording, variant, "tile")
    return tuple(dict.fromkeys(picked[min(picked)]))


def build(problem: Problem, changes: Changes) -> str | None:
    """Fills the caches, the driver's too. Gives a digest of the code, or None if the tiling is not possible."""
    with suppress(Exception):  # passes assert what they assume of a tiling
        builder = Builder(problem.graph_text, problem.target_with(changes))
        binary = builder.binary(problem.variant_of(builder))
        if builder.target.driver == "cuda":
            load_launcher(binary, target_info(builder.target), "cuda:0")
        return digest_of(sorted(binary.code.values()), binary.plan)
    return None


def builds_for_any_strides(problem: Problem, changes: Changes) -> bool:
    with suppress(Exception):
        builder = Builder(problem.graph_text, problem.target_with(changes))
        return all(builder.plan(variant) for variant in builder.variants if within(variant, problem.dims))
    return False
