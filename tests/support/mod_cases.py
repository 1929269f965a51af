"""Expressions that mean the same on NumPy arrays and on traced values. x, y are floats; m, n are integers."""

import numpy as np

EXPRESSIONS = [
    "x + y", "x - 3", "2.5 - x", "x * y", "x / y", "3 / x", "-x", "+x", "abs(x)", "x // 0.75", "x % 0.75", "x % -2",
    "x ** 2", "x ** 5", "x ** -2", "x ** 0", "abs(x) ** 0.5", "abs(x) ** -0.5", "abs(x) ** y", "2 ** x", "1.5 ** x",
    "x ** n", "(-1.0) ** m", "m + n", "m - n", "7 - m", "m * n", "m / 4", "-m", "abs(m)", "m // n", "m % n", "m // 4",
    "m % 4", "m // -3", "m % -3", "100 // n", "100 % n", "divmod(m, 3)[0] * 10 + divmod(m, 3)[1]", "m ** 3", "m ** 0",
    "2 ** (m % 9)", "3 ** (m % 9)", "(-1) ** (m % 200)", "n ** (m % 5)", "m & n", "m | n", "m ^ n", "~m", "6 & m",
    "m << 3", "m >> 2", "m >> n", "m << n", "1 << (m % 20)", "m >> (n * 30)", "m << (n * 70)", "m >> 64", "m < n",
    "m <= n", "m > n", "m >= n", "m == n", "m != n", "x < y", "x <= 0", "x > m", "x >= y", "x == y", "x != y", "3 < m",
    "(m > 0) & (n > 0)", "(m > 0) | (n > 0)", "(m > 0) ^ (n > 0)", "~(m > 0)", "(m > 0) & True", "False | (m > 0)",
    "(m > 0) * x", "(m > 0) + n", "(m > 0) + (n > 0)", "(m > 0) * (n > 0)", "(m > 0) == 1", "(m > 0) > (n > 0)",
    "1 - (m > 0)", "m + 0.5", "np.float32(0.5) * x", "np.int64(3) - m", "np.array(0.25) + x", "np.tanh(x)", "np.exp(x)",
    "np.exp2(x)", "np.expm1(x)", "np.log(abs(x))", "np.log2(abs(x))", "np.log10(abs(x))", "np.log1p(abs(x))",
    "np.log(x)", "np.sqrt(abs(x))", "np.sqrt(abs(m))", "np.sin(x)", "np.cos(x)", "np.tan(x / 8)", "np.sinh(x)",
    "np.cosh(x)", "np.arctanh(x / 16)", "np.logaddexp(x, y)", "np.square(x)", "np.reciprocal(x)", "np.sign(x)",
    "np.sign(m)", "np.floor(x)", "np.ceil(x)", "np.trunc(x)", "np.rint(x)", "np.round(x)", "np.fabs(x)",
    "np.fmod(x, 0.75)", "np.fmod(m, 4)", "np.fmod(m, -3)", "np.minimum(x, y)", "np.maximum(x, 0)", "np.minimum(m, n)",
    "np.maximum(m, 0.5)", "np.maximum(np.log(x), y)", "np.fmax(np.log(x), y)", "np.fmin(y, np.log(x))",
    "np.clip(x, -1, 2)", "np.clip(m, None, 2)", "x.clip(min=0)", "np.where(m > 0, x, y)", "np.where(m, 1, 0.5)",
    "np.where(x > 0, np.log(x), -np.inf)", "np.logical_and(m, x > 0)", "np.logical_or(m, n)", "np.logical_xor(m, n)",
    "np.logical_not(m)", "np.isnan(np.log(x))", "np.isinf(x / n)", "np.isfinite(x / n)", "np.full_like(x, 3)",
    "np.full_like(m, 2.5)", "np.zeros_like(x) + np.ones_like(m)", "x.astype(np.int32)", "x.astype(int)",
    "x.astype(bool)", "m.astype(np.uint8)", "(m * 2**31).astype(np.int32)", "m.astype(np.float32)",
    "(x / 3).astype(np.float16)", "(m > 0).astype(np.float32)", "np.float_power(abs(m) + 1, -1.5)",
]  # fmt: skip


def operands(count=64):
    """Floats are multiples of 1/8, so ties and exact quotients occur, and f32 holds them."""
    rng = np.random.default_rng(0)
    x, y = (rng.integers(1, 48, count) * rng.choice([-0.125, 0.125], count) for _ in range(2))
    y[:4] = x[:4]
    m, n = rng.integers(-40, 40, count), rng.integers(-5, 6, count)
    m[:3], n[:3] = (0, 3, -4), (0, 3, 2)
    return {"x": x, "y": y, "m": m, "n": n}


def value_of(expression, values):
    with np.errstate(all="ignore"):
        return eval(expression, {"np": np}, values)
