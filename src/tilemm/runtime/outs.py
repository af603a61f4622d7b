"""A call's `out`, and the checks that it can take the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilemm.errors import DTypeError, ShapeError
from tilemm.interop.registry import SUPPORTED
from tilemm.ir.dtypes import DType, Kind, ResultTypes
from tilemm.ir.graph import Program
from tilemm.ir.primitives import Product
from tilemm.ir.shapes import Shape
from tilemm.plan.tensors import Layout
from tilemm.runtime.arguments import adapter_of
from tilemm.runtime.overlap import overlaps_itself


def outs_of(out: Any) -> Sequence[Any]:
    if out is None:
        return ()
    return out if isinstance(out, tuple | list) else (out,)


def readable_out(out: Any) -> Any:
    adapter = adapter_of(out)
    if not adapter:
        raise DTypeError(
            f"out is a {type(out).__name__}. Pass a {SUPPORTED} array with the result's shape, or a tuple of them."
        )
    return adapter.read(out)[0]


def check_types(types: tuple[DType, ...], asked: ResultTypes) -> None:
    wanted = asked if isinstance(asked, tuple) else (asked,) * len(types)
    if len(wanted) != len(types) or any(one not in (None, other) for one, other in zip(wanted, types, strict=True)):
        found = ", ".join(dtype.name for dtype in types)
        raise DTypeError(f"out is {found}, but out_dtype is {asked}. Make them agree, or omit out_dtype.")


def requantises(program: Program) -> bool:
    """An integer product goes through float scales on its way back to integers."""
    kinds = {node.dtype.kind for node in program.nodes if isinstance(node.op, Product)}
    return kinds == {Kind.INTEGER}


def check_no_truncation(own: Sequence[DType], outs: Sequence[Layout], asked: ResultTypes) -> None:
    named = asked if isinstance(asked, tuple) else (asked,) * len(outs)
    for dtype, out, name in zip(own, outs, named, strict=False):
        if dtype.kind is Kind.FLOAT and out.dtype.kind < Kind.FLOAT and name is None:
            raise DTypeError(
                f"The result is {dtype}, and an out of {out.dtype} would truncate it. "
                f"If that is meant, say so with out_dtype or .astype('{out.dtype}')."
            )


def check_out(name: str, out: Layout, shape: Shape) -> None:
    if out.shape != shape:
        raise ShapeError(f"{name} is {out.shape}, but the result is {shape}. Pass an out of that shape.")
    if overlaps_itself(out):
        raise ShapeError(
            f"{name} has shape {out.shape} and strides {out.strides}, so some of its elements share memory. "
            "Pass an array that is not broadcast or expanded."
        )
