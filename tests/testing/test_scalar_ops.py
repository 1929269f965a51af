import numpy as np
import pytest
from iree.compiler import ir
from scalar_evaluation import evaluate_op

from attncc.dialects.core.types import ir_context, parse_type
from attncc.dialects.core.values import FLOAT_PREDICATES, INTEGER_PREDICATES, constant, emit


def run(name, operands, element, result=None, **attributes):
    with ir_context():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            inputs = [constant(x, element) for x in operands]
            (value,) = emit(name, inputs, [parse_type(result or element)], **attributes)
        return evaluate_op(value.owner, [evaluate_op(x.owner, []) for x in inputs]).item()


@pytest.mark.parametrize(
    ("name", "operands", "element", "result", "expected"),
    [
        ("arith.addi", (2**31 - 1, 1), "i32", None, -(2**31)),
        ("arith.addi", (1, 1), "i1", None, False),
        ("arith.divsi", (-7, 2), "i32", None, -3),
        ("arith.remsi", (-7, 2), "i32", None, -1),
        ("arith.divui", (-2, 2), "i32", None, 2**31 - 1),
        ("arith.shrui", (-1, 28), "i32", None, 15),
        ("arith.shrsi", (-16, 2), "i32", None, -4),
        ("arith.minui", (-1, 3), "i64", None, 3),
        ("arith.minsi", (200, 3), "i8", None, 200),
        ("arith.extsi", (1,), "i1", "i32", -1),
        ("arith.extui", (200,), "i8", "i32", 200),
        ("arith.trunci", (2,), "i32", "i1", False),
        ("arith.fptosi", (-2.9,), "f32", "i32", -2),
        ("arith.bitcast", (1.0,), "f32", "i32", 0x3F800000),
        ("arith.truncf", (1 + 2**-8,), "f64", "bf16", 1.0),
        ("arith.truncf", (1 + 2**-8 + 2**-40,), "f64", "bf16", 1 + 2**-7),
        ("arith.maxnumf", (np.nan, 2.0), "f32", None, 2.0),
        ("math.fma", (1 + 2**-23, 1 - 2**-23, -1.0), "f32", None, -(2**-46)),
        ("math.fma", (1 + 2**-12, 1 + 2**-12, 2**-80), "f32", None, 1 + 2**-11 + 2**-23),
        ("attn.floor_div", (5, 0), "i64", None, 0),
    ],
)
def test_edges(name, operands, element, result, expected):
    assert run(name, operands, element, result) == expected


def test_predicates():
    def holding(name, predicates, operands, element):
        return {p for n, p in enumerate(predicates) if run(name, operands, element, "i1", predicate=n)}

    assert holding("arith.cmpi", INTEGER_PREDICATES, (-1, 1), "i32") == {"ne", "slt", "sle", "ugt", "uge"}
    unordered = {p for p in FLOAT_PREDICATES if p[0] in "ut"}
    assert holding("arith.cmpf", FLOAT_PREDICATES, (np.nan, 1), "f32") == unordered
    less = {"olt", "ole", "one", "ord", "ult", "ule", "une", "true"}
    assert holding("arith.cmpf", FLOAT_PREDICATES, (0, 1), "bf16") == less
