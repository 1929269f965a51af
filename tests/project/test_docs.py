"""The manual's samples run. A page's blocks run in order, in one namespace and one empty folder beside examples/.

A Python block whose first line is `# NAME.py` is also saved under that name. Of the shell's lines, those of attncc run,
but for `bench` and `tune`, which take minutes and are only parsed. The scripts that other lines name must exist.
A block marked `py` holds signatures, which are compared with the real ones.
"""

import inspect
import pkgutil
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import click
import pytest
from click.testing import CliRunner

from attncc.compiler.pipeline import PASSES
from attncc.core.options import KEYWORDS
from attncc.dialects.core.op import OP_CLASSES
from attncc.tools.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*/*.md"))]
API = ROOT / "docs/reference/api.md"
SIGNATURE = re.compile(r"^(attncc[\w.]+)\((.*?)\)$", re.DOTALL | re.MULTILINE)
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
ONLY_PARSED = ("bench", "tune")


def run_line(line):
    words = shlex.split(line, comments=True)
    assert all((ROOT / word).exists() for word in words if word.startswith(("scripts/", "benchmarks/", "tests/")))
    if words[:1] != ["attncc"]:
        return
    if words[1] in ONLY_PARSED:
        context = click.Context(main)
        main.get_command(context, words[1]).make_parser(context).parse_args(words[2:])
    else:
        result = CliRunner().invoke(main, words[1:], catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.mark.parametrize("page", [x for x in PAGES if BLOCK.search(x.read_text())], ids=lambda page: page.name)
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "sample", module := ModuleType("sample"))
    Path("examples").symlink_to(ROOT / "examples")
    text = page.read_text()
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line)
            continue
        if name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code)
        for package in re.findall(r"^(?:import|from) (torch|transformers)\b", code, re.MULTILINE):
            pytest.importorskip(package)
        exec(compile("\n" * text.count("\n", 0, block.start(2)) + code, page, "exec"), vars(module))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / file if file else page
        assert linked.exists() and (not anchor or anchor in anchors_of(linked)), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_paths_and_ops_exist(page):
    text = page.read_text()
    paths = re.findall(r"`((?:attncc|passes|dialects|tests|lit|examples|benchmarks|scripts)/[\w./-]*)", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    ops = re.findall(r'[`"]((?:attn|tile|sched|scratch|launch)\.\w+)[`"]', text)
    assert set(ops) - {"attn.format_version"} <= set(OP_CLASSES)


def names_in_table(page, heading):
    section = (ROOT / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    return set(re.findall(r"`(.*?)`", first_column))


def test_the_table_of_passes_is_complete():
    assert names_in_table("docs/internals/architecture.md", "Passes") == set(PASSES)


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text()))
    assert {str(page.relative_to(ROOT)) for page in PAGES} - linked == {"README.md"}


def parameters_of(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def test_the_api_reference_has_the_real_signatures():
    pytest.importorskip("torch")
    for name, parameters in SIGNATURE.findall(API.read_text()):
        written = eval(f"lambda {' '.join(parameters.split())}: None")
        real = parameters_of(pkgutil.resolve_name(name))
        if "**options" in parameters:
            real = [x for x in real if x[0] not in KEYWORDS]
        assert parameters_of(written) == real, name


def test_the_table_of_options_is_complete():
    assert names_in_table("docs/reference/options.md", "Keywords") == set(KEYWORDS)


def test_the_api_reference_leaves_nothing_out():
    pytest.importorskip("torch")
    text = API.read_text()
    listed = {name for name, _ in SIGNATURE.findall(text)} | set(re.findall(r"`(attncc\.[A-Z]\w+)`", text))
    adapters = ("attncc.torch", "attncc.flash_attn", "attncc.flash_attn_interface", "attncc.distributed")
    for path in ("attncc", *adapters, "attncc.Graph", "attncc.Kernel"):
        owner = pkgutil.resolve_name(path)
        names = [name for name in getattr(owner, "__all__", dir(owner)) if not name.startswith("_")]
        assert {f"{path}.{name}" for name in names if callable(getattr(owner, name))} <= listed
