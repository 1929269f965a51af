"""Random straight-line mods over every operation and type, and what PyTorch or NumPy makes of the same lines.

With one key whose score is `s`, a row's lse is what the mod returns, and the gradient of that is the mod's derivative.
Each head returns another line's value. Neither library rounds its transcendental functions correctly, so the lines are
run again with those results disturbed, and an element must be equal wherever that changes nothing.
"""

import random
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

import attncc
from attncc.core import dtypes

ROWS = 32
# A, B and C stand for values, N for a value or a Python number, and T for a type.
ARITHMETIC = ["+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!="]
BINARY = ["minimum", "maximum", "fmin", "fmax", "logical_and", "logical_or", "logical_xor"]
UNARY = ["sign", "square", "reciprocal", "floor", "ceil", "trunc", "round", "isnan", "isinf", "isfinite", "logical_not"]
FUNCTIONS = ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tan"]
SHARED = [
    *(f"{a} {operator} {b}" for operator in ARITHMETIC for a, b in ("AN", "NA")),
    *(f"A {operator} N" for operator in ("&", "|", "^", "<<", ">>")), "1 << A", "-A", "abs(A)", "~A", "A ** 2",
    "A ** 3", "A ** -1", "2 ** (A % 9)", "A ** (B % 70)", "A * 1103515245", "lib.where(A > B, C, N)",
    "lib.where(A > 0, 1, 0.1)", "lib.clip(A, -1, 2)", "lib.clip(A, B, None)", "lib.full_like(A, 3)",
    "lib.zeros_like(A)", "lib.ones_like(A)", "lib.fmod(A, N)", *(f"lib.{name}(A, B)" for name in BINARY),
    *(f"lib.{name}(A)" for name in UNARY),
]  # fmt: skip
INEXACT = [
    *(f"lib.{name}(A)" for name in (*FUNCTIONS, "tanh", "sinh", "cosh", "arctanh")),
    "lib.logaddexp(A, B)", "A ** 1.5", "1.5 ** A", "abs(A) ** (B * 1.0)", "lib.float_power(A, B)",
]  # fmt: skip
ONLY_NUMPY = ["np.rint(A)", "np.fabs(A)", "A * np.float32(0.3)", "np.int32(7) - A", "divmod(A, N)[1]"]
ONLY_TORCH = [
    "A.type_as(B)", "A.relu()", "A.clamp(min=0)", "A.clamp_max(B)", "A.masked_fill(B > 0, 2)", "A.detach()",
    "torch.div(A, N, rounding_mode='trunc')", "A.clone().add_(B)", "A.clone().mul_(0.3)", "Straight.apply(A)",
    "torch.no_grad()(torch.abs)(A)", "torch.sub(A, B, alpha=2)",
]  # fmt: skip
LINES = {
    np: (SHARED + ["A.astype(T)"] * 10 + ONLY_NUMPY, INEXACT),
    torch: (SHARED + ["A.to(T)"] * 10 + ONLY_TORCH, [*INEXACT, "A.sigmoid()", "A.rsqrt()", "softplus(A)"]),
}
INTEGERS = ["bool", "uint8", "int8", "int16", "int32", "int64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
NUMBERS = ["0", "1", "2", "3", "-3", "7", "100", "300", "0.1", "0.5", "-2.5", "1.0", "1e-3", "True"]
EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
_ROUNDS = re.compile(r" [-+*/%]+ |square|reciprocal|add_|mul_|sub\(|astype|\.to\(|type_as|fmod|div")


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() <= 2) * 3


def name_of(x):
    return dtypes.spelled(x.dtype)


def plain(x):
    """As a NumPy array: f64 if it is of floats."""
    if isinstance(x, torch.Tensor):
        return x.detach().double().numpy() if x.is_floating_point() else x.numpy()
    return x.astype(np.float64) if name_of(x) in FLOATS else x


def leaves(lib, rng, real):
    """Half of the floats are multiples of 1/2, so that ties and whole quotients occur."""

    def floats(name):
        x = np.where(rng.random(ROWS) < 0.5, rng.integers(-6, 7, ROWS) / 2, rng.normal(0, 2, ROWS))
        return torch.tensor(x).to(getattr(torch, name)) if lib is torch else x.astype(getattr(ml_dtypes, name, name))

    found = {
        "i": np.arange(ROWS), "flag": rng.random(ROWS) < 0.5, "byte": rng.integers(0, 256, ROWS, np.uint8),
        "word": rng.integers(-(2**31), 2**31, ROWS, np.int32) >> rng.integers(0, 32, ROWS, np.int32),
        "small": rng.integers(-9, 10, ROWS), "time": 1.7e9 + rng.integers(0, 99, ROWS) / 4,
    }  # fmt: skip
    found = {name: lib.asarray(x) for name, x in found.items()}
    score = floats("float16")  # which any target's matmul gives exactly
    found["s"] = score.to(getattr(torch, real)) if lib is torch else score.astype(real)
    return found | {"other": floats("float32")} | {name: floats(name) for name in FLOATS}


@dataclass
class Line:
    name: str
    text: str
    operands: list
    inexact: bool


class Program:
    def __init__(self, lib, seed, count=24, real="float32", has_f64=True):
        self.lib, self.real, self.rng, self.lines = lib, real, np.random.default_rng(seed), []
        self.names = {"lib": lib, "np": np, "torch": torch, "ml_dtypes": ml_dtypes, "Straight": Straight}
        self.names["softplus"] = torch.nn.functional.softplus
        self.leaves = {k: x for k, x in leaves(lib, self.rng, real).items() if has_f64 or name_of(x) != "float64"}
        self.values, self.defined = dict(self.leaves), {name: np.ones(ROWS, bool) for name in self.leaves}
        self.on_score, self.has_f64, dice = {"s"}, has_f64, random.Random(seed)
        while len(self.lines) < count:
            self._try_line(dice)

    def _try_line(self, dice):
        exact, inexact = LINES[self.lib]
        template, operands = dice.choice(exact + inexact), []

        def fill(letter):
            if letter[0] == "T":
                name = dice.choice(INTEGERS + FLOATS + ["uint16", "uint32"] * (self.lib is np))
                return "ml_dtypes.bfloat16" if (self.lib, name) == (np, "bfloat16") else f"lib.{name}"
            if letter[0] == "N" and dice.random() < 0.5:
                return f"({dice.choice(NUMBERS)})"
            made = [x.name for x in self.lines[-6:]]
            operands.append(dice.choice(made if made and dice.random() < 0.5 else [*self.leaves, "s"]))
            return operands[-1]

        line = Line(f"v{len(self.lines)}", re.sub(r"\b[ABCNT]\b", lambda x: fill(x[0]), template), operands, False)
        try:
            with np.errstate(all="ignore"):
                value = eval(line.text, self.names, self.values)
        except (TypeError, ValueError, RuntimeError, OverflowError, NotImplementedError):
            return  # the library refuses it
        types = {name_of(x) for x in (value, *map(self.values.get, operands))}
        if self._has_another_meaning(line, types):
            return
        line.inexact = name_of(value) in FLOATS and (template in inexact or "**" in template or "alpha" in template)
        self.lines.append(line)
        self.values[line.name], self.defined[line.name] = value, self._defined(line, value)
        if not self.on_score.isdisjoint(operands) and name_of(value) in FLOATS:
            self.on_score.add(line.name)

    def _has_another_meaning(self, line, types):
        """What meets the score takes its type. Arithmetic on bools alone gives an i64 here, and an i8 in NumPy."""
        wide = "float64" in types or (self.lib is np and types & {"int32", "uint32", "int64"} and types & set(FLOATS))
        meets_score = self.real != "float64" and not self.on_score.isdisjoint(line.operands)
        bools = {name_of(self.values[x]) for x in line.operands} == {"bool"} and (
            "int8" in types or "round" in line.text
        )
        # ml_dtypes has types of its own for two functions, and np.where alone wraps a number that the others refuse.
        quirk = "bfloat16" in types and re.search("clip|float_power", line.text)
        quirk = quirk or (
            types & {"uint8", "int8", "uint16", "uint32"} and re.search(r"where.*\((-3|300)\)", line.text)
        )
        return "uint64" in types or bools or (quirk and self.lib is np) or (wide and (meets_score or not self.has_f64))

    def _defined(self, line, value):
        """C leaves open the cast of a float to an integer too small for it, and libraries differ on a zero's sign."""
        defined = np.logical_and.reduce([self.defined[x] for x in line.operands])
        first = self.values[line.operands[0]]
        if name_of(first) in FLOATS and "int" in name_of(value) and re.search(r"astype|\.to\(|type_as", line.text):
            defined &= np.trunc(plain(first)) == plain(value)
        if re.search(r"/|reciprocal|rsqrt|\*\*|power|div", line.text):
            for x in set(line.operands) - set(self.leaves):
                defined &= (plain(self.values[x]) != 0) | np.isfinite(plain(value))
        if re.search("sinh|cosh|sigmoid", line.text):  # PyTorch's own exp overflows before these do
            defined &= (abs(plain(first).astype(float)) < 85) | (abs(plain(first).astype(float)) > 750)
        if "reciprocal" in line.text and "int" in name_of(value):
            defined &= plain(first) != 0
        return defined

    def __str__(self):
        return "\n".join(f"{x.name} = {x.text}  # {name_of(self.values[x.name])}" for x in self.lines)

    @np.errstate(all="ignore")
    def run(self, given, noise=None):
        """`noise` gives the relative size by which to disturb a line."""
        values = dict(given)
        for line in self.lines:
            value = eval(line.text, self.names, values)
            if noise and name_of(value) in FLOATS and (size := noise(line, EPSILON[name_of(value)])):
                factor = self.lib.asarray(1 + size * self.rng.choice([-1, -0.5, 0.5, 1], ROWS))
                value = (value * factor).to(value.dtype) if self.lib is torch else (value * factor).astype(value.dtype)
            values[line.name] = value
        return values

    def ancestors(self, line):
        found = {line.name}
        for earlier in reversed(self.lines):
            found |= set(earlier.operands) if earlier.name in found else set()
        return found

    def mod(self, choose, learned=()):
        """`choose(values, h, i, table)` gives the score. A `learned` leaf has a copy for each head."""

        def table(x):
            return torch.as_tensor(x) if self.lib is torch else attncc.capture(x)

        tables = {name: table(x) for name, x in self.leaves.items() if name not in ("s", "i")}
        tables |= {name: table(self.leaves[name].repeat(len(self.lines), 1)) for name in learned}

        def mod(s, b, h, i, j):
            given = {name: x[h, i] if name in learned else x[i] for name, x in tables.items()}
            values = self.run(given | {"s": s, "i": i})
            for line in self.lines:
                assert name_of(values[line.name]) == name_of(self.values[line.name]), f"{line.name} of\n{self}"
            return choose(values, h, i, table)

        return mod

    def graph(self, mod):
        g, heads = attncc.Graph(io_dtype=dtypes.canonical(self.real)), len(self.lines)
        q = np.zeros((1, heads, ROWS, 1)) + plain(self.leaves["s"])[:, None]
        inputs = {"q": q, "k": np.ones((1, 1, 1, 1)), "v": np.ones((1, 1, 1, 1))}
        inputs = {name: x.astype(dtypes.NUMPY[g.io_dtype]) for name, x in inputs.items()}
        tensors = [g.tensor(name, x.shape) for name, x in inputs.items()]
        return g, inputs, tensors, g.sdpa(*tensors, scale=1.0, score_mod=mod)

    def pick(self, values, which, finish):
        score = 0.0
        for n, line in enumerate(self.lines):
            score = self.lib.where(which == n, finish(line.name, values[line.name]), score)
        return score

    def as_score(self, name, value):
        return value.to(getattr(torch, self.real)) if self.lib is torch else value.astype(self.real)

    def assert_none(self, wrong, found, expected, what):
        for n, row in np.argwhere(wrong)[:1]:
            line = self.lines[n]
            given = {x: plain(self.values[x])[row] for x in line.operands}
            numbers = f"{found[n, row]!r}, not {expected[n][row]!r}"
            raise AssertionError(f"{what} of {line.name} = {line.text} at {given}: {numbers}, in\n{self}")

    def stacked(self, values):
        return np.stack([plain(values[line.name]).astype(np.float64) for line in self.lines])

    def check_decisions(self, run):
        """Inside the mod, each value is compared with the library's. It returns how many were."""
        sure = {name: x.copy() for name, x in self.defined.items()}
        for _ in range(8):
            again = self.run(self.leaves, lambda line, epsilon: 4 * epsilon * line.inexact)
            for line in self.lines:
                a, b = plain(again[line.name]), plain(self.values[line.name])
                sure[line.name] &= (a == b) | (a != a) & (b != b)
        for line in self.lines:
            for x in self.ancestors(line):  # some devices take a subnormal for zero
                sure[line.name] &= ~((abs(plain(self.values[x])) < 1e-30) & (plain(self.values[x]) != 0))

        def choose(values, h, i, table):
            def agrees(name, value):
                expected = self.values[name]
                expected = expected if name_of(expected) in FLOATS else plain(expected).astype(np.int64)
                read = table(expected)[i]
                return self.as_score(name, (value == read) | (value != value) & (read != read))

            return self.pick(values, h, agrees)

        g, inputs, _, node = self.graph(self.mod(choose))
        g.output(node.lse, "lse")
        found, checked = run(g, inputs)["lse"][0], np.stack([sure[line.name] for line in self.lines])
        self.assert_none(checked & ~(abs(found - 1) < 0.01), found, self.stacked(self.values), "the equality")
        return checked.sum()

    @np.errstate(all="ignore")
    def _spread(self, measure):
        """What `measure` gives, how far f32's rounding at each line can move that, and where it is worth checking."""

        def noise(line, epsilon):
            return 2 * max(epsilon, EPSILON[self.real]) * (line.inexact or bool(_ROUNDS.search(line.text)))

        exact = measure(None)
        spread = np.max([abs(measure(noise) - exact) for _ in range(10)], axis=0)
        moderate = {name: (abs(plain(x)) < 1e18) & self.defined[name] for name, x in self.values.items()}
        usable = np.stack([np.all([moderate[x] for x in self.ancestors(line)], axis=0) for line in self.lines])
        return exact, spread, usable & np.isfinite(spread)

    def check_scores(self, run):
        """Each value goes straight into the score, and so may be approximate."""
        expected, spread, usable = self._spread(lambda noise: self.stacked(self.run(self.leaves, noise)))
        mod = self.mod(lambda values, h, i, table: self.pick(values, h, self.as_score))
        g, inputs, _, node = self.graph(mod)
        g.output(node.lse, "lse")
        found = run(g, inputs)["lse"][0]
        with np.errstate(all="ignore"):
            close = abs(found - expected) <= 4 * spread + 1e-5 * abs(expected) + 1e-6
        self.assert_none(usable & ~close, found, expected, "the value")
        return usable.sum()

    def check_gradients(self, run):
        """By the score and by a tensor that the mod reads."""
        learned = ["s", "other"]
        sizes = np.zeros((len(self.lines), ROWS))

        def gradients(noise):
            given = self.leaves | {name: self.leaves[name].clone().requires_grad_() for name in learned}
            values, found = self.run(given, noise), np.zeros((len(learned), *sizes.shape))
            for n, line in enumerate(self.lines):
                names = learned + [x for x in self.ancestors(line) if values[x].requires_grad]
                if values[line.name].requires_grad:
                    total, sources = values[line.name].sum(), [values[x] for x in names]
                    try:
                        parts = torch.autograd.grad(total, sources, retain_graph=True, materialize_grads=True)
                    except RuntimeError:  # as for floor_divide, which has no derivative
                        found[:, n] = np.nan
                        continue
                    found[:, n] = [plain(x) for x in parts[:2]]
                    # Autograd rounds each gradient to its value's type.
                    coarsest = max(EPSILON[name_of(x)] for x in parts)
                    sizes[n] = np.fmax(sizes[n], coarsest * np.max([abs(plain(x)) for x in parts], axis=0))
            return found

        expected, spread, usable = self._spread(gradients)
        usable = usable.all(axis=0) & (abs(self.stacked(self.values)) < 50) & (abs(expected) < 1e3).all(axis=0)
        which = np.where(usable, np.arange(len(self.lines))[:, None], -1)
        mod = self.mod(lambda values, h, i, table: self.pick(values, table(which)[h, i], self.as_score), learned[1:])
        g, inputs, tensors, node = self.graph(mod)
        inputs |= {"d_o": np.zeros_like(inputs["q"]), "d_lse": np.ones(sizes.shape, self.real)[None]}
        d_o, d_lse = g.tensor("d_o", inputs["d_o"].shape), g.tensor("d_lse", inputs["d_lse"].shape)
        backward = g.sdpa_backward(d_o, *tensors, node.o, node.lse, d_lse, scale=1.0, score_mod=mod)
        g.output(backward.dq, "s")
        for gradient in backward.captures:
            if gradient.shape == sizes.shape:
                g.output(gradient, "other")
        found = run(g, inputs)
        for name, exact, moved in zip(learned, expected, spread, strict=True):
            ours = found[name].reshape(sizes.shape) if name in found else np.zeros(sizes.shape)
            close = abs(ours - exact) <= 4 * moved + 8 * sizes + 1e-4 * abs(exact) + 1e-5
            self.assert_none(usable & ~close, ours, exact, f"the gradient by {name}")
        return np.count_nonzero(expected[:, usable])


# Lines at or next to a whole number, which an approximation would put on the wrong side. n counts from 1.
ON_THE_EDGE = [
    "lib.log2(2.0 ** n)", "lib.log2(n * 8192.0)", "lib.log10(10.0 ** (n % 11))", "10.0 ** (n % 11)", "3.0 ** (n % 16)",
    "lib.exp2(n - 9.0)", "lib.sqrt(n * n * 49.0)", "(n * n * 1.0) ** 1.5", "(n * n * n * n * 1.0) ** 0.25",
    "n * 49.0 / 49", "n * 41.0 / (n * 1.0)", "41 / (n * 0.0 + 41) * n", "(n * 0.5) // 0.1", "(n * 0.5) % 0.1 * 10",
    "(n * 1e30) % 7", "lib.fmod(n * -9e36, 7.7) * 1e4", "lib.log(2.0 ** n) / lib.log(n * 0.0 + 2)",
    "(n * 0.1 - n / 10) * 1e30", "lib.exp(n * 0.0) * n",
]  # fmt: skip


def check_edges(lib, run, dtype="f32", lines=ON_THE_EDGE):
    """Each line is rounded down and up. The kernel's weights have type `dtype`, which may allow cheaper maths."""

    def rounded(n):
        values = (eval(line, {"lib": lib, "n": n}) for line in lines)
        return [lib.clip(f(x), -1e7, 1e7) for x in values for f in (lib.floor, lib.ceil)]

    def mod(s, b, h, i, j):
        score = s
        for number, x in enumerate(rounded(i + 1)):
            score = lib.where(h == number, x, score)
        return score - table[h, i]

    expected = lib.asarray(lib.stack(rounded(lib.arange(1, ROWS + 1))), dtype=lib.float32)
    table = attncc.capture(expected)
    g, shapes = attncc.Graph(io_dtype=dtype), {"q": (1, len(expected), ROWS, 1), "k": (1, 1, 1, 1), "v": (1, 1, 1, 1)}
    g.output(g.sdpa(*(g.tensor(name, shape) for name, shape in shapes.items()), score_mod=mod).lse, "lse")
    errors = run(g, {name: np.zeros(shape, dtypes.NUMPY[dtype]) for name, shape in shapes.items()})["lse"][0]
    wrong = [(lines[number // 2], int(row) + 1) for number, row in np.argwhere(~(abs(errors) < 0.01))]
    assert not wrong, wrong
