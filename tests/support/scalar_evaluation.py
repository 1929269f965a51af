"""Evaluates elementwise ops in NumPy."""

from contextlib import contextmanager

import numpy as np
from iree.compiler import ir

from attncc.dialects.core.control import operands
from attncc.dialects.core.types import ir_context
from attncc.dialects.tile import ArgumentOp
from attncc.testing.scalar_ops import function_of


@np.errstate(all="ignore")
def evaluate_op(operation, inputs):
    return function_of(operation)(*inputs)


@contextmanager
def unknowns(count):
    with ir_context():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            yield [ArgumentOp.build("dim", "i32", f"x{n}") for n in range(count)]


def evaluate(x, known):
    if x not in known:
        known[x] = evaluate_op(x.owner, [evaluate(operand, known) for operand in operands(x.owner)])
    return known[x]
