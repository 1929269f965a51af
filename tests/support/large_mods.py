"""Backwards of mods that keep hundreds of values for each score."""

import numpy as np
from backward_cases import plain_case
from option_cases import score_mod


def _case(body, shapes, queries, dtype, **options):
    rng = np.random.default_rng(0)
    arrays = {f"capture{n}": rng.standard_normal(shape, np.float32) / 4 for n, shape in enumerate(shapes)}
    return plain_case(*[(1, 2, queries, 32)] * 3, dtype, arrays=arrays, score_mod=score_mod(body), **options)


def deberta(width, queries=40, dtype="f32", **options):
    """Rows of one table by position, times rows of another by distance, for queries and for keys."""
    near = "np.clip(i - j, -8, 7) + 8"
    body = f"s + (capture0[i] * capture1[{near}]).sum() + (capture2[j] * capture3[{near}]).sum()"
    return _case(body, [(queries, width), (16, width)] * 2, queries, dtype, **options)


def fire(width, queries=40, dtype="f32", **options):
    """A perceptron of the distance, with one hidden layer."""
    hidden = "np.tanh(capture0[h] * np.log1p(abs(i - j)) + capture1[h])"
    return _case(f"s + ({hidden} * capture2[h]).sum()", [(2, width)] * 3, queries, dtype, **options)


def deep(layers, queries=40, dtype="f32", **options):
    """Three operations a layer, which no loop can share. The gradient needs every layer's result."""

    def mod(s, b, h, i, j):
        for n in range(layers):
            s = s + abs(s) * ((-1) ** n / (n + 9))
        return s

    return plain_case(*[(1, 2, queries, 32)] * 3, dtype, score_mod=mod, **options)
