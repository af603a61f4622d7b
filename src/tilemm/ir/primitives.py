"""The table of primitives: every kind of node, with its attributes and its rules. rules.py describes the rules.

fusion/lowering.py has the one thing that is not here: how each becomes part of a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tilemm.errors import ShapeError, TraceError
from tilemm.ir import subscripts
from tilemm.ir.dtypes import INT32, INT64, NUMBER_TYPES, product_type
from tilemm.ir.ops import OPS
from tilemm.ir.reductions import REDUCTIONS, axes_at_once
from tilemm.ir.rules import Argument, AxisMap, Piece, Primitive, Typed, aligned_axes, all_below, broadcast_shapes
from tilemm.ir.subscripts import Shape, Subscripts

PRECISIONS = ("ieee", "split", "tf32")
PRIMITIVES: dict[str, type[Primitive]] = {}
_ANY_NUMBER = range(2, 2**31)
_Defined = TypeVar("_Defined", bound=type[Primitive])


def primitive(kind: _Defined) -> _Defined:
    PRIMITIVES[kind.name] = kind
    return kind


def _are_arrays(*nodes: Typed) -> bool:
    return not any(node.dtype.is_number for node in nodes)


# ---- What a call supplies, and numbers


@dataclass(frozen=True)
class Input(Primitive):
    """Its shape and its values are the call's, so it needs no rules for those."""

    arity = (0,)
    number: int  # among the inputs of its kind


@primitive
class Array(Input):
    name = "array"

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return type(self.number) is int and _are_arrays(node)


@primitive
class Number(Input):
    name = "number"

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return type(self.number) is int and node.dtype.is_number and node.ndim == 0


class _HostNumber(Primitive):
    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def shape(self, *args: Argument) -> Shape:
        return ()

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [{} for _ in args]


@primitive
@dataclass(frozen=True)
class Literal(_HostNumber):
    name, arity = "literal", (0,)
    text: str  # the value's repr, so that 0.0, -0.0 and NaN compare as they should
    slot: int | None = None  # numbers those that another trace may change. Kernels take them as parameters.

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        value = self.numpy()
        typed = (node.dtype, node.ndim, self.text) == (NUMBER_TYPES[type(value)], 0, repr(value))
        return typed and (self.slot is None or type(self.slot) is int)

    def numpy(self, *args: Any) -> Any:
        if self.text in ("True", "False"):
            return self.text == "True"
        return int(self.text) if str(self.text).lstrip("-").isdigit() else float(self.text)


@primitive
@dataclass(frozen=True)
class Size(_HostNumber):
    name = "size"
    axis: int

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return all_below((self.axis,), args[0].ndim) and (node.dtype, node.ndim) == (NUMBER_TYPES[int], 0)

    def numpy(self, *args: Any) -> Any:
        return args[0].shape[self.axis]


# ---- Each element from the same element of its arguments


class Elementwise(Primitive):
    """Its arguments are broadcast together."""

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return _are_arrays(node, args[-1]) and node.ndim == max(arg.ndim for arg in args)

    def shape(self, *args: Argument) -> Shape:
        common = broadcast_shapes(*(arg.shape for arg in args))
        if common is None:
            listed = " and ".join(f"{arg.name} is {arg.shape}" for arg in args if arg.shape)
            raise ShapeError(
                f"cannot broadcast the arguments of {self}: {listed}.\n"
                "Sizes are matched from the last axis: a vector v has one entry for each column, "
                "and v[:, None] one for each row."
            )
        return common

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [aligned_axes(shape, arg) for arg in args]


@primitive
@dataclass(frozen=True)
class Pointwise(Elementwise):
    """An entry of the table in ops.py. On numbers alone it runs on the host."""

    name, arity = "pointwise", (1, 2, 3)
    function: str

    def __str__(self) -> str:
        return self.function

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        on_host = all(arg.dtype.is_number for arg in args)
        expected = OPS[self.function].arity, on_host, max(arg.ndim for arg in args)
        return (len(args), node.dtype.is_number, node.ndim) == expected

    def numpy(self, *args: Any) -> Any:
        return OPS[self.function].numpy(*args)

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        rules = OPS[self.function].gradients
        return rule(g.ops, g, out, *args) if rules and (rule := rules[number]) else None


class _Retyping(Elementwise):
    """The same values as its first argument, under another type."""

    def numpy(self, *args: Any) -> Any:
        return args[0]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        source = args[0].type_.compute
        return g.converted(source) if source.size > out.type_.compute.size else g


@primitive
@dataclass(frozen=True)
class Convert(_Retyping):
    """Rounds to the node's type."""

    name = "convert"
    chunked: bool = False  # an operand in a backward pass, which must not be in memory all at once


@primitive
@dataclass(frozen=True)
class Broadcast(_Retyping):
    """Its first argument, unrounded, with the shape that adding the second would give it."""

    name, arity = "broadcast", (2,)

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:1]


@primitive
@dataclass(frozen=True)
class Detach(Elementwise):
    name = "detach"

    def numpy(self, *args: Any) -> Any:
        return args[0]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None


@primitive
@dataclass(frozen=True)
class Upstream(Elementwise):
    """Stands for the gradient of its argument, in the derivative that a CustomGradient brings with it."""

    name = "upstream"

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def numpy(self, *args: Any) -> Any:
        return np.zeros_like(args[0])

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None


@primitive
@dataclass(frozen=True)
class CustomGradient(Primitive):
    """Its first argument, which also sends a gradient to the second.

    The third is an Upstream, and the fourth that gradient in terms of it. Without those, differentiating it raises.
    """

    name, arity = "custom_gradient", (2, 4)
    refusal: str = ""

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:2]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        same = (node.dtype, node.ndim) == (args[0].dtype, args[0].ndim)
        return _are_arrays(*args) and same and isinstance(self.refusal, str)

    def shape(self, *args: Argument) -> Shape:
        return args[0].shape

    def numpy(self, *args: Any) -> Any:
        return args[0]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        if number == 0:
            return g
        if len(args) == 2:
            raise TraceError(self.refusal)
        return args[3].substituted(args[2], g)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [aligned_axes(shape, shape), *({} for _ in args[1:])]


@primitive
@dataclass(frozen=True)
class Position(Elementwise):
    """Each element's index along an axis of the argument."""

    name = "position"
    axis: int

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return ()

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return super().accepts(node, args) and all_below((self.axis,), node.ndim) and node.dtype is INT64

    def numpy(self, *args: Any) -> Any:
        return np.indices(args[0].shape, sparse=True)[self.axis]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None


# ---- Elements in other places


@primitive
@dataclass(frozen=True)
class Transpose(Primitive):
    name, is_view = "transpose", True
    axes: tuple[int, ...]  # the argument's, for each of the result's

    @property
    def inverse(self) -> Transpose:
        return Transpose(tuple(map(self.axes.index, range(len(self.axes)))))

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        is_permutation = all_below(self.axes, node.ndim) and len(set(self.axes)) == len(self.axes) == node.ndim
        return _are_arrays(node, *args) and is_permutation and node.ndim == args[0].ndim

    def shape(self, *args: Argument) -> Shape:
        return tuple(args[0].shape[axis] for axis in self.axes)

    def numpy(self, *args: Any) -> Any:
        return args[0].transpose(self.axes)

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return g.derived(self.inverse)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [dict(enumerate(self.axes))]


@primitive
@dataclass(frozen=True)
class Index(Primitive):
    name, is_view = "index", True
    subscripts: Subscripts

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        return _are_arrays(node, *args) and subscripts.are_well_formed(self.subscripts, args[0].ndim, node.ndim)

    def shape(self, *args: Argument) -> Shape:
        return subscripts.subscripted_shape(self.subscripts, args[0].name, args[0].shape)

    def numpy(self, *args: Any) -> Any:
        return np.asarray(args[0][subscripts.as_key(self.subscripts)])

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        undone = subscripts.inverse(self.subscripts, args[0].sizes)
        return Piece(self.subscripts, g) if undone is None else g.derived(Index(undone))

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [subscripts.whole_axes(self.subscripts)]


@primitive
@dataclass(frozen=True)
class Assemble(Primitive):
    """Zeros in the first argument's shape, with each of the others at its place. The places do not overlap."""

    name, arity = "assemble", _ANY_NUMBER
    places: tuple[Subscripts, ...]

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[1:]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        pieces = zip(self.places, args[1:], strict=True)
        fit = all(subscripts.are_well_formed(place, node.ndim, piece.ndim) for place, piece in pieces)
        return _are_arrays(node, *args) and node.ndim == args[0].ndim and fit

    def shape(self, *args: Argument) -> Shape:
        whole, *pieces = args
        for place, piece in zip(self.places, pieces, strict=True):
            _check_agreement(piece.shape == subscripts.subscripted_shape(place, whole.name, whole.shape))
        return whole.shape

    def numpy(self, *args: Any) -> Any:
        whole = np.zeros(args[0].shape, np.result_type(*args[1:]))
        for place, piece in zip(self.places, args[1:], strict=True):
            whole[subscripts.as_key(place)] = piece
        return whole

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return g.derived(Index(self.places[number]))

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        maps = [{whole: own for own, whole in subscripts.whole_axes(place).items()} for place in self.places]
        common = set(range(len(shape))).intersection(*maps)
        return [{axis: axis for axis in common}, *({axis: own[axis] for axis in common} for own in maps)]


def _check_agreement(agree: bool) -> None:
    if not agree:
        raise ShapeError("These arrays do not fit the gradient's program that they were given to. Trace it again.")


# ---- Sums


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
        columns, rows = a_shape[-1], b_shape[-2:][0]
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
        gradient = out.sibling(Gram(self.precision), a, g) if b.ndim == 2 < a.ndim else out.sibling(self, a.mT, g)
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
        _check_agreement(a.shape[:-1] == b.shape[:-1])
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
        return _are_arrays(*args) and in_order and few and typed

    def shape(self, *args: Argument) -> Shape:
        name, shape, _ = args[0]
        if REDUCTIONS[self.kind].empty is None and any(shape[axis] == 0 for axis in self.axes):
            raise ShapeError(f"{self.kind} needs at least one element to choose from, but {name} is {shape}.")
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def numpy(self, *args: Any) -> Any:
        kind = REDUCTIONS[self.kind]
        return (
            kind.finish(kind.of(args[0], self.axes, 0)) if args[0].size else np.asarray(kind.empty or 0, args[0].dtype)
        )

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        f, (x, *other) = g.ops, args
        if self.kind == "sum":
            return g.sibling(Broadcast(), g, x)
        if self.kind == "logsumexp" and other:  # its maximum and its exp_sum. Far from 0, `out` has lost the latter.
            return g / other[-1] * f.exp(x - other[0])
        if self.kind in ("logsumexp", "exp_sum"):
            return g * f.exp(x - (other[0] if other else out))
        if other:
            return f.where(x.position(self.axes[0]) == other[0], g, 0)
        # The extreme is found again, among the very values that it is compared with. Equal ones share the gradient.
        is_best = (x == x.reduced(self.kind, self.axes)) | (x != x)
        return f.where(is_best, g / is_best.reduced("sum", self.axes), 0)

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        kept = {axis: axis for axis in range(len(shape)) if axis not in self.axes}
        return [kept | {-1 - axis: axis for axis in self.axes}, *(kept for _ in args[1:])]
