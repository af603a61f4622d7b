"""A pointwise operation: its type rule, NumPy meaning, CUDA text and derivative.

CUDA text is the body of a function of `x`, `y` and `z`, which have the compute type `T`. A single expression
needs no `return`. Every entry must let NaN through.

A derivative is a function `(f, g, out, x, ...)` for each argument. It gets traced values, with `g` the gradient of
the result, and the other ops as attributes of `f`. None stands for a derivative that is zero everywhere.
For complex values it is the transpose of the differential, with no conjugate, so a holomorphic op needs no other rule.
A real argument takes the real part of what it gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any

from tilemm.errors import DTypeError
from tilemm.ir.dtypes import BOOL, FLOAT32, INT8, INT64, UINT64, DType, Kind, promote
from tilemm.ir.ops.on_parts import FORMULAS

LOG2_E = math.log2(math.e)
Derivative = Callable[..., Any]


class Rule(Enum):
    """How an op's types follow from its arguments'."""

    COMMON = auto()  # the arguments' common type
    SIGNED = auto()  # the same, but not for bools
    NUMERIC = auto()  # the same, and bools count as int8
    FLOAT = auto()  # integers become float32
    BITS = auto()  # integers and bools only
    SHIFT = auto()  # integers only
    COMPARE = auto()  # gives bool
    SELECT = auto()  # a condition, then values of a common type
    PART = auto()  # as COMMON, but real for complex arguments
    JOIN = auto()  # complex, from real arguments


@dataclass(frozen=True)
class Op:
    name: str
    _: KW_ONLY
    arity: int = 1
    rule: Rule
    numpy: Callable[..., Any]
    cuda: str
    gradients: tuple[Derivative | None, ...] = ()  # none at all if it is flat
    cuda_integer: str | None = None  # where integers need other text than floats
    # For float32 values on their way to a result of 16 bits or fewer; see docs/numerics.md for the errors.
    cuda_fast: str | None = None
    python: Callable[..., Any] | None = None  # its meaning on Python numbers, where `numpy` is not that
    cost: int = 1  # roughly the float32 instructions of `cuda`
    fast_cost: int = 1

    def types(self, args: Sequence[tuple[DType, int]]) -> tuple[tuple[DType, ...], DType]:
        """From each argument's (type, ndim): the types to convert the arguments to, and the result's."""
        if self.rule is Rule.SELECT:
            common = promote(args[1:])
            return (BOOL, common, common), common
        common = promote(args)
        if common.kind is Kind.COMPLEX:
            self.check_takes_complex()
        if self.rule is Rule.JOIN:
            return (common.complex,) * self.arity, common.complex
        if self.rule is Rule.COMPARE:
            # A Python int need not fit the array that it is compared with.
            if common.kind is Kind.INTEGER and common is not UINT64 and any(t.is_number for t, _ in args):
                common = INT64
            return (common, common), BOOL
        if self.rule in (Rule.BITS, Rule.SHIFT) and common.kind is Kind.FLOAT:
            raise DTypeError(f"{self.name} needs integers or bools, but got {common}. Use .astype() first.")
        if self.rule is Rule.SIGNED and common is BOOL:
            raise DTypeError(f"{self.name} is not defined for bools. Use ~ or ^, or .astype() first.")
        if self.rule is Rule.FLOAT and not common.is_inexact:
            common = FLOAT32
        if self.rule in (Rule.NUMERIC, Rule.SHIFT) and common is BOOL:
            common = INT8
        return (common,) * self.arity, common.real if self.rule is Rule.PART else common

    def check_takes_complex(self) -> None:
        if self.name not in FORMULAS or self.rule is Rule.JOIN:
            raise DTypeError(f"{self.name} is not defined for complex values. Apply it to their .real, .imag or abs().")
