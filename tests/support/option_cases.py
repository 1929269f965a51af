"""A case is the arrays and options of one attention, which can be run as a graph or as a call, and checked."""

from dataclasses import dataclass, field

import numpy as np

import attncc
from attncc.accuracy import check
from attncc.core import dtypes
from attncc.frontend.traced import is_array

READ_BY_MODS = ("capture", "table", "document")  # how the names of such tensors start


@dataclass(frozen=True)
class Source:
    """A mod as text. It may index the case's tensors by name."""

    parameters: str
    body: str

    def __repr__(self):
        return f"lambda {self.parameters}: {self.body}"

    def reading(self, tensors):
        return eval(repr(self), {"np": np} | tensors)


def score_mod(body):
    return Source("s, b, h, i, j", body)


@dataclass
class Case:
    """`arrays` are q, k, v and the options that are tensors, and `shapes` what the graph declares for them."""

    arrays: dict = field(default_factory=dict)
    shapes: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    outputs: tuple = ("o", "lse")
    strides: dict = field(default_factory=dict)

    def __str__(self):
        tensors = [f"{name} {x.dtype}{list(x.shape)} as {self.shapes[name]}" for name, x in self.arrays.items()]
        lengths = {name: x.ravel().tolist() for name, x in self.arrays.items() if "seq_len" in name}
        return "\n".join([*tensors, str(self.options | lengths), str(self.outputs)])

    def add(self, name, array, shape=None):
        self.arrays[name], self.shapes[name] = array, shape or array.shape

    def keywords(self, tensors):
        reads = {n: attncc.capture(x) if is_array(x) else x for n, x in tensors.items() if n.startswith(READ_BY_MODS)}
        given = {name: x.reading(reads) if isinstance(x, Source) else x for name, x in self.options.items()}
        given |= {name: x for name, x in tensors.items() if name not in ("q", "k", "v", *reads)}
        if "left" in given:
            given["window"] = given.pop("left"), given.pop("right")
        return given

    def declare(self, g):
        shapes, strides = self.shapes, self.strides
        return {n: g.tensor(n, shapes[n], dtype=x.dtype, strides=strides.get(n)) for n, x in self.arrays.items()}

    def graph(self, outputs=None):
        tensors = self.declare(g := attncc.Graph())
        results = g.sdpa(tensors["q"], tensors["k"], tensors["v"], **self.keywords(tensors))
        for name in outputs or self.outputs:
            g.output(getattr(results, name), name, strides=self.strides.get(name))
        return g

    def attention(self, arrays=None, **more):
        arrays = arrays or self.arrays
        out, lse = attncc.attention(*(arrays[x] for x in "qkv"), return_lse=True, **self.keywords(arrays) | more)
        return {"o": out, "lse": lse}

    def unclean_padding(self, outputs):
        """Padding, which holds NaN in the inputs, must get exact zeros."""
        return ["o"] if "o" in outputs and outputs["o"][np.isnan(self.arrays["q"][..., 0])].any() else []

    def assert_right(self, outputs):
        measured = check(self.graph(tuple(outputs)), self.arrays, outputs)
        assert all(x.passes for x in measured.values()), f"{self}\n{measured}"


def plain_case(q, k, v, dtype="f32", **options):
    """Standard normal q, k and v of those shapes. Options that are lists become tensors."""
    case, rng = (
        Case(options={name: x for name, x in options.items() if not isinstance(x, list)}),
        np.random.default_rng(0),
    )
    for name, shape in zip("qkv", (q, k, v), strict=True):
        case.add(name, rng.standard_normal(shape).astype(dtypes.NUMPY[dtype]))
    for name in options.keys() - case.options.keys():
        case.add(name, np.array(options[name], np.int32))
    return case


def nan_past_the_lengths(page_size=None):
    """Decoding from caches of 5, 70 and 96 keys, whose tails hold NaN."""
    case = plain_case((3, 2, 1, 64), (3, 2, 96, 64), (3, 2, 96, 64), seq_len_q=[1, 1, 1], seq_len_kv=[5, 70, 96])
    for name in "kv":
        x = case.arrays[name]
        x[0, :, 5:] = x[1, :, 70:] = np.nan
        if page_size:
            case.add(name, x.reshape(3, 2, -1, page_size, 64).swapaxes(1, 2).reshape(-1, 2, page_size, 64))
            case.add(f"page_table_{name}", np.arange(3 * 96 // page_size, dtype=np.int32).reshape(3, -1))
    return case


def empty_sequences():
    offsets = {"cu_seq_len_q": [0, 0, 50, 90, 90], "cu_seq_len_kv": [0, 70, 130, 170, 260]}
    return plain_case((90, 4, 256), (260, 1, 256), (260, 1, 256), **offsets)


def one_packed_query(dtype, size):
    return plain_case((1, 8, size), (512, 8, size), (512, 8, size), dtype, cu_seq_len_q=[0, 1], cu_seq_len_kv=[0, 512])


def assert_rows_ignore_the_batch(attention):
    """With deterministic=True. `attention` takes and gives NumPy arrays."""
    for queries in (1, 70):
        case = plain_case((9, 4, queries, 64), (9, 2, 2100, 64), (9, 2, 2100, 64), "f16")
        q, k, v = case.arrays.values()
        lengths = np.array([1500, 2100, 3, 700, 0, 2100, 64, 1999, 900], np.int32)
        whole = attention(q, k, v, seq_len_kv=lengths, deterministic=True, return_lse=True)
        for rows in (slice(0, 1), slice(2, 4)):
            part = attention(q[rows], k[rows], v[rows], seq_len_kv=lengths[rows], deterministic=True, return_lse=True)
            assert [x[rows].tobytes() for x in whole] == [x.tobytes() for x in part]
