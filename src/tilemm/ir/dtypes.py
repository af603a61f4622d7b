"""The number types, how they promote, and which of them can be multiplied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, reduce
from typing import Any

import numpy as np

from tilemm.errors import DTypeError


class Kind(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


@dataclass(frozen=True, eq=False)
class DType:
    """A number type. Each exists once, so types compare by identity."""

    name: str
    kind: Kind
    cuda: str
    size: int
    is_number: bool = False  # a Python number: it adapts to the array that it meets

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes  # only now, since that alone takes longer than importing tilemm may

        scalar: type[np.generic] = getattr(ml_dtypes, self.name)
        return np.dtype(scalar)

    @property
    def is_short_float(self) -> bool:
        return self.kind is Kind.FLOAT and self.size < 4

    @property
    def compute(self) -> DType:
        """The type in which a value is held between its load and its store."""
        return FLOAT32 if self.is_short_float else self

    @property
    def is_inexact(self) -> bool:
        """Floats and complex numbers, which are the types that have gradients."""
        return self.kind >= Kind.FLOAT

    @property
    def real(self) -> DType:
        """The type of each part of a complex array. Any other is its own."""
        return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(self, self)

    @property
    def complex(self) -> DType:
        """The complex type that an array of this one gives with a complex number."""
        return COMPLEX128 if self.real is FLOAT64 else COMPLEX64


ResultTypes = DType | tuple[DType | None, ...] | None  # that a caller asks of a function

BOOL = DType("bool", Kind.BOOL, "bool", 1)
INT8 = DType("int8", Kind.INTEGER, "i8", 1)
INT16 = DType("int16", Kind.INTEGER, "i16", 2)
INT32 = DType("int32", Kind.INTEGER, "i32", 4)
INT64 = DType("int64", Kind.INTEGER, "i64", 8)
UINT8 = DType("uint8", Kind.INTEGER, "u8", 1)
UINT16 = DType("uint16", Kind.INTEGER, "u16", 2)
UINT32 = DType("uint32", Kind.INTEGER, "u32", 4)
UINT64 = DType("uint64", Kind.INTEGER, "u64", 8)
E4M3 = DType("float8_e4m3fn", Kind.FLOAT, "e4m3", 1)
E5M2 = DType("float8_e5m2", Kind.FLOAT, "e5m2", 1)
FLOAT16 = DType("float16", Kind.FLOAT, "f16", 2)
BFLOAT16 = DType("bfloat16", Kind.FLOAT, "bf16", 2)
FLOAT32 = DType("float32", Kind.FLOAT, "float", 4)
FLOAT64 = DType("float64", Kind.FLOAT, "double", 8)
# No kernel sees these: see fusion/rewrites/complexes.py.
COMPLEX64 = DType("complex64", Kind.COMPLEX, "", 8)
COMPLEX128 = DType("complex128", Kind.COMPLEX, "", 16)

_INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
ARRAY_TYPES = {
    t.name: t for t in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64, E4M3, E5M2, *_INTEGERS, BOOL, COMPLEX64, COMPLEX128)
}
NUMBER_TYPES: dict[type, DType] = {
    bool: DType("Python bool", Kind.BOOL, "", 1, is_number=True),
    int: DType("Python int", Kind.INTEGER, "", 8, is_number=True),
    float: DType("Python float", Kind.FLOAT, "", 8, is_number=True),
    complex: DType("Python complex", Kind.COMPLEX, "", 16, is_number=True),
}
PLAIN_TYPES: dict[Kind, Any] = {dtype.kind: plain for plain, dtype in NUMBER_TYPES.items()}
_DEFAULTS = {Kind.BOOL: BOOL, Kind.INTEGER: INT64, Kind.FLOAT: FLOAT32, Kind.COMPLEX: COMPLEX64}


def resolve(spec: object, what: str) -> DType:
    """The type that `spec` names: a NumPy or torch dtype, or the name of one."""
    name = str(spec).removeprefix("torch.")
    if name not in ARRAY_TYPES and spec is not None:
        # torch and NumPy disagree on what these two names mean.
        if name in ("float", "int"):
            raise DTypeError(f"{what} is {name!r}, which is ambiguous. Write '{name}32' or '{name}64'.")
        try:
            name = np.dtype(spec).name  # type: ignore[call-overload]
        except (TypeError, ValueError, SyntaxError):
            name = str(spec)
    if name not in ARRAY_TYPES:
        raise DTypeError(f"{what} is {name}, which is not supported. Use one of {', '.join(ARRAY_TYPES)}.")
    return ARRAY_TYPES[name]


def promote(values: Sequence[tuple[DType, int]]) -> DType:
    """The common type of values given as (type, ndim), by torch's rule.

    Arrays with dimensions decide. Arrays with none, and after them numbers, count only if their kind is higher.
    """
    ranks = (
        [dtype for dtype, ndim in values if ndim > 0],
        [dtype for dtype, ndim in values if ndim == 0 and not dtype.is_number],
        [_DEFAULTS[dtype.kind] for dtype, _ in values if dtype.is_number],
    )
    return reduce(_promote_ranks, (reduce(_promote_pair, rank) for rank in ranks if rank))


def _promote_ranks(higher: DType, lower: DType) -> DType:
    if (higher.kind, lower.kind) == (Kind.FLOAT, Kind.COMPLEX):
        return higher.complex
    return lower if lower.kind > higher.kind else higher


def _promote_pair(a: DType, b: DType) -> DType:
    if Kind.COMPLEX in (a.kind, b.kind):
        return COMPLEX128 if FLOAT64 in (a.real, b.real) else COMPLEX64
    if a is b or a.kind is not b.kind:
        return max(a, b, key=lambda dtype: dtype.kind)
    if a.kind is Kind.INTEGER:
        common = ARRAY_TYPES[np.promote_types(a.numpy, b.numpy).name]
        if common.kind is Kind.FLOAT:
            raise DTypeError(f"no integer type holds both {a} and {b}. Convert one with .astype().")
        return common
    if a.size == b.size:
        return BFLOAT16 if a.size == 1 else FLOAT32
    return max(a, b, key=lambda dtype: dtype.size)


# Operand type -> the product's type. Operands of one byte may be mixed where this agrees.
PRODUCT_TYPES = {
    **{dtype: dtype for dtype in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT32, INT64)},
    **{E4M3: BFLOAT16, E5M2: BFLOAT16, INT8: INT32, UINT8: INT32},
}


def are_multiplied_as_they_are(a: DType, b: DType) -> bool:
    return a is b or (a.size == b.size == 1 and a.kind is b.kind)


def product_type(a: DType, b: DType, a_name: str, b_name: str) -> DType:
    """The `.dtype` of a product. It is summed in that type's `compute`."""
    for dtype, name in ((a, a_name), (b, b_name)):
        if dtype.real not in PRODUCT_TYPES and dtype is not INT16:
            supported = ", ".join(t.name for t in PRODUCT_TYPES)
            raise DTypeError(f"{name} is {dtype}, which cannot be multiplied. Convert it to one of {supported}.")
    if not are_multiplied_as_they_are(a, b):
        raise DTypeError(
            f"{a_name} @ {b_name} needs operands of one type, but {a_name} is {a} and {b_name} is {b}. "
            "Convert one of them before the call."
        )
    return INT32 if a is INT16 else PRODUCT_TYPES.get(a, a)
