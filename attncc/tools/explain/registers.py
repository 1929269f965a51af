"""Registers and spills, as far as they can be known without the device."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from importlib.metadata import distributions
from pathlib import Path

from attncc.compiler.builder import Builder
from attncc.core.errors import CompileError
from attncc.core.variant import Variant

_NO_PTXAS = "unknown: NVIDIA's ptxas finds them; put it on PATH, or run: pip install nvidia-cuda-nvcc"


def find_ptxas() -> str | None:
    in_wheel = (x for wheel in distributions(name="nvidia-cuda-nvcc") for x in wheel.files or () if x.stem == "ptxas")
    return shutil.which("ptxas") or next((str(x.locate()) for x in in_wheel), None)


def _from_ptxas(ptxas: str, ptx: bytes, chip: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="attncc-") as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx)
        done = subprocess.run([ptxas, "-v", f"-arch={chip}", "kernel.ptx"], cwd=folder, capture_output=True, text=True)
    registers = re.search(r"Used (\d+) registers", done.stderr)
    spills = re.search(r"(\d+) bytes spill stores, (\d+) bytes spill loads", done.stderr)
    if done.returncode or not registers or not spills:
        raise CompileError(f"{ptxas} failed:\n{done.stderr.strip()}")
    facts = {
        "registers": f"{registers[1]} a thread",
        "spills": f"{spills[1]} bytes stored, {spills[2]} loaded" if int(spills[1]) else "none",
    }
    if raised := re.search(rb"setmaxnreg\.inc\S* (\d+)", ptx):
        facts["registers"] += f" at the launch; the warps that compute then take {int(raised[1])}"
    if losses := re.findall(r"Potential Performance Loss: (.*)", done.stderr):
        facts["ptxas warns"] = "; ".join(losses)
    return facts


def _from_amd_listing(listing: bytes) -> dict[str, str]:
    from attncc.targets.rocm import resources

    used = resources(listing.decode())
    return {
        "registers": f"{used['registers']} a lane, and {used['scalar_registers']} scalar ones a wave",
        "spills": f"{used['spills']} registers, {used['scratch_bytes']} bytes a lane" if used["spills"] else "none",
    }


def registers_of(builder: Builder, variant: Variant) -> dict[str, dict[str, str]]:
    """What to say of each of a GPU's kernels, by symbol."""
    target, symbols = builder.target, [launch.symbol for launch in builder.plan(variant).launches]
    if target.driver == "hip":
        return {Path(name).stem: _from_amd_listing(listing) for name, listing in builder.listings(variant).items()}
    if target.driver == "cuda" and (ptxas := find_ptxas()):
        code, chip = builder.binary(variant).code, target.name.partition(":")[2]
        return {Path(name).stem: _from_ptxas(ptxas, ptx, chip) for name, ptx in code.items()}
    unknown = _NO_PTXAS if target.driver == "cuda" else "the device's driver decides"
    return {symbol: {"registers, spills": unknown} for symbol in symbols}
