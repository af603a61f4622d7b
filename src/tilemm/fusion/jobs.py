"""Finds what must reach memory: results, computed operands, and reductions. All else stays in registers."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from tilemm.fusion import sorts, views
from tilemm.fusion.agenda import numbers_in
from tilemm.fusion.buffers import Buffers, Home
from tilemm.fusion.chain import ALIGNMENT, Fusion
from tilemm.fusion.views import Access, View, coded_access
from tilemm.ir.dtypes import BOOL, DType
from tilemm.ir.graph import Node, Program, pointwise_sources, without_views
from tilemm.ir.primitives import (
    Array,
    Assemble,
    Convert,
    Gathering,
    Gram,
    Grouped,
    Guessed,
    Product,
    Reduce,
    Reshape,
    Scatter,
    Sorted,
    Take,
    Top,
    Transpose,
    Zeros,
)
from tilemm.ir.primitives.quantized import Coded
from tilemm.ir.primitives.routing import SORTED_PARTS
from tilemm.ir.shapes import Shape
from tilemm.ir.subscripts import WHOLE


@dataclass(eq=False)
class Job:
    """Writes a node's values, or reduces them. Sets of jobs are ints, with a bit for each."""

    bit: int
    node: int | None  # None writes zeros
    shape: Shape
    target: Access | None = None  # in the node's own axes
    reduction: tuple[int, Reduce] | None = None  # the node and its primitive, for a job with no target
    after: int = 0  # the jobs that must run first, beside those that its values need
    keeps_its_axes: bool = False  # its fusion must not split them
    is_guess: bool = False
    only_if: Access | None = None  # a bool. Where it is false, the job would change nothing.
    sort: Fusion | None = None  # for a job that is a sort, and so shares its launch with no other


def _union(sets_of_jobs: Iterable[int]) -> int:
    return reduce(operator.or_, sets_of_jobs, 0)


def _operands_of(product: Node) -> list[tuple[int, bool]]:
    """Each with whether its rows must merge into one axis."""
    return [(argument, isinstance(product.op, Gram)) for argument in product.reads]


def _is_done_by_the_store(node: Node, target: Access) -> bool:
    return isinstance(node.op, Convert) and not node.op.chunked and node.dtype is target.dtype


class Jobs:
    def __init__(self, program: Program, shapes: Sequence[Shape], strides: Sequence[Shape]) -> None:
        """`strides` are the arrays', and then those of any results that are not contiguous."""
        self.nodes, self.shapes = program.nodes, shapes
        self.buffers = Buffers(program, shapes, strides)
        self.all: list[Job] = []
        self.reductions: dict[int, Job] = {}
        self.rounded: dict[tuple[int, DType], Home] = {}  # each node that some job stores, by its type there
        self.required: dict[int, Home] = {}  # nodes that every reader must take from memory
        self.users: dict[int, list[int]] = {}  # the products of each computed operand
        self._operands: dict[tuple[int, bool], Home] = {}  # see `_operands_of`
        self._tables: dict[int, Home] = {}  # of each gather
        self._sorts: dict[tuple[object, ...], Job] = {}  # by their arguments
        self._read: set[int] = set()
        self._always_in_memory: set[int] = set()  # of the required nodes, those that no job computes in registers

        # The results must have the first buffers, and writing one can add another.
        targets = [self.new_buffer(result, self.nodes[result].dtype) for result in program.results]
        for result, target in zip(program.results, targets, strict=True):
            self._write(result, target, 0)
        for position in reversed(range(len(self.nodes))):
            if position in self._read and not self.is_empty_sum(position):
                self._visit(position)
        self._needs = self._find_needs()
        for guess in (job for job in self.all if job.is_guess):
            self._let_others_wait_for(guess)

    def needs(self, job: Job) -> int:
        return job.after | (0 if job.node is None else self._needs[job.node])

    def last_writer(self, home: Home) -> Job:
        return self.all[max(numbers_in(home.jobs))]

    def is_empty_sum(self, position: int) -> bool:
        """Whether it is a product or a reduction over no elements, and so a constant."""
        node = self.nodes[position]
        if isinstance(node.op, Reduce):
            return any(self.shapes[node.args[0]][axis] == 0 for axis in node.op.axes)
        if isinstance(node.op, Top):
            return 0 in self.shapes[position]
        if isinstance(node.op, Sorted):
            return 0 in self.shapes[node.args[0]]
        if isinstance(node.op, Grouped) and self.shapes[node.args[2]] == (0,):  # it has no groups
            return True
        return isinstance(node.op, Product | Scatter) and 0 in self.depth(position)

    def depth(self, product: int) -> Shape:
        op, shapes = self.nodes[product].op, [self.shapes[arg] for arg in self.nodes[product].args]
        if isinstance(op, Gathering):
            return op.product.depth(op.operands(*shapes)[0])
        return op.depth(shapes[0]) if isinstance(op, Product) else shapes[0][-2:-1]

    def operand(self, product: int, which: int, view: View) -> Access:
        return self._operands[_operands_of(self.nodes[product])[which]].access.through(view)

    def table(self, gather: int, op: Take, view: View) -> Access:
        shape = self.shapes[self.nodes[gather].args[0]]
        walks = list(views.broadcast(view, shape))
        walks[op.axis] = views.along(views.INDEXED, shape[op.axis])
        return self._tables[gather].access.through(tuple(walks))._replace(indexed=shape[op.axis])

    def new_buffer(self, position: int, dtype: DType, is_operand: bool = False) -> Access:
        return self.buffers.add(self.shapes[position], dtype, is_operand)

    def store(self, position: int, dtype: DType, is_operand: bool = False) -> Home:
        access = self.new_buffer(position, dtype, is_operand)
        return Home(access, self._write(position, access, 0))

    def require(self, position: int) -> Home:
        """From now on every reader takes the node from memory, unrounded."""
        if position not in self.required:
            self.required[position] = self.store(position, self.nodes[position].dtype.compute)
        return self.required[position]

    # ---- Finding the jobs

    def _write(self, position: int, target: Access, after: int) -> int:
        """Views and assembled pieces are written through a view of the target, so they cost no launch.

        It returns the jobs that write it, which run `after` those.
        """
        homes = [(position, target)]
        while (beneath := self._target_of_argument(position, target)) is not None:
            position, target = self.nodes[position].args[0], beneath
            homes.append((position, target))

        node, shape = self.nodes[position], self.shapes[position]
        if isinstance(node.op, Assemble):
            jobs = self._write_pieces(position, node.op, target, after)
        elif isinstance(node.op, Guessed):
            guess, wrong = self._add(node.args[1], shape, target, after), self.store(node.args[2], BOOL)
            exact = self._add(node.args[0], shape, target, guess.bit | wrong.jobs)
            guess.is_guess, exact.only_if, jobs = True, wrong.access, exact.bit
        else:
            jobs = self._add(position, shape, target, after=after).bit
        for stored, access in homes:
            self.rounded.setdefault((stored, access.dtype), Home(access, jobs))
        return jobs

    def _write_pieces(self, position: int, op: Assemble, target: Access, after: int) -> int:
        node, shape = self.nodes[position], self.shapes[position]
        pieces = node.args[1:]
        if sum(math.prod(self.shapes[piece]) for piece in pieces) < math.prod(shape):
            after |= self._add(None, shape, target, after=after).bit
        jobs, has_padding = after, any(self._is_padding(node, piece) for piece in pieces[-1:])
        for piece, subscripts in zip(pieces, op.places, strict=True):
            part = target.through(views.subscripted(subscripts, shape, views.identity(self.shapes[piece])))
            if self._is_padding(node, piece):  # it goes last, over what the other piece's kernel has overrun
                jobs |= self._write(piece, part._replace(padded=False), jobs)
            else:
                jobs |= self._write(piece, part._replace(padded=has_padding), after)
        return jobs

    def _is_padding(self, whole: Node, piece: int) -> bool:
        """Whether it is the zeros at the end of each row, and there is one other piece. Kernels may overrun into it."""
        assert isinstance(whole.op, Assemble)
        if len(whole.op.places) != 2 or piece != whole.args[-1] or not isinstance(self.nodes[piece].op, Zeros):
            return False
        shape, (first, second) = self.shapes[whole.args[0]], whole.op.places
        leading, length = (WHOLE,) * (len(shape) - 1), shape[-1] - self.shapes[piece][-1]
        in_order = (first, second) == ((*leading, (None, length, None)), (*leading, (length, None, None)))
        return in_order and shape[-1] * whole.dtype.size % ALIGNMENT == 0

    def _target_of_argument(self, position: int, target: Access) -> Access | None:
        node = self.nodes[position]
        if isinstance(node.op, Transpose):
            own = views.identity(self.shapes[node.args[0]])
            return target.through(tuple(own[axis] for axis in node.op.axes))
        if isinstance(node.op, Reshape):
            return self.buffers.reshaped(target, self.shapes[position], self.shapes[node.args[0]])
        return target if _is_done_by_the_store(node, target) else None

    def _add(self, node: int | None, shape: Shape, target: Access | None = None, after: int = 0) -> Job:
        self.all.append(Job(1 << len(self.all), node, shape, target, after=after))
        if node is not None:
            self._read.add(node)
        return self.all[-1]

    def _visit(self, position: int) -> None:
        node = self.nodes[position]
        if isinstance(node.op, Product | Scatter):
            for operand in _operands_of(node):
                if operand not in self._operands:
                    self._operands[operand] = self._place_operand(*operand)
                self.users.setdefault(without_views(self.nodes, operand[0]), []).append(position)
        elif isinstance(node.op, Reduce):
            job = self.reductions[position] = self._add(node.args[0], self.shapes[node.args[0]])
            job.reduction = position, node.op
        elif isinstance(node.op, Sorted | Top):
            self._place_sorted(position)
        elif isinstance(node.op, Assemble):
            self.require(position)
            self._always_in_memory.add(position)
        elif node.op == Convert() and isinstance(self.nodes[node.args[0]].op, Scatter):
            self.required[position] = self.store(position, node.dtype)  # or else it would be stored unrounded
            self._always_in_memory.add(position)
        elif isinstance(node.op, Take):
            self._tables[position] = self._place_table(node.args[0])
            self._read.add(node.args[1])
        elif isinstance(node.op, Reshape) and (home := self.buffers.view_of_an_array(position)):
            self.required[position] = home  # whatever view a fusion takes of it, its axes need no splitting
            self._always_in_memory.add(position)
        else:
            self._read.update(node.reads)

    # ---- Values that must be in memory before they are read

    def _place_sorted(self, position: int) -> None:
        """If the node is a part of a sort or a top-k. One job writes all the parts."""
        node = self.nodes[position]
        if not isinstance(node.op, Sorted | Top) or self.is_empty_sum(position):
            return
        if isinstance(node.op, Sorted):
            job, part = self._sort_by_expert(*node.args), SORTED_PARTS.index(node.op.part)
        else:
            job, part = self._top_k(position, node.op), sorts.part_of_top_k(node)
        assert job.sort
        written = job.sort.maths.outputs[part]
        home = Home(Access(written.buffer, written.dtype, views.identity(self.shapes[position])), job.bit)
        self.required[position] = self.rounded[position, written.dtype] = home
        self._always_in_memory.add(position)

    def _sort_by_expert(self, ids: int, experts: int) -> Job:
        if (key := (ids, experts)) not in self._sorts:
            home, shape = self._place_operand(ids), self.shapes[ids]
            job = self._sorts[key] = self._add(None, shape, after=home.jobs)
            job.sort = sorts.sort_by_expert(self.buffers, home.access, shape, self.shapes[experts][0])
        return self._sorts[key]

    def _top_k(self, position: int, op: Top) -> Job:
        rows, kept = self.nodes[position].args[0], self.shapes[position][op.axis]
        sorts.check_top_k(self.shapes[rows][op.axis], kept, self.nodes[position].place)
        if (key := (op, rows)) not in self._sorts:
            home, shape = self._place_unrounded(rows), self.shapes[rows]
            job = self._sorts[key] = self._add(None, shape, after=home.jobs)
            job.sort = sorts.top_k(self.buffers, home.access, shape, op, kept)
        return self._sorts[key]

    def _place_operand(self, position: int, merges_rows: bool = False) -> Home:
        """As a view of what is in memory anyway, if that serves. `merges_rows` asks for one stride for all its rows."""
        node, base = self.nodes[position], without_views(self.nodes, position)
        if isinstance(self.nodes[base].op, Coded):
            return self._place_coded(position, base)
        self._place_sorted(base)
        buffers, dtype = self.buffers, node.dtype

        def if_it_serves(home: Home | None) -> Home | None:
            serves = home and (not merges_rows or buffers.can_merge_rows(home.access, self.shapes[position]))
            return home if serves else None

        if not isinstance(self.nodes[base].op, Array) and (base, dtype) not in self.rounded:
            trial = Home(self.new_buffer(base, dtype, is_operand=True), 0)
            would_serve = if_it_serves(buffers.viewed(position, base, trial))
            buffers.remove_last()
            if would_serve:
                self.store(base, dtype, is_operand=True)
        rounded = buffers.viewed(position, base, self.rounded.get((base, dtype)))
        if home := if_it_serves(buffers.view_of_an_array(position)) or if_it_serves(rounded):
            return home
        if not node.op.is_view:
            return self.store(position, dtype, is_operand=True)
        if merges_rows or isinstance(node.op, Reshape):
            return if_it_serves(self.rounded.get((position, dtype))) or self.store(position, dtype, is_operand=True)
        home = buffers.viewed(position, node.args[0], self._place_operand(node.args[0]))
        assert home
        return home

    def _place_coded(self, position: int, base: int) -> Home:
        """A view of a quantised operand, which is read as its parts."""
        op, dtype = self.nodes[base].op, self.nodes[position].dtype
        assert isinstance(op, Coded)
        parts = list(map(self._place_operand, self.nodes[base].args))
        access = coded_access(op.op, dtype, self.shapes[base], [part.access for part in parts])
        home = self.buffers.viewed(position, base, Home(access, _union(part.jobs for part in parts)))
        assert home
        return home

    def _place_unrounded(self, position: int) -> Home:
        """All readers of a computed value then see the same bits, as in `z >= topk(z).values[:, -1:]` they must."""
        base = without_views(self.nodes, position)
        if isinstance(self.nodes[base].op, Array | Convert):
            return self._place_operand(position)
        self._place_sorted(base)
        return self.buffers.viewed(position, base, self.require(base)) or self._place_table(position)

    def _place_table(self, position: int) -> Home:
        """Of a gather."""
        if home := self.buffers.view_of_an_array(position):
            return home
        base = position
        while self.nodes[base].op.is_view and not isinstance(self.nodes[base].op, Reshape):
            base = self.nodes[base].args[0]
        node = self.nodes[base]
        self._place_sorted(base)
        if isinstance(node.op, Convert):
            stored = self.rounded.get((base, node.dtype)) or self.store(base, node.dtype)
        else:
            stored = self.require(base)
        home = self.buffers.viewed(position, base, stored)
        assert home
        return home

    # ---- The order of the jobs

    def _find_needs(self) -> list[int]:
        needs = [0] * len(self.nodes)
        for position in sorted(self._read):
            node = self.nodes[position]
            if self.is_empty_sum(position):
                continue
            if isinstance(node.op, Product | Scatter):
                for operand in _operands_of(node):
                    needs[position] |= self._operands[operand].jobs
            elif isinstance(node.op, Take):
                needs[position] = self._tables[position].jobs | needs[node.args[1]]
            elif isinstance(node.op, Reduce):
                needs[position] = self.reductions[position].bit
            elif position in self._always_in_memory:
                needs[position] = self.required[position].jobs
            else:
                for argument in node.reads:
                    needs[position] |= needs[argument]
        return needs

    def _let_others_wait_for(self, guess: Job) -> None:
        """Jobs with the same product must not run before the guess can, or that would be computed twice."""

        def products(job: Job) -> set[int]:
            behind = pointwise_sources(self.nodes, [] if job.node is None else [job.node])
            return {position for position in behind if isinstance(self.nodes[position].op, Product)}

        # The guess may read a required node, and then waits for that one's job although its needs do not say so.
        required = _union(home.jobs for home in self.required.values())
        earlier, own = self._with_all_before(self.needs(guess) | required), products(guess)
        for job in self.all:
            if not job.bit & earlier and not own.isdisjoint(products(job)):
                job.after |= self.needs(guess)

    def _with_all_before(self, jobs: int) -> int:
        found, new = 0, jobs
        while new:
            found |= new
            new = _union(self.needs(self.all[number]) for number in numbers_in(new)) & ~found
        return found
