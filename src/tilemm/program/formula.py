"""A Formula: what a stage computes for one element, as straight-line steps with explicit types.

It holds no shapes and no layout. The CPU backend interprets it and the code generator turns it into CUDA.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilemm.program.dtypes import DType


@dataclass(frozen=True)
class Step:
    """`op` is an entry of the op table, or one of:

    product   the finished sum
    input     input number `detail`, widened to its compute type
    scalar    run-time scalar number `detail`
    literal   the number whose repr is `detail`
    convert   the argument, rounded to `dtype` and widened to that type's compute type
    """

    op: str
    args: tuple[int, ...]
    dtype: DType
    detail: int | str = 0


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]
    value: int  # the step that is stored
    result: DType  # and the type that it is rounded to on the way
    sum_type: DType | None  # None where there is no product

    @staticmethod
    def product_alone(sum_type: DType) -> Formula:
        return Formula((Step("product", (), sum_type),), 0, sum_type, sum_type)

    @staticmethod
    def copy(dtype: DType) -> Formula:
        return Formula((Step("input", (), dtype.compute),), 0, dtype, None)
