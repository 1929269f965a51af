"""The expansions of `maths` and `narrow_floats`, compiled and run, against NumPy in a wider type."""

import ml_dtypes
import numpy as np
import pytest
from tile_programs import every_isa, load, program, store

from attncc.core import dtypes
from attncc.dialects.core.values import apply
from attncc.passes.support.maths import EXPANSIONS
from attncc.testing.scalar_ops import round_to

NUMPY = {"math.roundeven": np.rint, "math.powf": np.power}
EXACT = ("math.floor", "math.ceil", "math.roundeven")
SPECIAL = [
    0.0,
    0.5,
    1.0,
    1.5,
    2.0,
    2.5,
    3.0,
    7.0,
    88.5,
    89,
    127.9,
    128,
    709.5,
    710,
    1023.9,
    2.0**23 - 0.5,
    2.0**52 - 0.5,
]
SPECIAL += [1e-30, 1e30, np.pi, np.inf, np.nan]


def arguments(dtype):
    """Every pair of special values, then numbers near 0, near 1 and of every size."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    special = np.array([*SPECIAL, info.max, info.tiny], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([special, -special])] * 2))
    count = 4096
    any_size = rng.uniform(-1, 1, count) * 2.0 ** rng.integers(info.minexp + 16, info.maxexp, count)
    x = [x, any_size, 1 + rng.normal(0, 0.01, count), *(rng.normal(0, size, count) for size in (0.01, 1, 5, 40, 300))]
    x = np.concatenate(x).astype(dtype)
    y = np.concatenate([y, rng.normal(0, 3, len(x) - len(y)).round(1)]).astype(dtype)
    return x.reshape(-1, 16), y.reshape(-1, 16)


def apply_all(isa, functions, inputs):
    """Each function of the inputs, which have 16 columns."""
    rows, outputs = len(inputs[0]), []
    with program() as kernel:
        with kernel.grid(-(-rows // 16)) as number:
            origin = (number * 16, 0)
            tiles = [load(kernel.tensor(x), origin, (0, 1), (16, 16)) for x in inputs]
            for function in functions:
                result = function(*tiles)
                outputs.append(np.zeros((rows, 16), dtypes.NUMPY[dtypes.FROM_MLIR[result.element]]))
                store(result, kernel.tensor(outputs[-1], written=True), origin, (0, 1))
        kernel.run(isa)
    return outputs


@every_isa
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
@pytest.mark.sampled(2)
def test_functions_are_good_to_a_few_units_in_the_last_place(isa, dtype):
    x, y = arguments(dtype)
    info = np.finfo(dtype)
    functions = [lambda *xy, name=name: apply(name, *xy[: 1 + (name == "math.powf")]) for name in EXPANSIONS]
    for name, found in zip(EXPANSIONS, apply_all(isa, functions, [x, y]), strict=True):
        function = NUMPY.get(name) or getattr(np, name.removeprefix("math."))
        exact = function(*[a.astype(np.longdouble) for a in (x, y)[: function.nin]])
        rounded = exact.astype(dtype)
        units = 0 if name in EXACT else 4
        if name == "math.powf" and dtype == np.float64:
            units = 4 + 2 * np.abs(np.log(np.abs(exact)))
        allowed = units * info.eps * np.abs(exact) + (0 if name in EXACT else 4 * info.tiny)
        if name in ("math.sin", "math.cos"):  # near a root, what is left is the error of the reduced argument
            allowed += info.eps / 100 * (np.abs(x) > 0.5)
        good = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
        good |= np.isfinite(rounded) & (np.abs(found - exact) <= allowed)
        assert good.all(), (name, x[~good][:4], y[~good][:4], found[~good][:4], rounded[~good][:4])


def converter(number, element):
    return lambda *tiles: tiles[number].to(element)


@every_isa
@np.errstate(all="ignore")
@pytest.mark.sampled(1)
def test_conversions_of_narrow_floats_are_exact(isa):
    """Every bit pattern is widened. Narrowing meets every tie, and its neighbours in f32 and in f64."""
    names = ("f16", "bf16", "f8e4m3", "f8e5m2")
    inputs, functions, expected = [], [], []
    for name in names:
        dtype = dtypes.NUMPY[name]
        narrow = np.arange(2**16).astype(f"u{dtype.itemsize}").view(dtype)
        narrow = np.tile(narrow, 3).reshape(-1, 16)
        inputs.append(narrow)
        expected.append(narrow.astype(np.float32))
        functions.append(converter(len(functions), "f32"))
        values = narrow.astype(np.float64).reshape(3, -1)[0]
        unit = np.maximum(2.0 ** (np.frexp(values)[1] - 1), float(ml_dtypes.finfo(dtype).tiny)) * float(
            ml_dtypes.finfo(dtype).eps
        )
        for wide in (np.float32, np.float64):
            ties = (values + unit / 2).astype(wide)
            near = np.concatenate([np.nextafter(ties, wide(-np.inf)), ties, np.nextafter(ties, wide(np.inf))])
            inputs.append(near.reshape(-1, 16))
            expected.append(round_to(inputs[-1], dtype))
            functions.append(converter(len(functions), dtypes.MLIR[name]))
    for source, found, wanted in zip(inputs, apply_all(isa, functions, inputs), expected, strict=True):
        message = f"{source.dtype} to {wanted.dtype}"
        np.testing.assert_array_equal(found.astype(np.float64), wanted.astype(np.float64), message)
