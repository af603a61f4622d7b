"""Nests of tuples, lists and dicts, as a fused function takes and returns them. All else is a leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

_PLAIN_MARK = "tilemm.Quantized"


def _plain_form(packed: Packed) -> tuple[Any, ...]:
    """For code that knows only Python's own nests. Dynamo would guard a method on each weight's classes."""
    return _PLAIN_MARK, packed._text, packed._parts, packed._is_transposed


class Packed:
    """A quantised array, as a nest of its parts. quant/ has the class that users see, and quantized.py the text."""

    users_class: ClassVar[type[Packed]]

    def __init__(self, text: str, parts: dict[str, Any], is_transposed: bool = False) -> None:
        self._text, self._parts, self._is_transposed = text, parts, is_transposed

    _tilemm_plain = property(_plain_form)  # for the quick reader

    def _with_parts(self, parts: Iterable[Any]) -> Any:
        return Packed.users_class(self._text, dict(zip(self._parts, parts, strict=True)), self._is_transposed)


_CONTAINERS = (tuple, list, dict)
NESTS = (*_CONTAINERS, Packed)


def items(nest: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(nest, Packed):
        return nest._parts.items()
    return nest.items() if isinstance(nest, dict) else enumerate(nest)


def outline(nest: Any) -> tuple[Any, ...]:
    """What tells one level of a nest from another's, whatever it holds."""
    if isinstance(nest, Packed):
        return Packed, nest._text, nest._is_transposed
    return (dict, *nest) if isinstance(nest, dict) else (type(nest), len(nest))


def structure(value: Any, of_leaf: Callable[[Any], Any]) -> Any:
    """A key for the whole nest."""
    if isinstance(value, NESTS):
        return outline(value), *(structure(item, of_leaf) for _, item in items(value))
    return of_leaf(value)


def leaves(value: Any, opens_packed: bool = True) -> list[Any]:
    if not isinstance(value, NESTS if opens_packed else _CONTAINERS):
        return [value]
    return [leaf for _, item in items(value) for leaf in leaves(item, opens_packed)]


def named_leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    """Each leaf, with what the user would call it."""
    if isinstance(value, Packed):
        return [(f"{name}.{key}", part) for key, part in items(value)]
    if isinstance(value, NESTS):
        return [found for key, item in items(value) for found in named_leaves(f"{name}[{key!r}]", item)]
    return [(name, value)]


def substituted(value: Any, change: Callable[[Any], Any], opens_packed: bool = True) -> Any:
    """The same nest, with each leaf changed, in the order of `leaves`."""
    if not isinstance(value, NESTS if opens_packed else _CONTAINERS):
        return change(value)
    return _rebuilt(value, [substituted(item, change, opens_packed) for _, item in items(value)])


def _rebuilt(value: Any, changed: list[Any]) -> Any:
    if isinstance(value, Packed):
        return value._with_parts(changed)
    if isinstance(value, dict):
        return dict(zip(value, changed, strict=True))
    if hasattr(value, "_make"):
        return value._make(changed)
    return changed if isinstance(value, list) else tuple(changed)


def filled(form: Any, values: Iterator[Any]) -> Any:
    """The same nest, with the next value in place of each leaf."""
    return substituted(form, lambda _: next(values))


def as_plain(value: Any) -> Any:
    """With only tuples, lists and dicts."""
    return substituted(value, lambda leaf: _plain_form(leaf) if isinstance(leaf, Packed) else leaf, opens_packed=False)


def from_plain(value: Any) -> Any:
    if not isinstance(value, _CONTAINERS):
        return value
    if isinstance(value, tuple) and value and isinstance(value[0], str) and value[0] == _PLAIN_MARK:
        return Packed.users_class(value[1], dict(value[2]), value[3])
    return _rebuilt(value, [from_plain(item) for _, item in items(value)])
