"""What a function's text means depends on whose arrays it gets. A Dialect is the part of that library which says so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

from tilemm.ir.dtypes import BOOL, DType, promote
from tilemm.ir.values import Value


class Library(Enum):
    NUMPY = auto()
    TORCH = auto()
    JAX = auto()
    TENSORFLOW = auto()
    OTHER = auto()  # CuPy, and the array API: as NumPy, but with no scalars that are not arrays

    @property
    def writes_in_place(self) -> bool:
        return self not in (Library.JAX, Library.TENSORFLOW)


@dataclass(frozen=True)
class Dialect:
    """A trace is made for each, so a subclass has a field for each mode in which a call can begin."""

    library: Library = Library.OTHER
    array_class: type = object  # of a computed array
    stand_in_class: ClassVar[Any] = None  # where a subclass of stand_ins.ArrayStandIn is needed

    def own_dtype(self, dtype: DType) -> Any:
        """The library's object for this type, if that is not NumPy's."""
        return None

    def common_operand_type(self, a: DType, b: DType) -> DType | None:
        """To which the library's own product promotes these, or None if it refuses them. This is the array API's."""
        if self.library is not Library.OTHER or a.is_inexact != b.is_inexact or BOOL in (a, b):
            return None
        return promote([(a, 1), (b, 1)])

    def autocast(self) -> DType | None:
        """The type that the library asks of products at this point of the function."""
        return None

    def tracks_gradients(self) -> bool:
        """At this point of the function."""
        return True

    def attach_gradients(self, made: list[Any]) -> None:
        """Gets stand-ins that were made while gradients were off. The library may have given some a derivative."""

    def lower(
        self, scope: Any, shown: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """The result of one of the library's functions that spellings.py lacks, or else NotImplemented."""
        return NotImplemented

    def trace_again(self, scope: Any, error: Exception, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a function that failed on stand-ins: its result if the library's own tracer can take it."""
        raise error

    def call_own(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The result of one of tilemm's functions on the values of that tracer, or else NotImplemented."""
        return NotImplemented

    def making_arrays(self, scope: Any) -> AbstractContextManager[Any]:
        """Within it, the library's functions that make an array from nothing give traced ones."""
        return nullcontext()


def library_of(value: object) -> Library:
    dialect = getattr(value.scope, "dialect", None) if isinstance(value, Value) else None
    return dialect.library if dialect else Library.OTHER
