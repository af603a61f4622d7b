"""The stand-in for a NumPy array. One that the function made from nothing gives Python its values."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tilemm.errors import TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import DType, resolve
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.stand_ins import ArrayStandIn


class NumpyStandIn(ArrayStandIn):
    @property
    def is_made(self) -> bool:
        return bool(self.scope.is_open and self.node in self.scope.made)

    def _value(self) -> Any:
        return self.scope.made.value(self.node) if self.is_made else super().__bool__()

    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(self._value())

    def __float__(self) -> float:  # type: ignore[override]
        return float(self._value())

    def __int__(self) -> int:  # type: ignore[override]
        return int(self._value())

    def __complex__(self) -> complex:  # type: ignore[override]
        return complex(self._value())

    def __index__(self) -> int:
        return operator.index(self._value())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:  # type: ignore[override]
        if not self.is_made:
            raise TraceError(
                f"{user_place()}: NumPy needs the values of {self.label} here, but arrays have no values while a "
                "function is traced. If it meets an array that the function captured from outside, pass that as an "
                "argument. Write .astype(t) in place of np.float32(x) and the like."
            )
        return np.array(self._value(), dtype, copy=copy)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._value()) if self.is_made and self.ndim == 1 else super().__iter__()

    def __hash__(self) -> int:
        return hash(self._value()) if self.is_made and not self.ndim else object.__hash__(self)

    def __format__(self, spec: str) -> str:
        return format(self._value(), spec) if self.is_made and not self.ndim else super().__format__(spec)

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class LikeNumpy(Dialect):
    """For NumPy, and for a library that promotes as it does."""

    def common_operand_type(self, a: DType, b: DType) -> DType | None:
        return resolve(np.matmul.resolve_dtypes((a.numpy, b.numpy, None))[-1], "The operands' common type")


@dataclass(frozen=True)
class NumpyDialect(LikeNumpy):
    library: Library = Library.NUMPY
    array_class: type = np.ndarray
    stand_in_class: ClassVar[Any] = NumpyStandIn
