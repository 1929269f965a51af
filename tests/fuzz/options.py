"""A case's options, on top of its shapes. Whatever pads a float tensor holds NaN."""

import ml_dtypes
import numpy as np
from backward_cases import backward_of

import attncc
from attncc.core.dtypes import WIDE_QUERIES
from attncc.core.options import FACTORS
from attncc.dialects.graph import OUTPUTS

from .dice import INT8_UNIT, poison
from .mods import Mods
from .shapes import Scope, Shapes

# Each is a method of `Drawing`, with its chance in a kernel that is rich in options.
STEPS = {
    "scale": 0.5, "bias": 0.3, "alibi": 0.2, "softcap": 0.2, "score_mod": 0.35, "sinks": 0.25, "causal": 0.35,
    "window": 0.25, "align": 0.5, "mask": 0.2, "mask_mod": 0.35, "block_mask": 0.2, "dropout": 0.3, "factors": 0.1,
    "out_dtype": 0.15, "precision": 0.12, "deterministic": 0.7, "implementation": 0.12,
}  # fmt: skip
_COMMON = ("scale", "causal", "align", "deterministic")  # as likely in a plain kernel


class Drawing(Shapes):
    """`case` is case `number` of the kernel that `seed` draws."""

    def __init__(self, scope, seed, number=0):
        super().__init__(scope, seed, number)
        self.options, self.mods, self.is_fp8 = self.case.options, Mods(self.backward), self.dtype.startswith("f8")
        for step, chance in STEPS.items():
            self.enter(step)
            chance = 0.7 if self.is_fp8 and step in ("factors", "out_dtype") else chance
            if self.fixed.chance(chance * (1 if step in _COMMON else self.richness)) and step not in scope.without:
                getattr(self, step)()
        self.enter("descales")
        self.descales()
        for name, symbols in self.mods.reads.items():
            self.enter(name)
            self.add_read(name, symbols)
        self.enter("huge scores")
        if self.varied.chance(0.1) and "huge_scores" not in scope.without:
            self.huge_scores()
        self.enter("unseen keys")
        if self.varied.chance(0.5):
            self.spoil_unseen_keys()
        self.enter("outputs")
        self.outputs()

    def scalar(self, name, choices, dtype=np.float32):
        """A number is compiled into a graph, but travels with a call."""
        if self.fixed.chance(0.5):
            self.case.add(name, np.full(self.fixed.pick((), (1,), (1, 1, 1, 1)), self.varied.pick(*choices), dtype))
        else:
            self.options[name] = (self.varied if self.interface == "call" else self.fixed).pick(*choices)

    def like_scores(self, name, make, padding=None):
        odds = (0.5, 0.5, 0.7, 0.9)
        symbols = [symbol if self.fixed.chance(n) else 1 for symbol, n in zip(self.sizes, odds, strict=True)]
        shape = [self.sizes.get(symbol, 1) for symbol in symbols]
        for axis, lengths in enumerate(self.lengths, 2):
            if self.fixed.chance(0.4) and self.variable and symbols[axis] != 1 and self.interface != "static":
                symbols[axis], shape[axis] = f"{name}{axis}", max(int(lengths.max()), 1)
        x = make(shape)
        for b in range(shape[0]) if padding is not None and self.variable else ():
            queries, keys = (lengths[b] if shape[0] > 1 else lengths.max() for lengths in self.lengths)
            x[b, :, queries if shape[2] > 1 else 1 :] = x[b, :, :, keys if shape[3] > 1 else 1 :] = padding
        first = 2 if symbols[:2] == [1, 1] and self.fixed.chance(0.5) else 0
        self.add(name, x.reshape(shape[first:]), *symbols[first:])

    def keeps(self, shape):
        """Scattered, or with whole rows and stretches of keys hidden."""
        rng = self.varied.rng
        keep = rng.random(shape, np.float32) < self.varied.pick(0.1, 0.8, 0.8, 1)
        if self.varied.chance(0.5):
            keep &= rng.random((*shape[:3], 1)) < 0.9
            keep &= np.repeat(rng.random((*shape[:2], 1, shape[3] // 128 + 1)) < 0.7, 128, 3)[..., : shape[3]]
        return keep

    def scale(self):
        self.scalar("scale", (0.123, -0.2, 0.05, 0.3) * 4 + (0.0,))

    def bias(self):
        dtype = self.fixed.pick("f32", "bf16", "f16", "f32" if self.is_fp8 else self.dtype)

        def make(shape):
            x = self.varied.normal(shape, dtype)
            if self.varied.chance(0.3):
                fills = -np.inf, -np.inf, -1e4, max(-1e9, lowest := float(ml_dtypes.finfo(x.dtype).min)), lowest
                fill = self.varied.pick(*fills)
                x[~self.keeps(shape)] = -np.inf if "huge_scores" in self.scope.without else fill
            return x

        self.like_scores("bias", make, np.nan)

    def alibi(self):
        if symbols := self.fixed.pick((), (), ("Hq",), ("B", "Hq")):
            slopes = self.varied.rng.uniform(0, 0.1, [self.sizes[x] for x in symbols])
            self.add("alibi", slopes.astype(np.float32), *symbols)
        else:
            self.options["alibi"] = True

    def softcap(self):
        self.scalar("softcap", (0.0, 0.8, 2.0, 30.0))
        if "softcap" in self.options:
            self.options["softcap"] = self.fixed.pick(0.1, 0.8, 2.0, 5.0, 30.0, 50.0)

    def score_mod(self):
        self.options["score_mod"] = self.mods.score(self.fixed)

    def sinks(self):
        heads, rng, symbols = self.heads[0], self.varied.rng, self.fixed.pick(("Hq",), (1, "Hq", 1, 1))
        sinks = np.where(rng.random(heads) < 0.2, -np.inf, self.varied.pick(2, 2, 10) * rng.standard_normal(heads))
        self.add("sinks", sinks.astype(np.float32).reshape([self.sizes.get(x, 1) for x in symbols]), *symbols)

    def causal(self):
        self.options["causal"] = True

    def window(self):
        self.scalar("left", (-1, 0, 1, 20, 63, 64, 100, 128, 300, 2**31 - 1), np.int32)
        self.scalar("right", (-1, 0, 3, 50, 127, 128, 2**40), np.int64)

    def align(self):
        self.scalar("align", (0, 1, 1, 1), np.int32)

    def mask(self):
        self.like_scores("mask", self.keeps)

    def mask_mod(self):
        self.options["mask_mod"] = self.mods.mask(self.fixed)

    def block_mask(self):
        if self.interface != "symbolic" and self.fixed.chance(0.5):  # it is built for one size
            mod = self.mods.mask(self.fixed, may_read=False).reading({})
            self.options["block_mask"] = attncc.block_mask(mod, self.fixed.pick(None, self.batch), 1, *self.room)
            return
        symbols = self.fixed.pick("B", 1), self.fixed.pick("Hq", 1)
        shape = [*(self.sizes.get(x, 1) for x in symbols), -(-self.room[0] // 128), -(-self.room[1] // 1024)]
        bits = np.packbits(self.varied.rng.random((*shape, 8)) < 0.75, axis=-1)[..., 0]
        self.add("block_mask", bits, *symbols, "rows", "bytes")

    def dropout(self):
        if self.fixed.chance(0.35):
            dtype = self.fixed.pick(np.bool_, np.uint8, np.float16, np.int32)
            self.like_scores("dropout_mask", lambda shape: (3 * self.keeps(shape)).astype(dtype))
            self.scalar("dropout_scale", (1.25, 2.0))
            return
        self.options["dropout"] = self.fixed.pick(0.1, 0.5, 0.9)
        self.scalar("seed", (0, 42, -1, 2**63 - 1, -(2**63), 0x1234_5678_9ABC_DEF0), np.int64)
        if self.fixed.chance(0.5):
            self.scalar("offset", (7, 2**40 + 3, -5), np.int64)

    def factors(self):
        for name in FACTORS[1:]:
            if self.fixed.chance(0.7):
                self.scalar(name, [x * (100 if name == "scale_s" else 1) for x in (0.5, 0.8, 1.3)])

    def descales(self):
        """Of each sequence and KV head. An int8 cache always has one."""
        chance = 0.08 * self.richness if set(self.types.values()) <= set(WIDE_QUERIES) else 0.6
        for name in "qkv":
            option, source = f"descale_{name}", "v" if name == "v" else "k"
            is_int8, heads = self.types[name] == "i8", self.case.shapes[source][1]
            if (self.fixed.chance(chance) and "descales" not in self.scope.without) or is_int8:
                symbols = self.fixed.pick(("B", heads), ("B", heads), (heads,), ("B", 1), (1, heads))
                sizes = {"B": self.batch, heads: self.case.arrays[source].shape[1], 1: 1}
                x = self.varied.rng.uniform(0.5, 1.5, [sizes[x] for x in symbols]) * self.varied.pick(1, 1, 1, -1)
                self.options.pop(option, None)
                self.add(option, (x / INT8_UNIT**is_int8).astype(self.fixed.pick("f4", "f4", "f2")), *symbols)

    def out_dtype(self):
        self.options["out_dtype"] = self.fixed.pick("f32", "bf16", "f16", *("f8e4m3", "f8e5m2") * (not self.backward))

    def precision(self):
        choices = [("compute_dtype", "f16"), *[("compute_dtype", "f64")] * (self.scope.target == "cpu")]
        choices += [("mma_dtype", "tf32" if self.dtype == "f32" else "f16")] * 2
        if self.dtype != "f64":
            self.options.update([self.fixed.pick(*choices)])

    def deterministic(self):
        self.options["deterministic"] = self.fixed.chance(0.15 if self.backward else 0.3)

    def implementation(self):
        has_offsets = any(name.startswith("cu_") for name in self.case.arrays)
        self.options["implementation"] = "unified" if has_offsets else "composite"

    def huge_scores(self):
        """A random function of such a score would be ill conditioned."""
        if "score_mod" not in self.options and (q := self.case.arrays["q"]).flags.writeable:
            self.tags.add("with huge scores")
            q[...] = q.astype(np.float64) * self.varied.pick(*(16, 64) if self.is_fp8 else (32, 256, 4096))

    def spoil_unseen_keys(self):
        """Keys outside every query's window may hold NaN, unless another sequence shares their page."""
        given, (queries, keys) = self.case.arrays | self.options, self.lengths
        defaults = {"left": -1, "right": -1, "align": 0}
        left, right, align = (np.asarray(given.get(name, x)).item() for name, x in defaults.items())
        j, first = np.arange(self.room[1]), ((keys - queries) * align)[:, None]
        right = 0 if "causal" in given else right
        seen = ((left < 0) | (j >= first - left)) & ((right < 0) | (j < first + queries[:, None] + right))
        b, j = np.nonzero(~seen & (j < keys[:, None]))
        for name in (name for name in "kv" if given[name].flags.writeable):
            if name in self.paged:
                table = given[f"page_table_{name}"].reshape(self.batch, -1)
                pages = table[b, j // self.page]
                alone = (table.ravel() == pages[:, None]).sum(1) == 1
                given[name][pages[alone], :, j[alone] % self.page] = poison(given[name])
            elif self.packed[1]:
                given[name][self.offsets[1][b] + j] = poison(given[name])
            else:
                given[name][b, :, j] = poison(given[name])

    def add_read(self, name, symbols):
        shape, rng = [(self.sizes | {"tokens": max(self.room)}).get(x, x) for x in symbols], self.varied.rng
        if name.startswith("capture"):
            x = self.varied.normal(shape, self.fixed.pick("f32", "f32", "f32" if self.is_fp8 else self.dtype))
        elif name == "document":
            x = self.integers(np.cumsum(rng.random(shape) < self.varied.pick(0.003, 0.02)))
        else:
            x = self.integers(rng.integers(-20, 150, shape))
        self.add(name, x, *symbols)

    def outputs(self):
        fixed, is_call = self.fixed, self.interface == "call"
        if self.backward:
            self.case = backward_of(self.case, d_lse=fixed.chance(0.3), seed=self.varied.between(0, 2**31))
            if not is_call and fixed.chance(0.25):
                names = [x.name for x in self.case.graph().tensors if x.is_output]
                self.case.outputs = tuple(x for x in names if fixed.chance(0.5)) or ("dk",)
        elif not is_call:
            odds = {"o": 0.95, "lse": 0.5} | {"rng_dump": 0.2 * self.richness * (not any(self.packed))}
            self.case.outputs = tuple(x for x in OUTPUTS if fixed.chance(odds.get(x, 0.2 * self.richness))) or ("lse",)


def small_case(seed, direction, **narrowed):
    """For tests that want any combination of options, and run it in a way of their own."""
    return Drawing(Scope(small=True, direction=direction, **narrowed), seed).case
