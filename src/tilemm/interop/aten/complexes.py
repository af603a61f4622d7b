"""Complex tensors, taken apart and put together."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilemm.errors import ShapeError
from tilemm.interop.aten.table import TABLE, entry
from tilemm.ir.builder import user_place
from tilemm.ir.values import apply
from tilemm.tracing import arranging, functions, joining
from tilemm.tracing.functions import as_float

TABLE.update(dict.fromkeys(("real", "prims::real"), lambda x: x.real))
TABLE.update(dict.fromkeys(("imag", "prims::imag"), lambda x: x.imag))
TABLE.update(dict.fromkeys(("conj", "_conj", "prims::conj"), lambda x: x.seen_as("conj")))
TABLE.update(dict.fromkeys(("conj_physical", "_conj_physical", "prims::conj_physical"), functions.conj))
TABLE["complex"] = partial(apply, "complex")


@entry("polar")
def polar(size: Any, angle: Any) -> Any:
    return apply("complex", size * functions.cos(angle), size * functions.sin(angle))


@entry("angle")
def angle(x: Any) -> Any:
    if functions.is_complex(x):
        return functions.angle(x)
    x = as_float(x)
    return functions.where(x < 0, math.pi, functions.where(x != x, functions.detach(x), 0))


@entry("view_as_real")
def as_pairs(x: Any) -> Any:
    return arranging.perhaps_a_view(joining.stack([x.real, x.imag], -1), x, "view_as_real")


@entry("view_as_complex")
def from_pairs(x: Any) -> Any:
    if not x.ndim or x.shape[-1] != 2:
        raise ShapeError(f"{user_place()}: view_as_complex needs a last axis of size 2, and {x.label} is {x.sizes}.")
    return arranging.perhaps_a_view(apply("complex", x[..., 0], x[..., 1]), x, "view_as_complex")
