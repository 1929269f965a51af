"""`attncc compile`: saves a kernel, or prints one level of one variant."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

import click

from attncc.core.errors import ArgumentError
from attncc.core.variant import Variant

from .arguments import check_destination, dim_option, load_graph, parse_dims, write_file

_LEVELS = ("graph", "tile", "scheduled", "kernel")


def choose(variants: Sequence[Variant], name: str | None, dims: Mapping[str, int]) -> Variant:
    """The first variant that has this name, if one is given, and serves these sizes."""
    from attncc.runtime.signature import within

    for variant in variants:
        if name in (None, variant.name) and within(variant, dims):
            return variant
    names = ", ".join(variant.name for variant in variants if within(variant, dims))
    raise ArgumentError(f"--variant was {name!r}; it must be one of {names}")


def _join_listings(listings: Mapping[str, bytes]) -> bytes:
    if len(listings) > 1 and any(b"\0" in listing for listing in listings.values()):
        raise ArgumentError(f"--emit asm gives several binary files ({', '.join(listings)}); find them in a .attn file")
    return b"\n".join(listings.values())


@click.command("compile")
@click.argument("source", metavar="GRAPH")
@click.option("--target", default="cpu", show_default=True, help="One of those that `attncc targets` lists.")
@click.option(
    "-o", "--output", metavar="FILE", help="'-' is standard output. Default: that for text, else beside GRAPH."
)
@click.option(
    "--emit",
    type=click.Choice([*_LEVELS, "asm", "vmfb"], case_sensitive=False),
    help="One variant's level, in place of a .attn.",
)
@click.option("--variant", metavar="NAME", help="The variant to emit. Default: the first that serves --dim.")
@dim_option
def command(
    source: str, target: str, output: str | None, emit: str | None, variant: str | None, dims: tuple[str, ...]
) -> None:
    """Compiles GRAPH: a .mlir file, file.py (its variable `graph`) or file.py:name."""
    from attncc.compiler.builder import Builder
    from attncc.frontend.kernel import compile
    from attncc.targets import find_target

    if emit is None and (variant or dims):
        raise ArgumentError("--variant and --dim choose what --emit shows; a .attn file holds every variant")
    if output is None:
        output = f"{os.path.splitext(source)[0]}.{emit or 'attn'}" if emit in (None, "vmfb") else "-"
    if output != "-":
        check_destination("-o", output, [source, source.rpartition(":")[0]])
    elif emit is None or (emit == "vmfb" and sys.stdout.isatty()):
        raise ArgumentError(f"-o - is for text, such as --emit asm; a .{emit or 'attn'} needs the name of a file")
    found, graph = find_target(target), load_graph(source)
    if emit is None:
        compile(graph, found, lazy=True).save(output)
        return
    builder = Builder(graph.to_mlir(), found)
    chosen = choose(builder.variants, variant, parse_dims(dims, builder.signature.dims))
    if emit in _LEVELS:
        write_file(output, builder.text(chosen, emit).encode())
    else:
        write_file(output, builder.binary(chosen).vmfb if emit == "vmfb" else _join_listings(builder.listings(chosen)))
