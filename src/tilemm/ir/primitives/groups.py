"""Products in consecutive groups of rows, whose sizes are an array that only the device reads.

A negative size counts as 0, and groups are cut off at the end of the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemm.errors import ShapeError
from tilemm.ir.dtypes import INT32, INT64
from tilemm.ir.primitives.sums import Product
from tilemm.ir.primitives.table import primitive
from tilemm.ir.rules import Argument, AxisMap, Typed
from tilemm.ir.subscripts import Shape

SIZE_TYPES = (INT32, INT64)


def group_slices(sizes: Any, rows: int) -> list[slice]:
    ends = np.minimum(np.cumsum(np.clip(np.asarray(sizes, np.int64), 0, rows)), rows).tolist()
    return list(map(slice, [0, *ends], ends))


@dataclass(frozen=True)
class Grouped(Product):
    """Its arguments are a, b and the sizes."""

    arity = (3,)

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        a, b, sizes = args
        return super().accepts(node, (a, b)) and (a.ndim, sizes.ndim) == (2, 1) and sizes.dtype in SIZE_TYPES

    def numpy(self, *args: Any) -> Any:
        return self.in_groups(np.matmul, *args)

    def in_groups(self, product: Callable[[Any, Any], Any], a: Any, b: Any, sizes: Any) -> Any:
        """Its meaning, with any function of two matrices in the place of their product."""
        self._lacks("NumPy meaning")


@primitive
class GroupedMatmul(Grouped):
    """Each group of the rows of a (M, K) times its own matrix of b (G, K, N). Rows past the last group are zeros."""

    name = "grouped_matmul"

    def depth(self, a: Shape) -> Shape:
        return a[1:]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return super().accepts(node, args) and (args[1].ndim, node.ndim) == (3, 2)

    def shape(self, *args: Argument) -> Shape:
        a, b, sizes = args[:3]
        if a.shape[1] != b.shape[1]:
            is_transposed = a.shape[1] == b.shape[2]
            remedy = f" If it is stored as (groups, out, in), pass {b.name}.mT." if is_transposed else ""
            raise ShapeError(
                f"a grouped product needs equal inner sizes, but {a.name} is {a.shape} and {b.name} is {b.shape}. "
                f"Give {b.name}'s matrices {a.shape[1]} rows.{remedy}"
            )
        if sizes.shape[0] != b.shape[0]:
            raise ShapeError(
                f"{b.name} has {b.shape[0]} matrices, but {sizes.name} has {sizes.shape[0]} sizes. Give one for each."
            )
        return a.shape[0], b.shape[2]

    def in_groups(self, product: Callable[[Any, Any], Any], a: Any, b: Any, sizes: Any) -> Any:
        result = np.zeros((len(a), b.shape[2]), np.result_type(a, b))
        for rows, matrix in zip(group_slices(sizes, len(a)), b, strict=True):
            result[rows] = product(a[rows], matrix)
        return result

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        (a, b, sizes), g = args, g.converted(out.type_)
        return out.sibling(GroupedGram(self.precision), a, g, sizes) if number else out.sibling(self, g, b.mT, sizes)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [{-1: 1}, {1: 2, -1: 1}, {}]


@primitive
class GroupedGram(Grouped):
    """`a.T @ b` of each group of the rows of a (K, M) and b (K, N): (G, M, N), with zeros for an empty group."""

    name = "grouped_gram"

    def depth(self, a: Shape) -> Shape:
        return a[:1]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return super().accepts(node, args) and (args[1].ndim, node.ndim) == (2, 3)

    def shape(self, *args: Argument) -> Shape:
        a, b, sizes = args[:3]
        if a.shape[0] != b.shape[0]:
            raise ShapeError(
                f"a grouped product needs equal inner sizes, but {a.name.removesuffix('.T')} has {a.shape[0]} columns "
                f"and {b.name} has {b.shape[0]} rows. For groups of rows, give {b.name} a first axis of groups."
            )
        return sizes.shape[0], a.shape[1], b.shape[1]

    def in_groups(self, product: Callable[[Any, Any], Any], a: Any, b: Any, sizes: Any) -> Any:
        products = np.zeros((len(sizes), a.shape[1], b.shape[1]), np.result_type(a, b))
        for number, rows in enumerate(group_slices(sizes, len(a))):
            products[number] = product(a[rows].T, b[rows])
        return products

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        g = g.converted(out.type_)
        return out.sibling(GroupedMatmul(self.precision), args[1 - number], g if number else g.mT, args[2])

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [{1: 1}, {2: 1}, {}]


@dataclass(frozen=True)
class Gathering(Grouped):
    """A grouped product of whose a or b the loader gathers the rows. A last argument has their indices.

    Only the cut sees it, so it is not in the table: see fusion/rewrites/routes.py.
    """

    name, arity = "gathering", (4,)
    product: Grouped = Grouped()
    side: int = 0

    def operands(self, *shapes: Shape) -> list[Shape]:
        """The shapes of a and b after the gather."""
        a, b, _, indices = shapes
        return [(indices[0], *shape[1:]) if side == self.side else shape for side, shape in enumerate((a, b))]

    def shape(self, *args: Argument) -> Shape:
        shapes = self.operands(*(arg.shape for arg in args))
        return self.product.shape(*(arg._replace(shape=new) for arg, new in zip(args, shapes, strict=False)), args[2])
