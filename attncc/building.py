"""The compiler's side of a kernel: a graph's signature, and its variants, each built when it is first asked for."""

from __future__ import annotations

import hashlib
import os
import platform
import re
from dataclasses import fields, replace
from pathlib import Path

from iree.compiler.version import VERSION as IREE_VERSION

from attncc import backend, compiler
from attncc.dialects.graph import GraphOp
from attncc.dialects.module import parse, to_text, verify
from attncc.dialects.types import ir_context
from attncc.graph_signature import signature_of
from attncc.passes.cpu.isa import CpuTarget
from attncc.passes.target import Target
from attncc.runtime import cache
from attncc.runtime.binary import Binary, TargetInfo
from attncc.runtime.plan import Plan
from attncc.runtime.process import process_lock
from attncc.targets.vulkan import VulkanTarget
from attncc.variant import Variant

# These come before the graph's text, which is in the key, or after the binary.
_NOT_THE_COMPILER = {"bench", "cli", "distributed", "explain", "flash_attn", "frontend", "runtime", "simulator",
                     "torch", "transformers", "tuning"}  # fmt: skip
_STORED_FORMS = ("binary.py", "plan.py")


def _digest_of_source() -> str:
    root, digest = Path(__file__).parent, hashlib.sha256()
    for name in _STORED_FORMS:
        digest.update((root / "runtime" / name).read_bytes())
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = sorted(name for name in folders if Path(folder) != root or name not in _NOT_THE_COMPILER)
        for name in sorted(names):
            if name.endswith(".py"):
                digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


_SOURCE_DIGEST = _digest_of_source()  # taken on import: it must describe the code that is running


def target_info(target: Target) -> TargetInfo:
    cpu = (platform.machine(), target.isa.features) if isinstance(target, CpuTarget) else ("", ())
    info = TargetInfo(target.name, target.driver, target.alignment, target.max_buffer_bytes, *cpu)
    if isinstance(target, VulkanTarget) and target.matrix:
        return replace(info, subgroup=target.subgroup, matrix=target.matrix)
    return info


def _describe_target(target: Target) -> str:
    """Every field. A function among them is known by its name and, through the digest, by its source."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr([type(target), *(getattr(target, x.name) for x in fields(target))]))


class Builder:
    """One graph on one target."""

    def __init__(self, graph_text: str, target: Target) -> None:
        self.graph_text, self.target = graph_text, target
        with process_lock(ir_context), ir_context():  # MLIR's context runs without locks of its own
            module = parse(graph_text)
            verify(module)
            (graph,) = GraphOp.all_in(module.operation)
            self.signature = signature_of(graph)
            self.variants = compiler.variants_of(graph_text, target)
            self._identity = (_SOURCE_DIGEST, IREE_VERSION, _describe_target(target), to_text(module))
        self._plans: dict[Variant, Plan] = {}
        self._binaries: dict[Variant, Binary] = {}

    def _key(self, variant: Variant) -> str:
        return hashlib.sha256(repr((*self._identity, variant)).encode()).hexdigest()

    def text(self, variant: Variant, stage: str) -> str:
        with process_lock(ir_context), ir_context():
            module = compiler.lower(self.graph_text, self.target, variant, stage)
            if stage == "kernel":
                self._plans[variant] = backend.plan_of(module)
            return to_text(module)

    def plan(self, variant: Variant) -> Plan:
        """Without IREE's compiler."""
        if variant not in self._plans:
            if binary := cache.find(self._key(variant)):
                return binary.plan
            self.text(variant, "kernel")
        return self._plans[variant]

    def binary(self, variant: Variant) -> Binary:
        def build() -> Binary:
            return backend.compile_binary(self.text(variant, "kernel"), self._plans[variant], self.target)

        if variant not in self._binaries:
            self._binaries[variant] = cache.find_or_build(self._key(variant), build)
        return self._binaries[variant]

    def listings(self, variant: Variant) -> dict[str, bytes]:
        return backend.listings(self.text(variant, "kernel"), self._plans[variant], self.target)
