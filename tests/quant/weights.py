"""What the tests of quantised arrays share."""

from functools import cache

import numpy as np
from harness import normal, wide

import tilemm as tm
from tilemm.tracing.quantized import op_of

# A format with its options, and the largest error of an element as a share of its block's amax.
VARIANTS = {
    "int8": ("int8", {}, 0.5 / 127),
    "int8-zeros": ("int8", {"group": 32, "zero_point": True}, 1 / 255),
    "int4": ("int4", {}, 0.5 / 7.5),
    "int4-zeros": ("int4", {"group": 32, "zero_point": True}, 1 / 15),
    "nf4": ("nf4", {}, 0.152),
    "mxfp4": ("mxfp4", {}, 0.25),
    "nvfp4": ("nvfp4", {}, 0.18),
    "float8": ("float8", {}, 1 / 28),
    "float8-tensor": ("float8", {"group": "tensor"}, 1 / 28),
    "float8-groups": ("float8", {"block": (1, 128)}, 1 / 28),
    "float8-blocks": ("float8", {"block": (16, 128)}, 1 / 28),
}


def quantized(array, variant, **more):
    format, options, _ = VARIANTS[variant]
    return tm.quantize(array, format, **options, **more)


@cache
def weight(variant, *shape, dtype=tm.bfloat16):
    return quantized(normal(*shape, dtype=dtype), variant)


def meaning(w):
    """By the primitive's NumPy meaning, which shares nothing with the kernels."""
    values = op_of(w._text).numpy(*w._parts.values())
    return values.mT if w._is_transposed else values


def assert_product(got, a, b):
    """Of a @ b, summed in float32 and rounded once."""
    a, b = wide(np.asarray(a)), wide(np.asarray(b))
    exact, last_place = a @ b, {"float16": 2.0**-11, "bfloat16": 2.0**-8}.get(got.dtype.name, 2.0**-24)
    assert got.shape == exact.shape
    assert (np.abs(wide(got) - exact) <= last_place * np.abs(exact) + 2.0**-21 * (np.abs(a) @ np.abs(b))).all()
