"""Bank conflicts in shared memory.

A warp's access is served in phases, each for a fixed group of lanes. A phase takes one pass for each different
4-byte word that its busiest bank is asked for; every pass after the first counts as a conflict.
"""

from functools import cache

import numpy as np

from attncc.testing.scalar_ops import Array

# On CDNA and RDNA 3, ds_read_b128 does not serve neighbouring lanes together. By the number of banks, these are the
# phases of each 32 lanes, in runs of 4: the first of 32 banks is lanes 0 to 3 with 20 to 23.
_WIDE_READ = {32: ((0, 5), (1, 4), (2, 7), (3, 6)), 64: ((0, 3, 5, 6), (1, 2, 4, 7))}


@cache
def _phases(chip: str, subgroup: int, size: int, write: bool) -> tuple[int, Array]:
    """The number of banks, and the lanes of each phase."""
    banks = 64 if chip == "gfx950" and not write else 32
    if chip.startswith(("gfx9", "gfx11")) and size == 16 and not write and subgroup >= 32:
        runs = np.array(_WIDE_READ[banks])
        phases = (4 * runs[..., None] + np.arange(4)).reshape(len(runs), -1)
        return banks, np.concatenate([phases + first for first in range(0, subgroup, 32)])
    return banks, np.arange(subgroup).reshape(-1, min(subgroup, 4 * banks // max(size, 4)))


def conflicts(chip: str, subgroup: int, threads: Array, addresses: Array, size: int, write: bool) -> int:
    """For `size` bytes, at most 16, at each thread's address, which is a multiple of `size`."""
    banks, phases = _phases(chip, subgroup, size, write)
    unit = max(size, 4)  # an aligned access covers a whole group of banks, so groups can stand for them
    groups = 4 * banks // unit
    units = np.full((threads[-1] // subgroup + 1) * subgroup, -1)
    units[threads] = addresses // unit
    units = np.sort(units.reshape(-1, subgroup)[:, phases].reshape(-1, phases.shape[1]))
    distinct = np.diff(units, prepend=-1) != 0
    cells = (np.arange(len(units))[:, None] * groups + units % groups)[distinct]
    passes = np.bincount(cells, minlength=len(units) * groups).reshape(-1, groups).max(1)
    return int(np.maximum(passes - 1, 0).sum())
