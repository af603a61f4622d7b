"""The walk for rewrites that depend on sizes. They are written on values, as derivatives are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any

from tilemm.ir.dtypes import Kind
from tilemm.ir.graph import Node, pointwise_sources, sources, without_views
from tilemm.ir.primitives import Array, Broadcast, Convert, Product
from tilemm.ir.subscripts import WHOLE, Subscripts
from tilemm.ir.values import Scope, Value


class Uses:
    """How the values of the graph that is being rewritten are read. A new value counts as read once."""

    def __init__(self, scope: Scope, results: Sequence[int]) -> None:
        self.live = sources(scope.nodes, results)
        self._counts = Counter([*results, *(arg for position in self.live for arg in set(scope.nodes[position].reads))])
        self.results = set(results)

    def only_one(self, value: Value) -> bool:
        return self._counts[value.node] <= 1

    def follow(self, old: int, new: int) -> None:
        self._counts[new] += self._counts[old]
        if old in self.results:
            self.results.add(new)


# Gets each value in turn, whose arguments are rewritten already. It gives what replaces the value, or None to keep it.
SizedIdentity = Callable[[Any, Uses], Any]


def with_sized_identity(
    scope: Scope, results: Sequence[int], identity: SizedIdentity, only: Container[int] | None = None
) -> list[int]:
    """Adds the rewritten nodes to the scope, and returns the new results. It tries `only` these nodes, or all."""
    uses, moved = Uses(scope, results), dict[int, int]()
    for old, node in enumerate(scope.nodes[: max(results, default=-1) + 1]):
        if node.dtype.is_number:
            continue
        new = old
        if not moved.keys().isdisjoint(node.args):
            new = scope.add(node.op, tuple(moved.get(arg, arg) for arg in node.args), node.dtype, node.name)
        is_tried = old in uses.live and (only is None or old in only)
        if is_tried and (replacement := identity(scope.wrap(new), uses)) is not None:
            new = replacement.node
        if new != old:
            moved[old] = new
            uses.follow(old, new)
    return [moved.get(result, result) for result in results]


def node_of(value: Value) -> Node:
    return value.scope.nodes[value.node]


def args_of(value: Value) -> list[Any]:
    return list(map(value.scope.wrap, node_of(value).args))


def remade(value: Any, *args: Value) -> Any:
    """The same op and type, on other arguments."""
    return value.sibling(node_of(value).op, *args, name=value.label)


def beneath_views(value: Value) -> Node:
    return value.scope.nodes[without_views(value.scope.nodes, value.node)]


def is_rounded(value: Value) -> bool:
    """Whether its own type holds it exactly, as it does not a value that is computed in a wider one."""
    return isinstance(beneath_views(value).op, Array | Convert)


def is_chunked(value: Value) -> bool:
    return beneath_views(value).op == Convert(chunked=True)


def along(value: Any, axis: int, entry: slice | None) -> Any:
    """With this subscript for one axis."""
    return value[(*[slice(None)] * axis, entry)]


def place_along(ndim: int, axis: int, entry: Any) -> Subscripts:
    """The place of a piece that is whole along all other axes."""
    return tuple(entry if own == axis else WHOLE for own in range(ndim))


def follows_a_product(value: Value) -> bool:
    nodes = value.scope.nodes
    return any(isinstance(nodes[position].op, Product) for position in pointwise_sources(nodes, [value.node]))


def keeps_values(value: Any) -> bool:
    """Whether it is its first argument under another float type, with no rounding."""
    op, args = node_of(value).op, args_of(value)
    if not isinstance(op, Broadcast | Convert) or args[0].type_.is_number or args[0].sizes != value.sizes:
        return False
    source, own = args[0].type_.compute, value.type_
    return own.kind is Kind.FLOAT and source is (own.compute if isinstance(op, Broadcast) else own)


def bare(value: Any) -> Any:
    while keeps_values(value):
        value = args_of(value)[0]
    return value
