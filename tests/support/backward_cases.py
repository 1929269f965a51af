"""Backward cases: the forward's, with gradients from a loss, and mods that read tensors that are learned."""

from dataclasses import dataclass

import numpy as np
import option_cases
from option_cases import score_mod

import attncc
from attncc.accuracy import check
from attncc.core import dtypes
from attncc.testing.reference import as_numpy, fill_forward_results

SAVED = ("d_o", "o", "lse", "d_lse")

# The shapes of the tensors that each score mod reads, in order of first use, and the mod.
LEARNED = {
    "scalar": ([()], "s * capture0[()]"),
    "per-head": ([(8,), (8,)], "capture0[h] * np.tanh(s) + 0.02 * capture1[h] * (j - i)"),
    "relative": ([(3, 17)], "s + capture0[h % 3, np.clip(j - i, -8, 8) + 8]"),
    "two-reads": ([(50,)], "s + 0.5 * capture0[i % 50] * capture0[j % 100 - 50] + capture0[-3] * np.sin(s)"),
    "guarded": ([(4,)], "np.where(j < i, s + capture0[b % 4] * np.log(i - j), s * capture0[2])"),
}


def by_name(gradients):
    named = {name: getattr(gradients, name) for name in ("dq", "dk", "dv", "dbias", "dsinks")}
    named |= {f"dcapture{n}": x for n, x in enumerate(gradients.captures)}
    return {name: x for name, x in named.items() if x is not None}


@dataclass
class BackwardCase(option_cases.Case):
    outputs: tuple = ()

    def keywords(self, tensors):
        return super().keywords({name: x for name, x in tensors.items() if name not in SAVED})

    def forward_graph(self):
        arrays = {name: x for name, x in self.arrays.items() if name not in SAVED}
        return option_cases.Case(arrays, self.shapes, self.options).graph()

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
            dtype = (self.arrays["q"] if name in ("dk", "dv") else source).dtype
            assert (x.shape, x.dtype) == (source.shape, dtype), name
        assert not self.unclean_padding(outputs), self


def backward_of(forward, learned=None, d_lse=False, seed=0):
    """Adds what the backward needs to a forward case. Its padded rows hold NaN in d_o, o, lse and d_lse too."""
    case = BackwardCase(dict(forward.arrays), dict(forward.shapes), dict(forward.options))
    q, rng = case.arrays["q"], np.random.default_rng(seed)
    if learned:
        shapes, body = LEARNED[learned]
        case.options["score_mod"] = score_mod(body)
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


def plain_case(q, k, v, dtype="f32", learned=None, d_lse=False, arrays=None, **options):
    case = option_cases.plain_case(q, k, v, dtype, **options)
    for name, x in (arrays or {}).items():
        case.add(name, x)
    return backward_of(case, learned, d_lse)


def infinite_where_not_taken():
    mod = score_mod("np.where(capture0[h] > 0, s * np.log(capture0[h]), s)")
    return plain_case(*[(1, 2, 20, 16)] * 3, arrays={"capture0": np.array([0, 2], np.float32)}, score_mod=mod)


def capture_without_a_gradient():
    mod = score_mod("np.where(capture0[j] > 0, s, -s) + np.floor(capture0[j])")
    return plain_case(
        *[(1, 2, 20, 16)] * 3, arrays={"capture0": np.arange(20, dtype=np.float32) / 4 - 2}, score_mod=mod
    )


def nan_where_nothing_is_visible():
    """Autograd hands a NaN to the lse of an empty row."""
    bias = np.where(np.tri(20, k=-3, dtype=bool), 0.5, np.nan).astype(np.float32)
    arrays = {"bias": bias, "mask": ~np.isnan(bias), "sinks": np.full(2, -np.inf, np.float32)}
    case = plain_case(*[(1, 2, 20, 16)] * 3, learned="per-head", d_lse=True, arrays=arrays, softcap=5.0)
    case.arrays["d_lse"][:, :, :3] = np.nan
    return case


def one_nan_score():
    """It makes its row NaN, and must not reach the keys that the row does not see."""
    bias = np.zeros((20, 20), np.float32)
    bias[5, 2] = np.nan
    case = plain_case(*[(1, 2, 20, 16)] * 3, arrays={"bias": bias}, causal=True)
    case.outputs = ("dq", "dk", "dv")
    return case


def shared_pages():
    tables = {f"page_table_{name}": [[0, 1, 0], [1, 2, 0]] for name in "kv"}
    return plain_case((2, 2, 37, 16), (4, 1, 16, 16), (4, 1, 16, 16), **tables)


EDGES = {
    "largest-head": lambda: plain_case(*[(1, 2, 150, 256)] * 3, "bf16", causal=True),
    "infinite-where-not-taken": infinite_where_not_taken,
    "nan-where-nothing-is-visible": nan_where_nothing_is_visible,
    "capture-without-a-gradient": capture_without_a_gradient,
    "one-nan-score": one_nan_score,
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
