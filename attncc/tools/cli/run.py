"""`attncc run`: runs a graph or a saved kernel once."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from attncc.core.errors import ArgumentError
from attncc.core.variant import MAX_DIM

from .arguments import check_destination, dim_option, load_graph, parse_dims

if TYPE_CHECKING:
    from attncc.frontend.graph import Graph


def make_inputs(
    graph: Graph, files: Mapping[str, str], dims: tuple[str, ...], seed: int, captured: Mapping[str, Any]
) -> dict[str, Any]:
    """Takes each input from `files`, else from `captured`, else at random. Files also size symbolic dimensions."""
    import numpy as np

    from attncc.random_inputs import random_inputs, symbols_of
    from attncc.testing.reference import fill_forward_results

    from .tensor_files import read_input

    declared = {tensor.name: tensor for tensor in graph.tensors if not tensor.is_output}
    sizes, given = parse_dims(dims, dict.fromkeys(symbols_of(graph), (0, MAX_DIM))), dict(captured)
    for name, file in files.items():
        if name not in declared:
            raise ArgumentError(f"--input names {name}; the graph's inputs are {', '.join(declared)}")
        x = given[name] = read_input(name, file, declared[name].dtype)
        for dim, size in zip(declared[name].shape, x.shape, strict=False):
            if isinstance(dim, str):
                sizes.setdefault(dim, size)
        shape = tuple(sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in declared[name].shape)
        if x.shape != shape:
            raise ArgumentError(f"--input {name}: {file} has shape {x.shape}; it must be {shape}")
    if missing := [name for name in symbols_of(graph) if name not in sizes]:
        raise ArgumentError(f"the graph has symbolic dimensions; give {' '.join(f'--dim {x}=SIZE' for x in missing)}")
    inputs = random_inputs(graph, sizes, seed)
    for name, x in given.items():
        if declared[name].by_value or declared[name].strides is None:
            inputs[name] = x
            continue
        inputs[name][...] = x  # which has the graph's strides
        if not np.array_equal(inputs[name].view(f"u{x.itemsize}"), x.view(f"u{x.itemsize}")):
            raise ArgumentError(
                f"--input {name}: the graph's strides repeat elements, so the file must repeat them too"
            )
    if given:
        fill_forward_results(graph, inputs, keep=given)
    return inputs


def _report_accuracy(graph: Graph, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    from attncc.accuracy import check

    measured = check(graph, inputs, outputs)
    for name, x in measured.items():
        click.echo(
            f"check {name}: largest error {x.error:.3g}, allowed {x.allowed:.3g}: {'ok' if x.passes else 'WRONG'}"
        )
    if wrong := [name for name, x in measured.items() if not x.passes]:
        raise click.ClickException(f"the reference disagrees with {', '.join(wrong)}")


@click.command("run")
@click.argument("source", metavar="GRAPH|KERNEL.attn")
@click.argument("more_files", nargs=-1, metavar="")
@click.option("--target", help="Default: that of a .attn file, else cpu.")
@click.option("--input", "files", multiple=True, metavar="NAME=FILE.npy|FILE.npz...", help="The others are random.")
@click.option("--output", metavar="FILE.npz", help="Stores the outputs by name. A single one may go to a .npy.")
@click.option("--check", is_flag=True, help="Compares the outputs with the float64 reference.")
@click.option("--simulate", is_flag=True, help="Runs a GPU target's kernel lane by lane on the CPU.")
@dim_option
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Of the random inputs.")
def command(
    source: str,
    more_files: tuple[str, ...],
    target: str | None,
    files: tuple[str, ...],
    output: str | None,
    check: bool,
    simulate: bool,
    dims: tuple[str, ...],
    seed: int,
) -> None:
    """Runs GRAPH (a .mlir file, file.py or file.py:name) or a saved kernel."""
    from attncc.core.dtypes import FROM_NUMPY
    from attncc.frontend.kernel import compile, load, read_saved
    from attncc.targets import find_target

    from .tensor_files import input_files, write_outputs

    if more_files and not files:
        raise click.UsageError(f"Got unexpected extra argument ({more_files[0]})")
    graph = load_graph(source)
    paths = input_files(files + more_files, [tensor.name for tensor in graph.tensors])
    saved = read_saved(source) if Path(source).suffix.lower() == ".attn" else None
    if output is not None:
        check_destination("--output", output, [source, *paths.values()])
        if output == "-" or (output.lower().endswith(".npy") and sum(tensor.is_output for tensor in graph.tensors) > 1):
            raise ArgumentError(f"--output was {output}; it must name a .npz file, or a .npy if there is one output")
    name = find_target(target).name if target is not None else saved.target.name if saved else "cpu"
    inputs = make_inputs(graph, paths, dims, seed, saved.captured if saved else {})
    if simulate:
        from attncc import simulator

        outputs = simulator.simulate(graph, name, inputs)
    else:
        kernel = load(source) if saved and saved.target.name == name else compile(graph, target or name, lazy=True)
        name = kernel.target  # a saved kernel may have been rebuilt for the GPU that is here
        outputs = kernel(**{key: _on_host(key, x) for key, x in inputs.items()})
    for key, x in outputs.items():
        click.echo(f"{key}: {FROM_NUMPY[x.dtype]} {list(x.shape)}, {'simulated for' if simulate else 'run on'} {name}")
    if output is not None:
        write_outputs(output, outputs)
    if check:
        _report_accuracy(graph, inputs, outputs)


def _on_host(name: str, x: Any) -> Any:
    """A script may have captured a device's tensor."""
    from attncc.testing.reference import as_numpy

    return x if isinstance(x, int | float) else as_numpy(name, x)
