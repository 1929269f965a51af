"""Every refusal is an `Error` that names the argument, what it was and what is allowed."""


class Error(Exception):
    """The base of everything attncc raises on purpose."""


class ArgumentError(Error, ValueError):
    """A value, shape or combination of options that is not allowed."""


class GradientError(ArgumentError, RuntimeError):
    """Autograd needs a derivative that a call does not have. PyTorch's own such errors are RuntimeErrors."""


class ArgumentTypeError(Error, TypeError):
    """An argument of the wrong kind or element type."""


class TraceError(Error, TypeError):
    """A mod did something that cannot be compiled."""


class IRError(Error, ValueError):
    """IR that does not parse or verify, or that a pass cannot handle."""


class FormatError(Error, ValueError):
    """A saved graph or kernel that is damaged or too new, or a file of another kind."""


class CompileError(Error, RuntimeError):
    """IREE's compiler failed."""


class DeviceError(Error, RuntimeError):
    """A driver or device is missing, or refused the work."""
