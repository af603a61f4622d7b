"""The same elements in another shape: reshapes, broadcasts, repeats and joins. Sizes can be ints or traced ones."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, DType, Kind, promote
from tilemm.ir.graph import Node
from tilemm.ir.primitives import Array, Assemble, Broadcast, Index, Product, Transpose
from tilemm.ir.subscripts import WHOLE, axis_groups
from tilemm.ir.values import ArrayValue, Scope, array_argument, nodes_of
from tilemm.tracing.reducing import checked_axes


def axis_of(x: ArrayValue, axis: Any) -> int:
    return checked_axes(x, operator.index(axis))[0]


# ---- Copies and views


def copied(x: Any) -> Any:
    """The same values, which an in-place operator on either does not change in the other."""
    return x.scope.wrap(x.node)


def row_major_copy(x: Any) -> Any:
    copy = copied(x)
    copy.memory.storage.is_row_major = True
    return copy


def laid_out_like(fresh: Any, x: Any) -> Any:
    """For a new array that has x's order in memory."""
    fresh.memory.storage.is_row_major = fresh.ndim < 2 or _is_contiguous(x)
    return fresh


def perhaps_a_view(result: Any, x: Any, what: str) -> Any:
    """A copy of `result`. Once it or x is changed in place, using the other is refused."""
    copy = copied(result)
    copy.memory.storage.may_be(x.memory.storage, f"{what} shares the memory of {x.label}")
    return copy


def contiguous(x: Any) -> Any:
    """torch gives the tensor itself if it is contiguous, and otherwise a copy."""
    if _is_contiguous(x):
        return x
    result = perhaps_a_view(x, x, ".contiguous()")
    result.memory.storage.is_row_major = True
    return result


def _is_contiguous(x: Any) -> bool:
    """Whatever the arguments' strides are."""
    storage = x.memory.storage
    if storage.argument is not None or not keeps_order(x):
        return False
    if storage.is_row_major is not None:
        return bool(storage.is_row_major)
    return _is_computed_in_rows(x.scope.nodes, x.memory.first_node)


def _is_computed_in_rows(nodes: Sequence[Node], position: int) -> bool:
    """NumPy and torch give most results the order in memory of what they are computed from."""
    waiting, seen = [position], {position}
    while waiting:
        node = nodes[waiting.pop()]
        if node.ndim < 2 or (isinstance(node.op, Product) and node.ndim < 4):
            continue
        if isinstance(node.op, Array | Transpose):
            return False
        waiting += (new := set(node.args) - seen)
        seen |= new
    return True


def keeps_order(x: Any) -> bool:
    """Whether x is contiguous if the array that it is a view of is."""
    return all(_keeps_contiguous(step.op) for step in x.path)


def _keeps_contiguous(op: object) -> bool:
    if not isinstance(op, Index):
        return not isinstance(op, Transpose | Broadcast)
    first, *rest = [*itertools.dropwhile(lambda entry: not isinstance(entry, tuple), op.subscripts)] or [WHOLE]
    return isinstance(first, tuple) and first[2] in (None, 1) and set(rest) <= {WHOLE, None}


def reshape(x: Any, sizes: Sequence[Any]) -> Any:
    """A view where the array libraries give one. `x.reshaped` always is."""
    view = x.reshaped(sizes)
    only_splits = 0 in x.sizes or all(len(old) == 1 for _, old in axis_groups(view.sizes, x.sizes))
    is_view = _is_contiguous(x) or (only_splits and 1 not in x.sizes)  # other sizes could merge an axis of size 1
    return view if is_view else perhaps_a_view(view, x, "a reshape")


def flatten(x: Any, first: Any = 0, last: Any = -1) -> Any:
    if not x.ndim:
        return x[None]
    first, last, shape = axis_of(x, first), axis_of(x, last), x.shape
    if first > last:
        raise ShapeError(f"{user_place()}: flatten's first axis is {first}, which comes after its last, {last}.")
    return x if first == last else reshape(x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def unflatten(x: Any, axis: Any, sizes: Sequence[Any]) -> Any:
    axis = axis_of(x, axis)
    return x.reshaped((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def move_axis(x: Any, source: Any, destination: Any) -> Any:
    order = list(range(x.ndim))
    order.insert(axis_of(x, destination), order.pop(axis_of(x, source)))
    return permuted(x, order)


def permuted(x: Any, order: Sequence[int]) -> Any:
    return x if list(order) == sorted(order) else x.derived(Transpose(tuple(order)), ".transpose(...)")


# ---- Broadcasts and repeats


def expand(x: Any, sizes: Sequence[Any]) -> Any:
    """A size of -1 keeps x's own."""
    added = len(sizes) - x.ndim
    sizes = [
        *sizes[: max(0, added)],
        *(own if size == -1 else size for own, size in zip(x.shape, sizes[added:], strict=False)),
    ]
    if added < 0 or not all(own == size or own == 1 for own, size in zip(x.shape, sizes[added:], strict=True)):
        raise ShapeError(
            f"{user_place()}: {x.label} is {x.sizes}, and cannot be broadcast to {tuple(sizes)}. "
            "Only a size of 1 can grow."
        )
    if all(own == size for own, size in zip((*[1] * added, *x.shape), sizes, strict=True)):
        return x[(None,) * added] if added else x
    return x.derived(Broadcast(), ".expand(...)", (x.scope.zeros(sizes, BOOL).node,))


def retyped(x: Any, dtype: DType) -> Any:
    """x in a type that promotion gave it, or another float's. Unlike `converted`, it is not rounded."""
    return x.retyped(dtype)


def fitted(value: Any, sizes: Sequence[Any], dtype: DType, scope: Scope) -> Any:
    """An array or a number, as an array of these sizes and this type holds it after an assignment."""
    if isinstance(value, list | tuple) and (listed := scope.from_list(value)) is not None:
        value = scope.wrap(listed)
    if not isinstance(value, ArrayValue):
        zeros = scope.zeros(sizes, dtype)
        _, (_, number) = nodes_of("an assignment", zeros, value)
        widest = {Kind.FLOAT: FLOAT64, Kind.COMPLEX: COMPLEX128}.get(scope.nodes[number].dtype.kind, INT64)
        given = max(dtype, widest, key=lambda one: one.kind)
        return scope.wrap(scope.add(Broadcast(), (number, zeros.node), given)).converted(dtype)
    while value.ndim > len(sizes) and value.shape[0] == 1:
        value = value[0]
    both_floats = value.type_.kind is dtype.kind is Kind.FLOAT
    return copied(expand(retyped(value, dtype) if both_floats else value.converted(dtype), sizes))


def tile(x: Any, counts: Sequence[Any]) -> Any:
    """Whole copies of x side by side, as `numpy.tile` and torch's `repeat` lay them."""
    x, counts = x[(None,) * max(0, len(counts) - x.ndim)], (*[1] * (x.ndim - len(counts)), *counts)
    pairs = list(zip(counts, x.shape, strict=True))
    spread = expand(x[(None, slice(None)) * x.ndim], [size for pair in pairs for size in pair])
    return copied(spread.reshaped([count * size for count, size in pairs]))


def repeat(x: Any, count: Any, axis: Any = None) -> Any:
    """Each element `count` times in a row, as in `numpy.repeat` and torch's `repeat_interleave`."""
    if isinstance(count, ArrayValue):
        raise TraceError(f"{user_place()}: with an array of repeats, the shape depends on values. Give one int.")
    x, axis = (flatten(x), 0) if axis is None else (x, axis_of(x, axis))
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = expand(x[(slice(None),) * (axis + 1) + (None,)], (*before, size, count, *after))
    return copied(spread.reshaped((*before, size * count, *after)))


# ---- Joins


def concatenate(arrays: Sequence[Any], axis: Any = 0) -> Any:
    """The arrays end to end along an axis that they have, in their common type."""
    arrays = _listed("concatenate", arrays)
    first, axis = arrays[0], axis_of(arrays[0], axis)
    for x in arrays:
        if x.ndim != first.ndim or any(x.shape[i] != first.shape[i] for i in range(x.ndim) if i != axis):
            raise ShapeError(
                f"{user_place()}: {first.label} is {first.sizes} and {x.label} is {x.sizes}. "
                f"To be joined along axis {axis}, they must agree in all the others."
            )
    dtype = promote([(x.type_, x.ndim) for x in arrays])
    # The longest, such as a cache that grows, can have any length in later calls. Those after it count from the end.
    longest = max(range(len(arrays)), key=lambda number: arrays[number].sizes[axis])
    lengths = [0 if number == longest else operator.index(x.shape[axis]) for number, x in enumerate(arrays)]
    cuts = [sum(lengths[:i]) if i <= longest else -sum(lengths[i:]) or None for i in range(len(arrays) + 1)]
    kept = [number for number, length in enumerate(lengths) if length or number == longest]
    if len(kept) == 1:
        return copied(retyped(arrays[longest], dtype))
    shape = list(first.shape)
    shape[axis] = arrays[longest].shape[axis] + sum(lengths)
    places = (tuple((cuts[n], cuts[n + 1], None) if i == axis else WHOLE for i in range(first.ndim)) for n in kept)
    whole = first.scope.zeros(shape, dtype)
    return whole.sibling(
        Assemble(tuple(places)), whole, *(retyped(arrays[n], dtype) for n in kept), name="the joined arrays"
    )


def stack(arrays: Sequence[Any], axis: Any = 0) -> Any:
    """The arrays, which have one shape, side by side along a new axis."""
    arrays = _listed("stack", arrays)
    first, axis = arrays[0], axis_of(arrays[0][None], axis)
    for x in arrays:
        if x.shape != first.shape:
            raise ShapeError(
                f"{user_place()}: {first.label} is {first.sizes} and {x.label} is {x.sizes}. "
                "To be stacked, they must have one shape."
            )
    dtype = promote([(x.type_, x.ndim) for x in arrays])
    places: Any = ((*[WHOLE] * axis, number, *[WHOLE] * (first.ndim - axis)) for number in range(len(arrays)))
    whole = first.scope.zeros((*first.shape[:axis], len(arrays), *first.shape[axis:]), dtype)
    return whole.sibling(
        Assemble(tuple(places)), whole, *(retyped(x, dtype) for x in arrays), name="the stacked arrays"
    )


def _listed(what: str, arrays: Sequence[Any]) -> list[Any]:
    if not len(arrays):
        raise ShapeError(f"{user_place()}: {what} got no arrays. Give it one at least.")
    nodes_of(what, *arrays)
    return [array_argument(what, x) for x in arrays]


def roll(x: Any, shift: Any, axis: Any) -> Any:
    axis = axis_of(x, axis)
    cut, before = -operator.index(shift) % max(1, operator.index(x.shape[axis])), (slice(None),) * axis
    return concatenate([x[(*before, slice(cut, None))], x[(*before, slice(None, cut))]], axis)


def pad(x: Any, widths: Sequence[tuple[Any, Any]], value: Any = 0) -> Any:
    """`widths` has a pair for each axis. A negative one cuts."""
    for axis, (before, after) in enumerate(widths):
        if before == 0 and after == 0:
            continue
        if before < 0 or after < 0:
            x = x[(slice(None),) * axis + (slice(-before if before < 0 else None, after if after < 0 else None),)]
        edges = [(*x.shape[:axis], width if width > 0 else 0, *x.shape[axis + 1 :]) for width in (before, after)]
        x = concatenate([fitted(value, edges[0], x.type_, x.scope), x, fitted(value, edges[1], x.type_, x.scope)], axis)
    return copied(x)
