import os
import sys
import tempfile
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit defines it before running this file
config.name = "attncc"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = tempfile.mkdtemp(prefix="attncc-lit-")
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
config.substitutions.append(("FileCheck", "filecheck"))
config.substitutions += [(path, f'"{path}"') for path in ("%s", "%S", "%t")]  # lit splits them at spaces
