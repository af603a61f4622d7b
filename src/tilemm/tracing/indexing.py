"""Subscripts with arrays among them, which NumPy calls advanced indexing."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, INT64
from tilemm.ir.primitives import Position, Transpose
from tilemm.ir.primitives.gathers import is_inside
from tilemm.ir.subscripts import WHOLE
from tilemm.ir.values import ArrayValue, Value
from tilemm.tracing import arranging, functions, making, scanning
from tilemm.tracing.dialect import Library, library_of
from tilemm.tracing.gathering import OUTSIDE, add_along_axis, checked_indices, put_along_axis, take_along_axis


def take(x: Any, indices: Any, axis: Any = 0) -> Any:
    """Whole slices of x: the axes of `indices` take the place of that axis."""
    return items(x, (slice(None),) * arranging.axis_of(x, axis) + (indices,))


def selects_by_value(key: Any) -> bool:
    return any(map(_is_array, key if isinstance(key, tuple) else (key,)))


def _is_array(entry: Any) -> bool:
    if isinstance(entry, ArrayValue):  # an int that the function made is known, and so gives a view
        return bool(entry.ndim or entry.type_ is BOOL or not _is_made(entry))
    return isinstance(entry, list | tuple | range) or (not isinstance(entry, Value) and np.ndim(entry) > 0)


class _Selection(NamedTuple):
    view: Any  # what the other subscripts leave
    axes: list[int]  # of that, which arrays index
    indices: list[Any]
    at: int  # where their axes are in the result

    @property
    def order(self) -> Transpose:
        """Brings the indexed axes to the front."""
        return Transpose((*self.axes, *(axis for axis in range(self.view.ndim) if axis not in self.axes)))

    def table(self) -> Any:
        """The view with one axis, the first, in place of the indexed ones."""
        turned, count = self.view.derived(self.order), len(self.axes)
        return turned if count == 1 else turned.reshaped((math.prod(turned.shape[:count]), *turned.shape[count:]))

    def flat(self) -> Any:
        """The indices into that axis."""
        if len(self.axes) == 1:
            return self.indices[0]
        flat: Any = 0
        inside: Any = True
        for axis, given in zip(self.axes, self.indices, strict=True):
            size, index = self.view.shape[axis], given.converted(INT64)
            flat = flat * size + functions.where(index < 0, index + size, index)
            inside = is_inside(index, size) & inside
        return functions.where(inside, flat, OUTSIDE)

    def is_one_a_row(self) -> bool:
        """`z[arange(len(z)), labels]`, which needs no merging of z's axes."""
        if self.axes != [0, 1] or any(
            index.ndim != 1 or index.shape[0] != self.view.shape[0] for index in self.indices
        ):
            return False
        return bool(self.view.scope.nodes[self.indices[0].node].op == Position(0))

    def labels(self) -> Any:
        return self.indices[1][(slice(None),) + (None,) * (self.view.ndim - 1)]


def _without_known_masks(x: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """A mask that no argument has a part in stands for the indices at which it is true."""
    entries: list[Any] = []
    for number, entry in enumerate(given):
        if isinstance(entry, list) and entry and all(type(one) is bool for one in entry):
            known, entry = np.array(entry), None
        elif _is_made(entry) and entry.type_ is BOOL and entry.ndim:
            known = x.scope.made.value(entry.node)
        else:
            entries.append(entry)
            continue
        counts_back = any(one is ... for one in given[:number])
        first = x.ndim - _axes_indexed(given[number:]) if counts_back else _axes_indexed(given[:number])
        if x.shape[first : first + known.ndim] != known.shape:
            raise _mask_misfit(known.shape, x)
        if entry is None or known.sum() <= making.MOST_LISTED:
            entries += [indices.tolist() for indices in known.nonzero()]
            continue
        chosen = entry.reshaped((-1,))
        places = functions.where(chosen, scanning.scan(operator.add, chosen.converted(INT64), 0) - 1, OUTSIDE)
        flat = add_along_axis(x.scope.zeros([known.sum()], INT64), places, x.scope.positions(known.size), 0)
        entries += [flat // math.prod(known.shape[axis + 1 :]) % size for axis, size in enumerate(known.shape)]
    return tuple(entries)


def _mask_misfit(mask_shape: tuple[int, ...], x: Any) -> ShapeError:
    return ShapeError(f"{user_place()}: a mask of shape {mask_shape} does not fit {x.label}, which is {x.sizes}.")


def _axes_indexed(entries: tuple[Any, ...]) -> int:
    masks = [entry for entry in entries if isinstance(entry, ArrayValue) and entry.type_ is BOOL]
    return sum(entry is not None and entry is not ... for entry in entries) + sum(mask.ndim - 1 for mask in masks)


def _is_made(entry: Any) -> bool:
    if not isinstance(entry, ArrayValue) or (made := getattr(entry.scope, "made", None)) is None:
        return False
    return not made.depends_on_arguments(entry.node) if library_of(entry) is Library.TORCH else entry.node in made


def _selection(x: Any, key: Any) -> _Selection:
    given = _without_known_masks(x, key if isinstance(key, tuple) else (key,))
    view = ArrayValue.__getitem__(x, tuple(slice(None) if _is_array(entry) else entry for entry in given))
    skipped = x.ndim - sum(entry is not None and entry is not ... for entry in given)
    # How many of the view's axes each subscript leaves.
    widths = [skipped if e is ... else int(e is None or isinstance(e, slice) or _is_array(e)) for e in given]
    arrays = [number for number, entry in enumerate(given) if _is_array(entry)]
    axes = [sum(widths[:number]) for number in arrays]
    if library_of(x) is Library.TORCH:
        together = axes[-1] - axes[0] == len(axes) - 1
    else:  # an int counts as an array too
        chosen = [n for n, entry in enumerate(given) if not (entry is None or entry is ... or isinstance(entry, slice))]
        together = chosen[-1] - chosen[0] == len(chosen) - 1
    return _Selection(view, axes, [checked_indices(x, given[number]) for number in arrays], axes[0] if together else 0)


def _moved(ndim: int, count: int, at: int) -> Transpose:
    """Takes the first `count` axes to `at`."""
    return Transpose((*range(count, count + at), *range(count), *range(count + at, ndim)))


def items(x: Any, key: Any) -> Any:
    """`x[key]`, by the rules of x's library."""
    chosen = _selection(x, key)
    if chosen.is_one_a_row():
        return arranging.copied(take_along_axis(chosen.view, chosen.labels(), 1)[:, 0])
    table, flat = chosen.table(), chosen.flat()
    indices = flat if flat.ndim else flat[None]
    table = table[(slice(None),) + (None,) * (indices.ndim - 1)]
    found = take_along_axis(table, indices[(...,) + (None,) * (table.ndim - indices.ndim)], 0)
    if not flat.ndim:  # the libraries take a scalar for an int
        return arranging.perhaps_a_view(found[0], x, "a slice at a computed index") if found.ndim > 1 else found[0]
    return arranging.copied(found.derived(_moved(found.ndim, flat.ndim, chosen.at)))


def with_items(x: Any, key: Any, values: Any, accumulate: bool = False) -> Any:
    """What x would be after `x[key] = values`, or with every value added."""
    if isinstance(key, ArrayValue) and key.type_ is BOOL:
        rest, given = x.shape[key.ndim :], getattr(values, "shape", ())  # one true element selects the rest
        is_same_for_all = (
            not isinstance(values, list | tuple) and math.prod(given[: max(0, len(given) - len(rest))]) == 1
        )
        if is_same_for_all or not _is_made(key):
            if x.shape[: key.ndim] != key.shape:
                raise _mask_misfit(key.sizes, x)
            if not is_same_for_all:
                raise TraceError(f"{user_place()}: all places of a mask must get the same values. Use tm.where.")
            value = arranging.fitted(values, rest, x.type_, x.scope)
            return functions.where(key[(...,) + (None,) * (x.ndim - key.ndim)], x + value if accumulate else value, x)
    return _with_selected(x, key, values, accumulate)


def _with_selected(x: Any, key: Any, values: Any, accumulate: bool) -> Any:
    chosen, put = _selection(x, key), add_along_axis if accumulate else put_along_axis
    view, rest = chosen.view, chosen.table().shape[1:]
    if chosen.is_one_a_row():
        changed = put(
            view, chosen.labels(), arranging.fitted(values, (view.shape[0], *rest), x.type_, x.scope)[:, None], 1
        )
    else:
        flat, at = chosen.flat(), chosen.at
        values = arranging.fitted(values, (*rest[:at], *flat.shape, *rest[at:]), x.type_, x.scope)
        count = math.prod(flat.shape)
        values = values.derived(_moved(values.ndim, flat.ndim, at).inverse).reshaped((count, *rest))
        changed = put(chosen.table(), flat.reshaped((count, *[1] * len(rest))), values, 0)
        changed = changed.reshaped(view.derived(chosen.order).shape).derived(chosen.order.inverse)
    if set(view.path[len(x.path)].op.subscripts) == {WHOLE}:  # the view is all of x
        return changed
    whole = arranging.copied(x)
    x.scope.write(_selection(whole, key).view, changed)
    return whole
