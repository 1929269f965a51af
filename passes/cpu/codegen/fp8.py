"""Widening 8-bit floats by way of f16, for processors that convert those. They do so even where subnormals are off."""

from __future__ import annotations

import math

from attncc.dialects.core.values import Val, apply, where


def widen_through_f16(x: Val) -> Val:
    bits = apply("arith.extsi", x.bitcast("i8"), element="i16")
    if x.element == "f8E5M2":  # the upper half of an f16
        return (bits << 8).bitcast("f16").to("f32")
    # The exponent is a bit shorter than an f16's, so its bias is less by 8.
    wide = (bits << 7 & 0xBF80).bitcast("f16").to("f32") * 256.0
    return where((bits & 0x7F).eq(0x7F), math.nan, wide)
