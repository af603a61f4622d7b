"""Products and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemm.errors import ShapeError
from tilemm.ir.dtypes import INT32, INT64, product_type
from tilemm.ir.primitives.elementwise import Broadcast, Detach
from tilemm.ir.primitives.table import are_arrays, check_agreement, primitive
from tilemm.ir.reductions import REDUCTIONS, axes_at_once
from tilemm.ir.rules import Argument, AxisMap, Primitive, Typed, aligned_axes, all_below, broadcast_shapes
from tilemm.ir.subscripts import Shape

PRECISIONS = ("ieee", "split", "tf32")


@dataclass(frozen=True)
class Product(Primitive):
    arity, sums = (2,), True
    precision: str | None = None  # its own, which overrides the option of the call
    recomputed: bool = False  # in a backward pass: the forward pass computed it too, and did not save it

    def depth(self, a: Shape) -> Shape:
        """The sizes of the axes of its first operand that it sums over."""
        self._lacks("depth")

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        a, b = args
        dtype = product_type(a.dtype, b.dtype, "a", "b")
        typed = node.dtype is dtype or (dtype, node.dtype) == (INT32, INT64)
        return typed and min(a.ndim, b.ndim) > 0 and self.precision in (None, *PRECISIONS)


@primitive
class Matmul(Product):
    """a @ b, by `numpy.matmul`'s rules."""

    name = "matmul"

    def depth(self, a: Shape) -> Shape:
        return a[-1:]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        fewest, most = sorted(arg.ndim for arg in args)
        return super().accepts(node, args) and node.ndim == (most - 1 if fewest == 1 else most)

    def shape(self, *args: Argument) -> Shape:
        (a, a_shape, _), (b, b_shape, _) = args
        found = f"{a} is {a_shape} and {b} is {b_shape}"
        if not a_shape or not b_shape:
            raise ShapeError(f"{a} @ {b} needs at least one dimension each, but {found}. Use * to scale.")
        columns, rows = a_shape[-1], b_shape[-2 if len(b_shape) > 1 else 0]
        if columns != rows:
            if columns != b_shape[-1]:
                remedy = f"Give {b} {columns} rows, or give {a} {rows} columns."
            elif b.endswith((".T", ".mT")):
                remedy = f"If it is stored as (in, out), write {a} @ {b.rpartition('.')[0]}."
            else:
                remedy = f"If {b} is stored as (out, in), write {a} @ {b}.{'T' if len(b_shape) == 2 else 'mT'}."
            raise ShapeError(f"{a} @ {b} needs equal inner sizes, but {found}.\n{remedy}")
        batch = broadcast_shapes(a_shape[:-2], b_shape[:-2])
        if batch is None:
            raise ShapeError(
                f"the batches of {a} @ {b} do not broadcast: {found}.\n"
                "Each size before the last two must be equal in both, or 1 in one."
            )
        return batch + a_shape[-2:-1] + (b_shape[-1:] if len(b_shape) > 1 else ())

    def numpy(self, *args: Any) -> Any:
        return np.asarray(args[0] @ args[1])

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        (a, b), g = args, g.converted(out.type_)
        if b.ndim == 1:
            b, g = b[:, None], g[..., None]
        if a.ndim == 1:
            a, g = a[None], g[..., None, :]
        if number == 0:
            return out.sibling(self, g, b.mT)
        is_shared = b.ndim == 2 and a.ndim > 2  # by all of a's batch
        gradient = out.sibling(Gram(self.precision), a, g) if is_shared else out.sibling(self, a.mT, g)
        return gradient[..., 0] if args[1].ndim == 1 else gradient

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        a, b = args
        batch = shape[: max(len(a), len(b), 2) - 2]
        rows = {len(batch): len(a) - 2} if len(a) > 1 else {}
        columns = {len(shape) - 1: len(b) - 1} if len(b) > 1 else {}
        return [
            aligned_axes(batch, a[:-2]) | rows | {-1: len(a) - 1},
            aligned_axes(batch, b[:-2]) | columns | {-1: max(0, len(b) - 2)},
        ]


@primitive
class Gram(Product):
    """a.T @ b, with all the leading axes of each taken as its rows: the gradient of a weight that a batch shares."""

    name = "gram"

    def depth(self, a: Shape) -> Shape:
        return a[:-1]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return super().accepts(node, args) and node.ndim == 2

    def shape(self, *args: Argument) -> Shape:
        a, b = args
        check_agreement(a.shape[:-1] == b.shape[:-1])
        return a.shape[-1], b.shape[-1]

    def numpy(self, *args: Any) -> Any:
        a, b = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in args)
        return a.T @ b

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        g = g.converted(out.type_)
        return out.sibling(Matmul(self.precision), args[1 - number], g if number else g.mT)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        rows = {-1 - axis: axis for axis in range(len(args[0]) - 1)}
        return [rows | {number: len(arg) - 1} for number, arg in enumerate(args)]


@dataclass(frozen=True)
class Symmetric(Product):
    """A Matmul that is known to equal its own transpose, times `sign`.

    Only the cut sees it, so it is not in the table. It is no Matmul, so that no rewrite changes its operands.
    """

    name = "symmetric"
    sign: int = 1

    def depth(self, a: Shape) -> Shape:
        return a[-1:]

    def shape(self, *args: Argument) -> Shape:
        return Matmul().shape(*args)


@dataclass(frozen=True)
class ProductSum(Primitive):
    """The sum of some products, of which the first is scaled by a last argument if that is a number.

    Only the cut sees it, so it is not in the table: see fusion/rewrites/sums.py.
    """

    name, sums = "product_sum", True

    def shape(self, *args: Argument) -> Shape:
        return args[0].shape


@primitive
@dataclass(frozen=True)
class Reduce(Primitive):
    """The axes stay, with size 1. Further arguments are other reductions of the first, for the derivative."""

    name, arity, sums = "reduce", (1, 2, 3), True
    kind: str  # of the table in reductions.py
    axes: tuple[int, ...]

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:1]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        kind, axes = REDUCTIONS[self.kind], self.axes
        in_order = all_below(axes, node.ndim) and list(axes) == sorted(set(axes))
        few = len(axes) <= (1 if kind.gives_position else axes_at_once(axes, node.ndim))
        typed = (node.ndim, node.dtype) == (args[0].ndim, kind.result_type(args[0].dtype))
        return are_arrays(*args) and in_order and few and typed

    def shape(self, *args: Argument) -> Shape:
        name, shape, _ = args[0]
        if REDUCTIONS[self.kind].empty is None and any(shape[axis] == 0 for axis in self.axes):
            raise ShapeError(f"{self.kind} needs at least one element to choose from, but {name} is {shape}.")
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def numpy(self, *args: Any) -> Any:
        kind = REDUCTIONS[self.kind]
        if not args[0].size:
            return np.asarray(kind.empty or 0, args[0].dtype)
        return kind.finish(kind.of(args[0], self.axes, 0))

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        f, (x, *other) = g.ops, args
        if self.kind == "sum":
            return g.sibling(Broadcast(), g, x)
        if self.kind in ("logsumexp", "exp_sum") and other:  # the maximum is only a shift, in later derivatives too
            other[0] = other[0].sibling(Detach(), other[0])
        if self.kind == "logsumexp" and other:  # its maximum and its exp_sum. Far from 0, `out` has lost the latter.
            return g / other[-1] * f.exp(x - other[0])
        if self.kind in ("logsumexp", "exp_sum"):
            return g * f.exp(x - (other[0] if other else out))
        if self.kind == "spread":
            return 2 * g * (x - x.reduced("sum", self.axes) / math.prod(x.shape[axis] for axis in self.axes))
        if other and self.axes:
            return f.where(x.position(self.axes[0]) == other[0], g, 0)
        # The extreme is found again, among the very values that it is compared with. Equal ones share the gradient.
        is_best = (x == x.reduced(self.kind, self.axes)) | (x != x)
        return f.where(is_best, g / is_best.reduced("sum", self.axes), 0)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        kept = {axis: axis for axis in range(len(shape)) if axis not in self.axes}
        return [kept | {-1 - axis: axis for axis in self.axes}, *(kept for _ in args[1:])]
