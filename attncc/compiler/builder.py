"""The compiler's side of a kernel: a graph's signature, and its variants, each built when it is first asked for.

What is in the cache is served without running a pass or importing the pipeline.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from iree.compiler import ir

from attncc.core.errors import ArgumentError
from attncc.core.variant import Variant
from attncc.dialects.core.types import ir_context
from attncc.dialects.graph import GraphOp
from attncc.dialects.module import parse, to_text, verify
from attncc.passes.target import Target
from attncc.runtime import cache
from attncc.runtime.binary import Binary, TargetInfo
from attncc.runtime.plan import Plan
from attncc.runtime.process import process_lock
from attncc.runtime.saved import variant_from_json
from attncc.runtime.signature import Signature

from .cache_key import digest_of, key_of, source_is_unchanged
from .signature import signature_of
from .tuned_configs import tuned


def target_info(target: Target, has_bf16: bool = True) -> TargetInfo:
    needs = target.requirements(has_bf16)
    return TargetInfo(target.name, target.driver, target.alignment, target.max_buffer_bytes, **needs)


@contextmanager
def _compiling() -> Iterator[None]:
    try:
        with process_lock(ir_context), ir_context():  # MLIR's context runs without locks of its own
            yield
    except RecursionError as error:
        raise ArgumentError("the graph's nodes or mods nest deeper than Python's recursion limit allows") from error


class Builder:
    """One graph on one target."""

    def __init__(self, graph_text: str, target: Target) -> None:
        self.graph_text = graph_text
        with _compiling():
            module = parse(graph_text)
            self.target = tuned(target, module)
            self._key = key_of(to_text(module), self.target)
            self.signature, self.variants = self._recall_outline() or self._work_out_outline(module)
        self._plans: dict[Variant, Plan] = {}
        self._binaries: dict[Variant, Binary] = {}

    def _recall_outline(self) -> tuple[Signature, list[Variant]] | None:
        note = cache.find_metadata(self._key)
        return (Signature.from_json(note["signature"]), [*map(variant_from_json, note["variants"])]) if note else None

    def _work_out_outline(self, module: ir.Module) -> tuple[Signature, list[Variant]]:
        from . import pipeline

        verify(module)
        (graph,) = GraphOp.all_in(module.operation)
        signature, variants = signature_of(graph), pipeline.variants_of(self.graph_text, self.target)
        if source_is_unchanged():
            cache.store_metadata(self._key, {"signature": asdict(signature), "variants": list(map(asdict, variants))})
        return signature, variants

    def text(self, variant: Variant, level: str) -> str:
        from . import backend, pipeline

        with _compiling():
            module = pipeline.lower(self.graph_text, self.target, variant, level)
            if level == "kernel":
                self._plans[variant] = backend.plan_of(module)
            return to_text(module)

    def plan(self, variant: Variant) -> Plan:
        """Without IREE's compiler."""
        if variant not in self._plans:
            if binary := cache.find(digest_of(self._key, variant)):
                return binary.plan
            self.text(variant, "kernel")
        return self._plans[variant]

    def binary(self, variant: Variant) -> Binary:
        def build() -> Binary:
            from . import backend

            return backend.compile_binary(self.text(variant, "kernel"), self._plans[variant], self.target)

        if variant not in self._binaries:
            self._binaries[variant] = cache.find_or_build(digest_of(self._key, variant), build, source_is_unchanged)
        return self._binaries[variant]

    def listings(self, variant: Variant) -> dict[str, bytes]:
        from . import backend

        return backend.listings(self.text(variant, "kernel"), self._plans[variant], self.target)
