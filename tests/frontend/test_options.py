"""What the front end does for the forward's options: refusals, the full node, block masks, dropout's seeds, merge."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from fuzz.options import small_case
from option_cases import assert_rows_ignore_the_batch, empty_sequences, nan_past_the_lengths, plain_case

import attncc
from attncc.compiler import backend
from attncc.core.options import LENGTHS
from attncc.random_inputs import random_inputs

EXAMPLES = Path(__file__).parents[2] / "examples"
SHAPES = [(2, 2, 70, 16)] * 3


def ints(*values):
    return np.array(values, np.int32)


def described(graph):
    tensors = [(x.name, x.uid, x.shape, x.strides, x.dtype) for x in graph.tensors]
    return graph.name, tensors, [(node.name, repr(node.options)) for node in graph.nodes]


def test_the_full_node_survives_saving(tmp_path):
    graph = runpy.run_path(f"{EXAMPLES}/full_node.py")["graph"]
    graph.save(tmp_path / "a.mlir")
    loaded = attncc.Graph.load(tmp_path / "a.mlir")
    loaded.save(tmp_path / "b.mlir")
    assert (tmp_path / "a.mlir").read_bytes() == (tmp_path / "b.mlir").read_bytes()
    assert described(loaded) == described(graph)
    assert sorted(x.uid for x in loaded.tensors) == list(range(1, 29))
    options = loaded.nodes[0].options
    assert (options["seed"].name, options["compute_dtype"], options["out_dtype"]) == ("seed", "f32", "bf16")


def test_the_least_node_stores_four_tensors_and_no_option():
    graph = attncc.Graph.from_mlir(plain_case(*SHAPES).graph(["o"]).to_mlir())
    assert [x.name for x in graph.tensors] == ["q", "k", "v", "o"]
    assert "}) {outputs = [" in graph.to_mlir()
    assert {name: x for name, x in graph.nodes[0].options.items() if x} == {
        "align": "top_left", "compute_dtype": "f32", "implementation": "auto", "out_dtype": "f32",
    }  # fmt: skip


@pytest.mark.parametrize("seed", range(40))
def test_options_that_are_read_back_build_the_same_node(seed):
    case = small_case(seed, "forward", without=("score_mod", "mask_mod", "block_mask"))
    graph = attncc.Graph.from_mlir(case.graph().to_mlir())
    (node,) = graph.nodes
    graph.sdpa(node.q, node.k, node.v, **node.options)
    assert graph.nodes[1].options == node.options
    sizes = {dim: n for name, x in case.arrays.items() for dim, n in zip(case.shapes[name], x.shape, strict=True)}
    inputs = random_inputs(graph, {dim: n for dim, n in sizes.items() if isinstance(dim, str)})
    assert not any(np.isnan(x).any() for x in attncc.reference(graph, **inputs).values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_len_kv": ints(5, -1, 96)}, "seq_len_kv gives sequence 1 the length -1"),
        ({"seq_len_kv": ints(5, 70, 97)}, "length 97; it must be from 0 to 96"),
        ({"seq_len_q": ints(1, 2, 1)}, "seq_len_q gives sequence 1 the length 2"),
        ({"seq_len_kv": ints(5, 70)}, "seq_len_kv has shape"),
        ({"seq_len_kv": np.ones(3, np.float32)}, "it must be i32 or i64"),
        ({"cu_seq_len_kv": ints(0, 1, 2, 3)}, "both given"),
        ({"padding_mask": False}, "padding_mask was False"),
        ({"page_table_k": np.full((3, 6), 18, np.int32)}, r"page_table_k holds 18 at \[0, 0\]"),
        ({"page_table_v": np.tile(ints(0, 0, 0, 0, 0, -1), (3, 1))}, r"page_table_v holds -1 at \[2, 5\]"),
        ({"page_table_v": np.zeros((3, 5), np.int32)}, "k reaches 96 keys and v 80"),
        ({"page_table_k": np.zeros(3, np.int32)}, r"it must be \[B, pages\]"),
        ({"k": np.zeros((0, 2, 16, 64), np.float32)}, "at least one page"),
        (dict.fromkeys(["page_table_k", "page_table_v"], np.zeros((3, 0), np.int32)), "at least one page"),
        ({"bias": np.zeros((1, 95), np.float32)}, "1 or at least the longest length"),
        ({"block_mask": np.zeros((1, 1, 0, 1), np.uint8)}, "block_mask has shape"),
        ({"sinks": np.zeros(3, np.float32)}, r"sinks has shape \(3,\)"),
        ({"alibi": np.zeros((2, 2), np.float32)}, r"alibi has shape \(2, 2\)"),
        ({"descale_k": np.array(np.nan)}, "descale_k was nan"),
        ({"dropout": 0.5, "dropout_mask": np.ones(96, bool)}, "with dropout_mask, dropout must be 0"),
    ],
)
def test_bad_paged_calls_are_refused(change, message):
    case = nan_past_the_lengths(16)
    with pytest.raises(attncc.Error, match=message):
        case.attention(case.arrays | change)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (ints(1, 1, 50, 90, 90), "starts at 1"),
        (ints(0, 60, 50, 90, 90), "falls from 60 to 50"),
        (ints(0, 0, 50, 90, 91), "ends at 91; there are only 90 tokens"),
        (ints(0, 50, 90), "cu_seq_len_kv has shape"),
        (None, "with cu_seq_len_q"),
    ],
)
def test_bad_offsets_are_refused(offsets, message):
    case = empty_sequences()
    with pytest.raises(attncc.ArgumentError, match=message):
        case.attention(case.arrays | {"cu_seq_len_q": offsets})


def test_values_are_checked_at_every_call_and_by_the_reference():
    case = nan_past_the_lengths(16)
    case.attention()
    case.arrays["page_table_k"][1, 4] = 18
    for call in (case.attention, lambda: attncc.reference(case.graph(), **case.arrays)):
        with pytest.raises(attncc.ArgumentError, match="holds 18"):
            call()


def test_derived_sizes_are_held_to_their_limit():
    case = nan_past_the_lengths(16)
    table = np.broadcast_to(np.int32(0), (3, 2**26 + 1))
    with pytest.raises(attncc.ArgumentError, match="Skv must be from 0 to 1073741824"):
        case.attention(case.arrays | {"page_table_k": table, "page_table_v": table})


def test_a_missing_side_is_full():
    case = nan_past_the_lengths()
    case.assert_right(case.attention(case.arrays | {"seq_len_q": None, "seq_len_kv": [5, 70, 96]}))


def test_a_symbolic_axis_of_bias_broadcasts_when_it_is_1():
    case = plain_case(*SHAPES, seq_len_q=[70, 9], seq_len_kv=[33, 50])
    case.add("bias", np.zeros((), np.float32), ("rows", "columns"))
    kernel = attncc.compile(case.graph(), lazy=True)
    for shape in [(1, 50), (80, 1), (70, 50)]:
        case.arrays["bias"] = np.random.default_rng(0).standard_normal(shape, np.float32)
        case.assert_right(kernel(**case.arrays))
    case.assert_right(case.attention())


def test_execute_takes_cudnns_shapes():
    case = plain_case(*SHAPES)
    outputs = {"max": np.empty((2, 2, 70, 1), np.float32), "amax_o": np.empty((1, 1, 1, 1), np.float32)}
    attncc.compile(case.graph(list(outputs))).execute(case.arrays | outputs)
    case.assert_right({"max": outputs["max"][..., 0], "amax_o": outputs["amax_o"].ravel()})


def test_new_seeds_and_factors_do_not_compile(monkeypatch):
    case = plain_case(*SHAPES, dropout=0.25, seed=1, descale_q=0.5, scale_o=3)
    first = case.attention()["o"]
    with monkeypatch.context() as patch:
        patch.setattr(backend, "compile_binary", None)
        case.options |= {"seed": 2**64 - 1, "offset": 2**40, "descale_q": 0.7, "scale_o": -2}
        second, fresh = case.attention(), [case.attention(seed=None)["o"] for _ in range(2)]
    case.assert_right(second)
    assert not np.array_equal(first, second["o"]) and not np.array_equal(*fresh)


def test_a_deterministic_row_does_not_depend_on_the_batch():
    assert_rows_ignore_the_batch(attncc.attention)


def test_a_block_mask_means_its_mod():
    def mod(b, h, i, j):
        return (j + h) % 7 != b + i % 2

    case = plain_case(*SHAPES, mask_mod=lambda b, h, i, j: mod(b, h, i, j) & (j < 60))
    mask = attncc.block_mask(mod, None, 2, 70, 70)
    case.assert_right(case.attention(block_mask=mask, mask_mod=lambda b, h, i, j: j < 60))
    with pytest.raises(attncc.ArgumentError, match="built for Skv = 71, but Skv is 70"):
        case.attention(block_mask=attncc.block_mask(mod, 1, 1, 70, 71))
    case.options = {"block_mask": attncc.block_mask(mod, 1, 1, 64, 70)}
    with pytest.raises(attncc.ArgumentError, match="built for Sq = 64, but Sq is 70"):
        case.graph()
    case.shapes["q"] = (2, 2, "Sq", 16)
    with pytest.raises(attncc.ArgumentError, match="from 64 to 64"):
        attncc.compile(attncc.Graph.from_mlir(case.graph().to_mlir()), lazy=True)(**case.arrays)


def test_bad_block_masks_are_refused():
    attempts = {
        "mask_mod was int": lambda: attncc.block_mask(1, 1, 1, 8, 8),
        "mask_mod must take": lambda: attncc.block_mask(lambda i, j: True, 1, 1, 8, 8),
        "Sq was None": lambda: attncc.block_mask(lambda b, h, i, j: True, 1, 1, None, 8),
        "B was -1": lambda: attncc.block_mask(lambda b, h, i, j: True, -1, 1, 8, 8),
        "bits was list": lambda: attncc.BlockMask([1]),
        "it must be u8": lambda: plain_case(*SHAPES).attention(block_mask=np.ones((1, 1, 1, 1), bool)),
        r"\(2, 2, 1, 1\)": lambda: plain_case(*SHAPES).attention(
            block_mask=attncc.BlockMask(np.ones((1, 1, 1, 2), np.uint8))
        ),
    }
    for message, attempt in attempts.items():
        with pytest.raises(attncc.Error, match=message):
            attempt()


@pytest.mark.parametrize(("library", "packed"), [("numpy", False), ("numpy", True), ("torch", False), ("torch", True)])
def test_merge_joins_disjoint_keys(library, packed):
    """The first part has no key, and with this window the last rows have none in any part."""
    case = plain_case(*SHAPES, "f16", mask_mod=lambda b, h, i, j: j >= i + 5)
    j = np.arange(70)
    graph, parts = case.graph(), []
    for keep in (j < 0, j < 30, j >= 30):
        case.add("mask", keep)
        parts.append(attncc.reference(case.graph(), **case.arrays))
    outs, lses = [x["o"].astype(np.float16) for x in parts], [x["lse"].astype(np.float32) for x in parts]
    whole = attncc.reference(graph, **{name: case.arrays[name] for name in "qkv"})
    if packed:
        outs, lses = [x[0].swapaxes(0, 1) for x in outs], [x[0] for x in lses]
        whole = {"o": whole["o"][0].swapaxes(0, 1), "lse": whole["lse"][0]}
    outs, lses = ([pytest.importorskip(library).asarray(x) for x in arrays] for arrays in (outs, lses))
    out, lse = attncc.merge(outs, lses)
    assert (type(out), out.dtype, lse.dtype) == (type(outs[0]), outs[0].dtype, lses[0].dtype)
    np.testing.assert_allclose(out, whole["o"], atol=2**-10 * np.abs(whole["o"]).max())  # two roundings to f16
    np.testing.assert_allclose(lse, whole["lse"], atol=1e-5)
    assert np.isneginf(whole["lse"]).any()


def test_bad_parts_are_refused():
    out, lse = np.zeros((1, 2, 3, 4), np.float32), np.zeros((1, 2, 3), np.float32)
    attempts = {
        "outs is empty": ([], []),
        "lses was NoneType": ([out], None),
        "2 outs and 1 lses": ([out, out], [lse]),
        r"outs\[1\] is f16": ([out, out.astype(np.float16)], [lse, lse]),
        r"it must be \(1, 2, 3\)": ([out], [lse[0]]),
        "must be a float type": ([out.astype(np.int32)], [lse]),
    }
    for message, parts in attempts.items():
        with pytest.raises(attncc.Error, match=message):
            attncc.merge(*parts)


@pytest.mark.parametrize(
    "shapes", [[(0, 2, 5, 16)] * 3, [(2, 2, 0, 16), *SHAPES[1:]], [SHAPES[0], *[(2, 2, 0, 16)] * 2]]
)
@pytest.mark.sampled(1)
def test_empty_sides_write_every_output(shapes):
    case = plain_case(*shapes, **{name: [0] * shapes[0][0] for name in LENGTHS[:2]})
    case.shapes = {name: ("B", 2, "Sq" if name == "q" else "Skv", 16) for name in "qkv"} | dict.fromkeys(
        LENGTHS, ("B",)
    )
    case.outputs = ("o", "lse", "amax_s", "amax_o")
    case.assert_right(attncc.compile(case.graph(), lazy=True)(**case.arrays))


@pytest.mark.parametrize("name", ["variable_lengths", "paged_decoding", "sparsity", "dropout", "fp8", "full_node"])
@pytest.mark.sampled(2)
def test_examples(name, capsys):
    """Each checks its own results."""
    runpy.run_path(f"{EXAMPLES}/{name}.py")["main"]()
    assert "largest" in capsys.readouterr().out
