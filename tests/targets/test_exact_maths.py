"""The functions of passes/support/exact_maths.py, compiled and run, against NumPy in a wider type."""

import numpy as np
import pytest
from test_cpu_maths import apply_all, arguments
from tile_programs import every_isa

from attncc.dialects.core.values import apply
from attncc.dialects.graph.mods import EXACT

UNARY = {"math.exp": np.exp, "math.exp2": np.exp2, "math.log": np.log, "math.log2": np.log2, "math.log10": np.log10}
BINARY = {"math.powf": np.power, "arith.remf": np.fmod}


@every_isa
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
@pytest.mark.sampled(1)
def test_results_are_within_six_tenths_of_a_unit(isa, dtype):
    x, y = arguments(dtype)
    functions = [
        lambda *xs, name=name: apply(name, *xs[: 1 + (name in BINARY)], **{EXACT: True}) for name in UNARY | BINARY
    ]
    for (name, function), found in zip((UNARY | BINARY).items(), apply_all(isa, functions, [x, y]), strict=True):
        wide = function(*(a.astype(np.longdouble) for a in (x, y)[: 1 + (name in BINARY)]))
        nearest, info = wide.astype(dtype), np.finfo(dtype)
        finite = np.isfinite(nearest)
        np.testing.assert_array_equal(found[~finite], nearest[~finite], err_msg=name)
        normal = finite & (abs(nearest) > info.tiny * 2.0**info.nmant) & (abs(nearest) < info.max / 8)
        # A power multiplies its logarithm's error by the exponent.
        allowed = 0 if name == "arith.remf" else 0.6 + (np.fmin(abs(y), 1e4) / 100 if name == "math.powf" else 0)
        units = abs(found - wide) / np.spacing(abs(nearest)) - allowed
        worst = np.argmax(np.where(normal, units, -1))
        assert units.flat[worst] <= 0, (name, x.flat[worst], y.flat[worst], units.flat[worst])
        np.testing.assert_allclose(found[finite], nearest[finite], rtol=1e-4, atol=4 * info.tiny, err_msg=name)
