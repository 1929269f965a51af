"""Seeded random combinations of every forward option, storage form and type, with NaN in all their padding."""

from dataclasses import dataclass, field

import numpy as np

import attncc
from attncc import dtypes
from attncc.accuracy import check
from attncc.dialects.graph import FACTORS, OUTPUTS
from attncc.frontend.traced import is_array

SCORE_MODS = [
    lambda s, b, h, i, j: s + 0.05 * (j - i) * (h % 2),
    lambda s, b, h, i, j: np.where((i + j + b) % 5 == 0, -np.inf, 1.5 * s),
    lambda s, b, h, i, j: 4 * np.tanh(s / 4),
]
MASK_MODS = [
    lambda b, h, i, j: (j < 9) | (j <= i),
    lambda b, h, i, j: (i // 40 == j // 40) | (j % 64 == b),
    lambda b, h, i, j: (j <= (i - 7) // 4 * 4 + 7) & ((j - h) % 4 != 3),
    lambda b, h, i, j: (j >= 70) | (i % 11 == 0),
]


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


class _Draw:
    def __init__(self, seed, types, small):
        rng = self.rng = np.random.default_rng(seed)
        self.case, self.symbolic, self.dtype = Case(), self.chance(0.5), self.pick(*types)
        self.batch = self.pick(1, 2) if small else self.pick(1, 2, 3, 5)
        self.heads = self.pick((1, 1, 1), (2, 1, 1), (2, 2, 1)) if small else self.pick(
            (1, 1, 1), (3, 3, 3), (4, 2, 2), (6, 2, 3), (7, 1, 1), (8, 2, 2)
        )  # fmt: skip
        self.sizes = self.pick((16, 16), (32, 24), (64, 64)) if small else self.pick(
            (5, 3), (16, 16), (32, 48), (64, 64), (72, 72), (128, 128), (192, 128)
        )  # fmt: skip
        queries = self.pick(1, 3, 37, 70) if small else self.pick(1, 1, 4, 37, 130, 300)
        self.page = self.pick(1, 3, 16, 64) if self.chance(0.35) else 0
        keys = self.pick(23, 140) if small else self.pick(23, 150, 300, 1100 if queries < 5 else 200)
        self.room = queries, -(-keys // self.page) * self.page if self.page else keys
        self.variable = self.chance(0.65)
        self.lengths = [
            np.array(
                [self.pick(n, n, 0, *rng.integers(1, n + 1, 4)) if self.variable else n for _ in range(self.batch)]
            )
            for n in self.room
        ]
        self.lengths[0][0], self.lengths[1][0] = (
            max(x[0], (n + 1) // 2) for x, n in zip(self.lengths, self.room, strict=True)
        )
        self.packed = [self.variable and self.chance(0.4), self.variable and not self.page and self.chance(0.4)]
        self.names = {"B": self.batch, "Hq": self.heads[0], "Sq": queries, "Skv": self.room[1]}

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def add(self, name, array, *shape):
        """`shape` has symbols for a symbolic graph. There the axes may lie in any order, but for the last."""
        if self.symbolic and array.ndim > 2 and any(isinstance(x, str) for x in shape) and self.chance(0.3):
            array = np.ascontiguousarray(array.swapaxes(0, -2)).swapaxes(0, -2)
        self.case.add(name, array, shape if self.symbolic else None)

    def normal(self, *shape, dtype=None):
        return self.rng.standard_normal(shape).astype(dtypes.NUMPY[dtype or self.dtype])

    def integers(self, values):
        return np.array(values, self.pick(np.int32, np.int64))

    def scalar(self, name, value, dtype=np.float32):
        if self.chance(0.5):
            self.case.options[name] = value
        else:
            self.case.add(name, np.full(self.pick((), (1,), (1, 1, 1, 1)), value, dtype))

    def storage(self):
        paged = self.pick("kv", "kv", "kv", "k", "v") if self.page else ""
        spare = [self.pick(0, 5), self.pick(0, 5)]
        for name, side, heads, size in zip("qkv", (0, 1, 1), self.heads, (self.sizes[0], *self.sizes), strict=True):
            x, lengths = self.normal(self.batch, heads, self.room[side], size), self.lengths[side]
            symbol = "Hq" if heads == self.heads[0] else f"H{name}"
            for b, length in enumerate(lengths):
                x[b, :, length:] = np.nan
            if name in paged:
                self.pages(name, x, symbol)
            elif self.packed[side]:
                tail = np.full((spare[side], heads, size), np.nan, x.dtype)
                rows = np.concatenate([*(x[b, :, :n].swapaxes(0, 1) for b, n in enumerate(lengths)), tail])
                self.add(name, np.ascontiguousarray(rows), f"tokens{side}", symbol, size)
            else:
                self.add(name, x, "B", symbol, ("Sq", "Skv")[side], size)
        for side, lengths, packed in zip(("q", "kv"), self.lengths, self.packed, strict=True) if self.variable else ():
            ones = self.pick((), (), (1, 1, 1))
            if packed or self.chance(0.4):
                self.add(f"cu_seq_len_{side}", self.integers(np.cumsum([0, *lengths])).reshape(-1, *ones), "N", *ones)
            else:
                self.add(f"seq_len_{side}", self.integers(lengths).reshape(-1, *ones), "B", *ones)

    def pages(self, name, x, heads):
        """In a shuffled pool. Entries past a length hold garbage."""
        count = self.room[1] // self.page
        table = self.rng.permutation(self.batch * count + 2)[2:].reshape(self.batch, count)
        pool = np.full((self.batch * count + 2, x.shape[1], self.page, x.shape[3]), np.nan, x.dtype)
        pool[table] = x.reshape(self.batch, x.shape[1], count, self.page, -1).swapaxes(1, 2)
        unused = np.arange(count) * self.page >= self.lengths[1][:, None]
        table = self.integers(
            np.where(unused, self.rng.choice([-1, 2**31 - 1, -(2**31), len(pool)], table.shape), table)
        )
        self.add(name, pool, f"pool_{name}", heads, "page" if self.chance(0.3) else self.page, x.shape[3])
        if self.chance(0.7):
            self.add(f"page_table_{name}", table, "B", "pages")
        else:
            self.add(f"page_table_{name}", table[:, None, :, None], "B", 1, "pages", 1)

    def like_scores(self, name, make, padding=None):
        symbols = [
            symbol if self.chance(odds) else 1 for symbol, odds in zip(self.names, (0.5, 0.5, 0.7, 0.9), strict=True)
        ]
        shape = [self.names.get(symbol, 1) for symbol in symbols]
        for axis, lengths in enumerate(self.lengths, 2):
            if self.variable and symbols[axis] != 1 and self.chance(0.4):
                symbols[axis], shape[axis] = f"{name}{axis}", int(lengths.max())
        x = make(shape)
        for b in range(shape[0]) if padding is not None else ():
            queries, keys = (lengths[b] if shape[0] > 1 else lengths.max() for lengths in self.lengths)
            x[b, :, queries if shape[2] > 1 else 1 :] = x[b, :, :, keys if shape[3] > 1 else 1 :] = padding
        first = 2 if symbols[:2] == [1, 1] and self.chance(0.5) else 0
        self.add(name, x.reshape(shape[first:]), *symbols[first:])

    def scores(self):
        options, heads = self.case.options, self.heads[0]
        if self.chance(0.4):
            self.scalar("scale", self.pick(0.123, -0.2, 0.05))
        if self.chance(0.3):
            self.like_scores("bias", lambda shape: self.normal(*shape, dtype=self.pick("f32", "bf16", "f16")), np.nan)
        if self.chance(0.15):
            options["alibi"] = True
        elif self.chance(0.15):
            symbols = self.pick(("Hq",), ("B", "Hq"))
            self.add("alibi", self.rng.uniform(0, 0.1, [self.names[x] for x in symbols]).astype(np.float32), *symbols)
        if self.chance(0.2):
            self.scalar("softcap", self.pick(0.0, 2.0, 30.0))
        if self.chance(0.2):
            options["score_mod"] = self.pick(*SCORE_MODS)
        if self.chance(0.3):
            sinks = np.where(self.rng.random(heads) < 0.2, -np.inf, 2 * self.rng.standard_normal(heads))
            symbols = self.pick(("Hq",), (1, "Hq", 1, 1))
            self.add("sinks", sinks.astype(np.float32).reshape([self.names.get(x, 1) for x in symbols]), *symbols)

    def masks(self):
        options = self.case.options
        options["causal"] = self.chance(0.3)
        if self.chance(0.25):
            self.scalar("left", self.pick(-1, 0, 20, 100), np.int32)
            self.scalar("right", self.pick(-1, 3, 50), np.int64)
        if self.chance(0.5):
            self.scalar("align", 1, np.int32)
        if self.chance(0.2):
            self.like_scores("mask", lambda shape: self.rng.random(shape) < 0.8)
        if self.chance(0.25):
            options["mask_mod"] = self.pick(*MASK_MODS)
        if self.chance(0.15):
            symbols = self.pick("B", 1), self.pick("Hq", 1)
            shape = [*(self.names.get(x, 1) for x in symbols), -(-self.room[0] // 128), -(-self.room[1] // 1024)]
            bits = np.packbits(self.rng.random((*shape, 8)) < 0.75, axis=-1)[..., 0]
            self.add("block_mask", bits, *symbols, "rows", "bytes")
        elif self.chance(0.1):
            options["block_mask"] = attncc.block_mask(self.pick(*MASK_MODS), self.pick(None, self.batch), 1, *self.room)

    def weights(self):
        options = self.case.options
        if self.chance(0.25):
            options["dropout"] = self.pick(0.1, 0.5)
            self.scalar("seed", int(self.rng.integers(-(2**63), 2**63)), np.int64)
            if self.chance(0.5):
                self.scalar("offset", self.pick(7, 2**40 + 3), np.int64)
        elif self.chance(0.15):
            dtype = self.pick(np.bool_, np.uint8, np.float16, np.int32)
            self.like_scores("dropout_mask", lambda shape: (3 * (self.rng.random(shape) < 0.7)).astype(dtype))
            self.scalar("dropout_scale", 1.25)
        if self.dtype.startswith("f8") or self.chance(0.1):
            for name in FACTORS[1:]:
                if self.chance(0.7):
                    self.scalar(name, self.pick(0.5, 0.8, 1.3) * (100 if name == "scale_s" else 1))
        if self.chance(0.7 if self.dtype.startswith("f8") else 0.15):
            options["out_dtype"] = self.pick("f32", "bf16", "f16", "f8e4m3", "f8e5m2")
        options["deterministic"] = self.chance(0.2)
        self.case.outputs = ("o",) * self.chance(0.95) + tuple(x for x in OUTPUTS[1:] if self.chance(0.3)) or ("lse",)


def draw(seed, target="cpu", small=False):
    """`small` cases suit the simulator."""
    types = ["f32", "f16", "f16", "bf16", "bf16", "f8e4m3", "f8e5m2"] + ["f64"] * (target == "cpu")
    drawing = _Draw(seed, types, small)
    for step in (drawing.storage, drawing.scores, drawing.masks, drawing.weights):
        step()
    return drawing.case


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


def few_keys():
    return plain_case((2, 3, 1000, 128), (2, 3, 16, 128), (2, 3, 16, 128), "f16")


# Inputs on which other kernels have failed.
KNOWN = {
    "nan-past-the-lengths": nan_past_the_lengths,
    "nan-in-the-last-pages": lambda: nan_past_the_lengths(16),
    "empty-sequences": empty_sequences,
    "one-query-f16-128": lambda: one_packed_query("f16", 128),
    "one-query-bf16-64": lambda: one_packed_query("bf16", 64),
    "one-query-bf16-256": lambda: one_packed_query("bf16", 256),
}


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
