"""The `.attn` file: a zip of manifest.json, the graph, every variant's vmfb and device code, and captured arrays."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from iree.runtime.version import VERSION as IREE_VERSION

from attncc.core.dtypes import NUMPY
from attncc.core.errors import ArgumentError, FormatError
from attncc.core.variant import Variant
from attncc.core.version import VERSION

from . import archive
from .arrays import HOST, describe, is_torch
from .binary import Binary, TargetInfo
from .json_fields import from_json
from .paths import without_folders
from .plan import Plan
from .signature import Signature

_BUGGY_RELEASES = ("0.1.0",)  # their kernels can give wrong results that later releases fix


def to_copy(captures: Mapping[str, Any]) -> dict[str, Any]:
    """Detaches non-leaf tensors, which PyTorch cannot copy. Parameters stay, so a copied model captures its own."""
    return {name: x.detach() if is_torch(x) and not x.is_leaf else x for name, x in captures.items()}


@dataclass(frozen=True)
class SavedKernel:
    graph_text: str
    target: TargetInfo
    signature: Signature
    binaries: Mapping[Variant, Binary]
    captured: Mapping[str, Any]
    iree_version: str = IREE_VERSION
    attncc_version: str = VERSION

    @property
    def variants(self) -> Sequence[Variant]:
        return list(self.binaries)

    def plan(self, variant: Variant) -> Plan:
        return self.binaries[variant].plan

    def binary(self, variant: Variant) -> Binary:
        return self.binaries[variant]

    def why_stale(self) -> str | None:
        """Why the binaries cannot run here and must be rebuilt from the graph, or None."""
        if self.iree_version != IREE_VERSION:
            return f"was built by IREE {self.iree_version}, and this is IREE {IREE_VERSION}"
        missing = self.target.missing_here()
        return f"was built for a CPU with {', '.join(missing)}, which this one lacks" if missing else None

    @property
    def has_known_bugs(self) -> bool:
        return self.attncc_version in _BUGGY_RELEASES

    def write(self, path: Path) -> None:
        archive.write_atomically(path, self.to_bytes(path))

    def to_bytes(self, label: object) -> bytes:
        """`label` stands for the file in messages."""
        files, variants, captured = {archive.GRAPH: without_folders(self.graph_text).encode()}, [], []
        for number, (variant, binary) in enumerate(self.binaries.items()):
            entry, parts = archive.pack_binary(binary, f"variants/{number}")
            variants.append(asdict(variant) | entry)
            files |= parts
        for number, (name, x) in enumerate(self.captured.items()):
            array = describe(name, x.cpu() if is_torch(x) else np.asarray(x) if isinstance(x, int | float) else x)
            if array.device != HOST:
                raise ArgumentError(
                    f"the captured array {name} is on {array.device}; to be saved it must be on the host"
                )
            captured.append({"name": name, "dtype": array.dtype, "shape": array.shape, "file": f"captured/{number}"})
            files[f"captured/{number}"] = array.view().tobytes()
        description: dict[str, Any] = {"attncc_version": self.attncc_version, "iree_version": self.iree_version}
        description |= {"target": asdict(self.target)}
        contents = {"signature": asdict(self.signature), "variants": variants, "captured": captured}
        return archive.pack_archive(label, description | contents, files)

    @staticmethod
    def read(path: Path) -> SavedKernel:
        return SavedKernel._of(path, *archive.read_archive(path))

    @staticmethod
    def from_bytes(label: object, data: bytes) -> SavedKernel:
        return SavedKernel._of(label, *archive.unpack_archive(label, io.BytesIO(data)))

    @staticmethod
    def _of(path: object, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> SavedKernel:
        try:
            target = from_json(TargetInfo, manifest["target"])
            binaries = {_variant_of(x): archive.unpack_binary(x, files) for x in manifest["variants"]}
            captured = {
                x["name"]: np.frombuffer(files[x["file"]], NUMPY[x["dtype"]]).reshape(x["shape"])
                for x in manifest["captured"]
            }
            signature = from_json(Signature, manifest["signature"])
            if not binaries or target.alignment not in (1, 2, 4, 8, 16):
                raise ValueError(f"it has {len(binaries)} variants, aligned to {target.alignment} bytes")
            versions = manifest["iree_version"], manifest["attncc_version"]
            return SavedKernel(files[archive.GRAPH].decode(), target, signature, binaries, captured, *versions)
        except archive.DAMAGE as error:
            raise FormatError(f"{path} is not a kernel saved by attncc: its manifest is wrong ({error!r})") from None


def _variant_of(entry: Mapping[str, Any]) -> Variant:
    fields = {"views": (), **entry}  # formats 1 and 2 have none
    variant: Variant = from_json(Variant, {key: fields[key] for key in Variant.__annotations__})
    return variant
