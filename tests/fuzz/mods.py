"""Random mods, as source text.

They must be well conditioned, or f32 and f64 would disagree by right: only integers decide a branch, and a function of
the score is continuous. For a backward, so is its derivative.
"""

import numpy as np
from option_cases import Source, score_mod

# The shapes of tensors that a mod reads, each with the ways to index it. I stands for any integer. Every index is in
# range, and a negative one counts from the end.
FLOAT_READS = {
    (): ["()"],
    ("Hq",): ["h"],
    ("Sq",): ["i", "i - 1"],
    ("Skv",): ["j", "j", "-1 - j"],
    (37,): ["I % 74 - 37", "-3", "np.clip(j - i, -18, 18) + 18"],
    (3, 17): ["h % 3, I % 17", "b % 3, (i - j) % 17"],
    ("Sq", "Skv"): ["i, j", "i, j", "-1 - i, j"],
    ("B", "Hq", "Skv"): ["b, h, j"],
    ("B", 1, "Sq", "Skv"): ["b, 0, i, j"],
}
INTEGER_READS = {(): ["()"], ("B",): ["b"], ("Sq",): ["i"], ("Skv",): ["j"], (29,): ["I % 29"]}
SMOOTH = (
    "np.tanh(F)", "np.sin(F)", "np.cos(F)", "np.sqrt(1 + np.square(F))", "np.log1p(np.square(F))",
    "1 / (1 + np.square(F))", "np.exp(np.tanh(F))", "np.exp2(np.sin(F))", "(F + F)", "(F - F)", "np.tanh(F) * F",
    "0.5 * F", "np.where(C, F, F)",
)  # fmt: skip
KINKED = ("abs(F)", "np.minimum(F, F)", "np.maximum(F, -0.5)", "np.clip(F, -1, 2)", "np.logaddexp(F, F)")
SCORES = (
    "s + F", "s + F", "s - 0.02 * abs(i - j) * (h % 3) + F", "s * (1 + 0.5 * np.tanh(F))", "4 * np.tanh((s + F) / 4)",
    "np.where(C, s + F, -np.inf)", "np.where(C, s, F)", "-1.5 * s", "30 * np.tanh(s / 30)", "s + 0.05 * (j - i)",
    "np.where(j < i, s + np.log(i - j) * np.tanh(F), s)", "0.8 * np.tanh((s + F) / 0.8)",
)  # fmt: skip
INTEGERS = (
    "(I + I)", "(I - I)", "(I + N)", "(I - N)", "I * K", "(I // K)", "(I % K)", "(I // N * N)", "abs(I)", "(-I)",
    "np.minimum(I, I)", "np.maximum(I, N)", "(I & N)", "(I ^ I)", "(I | N)", "(I >> 2)", "(I << 1)",
    "np.where(C, I, I)", "(I * 2**31 // 2**30)", "(I * 1000003 * 8191 % 251)", "(I // (h % 3 + 1))",
    "((I).astype(np.int32) * 1103515245 >> 24).astype(np.int64)", "((I).astype(np.uint8) * 7 + 200).astype(np.int64)",
)  # fmt: skip
CONDITIONS = (
    "(j <= I)", "(j > I)", "(I < I)", "(I >= I)", "(I != I)", "(I % N != 1)", "(I // N == I // N)", "(j <= i)",
    "(abs(i - j) < N)", "(j < N)", "(j >= N)", "(i // 64 == j // 64)", "((i // 128 + j // 128) % 2 == 0)", "(D)",
    "(C & C)", "(C & C)", "(C | C)", "(C | C)", "(C ^ C)", "(~C)",
)  # fmt: skip


class Mods:
    """`reads` has the shape of each tensor that the mods so far read. Floats are numbered in order of first use."""

    def __init__(self, smooth):
        self.functions, self.reads = SMOOTH if smooth else SMOOTH + KINKED, {}

    def score(self, dice):
        self.dice, self.may_read = dice, dice.chance(0.5)
        return score_mod(self.expand(dice.pick(*SCORES), dice.between(1, 3)))

    def mask(self, dice, may_read=True):
        """One that keeps some keys and hides some, at least while all that it reads is 0."""
        self.dice, self.may_read, before = dice, may_read and dice.chance(0.4), self.reads
        while True:
            self.reads = dict(before)
            mod = Source("b, h, i, j", self.expand("C", dice.between(1, 4)))
            zeros = {name: Zeros() for name in self.reads}
            kept = np.mean(mod.reading(zeros)(*np.ogrid[:2, :2, :300:7, :300]))
            if kept > 0.05 and (kept < 0.95 or "document" in mod.body):
                return mod

    def expand(self, template, depth):
        """Each capital letter becomes a float, an integer, a condition, a number, a divisor or a test of documents."""
        kinds = {"F": self.real, "I": self.integer, "C": self.condition, "N": self.number, "K": self.divisor}
        kinds["D"] = self.documents
        return "".join(kinds[x](depth - 1) if x in kinds else x for x in template)

    def real(self, depth):
        if depth > 0 and self.dice.chance(0.8):
            return self.expand(self.dice.pick(*self.functions), depth)
        if self.may_read and self.dice.chance(0.6):
            return self.read("capture", FLOAT_READS, depth)
        return self.expand(self.dice.pick("s", "s", "s", "(I % 7 * 0.25)", "(I % 5 / 4)", "(C * 0.75)"), depth)

    def integer(self, depth):
        if depth > 0 and self.dice.chance(0.7):
            return self.expand(self.dice.pick(*INTEGERS), depth)
        if self.may_read and self.dice.chance(0.25):
            return self.read("table", INTEGER_READS, depth)
        return self.dice.pick("i", "i", "i", "j", "j", "(i - j)", "(j - i)", "(i + h)", "(j - b)", "h")

    def condition(self, depth):
        return self.expand(self.dice.pick(*(x for x in CONDITIONS if depth > 0 or "C" not in x)), depth)

    def number(self, depth):
        return str(self.dice.pick(2, 3, 4, 7, 16, 31, 40, 64, 100, 128, 200))

    def divisor(self, depth):
        return str(self.dice.pick(2, 3, 4, 5, 16, -1, -3, -4))

    def documents(self, depth):
        if not self.may_read:
            return "i // 50 == j // 50"
        self.reads["document"] = ("tokens",)
        return f"document[i] {self.dice.pick('==', '==', '>=')} document[j]"

    def read(self, kind, forms, depth):
        known = [name for name in self.reads if name.startswith(kind)]
        if len(known) == 2 or (known and self.dice.chance(0.3)):
            name = self.dice.pick(*known)
        else:
            self.reads[name := f"{kind}{len(known)}"] = self.dice.pick(*forms)
        return f"{name}[{self.expand(self.dice.pick(*forms[self.reads[name]]), depth)}]"


class Zeros:
    def __getitem__(self, index):
        return np.int64(0)
