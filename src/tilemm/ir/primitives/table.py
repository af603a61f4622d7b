"""The table itself, and what its entries' rules share."""

from __future__ import annotations

import sys
from typing import TypeVar

from tilemm.errors import ShapeError
from tilemm.ir.dtypes import NUMBER_TYPES
from tilemm.ir.rules import Primitive, Typed

PRIMITIVES: dict[str, type[Primitive]] = {}
_Defined = TypeVar("_Defined", bound=type[Primitive])


def at_least(count: int) -> range:
    """An arity with no upper limit."""
    return range(count, sys.maxsize)


def primitive(kind: _Defined) -> _Defined:
    PRIMITIVES[kind.name] = kind
    return kind


def are_arrays(*nodes: Typed) -> bool:
    return not any(node.dtype.is_number for node in nodes)


def are_sizes(*nodes: Typed) -> bool:
    return all(node.dtype is NUMBER_TYPES[int] for node in nodes)


def check_agreement(agree: bool) -> None:
    if not agree:
        raise ShapeError("These arrays do not fit the program that they were given to. Trace it again.")
