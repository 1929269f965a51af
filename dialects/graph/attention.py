"""The base of every attention op: q, k and v, how their sequences are stored, and the results.

storage   q, k or v                             needs
padded    [batch, heads, seq, dim]              nothing; lengths say how much of each sequence is real
packed    [tokens, heads, dim]                  cu_seq_len of its side (varlen); with lengths too, there may be gaps
paged     [n_pages, heads, page_size, dim]      its page table (k and v only: a paged KV cache)

k and v may have fewer heads than q (GQA, MQA), and v another head size (MLA). Under a q of 16 or 32 bits, each
may be a narrow cache, of fp8 or int8.
"""

from __future__ import annotations

from attncc.core.dtypes import NARROW_CACHES, WIDE_QUERIES
from attncc.core.options import LENGTHS, OPTIONS, PAGE_TABLES
from attncc.core.variant import MAX_DIM
from attncc.dialects.core.op import Attr, Operand, Operands
from attncc.dialects.core.types import FLOAT_BITS, dtype_name
from attncc.dialects.core.values import Val

from .tensors import Dim, NodeOp, TensorOp, graph_tensor_type, shape_of

MAX_HEAD_SIZE = 1024
OUTPUTS = ("o", "lse", "max", "sum_exp", "rng_dump", "amax_s", "amax_o")


def batch_of_offsets(count: Dim) -> Dim:
    """The batch size that `count` offsets give. A symbol gives a derived one, which the runtime computes."""
    return count - 1 if isinstance(count, int) else f"{count} - 1"


def paged_length(pages: Dim, page_size: Dim) -> Dim:
    """The key count that one row of a page table covers. Symbols give a derived one, which the runtime computes."""
    return pages * page_size if isinstance(pages, int) and isinstance(page_size, int) else f"{pages} * {page_size}"


def may_equal(a: Dim, b: Dim) -> bool:
    """Whether two sizes can be equal. The runtime compares those that are symbolic."""
    return a == b or isinstance(a, str) or isinstance(b, str)


def index_shape_rule(name: str, shape: tuple[Dim, ...]) -> str:
    """What the shape of a lengths tensor or page table must be and is not, or "" if it is allowed."""
    if name in PAGE_TABLES:
        return "" if len(shape) == 2 or (len(shape), *shape[1::2]) == (4, 1, 1) else "[B, pages] or [B, 1, pages, 1]"
    size = "B + 1" if name.startswith("cu") else "B"
    fits = len(shape) > 0 and shape[1:] in ((), (1, 1, 1)) and (size == "B" or shape[0] != 0)
    return "" if fits else f"[{size}] or [{size}, 1, 1, 1]"


def is_narrow_cache(element: str, q: str) -> bool:
    """Whether a k or v of `element` is one that is widened to the type of q as it loads."""
    return dtype_name(element) in NARROW_CACHES and dtype_name(q) in WIDE_QUERIES


def element_of_output(output: str, inputs: str) -> str:
    """An output's element type, given that of q. `o` may have any other float type too."""
    if output == "o":
        return inputs
    return "f64" if inputs == "f64" and output in ("lse", "max", "sum_exp") else "f32"


class AttentionOp(NodeOp):
    """An option that is a tensor is an extra operand, named by `inputs`. A side without lengths is full."""

    q, k, v = Operand(), Operand(), Operand()
    extras = Operands()
    inputs = Attr[tuple[str, ...]](tuple, (), items=(str,))
    name = Attr[str](str, "")
    compute_dtype = Attr[str](str, "f32")
    mma_dtype = Attr[str | None](str, None)
    implementation = Attr[str](str, "auto")
    deterministic = Attr[bool](bool, False)

    @property
    def tensors(self) -> dict[str, Val]:
        """The options that are tensors."""
        return dict(zip(self.inputs, self.extras, strict=True))

    @property
    def accumulator(self) -> str:
        """The type that scores, mods and sums are computed in."""
        return "f64" if "f64" in (self.q.element, self.compute_dtype) else "f32"

    def is_narrow(self, cache: Val) -> bool:
        return is_narrow_cache(cache.element, self.q.element)

    @property
    def has_lengths(self) -> bool:
        return any(name in LENGTHS for name in self.inputs)

    @property
    def score_shape(self) -> tuple[Dim, ...]:
        """(B, Hq, Sq, Skv). A packed side counts all its tokens."""
        return score_shape(self.stored_shapes)

    def shape_of_output(self, output: str) -> tuple[Dim, ...]:
        if output.startswith("amax") and output in self.outputs:
            return (1,) * len(self.results[self.outputs.index(output)].shape)
        if output == "o":  # by q alone, so that a chain of nodes is walked once
            return *shape_of(self.q)[:-1], self.v.shape[-1]
        return output_shapes(self.stored_shapes)[output]

    @property
    def stored_shapes(self) -> dict[str, tuple[Dim, ...]]:
        """The shapes of q, k and v, and of the lengths and page tables that say how they are stored."""
        stored = {name: x for name, x in self.tensors.items() if name in LENGTHS + PAGE_TABLES}
        return {name: shape_of(x) for name, x in ({"q": self.q, "k": self.k, "v": self.v} | stored).items()}

    def verify(self) -> None:
        self.verify_inputs()
        for name, option in OPTIONS.items():
            if option.attribute is str and option.choices and (x := getattr(self, name, None)) is not None:
                self.require(x in option.choices, f"{name} is {x!r}; it must be one of {', '.join(option.choices)}")
        for name in ("cu_seq_len_q", "cu_seq_len_kv") if self.implementation == "composite" else ():
            self.require(name not in self.inputs, f"implementation 'composite' does not take {name}; use 'auto'")
        self.require(len(set(self.outputs)) == len(self.outputs) == len(self.results), "outputs must name each result")
        self.verify_outputs()

    def verify_outputs(self) -> None:
        for output, result in zip(self.outputs, self.results, strict=True):
            self.require(output in OUTPUTS, f"has the output {output!r}; it gives {', '.join(OUTPUTS)}")
            free = output == "o" and result.element in FLOAT_BITS
            element = result.element if free else element_of_output(output, self.q.element)
            expected = graph_tensor_type(self.shape_of_output(output), element)
            self.require(result.type == expected, f"{output} has type {result.type}; it must be {expected}")

    def verify_inputs(self) -> None:
        """Verifies everything that the results' shapes are inferred from."""
        self.require(len(self.inputs) == len(self.extras), "inputs must name each operand after q, k and v")
        for name in self.inputs:
            once = self.inputs.count(name) == 1 and name not in self.operation.attributes
            self.require(once, f"{name} is given twice; it must be one operand or one attribute")
        main = {"q": self.q, "k": self.k, "v": self.v}
        for name, x in (*main.items(), *self.tensors.items()):
            self.require_earlier(name, x)
            is_input = TensorOp.match(x.owner) is not None  # the runtime checks the values of these before a launch
            self.require(is_input or name not in LENGTHS + PAGE_TABLES, f"{name} must be one of the graph's inputs")
        for name, x in main.items():
            forms = "[batch, heads, seq, dim], or packed as [tokens, heads, dim]"
            self.require(len(x.shape) in (3, 4), f"{name} has shape {shape_of(x)}; it must be {forms}")
            self._verify_element(name, dtype_name(x.element))
            size = shape_of(x)[-1]
            fits = isinstance(size, int) and 1 <= size <= MAX_HEAD_SIZE
            self.require(fits, f"{name} has head size {size!r}; it must be a number from 1 to {MAX_HEAD_SIZE}")
        shapes = self.stored_shapes
        q, k, v = shapes["q"], shapes["k"], shapes["v"]
        self.require(q[-1] == k[-1], f"k has head size {k[-1]}; it must match q's, {q[-1]}")
        self._verify_storage(shapes)
        self._verify_sizes(shapes)
        for name, heads in (("k", k[1]), ("v", v[1])):
            if isinstance(heads, int) and isinstance(q[1], int):
                self.require(heads > 0 and q[1] % heads == 0, f"{name} has {heads} heads; that must divide q's {q[1]}")

    def _verify_element(self, name: str, dtype: str) -> None:
        q = dtype_name(self.q.element)
        self.require(self.q.is_float, f"q has type {q}; it must be a float type")
        narrow = NARROW_CACHES if q in WIDE_QUERIES else ()
        others = f", or be one of {', '.join(narrow)}" if narrow else ""
        self.require(dtype in (q, *narrow), f"{name} has type {dtype}; it must match q, {q}{others}")

    def _verify_storage(self, shapes: dict[str, tuple[Dim, ...]]) -> None:
        for side, name in (("q", "q"), ("kv", "k"), ("kv", "v")):
            lengths, offsets = f"seq_len_{side}", f"cu_seq_len_{side}"
            has_gaps = {lengths, offsets} <= shapes.keys()
            only_packed = f"{lengths} and {offsets} are both given; give one, unless {name} is packed"
            self.require(not has_gaps or len(shapes[name]) == 3, only_packed)
            forms = f"[batch, heads, seq, dim], or [tokens, heads, dim] with {offsets}"
            fits = len(shapes[name]) == 4 or offsets in shapes
            self.require(fits, f"{name} has shape {shapes[name]}; it must be {forms}")
        k, v = shapes["k"], shapes["v"]
        self.require(len(k) == len(v), f"k has shape {k} and v has shape {v}; both must be packed, or neither")
        for name, x in self.tensors.items():
            if name in shapes:
                dtype, rule = dtype_name(x.element), index_shape_rule(name, shapes[name])
                self.require(dtype in OPTIONS[name].elements, f"{name} has type {dtype}; it must be i32 or i64")
                self.require(not TensorOp.defining(x).by_value, f"{name} is passed by value; it must be in memory")
                self.require(not rule, f"{name} has shape {shapes[name]}; it must be {rule}")
                if name in PAGE_TABLES:
                    pool = f"with {name} it must be [n_pages, heads, page_size, dim]"
                    self.require(len(k) == 4, f"{name[-1]} has shape {shapes[name[-1]]}; {pool}")

    def _verify_sizes(self, shapes: dict[str, tuple[Dim, ...]]) -> None:
        batch, _, _, keys = score_shape(shapes)
        batches = _batch_sizes(shapes)
        shown = ", ".join(f"{size} in {name}" for name, size in batches.items())
        self.require(len(set(batches.values())) <= 1, f"the batch sizes are {shown}; they must match")
        for name in ("cu_seq_len_q", "cu_seq_len_kv"):
            if name in shapes:
                fits = may_equal(batch_of_offsets(shapes[name][0]), batch)
                self.require(
                    fits, f"{name} has shape {shapes[name]}; it must have one more entry than the {batch} of B"
                )
        k, v = _key_count(shapes, "k"), _key_count(shapes, "v")
        paged = any(table in shapes for table in PAGE_TABLES)
        how = " (pages * page_size, where there is a page table)" * paged
        self.require(may_equal(k, v) if paged else k == v, f"v has length {v}; it must match k's, {k}{how}")
        fits = isinstance(keys, str) or keys <= MAX_DIM
        self.require(fits, f"the page table reaches {keys} keys; pages * page_size may be up to {MAX_DIM}")


def _batch_sizes(shapes: dict[str, tuple[Dim, ...]]) -> dict[str, Dim]:
    """The batch size of each tensor that has a batch axis."""
    padded = [name for name in "qkv" if len(shapes[name]) == 4 and f"page_table_{name}" not in shapes]
    return {name: shapes[name][0] for name in (*padded, "seq_len_q", "seq_len_kv", *PAGE_TABLES) if name in shapes}


def _key_count(shapes: dict[str, tuple[Dim, ...]], name: str) -> Dim:
    shape = shapes[name]
    if table := shapes.get(f"page_table_{name}"):
        return paged_length(table[1 if len(table) == 2 else 2], shape[2])
    return shape[2 if len(shape) == 4 else 0]


def score_shape(shapes: dict[str, tuple[Dim, ...]]) -> tuple[Dim, ...]:
    """(B, Hq, Sq, Skv) from `stored_shapes`. A size is a derived symbol only if no tensor has it as an axis."""
    q, batches = shapes["q"], list(_batch_sizes(shapes).values())
    batch = batches[0] if batches else batch_of_offsets(shapes["cu_seq_len_q"][0])
    keys = _key_count(shapes, "v" if "page_table_k" in shapes and "page_table_v" not in shapes else "k")
    return batch, q[1], q[2 if len(q) == 4 else 0], keys


def output_shapes(shapes: dict[str, tuple[Dim, ...]]) -> dict[str, tuple[Dim, ...]]:
    q = shapes["q"]
    rows = q[:3] if len(q) == 4 else (q[1], q[0])
    return dict(
        zip(OUTPUTS, [(*q[:-1], shapes["v"][-1]), rows, rows, rows, score_shape(shapes), (1,), (1,)], strict=True)
    )
