"""Matrices whose elements are spread over the lanes of a warp."""

from typing import NamedTuple

import numpy as np

from attncc.simulator.faults import require
from attncc.testing.scalar_ops import Array


class LaneMap(NamedTuple):
    """The row and the column of each [lane, element]."""

    rows: Array
    columns: Array

    def gather(self, held: Array) -> Array:
        """From [warp, lane, element] to [warp, row, column], in float64."""
        held = held.astype(np.float64)
        matrices = np.empty((len(held), self.rows.max() + 1, self.columns.max() + 1))
        matrices[:, self.rows, self.columns] = held
        if matrices.size < held.size:
            require(np.array_equal(self.scatter(matrices), held, equal_nan=True), "lanes that share an element differ")
        return matrices

    def scatter(self, matrices: Array) -> Array:
        return matrices[:, self.rows, self.columns]
