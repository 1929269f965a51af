"""What the simulator reports."""

from enum import Enum

from attncc.core.errors import Error


class Kind(Enum):
    OUT_OF_BOUNDS = "out of bounds"
    MISALIGNED = "misaligned"
    READ_ONLY = "read-only"
    UNWRITTEN = "unwritten"
    RACE = "race"
    MISSING_WAIT = "missing wait"
    MISSING_FENCE = "missing fence"
    DEADLOCK = "deadlock"
    ILLEGAL = "illegal"  # against a rule of the instruction set
    UNMODELLED = "not modelled"


class SimulationError(Error, RuntimeError):
    """A kernel did something that a device would get wrong, or that the simulator cannot follow."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self) -> str:
        return f"{self.kind.value}: {self.message}"


class Fault(Exception):
    """Raised inside an op's model. The caller, which knows the block and the op, makes it a `SimulationError`."""

    def __init__(self, kind: Kind, message: str, thread: int | None = None) -> None:
        super().__init__(message)
        self.kind, self.message, self.thread = kind, message, thread


def require(holds: object, message: str, kind: Kind = Kind.ILLEGAL) -> None:
    if not holds:
        raise Fault(kind, message)
