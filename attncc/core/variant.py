"""A specialisation of a graph by sizes, alignment and views. The compiler assumes them; the runtime checks them."""

from dataclasses import dataclass

MAX_DIM = 2**30  # sums and differences of two indices then fit in an i32
MAX_ALIGNED_STRIDE = 2**40  # in bytes: what a TMA descriptor can hold


@dataclass(frozen=True)
class Variant:
    """`bounds` holds (symbolic dimension, least, greatest); one that is not listed runs from 0 to MAX_DIM.

    A tensor named in `aligned` is dense along its last axis. Its address and its other strides, in bytes, are
    multiples of the target's alignment, and those strides lie in [0, MAX_ALIGNED_STRIDE). An axis of size 1
    always qualifies, and the kernel is given the stride 0 for it.

    `views` holds pairs of inputs, (view, base). A view is the first columns of its base: it has the same address, type
    and strides, and the same sizes but for the last, which may be smaller.
    """

    name: str
    bounds: tuple[tuple[str, int, int], ...] = ()
    aligned: tuple[str, ...] = ()
    views: tuple[tuple[str, str], ...] = ()
