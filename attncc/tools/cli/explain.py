"""`attncc explain`: prints what the compiler chose for a graph, and what that costs."""

from __future__ import annotations

import click

from attncc.core.errors import ArgumentError

from .arguments import dim_option, load_graph, parse_dims
from .compile import choose
from .plots import check_plot, write_plot

_LABEL_WIDTH = 18


@click.command("explain")
@click.argument("source", metavar="GRAPH")
@click.option("--target", default="cpu", show_default=True, help="One of those that `attncc targets` lists.")
@click.option("--variant", metavar="NAME", help="Default: the first that serves --dim.")
@dim_option
@click.option("--plot", metavar="FILE.png", help="Also draws the tiles and the roofline.")
def command(source: str, target: str, variant: str | None, dims: tuple[str, ...], plot: str | None) -> None:
    """Shows GRAPH's tiles, schedule, memory, registers, skipped tiles and roofline. It needs no device."""
    from attncc.compiler.builder import Builder
    from attncc.targets import find_target
    from attncc.tools.explain import explain
    from attncc.tools.explain.report import work_of

    if plot is not None:
        check_plot(plot, [source])
    found = find_target(target)
    builder = Builder(load_graph(source).to_mlir(), found)
    sizes = parse_dims(dims, builder.signature.dims)
    chosen = choose(builder.variants, variant, sizes)
    if plot is not None:
        from attncc.tools.explain.plot import draw

        if isinstance(work := work_of(builder, chosen, sizes), str):
            raise ArgumentError(f"--plot needs the size of every symbolic dimension; {work}")
        write_plot(plot, draw(found.name, work))
    for heading, facts in explain(builder, chosen, sizes).items():
        click.echo(heading)
        for label, text in facts.items():
            for number, line in enumerate(text.splitlines()):
                click.echo(f"  {'' if number else label:{_LABEL_WIDTH}} {line}")
