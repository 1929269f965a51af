"""Backward cases: the forward's, with gradients from a loss, and mods that read tensors that are learned."""

from dataclasses import dataclass

import numpy as np
import option_cases

import attncc
from attncc import dtypes
from attncc.accuracy import check
from attncc.frontend.traced import is_array
from attncc.unfused import as_numpy, fill_forward_results

SAVED = ("d_o", "o", "lse", "d_lse")

# The shapes of the tensors that each mod reads, in order of first use, and the mod as a function of those.
LEARNED = {
    "scalar": ([()], lambda t: lambda s, b, h, i, j: s * t[()]),
    "per-head": ([(8,), (8,)], lambda a, c: lambda s, b, h, i, j: a[h] * np.tanh(s) + 0.02 * c[h] * (j - i)),
    "relative": ([(3, 17)], lambda t: lambda s, b, h, i, j: s + t[h % 3, np.clip(j - i, -8, 8) + 8]),
    "two-reads": ([(50,)], lambda t: lambda s, b, h, i, j: s + 0.5 * t[i] * t[j] + t[-3] * np.sin(s)),
    "guarded": ([(4,)], lambda t: lambda s, b, h, i, j: np.where(j < i, s + t[b] * np.log(i - j), s * t[2])),
}


def by_name(gradients):
    named = {name: getattr(gradients, name) for name in ("dq", "dk", "dv", "dbias", "dsinks")}
    named |= {f"dcapture{n}": x for n, x in enumerate(gradients.captures)}
    return {name: x for name, x in named.items() if x is not None}


@dataclass
class BackwardCase(option_cases.Case):
    """`learned` makes the score mod from the arrays capture0, capture1 and so on."""

    learned: object = None
    outputs: tuple = ()

    def keywords(self, tensors):
        captures = [x for name, x in tensors.items() if name.startswith("capture")]
        given = super().keywords({n: x for n, x in tensors.items() if n not in SAVED})
        if self.learned:
            given["score_mod"] = self.learned(*(attncc.capture(x) if is_array(x) else x for x in captures))
        return given

    def forward_graph(self):
        forward = BackwardCase({n: x for n, x in self.arrays.items() if n not in SAVED}, self.shapes, self.options)
        forward.learned = self.learned
        return option_cases.Case.graph(forward, ("o", "lse"))

    def graph(self, outputs=None):
        x = self.declare(g := attncc.Graph())
        main = [x.get(name) for name in ("d_o", "q", "k", "v", "o", "lse", "d_lse")]
        for name, result in by_name(g.sdpa_backward(*main, **self.keywords(x))).items():
            if name in (outputs or self.outputs or [name]):
                g.output(result, name, strides=self.strides.get(name))
        return g

    def backward(self, arrays=None, **more):
        arrays = arrays or self.arrays
        main = [arrays.get(name) for name in ("d_o", "q", "k", "v", "o", "lse", "d_lse")]
        return by_name(attncc.attention_backward(*main, **self.keywords(arrays) | more))

    def unclean_padding(self, outputs):
        return [name for name, x in outputs.items() if x[np.isnan(self.arrays[name[1:]])].any()]

    def assert_right(self, outputs):
        outputs = {name: as_numpy(name, x) for name, x in outputs.items()}
        graph = self.graph(tuple(outputs))
        measured = check(graph, self.arrays, outputs)
        assert all(x.passes for x in measured.values()), f"{self}\n{measured}"
        for name, x in outputs.items():
            source = self.arrays[name[1:]]
            assert (x.shape, x.dtype) == (source.shape, source.dtype), name
        assert not self.unclean_padding(outputs), self


def backward_of(forward, learned=None, d_lse=False, seed=0):
    """Adds what the backward needs to a forward case. Its padded rows hold NaN in d_o, o, lse and d_lse too."""
    case, rng = BackwardCase(forward.arrays, forward.shapes, forward.options), np.random.default_rng(seed)
    q = case.arrays["q"]
    if learned:
        shapes, case.learned = LEARNED[learned]
        for n, shape in enumerate(shapes):
            case.add(
                f"capture{n}", np.array(rng.uniform(0.4, 1.2, shape), np.float64 if q.itemsize == 8 else np.float32)
            )
    graph = case.forward_graph()
    sizes = {dim: n for name, x in case.arrays.items() for dim, n in zip(case.shapes[name], x.shape, strict=True)}
    for x in graph.tensors[-2:]:
        shape, dtype = [sizes.get(dim, dim) for dim in x.shape], dtypes.NUMPY[x.dtype]
        case.add(x.name, np.zeros(shape, dtype), x.shape)
        if x.name == "o" or d_lse:
            case.add(f"d_{x.name}", rng.standard_normal(shape).astype(q.dtype if x.name == "o" else dtype), x.shape)
    fill_forward_results(case.graph(), case.arrays)
    padded = np.isnan(q[..., 0])
    for name in case.arrays.keys() & SAVED:
        case.arrays[name][padded.T if "lse" in name and q.ndim == 3 else padded] = np.nan
    return case


def draw(seed, target="cpu", small=False, exact=False):
    """`small` cases suit the simulator. An `exact` one is in f64 throughout."""
    types = ["f64"] if exact else ["f32", "f16", "bf16"] * 2 + ["f64"] * (target == "cpu")
    drawing = option_cases._Draw(seed, types, small)
    if not exact and drawing.lengths[0].sum() * drawing.heads[0] < 16:
        return draw(seed + 1000, target, small)  # the yardstick's error on so few rows is a matter of luck
    for step in (drawing.storage, drawing.scores, drawing.masks, drawing.weights):
        step()
    if exact or str(drawing.case.options.get("out_dtype")).startswith("f8"):
        drawing.case.options.pop("out_dtype", None)
    learned = drawing.pick(*LEARNED) if drawing.chance(0.35) else None
    return backward_of(drawing.case, learned, drawing.chance(0.4), seed)


def plain_case(q, k, v, dtype="f32", learned=None, d_lse=False, arrays=None, **options):
    case = option_cases.plain_case(q, k, v, dtype, **options)
    for name, x in (arrays or {}).items():
        case.add(name, x)
    return backward_of(case, learned, d_lse)


def empty_rows(option):
    keep = np.random.default_rng(0).random((20, 20)) < 0.8
    keep[[0, 13]] = False
    x = keep if option == "mask" else np.where(keep, 0, -np.inf).astype(np.float32)
    return plain_case(*[(1, 2, 20, 16)] * 3, arrays={option: x})


def documents():
    """The last rows see no key in the first tiles."""
    n = np.arange(400)
    document = np.searchsorted([150, 290], n, "right")
    keep = (document[:, None] == document) & (n <= n[:, None])
    return plain_case(*[(1, 2, 400, 32)] * 3, arrays={"bias": np.where(keep, 0, -np.inf).astype(np.float32)})


def floors(b, h, i, j):
    return (j <= (i - 7) // 4 * 4 + 7) & ((j - 7) % 4 != 3)


def lowest_bias():
    bias = np.zeros((6, 6), np.float32)
    bias[2] = np.finfo(np.float32).min
    return plain_case(*[(1, 1, 6, 8)] * 3, arrays={"bias": bias})


def infinite_where_not_taken():
    case = plain_case(*[(1, 2, 20, 16)] * 3)
    case.add("capture0", np.array([0, 2], np.float32))
    case.learned = lambda t: lambda s, b, h, i, j: np.where(t[h] > 0, s * np.log(t[h]), s)
    fill_forward_results(case.graph(), case.arrays)
    return case


def nan_where_nothing_is_visible():
    """Autograd hands a NaN to the lse of an empty row."""
    bias = np.where(np.tri(20, k=-3, dtype=bool), 0.5, np.nan).astype(np.float32)
    arrays = {"bias": bias, "mask": ~np.isnan(bias), "sinks": np.full(2, -np.inf, np.float32)}
    case = plain_case(*[(1, 2, 20, 16)] * 3, learned="per-head", d_lse=True, arrays=arrays, softcap=5.0)
    case.arrays["d_lse"][:, :, :3] = np.nan
    return case


def shared_pages():
    tables = {f"page_table_{name}": [[0, 1, 0], [1, 2, 0]] for name in "kv"}
    return plain_case((2, 2, 37, 16), (4, 1, 16, 16), (4, 1, 16, 16), **tables)


# Inputs on which other kernels have failed, and some that the random cases do not reach.
KNOWN = {
    "empty-rows-by-mask": lambda: empty_rows("mask"),
    "empty-rows-by-bias": lambda: empty_rows("bias"),
    "documents": documents,
    "empty-sequences": lambda: backward_of(option_cases.empty_sequences()),
    "seven-heads-to-one": lambda: plain_case((2, 14, 1, 64), (2, 2, 50, 64), (2, 2, 50, 64)),
    "wide-v": lambda: plain_case((1, 2, 40, 32), (1, 2, 40, 32), (1, 2, 40, 160)),
    "narrow-v": lambda: plain_case((1, 2, 40, 96), (1, 2, 40, 96), (1, 2, 40, 24)),
    "scalar-capture": lambda: plain_case(*[(1, 2, 50, 16)] * 3, learned="scalar"),
    "floors": lambda: plain_case(*[(1, 2, 300, 16)] * 3, mask_mod=floors),
    "largest-head": lambda: plain_case(*[(1, 2, 150, 256)] * 3, "bf16", causal=True),
    "lowest-bias": lowest_bias,
    "infinite-where-not-taken": infinite_where_not_taken,
    "nan-where-nothing-is-visible": nan_where_nothing_is_visible,
    "shared-pages": shared_pages,
}


def everything_summed(dtype, packed=False):
    """Every kind of gradient that many programs add to."""
    rng = np.random.default_rng(0)
    arrays = {"bias": rng.standard_normal((1, 200), np.float32), "sinks": rng.standard_normal(4, np.float32)}
    if not packed:
        return plain_case((3, 4, 150, 32), (3, 2, 200, 32), (3, 2, 200, 32), dtype, "relative", True, arrays)
    offsets = {"cu_seq_len_q": [0, 130, 130, 300], "cu_seq_len_kv": [0, 200, 210, 350]}
    return plain_case((300, 4, 32), (350, 2, 32), (350, 2, 32), dtype, "relative", True, arrays, **offsets)
