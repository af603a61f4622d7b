"""A Chain: a Program for given shapes, cut into fusions that each run as one main kernel. cutting.py makes it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Generic, NamedTuple

from tilemm.fusion.codings import Array
from tilemm.fusion.formula import Formula
from tilemm.fusion.pairings import Pairing
from tilemm.fusion.views import Access
from tilemm.ir.dtypes import DType
from tilemm.ir.shapes import Shape

ALIGNMENT = 16  # bytes, of rows that the tensor cores can take


class Ragged(Enum):
    """What a product's groups divide: see kernels/common/groups.cuh."""

    NONE = auto()
    ROWS = auto()
    COLUMNS = auto()  # only in a plan, which has transposed the rows
    DEPTH = auto()


class Gather(NamedTuple, Generic[Array]):
    """One operand is a table, and along the ragged axis these indices choose among its lines."""

    side: int  # 0 for A
    indices: Array
    lines: int


class Groups(NamedTuple, Generic[Array]):
    """Its arrays are vectors, along their indexed axis. So are the matrices of B, where the rows are ragged."""

    ragged: Ragged
    sizes: Array
    gather: Gather[Array] | None = None

    @property
    def arrays(self) -> list[Array]:
        return [self.sizes, self.gather.indices] if self.gather else [self.sizes]

    def changed(self, change: Callable[[Array], Any]) -> Groups[Any]:
        sizes = change(self.sizes)
        return Groups(self.ragged, sizes, self.gather and self.gather._replace(indices=change(self.gather.indices)))


class TileProduct(NamedTuple):
    """The summed axes are numbered after the fusion's last one. Where there are several, they merge into one."""

    a: Access
    b: Access
    depth: Shape
    row_axis: int | None
    column_axis: int | None
    precision: str | None  # its own, which overrides the option
    scatters: bool = False  # `a` has an index for each k, and stands for the matrix with a 1 in that row
    groups: Groups[Access] | None = None
    group_axis: int | None = None  # where they divide the depth
    symmetry: int = 0  # 1 or -1, if it is known to be so many times its transpose although a is not b
    pairing: Pairing | None = None  # its inner step, if that is not a product's

    def with_accesses(self, change: Callable[[Access], Access]) -> TileProduct:
        groups = self.groups and self.groups.changed(change)
        return self._replace(a=self.a.changed(change), b=self.b.changed(change), groups=groups)

    def swapped(self) -> TileProduct:
        pairing = self.pairing and self.pairing.swapped()
        return self._replace(a=self.b, b=self.a, row_axis=self.column_axis, column_axis=self.row_axis, pairing=pairing)


class Joined(NamedTuple):
    """All of a fusion's products are terms of one sum, which its formula sees as its only product."""

    scale: int | None  # which of the chain's scalars multiplies the first


class Selection(NamedTuple):
    """A top-k along a fusion's last axis: see ir/primitives/ranks.py. Its outputs run along their indexed axis."""

    kept: int
    descends: bool
    last_wins: bool
    parts: tuple[str, ...] = ("values", "indices")  # that its outputs have
    first: int = 0  # its input starts at this column, and its outputs hold the winners of those before: see searches.py


class Maths(NamedTuple):
    """A formula, with what it reads and writes."""

    formula: Formula
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    scalars: tuple[int, ...]  # which of the chain's

    def with_accesses(self, change: Callable[[Access], Access]) -> Maths:
        return self._replace(inputs=tuple(map(change, self.inputs)), outputs=tuple(map(change, self.outputs)))


class Finish(NamedTuple):
    """Merges the partials of the fusion's reductions over these axes, and does the maths that follows them."""

    axes: tuple[int, ...]
    reductions: tuple[int, ...]
    maths: Maths


class Weighing(Enum):
    """What turns a stream's scores into the operand of its second product."""

    PLAIN = auto()
    SOFTMAX = auto()
    SAFE_SOFTMAX = auto()  # a row of minus infinities gives zeros


class Stream(NamedTuple):
    """Stands for the A of a fusion's product, which is maths after a first product: see streams.py.

    Its columns run along that product's summed axis, and its own summed axis is numbered after that.
    """

    a: Access
    b: Access
    depth: int
    maths: Maths
    weighing: Weighing

    @property
    def accesses(self) -> list[Access]:
        return [self.a, self.b, *self.maths.inputs]


@dataclass(frozen=True)
class Fusion:
    shape: Shape
    products: tuple[TileProduct, ...]  # none, one, or two over the same tile, unless they are joined
    maths: Maths
    finishes: tuple[Finish, ...] = ()
    fixed_order: bool = False  # its product is computed elsewhere too, and the two must agree to the bit
    joined: Joined | None = None
    only_if: Access | None = None  # a bool. Where it is false, a backend may skip the fusion.
    sorts_among: int | None = None  # experts. It has no formula: its input has ids, and its outputs their sorted parts.
    selects: Selection | None = None  # it has no formula either
    stream: Stream | None = None
    iteration: int | None = None  # if it is one of the samples that stand for a loop: see loops.py

    @property
    def groups(self) -> Groups[Access] | None:
        """All its products have the same."""
        return self.products[0].groups if self.products else None

    @property
    def operands(self) -> list[tuple[Access, ...]]:
        """A and B of each product, each followed by the arrays of its coding."""
        return [(x, *x.coding.arrays) if x.coding else (x,) for p in self.products for x in (p.a, p.b)]

    @property
    def accesses(self) -> list[Access]:
        parts = (self.maths, *(finish.maths for finish in self.finishes))
        operands = [access for operand in self.operands for access in operand]
        others = [access for maths in parts for access in (*maths.inputs, *maths.outputs)]
        if self.stream:
            others += self.stream.accesses
        elif self.only_if:
            others.append(self.only_if)
        return operands + (self.groups.arrays if self.groups else []) + others

    @property
    def outputs(self) -> list[Access]:
        return [*self.maths.outputs, *(access for finish in self.finishes for access in finish.maths.outputs)]

    @property
    def reads(self) -> list[Access]:
        reads = self.accesses
        for output in self.outputs:
            reads.remove(output)
        return reads

    def with_accesses(self, change: Callable[[Access], Access]) -> Fusion:
        return replace(
            self,
            products=tuple(product.with_accesses(change) for product in self.products),
            maths=self.maths.with_accesses(change),
            finishes=tuple(finish._replace(maths=finish.maths.with_accesses(change)) for finish in self.finishes),
            only_if=self.only_if and change(self.only_if),
        )


class Buffer(NamedTuple):
    shape: Shape
    dtype: DType
    is_operand: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        """An operand's rows are padded to whole vectors, so that the tensor cores take it as it is."""
        sizes = list(self.shape)
        if self.is_operand and sizes:
            sizes[-1] += -sizes[-1] % (ALIGNMENT // self.dtype.size)
        return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))

    @property
    def bytes(self) -> int:
        elements = self.shape[0] * self.strides[0] if self.shape else 1
        return elements * self.dtype.size


class Alias(NamedTuple):
    """A temporary that lives in a result's memory: see borrowing.py."""

    temporary: int
    result: int
    start: int  # in bytes


@dataclass(frozen=True)
class Chain:
    """Its buffers are numbered in this order: the call's arrays, the results, the temporaries."""

    arrays: int
    results: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    fusions: tuple[Fusion, ...]
    scalars: tuple[tuple[int, DType], ...]  # the program's number nodes, and the types they are used in
    aliases: tuple[Alias, ...] = ()
    # The temporaries that a backend may make only as they are read: see recomputing.py. So what they are made from
    # can be read later than the order of the fusions says.
    squares: tuple[int, ...] = ()
    # The arrays and outs of which it walks some axes as one. It is right only for the strides that it was cut for.
    merged: frozenset[int] = frozenset()

    @property
    def buffer_count(self) -> int:
        return self.arrays + len(self.results) + len(self.temporaries)

    def temporary(self, buffer: int) -> Buffer:
        return self.temporaries[buffer - self.arrays - len(self.results)]
