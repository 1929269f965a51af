"""`attn.append_kv`, and the rules for its tensors. The front end applies the same rules to a call's own sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from attncc.core.dtypes import FLOATS, FROM_MLIR
from attncc.dialects.core.op import Attr, Operands
from attncc.dialects.core.values import Val

from .attention import MAX_HEAD_SIZE
from .tensors import Dim, NodeOp, OutputOp, TensorOp, graph_tensor_type, shape_of

Shapes = Mapping[str, tuple[Dim, ...]]

CACHES, DESCALES = ("k_cache", "v_cache"), ("descale_k", "descale_v")
ROWS, TABLES = ("k", "v", "q"), ("rotary_cos", "rotary_sin")
PER_SEQUENCE = ("cache_seqlens", "cache_batch_idx", "cache_leftpad", "rotary_seqlens")
OFFSETS, PER_TOKEN = ("cu_seq_len_kv", "cu_seq_len_q"), ("slot_mapping", "positions")
INDICES = (*PER_SEQUENCE, *OFFSETS, *PER_TOKEN, "page_table")
INPUTS = (*ROWS, *TABLES, *INDICES, *DESCALES)

_NEEDS = (
    *(("v", "v_cache"), ("v_cache", "v"), ("descale_v", "v"), ("cu_seq_len_q", "q"), TABLES),
    *((name, "cache_seqlens") for name in (*PER_SEQUENCE, *OFFSETS, "page_table")),
    *((name, "rotary_cos") for name in ("rotary_sin", "q", "positions", "rotary_seqlens")),
)
_EXCLUDES = (
    ("slot_mapping", "cache_seqlens"),
    ("page_table", "cache_batch_idx"),
    ("positions", "rotary_seqlens"),
    ("positions", "cu_seq_len_q"),
)


def batch_of(shapes: Shapes) -> Dim:
    """Packed tokens that have slots count as one sequence."""
    return shapes["k"][0] if len(shapes["k"]) == 4 else shapes.get("cache_seqlens", (1,))[0]


def tokens_of(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """The axes of k, v or q that count tokens."""
    return shape[:3:2] if len(shape) == 4 else shape[:1]


def append_problem(shapes: Shapes, dtypes: Mapping[str, str]) -> str | None:
    """The first rule that these inputs and caches break. A descale may be absent from `shapes`, or have no axes."""
    for problems in (_combinations(dtypes), _types(dtypes), _shapes(shapes)):
        if problem := next(problems, None):
            return problem
    return None


def _combinations(given: Mapping[str, str]) -> Iterator[str]:
    yield from (f"{name} must be given" for name in ("k", "k_cache") if name not in given)
    if "cache_seqlens" not in given and "slot_mapping" not in given:
        yield "cache_seqlens or slot_mapping must say where in the cache the new keys go"
    yield from (f"{a} and {b} were both given; each excludes the other" for a, b in _EXCLUDES if {a, b} <= set(given))
    yield from (f"{a} was given without {b}, which it needs" for a, b in _NEEDS if a in given and b not in given)
    if "slot_mapping" in given and "rotary_cos" in given and "positions" not in given:
        yield "rotary_cos was given without positions; a slot does not say where its token is in its sequence"


def _types(dtypes: Mapping[str, str]) -> Iterator[str]:
    for name, dtype in dtypes.items():
        allowed = ("i32", "i64") if name in INDICES else (*FLOATS, "i8") if name in CACHES else FLOATS
        if dtype not in allowed:
            yield f"{name} has type {dtype}; it must be one of {', '.join(allowed)}"


def _shapes(shapes: Shapes) -> Iterator[str]:
    """Each rule may assume those before it."""

    def match(name: str, *sizes: Dim | None, any_size: str = "any") -> Iterator[str]:
        if (shape := shapes.get(name)) is not None:
            pairs = zip(shape, sizes, strict=False)
            if len(shape) != len(sizes) or any(size is not None and found != size for found, size in pairs):
                wanted = ", ".join(any_size if size is None else str(size) for size in sizes)
                yield f"{name} has shape {shape}; it must be [{wanted}]"

    for name in filter(shapes.__contains__, ROWS):
        if len(shape := shapes[name]) not in (3, 4):
            yield f"{name} has shape {shape}; it must be [batch, heads, seq, dim], or packed as [tokens, heads, dim]"
        heads, size = shape[1], shape[-1]
        if isinstance(heads, str) or isinstance(size, str) or heads < 1 or not 1 <= size <= MAX_HEAD_SIZE:
            yield f"{name} has shape {shape}; it must have at least one head, of a fixed size from 1 to {MAX_HEAD_SIZE}"
    k, q = shapes["k"], shapes.get("q", ())
    yield from match("cache_seqlens", k[0] if len(k) == 4 else None, any_size="batch")
    batch = batch_of(shapes)
    yield from match("v", *k[:-1], None, any_size="dim")
    yield from match("k_cache", None, k[1], None, k[-1])
    yield from match("v_cache", *shapes["k_cache"][:3], shapes.get("v", k)[-1])
    for name in PER_SEQUENCE:
        yield from match(name, batch)
    yield from match("page_table", batch, None, any_size="pages")
    for name in PER_TOKEN:
        yield from match(name, *tokens_of(k))
    if "positions" in shapes:
        yield from match("q", k[0], None, *k[2:], any_size="heads")
    else:
        yield from match("q", *((batch, None, None) if len(q) == 4 else (None, None)), k[-1])
    for name, rows, indexed in (("cu_seq_len_kv", "k", "slot_mapping"), ("cu_seq_len_q", "q", "positions")):
        packed = len(shapes.get(rows, ())) == 3
        if name in shapes and not packed:
            yield f"{name} was given, so {rows} must be packed as [tokens, heads, dim]; it has shape {shapes[rows]}"
        if packed and name not in shapes and indexed not in shapes:
            yield f"{rows} is packed, with shape {shapes[rows]}, so it needs {name} or {indexed}"
        yield from match(name, f"{batch} + 1" if isinstance(batch, str) else batch + 1)
    yield from match("rotary_cos", None, None)
    yield from match("rotary_sin", *shapes.get("rotary_cos", ()))
    if "rotary_cos" in shapes:
        pairs, most = shapes["rotary_cos"][1], int(k[-1]) // 2
        if isinstance(pairs, str) or not 1 <= pairs <= most:
            yield f"rotary_cos has {pairs} columns; it must have from 1 to {most}, half of k's head size"
    for name in DESCALES:
        if shapes.get(name):
            yield from match(name, batch, k[1])


class AppendKvOp(NodeOp):
    """Writes new rows of k and v into their caches, as `attncc.append_kv` defines it. `inputs` names the operands.

    The caches are results, of `cache_shape` and a head size. Each is an output of the graph, and every row that the
    op does not write keeps what the caller's array held. The results `q_rotated` and `seq_len_kv` follow if there is
    a q, and if there are `cache_seqlens`. Only `attncc.append_kv` builds this op: no saved graph holds it.
    """

    NAME = "attn.append_kv"
    given = Operands()
    inputs = Attr[tuple[str, ...]](tuple, items=(str,))
    cache_shape = Attr[tuple[Dim, ...]](tuple, items=(int, str))
    rotary_interleaved = Attr[bool](bool, False)
    q_advances = Attr[bool](bool, True)

    @property
    def tensors(self) -> dict[str, Val]:
        """The operands and the results."""
        return dict(zip((*self.inputs, *self.outputs), (*self.given, *self.results), strict=True))

    @property
    def accumulator(self) -> str:
        return "f64" if any(x.element == "f64" for x in self.tensors.values()) else "f32"

    @staticmethod
    def outputs_for(inputs: tuple[str, ...]) -> tuple[str, ...]:
        sources = {"k_cache": "k", "v_cache": "v", "q_rotated": "q", "seq_len_kv": "cache_seqlens"}
        return tuple(name for name, source in sources.items() if source in inputs)

    def shape_of_output(self, output: str) -> tuple[Dim, ...]:
        source = shape_of(self.given[self.inputs.index("cache_seqlens" if output == "seq_len_kv" else output[0])])
        return (*self.cache_shape, *source[-1:]) if output in CACHES else source

    def verify(self) -> None:
        names = self.inputs
        fits = len(set(names)) == len(names) == len(self.given) and set(names) <= set(INPUTS)
        self.require(fits, f"inputs is {names}; it must name each operand once, from {', '.join(INPUTS)}")
        fits = self.outputs == self.outputs_for(names) and len(self.outputs) == len(self.results)
        self.require(fits, f"outputs is {self.outputs}; its results must be {self.outputs_for(names)}")
        for name, x in zip(names, self.given, strict=True):
            source = TensorOp.match(x.owner)
            fits = source is not None and source.by_value == (name in DESCALES and not x.shape)
            self.require(fits, f"{name} must be an input of the graph: by value if it is one descale, else in memory")
        shapes = {name: shape_of(x) for name, x in zip(names, self.given, strict=True)}
        shapes |= {name: self.shape_of_output(name) for name in self.outputs if name in CACHES}
        problem = append_problem(shapes, {name: FROM_MLIR.get(self.tensors[name].element, "?") for name in shapes})
        self.require(problem is None, str(problem))
        for name, x in zip(self.outputs, self.results, strict=True):
            element = "i32" if name == "seq_len_kv" else x.element if name in CACHES else self.tensors["q"].element
            expected = graph_tensor_type(self.shape_of_output(name), element)
            self.require(x.type == expected, f"gives {name} as {x.type}; it must be {expected}")
            self.require(len(x.users) == 1 and OutputOp.match(x.users[0]) is not None, f"{name} must be only an output")
