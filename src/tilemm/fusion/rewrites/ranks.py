"""A slice from either end of a sort is a top-k. And the top k of a long axis are among those of its segments.

The first identity holds for all sizes, so it can come before differentiation. The second gives a row to many warps, and
lets a square be made a few columns at a time.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilemm.fusion.rewrites.sized import Uses, along, args_of, node_of, place_along
from tilemm.fusion.searches import chunk_shape
from tilemm.fusion.sorts import part_of_top_k
from tilemm.ir.graph import pointwise_sources, without_views
from tilemm.ir.primitives import Assemble, Index, Matmul, Product, Take, Top
from tilemm.ir.primitives.quantized import Dequantize
from tilemm.ir.primitives.ranks import LONGEST_SORT, MOST_SELECTED
from tilemm.ir.subscripts import WHOLE

SHORTEST_SEGMENT = 8192
_SEGMENT_FOR_EACH = 256  # elements, for each that is kept: few then beat the ones so far
_REVERSED = (None, None, -1)


def narrow_sorts(value: Any, uses: Uses) -> Any:
    index = node_of(value).op
    if not isinstance(index, Index) or not isinstance(top := node_of(order := args_of(value)[0]).op, Top):
        return None
    x, part = args_of(order)[0], part_of_top_k(node_of(order))
    if top.count is not None or (x.sizes[top.axis] <= LONGEST_SORT and not uses.only_one(order)):
        return None
    place = [number for number, entry in enumerate(index.subscripts) if entry is not None][top.axis]
    entry = index.subscripts[place]
    if entry == _REVERSED:
        rest, turned = (*index.subscripts[:place], WHOLE, *index.subscripts[place + 1 :]), top.backwards.of(x)[part]
        return turned if set(rest) == {WHOLE} else turned.derived(Index(rest))
    if not (count := _reach(entry)):
        return None
    if count > 0:
        return replace(top, count=count).of(x)[part].derived(index)
    return along(replace(top.backwards, count=-count).of(x)[part], top.axis, slice(*_REVERSED)).derived(index)


def _reach(entry: Any) -> int:
    """How many of the first elements a subscript needs, or minus that many of the last. 0 if the size decides."""
    if isinstance(entry, int):
        return entry + 1 if entry >= 0 else entry
    start, stop, step = entry
    if (step or 1) < 0:
        return int(stop) if stop is not None and stop < 0 and (start is None or start < 0) else 0
    if start is not None and start < 0:
        return int(start) if stop is None or stop < 0 else 0
    return int(stop) if stop is not None and stop > 0 else 0


def select_in_segments(value: Any, uses: Uses) -> Any:
    top = node_of(value).op
    if not isinstance(top, Top) or not top.count or top.count > MOST_SELECTED or 0 in value.sizes:
        return None
    x, axis, count = args_of(value)[0], top.axis, top.count
    power_of_two = 1 << (count - 1).bit_length()
    length = max(SHORTEST_SEGMENT, _SEGMENT_FOR_EACH * power_of_two)
    segments, left = divmod(x.sizes[axis], length)
    if segments < 2 or top.last_wins or _suits_a_search(x, top):
        return None

    def resized(*sizes: int) -> tuple[int, ...]:
        return *x.sizes[:axis], *sizes, *x.sizes[axis + 1 :]

    split = along(x, axis, slice(segments * length)).reshaped(resized(segments, length))
    best = [part.reshaped(resized(segments * count)) for part in replace(top, axis=axis + 1).of(split)]
    if left:
        last = top.of(along(x, axis, slice(segments * length, None)))
        best = [_joined(*parts, axis) for parts in zip(best, last, strict=True)]
    values, places = top.of(best[0])  # equal values are still in the order of their indices
    if part_of_top_k(node_of(value)) == 0:
        return values
    return best[1].sibling(Take(axis), best[1], places) + places // count * length


def _suits_a_search(x: Any, top: Top) -> bool:
    """See fusion/searches.py, which cannot cut groups or a quantised operand."""
    nodes, rows = x.scope.nodes, (size for axis, size in enumerate(x.sizes) if axis != top.axis)
    behind = [nodes[position] for position in pointwise_sources(nodes, [x.node])]
    products = [node for node in behind if isinstance(node.op, Product)]
    operands = (nodes[without_views(nodes, arg)].op for node in products for arg in node.args)
    is_plain = not any(isinstance(op, Dequantize) for op in operands) and all(type(n.op) is Matmul for n in products)
    assert top.count
    chunk = chunk_shape((*rows, x.sizes[top.axis]), top.count, x.type_.compute.size)
    return bool(products and is_plain and chunk)


def _joined(first: Any, second: Any, axis: int) -> Any:
    sizes, middle = list(first.sizes), first.sizes[axis]
    sizes[axis] += second.sizes[axis]
    ends = (None, middle, None), (middle, None, None)
    places = tuple(place_along(first.ndim, axis, end) for end in ends)
    return first.sibling(Assemble(places), first.scope.zeros(sizes, first.type_), first, second)
