"""`attncc opt`: runs passes on MLIR text."""

from __future__ import annotations

import re
import traceback
from typing import TYPE_CHECKING, BinaryIO

import click

from attncc.core.errors import ArgumentError, Error, FormatError, IRError
from attncc.frontend.mlir_text import check_text, naming, read_text
from attncc.runtime.foreign_files import GRAPH, HEAD_BYTES, OTHER_MLIR, kind_of
from attncc.runtime.paths import without_folders

if TYPE_CHECKING:
    from iree.compiler import ir

SEPARATOR = "// -----"


def _chunks(text: str) -> list[str]:
    """Each chunk starts with as many empty lines as precede it, so that messages count lines of the file."""
    chunks, lines = [], 0
    for chunk in re.split(rf"^{SEPARATOR}[ \t\r]*$", text, flags=re.MULTILINE):
        chunks.append("\n" * lines + chunk)
        lines += chunk.count("\n")
    return chunks


def _run_pass(module: ir.Module, name: str, target: str) -> None:
    """Reports a crash as an IRError: a pass may assume what earlier passes have done, which no verifier checks."""
    from attncc.compiler.pipeline import run_passes
    from attncc.targets import find_target

    try:
        run_passes(module, [name], find_target(target))
    except Error:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise IRError(f"{name} cannot handle this IR: {error!r} at {frame.filename}:{frame.lineno}") from None


def _transform(text: str, passes: list[str], target: str, locations: bool) -> str:
    from attncc.dialects.core.types import ir_context
    from attncc.dialects.module import parse, to_text, verify, verify_order

    with ir_context():
        module = parse(text)
        verify(module)
        verify_order(module.body)
        for name in passes:
            _run_pass(module, name, target)
        return without_folders(to_text(module, locations=locations))


def _check_names(passes: list[str], target: str) -> None:
    from attncc.compiler.pipeline import PASSES
    from attncc.targets import find_target

    find_target(target)
    for name in passes:
        if name not in PASSES:
            raise ArgumentError(f"--passes names {name!r}; the passes are {', '.join(PASSES)}")


@click.command("opt")
@click.argument("file", type=click.File("rb"))
@click.option("--passes", default="", metavar="A,B,C", help="The passes to run, in order. None: parse, verify, print.")
@click.option("--target", default="cpu", show_default=True, help="The target that the passes are handed.")
@click.option("--split-input-file", is_flag=True, help=f"Treat the parts between '{SEPARATOR}' lines separately.")
@click.option("--locations", is_flag=True, help="Print source locations.")
def command(file: BinaryIO, passes: str, target: str, split_input_file: bool, locations: bool) -> None:
    """Runs passes on the MLIR in FILE ('-' is standard input) and prints the result."""
    names = [name.strip() for name in passes.split(",") if name.strip()]
    if names or target != "cpu":
        _check_names(names, target)
    try:
        text = read_text(file)
        chunks = _chunks(text) if split_input_file else [text]
        for chunk in chunks:
            check_text(chunk)
    except FormatError as error:
        raise FormatError(f"{file.name}: {error}") from None
    failed = False
    for number, chunk in enumerate(chunks):
        if number:
            click.echo(SEPARATOR)
        try:
            click.echo(_transform(chunk, names, target, locations), nl=False)
        except Error as error:
            if not number and (kind := kind_of(text[:HEAD_BYTES].encode())) not in (None, GRAPH, OTHER_MLIR):
                raise FormatError(f"{file.name} is not MLIR: it is {kind}") from None
            failed = True
            click.echo(f"Error: {naming(file.name, error)}", err=not split_input_file)
    if failed:
        raise click.exceptions.Exit(1)
