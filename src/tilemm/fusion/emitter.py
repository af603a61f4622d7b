"""Turns nodes into the steps of one launch's formula. A term is a node, seen through a view."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence

from tilemm.errors import TraceError
from tilemm.fusion import views
from tilemm.fusion.chain import Maths
from tilemm.fusion.formula import Formula, Output, Reduce, Step, steps_behind
from tilemm.fusion.views import Access, View
from tilemm.ir.dtypes import BOOL, INT64, DType
from tilemm.ir.graph import MAX_ARRAYS, MAX_OPERATIONS, SUMMING_OPS, VIEW_OPS, Node, literal_value
from tilemm.ir.ops import OPS
from tilemm.ir.reductions import REDUCTIONS
from tilemm.ir.rounding import convert_number
from tilemm.ir.shapes import Shape

Term = tuple[int, View]
MAX_INPUTS = 2 * MAX_ARRAYS


def arguments_of(nodes: Sequence[Node], shapes: Sequence[Shape], position: int, view: View) -> list[Term]:
    node = nodes[position]
    if node.op in SUMMING_OPS:
        return []
    if node.op in VIEW_OPS:
        return [(node.args[0], views.of_argument(node, shapes[node.args[0]], view))]
    return [(arg, views.broadcast(view, shapes[arg])) for arg in node.reads]


def expand(nodes: Sequence[Node], shapes: Sequence[Shape], root: Term, in_memory: Callable[[int], bool]) -> list[Term]:
    """The terms that the root is computed from, arguments first. It stops at nodes that are in memory."""
    wanted: dict[int, dict[View, None]] = {root[0]: {root[1]: None}}
    waiting, terms = [-root[0]], []
    while waiting:
        position = -heapq.heappop(waiting)
        for view in wanted.pop(position):
            terms.append((position, view))
            for arg, arg_view in () if in_memory(position) else arguments_of(nodes, shapes, position, view):
                if not nodes[arg].dtype.is_number:
                    if arg not in wanted:
                        heapq.heappush(waiting, -arg)
                    wanted.setdefault(arg, {})[arg_view] = None
        if len(terms) > 16 * MAX_OPERATIONS:
            raise TraceError("This function uses too many different slices of its values. Split it.")
    return terms[::-1]


class Emitter:
    """Collects one launch's steps. Equal steps are made once."""

    def __init__(self, nodes: Sequence[Node], shapes: Sequence[Shape], scalars: dict[tuple[int, DType], int]) -> None:
        self._nodes, self._shapes, self._scalars = nodes, shapes, scalars
        self.steps: list[Step] = []
        self.emitted: dict[Term, int] = {}
        self.after_product: set[int] = set()  # the steps that depend on one
        self.inputs: dict[Access, int] = {}
        self.outputs: list[tuple[int, Access]] = []
        self.reductions: list[Reduce] = []
        self._numbers: dict[Step, int] = {}

    def add(self, terms: Sequence[Term], given: Mapping[Term, Access | Step]) -> None:
        """`given` has the terms that are read from memory, and the products and reductions."""
        for term in terms:
            if term not in self.emitted:
                source = given.get(term)
                if isinstance(source, Access):
                    self.emitted[term] = self._input(source)
                else:
                    self.emitted[term] = self._step(source) if source else self._compute(*term)

    def write(self, term: Term | None, target: Access) -> None:
        step = self._literal(0, target.dtype.compute) if term is None else self.emitted[term]
        if self.steps[step].op == "convert" and self.steps[step].dtype is target.dtype:  # the store rounds
            step = self.steps[step].args[0]
        self.outputs.append((step, target))

    def reduce(self, term: Term, kind: str) -> int:
        value = self._value(*term, REDUCTIONS[kind].value_type(self._nodes[term[0]].dtype))
        self.reductions.append(Reduce(value, kind))
        return len(self.reductions) - 1

    @property
    def has_short_outputs(self) -> bool:
        return all(target.dtype.is_short_float or target.dtype is BOOL for _, target in self.outputs)

    def finish(self, fast: bool) -> Maths:
        """Scalars get numbers of their own here, so that equal maths makes equal kernels."""
        roots = [*(step for step, _ in self.outputs), *(reduction.step for reduction in self.reductions)]
        place = {old: new for new, old in enumerate(sorted(steps_behind(self.steps, roots)))}
        steps, scalars = [], []
        for old in place:
            step = self.steps[old]._replace(args=tuple(place[arg] for arg in self.steps[old].args))
            if step.op == "scalar":
                scalars.append(int(step.detail))
                step = step._replace(detail=len(scalars) - 1)
            steps.append(step)
        outputs = tuple(Output(place[step], target.dtype) for step, target in self.outputs)
        reductions = tuple(Reduce(place[step], kind) for step, kind in self.reductions)
        formula = Formula(tuple(steps), outputs, reductions, fast)
        return Maths(formula, tuple(self.inputs), tuple(target for _, target in self.outputs), tuple(scalars))

    def _compute(self, position: int, view: View) -> int:
        node = self._nodes[position]
        args = arguments_of(self._nodes, self._shapes, position, view)
        match node.op:
            case "array":
                return self._input(Access(node.detail[0], node.dtype, view))
            case "position":
                return self._input(Access(None, INT64, (view[node.detail[0]],)))
            case "matmul" | "gram":  # over no elements: the others are given
                return self._literal(0, node.dtype.compute)
            case "reduce":
                return self._literal(REDUCTIONS[node.detail[0]].empty or 0, node.dtype)
            case "transpose" | "index" | "detach":
                return self.emitted[args[0]]
            case "astype":
                return self._step(Step("convert", (self.emitted[args[0]],), node.dtype))
            case "like":
                return self._value(*args[0], node.dtype.compute)
        types, dtype = OPS[node.op].types([(self._nodes[arg].dtype, self._nodes[arg].ndim) for arg in node.args])
        values = tuple(self._value(*arg, wanted.compute) for arg, wanted in zip(args, types, strict=True))
        return self._step(Step(node.op, values, dtype.compute))

    def _value(self, position: int, view: View, dtype: DType) -> int:
        node = self._nodes[position]
        if node.op == "literal":
            return self._literal(literal_value(node), dtype)
        if node.dtype.is_number:
            return self._step(
                Step("scalar", (), dtype, self._scalars.setdefault((position, dtype), len(self._scalars)))
            )
        step = self.emitted[position, view]
        return step if self.steps[step].dtype.compute is dtype else self._step(Step("convert", (step,), dtype))

    def _literal(self, value: float, dtype: DType) -> int:
        return self._step(Step("literal", (), dtype, repr(convert_number(value, dtype).item())))

    def _input(self, access: Access) -> int:
        number = self.inputs.setdefault(access, len(self.inputs))
        if number >= MAX_INPUTS:
            raise TraceError(f"This function reads more than {MAX_INPUTS} different slices in one kernel. Split it.")
        return self._step(Step("input", (), access.dtype.compute, number))

    def _step(self, step: Step) -> int:
        if step not in self._numbers:
            if step.op == "product" or self.after_product.intersection(step.args):
                self.after_product.add(len(self.steps))
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]
