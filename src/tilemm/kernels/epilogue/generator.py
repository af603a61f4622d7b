"""Generates the `Epilogue` struct of a kernel from a Formula. epilogue.cuh describes its members.

Only numbers and names of our own reach the text: nothing that a user has named does.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from tilemm.fusion.formula import Formula, Step, steps_behind
from tilemm.ir.dtypes import BOOL, FLOAT32, DType, Kind
from tilemm.ir.ops import OPS, Op, Rule
from tilemm.ir.reductions import REDUCTIONS
from tilemm.kernels.epilogue.params import Generated
from tilemm.kernels.structs import Field, Struct

# Kernels repeat `apply` for each of a thread's accumulators. Beyond this cost it becomes a call, to bound compile time.
_INLINE_COST = 72
# And beyond this cost, so does each op that costs enough to have a slow path.
_CALL_COST, _BRANCHING_COST = 800, 5
_ROW_LENGTH = 4  # the fewest elements of a row that most threads have
_WIDE_FUNCTION_COST = 3  # of a function of 64-bit values, over that of float32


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


@dataclass(frozen=True)
class Epilogue:
    formula: Formula
    inputs: tuple[Input, ...] = ()
    store_widths: tuple[int, ...] = ()  # of each result, or 0 for one that has a value a row
    reductions: tuple[Reducer, ...] = ()
    partials: tuple[Reducer, ...] = ()  # that a finishing kernel merges
    mirrors: int = 0  # so many of the last results are a symmetric product's transposes

    @property
    def products(self) -> int:
        return len(self.formula.accumulator_types)

    @property
    def state_bytes(self) -> int:
        """The largest state of any reduction."""
        return max((reducer.state_bytes for reducer in (*self.reductions, *self.partials)), default=0)

    @cached_property
    def cost(self) -> int:
        """Roughly the instructions for one element."""
        reducers = (*self.reductions, *self.row_reductions)
        return self._maths_cost + sum(REDUCTIONS[reducer.kind].cost for reducer in reducers)

    @property
    def row_reductions(self) -> list[Reducer]:
        return [Reducer(kind, self.formula.steps[step].dtype.compute) for step, kind in self.formula.row_reductions]

    @cached_property
    def _maths_cost(self) -> int:
        """The compiler works out what depends on the row alone once for all its elements."""
        costs = [0, 0]
        for number, step in enumerate(self.formula.steps):
            if number not in self._of_whole_row:
                costs[number in self._per_element or step.op == "input"] += self._cost_of(number)
        return costs[0] // _ROW_LENGTH + costs[1] if costs[0] <= _CALL_COST // 4 else sum(costs)

    @cached_property
    def _per_element(self) -> set[int]:
        found: set[int] = set()
        for number, step in enumerate(self.formula.steps):
            is_loaded = step.op in ("input", "gather") and self.inputs[int(step.detail)].role is not Role.ROW
            if is_loaded or step.op in ("product", "reduced") or not found.isdisjoint(step.args):
                found.add(number)
        return found

    @property
    def outlined(self) -> bool:
        return self._maths_cost > _INLINE_COST

    @property
    def fetched_bytes(self) -> int:
        return sum(spec.dtype.size for spec in self.inputs if spec.role is Role.FETCHED)

    def registers(self, *roles: Role) -> int:
        """The registers that hold one value of each input in these roles."""
        return sum(2 if spec.is_table else -(-spec.dtype.size // 4) for spec in self.inputs if spec.role in roles)

    @property
    def scalars(self) -> list[DType]:
        return [step.dtype for step in self.formula.steps if step.op == "scalar"]

    @cached_property
    def _fields(self) -> dict[str, list[Field]]:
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
        return {role: [Field(f"{role}{i}", kind) for i, kind in enumerate(listed)] for role, listed in kinds.items()}

    def params(self, **values: Sequence[Struct]) -> Generated:
        """Takes the values of each role of field that it has."""
        pairs = (zip(fields, values.get(role, ()), strict=True) for role, fields in self._fields.items())
        return Generated([member for members in pairs for member in members])

    def cuda(self) -> str:
        formula, steps = self.formula, self.formula.steps
        used = dict.fromkeys(self._function(number) for number, step in enumerate(steps) if step.op in OPS)
        counts = {"products": self.products, "results": len(formula.outputs), "reductions": len(self.reductions)}
        fetched = len(self._numbers(Role.FETCHED))
        traits = {
            "reduces_down": any(reducer.down and not reducer.across for reducer in self.reductions),
            "mirrors": self.mirrors > 0,
            "sieves": formula.sieves,
            "reduces_rows": bool(formula.row_reductions),
            "has_columns": bool(self._numbers(Role.COLUMN)),
        }
        reduced = (*formula.reductions, *formula.row_reductions)  # it has no more than one of the two kinds
        values = [[step for step, _ in given] for given in (formula.outputs, reduced)]
        result_types, reduced_types = ([steps[step].dtype.compute.cuda for step in given] for given in values)
        lines = [
            *(_define(name, OPS[op], body, self._calls(op)) for name, op, body in used),
            "struct Epilogue {",
            f"  using Accumulator = {(*formula.accumulator_types, FLOAT32)[0].cuda};",
            "  using Accumulators = Vector<Accumulator, 2>;",
            f"  static constexpr int {', '.join(f'{name} = {count}' for name, count in counts.items())};",
            f"  static constexpr int fetched = {fetched}, fetched_bytes = {self.fetched_bytes};",
            *(f"  static constexpr bool {name} = {str(value).lower()};" for name, value in traits.items()),
            "",
            *(f"  {field}" for fields in self._fields.values() for field in fields),
            *_choosers("result", len(formula.outputs)),
            *_choosers("reduction", len(self.reductions)),
            "",
            *self._loaders(),
            *self._row_finisher(),
            "",
            "  struct Values {",
            *(f"  {line}" for line in (*_numbered("result", result_types), *_numbered("reduction", reduced_types))),
            "  };",
            "",
            f"  {'TM_OUTLINED' if self.outlined else 'TM_DEVICE'} "
            "Values apply(Accumulators products, Row row, Column column, Element element) const {",
            *(self._statement(i, f"row.v{i}" if i in self._of_whole_row else None) for i in range(len(steps))),
            f"    return {{{', '.join(f'v{step}' for step in (*values[0], *values[1]))}}};",
            "  }",
            "};",
        ]
        return "\n".join(lines) + "\n"

    def _statement(self, number: int, value: str | None = None) -> str:
        cuda_type = self.formula.steps[number].dtype.compute.cuda
        return f"    const {cuda_type} v{number} = {value or self._expression(number)};"

    @cached_property
    def _of_whole_row(self) -> list[int]:
        """The steps that follow from a row's reductions, and are the same for all its elements."""
        found: set[int] = set()
        for number, step in enumerate(self.formula.steps):
            if number not in self._per_element and (step.op == "of_row" or not found.isdisjoint(step.args)):
                found.add(number)
        return sorted(found)

    def _row_finisher(self) -> list[str]:
        """Left in `apply`, those steps would be done again for many of the elements."""
        if not (reducers := self.row_reductions):
            return []
        visits = "".join(f" visit({r.cuda}{{}}, Index<{i}>{{}}, &Row::of_row{i});" for i, r in enumerate(reducers))
        return [
            f"  template <class Visit> static TM_DEVICE void for_each_row_reduction(Visit visit) {{{visits} }}",
            "  TM_DEVICE void finish_row(Row& row) const {",
            *map(self._statement, sorted(steps_behind(self.formula.steps, self._of_whole_row))),
            *(f"    row.v{number} = v{number};" for number in self._of_whole_row),
            "  }",
        ]

    def _calls(self, op: str) -> bool:
        """Whether this op is a call. The time to compile grows faster than the number of branches in a function."""
        return self._maths_cost > _CALL_COST and OPS[op].cost >= _BRANCHING_COST

    def _numbers(self, *roles: Role) -> list[int]:
        return [number for number, spec in enumerate(self.inputs) if spec.role in roles]

    def _field_type(self, number: int) -> str:
        spec = self.inputs[number]
        if spec.role is Role.FETCHED:
            before = [other.dtype.size for other in self.inputs[:number] if other.role is Role.FETCHED]
            return f"Fetched<{spec.dtype.cuda}, {len(before)}, {sum(before)}>"
        if spec.role is Role.IN_RUNS:
            return f"{'Table' * spec.is_table}InRuns<{spec.dtype.cuda}>"
        return f"{'Position' if spec.is_position else 'Table' if spec.is_table else 'Matrix'}<{spec.dtype.cuda}>"

    def _loaders(self) -> list[str]:
        def members(*roles: Role) -> dict[str, str]:
            return {f"input{number}": self.inputs[number].held for number in self._numbers(*roles)}

        merged = {f"partials{i}": REDUCTIONS[r.kind].result_type(r.dtype).cuda for i, r in enumerate(self.partials)}
        visits = "".join(f" visit({name});" for name in members(Role.FETCHED))
        of_row = {f"of_row{i}": REDUCTIONS[r.kind].result_type(r.dtype).cuda for i, r in enumerate(self.row_reductions)}
        of_row |= {f"v{number}": self.formula.steps[number].dtype.compute.cuda for number in self._of_whole_row}
        return [
            *_loader("Row", members(Role.ROW), "load_row(Batch batch, u32 row)", "{}.load(batch, row, 0)", of_row),
            *_loader("Column", members(Role.COLUMN), "load_column(Batch batch, u32 at)", "{}.load(batch, 0, at)"),
            *_loader("Element", members(*PER_ELEMENT) | merged, "load_element(Read read)", "read({})"),
            f"  template <class Visit> TM_DEVICE void for_each_fetched(Visit visit) const {{{visits} }}",
        ]

    def _expression(self, number: int) -> str:
        step = self.formula.steps[number]
        args = ", ".join(f"v{arg}" for arg in step.args)
        match step.op:
            case "product":
                return f"unscale(products.at[{step.detail}], {args})" if args else f"products.at[{step.detail}]"
            case "reduced":
                return f"element.partials{step.detail}"
            case "of_row":
                return f"row.of_row{step.detail}"
            case "input":
                return f"widen({self._loaded(step)})"
            case "gather":
                missing = _literal("nan" if step.dtype.kind is Kind.FLOAT else "0", step.dtype)
                return f"input{step.detail}.take({self._loaded(step)}, {args}, {missing})"
            case "scalar":
                return f"scalar{step.detail}.value"
            case "literal":
                return _literal(str(step.detail), step.dtype)
            case "fma":
                return f"fma({args})"
            case "pair":
                return f"bit_cast<u32>(convert_pair<{step.detail}>({args}))"
            case "convert":
                return f"widen(convert<{step.dtype.cuda}>({args}))"
        return self._contracted(step) or f"{self._function(number)[0]}({args})"

    def _loaded(self, step: Step) -> str:
        role = self.inputs[int(step.detail)].role
        return f"{(Role.ELEMENT if role in PER_ELEMENT else role).value}.input{step.detail}"

    def _contracted(self, step: Step) -> str | None:
        """`q - 2 * z` as one instruction. Doubling is exact, so the bits are those of two."""
        steps = self.formula.steps
        if step.op not in ("add", "subtract") or step.dtype.kind is not Kind.FLOAT:
            return None
        signs = "", "-" if step.op == "subtract" else ""
        for side, other in ((1, 0), (0, 1)):
            term = steps[step.args[side]]
            if term.op == "multiply" and any(steps[arg].detail in ("2.0", "-2.0") for arg in term.args):
                return f"fma({signs[side]}v{term.args[0]}, v{term.args[1]}, {signs[other]}v{step.args[other]})"
        return None

    def _operand_type(self, step: Step) -> DType:
        return self.formula.steps[step.args[-1]].dtype.compute

    def _uses_fast(self, number: int) -> bool:
        step = self.formula.steps[number]
        exists = OPS[step.op].cuda_fast is not None and self._operand_type(step) is FLOAT32
        return exists and number in self.formula.approximable

    def _function(self, number: int) -> tuple[str, str, str]:
        """The name, op and body of the function that does this step."""
        step = self.formula.steps[number]
        op = OPS[step.op]
        if op.cuda_fast and self._uses_fast(number):
            return f"op_{op.name}_fast", op.name, op.cuda_fast
        if op.cuda_integer and self._operand_type(step).kind is not Kind.FLOAT:
            return f"op_{op.name}_integer", op.name, op.cuda_integer
        return f"op_{op.name}", op.name, op.cuda

    def _cost_of(self, number: int) -> int:
        step = self.formula.steps[number]
        if step.op == "gather" and self.inputs[int(step.detail)].role is Role.IN_RUNS:
            return 2
        if step.op == "convert" and step.dtype.kind is self._operand_type(step).kind is Kind.INTEGER:
            return 1
        if step.op not in OPS:
            return {"input": 1, "gather": 12, "convert": 4, "product": 3 * len(step.args)}.get(step.op, 0)
        if self._uses_fast(number):
            return OPS[step.op].fast_cost
        cost = OPS[step.op].cost
        return cost * _WIDE_FUNCTION_COST if self._operand_type(step).size == 8 and cost > 1 else cost


def _numbered(name: str, types: list[str]) -> list[str]:
    return [*(f"  {kind} {name}{number};" for number, kind in enumerate(types)), *_choosers(name, len(types))]


def _choosers(name: str, count: int) -> list[str]:
    """A function that chooses a field by its Index. It must exist even where there is none to choose."""
    lines = [f"  TM_DEVICE auto {name}(Index<{i}>) const {{ return {name}{i}; }}" for i in range(count)]
    return lines or [f"  template <class Which> void {name}(Which) const;"]


def _loader(
    name: str, members: dict[str, str], signature: str, load: str, unloaded: dict[str, str] | None = None
) -> list[str]:
    fields = "".join(f" {kind} {member};" for member, kind in (members | (unloaded or {})).items())
    template = "template <class Read> " if "Read" in signature else ""
    loads = ", ".join(map(load.format, members))
    return [
        f"  struct {name} {{{fields} }};",
        f"  {template}TM_DEVICE {name} {signature} const {{ return {{{loads}}}; }}",
    ]


def _define(name: str, op: Op, body: str, is_call: bool) -> str:
    parameters = ["T x", "T y", "T z"][: op.arity]
    if op.rule is Rule.SELECT:
        parameters[0] = "bool x"
    statements = body if "return" in body else f"return {body};"
    result = "bool" if op.rule is Rule.COMPARE else "T"
    linkage = "TM_OUTLINED" if is_call else "TM_DEVICE"
    return f"template <class T> {linkage} {result} {name}({', '.join(parameters)}) {{\n  {statements}\n}}\n"


def _literal(text: str, dtype: DType) -> str:
    if dtype is BOOL:
        return str(text == "True").lower()
    if dtype.kind is Kind.INTEGER:
        return f"{dtype.cuda}({int(text) % 2**64}ull)"
    value = float(text)
    if math.isfinite(value):
        return f"{value!r}{'f' if dtype is FLOAT32 else ''}"
    return f"{dtype.cuda}(bit_cast<float>({struct.unpack('I', struct.pack('f', value))[0]:#x}u))"
