"""Maths on joined arrays is the join of maths on the pieces, so that the join is only a way of storing the result.

That puts a rotary embedding, `z * cos + cat(-z2, z1) * sin`, into the epilogue of z's product. A join moves only if
nothing else reads it. It cuts a product only into two equal halves, which one kernel computes side by side.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tilemm.fusion.rewrites.sized import Uses, along, args_of, follows_a_product, node_of, place_along, remade
from tilemm.ir.primitives import Assemble, Broadcast, Convert, Index, Pointwise, Reshape, Transpose
from tilemm.ir.subscripts import WHOLE, Subscripts, axis_groups, selected
from tilemm.ir.values import ArrayValue


class _Join(NamedTuple):
    """Pieces that cover a value, along one axis."""

    axis: int
    places: list[range]
    pieces: list[Any]

    def like(self, value: Any, change: Callable[[Any, range], Any]) -> Any:
        """A value of that shape and type, from the changed pieces."""
        places = tuple(_subscripts(value.ndim, self.axis, place) for place in self.places)
        return value.sibling(Assemble(places), value, *map(change, self.pieces, self.places))


def sink_joins(value: Any, uses: Uses) -> Any:
    op, args = node_of(value).op, args_of(value)
    if isinstance(op, Pointwise | Broadcast) or op == Convert():
        return _past_maths(value, args[:1] if isinstance(op, Broadcast) else args, uses)
    join = _join_of(args[0]) if isinstance(op, Transpose | Reshape) and uses.only_one(args[0]) else None
    if join and isinstance(op, Transpose):
        return join._replace(axis=op.axes.index(join.axis)).like(value, lambda piece, _: piece.derived(op))
    return join and _past_reshape(value, args[0], join)


def _subscripts(ndim: int, axis: int, place: range) -> Subscripts:
    return place_along(ndim, axis, (place.start, place.stop, place.step))


def _join_of(value: Any) -> _Join | None:
    op = node_of(value).op
    if not isinstance(op, Assemble) or 0 in value.sizes or any(None in place for place in op.places):
        return None
    axes = {axis for place in op.places for axis, entry in enumerate(place) if entry != WHOLE}
    if len(axes) != 1:
        return None
    (axis,), places, pieces = axes, [], []
    for place, piece in zip(op.places, args_of(value)[1:], strict=True):
        entry, size = place[axis], value.sizes[axis]
        places.append(selected(entry, size) if isinstance(entry, tuple) else range(size)[entry:][:1])
        pieces.append((piece if isinstance(entry, tuple) else along(piece, axis, None)).retyped(value.type_))
    covers = sum(map(len, places)) == value.sizes[axis] and all(place and place.step > 0 for place in places)
    return _Join(axis, places, pieces) if covers else None


def _past_maths(value: Any, args: list[Any], uses: Uses) -> Any:
    whole = [arg for arg in args if isinstance(arg, ArrayValue) and arg.sizes == value.sizes and uses.only_one(arg)]
    joins = {arg.node: join for arg in whole if (join := _join_of(arg))}
    if not joins:
        return None
    join = next(iter(joins.values()))
    joins = {node: other for node, other in joins.items() if (other.axis, other.places) == (join.axis, join.places)}
    from_end = value.ndim - join.axis
    are_halves = [2 * len(place) for place in join.places] == [value.sizes[join.axis]] * 2
    cut = {x.node for x in args if isinstance(x, ArrayValue) and x.ndim >= from_end and x.sizes[-from_end] > 1}
    if not are_halves and any(follows_a_product(arg) for arg in args if arg.node in cut - joins.keys()):
        return None

    def part(arg: Any, place: range) -> Any:
        if arg.node in joins:
            return joins[arg.node].pieces[join.places.index(place)]
        return arg.derived(Index(_subscripts(arg.ndim, arg.ndim - from_end, place))) if arg.node in cut else arg

    copies = 2 if isinstance(node_of(value).op, Broadcast) else 1  # a piece of one lends its own shape
    return join.like(value, lambda _, place: remade(value, *(part(arg, place) for arg in args * copies)))


def _past_reshape(value: Any, source: Any, join: _Join) -> Any:
    """If it leaves the joined axis alone, or merges it into the one before, so that the pieces alternate."""
    size, groups = source.sizes[join.axis], axis_groups(value.sizes, source.sizes)
    new, old = next(((new, old) for new, old in groups if join.axis in old), ([], []))
    if len(new) != 1 or old[-1] != join.axis or (len(old) > 1 and len(join.places) != size):
        return None
    (axis,), places = new, join.places
    if len(old) > 1:
        places = [range(place.start, value.sizes[axis], size) for place in places]
    before, after = value.sizes[:axis], value.sizes[axis + 1 :]
    return _Join(axis, places, join.pieces).like(
        value, lambda piece, place: piece.reshaped((*before, len(place), *after))
    )
