import copy
import pickle
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import attncc
from attncc.core import dtypes
from attncc.core.options import FACTORS, LENGTHS, PAGE_TABLES
from attncc.frontend import mlir_text


def start(shape=(2, 4, 8, 16), **keywords):
    g = attncc.Graph("g", **keywords)
    return g, *(g.tensor(name, shape) for name in "qkv")


def capped():
    g = attncc.Graph("capped", io_dtype="bf16")
    q, k, v = (g.tensor(name, (16, 32, 2048, 128), uid=uid) for uid, name in enumerate("qkv", 1))
    bias, left = g.tensor("bias", (16, 1, 2048, 2048), uid=6), g.tensor("left", (1,), dtype="i32")
    r = g.sdpa(
        q, k, v, scale=0.123, window=(left, 5), align="bottom_right", name="node", mma_dtype="tf32", deterministic=True,
        score_mod=lambda s, b, h, i, j: 0.8 * np.tanh((s + bias[b, 0, i, j]) / 0.8),
        mask_mod=lambda b, h, i, j: (i - j) % 3 != 1,
    )  # fmt: skip
    g.output(r.o, "o", uid=4, strides=(32 * 128, 128, 16 * 32 * 128, 1))
    g.output(r.lse, "stats", uid=5, strides=(32 * 2048, 2048, 1, 1))
    return g


@pytest.mark.parametrize("read", [lambda g: g, lambda g: attncc.Graph.from_mlir(g.to_mlir()), copy.deepcopy])
def test_a_graph_reads_back(read):
    g = read(capped())
    dense = (32 * 2048 * 128, 2048 * 128, 128, 1)
    assert (g.name, g.io_dtype) == ("capped", "bf16")
    assert [(t.name, t.uid, t.shape, t.strides, t.dtype) for t in g.tensors] == [
        *((name, uid, (16, 32, 2048, 128), dense, "bf16") for uid, name in enumerate("qkv", 1)),
        ("bias", 6, (16, 1, 2048, 2048), (2048 * 2048, 2048 * 2048, 2048, 1), "bf16"),
        ("left", None, (1,), (1,), "i32"),
        ("o", 4, (16, 32, 2048, 128), (4096, 128, 65536, 1), "bf16"),
        ("stats", 5, (16, 32, 2048), (65536, 2048, 1), "f32"),
    ]
    (node,) = g.nodes
    assert "math.tanh" in node.options.pop("score_mod") and "attn.floor_mod" in node.options.pop("mask_mod")
    assert (node.name, node.q) == ("node", g.tensors[0])
    absent = [*FACTORS, *LENGTHS, *PAGE_TABLES, "sinks", "block_mask", "seed", "offset", "dropout_mask"]
    assert node.options == {
        "scale": 0.123, "bias": None, "mask": None, "softcap": None, "causal": False, "window": (g.tensors[4], 5),
        "align": "bottom_right", "name": "node", "compute_dtype": "f32", "mma_dtype": "tf32", "implementation": "auto",
        "deterministic": True, "alibi": False, "dropout": 0, "padding_mask": False, "out_dtype": "bf16",
    } | dict.fromkeys(absent)  # fmt: skip


def test_symbolic_shapes_and_strides():
    g = attncc.Graph()
    assert g.tensor("a", ("B", 3)).strides is None
    assert g.tensor("b", ["B", np.int64(3)], strides=("row", -1)).strides == ("row", -1)
    assert g.tensor("c", (), dtype=bool).shape == ()


def test_saving_what_was_loaded_gives_the_same_bytes(tmp_path):
    capped().save(tmp_path / "a.mlir")
    text = (tmp_path / "a.mlir").read_bytes()
    (tmp_path / "windows.mlir").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    for name in ("a.mlir", "windows.mlir"):
        attncc.Graph.load(str(tmp_path / name)).save(tmp_path / "b.mlir")
        assert (tmp_path / "b.mlir").read_bytes() == text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mlir", "b.mlir", "windows.mlir"]


@pytest.mark.parametrize("scale", [0.1, 1 / 3, 5e-324, 1.2345678901234567e299, -0.0, 0, -2])
def test_numbers_survive_the_text(scale):
    g, q, k, v = start(io_dtype="f64")
    g.sdpa(q, k, v, scale=scale)
    assert attncc.Graph.from_mlir(g.to_mlir()).nodes[0].options["scale"].hex() == float(scale).hex()


def test_names_stay_text():
    name = 'a"} : () -> () // \\ #x (((é 注意'
    g = attncc.Graph(name)
    g.tensor(name, (name,))
    loaded = attncc.Graph.from_mlir(g.to_mlir())
    assert (loaded.name, loaded.tensors[0].name, loaded.tensors[0].shape) == (name, name, (name,))


def test_a_loaded_graph_can_grow_in_any_order():
    g = attncc.Graph.from_mlir(capped().to_mlir())
    g.output(g.sdpa(*g.tensors[:3], softcap=g.tensor("cap", (), dtype="f32")).o, "second")
    assert len(attncc.Graph.from_mlir(g.to_mlir()).nodes) == 2


def test_a_pickled_graph_keeps_its_captures():
    g, q, k, v = start()
    g.sdpa(q, k, v, bias=attncc.capture(np.ones((8, 8), np.float32)))
    assert pickle.loads(pickle.dumps(g)).captured["capture0"].sum() == 64


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace("attn.format_version", "attn.other"), "attn.format_version is missing"),
        (lambda text: text.replace("format_version = 3", "format_version = 4"), "version 4.*upgrade"),
        (lambda text: text.replace("format_version = 3", "format_version = 0"), "is 0"),
        (lambda text: text.replace("format_version = 3 : i64", 'format_version = "1"'), "must be 1 or more"),
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "not a saved graph"),
        (lambda text: "module attributes {attn.format_version = 1} {}", "one attn.graph"),
        (lambda text: text.replace("math.tanh", "math.atan"), "test_graph.py.*may not hold this op"),
        (lambda text: text.replace('"capped"', '"\\FF"'), "damaged"),
        (lambda text: text.replace('{name = "q"', '{aligned = true, name = "q"'), "passes have been run"),
        (lambda text: text.replace("module", "\0module"), "not text"),
        (lambda text: text.replace('"capped"', "[" * 100_000), "nest more than"),
        (lambda text: "#a = [1]\n#b = [#a, #a]\n" + text, "alias #a"),
        (lambda text: text + " " * mlir_text.MAX_BYTES, "longer than"),
    ],
)
def test_damaged_files_are_refused(tmp_path, damage, message):
    (tmp_path / "bad.mlir").write_text(damage(capped().to_mlir()))
    with pytest.raises(attncc.FormatError, match=f"bad.mlir: .*{message}"):
        attncc.Graph.load(tmp_path / "bad.mlir")


def test_edited_text_loads_or_is_refused():
    rng, words = random.Random(0), capped().to_mlir(locations=False).split(" ")
    others = [*sorted(set(words)), "true", "[]", "{}", "unit", "i128", "-1", "1.5", "99999999999999999999"]
    refused = 0
    for _ in range(1500):
        edited = list(words)
        edited[rng.choice([n for n, word in enumerate(words) if word])] = rng.choice(others)
        try:
            assert attncc.Graph.from_mlir(" ".join(edited)).nodes
        except attncc.FormatError:
            refused += 1
    assert 1000 < refused < 1500


def test_paths_that_do_not_work(tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "g.mlir"):
        with pytest.raises(attncc.ArgumentError, match="cannot be read"):
            attncc.Graph.load(path)
        with pytest.raises(attncc.ArgumentError, match="cannot be written"):
            capped().save(path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": float("nan")}, "scale was nan"),
        ({"scale": 10**400}, "must be finite"),
        ({"scale": "1"}, "scale was '1'"),
        ({"scale": True}, "scale was True"),
        ({"softcap": -1}, "softcap was -1"),
        ({"softcap": 1e39}, "softcap is 1e\\+39"),
        ({"causal": "yes"}, "causal was 'yes'"),
        ({"window": 4}, "window was 4"),
        ({"window": (-2, 0)}, "bound -2"),
        ({"window": (1.5, 0)}, "bound 1.5"),
        ({"align": "top"}, "align was 'top'"),
        ({"bias": 1.0}, "bias was float"),
        ({"bias": np.zeros((8, 8))}, "bias was ndarray"),
        ({"compute_dtype": "i32"}, "compute_dtype was 'i32'"),
        ({"mma_dtype": "f24"}, "mma_dtype was 'f24'"),
        ({"implementation": "fused"}, "'unified' or 'composite'"),
        ({"implementation": "fast"}, "implementation was 'fast'"),
        ({"name": 3}, "name was 3"),
        ({"casual": True}, "did you mean causal"),
        ({"alibi": 0.5}, "alibi was 0.5"),
        ({"dropout": 0.1}, "there is no seed"),
        ({"dropout": 1, "seed": 0}, "dropout was 1.0"),
        ({"dropout": 0.1, "seed": 0, "dropout_scale": 1}, "with dropout_scale, dropout must be 0"),
        ({"seed": 2**64}, "seed has 65 bits"),
        ({"offset": 0.5}, "offset was 0.5"),
        ({"descale_q": float("inf")}, "descale_q was inf"),
        ({"out_dtype": "i32"}, "out_dtype was 'i32'"),
        ({"sinks": np.zeros(4)}, "sinks was ndarray"),
        ({"block_mask": print}, "it must be an attncc.BlockMask"),
        ({"padding_mask": True}, "padding_mask was True"),
        ({"padding_mask": False, "seq_len_q": [1, 2], "seq_len_kv": [1, 2]}, "seq_len_q implies it"),
        ({"seq_len_kv": [1, 2]}, "both sides or neither"),
        ({"seq_len_q": [1, 2], "cu_seq_len_q": [0, 1, 3], "seq_len_kv": [1, 2]}, "both given"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    g, q, k, v = start()
    with pytest.raises(attncc.Error, match=message):
        g.sdpa(q, k, v, **options)


def test_options_that_are_off_change_nothing():
    texts = set()
    for options in ({}, {"dropout": 0.0, "alibi": False, "sinks": None, "padding_mask": False, "softcap": 0},
                    {"window": (None, -1), "causal": None, "align": 0}, {"window": [10**30, 2**31]}):  # fmt: skip
        g, q, k, v = start()
        g.sdpa(q, k, v, **options)
        texts.add(g.to_mlir(locations=False))
    assert len(texts) == 1


def test_a_refusal_leaves_the_graph_as_it_was():
    g, q, k, v = start()
    keep, wide = g.tensor("keep", (8, 8), dtype="bool", uid=1), g.tensor("wide", (2, 4, 8, 17))
    stranger, table = start()[1], attncc.capture(np.zeros(3))
    r = g.sdpa(q, k, v)
    out = g.output(r.o, "o")
    before = g.to_mlir()
    attempts = {
        "two tensors have the name 'q'": lambda: g.tensor("q", (1,)),
        "two tensors have the uid 1": lambda: g.output(r.lse, "lse", uid=1),
        "name was ''": lambda: g.tensor("", (1,)),
        "uid of x was 1.0": lambda: g.tensor("x", (1,), uid=1.0),
        "shape of x was 3": lambda: g.tensor("x", 3),
        "each size must be from 0": lambda: g.tensor("x", (-2,)),
        "up to 8": lambda: g.tensor("x", (1,) * 9),
        "64-bit": lambda: g.tensor("x", (2**30,) * 4),
        "one for each of its 2 axes": lambda: g.tensor("x", (2, 2), strides=(1,)),
        "less than 2\\^62 bytes": lambda: g.tensor("x", (9,), strides=(2**60,)),
        "dtype of x was 'f17'": lambda: g.tensor("x", (1,), dtype="f17"),
        "k has head size 17": lambda: g.sdpa(q, wide, v, score_mod=lambda s, b, h, i, j: s + table[i]),
        "q has shape \\(8, 8\\)": lambda: g.sdpa(keep, k, v),
        "v has shape \\(8, 8\\)": lambda: g.sdpa(q, k, keep),
        "bias has type bool": lambda: g.sdpa(q, k, v, bias=keep),
        "mask has type f32": lambda: g.sdpa(q, k, v, mask=wide),
        "must broadcast to \\(2, 4, 8, 8\\)": lambda: g.sdpa(q, k, v, bias=wide),
        "must have one element": lambda: g.sdpa(q, k, v, scale=wide),
        "k was Tensor.*input of this graph": lambda: g.sdpa(q, stranger, v),
        "q was Tensor.*input of this graph": lambda: g.sdpa(out, k, v),
        "q was SdpaResults": lambda: g.sdpa(r, k, v),
        "tensor in mask_mod": lambda: g.sdpa(q, k, v, mask_mod=lambda b, h, i, j: stranger[b, h, i, j] > 0),
        "output was given Tensor": lambda: g.output(q, "x"),
        "output once": lambda: g.output(r.o, "again"),
        "must not overlap": lambda: g.output(r.lse, "lse", strides=(32, 7, 1)),
        "there is no result stats": lambda: g.output(r.stats, "stats"),
    }
    for message, attempt in attempts.items():
        with pytest.raises(attncc.Error, match=message):
            attempt()
        assert g.to_mlir() == before and not g.captured and len(g.tensors) == 6


def test_spellings_of_types():
    torch = pytest.importorskip("torch")
    spellings = ["bf16", "BF16", "bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), torch.bfloat16]
    assert {dtypes.canonical(x) for x in spellings} == {"bf16"}
    assert [dtypes.canonical(x) for x in (np.float16, torch.float8_e4m3fn, bool, "uint8")] == [
        "f16",
        "f8e4m3",
        "bool",
        "u8",
    ]
    for unknown in (None, "int16", np.dtype(">i2"), torch.complex64, [1]):
        with pytest.raises(attncc.ArgumentTypeError, match="it must be one of f64"):
            dtypes.canonical(unknown)


def test_loading_kernels_needs_neither_the_compiler_nor_pytorch():
    code = (
        "import sys, attncc; attncc.load, attncc.Kernel, attncc.Error; assert 'iree.compiler' not in sys.modules;"
        "assert all(callable(getattr(attncc, x)) for x in attncc.__all__ if x != '__version__');"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
