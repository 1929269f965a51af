"""Imports point down the table of layers in docs/architecture.md, even those inside functions."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECTION = (ROOT / "docs/architecture.md").read_text().partition("## Source")[2].partition("\n## ")[0]
ROWS = re.findall(r"^\| \w+ \| (`.*?) \|", SECTION, re.MULTILINE)
DEPTHS = {
    place.removesuffix(".py").strip("/").replace("/", "."): depth
    for depth, row in enumerate(ROWS)
    for place in re.findall(r"`(.*?)`", row)
} | {"__init__": -1, "__main__": -1}


def depth_of(module):
    return DEPTHS.get(".".join(module[:2]), DEPTHS.get(module[0]))


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{x.name}" for x in node.names)
        elif isinstance(node, ast.Import):
            yield from (x.name for x in node.names)


def test_no_module_imports_from_a_layer_above_it():
    files = {x: x.relative_to(ROOT) for name in ("dialects", "passes") for x in (ROOT / name).rglob("*.py")}
    files |= {x: x.relative_to(ROOT / "attncc") for x in (ROOT / "attncc").rglob("*.py")}
    upward = []
    for path, place in files.items():
        own = depth_of(place.with_suffix("").parts)
        assert own is not None, f"{place} is in no layer"
        for name in imports_in(path):
            package, *module = name.split(".")
            if package == "attncc" and (depth_of(module) if module else DEPTHS["kernel"]) < own:
                upward.append(f"{place} imports {name}")
    assert not upward
