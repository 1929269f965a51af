"""The base of our op classes.

IREE's build of MLIR cannot register a dialect from Python, so our ops are unregistered and print in generic form.
A class declares an op's fields; those declarations give passes named access and drive the structural checks.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from iree.compiler import ir

from attncc.core.errors import IRError

from .types import from_attribute, to_attribute
from .values import Val

T = TypeVar("T")
OP_CLASSES: dict[str, type[Op]] = {}
_REQUIRED: Any = object()


class _Positional:
    position: int  # among the op's operands, or among its regions


class Operand(_Positional):
    def __get__(self, op: Op, owner: type) -> Val:
        return Val(op.operation.operands[self.position])


class Operands(_Positional):
    """The variadic operands, which follow the single ones."""

    def __get__(self, op: Op, owner: type) -> list[Val]:
        return [Val(x) for x in list(op.operation.operands)[self.position :]]


class Region(_Positional):
    """A region of one block."""

    def __get__(self, op: Op, owner: type) -> ir.Block:
        return op.operation.regions[self.position].blocks[0]


class OptionalRegion(_Positional):
    """A region of one block, or none."""

    def __get__(self, op: Op, owner: type) -> ir.Block | None:
        blocks = op.operation.regions[self.position].blocks
        return blocks[0] if len(blocks) else None


class Attr(Generic[T]):
    """An attribute as a Python value of type `kind`. `items` lists the types that a tuple may hold."""

    def __init__(self, kind: type, default: T = _REQUIRED, items: tuple[type, ...] = ()) -> None:
        self.kind, self.default, self.items = kind, default, items

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, op: Op, owner: type) -> T:
        attributes = op.operation.attributes
        return cast(T, from_attribute(attributes[self.name])) if self.name in attributes else self.default

    def __set__(self, op: Op, value: T) -> None:
        op.operation.attributes[self.name] = to_attribute(value)

    def check(self, op: Op) -> None:
        if self.name not in op.operation.attributes:
            op.require(self.default is not _REQUIRED, f"needs the attribute {self.name}")
            return
        value: Any = self.__get__(op, type(op))
        fits = all(type(item) in self.items for item in value) if self.items and isinstance(value, tuple) else True
        if not fits or type(value) is not self.kind:
            allowed = self.kind.__name__ + (f" of {' or '.join(t.__name__ for t in self.items)}" if self.items else "")
            stored = op.operation.attributes[self.name]
            raise error_at(op.operation, f"{self.name} is {stored}; it must be of type {allowed}")


class Op:
    """A typed view of one `ir.Operation`."""

    NAME: ClassVar[str]
    RESULTS: ClassVar[int | None] = 1  # None: any number
    PURE: ClassVar[bool] = False  # no side effects, so CSE, LICM and dead code elimination apply
    _fields: ClassVar[dict[str, object]] = {}

    def __init_subclass__(cls) -> None:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
        cls._fields = {name: field for name, field in members if isinstance(field, _Positional | Attr)}
        for group in ((Operand, Operands), (Region, OptionalRegion)):
            for position, field in enumerate(cls._fields_of(*group)):
                field.position = position
        if "NAME" in vars(cls):
            OP_CLASSES[cls.NAME] = cls

    def __init__(self, operation: ir.Operation) -> None:
        self.operation = operation

    @classmethod
    @cache
    def _fields_of(cls, *kinds: type) -> tuple[Any, ...]:
        return tuple(field for field in cls._fields.values() if isinstance(field, kinds))

    @classmethod
    def create(cls, operands: Sequence[Val] = (), results: Sequence[ir.Type] = (), **attributes: Any) -> Self:
        """Builds the op at the insertion point, with empty regions. An attribute of None is left out."""
        converted = {name: to_attribute(value) for name, value in attributes.items() if value is not None}
        regions = len(cls._fields_of(Region, OptionalRegion))
        return cls(ir.Operation.create(cls.NAME, list(results), [x.value for x in operands], converted, None, regions))

    @classmethod
    def match(cls, operation: ir.Operation | None) -> Self | None:
        """The view of `operation` if it is one of these."""
        found = OP_CLASSES.get(operation.name) if operation is not None else None
        return found(operation) if found and issubclass(found, cls) else None

    @classmethod
    def defining(cls, value: Val) -> Self:
        op = cls.match(value.owner)
        assert op is not None, f"the verifier lets only {cls.NAME} define this value"
        return op

    @classmethod
    def all_in(cls, root: ir.Operation | ir.Block) -> list[Self]:
        """Every op of this class under `root`, in program order."""
        kinds = {name: kind for name, kind in OP_CLASSES.items() if issubclass(kind, cls)}
        return [kinds[operation.name](operation) for operation in walk(root) if operation.name in kinds]

    def add_block(self, region: str, types: Sequence[ir.Type] = ()) -> ir.Block:
        return self.operation.regions[cast(Region, self._fields[region]).position].blocks.append(*types)

    @property
    def results(self) -> list[Val]:
        return [Val(result) for result in self.operation.results]

    @property
    def result(self) -> Val:
        return Val(self.operation.result)

    def require(self, holds: bool, message: str) -> None:
        if not holds:
            raise error_at(self.operation, message)

    def verify_structure(self) -> None:
        """Checks the counts of operands, results and regions, and the attributes. It runs before any field is read."""
        operation, fixed = self.operation, len(self._fields_of(Operand))
        variadic, count = bool(self._fields_of(Operands)), len(operation.operands)
        self.require(
            count >= fixed if variadic else count == fixed,
            f"has {count} operands; it takes {'at least ' * variadic}{fixed}",
        )
        count = len(operation.results)
        self.require(self.RESULTS in (None, count), f"has {count} results; it gives {self.RESULTS}")
        regions, count = self._fields_of(Region, OptionalRegion), len(operation.regions)
        self.require(count == len(regions), f"has {count} regions; it takes {len(regions)}")
        for field, region in zip(regions, operation.regions, strict=True):
            allowed = (1,) if isinstance(field, Region) else (0, 1)
            self.require(len(region.blocks) in allowed, f"region {field.position} must hold one block")
        declared = {attribute.name: attribute for attribute in self._fields_of(Attr)}
        for name in attributes_of(operation):
            self.require(name in declared, f"has the unknown attribute {name}")
        for attribute in declared.values():
            attribute.check(self)

    def verify(self) -> None:
        """The op's own rules. Every op in the module has passed `verify_structure` by now."""


def attributes_of(operation: ir.Operation) -> dict[str, ir.Attribute]:
    attributes = operation.attributes
    return {named.name: named.attr for named in (attributes[n] for n in range(len(attributes)))}


def ops_of(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block.operations]


def blocks_of(operation: ir.Operation) -> list[ir.Block]:
    return [block for region in operation.regions for block in region.blocks]


def walk(root: ir.Operation | ir.Block, *, inner_first: bool = False) -> list[ir.Operation]:
    """A snapshot of the ops under `root`, in pre-order, or in post-order if `inner_first`."""
    found: list[ir.Operation] = []
    advance, order = ir.WalkResult.ADVANCE, ir.WalkOrder.POST_ORDER if inner_first else ir.WalkOrder.PRE_ORDER

    def visit(operation: ir.Operation) -> ir.WalkResult:
        found.append(operation)
        return advance

    try:
        for operation in ops_of(root) if isinstance(root, ir.Block) else [root]:
            operation.walk(visit, order)
    except RuntimeError as error:  # the bindings keep only the text of what a callback raises
        raise KeyboardInterrupt if "KeyboardInterrupt" in str(error) else error from None
    if isinstance(root, ir.Block):
        return found
    return found[:-1] if inner_first else found[1:]


def place(at: ir.Location) -> str:
    """The `file:line:column: ` prefix of a message, if the location has one."""
    return f"{at.filename}:{at.start_line}:{at.start_col}: " if isinstance(at, ir.FileLineColLoc) else ""


def error_at(operation: ir.Operation, message: str) -> IRError:
    return IRError(f"{place(operation.location)}{operation.name}: {message}")
