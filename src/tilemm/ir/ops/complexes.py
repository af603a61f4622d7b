"""The ops that take complex values apart and put them together. on_parts.py has what kernels compute in their place."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilemm.ir.ops.op import Op, Rule


def _complex(x: Any, y: Any) -> Any:
    """Not `x + 1j * y`, in which an infinite y would make x NaN."""
    joined = np.empty(np.broadcast(x, y).shape, np.result_type(x, y, np.complex64))
    joined.real, joined.imag = np.real(x), np.real(y)
    return joined


TABLE = (
    Op("real", rule=Rule.PART, numpy=np.real, cuda="x", gradients=(lambda f, g, out, x: g,)),
    Op("imag", rule=Rule.PART, numpy=np.imag, cuda="T(0)", gradients=(lambda f, g, out, x: f.complex(0, -g),)),
    Op("conj", rule=Rule.COMMON, numpy=np.conjugate, cuda="x", gradients=(lambda f, g, out, x: f.conj(g),)),
    Op(
        "complex",
        arity=2,
        rule=Rule.JOIN,
        numpy=_complex,
        cuda="",  # its result is never real
        gradients=(lambda f, g, out, x, y: g, lambda f, g, out, x, y: -f.imag(g)),
    ),
    # Its first argument. Two jobs that both read both parts of a complex value go into one kernel.
    Op(
        "beside",
        arity=2,
        rule=Rule.COMMON,
        numpy=lambda x, y: x,
        cuda="x",
        gradients=(lambda f, g, out, x, y: g, None),
        cost=0,
    ),
)
