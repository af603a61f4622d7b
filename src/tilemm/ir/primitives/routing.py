"""The way of tokens to their experts and back. Each of T tokens makes k choices, and each choice is a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemm.errors import ShapeError
from tilemm.ir.dtypes import INT32, Kind
from tilemm.ir.primitives.places import Index
from tilemm.ir.primitives.table import are_arrays, check_agreement, primitive
from tilemm.ir.rules import Argument, AxisMap, Primitive, Typed
from tilemm.ir.subscripts import Shape

# What a sort gives. All but the last have the shape of the ids, and count places in row-major order.
SORTED_PARTS = (
    "rows",  # of each choice. One that is invalid has T k.
    "choices",  # of each row. The rows past the last expert's have T k,
    "tokens",  # and T,
    "experts",  # and E.
    "sizes",  # of each expert's group
)
MAX_CHOICES = 2**31 - 1024  # so that a kernel's last chunk ends below 2^31


def sorted_parts(ids: Any, experts: int) -> dict[str, Any]:
    """Each of SORTED_PARTS, in NumPy."""
    is_valid, count = (ids >= 0) & (ids < experts), ids.size
    keys = np.where(is_valid, ids.astype(np.int64), experts).ravel()
    order = np.argsort(keys, kind="stable")
    choices = np.where(keys[order] < experts, order, count)
    parts = {
        "rows": np.where(is_valid, np.argsort(order).reshape(ids.shape), count),
        "choices": choices.reshape(ids.shape),
        "tokens": choices.reshape(ids.shape) // max(1, ids.shape[1]),
        "experts": keys[order].reshape(ids.shape),
        "sizes": np.bincount(keys, minlength=experts + 1)[:experts],
    }
    return {name: part.astype(np.int32) for name, part in parts.items()}


@primitive
@dataclass(frozen=True)
class Sorted(Primitive):
    """A part of the stable sort of ids (T, k) among E experts. The second argument lends that as its length.

    An id outside 0 to E - 1 is invalid.
    """

    name, arity, sums = "sorted", (2,), True
    part: str

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:1]

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        ids, experts = args
        typed = are_arrays(*args) and ids.dtype.kind is Kind.INTEGER and node.dtype is INT32
        ranks = (ids.ndim, experts.ndim, node.ndim) == (2, 1, 1 if self.part == "sizes" else 2)
        return typed and ranks and self.part in SORTED_PARTS

    def shape(self, *args: Argument) -> Shape:
        ids, experts = args
        if type(count := math.prod(ids.shape)) is int and count > MAX_CHOICES:
            raise ShapeError(f"{ids.name} is {ids.shape}, and the limit is {MAX_CHOICES} ids. Split the tokens.")
        return experts.shape if self.part == "sizes" else ids.shape

    def numpy(self, *args: Any) -> Any:
        return sorted_parts(args[0], len(args[1]))[self.part]

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        return None

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [{}, {}]


@dataclass(frozen=True)
class _Route(Primitive):
    """Of values (R, H) and sources (P, j): row p is the sum of the rows that its sources name, in their order.

    A source outside 0 to R - 1 adds nothing. The last argument (R, i) has the same links, seen from the other end.
    So the gradient is a gather too, and nothing is ever scattered.
    """

    arity, sums = (3,), True

    def reads(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args[:2]

    def needs(self, args: tuple[int, ...]) -> tuple[int, ...]:
        return args

    def accepts(self, node: Typed, args: Sequence[Typed]) -> bool:
        typed = node.dtype is args[0].dtype and args[1].dtype is args[2].dtype is INT32
        return typed and are_arrays(*args) and all(one.ndim == 2 for one in (node, *args))

    def shape(self, *args: Argument) -> Shape:
        values, sources, inverse = args
        check_agreement(values.shape[0] == inverse.shape[0])
        return sources.shape[0], values.shape[1]

    def numpy(self, *args: Any) -> Any:
        values, sources, _ = args
        with_zeros = np.concatenate([values, np.zeros((1, values.shape[1]), values.dtype)])
        return with_zeros[np.where((sources >= 0) & (sources < len(values)), sources, -1)].sum(1, values.dtype)

    def derivative(self, number: int, g: Any, out: Any, *args: Any) -> Any:
        opposite = Combine() if isinstance(self, Dispatch) else Dispatch()
        return out.sibling(opposite, g.converted(out.type_), args[2], args[1])

    def axis_maps(self, shape: Shape, *args: Shape) -> list[AxisMap]:
        return [{1: 1}, {}, {}]


@primitive
class Dispatch(_Route):
    """Each row has one source. A grouped product reads such rows where they are."""

    name, is_saved = "dispatch", False

    def shape(self, *args: Argument) -> Shape:
        check_agreement(args[1].shape[1] == 1)
        return super().shape(*args)


@primitive
class Combine(_Route):
    """Each row goes to one sum."""

    name = "combine"

    def shape(self, *args: Argument) -> Shape:
        check_agreement(args[2].shape[1] == 1)
        return super().shape(*args)


@primitive
class OneExpert(Index):
    """Stands for any one expert's part of a parameter, while that expert is traced. No result depends on it."""

    name = "one_expert"
