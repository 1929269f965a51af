"""Evaluates one elementwise op in NumPy."""

import numpy as np

from attncc.testing.scalar_ops import function_of


@np.errstate(all="ignore")
def evaluate_op(operation, operands):
    return function_of(operation)(*operands)
