"""Reverse-mode differentiation: adds the nodes that carry gradients from the results back to the arrays."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from functools import partial, reduce
from typing import Any

from tilemm.fusion.rewrites.slices import WHOLE
from tilemm.ir.builder import Builder
from tilemm.ir.graph import STREAMED, Node
from tilemm.ir.ops import OPS
from tilemm.ir.shapes import MAX_DIMENSION
from tilemm.ir.values import Traced, apply, wrap
from tilemm.tracing import functions, reducing

Piece = tuple[tuple[Any, ...], Traced]  # subscripts, and the gradient of what they select


class _Ops:
    """The op table's entries as functions of traced values: the `f` of its derivatives."""

    def __getattr__(self, name: str) -> Any:
        return partial(apply, name)


class Adjoints:
    def __init__(self, builder: Builder, active: Collection[int], unsaved: Collection[int]) -> None:
        """Gradients flow into the `active` nodes. Those of the `unsaved` products are never held whole."""
        self._builder, self._active, self._unsaved = builder, active, unsaved
        self._terms: dict[int, list[Traced]] = {}
        self._pieces: dict[int, list[Piece]] = {}

    def propagate(self, seeds: Mapping[int, list[Traced]]) -> dict[int, int]:
        """From the gradients of some nodes to those of the arrays that they reach, by the array's number."""
        builder, found = self._builder, {}
        self._terms = {position: list(terms) for position, terms in seeds.items()}
        for position in range(max(seeds, default=-1), -1, -1):
            if position not in self._terms:
                continue
            node, gradient = builder.nodes[position], self._total(position)
            if node.op == "array":
                total = self._spread(builder.literal(0), position, node) if gradient is None else gradient
                found[node.detail[0]] = builder.astype(total.node, node.dtype)
                continue
            for number, arg in enumerate(node.reads):
                if arg in self._active:
                    terms = self._terms.setdefault(arg, [])  # reached, even if by a derivative of zero
                    if gradient is not None and (term := self._term(position, number, gradient)) is not None:
                        terms.append(self._summed_to(term, arg))
        return found

    def _total(self, position: int) -> Traced | None:
        builder, terms = self._builder, self._terms.pop(position)
        groups: list[list[Piece]] = []
        for piece in self._pieces.pop(position, []):
            apart = (g for g in groups if all(_are_apart(piece[0], other) for other, _ in g))
            if (group := next(apart, None)) is None:
                groups.append([piece])
            else:
                group.append(piece)
        for group in groups:
            subscripts, values = zip(*group, strict=True)
            args = (position, *(value.node for value in values))
            terms.append(Traced(builder, builder.add("assemble", args, builder.nodes[position].dtype, subscripts)))
        return reduce(partial(apply, "add"), terms) if terms else None

    def _term(self, position: int, number: int, g: Traced) -> Any:
        """What the node's gradient adds to that of one argument, before it is summed over broadcast axes."""
        builder, node = self._builder, self._builder.nodes[position]
        out, args = Traced(builder, position), [wrap(builder, arg) for arg in node.args]
        match node.op:
            case "matmul":
                return self._of_operand(position, number, g)
            case "reduce":
                return self._of_reduced(node, g, out, *args)
            case "transpose":
                return g.derived("transpose", tuple(map(node.detail.index, range(node.ndim))), "")
            case "index":
                return self._of_indexed(node, g)
            case "astype" | "like":
                source = builder.nodes[node.args[0]].dtype.compute
                return g.astype(source.name) if source.size > node.dtype.compute.size else g
        rules = OPS[node.op].gradients
        return rule(_Ops(), g, out, *args) if rules and (rule := rules[number]) else None

    def _of_operand(self, position: int, number: int, g: Traced) -> Any:
        builder, node = self._builder, self._builder.nodes[position]
        a, b = (Traced(builder, arg) for arg in node.args)
        if position in self._unsaved and g.ndim > 1:
            g = Traced(builder, builder.add("astype", (g.node,), node.dtype, STREAMED))
        else:
            g = g.astype(node.dtype.name)

        def product(op: str, left: Traced, right: Traced) -> Traced:
            return Traced(builder, builder.add(op, (left.node, right.node), node.dtype, node.detail))

        is_vector = (a, b)[number].ndim == 1
        if b.ndim == 1:
            b, g = b[:, None], g[..., None]
        if a.ndim == 1:
            a, g = a[None], g[..., None, :]
        if number == 0:
            return product("matmul", g, b.mT)
        gradient = product("gram", a, g) if b.ndim == 2 < a.ndim else product("matmul", a.mT, g)
        return gradient[..., 0] if is_vector else gradient

    def _of_reduced(self, node: Node, g: Traced, out: Traced, x: Any, sibling: Any = None) -> Any:
        kind, axes = node.detail
        if kind == "sum":
            return self._spread(g.node, x.node, self._builder.nodes[g.node])
        if kind in ("logsumexp", "exp_sum"):
            return g * functions.exp(x - (out if sibling is None else sibling))
        if sibling is not None:
            return functions.where(functions.position(x, axes[0]) == sibling, g, 0)
        # The extreme is found again, among the very values that it is compared with. Equal ones share the gradient.
        is_best = (x == getattr(reducing, kind)(x, axes, True)) | (x != x)
        return functions.where(is_best, g / reducing.sum(is_best, axes, True), 0)

    def _of_indexed(self, node: Node, g: Traced) -> Traced | None:
        axes = zip(
            (entry for entry in node.detail if entry is not None), self._builder.shapes[node.args[0]], strict=True
        )
        if all(entry == WHOLE if isinstance(entry, tuple) else size == 1 for entry, size in axes):
            undone = (0 if entry is None else WHOLE if isinstance(entry, tuple) else None for entry in node.detail)
            return g.derived("index", tuple(undone), "")
        self._pieces.setdefault(node.args[0], []).append((node.detail, g))
        return None

    def _spread(self, value: int, over: int, typed_as: Node) -> Traced:
        return Traced(self._builder, self._builder.add("like", (value, over), typed_as.dtype))

    def _summed_to(self, term: Traced, position: int) -> Traced:
        shape, wanted = self._builder.shapes[term.node], self._builder.shapes[position]
        extra = len(shape) - len(wanted)
        axes = tuple(axis for axis, size in enumerate(shape) if size != (wanted[axis - extra] if axis >= extra else 1))
        if axes:
            term = reducing.sum(term, axes, True)
        return term[(0,) * extra] if extra else term


def _are_apart(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Whether two subscripts select no element in common, whatever the sizes are."""

    def taken(entry: Any) -> range:
        start, stop, step = entry if isinstance(entry, tuple) else (entry, entry + 1, 1)
        if (start or 0) < 0 or (step or 1) < 0:
            return range(MAX_DIMENSION)
        return range(start or 0, MAX_DIMENSION if stop is None or stop < 0 else stop, step or 1)

    def apart(a: range, b: range) -> bool:
        return bool((a.start - b.start) % math.gcd(a.step, b.step)) or a.stop <= b.start or b.stop <= a.start

    ranges = ([taken(entry) for entry in subscripts if entry is not None] for subscripts in (first, second))
    return any(map(apart, *ranges))
