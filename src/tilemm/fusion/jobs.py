"""Finds what must reach memory: results, computed operands, and reductions. All else stays in registers."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilemm.fusion import views
from tilemm.fusion.chain import Buffer
from tilemm.fusion.lowering import arguments_of
from tilemm.fusion.views import Access, View
from tilemm.ir.dtypes import DType
from tilemm.ir.graph import Node, Program, without_views
from tilemm.ir.primitives import Array, Assemble, Convert, Gram, Product, Reduce, Transpose
from tilemm.ir.shapes import Shape


@dataclass(eq=False)
class Job:
    """Writes a node's values, or reduces them. Sets of jobs are ints, with a bit for each."""

    bit: int
    node: int | None  # None writes zeros
    shape: Shape
    target: Access | None = None  # in the node's own axes
    reduction: tuple[int, Reduce] | None = None  # the node and its primitive, for a job with no target
    after: int = 0  # the jobs that must run first, beside those that its values need


class Home(NamedTuple):
    """Where a node's values are, in its own axes, once these jobs have run."""

    access: Access
    jobs: int


def _operands_of(product: Node) -> list[tuple[int, bool]]:
    return [(argument, isinstance(product.op, Gram)) for argument in product.args]


def _is_done_by_the_store(node: Node, target: Access) -> bool:
    return isinstance(node.op, Convert) and not node.op.chunked and node.dtype is target.dtype


class Jobs:
    def __init__(self, program: Program, shapes: Sequence[Shape], scattered: Collection[int]) -> None:
        """`scattered` are the arrays whose leading axes cannot be walked as one."""
        self.nodes, self.shapes, self._scattered = program.nodes, shapes, scattered
        self.arrays = len(program.inputs(Array))
        self.buffers: list[Buffer] = []
        self.all: list[Job] = []
        self.reductions: dict[int, Job] = {}
        self.rounded: dict[tuple[int, DType], Home] = {}  # each node that some job stores, by its type there
        self.required: dict[int, Home] = {}  # nodes that every reader must take from memory
        self.users: dict[int, list[int]] = {}  # the products of each computed operand
        self._operands: dict[tuple[int, bool], tuple[int, Home]] = {}  # by node, and whether its axes merge
        self._read: set[int] = set()

        for result in program.results:
            self.store(result, self.nodes[result].dtype)
        for position in reversed(range(len(self.nodes))):
            if position in self._read and not self.is_empty_sum(position):
                self._visit(position)
        self._needs = self._find_needs()

    def needs(self, job: Job) -> int:
        return job.after | (0 if job.node is None else self._needs[job.node])

    def is_empty_sum(self, position: int) -> bool:
        """Whether it is a product or a reduction over no elements, and so a constant."""
        node = self.nodes[position]
        if isinstance(node.op, Reduce):
            return any(self.shapes[node.args[0]][axis] == 0 for axis in node.op.axes)
        return isinstance(node.op, Product) and 0 in node.op.depth(self.shapes[node.args[0]])

    def operand(self, product: int, which: int, view: View) -> Access:
        operand = _operands_of(self.nodes[product])[which]
        (stored, home), term = self._operands[operand], (operand[0], view)
        while term[0] != stored:
            (term,) = arguments_of(self.nodes, self.shapes, term)
        return home.access.through(term[1])

    def new_buffer(self, position: int, dtype: DType, is_operand: bool = False) -> Access:
        self.buffers.append(Buffer(self.shapes[position], dtype, is_operand))
        return Access(self.arrays + len(self.buffers) - 1, dtype, views.identity(self.nodes[position].ndim))

    def store(self, position: int, dtype: DType, is_operand: bool = False) -> Home:
        access = self.new_buffer(position, dtype, is_operand)
        return Home(access, self._write(position, access, 0))

    def require(self, position: int) -> None:
        if position not in self.required:
            self.required[position] = self.store(position, self.nodes[position].dtype.compute)

    def _write(self, position: int, target: Access, after: int) -> int:
        """Transposes and assembled pieces are written through a view of the target, so they cost no launch."""
        homes = [(position, target)]
        node = self.nodes[position]
        while isinstance(node.op, Transpose) or _is_done_by_the_store(node, target):
            if isinstance(node.op, Transpose):
                target = target.through(tuple(map(views.Walk, node.op.axes)))
            position = node.args[0]
            node = self.nodes[position]
            homes.append((position, target))

        shape = self.shapes[position]
        if isinstance(node.op, Assemble):
            pieces = node.args[1:]
            if sum(math.prod(self.shapes[piece]) for piece in pieces) < math.prod(shape):
                after |= self._add(None, shape, target, after=after).bit
            jobs = after
            for piece, subscripts in zip(pieces, node.op.places, strict=True):
                part = views.subscripted(subscripts, shape, views.identity(self.nodes[piece].ndim))
                jobs |= self._write(piece, target.through(part), after)
        else:
            jobs = self._add(position, shape, target, after=after).bit
        for stored, access in homes:
            self.rounded.setdefault((stored, access.dtype), Home(access, jobs))
        return jobs

    def _add(self, node: int | None, shape: Shape, target: Access | None = None, after: int = 0) -> Job:
        self.all.append(Job(1 << len(self.all), node, shape, target, after=after))
        if node is not None:
            self._read.add(node)
        return self.all[-1]

    def _visit(self, position: int) -> None:
        node = self.nodes[position]
        if isinstance(node.op, Product):
            for operand in _operands_of(node):
                if operand not in self._operands:
                    self._operands[operand] = self._place_operand(*operand)
                self.users.setdefault(self._operands[operand][0], []).append(position)
        elif isinstance(node.op, Reduce):
            job = self.reductions[position] = self._add(node.args[0], self.shapes[node.args[0]])
            job.reduction = position, node.op
        elif isinstance(node.op, Assemble):
            self.require(position)
        else:
            self._read.update(node.reads)

    def _place_operand(self, position: int, merges_axes: bool) -> tuple[int, Home]:
        stored = position if merges_axes else without_views(self.nodes, position)
        node = self.nodes[stored]
        plain = views.identity(node.ndim)
        if isinstance(node.op, Array) and not (merges_axes and node.op.number in self._scattered):
            return stored, Home(Access(node.op.number, node.dtype, plain), 0)
        home = self.rounded.get((stored, node.dtype))
        if home is None or (merges_axes and home.access.view != plain):
            home = self.store(stored, node.dtype, is_operand=True)
        return stored, home

    def _find_needs(self) -> list[int]:
        needs = [0] * len(self.nodes)
        for position in sorted(self._read):
            node = self.nodes[position]
            if self.is_empty_sum(position):
                continue
            if isinstance(node.op, Product):
                for operand in _operands_of(node):
                    needs[position] |= self._operands[operand][1].jobs
            elif isinstance(node.op, Reduce):
                needs[position] = self.reductions[position].bit
            elif isinstance(node.op, Assemble):
                needs[position] = self.required[position].jobs
            else:
                for argument in node.reads:
                    needs[position] |= needs[argument]
        return needs
