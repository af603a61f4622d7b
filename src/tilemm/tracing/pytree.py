"""Nests of tuples, lists and dicts, as a fused function takes and returns them. All else is a leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

NESTS = (tuple, list, dict)


def items(nest: Any) -> Iterable[tuple[Any, Any]]:
    return nest.items() if isinstance(nest, dict) else enumerate(nest)


def outline(nest: Any) -> tuple[Any, ...]:
    """What tells one level of a nest from another's, whatever it holds."""
    return (dict, *nest) if isinstance(nest, dict) else (type(nest), len(nest))


def structure(value: Any, of_leaf: Callable[[Any], Any]) -> Any:
    """A key for the whole nest."""
    if isinstance(value, NESTS):
        return outline(value), *(structure(item, of_leaf) for _, item in items(value))
    return of_leaf(value)


def leaves(value: Any) -> list[Any]:
    return [leaf for _, item in items(value) for leaf in leaves(item)] if isinstance(value, NESTS) else [value]


def named_leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    """Each leaf, with what the user would call it."""
    if isinstance(value, NESTS):
        return [found for key, item in items(value) for found in named_leaves(f"{name}[{key!r}]", item)]
    return [(name, value)]


def substituted(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same nest, with each leaf changed, in the order of `leaves`."""
    if not isinstance(value, NESTS):
        return change(value)
    changed = [substituted(item, change) for _, item in items(value)]
    if isinstance(value, dict):
        return dict(zip(value, changed, strict=True))
    if hasattr(value, "_make"):
        return value._make(changed)
    return changed if isinstance(value, list) else tuple(changed)


def filled(form: Any, values: Iterator[Any]) -> Any:
    """The same nest, with the next value in place of each leaf."""
    return substituted(form, lambda _: next(values))
