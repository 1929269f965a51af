"""No pass touches an op that has been erased. The bindings do not notice, and the process crashes only now and then."""

import os
import platform
import subprocess
import sys

import pytest
from released_files import FORMATS

SCRIPT = """
import sys, attncc
from attncc.compiler.builder import Builder
from attncc.targets import find_target

for path in sys.argv[2:]:
    builder = Builder(attncc.Graph.load(path).to_mlir(), find_target(sys.argv[1]))
    builder.text(builder.variants[0], "kernel")
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's malloc")
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a", "cuda:sm_80", "rocm:gfx942", "vulkan:generic"])
@pytest.mark.sampled(2)
def test_lowering_while_freed_memory_is_overwritten(target):
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}
    command = [sys.executable, "-X", "faulthandler", "-c", SCRIPT, target, *sorted(FORMATS.glob("1/*.mlir"))]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
