"""Finds what must reach memory: results, computed operands, and reductions. All else stays in registers."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from tilemm.errors import TraceError
from tilemm.fusion import views
from tilemm.fusion.agenda import bits_of
from tilemm.fusion.chain import ALIGNMENT, Buffer, Fusion, Maths, Selection
from tilemm.fusion.formula import Formula
from tilemm.fusion.lowering import arguments_of
from tilemm.fusion.views import Access, View, coded_access
from tilemm.ir.dtypes import BOOL, INT32, INT64, DType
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
from tilemm.ir.primitives.ranks import LONGEST_SORT, MOST_SELECTED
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


class Home(NamedTuple):
    """Where a node's values are, in its own axes, once these jobs have run."""

    access: Access
    jobs: int


def _operands_of(product: Node) -> list[tuple[int, bool]]:
    return [(argument, isinstance(product.op, Gram)) for argument in product.reads]


def _is_done_by_the_store(node: Node, target: Access) -> bool:
    return isinstance(node.op, Convert) and not node.op.chunked and node.dtype is target.dtype


class Jobs:
    def __init__(self, program: Program, shapes: Sequence[Shape], strides: Sequence[Shape]) -> None:
        """`strides` are the arrays', and then those of any results that are not contiguous."""
        self.nodes, self.shapes, self._strides = program.nodes, shapes, strides
        self.arrays = len(program.inputs(Array))
        self.buffers: list[Buffer] = []
        self.all: list[Job] = []
        self.reductions: dict[int, Job] = {}
        self.rounded: dict[tuple[int, DType], Home] = {}  # each node that some job stores, by its type there
        self.required: dict[int, Home] = {}  # nodes that every reader must take from memory
        self.users: dict[int, list[int]] = {}  # the products of each computed operand
        self._operands: dict[tuple[int, bool], Home] = {}  # by node, and whether its leading axes must merge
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

    def is_empty_sum(self, position: int) -> bool:
        """Whether it is a product or a reduction over no elements, and so a constant."""
        node = self.nodes[position]
        if isinstance(node.op, Reduce):
            return any(self.shapes[node.args[0]][axis] == 0 for axis in node.op.axes)
        if isinstance(node.op, Top):
            return 0 in self.shapes[position]
        if isinstance(node.op, Sorted) or (isinstance(node.op, Grouped) and self.shapes[node.args[2]] == (0,)):
            return isinstance(node.op, Grouped) or 0 in self.shapes[node.args[0]]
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
        return self._buffer(self.shapes[position], dtype, is_operand)

    def _buffer(self, shape: Shape, dtype: DType, is_operand: bool = False) -> Access:
        self.buffers.append(Buffer(shape, dtype, is_operand))
        return Access(self.arrays + len(self.buffers) - 1, dtype, views.identity(shape))

    def store(self, position: int, dtype: DType, is_operand: bool = False) -> Home:
        access = self.new_buffer(position, dtype, is_operand)
        return Home(access, self._write(position, access, 0))

    def require(self, position: int) -> None:
        if position not in self.required:
            self.required[position] = self.store(position, self.nodes[position].dtype.compute)

    def _write(self, position: int, target: Access, after: int) -> int:
        """Views and assembled pieces are written through a view of the target, so they cost no launch."""
        homes = [(position, target)]
        while (beneath := self._target_of_argument(position, target)) is not None:
            position, target = self.nodes[position].args[0], beneath
            homes.append((position, target))

        node = self.nodes[position]
        shape = self.shapes[position]
        if isinstance(node.op, Assemble):
            pieces = node.args[1:]
            if sum(math.prod(self.shapes[piece]) for piece in pieces) < math.prod(shape):
                after |= self._add(None, shape, target, after=after).bit
            jobs = after
            for piece, subscripts in zip(pieces, node.op.places, strict=True):
                part = views.subscripted(subscripts, shape, views.identity(self.shapes[piece]))
                padding = self._is_padding(node, piece)
                own = target.through(part)._replace(padded=self._is_padding(node, pieces[-1]) and not padding)
                jobs |= self._write(piece, own, jobs if padding else after)
        elif isinstance(node.op, Guessed):
            guess, wrong = self._add(node.args[1], shape, target, after), self.store(node.args[2], BOOL)
            exact = self._add(node.args[0], shape, target, guess.bit | wrong.jobs)
            guess.is_guess, exact.only_if, jobs = True, wrong.access, exact.bit
        else:
            jobs = self._add(position, shape, target, after=after).bit
        for stored, access in homes:
            self.rounded.setdefault((stored, access.dtype), Home(access, jobs))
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

    def _let_others_wait_for(self, guess: Job) -> None:
        """Jobs with the same product must not run before the guess can, or that would be computed twice."""

        def products(job: Job) -> set[int]:
            behind = pointwise_sources(self.nodes, [] if job.node is None else [job.node])
            return {position for position in behind if isinstance(self.nodes[position].op, Product)}

        # The guess may read a required node, and then waits for that one's job although its needs do not say so.
        required = reduce(operator.or_, (home.jobs for home in self.required.values()), 0)
        earlier, own = self._with_all_before(self.needs(guess) | required), products(guess)
        for job in self.all:
            if not job.bit & earlier and not own.isdisjoint(products(job)):
                job.after |= self.needs(guess)

    def _with_all_before(self, jobs: int) -> int:
        found, new = 0, jobs
        while new:
            found |= new
            new = reduce(operator.or_, (self.needs(self.all[number - 1]) for number in bits_of(new))) & ~found
        return found

    def _target_of_argument(self, position: int, target: Access) -> Access | None:
        node = self.nodes[position]
        if isinstance(node.op, Transpose):
            own = views.identity(self.shapes[node.args[0]])
            return target.through(tuple(own[axis] for axis in node.op.axes))
        if isinstance(node.op, Reshape):
            return self._reshaped(target, self.shapes[position], self.shapes[node.args[0]])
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
        elif isinstance(node.op, Reshape) and (home := self._view_of_an_array(position)):
            self.required[position] = home  # whatever view a fusion takes of it, its axes need no splitting
            self._always_in_memory.add(position)
        else:
            self._read.update(node.reads)

    def _place_sorted(self, position: int) -> None:
        """One job writes all the parts of a sort."""
        node = self.nodes[position]
        if isinstance(node.op, Top) and not self.is_empty_sum(position):
            self._place_top(position, node.op)
        if not isinstance(node.op, Sorted) or self.is_empty_sum(position):
            return
        if node.args not in self._sorts:
            ids, (shape, experts) = self._place_operand(node.args[0], False), (self.shapes[arg] for arg in node.args)
            parts = [self._buffer(experts if part == "sizes" else shape, INT32) for part in SORTED_PARTS]
            parts[-1] = parts[-1]._replace(view=(views.FIXED,))  # its axis is none of the fusion's
            job = self._sorts[node.args] = self._add(None, shape, after=ids.jobs)
            job.sort = Fusion(
                shape, (), Maths(Formula((), ()), (ids.access,), tuple(parts), ()), sorts_among=experts[0]
            )
        job = self._sorts[node.args]
        assert job.sort
        written = job.sort.maths.outputs[SORTED_PARTS.index(node.op.part)]
        self._comes_from(position, job, written)

    def _place_top(self, position: int, op: Top) -> None:
        """One job writes the values and their indices."""
        node, kept = self.nodes[position], self.shapes[position][op.axis]
        shape = self.shapes[node.args[0]]
        if shape[op.axis] > LONGEST_SORT and kept > MOST_SELECTED:
            raise TraceError(
                f"{node.place}: a fused function can put {LONGEST_SORT} elements in order, or the first "
                f"{MOST_SELECTED} of any number, and this takes {kept} of {shape[op.axis]}. "
                "Take fewer, or sort before or after the call."
            )
        if (key := (op, node.args[0])) not in self._sorts:
            rows = self._place_unrounded(node.args[0])
            order = [*(axis for axis in range(len(shape)) if axis != op.axis), op.axis]
            view = [views.along(order.index(axis), size) for axis, size in enumerate(shape)]
            read, view[op.axis] = rows.access.through(tuple(view)), views.along(views.INDEXED, kept)
            parts = (self.new_buffer(position, dtype).through(tuple(view)) for dtype in (read.dtype, INT64))
            maths = Maths(Formula((), ()), (read,), tuple(part._replace(indexed=kept) for part in parts), ())
            job = self._sorts[key] = self._add(None, shape, after=rows.jobs)
            selection = Selection(kept, op.descends, op.last_wins)
            job.sort = Fusion(tuple(shape[axis] for axis in order), (), maths, selects=selection)
        job = self._sorts[key]
        assert job.sort
        self._comes_from(position, job, job.sort.maths.outputs[len(node.args) == 1])

    def _comes_from(self, position: int, sort: Job, written: Access) -> None:
        home = Home(Access(written.buffer, written.dtype, views.identity(self.shapes[position])), sort.bit)
        self.required[position] = self.rounded[position, written.dtype] = home
        self._always_in_memory.add(position)

    # ---- Views of what is in memory

    def _reshaped(self, access: Access, shape: Shape, new: Shape) -> Access | None:
        assert access.buffer is not None
        given = access.buffer < len(self._strides)
        strides = self._strides[access.buffer] if given else self.buffers[access.buffer - self.arrays].strides
        return access.reshaped(shape, new, strides)

    def _viewed(self, position: int, base: int, home: Home | None) -> Home | None:
        """Where a view is, given where the value beneath it is. None if its strides do not allow that."""
        if position == base or home is None:
            return home
        node, shape = self.nodes[position], self.shapes[position]
        if (home := self._viewed(node.args[0], base, home)) is None:
            return None
        if isinstance(node.op, Reshape):
            access = self._reshaped(home.access, self.shapes[node.args[0]], shape)
            return access and home._replace(access=access)
        ((_, view),) = arguments_of(self.nodes, self.shapes, (position, views.identity(shape)))
        return home._replace(access=home.access.through(view))

    def _view_of_an_array(self, position: int) -> Home | None:
        node = self.nodes[base := without_views(self.nodes, position)]
        if not isinstance(node.op, Array):
            return None
        return self._viewed(
            position, base, Home(Access(node.op.number, node.dtype, views.identity(self.shapes[base])), 0)
        )

    def _place_operand(self, position: int, merges_axes: bool) -> Home:
        base, dtype, shape = without_views(self.nodes, position), self.nodes[position].dtype, self.shapes[position]
        if isinstance(op := self.nodes[base].op, Coded):
            parts = [self._place_operand(part, False) for part in self.nodes[base].args]
            access = coded_access(op.op, dtype, self.shapes[base], [part.access for part in parts])
            home = self._viewed(position, base, Home(access, reduce(operator.or_, (part.jobs for part in parts))))
            assert home
            return home
        self._place_sorted(base)

        def serves(home: Home | None) -> Home | None:
            rows = math.prod(shape[:-1]), *shape[-1:]
            return home if home and (not merges_axes or self._reshaped(home.access, shape, rows)) else None

        if not isinstance(self.nodes[base].op, Array) and (base, dtype) not in self.rounded:
            trial = Home(self.new_buffer(base, dtype, is_operand=True), 0)
            would_serve = serves(self._viewed(position, base, trial))
            self.buffers.pop()
            if would_serve:
                self.store(base, dtype, is_operand=True)
        found = serves(self._view_of_an_array(position)) or serves(
            self._viewed(position, base, self.rounded.get((base, dtype)))
        )
        if found or not self.nodes[position].op.is_view:
            return found or self.store(position, dtype, is_operand=True)
        if merges_axes or isinstance(self.nodes[position].op, Reshape):
            return serves(self.rounded.get((position, dtype))) or self.store(position, dtype, is_operand=True)
        beneath = self.nodes[position].args[0]
        home = self._viewed(position, beneath, self._place_operand(beneath, False))
        assert home
        return home

    def _place_unrounded(self, position: int) -> Home:
        """All readers of a computed value then see the same bits, as in `z >= topk(z).values[:, -1:]` they must."""
        base = without_views(self.nodes, position)
        if isinstance(self.nodes[base].op, Array | Convert):
            return self._place_operand(position, False)
        self._place_sorted(base)
        self.require(base)
        return self._viewed(position, base, self.required[base]) or self._place_table(position)

    def _place_table(self, position: int) -> Home:
        if home := self._view_of_an_array(position):
            return home
        base = position
        while self.nodes[base].op.is_view and not isinstance(self.nodes[base].op, Reshape):
            base = self.nodes[base].args[0]
        node = self.nodes[base]
        self._place_sorted(base)
        if isinstance(node.op, Convert):
            home = self.rounded.get((base, node.dtype)) or self.store(base, node.dtype)
        else:
            self.require(base)
        home = self._viewed(position, base, home or self.required[base])
        assert home
        return home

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
