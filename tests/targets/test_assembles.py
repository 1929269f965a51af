"""ptxas accepts the kernels whose registers are tightest. The simulator has no limit on registers."""

import subprocess

import pytest
from serving_cases import MIXED, served

from attncc.compiler.builder import Builder
from attncc.targets import find_target
from attncc.tools.explain.registers import find_ptxas


@pytest.mark.skipif(not find_ptxas(), reason="needs ptxas")
@pytest.mark.parametrize("head", [192, 256, 512])
@pytest.mark.sampled(1)
def test_a_narrow_cache_with_wide_heads(head, tmp_path):
    """Two producer warpgroups leave 128 registers at entry, which is too few for a wgmma of 256 columns."""
    builder = Builder(served(MIXED, head=head, cache="i8").graph().to_mlir(), find_target("cuda:sm_90a"))
    for ptx in builder.binary(builder.variants[0]).code.values():
        (tmp_path / "kernel.ptx").write_bytes(ptx)
        command = [find_ptxas(), "-arch=sm_90a", "kernel.ptx"]
        assembled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert assembled.returncode == 0, assembled.stderr
