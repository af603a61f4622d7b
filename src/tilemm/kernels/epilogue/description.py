"""What a kernel's epilogue is: its formula, how it reads its inputs, and what it costs. generator.py spells it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from tilemm.fusion.formula import Formula, Step
from tilemm.ir.dtypes import FLOAT32, DType, Kind
from tilemm.ir.ops import OPS, Op
from tilemm.ir.reductions import REDUCTIONS
from tilemm.kernels.epilogue.params import Generated
from tilemm.kernels.structs import Field, Struct

# Kernels repeat `apply` for each of a thread's accumulators. Beyond this cost it becomes a call, to bound compile time.
_INLINE_COST = 72
# And beyond this cost, so does each op that costs enough to have a slow path.
_CALL_COST, _BRANCHING_COST = 800, 5
_ROW_LENGTH = 4  # the fewest elements of a row that most threads have
_MOST_HOISTED_COST = _CALL_COST // _ROW_LENGTH  # of a row's maths. With more, all of it counts for each element.
_WIDE_FUNCTION_COST = 3  # of a function of 64-bit values, over that of float32
_STEP_COSTS = {"input": 1, "gather": 12, "convert": 4}  # of the steps that are no ops
_GATHER_IN_RUNS_COST, _INTEGER_CONVERSION_COST, _UNSCALING_COST = 2, 1, 3


class Role(Enum):
    """How an input varies over a tile."""

    ROW = "row"  # one value a row, or one for the whole tile
    COLUMN = "column"
    ELEMENT = "element"
    FETCHED = "fetched"  # one an element, and brought into shared memory ahead of its use
    IN_RUNS = "in runs"  # one an element, in whole, aligned runs of 4


PER_ELEMENT = (Role.ELEMENT, Role.FETCHED, Role.IN_RUNS)


@dataclass(frozen=True)
class Input:
    dtype: DType
    role: Role
    is_position: bool = False
    is_table: bool = False  # of a gather

    @property
    def held(self) -> str:
        """The type in which it waits for the maths."""
        if not self.is_table:
            return self.dtype.cuda
        return f"PlaceInRun<{self.dtype.cuda}>" if self.role is Role.IN_RUNS else f"const {self.dtype.cuda}*"


class Reducer(NamedTuple):
    """A reduction, and the axes of the tile that it runs along."""

    kind: str
    dtype: DType  # of the values
    down: bool = False
    across: bool = False

    @property
    def state_bytes(self) -> int:
        return REDUCTIONS[self.kind].state_bytes(self.dtype)

    @property
    def cuda(self) -> str:
        return f"{REDUCTIONS[self.kind].cuda}<{self.dtype.cuda}>"

    @property
    def result_type(self) -> DType:
        return REDUCTIONS[self.kind].result_type(self.dtype)


@dataclass(frozen=True)
class Epilogue:
    formula: Formula
    inputs: tuple[Input, ...] = ()
    store_widths: tuple[int, ...] = ()  # of each result, or 0 for one that has a value a row
    reductions: tuple[Reducer, ...] = ()
    partials: tuple[Reducer, ...] = ()  # that a finishing kernel merges
    mirrors: int = 0  # so many of the last results are a symmetric product's transposes
    inner: Epilogue | None = None  # the user's maths inside the main loop, in a kernel that has any

    @property
    def products(self) -> int:
        return len(self.formula.accumulator_types)

    @property
    def state_bytes(self) -> int:
        """The largest state of any reduction."""
        return max((reducer.state_bytes for reducer in (*self.reductions, *self.partials)), default=0)

    @property
    def row_reductions(self) -> list[Reducer]:
        return [Reducer(kind, self.formula.steps[step].dtype.compute) for step, kind in self.formula.row_reductions]

    @property
    def fetched_bytes(self) -> int:
        return sum(spec.dtype.size for spec in self.inputs if spec.role is Role.FETCHED)

    def registers(self, *roles: Role) -> int:
        """The registers that hold one value of each input in these roles."""
        return sum(2 if spec.is_table else -(-spec.dtype.size // 4) for spec in self.inputs if spec.role in roles)

    @property
    def scalars(self) -> list[DType]:
        return [step.dtype for step in self.formula.steps if step.op == "scalar"]

    # ---- How its steps vary

    @cached_property
    def _per_element(self) -> set[int]:
        found: set[int] = set()
        for number, step in enumerate(self.formula.steps):
            is_loaded = step.op in ("input", "gather") and self.inputs[int(step.detail)].role is not Role.ROW
            if is_loaded or step.op in ("product", "reduced") or not found.isdisjoint(step.args):
                found.add(number)
        return found

    @cached_property
    def whole_row_steps(self) -> list[int]:
        """The steps that follow from a row's reductions, and are the same for all its elements."""
        found: set[int] = set()
        for number, step in enumerate(self.formula.steps):
            if number not in self._per_element and (step.op == "of_row" or not found.isdisjoint(step.args)):
                found.add(number)
        return sorted(found)

    def operand_type(self, step: Step) -> DType:
        return self.formula.steps[step.args[-1]].dtype.compute

    def is_approximated(self, number: int) -> bool:
        """Whether this step takes its op's fast form."""
        step = self.formula.steps[number]
        exists = OPS[step.op].cuda_fast is not None and self.operand_type(step) is FLOAT32
        return exists and number in self.formula.approximable

    # ---- Its cost

    @cached_property
    def cost(self) -> int:
        """Roughly the instructions for one element."""
        reducers = (*self.reductions, *self.row_reductions)
        return self._maths_cost + sum(REDUCTIONS[reducer.kind].cost for reducer in reducers)

    @property
    def outlined(self) -> bool:
        return self._maths_cost > _INLINE_COST

    def outlines(self, op: Op) -> bool:
        """Whether this op is a call. The time to compile grows faster than the number of branches in a function."""
        return self._maths_cost > _CALL_COST and op.cost >= _BRANCHING_COST

    @cached_property
    def _maths_cost(self) -> int:
        """The compiler works out what depends on the row alone once for all its elements."""
        of_element = of_row = 0
        for number, step in enumerate(self.formula.steps):
            if number in self._per_element or step.op == "input":
                of_element += self._cost_of(number)
            elif number not in self.whole_row_steps:
                of_row += self._cost_of(number)
        return of_element + (of_row // _ROW_LENGTH if of_row <= _MOST_HOISTED_COST else of_row)

    def _cost_of(self, number: int) -> int:
        step = self.formula.steps[number]
        if step.op == "gather" and self.inputs[int(step.detail)].role is Role.IN_RUNS:
            return _GATHER_IN_RUNS_COST
        if step.op == "convert" and step.dtype.kind is self.operand_type(step).kind is Kind.INTEGER:
            return _INTEGER_CONVERSION_COST
        if step.op == "product":
            return _UNSCALING_COST * len(step.args)
        if step.op not in OPS:
            return _STEP_COSTS.get(step.op, 0)
        if self.is_approximated(number):
            return OPS[step.op].fast_cost
        cost = OPS[step.op].cost
        return cost * _WIDE_FUNCTION_COST if self.operand_type(step).size == 8 and cost > 1 else cost

    # ---- Its parameters

    @cached_property
    def fields(self) -> dict[str, list[Field]]:
        """Of the generated struct, by the stem of their names."""
        results = zip(self.formula.outputs, self.store_widths, strict=True)
        own = len(self.store_widths) - self.mirrors
        kinds = {
            "result": [
                f"Result<{output.dtype.cuda}, {width}>" if number < own else f"Mirror<{output.dtype.cuda}>"
                for number, (output, width) in enumerate(results)
            ],
            "input": [self._field_type(number) for number in range(len(self.inputs))],
            "reduction": [
                f"Reduction<{r.cuda}, {str(r.down).lower()}, {str(r.across).lower()}>" for r in self.reductions
            ],
            "partials": [f"Partials<{reducer.cuda}>" for reducer in self.partials],
            "scalar": [f"Scalar<{dtype.cuda}>" for dtype in self.scalars],
        }
        return {stem: [Field(f"{stem}{i}", kind) for i, kind in enumerate(listed)] for stem, listed in kinds.items()}

    def params(self, **values: Sequence[Struct]) -> Generated:
        """Takes the values of its fields, by their stem."""
        pairs = (zip(fields, values.get(stem, ()), strict=True) for stem, fields in self.fields.items())
        return Generated([member for members in pairs for member in members])

    def _field_type(self, number: int) -> str:
        spec = self.inputs[number]
        if spec.role is Role.FETCHED:
            before = [other.dtype.size for other in self.inputs[:number] if other.role is Role.FETCHED]
            return f"Fetched<{spec.dtype.cuda}, {len(before)}, {sum(before)}>"
        if spec.role is Role.IN_RUNS:
            template = "TableInRuns" if spec.is_table else "InRuns"
        elif spec.is_position:
            template = "Position"
        else:
            template = "Table" if spec.is_table else "Matrix"
        return f"{template}<{spec.dtype.cuda}>"
