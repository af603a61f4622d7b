"""The structs in a kernel's parameters. Each is declared once, in the params.py beside the header that uses it.

The header says `TM_FIELDS(Name);` where the fields belong, and plan/parameters.py packs the same declaration.
"""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, get_type_hints


class CudaType(Protocol):
    @property
    def cuda(self) -> str: ...


Constant = int | bool | CudaType | Enum  # a member of a kernel's `Cfg`
U32 = Annotated[int, "u32"]
U64 = Annotated[int, "u64"]
I64 = Annotated[int, "i64"]


class Field(NamedTuple):
    name: str
    kind: str  # in C++
    length: str = ""  # of an array, in C++

    def __str__(self) -> str:
        return f"{self.kind} {self.name}[{self.length}];" if self.length else f"{self.kind} {self.name};"


class Struct:
    """A subclass is a dataclass. A field's annotation is a Struct, or is Annotated with its C++ type and length."""

    alignment: ClassVar[int] = 1  # at the least

    @classmethod
    @cache
    def fields(cls) -> tuple[Field, ...]:
        hints = get_type_hints(cls, include_extras=True)
        del hints["alignment"]
        return tuple(Field(name, *getattr(hint, "__metadata__", ()) or [hint.__name__]) for name, hint in hints.items())

    @classmethod
    def cuda(cls) -> str:
        fields = " ".join(map(str, cls.fields()))
        return f"alignas({cls.alignment}) {fields}" if cls.alignment > 1 else fields

    def members(self) -> list[tuple[Field, Any]]:
        return [(field, getattr(self, field.name)) for field in self.fields()]
