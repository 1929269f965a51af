"""Random calls of the public PyTorch functions, with the backward by autograd, on the CPU's or a GPU's tensors.

As for graphs, a seed fixes all that a kernel depends on, and a case's number varies the rest.
"""

import math

import torch
from torch.nn.functional import pad

import attncc.torch as at
from attncc import flash_attn
from attncc.bench.implementations import torch_dtype

from . import dense
from .closures import Closures
from .dice import Dice
from .shapes import KEY_CLASSES, QUERY_CLASSES

ENTRIES = ("flex", "flex", "flex", "flex", "attention", "attention", "sdpa", "flash", "varlen", "kvcache")
MOST_SCORES = {"cpu": 400_000, "cuda": 3_000_000}


class Call:
    """One case. Each entry point's method draws its arguments, notes what they mean, and returns the call to make."""

    def __init__(self, scope, seed, number):
        self.fixed, self.varied = fixed, varied = Dice(seed, "torch"), Dice(seed, number, "torch")
        self.scope, self.device = scope, scope.target.partition(":")[0]
        self.generator = torch.Generator(self.device).manual_seed(varied.between(0, 2**31))
        backward = (fixed.chance(0.75), scope.direction == "backward")[scope.direction is not None]
        self.entry = fixed.pick(*ENTRIES[: -1 if scope.direction == "backward" else None])
        self.dtype = torch_dtype(fixed.pick(*scope.types or ("bf16", "bf16", "bf16", "f16", "f16", "f32")))
        self.dim = fixed.pick(*scope.heads or (32, 40, 64, 64, 64, 96, 128, 128, 128, 256))
        self.draw_sizes()
        self.scale = varied.pick(0.05, 0.2) if fixed.chance(0.3) else self.dim**-0.5
        self.mods = Closures(fixed, varied)
        self.index = torch.meshgrid(*(torch.arange(n, device=self.device) for n in self.shape), indexing="ij")
        self.leaves = {name: self.values(name) for name in "qkv"}
        self.keep, self.score_body, self.read, self.cap, self.keywords, self.sources = [], None, None, None, {}, {}
        self.run = getattr(self, self.entry)()
        self.d_out = self.d_lse = None
        if backward and self.entry != "kvcache":
            self.d_out = self.normal(*self.leaves["q"].shape)
            if self.keywords.get("return_lse") and fixed.chance(0.5):
                self.d_lse = self.normal(*self.shape[:3], 1, dtype=torch.float32)
            for x in self.leaves.values():
                x.requires_grad_()

    def __str__(self):
        def shown(values):
            return {name: (x.dtype, list(x.shape)) if torch.is_tensor(x) else x for name, x in values.items()}

        lines = [f"{self.entry}, {'forward' if self.d_out is None else 'backward'}: {shown(self.leaves)}"]
        closure = [self.sources, shown(self.mods.variables)] if self.sources else []
        return "\n".join(map(str, [*lines, shown(self.keywords), *closure]))

    def draw_sizes(self):
        fixed, varied, most = self.fixed, self.varied, MOST_SCORES[self.device]
        key_class = fixed.pick(*(x for x in KEY_CLASSES[1:] + KEY_CLASSES[3:] * 2 if x[1] > self.scope.keys_over))
        query_class = fixed.pick(*QUERY_CLASSES[:2] if self.entry == "kvcache" else QUERY_CLASSES + QUERY_CLASSES[2:])
        step, group = fixed.pick(1, 16), fixed.pick(1, 1, 2, 4)  # a bias's rows are aligned in all cases or in few
        keys = -(-varied.length(*key_class) // step) * step
        longest = max(query_class[0] + 70, most // (keys * group))
        queries = varied.length(query_class[0], min(query_class[1], longest))
        if fixed.chance(0.6) and query_class == QUERY_CLASSES[-1] and query_class[0] <= keys <= longest:
            queries = keys
        room = max(most // (queries * keys * group), 1)
        batch = varied.between(1, min(room, 3))
        self.key_heads = varied.between(1, min(room // batch, 3))
        self.shape = batch, self.key_heads * group, queries, keys

    def normal(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator, device=self.device).to(dtype or self.dtype)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def values(self, name):
        """Heads differ in size, so that a fault in a small one shows only if it is judged alone."""
        batch, heads, length = self.shape[:3] if name == "q" else (self.shape[0], self.key_heads, self.shape[3])
        x = self.normal(batch, length, heads, self.dim)
        x[:, :, 0] *= self.varied.pick(1, 1, 1, 4, 1 / 16)
        return x.transpose(1, 2) if self.fixed.chance(0.5) else x.transpose(1, 2).contiguous()

    def added(self, name, leaf):
        """What a learned tensor adds to each score, and to the sink's."""
        if name == "sinks":
            return pad(leaf[:, None, None].expand(*self.shape[:3], 1), (self.shape[3], 0))
        x = self.mods.function("b, h, i, j", self.read, table=leaf)(*self.index) if name == "table" else leaf
        return pad(x.expand(self.shape), (0, 1))

    def scores(self, products, leaves):
        """With a last column for the sink."""
        biased = products[..., :-1] + leaves.get("bias", 0)
        is_fill = leaves.get("bias", products.new_zeros(())) < -8192
        s = biased.masked_fill(is_fill, 0)
        s = self.cap * torch.tanh(s / self.cap) if self.cap else s
        if self.score_body:
            learned = {"table": leaves["table"]} if self.read else {}
            s = self.mods.function("s, b, h, i, j", self.score_body, **learned)(s, *self.index)
        s = torch.where(is_fill, biased, s)
        for keep in self.keep:
            s = s.masked_fill(~keep, -torch.inf)
        sinks = leaves["sinks"][:, None, None] if "sinks" in leaves else s.new_full((1,), -torch.inf)
        return torch.cat([s, sinks.expand(*self.shape[:3], 1)], -1)

    def draw_mods(self, mask_chance, score_chance):
        """The mask mod and the score mod, or None."""
        fixed, varied, mods, mask, score = self.fixed, self.varied, self.mods, None, None
        mods.variables["prefix"] = self.integers([varied.between(0, self.shape[3]) for _ in range(self.shape[0])])
        starts = varied.rng.random(max(self.shape[2:]) + 1) < varied.pick(0.003, 0.02)
        mods.variables["document"] = self.integers(starts.cumsum())
        if fixed.chance(mask_chance):
            self.sources["mask"] = mods.condition()
            mask = mods.function("b, h, i, j", self.sources["mask"])
            self.keep.append(mask(*self.index))
        if fixed.chance(score_chance):
            self.score_body = mods.score()
            if fixed.chance(0.4):
                self.read = mods.learned()
                self.score_body += f" + {self.read}"
                self.leaves["table"] = mods.variables["table"] = self.normal(self.shape[1], 33, dtype=torch.float32)
            self.sources["score"], score = self.score_body, mods.function("s, b, h, i, j", self.score_body)
        return mask, score

    def draw_bias(self):
        shape = [n if self.fixed.chance(odds) else 1 for n, odds in zip(self.shape, (0.5, 0.5, 0.8, 1), strict=True)]
        bias = self.normal(*shape, dtype=self.fixed.pick(torch.float32, self.dtype))
        hidden = self.normal(*shape) > self.varied.pick(0, 1, 9)
        hidden[..., 0] = False
        fill = self.varied.pick(-math.inf, -1e4, torch.finfo(bias.dtype).min)
        self.leaves["bias"] = bias.masked_fill(hidden, fill)
        return self.leaves["bias"]

    def band(self, causal, left, right, shift=0):
        ahead = self.index[3] - self.index[2] - shift
        self.keep += [ahead <= 0] * causal + [ahead >= -left] * (left >= 0) + [ahead <= right] * (right >= 0)

    def draw_window(self):
        if self.fixed.chance(0.5):
            return -1, -1
        return self.varied.pick(0, 1, 63, 128, 300, 600), self.varied.pick(-1, 0, 50, 127)

    def flex(self):
        mask, score = self.draw_mods(0.9, 0.35)
        batch, heads, queries, keys = self.shape
        block_mask = mask and at.create_block_mask(mask, batch, heads, queries, keys, device=self.device)
        self.keywords = {"scale": self.scale, "enable_gqa": True, "return_lse": self.fixed.chance(0.3)}
        return lambda q, k, v: at.flex_attention(q, k, v, score, block_mask, **self.keywords)

    def attention(self):
        fixed, keywords = self.fixed, self.keywords
        mask, score = self.draw_mods(0.7, 0.35)
        keywords |= {"scale": self.scale, "return_lse": fixed.chance(0.5), "deterministic": fixed.chance(0.3)}
        keywords |= {"target": self.scope.target}
        if fixed.chance(0.4):
            align = self.varied.pick("top_left", "bottom_right")
            keywords |= {"causal": fixed.chance(0.6), "window": self.draw_window(), "align": align}
            self.band(keywords["causal"], *keywords["window"], (self.shape[3] - self.shape[2]) * (align != "top_left"))
        if fixed.chance(0.3):
            keywords["bias"] = self.draw_bias()
        if fixed.chance(0.25):
            keywords["softcap"] = self.cap = fixed.pick(2.0, 30.0)
        if fixed.chance(0.25):
            keywords["sinks"] = self.leaves["sinks"] = self.normal(self.shape[1], dtype=torch.float32)
        return lambda q, k, v: at.attention(q, k, v, mask_mod=mask, score_mod=score, **keywords)

    def sdpa(self):
        self.keywords = {"scale": self.scale, "enable_gqa": True, "is_causal": self.fixed.chance(0.4)}
        self.band(self.keywords["is_causal"], -1, -1)
        if (kind := self.fixed.pick("none", "bool", "float")) == "bool":
            self.draw_mods(1, 0)
            self.keywords["attn_mask"] = self.keep[-1]
        elif kind == "float":
            self.keywords["attn_mask"] = self.draw_bias()
        return lambda q, k, v: at.scaled_dot_product_attention(q, k, v, **self.keywords)

    def draw_flash_options(self, ragged_queries=False, ragged_keys=False):
        """The lengths of the queries and of the keys. The first sequence is whole."""
        fixed, keywords, (b, h, i, j) = self.fixed, self.keywords, self.index
        lengths = [
            self.integers([n, *(self.varied.length(1, n) if ragged else n for _ in range(self.shape[0] - 1))])
            for n, ragged in zip(self.shape[2:], (ragged_queries, ragged_keys), strict=True)
        ]
        self.cap, shift = fixed.pick(0.0, 0.0, 0.0, 5.0), (lengths[1] - lengths[0])[b]
        keywords |= {"softmax_scale": self.scale, "causal": fixed.chance(0.6), "window_size": self.draw_window()}
        keywords |= {"softcap": self.cap, "deterministic": fixed.chance(0.3)}
        self.band(keywords["causal"], *keywords["window_size"], shift)
        self.keep += [i < lengths[0][b], j < lengths[1][b]]
        if fixed.chance(0.3):
            keywords["alibi_slopes"] = 0.03 * self.normal(self.shape[1], dtype=torch.float32).abs()
            self.mods.variables["alibi"] = keywords["alibi_slopes"][h].double() * (i + shift - j).abs()
            self.score_body = "s - alibi.to(s.dtype)"
        return lengths

    def flash(self):
        self.draw_flash_options()
        return lambda *qkv: flash_attn.flash_attn_func(*map(tokens_first, qkv), **self.keywords).transpose(1, 2)

    def varlen(self):
        lengths = self.draw_flash_options(ragged_queries=True, ragged_keys=True)
        offsets = [pad(x.cumsum(0), (1, 0)).int() for x in lengths]
        used = [torch.arange(n, device=self.device) < x[:, None] for n, x in zip(self.shape[2:], lengths, strict=True)]

        def run(q, k, v):
            packed = (tokens_first(x)[used[side]] for x, side in ((q, 0), (k, 1), (v, 1)))
            out = flash_attn.flash_attn_varlen_func(*packed, *offsets, *self.shape[2:], **self.keywords)
            return torch.zeros_like(tokens_first(q)).index_put((used[0],), out).transpose(1, 2)

        return run

    def kvcache(self):
        lengths = self.draw_flash_options(ragged_keys=True)[1]
        del self.keywords["deterministic"]
        unused = (torch.arange(self.shape[3], device=self.device) >= lengths[:, None])[..., None, None]

        def run(q, k, v):
            caches = (tokens_first(x).masked_fill(unused, math.nan) for x in (k, v))
            out = flash_attn.flash_attn_with_kvcache(tokens_first(q), *caches, cache_seqlens=lengths, **self.keywords)
            return out.transpose(1, 2)

        return run

    def measure(self):
        results = self.run(*(self.leaves[name] for name in "qkv"))
        found = {"out": results} if torch.is_tensor(results) else {"out": results[0], "lse": results[1][..., None]}
        if self.d_out is not None:
            weights = [self.d_out] if self.d_lse is None else [self.d_out, self.d_lse]
            gradients = torch.autograd.grad([*found.values()][: len(weights)], [*self.leaves.values()], weights)
            found |= {f"d{name}": x for name, x in zip(self.leaves, gradients, strict=True)}
        return dense.measure(self, {name: x.detach() for name, x in found.items()})


def tokens_first(x):
    return x.transpose(1, 2)
