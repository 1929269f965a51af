"""Random mods as PyTorch's users write them: a few terms joined, over numbers and tensors from a closure.

A seed fixes the source and its literals. The closure's numbers change with each case, and need no new kernel.
"""

import re
from functools import lru_cache

import torch

# What each name in braces may be. The seed makes it a literal or a variable of the closure.
NUMBERS = {
    "width": (7, 16, 24, 32, 33, 48, 64, 64, 100, 128),
    "height": (2, 3, 4, 8),
    "radius": (1, 2, 3, 6, 6, 9),
    "reach": (0, 2, 5, 12),
    "window": (17, 64, 100, 128, 255, 300),
    "step": (2, 3, 4, 7),
    "shift": (-70, -1, 0, 5, 64, 200),
    "cap": (2.0, 5.0, 30.0),
    "gain": (0.5, 1.5, -0.75),
    "slope": (0.004, 0.02, 0.05),
}
# LLVM joins comparisons with one literal into chains of min and max, which ptxas has miscompiled.
_IN_CLOSURE = {"width": 0.85, "radius": 0.2}
ROW, COLUMN = "abs(i // {width} - j // {width})", "abs(i % {width} - j % {width})"
NEIGHBOURHOODS = (
    f"({ROW} <= {{radius}}) & ({COLUMN} <= {{radius}})",
    f"({ROW} <= {{radius}}) & ({COLUMN} <= {{radius}})",
    f"({COLUMN} < {{radius}}) & ({ROW} < {{radius}})",
    f"({ROW} <= {{radius}}) & ({COLUMN} <= {{reach}})",
    f"({ROW} <= {{reach}}) | ({COLUMN} <= {{reach}})",
    f"~(({ROW} > {{radius}}) | ({COLUMN} > {{radius}}))",
    f"torch.maximum({ROW}, {COLUMN}) <= {{radius}}",
    f"{ROW} + {COLUMN} <= {{radius}}",
    f"(abs(i // {{width}} // {{height}} - j // {{width}} // {{height}}) <= {{radius}}) & ({COLUMN} <= {{radius}})"
    " & (abs(i // {width} % {height} - j // {width} % {height}) <= {radius})",
    f"({ROW} <= {{radius}}) & (((i % {{width}}).clamp({{radius}}, {{width}}) - j % {{width}}).abs() <= {{radius}})",
)
TERMS = (
    "j <= i", "j <= i + {shift}", "abs(i - j) <= {window}", "abs(i + {shift} - j) < {window}", "i - j < {window}",
    "j < {window}", "(i - j) % {step} == 0", "i // {window} == j // {window}", "j // {width} <= i // {width}",
    "(i + {shift}) // {window} == (j + {shift}) // {window}", "(j // {width} + h) % {step} != 0", "j < prefix[b]",
    "document[i] == document[j]", "torch.minimum(i, j) < {window}", "-j >= -i - {window}", f"{ROW} <= {{radius}}",
    f"{COLUMN} <= {{radius}}",
)  # fmt: skip
JOINS = ("A", "A", "A", "(A) & (B)", "(A) & (B)", "(A) | (B)", "((A) | (B)) & (C)", "(A) & (B) | (C)", "(A) & ~(B)")
SCORES = (
    "s", "s * {gain}", "{cap} * torch.tanh(s / {cap})", "s - {slope} * (h + 1) * abs(i - j)",
    f"s - {{slope}} * ({ROW} + {COLUMN})", "torch.where(A, s, -torch.inf)", "torch.where(A, s, s * {gain} - 1)",
    "s + torch.sin(s * {gain}) * {slope}",
)  # fmt: skip
# What a score mod adds from `table`, which is learned and has 33 columns.
LEARNED = (
    "table[h, (j - i).clamp(-16, 16) + 16]", "table[h, (i - j) % 33]", "table[0, j // {width} % 33]",
    f"table[h, ({ROW} + {COLUMN}).clamp(max=32)]", "table[h, i % 33]",
)  # fmt: skip


@lru_cache(maxsize=64)
def _factory(source):
    return eval(source, {"torch": torch})


class Closures:
    """`variables` are what the mods close over. The caller adds the tensors `prefix`, `document` and `table`."""

    def __init__(self, fixed, varied):
        self.dice, self.spellings, self.variables = fixed, {}, {}
        for name, choices in NUMBERS.items():
            literal, is_variable = fixed.pick(*choices), fixed.chance(_IN_CLOSURE.get(name, 0.4))
            self.spellings[name] = name if is_variable else f"({literal})"
            self.variables |= {name: varied.pick(*choices)} if is_variable else {}

    def condition(self):
        def term(letter):
            return self.dice.pick(*NEIGHBOURHOODS if letter[0] == "A" and self.dice.chance(0.6) else TERMS)

        return re.sub(r"\b[ABC]\b", term, self.dice.pick(*JOINS)).format(**self.spellings)

    def score(self):
        return re.sub(r"\bA\b", lambda _: self.condition(), self.dice.pick(*SCORES)).format(**self.spellings)

    def learned(self):
        return self.dice.pick(*LEARNED).format(**self.spellings)

    def function(self, parameters, body, **replaced):
        variables = self.variables | replaced
        return _factory(f"lambda {', '.join(variables)}: lambda {parameters}: {body}")(**variables)
