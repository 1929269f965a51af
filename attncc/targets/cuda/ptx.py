"""Single PTX instructions, as inline assembly. Names and operand orders are those of the PTX ISA manual."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Like, Val, as_val, emit

_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}


def asm(
    text: str, *inputs: Like, gives: Sequence[str] = (), updates: Sequence[Val] = (), pure: bool = False
) -> list[Val]:
    """Emits inline PTX. `$n` numbers the new results, then `updates`, then `inputs`. Returns the first two groups.

    Impure asm is also marked convergent: LLVM would otherwise duplicate `.aligned` instructions, which then hang.
    """
    values = [as_val(x) for x in inputs]
    outputs = [*gives, *(x.element for x in updates)]
    constraints = [f"={_CONSTRAINTS[element]}" for element in outputs] + [_CONSTRAINTS[x.element] for x in values]
    constraints += [str(len(gives) + n) for n in range(len(updates))] + ([] if pure else ["~{memory}"])
    flags = {} if pure else dict.fromkeys(("has_side_effects", "convergent"), ir.UnitAttr.get())
    spelling = f"!llvm.struct<({', '.join(outputs)})>" if len(outputs) > 1 else "".join(outputs)
    types = [parse_type(spelling)] if outputs else []
    given = emit(
        "llvm.inline_asm", [*values, *updates], types, asm_string=text, constraints=",".join(constraints), **flags
    )
    if len(outputs) < 2:
        return given
    return [
        emit("llvm.extractvalue", given, [parse_type(element)], position=ir.DenseI64ArrayAttr.get([n]))[0]
        for n, element in enumerate(outputs)
    ]


def type_name(element: str) -> str:
    return {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}.get(element, element)


def vector(first: int, count: int) -> str:
    """`count` consecutive operands, in braces."""
    return "{" + ", ".join(f"${first + n}" for n in range(count)) + "}"


def unary(instruction: str, x: Val, gives: str = "f32") -> Val:
    return asm(f"{instruction} $0, $1;", x, gives=[gives], pure=True)[0]


def load_matrices(address: Val, transposed: bool = False) -> list[Val]:
    """Four 8x8 matrices of 16 bits. Lanes 8n to 8n + 7 give the addresses of the rows of matrix n."""
    form = ".trans" if transposed else ""
    return asm(f"ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16 {vector(0, 4)}, [$4];", address, gives=["i32"] * 4)


def store_matrices(address: Val, words: Sequence[Val]) -> None:
    """The inverse of `load_matrices`."""
    asm(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {vector(1, 4)};", address, *words)


def shuffle(x: Val, lane: Like) -> Val:
    """`x` as that lane has it."""
    return asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", x, lane, gives=[x.element])[0]


def permute(low: Val, high: Val, selector: Val) -> Val:
    """Each nibble of the selector names one of the eight bytes."""
    return asm("prmt.b32 $0, $1, $2, $3;", low, high, selector, gives=["i32"], pure=True)[0]


def multiply_add(shape: str, element: str, a: Sequence[Val], b: Sequence[Val], c: Sequence[Val]) -> list[Val]:
    registers = f"{vector(0, 4)}, {vector(4, 4)}, {vector(8, 2)}, {vector(10, 4)}"
    return asm(
        f"mma.sync.aligned.{shape}.row.col.f32.{element}.{element}.f32 {registers};", *a, *b, *c, gives=["f32"] * 4
    )
