"""The same elements in another shape: reshapes, transposes, broadcasts and repeats. Sizes can be traced."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from tilemm.errors import ShapeError, TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import BOOL, COMPLEX128, FLOAT64, INT64, DType, Kind
from tilemm.ir.graph import Node
from tilemm.ir.primitives import Array, Broadcast, Index, Product, Transpose
from tilemm.ir.subscripts import WHOLE, axis_groups
from tilemm.ir.values import ArrayValue, Scope, nodes_of
from tilemm.tracing.reducing import checked_axes, reduced_axes


def axis_of(x: ArrayValue, axis: Any) -> int:
    return checked_axes(x, operator.index(axis))[0]


def along(x: Any, axis: Any, key: Any) -> Any:
    """x with this subscript on one axis."""
    return x[(slice(None),) * axis_of(x, axis) + (key,)]


def part(x: Any, axis: Any, start: Any = None, stop: Any = None, step: Any = None) -> Any:
    return along(x, axis, slice(start, stop, step))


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
    # Any ints, then one slice with no gaps, and then only whole axes.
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


def transposed(x: ArrayValue, *axes: Any) -> Any:
    """With the axes as a user gives them: one by one, in a sequence, or not at all, which reverses them."""
    given = axes[0] if len(axes) == 1 and not hasattr(axes[0], "__index__") else axes
    order = tuple(axis_of(x, axis) for axis in given) if given else tuple(reversed(range(x.ndim)))
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"{user_place()}: {given} must name each of the {x.ndim} axes of {x.label} once.")
    return x.derived(Transpose(order), ".transpose(...)")


def swapped(x: ArrayValue, dim0: Any, dim1: Any) -> Any:
    if not x.ndim:
        for dim in (dim0, dim1):
            reduced_axes(x, dim)  # which refuses one that a scalar cannot have
        return x[...]
    order, first, second = list(range(x.ndim)), axis_of(x, dim0), axis_of(x, dim1)
    order[first], order[second] = second, first
    return transposed(x, order)


def unsqueeze(x: ArrayValue, axis: Any) -> Any:
    return x[(slice(None),) * axis_of(x[None], axis) + (None,)]


def squeeze(x: ArrayValue, axis: Any = None) -> Any:
    if axis is not None and not all(x.shape[number] == 1 for number in reduced_axes(x, axis)):
        raise ShapeError(
            f"{user_place()}: cannot squeeze axis {axis} of {x.label}, which is {x.sizes}. "
            "Name only axes of size 1, or leave out the axis to remove all of those."
        )
    return torch_squeeze(x, axis)


def torch_squeeze(x: ArrayValue, axis: Any = None) -> Any:
    """An axis of any other size than 1 stays."""
    axes = reduced_axes(x, axis)
    return x[tuple(0 if number in axes and x.shape[number] == 1 else slice(None) for number in range(x.ndim))]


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
    return copied(expand(value.retyped(dtype) if both_floats else value.converted(dtype), sizes))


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
