"""Arguments that several commands take."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Collection, Iterable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import click

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.runtime.paths import names_a_file

if TYPE_CHECKING:
    from attncc.frontend.graph import Graph

dim_option = click.option(
    "--dim", "dims", multiple=True, metavar="NAME=SIZE", help="The size of a symbolic dimension. Repeat for each."
)


def load_graph(source: str) -> Graph:
    """`source` is a .mlir file, `file.py` for its variable `graph`, or `file.py:name`."""
    from attncc.frontend.graph import Graph

    file, _, variable = source.rpartition(":")
    if Path(source).exists() or not file.lower().endswith(".py"):
        file, variable = source, "graph"
    if not Path(file).exists() or Path(file).is_dir():
        raise ArgumentError(f"there is no file {file}; GRAPH must be a .mlir file, file.py or file.py:name")
    if Path(file).suffix.lower() == ".attn":
        from attncc.frontend.kernel import graph_in, read_saved

        return graph_in(read_saved(file), file)
    if Path(file).suffix.lower() != ".py":
        return Graph.load(file)
    variables = _run_script(file)
    if variable not in variables:
        graphs = ", ".join(name for name, x in variables.items() if isinstance(x, Graph))
        advice = f"its graphs are {graphs}: write {file}:NAME" if graphs else "it defines no attncc.Graph"
        raise ArgumentError(f"{file} has no variable {variable!r}; {advice}")
    if not isinstance(graph := variables[variable], Graph):
        raise ArgumentTypeError(f"{variable} in {file} is of type {type(graph).__name__}; it must be an attncc.Graph")
    return graph


def _run_script(file: str) -> dict[str, object]:
    """Runs a script as a module, so its `__main__` part is skipped. It prints to stderr, apart from our listing."""
    sys.path.insert(0, str(Path(file).resolve().parent))
    module = sys.modules["attncc_graph"] = ModuleType("attncc_graph")
    module.__file__ = file
    try:
        data = Path(file).read_bytes()
        encoding = json.detect_encoding(data)  # Python reads all but UTF-16, which Windows' shell writes
        with redirect_stdout(sys.stderr):
            source = data if encoding.startswith("utf-8") else data.decode(encoding)
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        return vars(module)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = "" if Path(file).name in str(error) else f"{file}:{lines[-1]}: " if lines else f"{file}: "
        raise ArgumentError(f"{place}{type(error).__name__}: {error}") from None


def parse_pairs(option: str, pairs: Iterable[str], form: str, names: Collection[str] = ()) -> dict[str, str]:
    """Parses NAME=VALUE pairs. A name in `names` may itself contain an equals sign."""
    found: dict[str, str] = {}
    for pair in pairs:
        name = max((x for x in names if pair.startswith(f"{x}=")), key=len, default=pair.partition("=")[0])
        value = pair[len(name) + 1 :]
        if not name or not value:
            raise ArgumentError(f"{option} was {pair!r}; it must be {form}")
        if found.setdefault(name, value) != value:
            raise ArgumentError(f"{option} gives {name} twice, as {found[name]} and as {value}")
    return found


def parse_dims(pairs: Iterable[str], ranges: Mapping[str, tuple[int, int]]) -> dict[str, int]:
    """`ranges` holds the least and greatest size of each of the graph's symbolic dimensions."""
    dims = {}
    for name, size in parse_pairs("--dim", pairs, "NAME=SIZE, such as S=128", ranges).items():
        if name not in ranges:
            raise ArgumentError(
                f"--dim names {name}; the graph's symbolic dimensions are {', '.join(ranges) or 'none'}"
            )
        low, high = ranges[name]
        if not (size.isdecimal() and len(size) < 20 and low <= int(size) <= high):
            raise ArgumentError(f"--dim {name} was {size}; it must be a whole number from {low} to {high}")
        dims[name] = int(size)
    return dims


def write_file(name: str, data: bytes | Mapping[str, bytes]) -> None:
    """Writes bytes, or a zip of several files. '-' is standard output."""
    from attncc.runtime.archive import write_atomically

    if isinstance(data, bytes) and name == "-":
        click.echo(data, nl=False)
    else:
        write_atomically(Path(name), data)


def check_destination(option: str, name: str, sources: Iterable[str]) -> None:
    """Refuses a bad output path up front, before any work is done."""
    path = Path(name)
    if not names_a_file(name) or path.is_dir() or not path.parent.is_dir():
        raise ArgumentError(f"{option} was {name!r}; it must name a file in a folder that exists")
    if path.exists() and any(Path(source).exists() and path.samefile(source) for source in sources):
        raise ArgumentError(f"{option} was {name!r}, which is also read; it must name another file")
