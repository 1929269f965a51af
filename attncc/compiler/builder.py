"""The compiler's side of a `Kernel`: a graph's signature and its variants, each compiled on first use.

A cache hit runs no pass, and does not import the pipeline.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from iree.compiler import ir

from attncc.core.errors import ArgumentError, CompileError, DeviceError, Error
from attncc.core.log import logger
from attncc.core.variant import Variant
from attncc.dialects.core.types import ir_context
from attncc.dialects.graph import GraphOp
from attncc.dialects.module import parse, to_text, verify
from attncc.passes.target import Target
from attncc.runtime import cache
from attncc.runtime.binary import Binary, TargetInfo
from attncc.runtime.json_fields import from_json
from attncc.runtime.plan import Plan
from attncc.runtime.process import process_lock
from attncc.runtime.signature import Signature

from .cache_key import digest_of, key_of, source_is_unchanged
from .diagnostics import RECENT, Compile, dump, why_not_cached
from .signature import signature_of
from .tuned_configs import tuned

_Metadata = tuple[Signature, tuple[Variant, ...]]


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
            self._plain_text = to_text(module)
            self._key = key_of(self._plain_text, self.target)
            stored = cache.find_metadata(self._key)
            metadata: _Metadata = from_json(_Metadata, stored) if stored else self._derive_metadata(module)
        self.signature, self.variants = metadata
        self._plans: dict[Variant, Plan] = {}
        self._binaries: dict[Variant, Binary] = {}  # so that a live kernel never compiles twice, whatever is evicted

    def __getstate__(self) -> dict[str, Any]:
        """For a worker. Binaries stay behind, since they hold this process's launchers."""
        return vars(self) | {"_plans": {}, "_binaries": {}}

    def _derive_metadata(self, module: ir.Module) -> _Metadata:
        from . import pipeline

        verify(module)
        (graph,) = GraphOp.all_in(module.operation)
        signature, variants = signature_of(graph), tuple(pipeline.variants_of(self.graph_text, self.target))
        if source_is_unchanged():
            cache.store_metadata(self._key, [asdict(signature), list(map(asdict, variants))])
        return signature, variants

    def text(self, variant: Variant, level: str, on_level: Callable[[str, ir.Module], None] | None = None) -> str:
        from . import backend, pipeline

        with _compiling():
            module = pipeline.lower(self.graph_text, self.target, variant, level, on_level)
            if level == "kernel":
                self._plans[variant] = backend.plan_of(module)
            return to_text(module)

    def plan(self, variant: Variant) -> Plan:
        """The launch plan, found without running IREE's compiler."""
        if variant not in self._plans:
            if binary := cache.find(digest_of(self._key, variant)):
                return binary.plan
            self.text(variant, "kernel")
        return self._plans[variant]

    def is_cached(self, variant: Variant) -> bool:
        return variant in self._binaries or cache.find(digest_of(self._key, variant)) is not None

    def binary(self, variant: Variant, worker: Callable[..., Any] | None = None) -> Binary:
        """A `worker` does any compiling in its own process. The cache and the log are still this process's."""
        if variant not in self._binaries:
            key = digest_of(self._key, variant)
            self._binaries[variant] = cache.find_or_build(
                key, lambda: self._compile(variant, key, worker), source_is_unchanged
            )
        return self._binaries[variant]

    def _compile(self, variant: Variant, key: str, worker: Callable[..., Any] | None) -> Binary:
        job = Compile(self._plain_text, self.target.name, self._key, variant)
        what = f"{self.signature.summary} for {job.target}, variant {variant.name}"
        logger().debug("compiling %s", what)
        start = time.perf_counter()
        try:
            binary = worker(self._build_or_refuse, job) if worker else self._build(job)
        except DeviceError as error:  # how a worker reports its own failure
            raise CompileError(f"the worker that compiled {what} failed: {error}") from None
        if isinstance(binary, Error):
            raise binary
        if logger().isEnabledFor(logging.INFO):
            logger().info("compiled %s, in %.2f s: %s", what, time.perf_counter() - start, why_not_cached(job, key))
        RECENT.append(job)
        return binary

    def _build_or_refuse(self, job: Compile) -> Binary | Error:
        """So that an error reaches the caller's process as what it is."""
        try:
            return self._build(job)
        except Error as error:
            return error

    def _build(self, job: Compile) -> Binary:
        from . import backend

        def dump_level(level: str, module: ir.Module) -> None:
            dump(job, f"{level}.mlir", to_text(module).encode())

        dumps = os.environ.get("ATTNCC_DUMP")
        text = self.text(job.variant, "kernel", dump_level if dumps else None)
        binary = backend.compile_binary(text, self._plans[job.variant], self.target)
        for name, code in binary.code.items() if dumps else ():
            dump(job, name, code)
        return binary

    def listings(self, variant: Variant) -> dict[str, bytes]:
        from . import backend

        return backend.listings(self.text(variant, "kernel"), self._plans[variant], self.target)
