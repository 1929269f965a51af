"""What releases have promised. It may grow, and nothing here may change or go."""

import inspect
import pkgutil

import click
import pytest

import attncc
from attncc.cli import main
from attncc.frontend.options import parse_options
from attncc.targets import TARGET_NAMES

FUNCTIONS = """
attncc:attention(q, k, v, *, target=None, **options)
attncc:attention_backward(d_out, q, k, v, out, lse, d_lse=None, *, target=None, **options)
attncc:BlockMask(bits)
attncc:block_mask(mask_mod, B, H, Sq, Skv)
attncc:capture(array)
attncc:compile(graph, target="cpu", lazy=False)
attncc:load(path)
attncc:merge(outs, lses, *, target=None)
attncc:reference(graph, /, **inputs)
attncc:Graph(name="attention", io_dtype="f32")
attncc:Graph.from_mlir(text)
attncc:Graph.load(path)
attncc:Graph.matmul(self, a, b)
attncc:Graph.output(self, result, name, *, uid=None, strides=None)
attncc:Graph.save(self, path)
attncc:Graph.sdpa(self, q, k, v, **options)
attncc:Graph.sdpa_backward(self, d_o, q, k, v, o, lse, d_lse=None, **options)
attncc:Graph.softmax(self, x)
attncc:Graph.tensor(self, name, shape, *, uid=None, strides=None, dtype=None)
attncc:Graph.to_mlir(self, *, locations=True)
attncc:Graph.transpose(self, x)
attncc:Kernel.__call__(self, /, **inputs)
attncc:Kernel.execute(self, tensors, workspace=None)
attncc:Kernel.save(self, path)
attncc:Kernel.workspace_size_for(self, /, **dims)
attncc.simulator:simulate(graph, target, inputs, processors=2, statistics=None)
""".strip().splitlines()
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
    "explain": "--target --variant --dim",
    "bench": "--target --json --calls --rounds",
    "targets": "",
    "cache": "--clear",
}


@pytest.mark.parametrize("line", FUNCTIONS, ids=lambda line: line.partition("(")[0])
def test_every_call_that_worked_still_does(line):
    name, _, parameters = line.removesuffix(")").partition("(")
    promised = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    actual = inspect.signature(pkgutil.resolve_name(name)).parameters
    for position, old in enumerate(promised.values()):
        assert (actual[old.name].kind, actual[old.name].default) == (old.kind, old.default)
        assert old.kind > old.POSITIONAL_OR_KEYWORD or list(actual)[position] == old.name
    added = [x for x in actual.values() if x.name not in promised and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    assert all(x.default is not x.empty for x in added)


def test_every_exported_name_is_pinned():
    pinned = {line.partition("(")[0].removeprefix("attncc:").partition(".")[0] for line in FUNCTIONS}
    assert set(attncc.__all__) == pinned - {"attncc"} | set(ERRORS) | {"__version__"}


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
