"""Compiles a kernel-level module to device code with IREE, in a child process, because LLVM aborts on errors."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from attncc.core.errors import CompileError
from attncc.dialects.core.types import from_attribute
from attncc.passes.launch.build_launch import PLAN_ATTRIBUTE
from attncc.passes.target import Target
from attncc.runtime.binary import Binary
from attncc.runtime.json_fields import from_json
from attncc.runtime.plan import Plan

_CODE_SUFFIXES = (".ptx", ".hsaco", ".spv", ".so")
_MESSAGE_LIMIT = 3000


def plan_of(module: ir.Module) -> Plan:
    """The launch plan of a module that has been through `build-launch`."""
    return from_json(Plan, from_attribute(module.operation.attributes[PLAN_ATTRIBUTE]))


def compile_binary(text: str, plan: Plan, target: Target) -> Binary:
    """`text` is the module at the kernel level."""
    vmfb, code = _compile(text, plan, target, ["binaries"], _CODE_SUFFIXES)
    for symbol in _symbols(plan):
        # IREE ignores a failed write of a dump. A dump may be absent only if IREE dropped the kernel as unused.
        dumped = [content for name, content in code.items() if Path(name).stem == symbol]
        if not any(content and content in vmfb for content in dumped) and re.search(rf"{symbol}\b".encode(), vmfb):
            raise CompileError(f"IREE's compiler did not write all of {symbol}; is {tempfile.gettempdir()} full?")
    return Binary.of(plan, vmfb, code)


def listings(text: str, plan: Plan, target: Target) -> dict[str, bytes]:
    """Each kernel's assembly, by file name. A separate compile, since LLVM generates the code again to print it."""
    return _compile(text, plan, target, ["binaries", "intermediates"], (target.assembly_suffix,))[1]


def _symbols(plan: Plan) -> list[str]:
    return list(dict.fromkeys(launch.symbol for launch in plan.launches))


@contextmanager
def _scratch_folder() -> Iterator[str]:
    try:
        with tempfile.TemporaryDirectory(prefix="attncc-") as folder:
            yield folder
    except OSError as error:
        raise CompileError(f"IREE's compiler cannot run in a temporary folder (see TMPDIR): {error}") from error


def _compile(
    text: str, plan: Plan, target: Target, dumps: list[str], suffixes: tuple[str, ...]
) -> tuple[bytes, dict[str, bytes]]:
    with _scratch_folder() as folder:
        # Unlinked, each kernel keeps a file of its own, and shared memory is not summed over them.
        flags = [*target.iree_flags, "--iree-hal-link-executables=false"]
        start = "stream"
        if target.repair_after:
            halfway = _run(text, [*flags, "--compile-from=stream", f"--compile-to={target.repair_after}"], folder)
            text, start = target.repair(halfway.decode()), target.repair_after
        flags.append(f"--compile-from={start}")
        vmfb = _run(text, [*flags, *(f"--iree-hal-dump-executable-{kind}-to=." for kind in dumps)], folder)
        paths = {
            symbol + suffix: path
            for symbol in _symbols(plan)
            for suffix in suffixes
            for path in Path(folder).glob(f"*_{symbol}_*{suffix}")
        }
        files = {name: target.patch_code(path.read_bytes()) for name, path in paths.items()}
        if any(files[name] != path.read_bytes() for name, path in paths.items()):
            flags.append("--iree-hal-executable-object-search-path=.")
            for name, code in files.items():  # the unchanged ones too, or LLVM would run again for those
                Path(folder, name).write_bytes(code)
                flags.append(f"--iree-hal-substitute-executable-object={Path(name).stem}={name}")
            vmfb = _run(text, flags, folder)
    return vmfb, files


def _run(text: str, flags: list[str], folder: str) -> bytes:
    # IREE still verifies its input. Verifying after each of its passes too would take a quarter of its time.
    command = [find_tool("iree-compile"), "-", "--verify=false", "--mlir-print-op-on-diagnostic=false", *flags]
    # IREE pastes the paths of the CPU's linker and of its temporary files into a shell command, unquoted.
    environment = os.environ | {"TMPDIR": ".", "IREE_LLVM_EMBEDDED_LINKER_PATH": shlex.quote(find_tool("iree-lld"))}
    done = subprocess.run(command, input=text.encode(), capture_output=True, cwd=folder, env=environment, check=False)
    if done.returncode:
        how = f"was killed by signal {-done.returncode}" if done.returncode < 0 else "failed"
        raise CompileError(f"IREE's compiler {how}:\n{done.stderr.decode(errors='replace')[:_MESSAGE_LIMIT].rstrip()}")
    return done.stdout
