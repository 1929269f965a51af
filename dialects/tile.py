"""The tile dialect: a grid of programs (as in Triton) that load, multiply, reduce and store whole tiles.

A tile is a 2-D `tensor` of static shape. Few ops move data between rows, so a target may distribute rows over warps or
vector lanes. Elementwise maths is upstream `arith` and `math`, on tiles of one shape; a value that depends only on the
row is kept as [rows, 1], only on the column as [1, columns], and on neither as a scalar.
Control flow is `scf.for` and `scf.if` on scalars. Indices are i32. As in TMA, a box is a tile's rectangle in a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from iree.compiler import ir

from .core.control import arguments, operands, results, terminator
from .core.op import Attr, Op, Operand, Operands, Region, error_at, walk
from .core.types import BITS, FLOAT_BITS, TypeInfo, make_type, parse_type, tensor_type
from .core.values import Val, maximum, minimum

NO_AXIS = -1


def is_tile(x: Val) -> bool:
    return x.is_tile and len(x.shape) == 2 and min(x.shape) > 0


def is_index(x: Val) -> bool:
    return x.info == TypeInfo("scalar", "i32")


class KernelOp(Op):
    """One launch: arguments and tensors, then a grid.

    `tiling` is the target's choice of sizes (a `Tiling`). Once scheduled, `layouts` defines the names in tile types,
    and on a GPU `schedule` names how copies overlap with compute, within `shared_limit` bytes of shared memory.
    A CPU kernel may report one of its `faults`, in the first word of the workspace (see `attncc.runtime.plan`).
    """

    NAME, RESULTS = "tile.kernel", 0
    body = Region()
    name = Attr[str](str)
    tiling = Attr[dict[str, Any]](dict, {})
    layouts = Attr[dict[str, dict[str, Any]]](dict, {})
    schedule = Attr[str | None](str, None)
    shared_limit = Attr[int](int, 0)
    faults = Attr[tuple[str, ...]](tuple, (), items=(str,))

    def verify(self) -> None:
        if layouts := self.layouts:
            for operation in walk(self.body):
                for tile in filter(is_tile, results(operation)):
                    if tile.info.layout not in layouts:
                        raise error_at(operation, f"gives {tile.type}; its layout must be one of {', '.join(layouts)}")


class ArgumentOp(Op):
    """A number that the launch supplies.

    "dim": the symbolic dimension `name`, i32. "stride": the stride of tensor `name` along `axis`, in bytes, i64.
    "offset": the bytes from the start of its buffer to its first element, i64. "value": the by-value tensor `name`.
    "processors": how many multiprocessors or cores the device has, i32.
    """

    NAME, PURE = "tile.argument", True
    KINDS: tuple[str, ...] = ("dim", "stride", "offset", "value", "processors")
    kind = Attr[str](str)
    name = Attr[str](str, "")
    axis = Attr[int | None](int, None)

    @classmethod
    def build(cls, kind: str, element: str, name: str | None = None, axis: int | None = None) -> Val:
        return cls.create([], [parse_type(element)], kind=kind, name=name, axis=axis).result

    def verify(self) -> None:
        self.require(self.kind in self.KINDS, f"kind is {self.kind!r}; it must be one of {', '.join(self.KINDS)}")
        self.require((self.kind == "stride") == (self.axis is not None), "a stride, and only a stride, has an axis")
        self.require(not self.result.shape, "gives a scalar")


class TensorOp(Op):
    """The caller's tensor `name`, or without a name a part of the workspace, as a memref. A boolean one holds i8.

    Its operands are the offset (i64), each size (i32) and each stride (i64), with offset and strides in bytes.
    The address of its first element and all strides but the last are multiples of `alignment`. When that is set,
    the last axis is dense and no stride is negative. With `fragment_order`, it is a dense f32 tensor accessed only in
    whole boxes, so the target may store each 16 rows in the order of its MMA accumulators (the dQ accumulator).
    """

    NAME, PURE = "tile.tensor", True
    offset = Operand()
    extents = Operands()
    name = Attr[str | None](str, None)
    alignment = Attr[int | None](int, None)
    written = Attr[bool](bool, False)
    fragment_order = Attr[bool](bool, False)

    @classmethod
    def build(cls, element: str, offset: Val, sizes: Sequence[Val], strides: Sequence[Val], **attributes: Any) -> Val:
        shape = tuple(-1 if size.constant is None else int(size.constant) for size in sizes)
        type = make_type(TypeInfo("memref", element, shape))
        return cls.create([offset, *sizes, *strides], [type], **attributes).result

    @property
    def sizes(self) -> list[Val]:
        return self.extents[: len(self.result.shape)]

    @property
    def strides(self) -> list[Val]:
        return self.extents[len(self.result.shape) :]

    def verify(self) -> None:
        self.require(self.result.info.kind == "memref" and self.result.element in BITS, "gives a memref of numbers")
        rank = len(self.result.shape)
        types = [str(x.type) for x in (self.offset, *self.extents)]
        expected = ["i64"] + ["i32"] * rank + ["i64"] * rank
        self.require(types == expected, f"takes an i64 offset, {rank} i32 sizes and {rank} i64 strides")


class WorkspaceOp(Op):
    """The bytes at the start of the workspace that hold tensors. A target's own scratch goes after them."""

    NAME, RESULTS = "tile.workspace", 0
    size = Operand()

    def verify(self) -> None:
        self.require(str(self.size.type) == "i64", "takes an i64")


class ViewOp(Op):
    """A tensor with indirect rows: paged KV, varlen sequences or packed GQA heads. Loads and stores may address it.

    `locate` takes the indices of one element of the view. It yields the number of rows from that one to the view's end,
    and then the element's indices in `tensor`, which are in range even when no row is left.
    Columns lie along the tensor's axes[1]. Within each aligned group of `contig_rows` rows (a page, say), or everywhere
    without it, rows lie along its axes[0]. So a box needs one `locate` for each group.

    `first` is the axis of the view whose index names the first valid row; a load gives zeros for earlier rows. That row
    is 0, or is before the view's end. `row_range`, if given, holds that row and the end. They are then the same for
    all boxes, and between them the view's rows are the tensor's own.
    """

    NAME, PURE = "tile.view", True
    tensor = Operand()
    row_range = Operands()
    locate = Region()
    axes = Attr[tuple[int, ...]](tuple, items=(int,))
    contig_rows = Attr[int | None](int, None)
    first = Attr[int | None](int, None)

    @classmethod
    def build(
        cls,
        tensor: Val,
        rank: int,
        locate: Callable[..., Sequence[Val]],
        row_range: Sequence[Val] = (),
        **attributes: Any,
    ) -> Val:
        type = make_type(TypeInfo("memref", tensor.element, (-1,) * rank))
        view = cls.create([tensor, *row_range], [type], **attributes)
        with ir.InsertionPoint(block := view.add_block("locate", [parse_type("i32")] * rank)):
            YieldOp.create(locate(*arguments(block)))
        return view.result

    def verify(self) -> None:
        self.require(TensorOp.match(self.tensor.owner) is not None, "needs a tile.tensor")
        rank, takes = len(self.tensor.shape), [is_index(x) for x in arguments(self.locate)]
        fits = self.result.info[:2] == self.tensor.info[:2] and takes == [True] * len(self.result.shape)
        self.require(fits, "gives a memref of the tensor's elements, and takes an i32 for each of its axes")
        end = YieldOp.match(terminator(self.locate)) if len(self.locate.operations) else None
        gives = end is not None and [is_index(x) for x in end.values] == [True] * (1 + rank)
        self.require(gives, f"must yield an i32 count of rows and {rank} indices")
        fits = len(self.axes) == 2 and 0 <= self.axes[0] < rank and NO_AXIS <= self.axes[1] < rank
        self.require(fits, f"axes is {self.axes}; it must name the tensor's axis of rows and of columns")
        self.require((rows := self.contig_rows) is None or rows.bit_count() == 1, f"contig_rows is {rows}, not 2^n")
        self.require(self.first in (None, *range(len(takes))), f"first is {self.first}; it must be an axis of the view")
        self.require(list(map(is_index, self.row_range)) in ([], [True] * 2), "its row_range must be two i32")


class YieldOp(Op):
    NAME, RESULTS = "tile.yield", 0
    values = Operands()


def storage_behind(tensor: Val) -> TensorOp | None:
    """The `tile.tensor` that `tensor` is, or is a view of."""
    view = ViewOp.match(tensor.owner)
    return TensorOp.match((view.tensor if view else tensor).owner)


class GridOp(Op):
    """Runs its body once for each program number below `count`, in any order or at once.

    Programs with nearby numbers read the same data. A CTA takes `per_cta` consecutive ones, to balance load.
    No program runs unless the `conditions` hold. Unlike `count`, they may be read from memory.

    The last of the `gates` may be a `queue`: a tensor of i32, whose first word limits how many of the programs run.
    They differ in cost, and should start in order as the device has room. The second word is 0, for a target's count.
    """

    NAME, RESULTS = "tile.grid", 0
    count = Operand()
    gates = Operands()
    body = Region()
    per_cta = Attr[int](int, 1)

    @property
    def program(self) -> Val:
        return arguments(self.body)[0]

    @property
    def queue(self) -> Val | None:
        return self.gates[-1] if self.gates and TensorOp.match(self.gates[-1].owner) else None

    @property
    def conditions(self) -> list[Val]:
        return self.gates if self.queue is None else self.gates[:-1]

    def verify(self) -> None:
        self.require(is_index(self.count), "count must be an i32")
        self.require(all(str(x.type) == "i1" for x in self.conditions), "each condition must be an i1")
        if (queue := self.queue) is not None:
            fits = queue.element == "i32" and len(queue.shape) == 1 < queue.shape[0] and self.per_cta == 1
            self.require(
                fits and TensorOp.defining(queue).written, "its queue must be two or more i32 that are written"
            )
        self.require([is_index(x) for x in arguments(self.body)] == [True], "its block takes one i32")


class LiveRowsOp(Op):
    """Of the tiles that the next loop gives, only the first `count` rows matter. A target may skip the rest."""

    NAME, RESULTS = "tile.live_rows", 0
    count = Operand()

    def verify(self) -> None:
        self.require(is_index(self.count), "count must be an i32")


class BoxOp(Op):
    """Addresses a box of a tensor: element [r, c] lies at `origin`, plus r along axes[0] and c along axes[1].

    A side of one element may have NO_AXIS. The origin is inside the tensor; the box may reach past its end.
    """

    axes = Attr[tuple[int, ...]](tuple, items=(int,))

    def verify_box(self, tensor: Val, origin: Sequence[Val], tile: Val, *, converts: bool = False) -> None:
        self.require(storage_behind(tensor) is not None, "needs a tile.tensor or a tile.view")
        rank = len(tensor.shape)
        self.require(len(origin) == rank and all(map(is_index, origin)), f"needs an origin of {rank} i32 indices")
        self.require(
            is_tile(tile) and (converts or tile.element == tensor.element), f"moves a tile of {tensor.element}"
        )
        self.require(len(self.axes) == 2, f"axes is {self.axes}; it must name the axis of the rows and of the columns")
        for axis, size in zip(self.axes, tile.shape, strict=True):
            self.require(0 <= axis < rank or (axis, size) == (NO_AXIS, 1), f"the tensor has no axis {axis}")


class LoadOp(BoxOp):
    """A box of a tensor, with zeros past its end."""

    NAME, PURE = "tile.load", True
    tensor = Operand()
    origin = Operands()

    @classmethod
    def build(cls, tensor: Val, origin: Sequence[Val], axes: Sequence[int], shape: Sequence[int]) -> Val:
        return cls.create([tensor, *origin], [tensor_type(shape, tensor.element)], axes=axes).result

    def verify(self) -> None:
        self.verify_box(self.tensor, self.origin, self.result)


class StoreOp(BoxOp):
    """Stores a tile to a box, skipping the elements past the tensor's end."""

    NAME, RESULTS = "tile.store", 0
    tile, tensor = Operand(), Operand()
    origin = Operands()

    def verify(self) -> None:
        self.verify_box(self.tensor, self.origin, self.tile)
        storage = storage_behind(self.tensor)
        self.require(storage is not None and storage.written, "stores only to a tensor that is marked as written")
        uniform = storage is None or not storage.fragment_order or self.tile.constant is not None
        self.require(uniform, "stores only a constant to a tensor in fragment order")


class AtomicAddOp(BoxOp):
    """Atomically adds the result of the dQ MMA to a whole box, in any order unless it awaits a turn.

    If `is_first`, the box holds nothing yet, and the tile is stored. Only a program that takes turns can know that.
    """

    NAME, RESULTS = "tile.atomic_add", 0
    tile, tensor, is_first = Operand(), Operand(), Operand()
    origin = Operands()

    def verify(self) -> None:
        self.verify_box(self.tensor, self.origin, self.tile)
        storage = TensorOp.match(self.tensor.owner)
        fits = storage is not None and storage.written and storage.fragment_order
        self.require(fits, "adds only to a tile.tensor that is marked as written and in fragment order")
        self.require(str(self.is_first.type) == "i1", "is_first must be an i1")


class TurnOp(Op):
    """Orders programs' `tile.atomic_add`. `progress` is i32 that start at 0, WORDS for each `program`.

    A program's positions rise. Programs are numbered as they like, but one that waits must be later in the queue.
    """

    RESULTS, WORDS = 0, 2
    progress, program = Operand(), Operand()

    def verify(self) -> None:
        storage = TensorOp.match(self.progress.owner)
        fits = storage is not None and storage.written and self.progress.element == "i32"
        self.require(fits and len(self.progress.shape) == 1, "needs a vector of i32 that is marked as written")
        self.require(all(map(is_index, operands(self.operation)[1:])), "its other operands must be i32")


class AwaitTurnOp(TurnOp):
    """The next addition follows those at `position` of the `earlier` programs just before this one."""

    NAME = "tile.await_turn"
    earlier, position = Operand(), Operand()


class PassTurnOp(TurnOp):
    """The program has made its additions up to `position`."""

    NAME = "tile.pass_turn"
    position = Operand()


class EndTurnsOp(TurnOp):
    """The program makes no more additions."""

    NAME = "tile.end_turns"


class StoreScalarOp(Op):
    """Writes one scalar, at indices that are in range."""

    NAME, RESULTS = "tile.store_scalar", 0
    value, tensor = Operand(), Operand()
    indices = Operands()

    def verify(self) -> None:
        storage = TensorOp.match(self.tensor.owner)
        self.require(storage is not None and storage.written, "needs a tile.tensor that is marked as written")
        rank, element = len(self.tensor.shape), self.tensor.element
        self.require([is_index(x) for x in self.indices] == [True] * rank, f"needs {rank} indices of i32")
        self.require(str(self.value.type) == element, f"writes one {element}")


class ScatterOp(Op):
    """Atomically reduces a tile into the elements at `indices`, by "sum", or by "max" of non-negative values.

    The indices are in range, and broadcast to the tile. Floats that go to one element may first be added together, in
    a fixed order. An "exact_sum" adds f32 to superaccumulators, whose i64 words lie along one more axis, the last.
    """

    NAME, RESULTS = "tile.scatter", 0
    ELEMENTS: ClassVar = {"sum": ("i64", "f32"), "max": ("i32",), "exact_sum": ("f32",)}
    tile, tensor = Operand(), Operand()
    indices = Operands()
    kind = Attr[str](str)

    def verify(self) -> None:
        storage, exact = TensorOp.match(self.tensor.owner), self.kind == "exact_sum"
        self.require(storage is not None and storage.written, "needs a tile.tensor that is marked as written")
        fits = is_tile(self.tile) and self.tile.element in self.ELEMENTS.get(self.kind, ())
        fits = fits and self.tensor.element == ("i64" if exact else self.tile.element)
        self.require(fits, 'takes the "sum" of i64 or f32, the "max" of i32, or the "exact_sum" of f32 into i64')
        rank = len(self.tensor.shape) - exact
        self.require([x.element for x in self.indices] == ["i32"] * rank, f"needs {rank} indices of i32")
        fits = all(n in (1, full) for x in self.indices for n, full in zip(x.shape, self.tile.shape, strict=False))
        self.require(fits, "its indices must broadcast to the tile")


class GatherOp(Op):
    """The elements at `indices`, which are in range. Indices are scalars or tiles that broadcast to the result.

    When all of them are scalars, so is the result. Index 0 of an empty first axis gives any value: the programs that
    zero the tokens of a batch of no sequences read sequence 0, and the runtime binds 16 bytes for an empty array.
    """

    NAME, PURE = "tile.gather", True
    tensor = Operand()
    indices = Operands()

    @staticmethod
    def _shape(indices: Sequence[Val]) -> tuple[int, ...]:
        return tuple(map(max, zip(*(x.shape for x in indices if x.shape), strict=False)))

    @classmethod
    def build(cls, tensor: Val, indices: Sequence[Val]) -> Val:
        shape = cls._shape(indices)
        type = tensor_type(shape, tensor.element) if shape else parse_type(tensor.element)
        return cls.create([tensor, *indices], [type]).result

    def verify(self) -> None:
        self.require(TensorOp.match(self.tensor.owner) is not None, "needs a tile.tensor")
        rank, shape = len(self.tensor.shape), self._shape(self.indices)
        self.require([x.element for x in self.indices] == ["i32"] * rank, f"needs {rank} indices of i32")
        fits = (self.result.shape, self.result.element) == (shape, self.tensor.element)
        self.require(fits, f"must give {self.tensor.element} in the shape of its indices, {shape}")


class IotaOp(Op):
    """Each element's row (axis 0) as [rows, 1], or its column (axis 1) as [1, columns]."""

    NAME, PURE = "tile.iota", True
    axis = Attr[int](int)

    @classmethod
    def build(cls, axis: int, size: int) -> Val:
        return cls.create([], [tensor_type((1, size) if axis else (size, 1), "i32")], axis=axis).result

    def verify(self) -> None:
        self.require(self.axis in (0, 1), f"axis is {self.axis}; it must be 0 or 1")
        fits = is_tile(self.result) and self.result.element == "i32" and self.result.shape[1 - self.axis] == 1
        self.require(fits, "gives an i32 tile whose other side is 1")


class BroadcastOp(Op):
    """Repeats a scalar, or a tile along its sides of 1."""

    NAME, PURE = "tile.broadcast", True
    source = Operand()

    def verify(self) -> None:
        source, result = self.source, self.result
        fits = is_tile(result) and source.element == result.element and len(source.shape) in (0, 2)
        fits = fits and all(size in (1, full) for size, full in zip(source.shape, result.shape, strict=False))
        self.require(fits, f"cannot repeat {source.type} to fill {result.type}")


class SwapPairsOp(Op):
    """Exchanges each even column with the next, as interleaved RoPE needs. The tiling must be `row_major`."""

    NAME, PURE = "tile.swap_pairs", True
    source = Operand()

    def verify(self) -> None:
        fits = is_tile(self.source) and self.source.element in ("f32", "f64") and self.source.shape[1] % 2 == 0
        self.require(fits, "takes a tile of f32 or f64 with an even number of columns")
        self.require(self.result.type == self.source.type, f"must give {self.source.type}")


class PartOp(Op):
    """Which of the tiling's `column_parts` this is. Each part runs the whole program, on the same rows.

    The parts must not write the same elements. They share the tiles that they load, so no load may depend on the part.
    """

    NAME, PURE = "tile.part", True

    @classmethod
    def build(cls) -> Val:
        return cls.create([], [parse_type("i32")]).result

    def verify(self) -> None:
        self.require(is_index(self.result), "gives an i32")


class SliceOp(Op):
    """The columns of a loaded tile from `first` on, as a matmul's right operand. On a GPU nothing is copied.

    `first` is a multiple of COLUMNS, and the slice lies within the tile.
    """

    NAME, PURE = "tile.slice", True
    COLUMNS = 64  # of 16 bits, in a box of the widest swizzle
    source, first = Operand(), Operand()

    @classmethod
    def build(cls, source: Val, first: Val, columns: int) -> Val:
        return cls.create([source, first], [make_type(source.info._replace(shape=(source.shape[0], columns)))]).result

    def verify(self) -> None:
        source, result = self.source, self.result
        self.require(is_tile(source) and is_tile(result) and is_index(self.first), "takes a tile and an i32")
        fits = result.info == source.info._replace(shape=(source.shape[0], min(result.shape[1], source.shape[1])))
        self.require(fits and result.shape[1] % self.COLUMNS == 0, f"gives a multiple of {self.COLUMNS} of its columns")
        matmuls = [MatmulBase.match(user) for user in result.users]
        self.require(all(op and op.lhs != result for op in matmuls), "must be the right operand of matmuls")


class MatmulBase(Op):
    """`lhs @ rhs`, or `lhs @ rhs.T` when `transposed`, added to the accumulator if there is one.

    `rhs` always comes straight from memory, since every row needs all of it. The operands may have different float
    types, which the result's type holds exactly. They may first be rounded to `precision`, if that is set. K Q^T in the
    dKdV kernel must have the same bits as Q K^T elsewhere: the backward subtracts one's row max from the other.

    With `transposed_lhs` it is `lhs.T @ rhs`: the dKdV kernel's dQ MMA, whose result only `tile.atomic_add` may use.
    """

    lhs, rhs = Operand(), Operand()
    addends = Operands()
    transposed = Attr[bool](bool, False)
    transposed_lhs = Attr[bool](bool, False)
    precision = Attr[str | None](str, None)

    @property
    def accumulator(self) -> Val | None:
        return self.addends[0] if self.addends else None

    def verify(self) -> None:
        lhs, rhs, result = self.lhs, self.rhs, self.result
        self.require(all(is_tile(x) and x.element in FLOAT_BITS for x in (lhs, rhs, result)), "takes float tiles")
        depth, columns = reversed(rhs.shape) if self.transposed else rhs.shape
        (rows, terms), side = (lhs.shape[::-1], "rows") if self.transposed_lhs else (lhs.shape, "columns")
        self.require(terms == depth, f"lhs has {terms} {side}; rhs is {depth} deep")
        self.require(result.shape == (rows, columns), f"must give a {rows}x{columns} tile")
        plain = not (self.transposed or self.addends)
        self.require(plain or not self.transposed_lhs, "with transposed_lhs, it takes no accumulator and no transpose")
        self.require([x.type for x in self.addends] in ([], [result.type]), "the accumulator must match the result")


class MatmulOp(MatmulBase):
    NAME, PURE = "tile.matmul", True

    def verify(self) -> None:
        super().verify()
        added = not self.transposed_lhs or all(map(AtomicAddOp.match, self.result.users))
        self.require(added, "with transposed_lhs, only tile.atomic_add may use its result")


class ReduceOp(Op):
    """The sum or the maximum of each row, as [rows, 1]. A maximum may ignore NaN.

    A partial sum is [rows, n], for a divisor n of the columns: its column c sums those that equal c modulo n.
    """

    NAME, PURE = "tile.reduce", True
    source = Operand()
    kind = Attr[str](str)

    @classmethod
    def build(cls, kind: str, source: Val, columns: int = 1) -> Val:
        type = make_type(source.info._replace(shape=(source.shape[0], columns)))
        return cls.create([source], [type], kind=kind).result

    def verify(self) -> None:
        self.require(self.kind in ("max", "sum"), f'kind is {self.kind!r}; it must be "max" or "sum"')
        self.require(is_tile(self.source) and self.source.is_float, "takes a float tile")
        partial = self.kind == "sum" and self.result.shape[:1] == self.source.shape[:1] and is_tile(self.result)
        partial = partial and self.source.shape[1] % self.result.shape[1] == 0
        expected = self.source.info._replace(shape=(self.source.shape[0], self.result.shape[1] if partial else 1))
        self.require(self.result.info == expected, f"must give {make_type(expected)}")


class ReduceAllOp(Op):
    """Reduces a [rows, 1] tile to a scalar. There is no cross-warp step, so it needs a single warp."""

    NAME, PURE = "tile.reduce_all", True
    JOINS: ClassVar[dict[str, Callable[[Val, Val], Val]]] = {
        "sum": Val.__add__,
        "max": maximum,
        "min": minimum,
        "or": Val.__or__,
    }
    source = Operand()
    kind = Attr[str](str)

    @classmethod
    def build(cls, kind: str, source: Val) -> Val:
        return cls.create([source], [parse_type(source.element)], kind=kind).result

    def verify(self) -> None:
        source = self.source
        takes = is_tile(source) and source.shape[1] == 1 and (source.is_float or source.element in ("i32", "i64"))
        self.require(takes, "takes a [rows, 1] float tile, or one of i32 or i64")
        kinds = ("sum", "max") if source.is_float else tuple(self.JOINS)
        self.require(self.kind in kinds, f"kind is {self.kind!r}; it must be one of {', '.join(kinds)}")
        self.require(str(self.result.type) == source.element, f"gives one {source.element}")


class AnyOp(Op):
    """Whether any flag is set. Each warp may vote alone, so both sides of a branch must suit unflagged rows."""

    NAME, PURE = "tile.any", True
    flags = Operand()

    @classmethod
    def build(cls, flags: Val) -> Val:
        return cls.create([flags], [parse_type("i1")]).result

    def verify(self) -> None:
        flags = self.flags
        self.require(is_tile(flags) and flags.element == "i1", "takes a tile of i1")
        self.require(str(self.result.type) == "i1", "gives an i1")
