"""Reading and writing at indices. A negative one counts from the end. One out of range reads NaN, or 0 for integers,
and writes nothing."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from tilemm.errors import DTypeError, ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, INT64, UINT64, Kind
from tilemm.ir.primitives import Position, Take, Transpose
from tilemm.ir.primitives.gathers import is_chosen, is_inside
from tilemm.ir.subscripts import WHOLE
from tilemm.ir.values import ArrayValue, NumberValue, Value, array_argument, nodes_of
from tilemm.tracing import arranging, functions, making, reducing, scanning
from tilemm.tracing.dialect import Library, library_of

_OUTSIDE = 2**62


def take_along_axis(z: Any, indices: Any, axis: Any = -1) -> Any:
    """z's elements at these positions along one axis. Along the others, z and `indices` are broadcast together."""
    z, indices, axis = _along("take_along_axis", z, indices, axis)
    return z.sibling(Take(axis), z, indices, name=f"{z.label}[...]")


def add_along_axis(z: Any, indices: Any, values: Any, axis: Any) -> Any:
    """z, with each value added where `take_along_axis` would read it."""
    z, indices, axis = _along("a scatter", z, indices, axis)
    indices, values = _spread(z, indices, values, axis)
    if z.type_ is BOOL:
        return z | (Take(axis).scattered(values.converted(INT64), indices, z) != 0)
    return z + Take(axis).scattered(values, indices, z)


def put_along_axis(z: Any, indices: Any, values: Any, axis: Any) -> Any:
    """z, with each value where `take_along_axis` would read it. The last wins a place that several are sent to."""
    z, indices, axis = _along("a scatter", z, indices, axis)
    indices, values = _spread(z, indices, values, axis)
    size, count, scope = z.shape[axis], indices.shape[axis], z.scope
    if count == 0:
        return arranging.copied(z)
    if count == 1:
        return functions.where(is_chosen(scope.positions(size, axis, z.ndim), indices, size), values, z)
    chosen = is_chosen(scope.positions(size, axis, z.ndim + 1), indices[(slice(None),) * axis + (None,)], size)
    last = reducing.max(functions.where(chosen, scope.positions(count, axis + 1, z.ndim + 1), -1), axis + 1)
    return functions.where(last < 0, z, take_along_axis(values, functions.where(last < 0, _OUTSIDE, last), axis))


def take(x: Any, indices: Any, axis: Any = 0) -> Any:
    """Whole slices of x: the axes of `indices` take the place of that axis."""
    return items(x, (slice(None),) * arranging.axis_of(x, axis) + (indices,))


def stored(x: Any, axis: int) -> Any:
    """x, rounded and read back from memory. Kernels that each worked it out anew could differ in its last bit."""
    return take_along_axis(x.converted(x.type_), x.scope.positions(x.shape[axis], axis, x.ndim), axis)


def diagonal(x: Any, offset: Any = 0) -> Any:
    """Of the last two axes."""
    square = x[..., :, offset:] if offset >= 0 else x[..., -offset:, :]
    square = square if square.shape[-2] <= square.shape[-1] else square.mT
    positions = x.scope.positions(square.shape[-2], x.ndim - 2, x.ndim)
    return arranging.perhaps_a_view(take_along_axis(square, positions, -1)[..., 0], x, "a diagonal")


def _along(what: str, z: Any, indices: Any, axis: Any) -> tuple[Any, Any, int]:
    z, indices = array_argument(what, z), _checked(z, indices)
    if z.ndim != indices.ndim:
        raise ShapeError(
            f"{user_place()}: {what} needs indices with as many axes as {z.label}, which has {z.ndim}. "
            f"They have {indices.ndim}: add one with [..., None]."
        )
    return z, indices, arranging.axis_of(z, axis)


def _checked(x: Any, indices: Any) -> Any:
    if isinstance(indices, range):
        return making.arange(x.scope, indices.start, indices.stop, indices.step, INT64)
    if isinstance(indices, list | tuple):
        listed = np.array([int(i) if isinstance(i, NumberValue) else i for i in indices])
        if listed.size and listed.dtype.kind not in "iu":
            raise DTypeError(f"{user_place()}: a list of indices must hold ints, and this is {indices}.")
        return making.listed(x.scope, listed.ravel().tolist(), listed.shape, INT64)
    _, (_, node) = nodes_of("an index", x, indices)
    indices = array_argument("an index", x.scope.wrap(node))
    if indices.type_ is BOOL:
        raise TraceError(f"{user_place()}: with a mask as a subscript, the shape depends on values. Use tm.where.")
    if indices.type_.kind is not Kind.INTEGER:
        raise DTypeError(f"{user_place()}: {indices.label} is {indices.type_}, and indices must be integers.")
    return functions.minimum(indices, _OUTSIDE).converted(INT64) if indices.type_ is UINT64 else indices


def _spread(z: Any, indices: Any, values: Any, axis: int) -> tuple[Any, Any]:
    """Both with all the axes that they need."""
    sizes = [indices.shape[axis] if number == axis else size for number, size in enumerate(z.shape)]
    needed = [1 if own == 1 and number != axis else sizes[number] for number, own in enumerate(indices.shape)]
    return arranging.expand(indices, needed), arranging.fitted(values, sizes, z.type_, z.scope)


# ---- Subscripts with arrays among them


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
            flat, inside = (
                flat * size + functions.where(index < 0, index + size, index),
                is_inside(index, size) & inside,
            )
        return functions.where(inside, flat, _OUTSIDE)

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
            raise ShapeError(
                f"{user_place()}: a mask of shape {known.shape} does not fit {x.label}, which is {x.sizes}."
            )
        if entry is None or known.sum() <= making.MOST_LISTED:
            entries += [indices.tolist() for indices in known.nonzero()]
            continue
        chosen = entry.reshaped((-1,))
        places = functions.where(chosen, scanning.running(operator.add, chosen.converted(INT64), 0) - 1, _OUTSIDE)
        flat = add_along_axis(x.scope.zeros([known.sum()], INT64), places, x.scope.positions(known.size), 0)
        entries += [flat // math.prod(known.shape[axis + 1 :]) % size for axis, size in enumerate(known.shape)]
    return tuple(entries)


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
    widths = [skipped if e is ... else int(e is None or isinstance(e, slice) or _is_array(e)) for e in given]
    arrays = [number for number, entry in enumerate(given) if _is_array(entry)]
    axes = [sum(widths[:number]) for number in arrays]
    if library_of(x) is Library.TORCH:
        together = axes[-1] - axes[0] == len(axes) - 1
    else:  # an int counts as an array too
        chosen = [n for n, entry in enumerate(given) if not (entry is None or entry is ... or isinstance(entry, slice))]
        together = chosen[-1] - chosen[0] == len(chosen) - 1
    return _Selection(view, axes, [_checked(x, given[number]) for number in arrays], axes[0] if together else 0)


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
    is_mask, is_one = isinstance(key, ArrayValue) and key.type_ is BOOL, not isinstance(values, list | tuple)
    rest = x.shape[key.ndim :] if is_mask else ()  # what one true element of the mask selects
    own = getattr(values, "shape", ()) if is_mask else ()
    is_one = is_one and math.prod(own[: max(0, len(own) - len(rest))]) == 1
    if is_mask and (is_one or not _is_made(key)):
        if x.shape[: key.ndim] != key.shape:
            raise ShapeError(f"{user_place()}: a mask of shape {key.sizes} does not fit {x.label}, which is {x.sizes}.")
        if not is_one:
            raise TraceError(f"{user_place()}: all places of a mask must get the same values. Use tm.where.")
        value = arranging.fitted(values, rest, x.type_, x.scope)
        return functions.where(key[(...,) + (None,) * (x.ndim - key.ndim)], x + value if accumulate else value, x)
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
    if set(view.path[len(x.path)].op.subscripts) == {WHOLE}:
        return changed
    whole = arranging.copied(x)
    x.scope.write(_selection(whole, key).view, changed)
    return whole
