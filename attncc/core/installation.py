"""Names the packages that a runtime-only install needs in order to compile."""

from importlib import metadata
from importlib.util import find_spec


def missing_packages() -> str:
    """As arguments for pip. IREE's compiler is pinned, since its runtime loads only code of the same release."""
    missing = [name for name in ("filelock", "platformdirs") if find_spec(name) is None]
    if find_spec("iree.compiler") is None:
        missing.insert(0, f"iree-base-compiler=={metadata.version('iree-base-runtime')}")
    return " ".join(missing)
