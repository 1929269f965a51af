"""What releases have promised. It may grow, and nothing here may change or go."""

import inspect
import pkgutil
import re
from pathlib import Path

import click
import pytest

import attncc
from attncc.frontend.options import parse_options
from attncc.targets import TARGET_NAMES
from attncc.tools.cli import main

FUNCTIONS = Path(__file__).with_name("public_functions.txt").read_text().splitlines()
ERRORS = {
    "Error": Exception, "ArgumentError": ValueError, "ArgumentTypeError": TypeError, "TraceError": TypeError,
    "IRError": ValueError, "FormatError": ValueError, "CompileError": RuntimeError, "DeviceError": RuntimeError,
}  # fmt: skip
OPTIONS = """
scale bias mask alibi softcap score_mod mask_mod block_mask causal window align seq_len_q seq_len_kv cu_seq_len_q
cu_seq_len_kv padding_mask page_table_k page_table_v sinks dropout seed offset dropout_mask dropout_scale descale_q
descale_k descale_v descale_s scale_s scale_o out_dtype deterministic implementation compute_dtype mma_dtype name
return_lse
"""
TARGETS = """
cpu cuda:sm_80 cuda:sm_86 cuda:sm_89 cuda:sm_90a rocm:gfx90a rocm:gfx942 rocm:gfx950 rocm:gfx1100 rocm:gfx1201
vulkan:intel-xe vulkan:intel-xe2 vulkan:generic
"""
COMMANDS = {
    "compile": "--target -o --output --emit --variant --dim graph tile scheduled kernel asm vmfb",
    "run": "--target --input --output --check --simulate --dim --seed",
    "opt": "--passes --target --split-input-file --locations",
    "explain": "--target --variant --dim --plot",
    "bench": "--target --only --peer --no-peers --seed --draws --json --plot --from --calls --rounds --seconds --jobs "
    "--limit --warm",
    "tune": "--target --dim --suite --only --steps --rounds --seconds --jobs --limit --dry-run --warm --list --forget",
    "targets": "",
    "cache": "--clear",
}


def imported(name):
    if name.startswith(("attncc.torch", "attncc.flash_attn", "attncc.distributed")):
        pytest.importorskip("torch")
    return pkgutil.resolve_name(name)


@pytest.mark.parametrize("line", FUNCTIONS, ids=lambda line: line.partition("(")[0])
def test_every_call_that_worked_still_does(line):
    name, _, parameters = line.removesuffix(")").partition("(")
    promised = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    actual = inspect.signature(imported(name)).parameters
    for position, old in enumerate(promised.values()):
        assert (actual[old.name].kind, actual[old.name].default) == (old.kind, old.default)
        assert old.kind > old.POSITIONAL_OR_KEYWORD or list(actual)[position] == old.name
    added = [x for x in actual.values() if x.name not in promised and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    assert all(x.default is not x.empty for x in added)


@pytest.mark.parametrize(
    "module", ["attncc", "attncc.torch", "attncc.flash_attn", "attncc.flash_attn_interface", "attncc.distributed"]
)
def test_every_exported_name_is_pinned(module):
    pinned = {re.split(r"[:.(]", x.removeprefix(f"{module}:"))[0] for x in FUNCTIONS if x.startswith(f"{module}:")}
    assert set(imported(module).__all__) == pinned | ({*ERRORS, "__version__"} if module == "attncc" else set())


def test_the_names_that_frameworks_store():
    """They are in exported programs and in models' configurations."""
    imported("attncc.torch")
    assert pytest.importorskip("torch").ops.attncc.attention.default.name() == "attncc::attention"
    transformers = pytest.importorskip("transformers")
    imported("attncc.transformers")
    assert "attncc" in transformers.AttentionInterface() and "attncc" in transformers.AttentionMaskInterface()


def test_errors():
    assert all(issubclass(getattr(attncc, name), base) for name, base in ERRORS.items())
    assert all(issubclass(getattr(attncc, name), attncc.Error) for name in ERRORS)


def test_options_and_targets():
    assert parse_options(dict.fromkeys(OPTIONS.split())) == parse_options({})
    assert set(TARGETS.split()) <= set(TARGET_NAMES)


def test_attributes():
    g = attncc.Graph()
    q = g.tensor("q", (1, 1, 2, 8))
    results = g.sdpa(q, q, q)
    g.output(results.o, "o")
    for owner, names in [
        (g, "name io_dtype tensors nodes captured"),
        (q, "name uid shape strides dtype is_output"),
        (results, "o lse max sum_exp rng_dump amax_s amax_o"),
        (g.nodes[0], "kind name q k v options"),
        (g.sdpa_backward(q, q, q, q, results.o, results.lse), "dq dk dv dbias dsinks captures"),
        (attncc.Kernel, "target workspace_size"),
    ]:
        assert [name for name in names.split() if not hasattr(owner, name)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_commands_keep_their_flags_and_choices(name):
    parameters = main.get_command(click.Context(main), name).params
    offered = {word for x in parameters for word in (*x.opts, *getattr(x.type, "choices", ()))}
    assert set(COMMANDS[name].split()) <= offered
