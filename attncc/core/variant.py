"""A class of calls that one compiled binary serves. The compiler assumes its facts; the runtime checks them."""

from dataclasses import dataclass

MAX_DIM = 2**30  # sums and differences of two indices then fit in an i32
MAX_ALIGNED_STRIDE = 2**40  # in bytes: what a TMA descriptor can hold


@dataclass(frozen=True)
class Variant:
    """`bounds` holds (symbolic dimension, least, greatest); one that is not listed runs from 0 to MAX_DIM.

    A tensor named in `aligned` is dense along its last axis. Its address and its other strides, in bytes, are
    multiples of the target's alignment, and those strides lie in [0, MAX_ALIGNED_STRIDE). An axis of one element
    has no stride to speak of: it always qualifies, and the kernel is given 0 for it.
    """

    name: str
    bounds: tuple[tuple[str, int, int], ...] = ()
    aligned: tuple[str, ...] = ()
