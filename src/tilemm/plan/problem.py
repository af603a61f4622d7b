"""The one form that kernels know: a batch of M x N tiles, with up to two products, and maths for each element."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from tilemm.fusion.chain import Gather, Groups, Joined, Ragged, Selection, Weighing
from tilemm.fusion.formula import Formula
from tilemm.fusion.pairings import Pairing
from tilemm.ir.dtypes import FLOAT32
from tilemm.kernels.common.methods import Method, Summing
from tilemm.kernels.kernel import ceil_div
from tilemm.plan.tensors import Tensor

Problemlike = TypeVar("Problemlike", bound="Elementwise")
_TRANSPOSED = {Ragged.ROWS: Ragged.COLUMNS, Ragged.COLUMNS: Ragged.ROWS}


class Operands(NamedTuple):
    a: Tensor  # m x k
    b: Tensor  # n x k
    k: int


class SplitK(NamedTuple):
    """How K is shared among blocks, where the tiles alone would leave the device idle.

    The splits' partial sums are added in their order: by a cluster that has a block for each, or else by a second
    launch, through the workspace. The outer batch axis of the first launch then counts the splits.
    """

    splits: int = 1
    in_cluster: bool = False
    length: int = 0  # each takes this much of K in one piece. With 0 they take its k-blocks in turn, as TMA prefers.

    @property
    def through_workspace(self) -> bool:
        return self.splits > 1 and not self.in_cluster

    def __str__(self) -> str:
        return f"split-K by {self.splits} {'in a cluster' if self.in_cluster else 'through the workspace'}"


NO_SPLIT = SplitK()


@dataclass(frozen=True)
class Elementwise:
    batch: tuple[int, int]
    m: int
    n: int
    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    formula: Formula
    scalars: tuple[int, ...]  # which of the chain's

    @property
    def batches(self) -> int:
        return self.batch[0] * self.batch[1]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return (*self.batch, self.m, self.n)

    def with_tensors(self: Problemlike, change: Callable[[Tensor], Tensor], **fields: Any) -> Problemlike:
        return replace(self, inputs=tuple(map(change, self.inputs)), results=tuple(map(change, self.results)), **fields)


@dataclass(frozen=True)
class Merging(Elementwise):
    """What follows some of a problem's reductions. Its own size is 1 on the axes that they reduce."""

    reduced: tuple[bool, ...]  # for each of the four axes
    reductions: tuple[int, ...]

    def transposed(self) -> Merging:
        outer, inner, rows, columns = self.reduced
        return self.with_tensors(Tensor.transposed, m=self.n, n=self.m, reduced=(outer, inner, columns, rows))


@dataclass(frozen=True)
class Problem(Elementwise):
    products: tuple[Operands, ...] = ()
    mergings: tuple[Merging, ...] = ()
    fixed_order: bool = False  # its accumulators must have the same bits in any tile, so K is never split
    interleaved: bool = False  # `products` has one entry, with 2 n columns: two products, column by column in turn
    split_k: SplitK = NO_SPLIT
    precision: str | None = None  # its own, which overrides the option
    # As in fusion/chain.py
    scatters: bool = False
    joined: Joined | None = None
    only_if: Tensor | None = None
    groups: Groups[Tensor] | None = None  # they are its inner batch axis, but for ragged rows see `operand_batch`
    sorts_among: int | None = None
    selects: Selection | None = None
    pairing: Pairing | None = None
    stream: tuple[Problem, Weighing] | None = None  # its one result stands for A
    symmetry: tuple[int, ...] = ()  # of each product, or of none
    # Set by the planner
    mirrors: int = 0  # of its results, where only a triangle is computed: see triangles.py
    head_columns: int = 0  # if its columns are those of all its heads: see sm90/heads.py
    prepared_for: Method | None = None  # once its operands are as the tensor cores read them
    iteration: int | None = field(default=None, compare=False)  # see fusion/chain.py

    @property
    def method(self) -> Method:
        assert self.prepared_for
        return self.prepared_for

    @property
    def a(self) -> Tensor:
        return self.products[0].a

    @property
    def b(self) -> Tensor:
        return self.products[0].b

    @property
    def k(self) -> int:
        return self.products[0].k

    def operands(self, side: int) -> list[Tensor]:
        """A of each product for side 0, and B for 1."""
        return [(product.a, product.b)[side] for product in self.products]

    @property
    def is_coded(self) -> bool:
        return bool(self.products and (self.a.coding or self.b.coding))

    @property
    def ragged(self) -> Ragged:
        return self.groups.ragged if self.groups else Ragged.NONE

    @property
    def gathered_side(self) -> int | None:
        return self.groups.gather.side if self.groups and self.groups.gather else None

    @property
    def gather(self) -> Gather[Tensor]:
        assert self.groups and self.groups.gather
        return self.groups.gather

    @property
    def group_count(self) -> int:
        assert self.groups and self.groups.sizes.indexed
        return self.groups.sizes.indexed[0]

    @property
    def operand_batch(self) -> tuple[int, int]:
        """With ragged rows, B has a matrix for each group along the inner axis, where all else has size 1."""
        return (self.batch[0], self.group_count) if self.ragged in _TRANSPOSED else self.batch

    @cached_property
    def k_blocks(self) -> list[int]:
        """Of each product."""
        return [ceil_div(product.k, self.method.line) for product in self.products]

    @property
    def spread(self) -> int:
        """The rows of B for each column of the result."""
        return 2 if self.interleaved else 1

    @property
    def separate_products(self) -> int:
        """The accumulators for each element of the result."""
        return 1 if self.joined else len(self.products) * self.spread

    @property
    def b_rows(self) -> int:
        return self.n * self.spread

    @property
    def shares_a(self) -> bool:
        return not self.joined and len({(product.a, product.k) for product in self.products}) == 1

    @property
    def heads(self) -> int:
        """The inner batches, if they all have the same A. Their tiles are then visited as those of one wide matrix."""
        share_a = self.products and not (self.groups or self.is_coded or any(a.strides[1] for a in self.operands(0)))
        return self.batch[1] if share_a else 1

    @property
    def span(self) -> int:
        """See Method.span. It is for the depth of one split."""
        depth = self.split_k.length or max(product.k for product in self.products) // self.split_k.splits
        return self.method.span(depth, coarse=self.formula.fast and not self.fixed_order)

    def precision_under(self, option: str | None) -> str:
        return (self.precision or option or "ieee") if self.a.dtype is FLOAT32 else "ieee"

    def transposed(self) -> Problem:
        """The same work, written as the transposed result of the swapped operands."""
        assert not self.interleaved
        groups = self.groups and self.groups._replace(ragged=_TRANSPOSED.get(self.ragged, self.ragged))
        if groups and groups.gather:
            groups = groups._replace(gather=groups.gather._replace(side=1 - groups.gather.side))
        products = tuple(Operands(b, a, k) for a, b, k in self.products)
        mergings = tuple(merging.transposed() for merging in self.mergings)
        method = self.prepared_for and self.prepared_for.swapped()
        return self.with_tensors(
            Tensor.transposed,
            m=self.n,
            n=self.m,
            products=products,
            mergings=mergings,
            prepared_for=method,
            groups=groups,
            pairing=self.pairing and self.pairing.swapped(),
        )

    def row_major(self) -> Problem:
        """Kernels store, load and reduce best along rows, so a problem that runs down columns is transposed."""
        if self.selects or self.stream or self.formula.row_reductions:
            return self
        full = [tensor for tensor in (*self.results, *self.inputs) if tensor.row_stride and tensor.column_stride]
        if self.results or not self.products:
            down = any(tensor.row_stride == 1 for tensor in full[:1])
        else:
            down = all(merging.reduced[2:] == (True, False) for merging in self.mergings)
        return self.transposed() if down and not self.scatters and self.ragged is not Ragged.ROWS else self

    def __str__(self) -> str:
        method = self.prepared_for
        halves = 2 if method and method.summing is Summing.HALVES else 1
        shapes = [f"{self.m}x{self.n}x{product.k // halves}" for product in self.products] * self.spread
        sizes = (" plus " if self.joined else " and ").join(shapes) or f"{self.m}x{self.n}"
        if self.batches > 1:
            sizes = f"{self.batches} of {sizes}"
        if self.groups:
            along = {Ragged.ROWS: "M", Ragged.COLUMNS: "N"}.get(self.ragged, "K")
            gathered = "" if self.gathered_side is None else f", with {'AB'[self.gathered_side]} gathered"
            sizes = f"{sizes}, in {self.group_count} groups along {along}{gathered},"
        if self.mirrors:
            sizes = f"{sizes}, one triangle,"
        if self.head_columns:
            sizes = f"{sizes}, across heads of {self.head_columns},"
        return f"{sizes} {method}" if method else sizes.removesuffix(",")
