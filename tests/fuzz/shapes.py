"""The form and the sizes of a case's q, k and v.

Compiles are the cost, so a seed fixes all that a kernel depends on, and a case's number varies the rest.
"""

import math
from dataclasses import dataclass

import numpy as np
from option_cases import Case

from attncc.core.dtypes import NARROW_CACHES, WIDE_QUERIES
from attncc.passes.target import FEW_QUERIES, SHORT_KEYS

from .dice import Dice, poison

TYPES = ("f32", "f32", "f16", "f16", "bf16", "bf16", "f8e4m3", "f8e5m2", "f64")
SMALL_HEADS = ((5, 3), (1, 1), (16, 16), (32, 24), (32, 48), (40, 40), (64, 64), (64, 64))
HEADS = (*SMALL_HEADS, (72, 72), (80, 80), (96, 24), (128, 128), (128, 128), (64, 160), (192, 128), (256, 256))
HEADS += ((320, 320), (576, 512), (16, 520), (160, 16))
FORMS = ("lengths", "pages", "gaps", "narrow_caches")  # of storage, which `without` may name
# Lengths within which every target keeps to one binary. The last of each has no upper limit but our own.
QUERY_CLASSES = ((1, 16), (17, FEW_QUERIES), *[(FEW_QUERIES + 1, 700)] * 4)
KEY_CLASSES = ((1, 256), (1, 256), (257, SHORT_KEYS), (SHORT_KEYS + 1, 1024), (1025, 1500))


@dataclass(frozen=True)
class Scope:
    """What is drawn from. `small` suits the simulator; `without` names steps to leave out, to shrink a failure."""

    target: str = "cpu"
    small: bool = False
    direction: str | None = None
    types: tuple = ()
    heads: tuple = ()
    without: tuple = ()
    keys_over: int = 0
    torch: bool = False  # calls of the public PyTorch functions, in place of graphs

    def command(self, simulated, seed, number):
        """That runs one case again."""
        words = ["scripts/fuzz", self.target, *["--simulate" if simulated else "--small"] * self.small]
        words += ["--torch"] * self.torch
        words += [f"--direction {self.direction}"] * bool(self.direction)
        words += [f"--keys-over {self.keys_over}"] * bool(self.keys_over)
        lists = {"types": self.types, "heads": self.heads, "without": self.without}
        words += [f"--{name} {','.join(map(str, x))}" for name, x in lists.items() if x]
        return " ".join([*words, f"--seeds {seed} --cases {number} --show"])


class Shapes:
    """`fixed` rolls alike for all cases of a seed, and `varied` anew for each."""

    def __init__(self, scope, seed, number):
        self.scope, self.keys, self.case, self.tags = scope, (seed, number), Case(), set()
        fixed, on_cpu = Dice(seed, "form"), scope.target == "cpu"
        self.backward = (fixed.chance(0.4), scope.direction == "backward")[scope.direction is not None]
        self.interface = fixed.pick("symbolic", "symbolic", "symbolic", "static", "symbolic" if scope.small else "call")
        self.richness = fixed.pick(0.15, 0.5, 1, 1)  # a kernel with few options may take a path of its own
        types = [x for x in TYPES if (on_cpu or x != "f64") and not (self.backward and x.startswith("f8"))]
        self.dtype = fixed.pick(*scope.types or types)
        heads = (*SMALL_HEADS, (128, 128)) if scope.small else HEADS
        self.head_sizes = fixed.pick(*[(n, n) for n in scope.heads] or heads)
        self.grouping = fixed.pick("none", "none", "both", "both", "apart")
        keys = [span for span in KEY_CLASSES + KEY_CLASSES[:1] * 3 * scope.small if span[1] > scope.keys_over]
        self.classes = fixed.pick(*QUERY_CLASSES), fixed.pick(*keys)
        self.variable = fixed.chance(0.2 + 0.4 * self.richness) and "lengths" not in scope.without
        page, paged = fixed.pick(1, 3, 8, 16, 16, 24, 64, 256), fixed.pick("kv", "kv", "kv", "k", "v")
        self.page, self.paged = (page, paged) if fixed.chance(0.25) and "pages" not in scope.without else (0, "")
        self.packed = [fixed.chance(0.4) and self.variable, fixed.chance(0.5) and self.variable and not self.page]
        is_plain = self.classes[0][0] > FEW_QUERIES and not self.page and not self.variable
        self.square = fixed.chance(0.25) and is_plain and (self.classes[1][0] == 1 or not scope.small)
        self.enter("serving")
        self.served = self.fixed.chance(0.3) and not self.backward and {"lengths", "pages"}.isdisjoint(scope.without)
        if self.served:  # the dice above seldom agree on packed queries over a long, paged cache
            self.variable, self.square, self.packed = True, False, [self.fixed.chance(0.8), False]
            self.page, self.paged = page, "kv"
            self.classes = self.classes[0], self.fixed.pick(*[span for span in keys if span[0] > SHORT_KEYS])
        self.enter("narrow caches")
        is_narrow = self.fixed.chance(0.2) and self.dtype in WIDE_QUERIES and "narrow_caches" not in scope.without
        k = self.fixed.pick(*NARROW_CACHES)
        cache = self.fixed.pick((k, k), (k, k), (k, self.dtype), (self.dtype, k), (k, self.fixed.pick(*NARROW_CACHES)))
        self.types = dict(zip("qkv", (self.dtype, *(cache if is_narrow else [self.dtype] * 2)), strict=True))
        self.enter("gaps")
        self.has_gaps = [self.fixed.chance(0.35) and packed and "gaps" not in scope.without for packed in self.packed]
        self.enter("sizes")
        self.draw_sizes(number)
        self.enter("storage")
        self.store()

    def enter(self, step):
        """Each step has dice of its own, so that leaving one out changes no other."""
        self.fixed, self.varied = (Dice(*self.keys[:n], step, n) for n in (1, 2))
        self.sized = self.fixed if self.interface == "static" else self.varied

    def draw_room(self, above):
        """The sizes of the queries' and the keys' storage, at most that far above the least of their classes."""
        dice = self.sized
        room = [dice.length(n, min(most, n + above)) if dice.chance(0.85) else n for n, most in self.classes]
        return [max(room[1], self.classes[0][0])] * 2 if self.square else room

    def draw_sizes(self, number):
        dice, small = self.sized, self.scope.small
        batch, groups, room = dice.pick(1, 2, 2, 3, 5), dice.pick(1, 1, 2, 3), self.draw_room(140 if small else 700)
        both, apart = dice.pick(2, 3, 4, 7, 8, 16), dice.pick((1, 2), (2, 1), *((2, 3), (4, 1)) * (not small))
        ratios = {"none": (1, 1), "both": (both, both), "apart": apart}[self.grouping]
        ratio, head = math.lcm(*ratios), max(self.head_sizes)
        special = None if small or self.interface == "static" else number % 10
        if special == 7 and self.classes[0][0] == self.classes[1][0] == 1 and head <= 64 and self.page <= 3:
            self.tags.add("over 65,535 programs")
            room, ratios = [dice.between(1, 2), dice.between(1, 3)], (1, 1) if self.grouping == "none" else (2, 2)
            batch, groups = (2, 33000) if self.variable or dice.chance(0.5) else (66000, 1)
        elif special == 6 and self.served and head <= 64:
            self.tags.add("over 64 sequences")  # a planner's tile; on the CPU, over 128 give each planner a run
            batch, groups, room = dice.pick(65, 130), 1, self.draw_room(30)
            ratios = (min(ratios[0], 3),) * 2 if self.grouping == "both" else ratios
        elif special == 3 and self.scope.target.startswith("cuda"):
            room = self.draw_room(200)
            scores, elements = room[0] * room[1] * ratio, (room[0] * ratio + max(room[1], self.page)) * head
            units, batch = min(16_000_000 // scores, 16_000_000 // elements, 2500), dice.pick(3, 7, 12)
            groups = max(units // batch, 1)
            if batch * groups * ratio * -(-room[self.backward] // 128) > 2 * 132:  # an H100 has 132 multiprocessors
                self.tags.add("several tiles a block")
        else:
            budget = 14 if small else 200  # tiles of 64 x 64 scores
            while batch * groups * math.lcm(*ratios) * math.prod(-(-n // 64) for n in room) > budget:
                if batch * groups > 2:
                    batch, groups = (batch - 1, groups) if batch > groups else (batch, groups - 1)
                elif ratios[0] == ratios[1] > 2:
                    ratios = (ratios[0] - 1,) * 2
                elif room[0] > self.classes[0][0] + 70 and not self.square:
                    room[0] = dice.length(self.classes[0][0], room[0] - 1)
                elif batch * groups > 1 and (small or self.square):
                    batch = groups = 1
                else:
                    break
            batch = max(batch, (3 - small) * self.served)  # of mixed lengths, which leave most of those tiles unused
        if self.page:
            room[1] = min(-(-room[1] // self.page), self.classes[1][1] // self.page) * self.page
        for side, (least, greatest) in enumerate(self.classes):
            if self.packed[side] and greatest < (QUERY_CLASSES, KEY_CLASSES)[side][-1][1]:  # all tokens set the class
                room[side] = max(min(room[side], greatest // batch), 1)
            elif least == 1 and special is not None and not (self.page or self.variable or self.square):
                room[side] *= not dice.chance(0.03)
        heads = groups * math.lcm(*ratios)
        self.batch, self.room, self.heads = batch, room, (heads, heads // ratios[0], heads // ratios[1])
        self.lengths = [
            np.array([self.length(n) for _ in range(batch)] if self.variable else [n] * batch) for n in room
        ]
        if "over 64 sequences" in self.tags:  # mostly decodes of short requests
            for lengths, short, n in zip(self.lengths, (1, 40), room, strict=True):
                np.minimum(lengths, self.varied.rng.choice([short] * 9 + [n], batch), out=lengths)
        for lengths, n in zip(self.lengths, room, strict=True) if self.varied.chance(0.9) else ():
            lengths[0] = max(lengths[0], (n + 1) // 2)
        self.sizes = {"B": batch, "Hq": heads, "Sq": room[0], "Skv": room[1]}

    def length(self, room):
        return self.varied.pick(room, room, 0, 1, *(self.varied.length(1, room) for _ in range(5)))

    def add(self, name, array, *symbols):
        symbols = tuple("Sq" if self.square and x == "Skv" else x for x in symbols)
        self.case.add(name, array, None if self.interface == "static" else symbols)

    def integers(self, values):
        return np.array(values, self.fixed.pick(np.int32, np.int64))

    def values(self, name, side, heads, size):
        x = self.varied.normal((self.batch, heads, self.room[side], size), self.types[name])
        if name == "k" and x.dtype != np.int8 and self.varied.chance(0.3):  # the maximum then moves far, early or late
            gains = np.linspace(0.25, 4, self.room[1], dtype=np.float32)[:: self.varied.pick(1, 1, -1), None]
            x = (x * gains).astype(x.dtype)
        for b, length in enumerate(self.lengths[side]) if self.variable else ():
            x[b, :, length:] = poison(x)
        return np.broadcast_to(x[:, :1], x.shape) if self.sized.chance(0.04) else x

    def store(self):
        symbols = {"none": ("Hq",) * 3, "both": ("Hq", "Hk", "Hk"), "apart": ("Hq", "Hk", "Hv")}[self.grouping]
        sizes, spare = (self.head_sizes[0], *self.head_sizes), [self.sized.pick(0, 0, 5) for _ in range(2)]
        self.offsets = [np.cumsum([0, *self.draw_rooms(side)]) for side in (0, 1)]
        for name, side, heads, symbol, size in zip("qkv", (0, 1, 1), self.heads, symbols, sizes, strict=True):
            x, lengths = self.values(name, side, heads, size), self.lengths[side]
            if name in self.paged:
                self.store_pages(name, x, symbol)
            elif self.packed[side]:
                used = self.batch * self.room[side] if self.interface == "static" else self.offsets[side][-1]
                tokens = max(used, np.clip(used + spare[side], *self.classes[side]))
                rows = np.full((tokens, heads, size), poison(x), x.dtype)
                for b, (start, n) in enumerate(zip(self.offsets[side], lengths, strict=False)):
                    rows[start : start + n] = x[b, :, :n].swapaxes(0, 1)
                self.add(name, rows, f"tokens{side}", symbol, size)
            else:
                self.add(name, x, "B", symbol, ("Sq", "Skv")[side], size)
        for n, side in enumerate(("q", "kv")) if self.variable else ():
            ones = self.fixed.pick((), (), (1, 1, 1))
            if has_offsets := self.packed[n] or self.fixed.chance(0.4):
                self.add(f"cu_seq_len_{side}", self.integers(self.offsets[n]).reshape(-1, *ones), "N", *ones)
            if self.has_gaps[n] or not has_offsets:
                self.add(f"seq_len_{side}", self.integers(self.lengths[n]).reshape(-1, *ones), "B", *ones)

    def draw_rooms(self, side):
        """Each sequence's length, and the gap after it."""
        lengths, room = self.lengths[side], self.room[side]
        return (
            [self.varied.pick(n, room, self.varied.between(n, room)) for n in lengths]
            if self.has_gaps[side]
            else lengths
        )

    def store_pages(self, name, x, heads):
        """In a shuffled pool. Sequences may share their first pages, and entries past a length hold garbage."""
        count, lengths, rng = self.room[1] // self.page, self.lengths[1], self.varied.rng
        table = rng.permutation(self.batch * count + 2)[2:].reshape(self.batch, count)
        pool = np.full((self.batch * count + 2, x.shape[1], self.page, x.shape[3]), poison(x), x.dtype)
        pool[table] = x.reshape(self.batch, x.shape[1], count, self.page, -1).swapaxes(1, 2)
        shared = self.varied.between(0, lengths[0] // self.page) * self.varied.chance(0.3)
        table[-1, :shared] = table[0, :shared]
        garbage = rng.choice([-1, 2**31 - 1, -(2**31), len(pool)], table.shape)
        table = self.integers(np.where(np.arange(count) * self.page >= lengths[:, None], garbage, table))
        self.add(name, pool, f"pool_{name}", heads, "page" if self.fixed.chance(0.3) else self.page, x.shape[3])
        if self.fixed.chance(0.7):
            self.add(f"page_table_{name}", table, "B", "pages")
        else:
            self.add(f"page_table_{name}", table[:, None, :, None], "B", 1, "pages", 1)
