"""What an install that only runs saved kernels lacks for compiling."""

from importlib import metadata
from importlib.util import find_spec


def missing_packages() -> str:
    """As pip takes them. A runtime loads only what the compiler of its own release has built."""
    missing = [name for name in ("filelock", "platformdirs") if find_spec(name) is None]
    if find_spec("iree.compiler") is None:
        missing.insert(0, f"iree-base-compiler=={metadata.version('iree-base-runtime')}")
    return " ".join(missing)
