"""Generates the `Epilogue` struct of a kernel from a Formula. cuda/epilogue.cuh describes its members.

Only numbers and names of our own reach the text: nothing that a user has named does.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from tilemm.program.dtypes import BOOL, FLOAT32, DType, Kind
from tilemm.program.formula import Formula, Step
from tilemm.program.ops import OPS, Op, Rule

# Kernels repeat `apply` for each of a thread's sums. Beyond this cost it becomes a call, to bound compile time.
_INLINE_COST = 72


class Role(Enum):
    """How an input varies over a tile."""

    ROW = "row"  # one value a row, or one for the whole tile
    COLUMN = "column"
    ELEMENT = "element"
    FETCHED = "fetched"  # one an element, and brought into shared memory ahead of its use


@dataclass(frozen=True)
class Input:
    dtype: DType
    role: Role
    is_position: bool = False


@dataclass(frozen=True)
class Epilogue:
    """Its fields are, in order: the result, the inputs, and the scalars."""

    formula: Formula
    inputs: tuple[Input, ...] = ()
    store_width: int = 1

    @property
    def fast(self) -> bool:
        """Whether the result is short enough to hide the error of the approximate instructions."""
        return self.formula.result.is_short_float

    @cached_property
    def cost(self) -> int:
        """Roughly the instructions for one element."""
        return sum(map(self._cost_of, self.formula.steps))

    @property
    def outlined(self) -> bool:
        return self.cost > _INLINE_COST

    @property
    def fetched_bytes(self) -> int:
        return sum(spec.dtype.size for spec in self.inputs if spec.role is Role.FETCHED)

    def registers(self, *roles: Role) -> int:
        """The registers that hold one value of each input in these roles."""
        return sum(-(-spec.dtype.size // 4) for spec in self.inputs if spec.role in roles)

    @property
    def scalars(self) -> list[DType]:
        return [step.dtype for step in self.formula.steps if step.op == "scalar"]

    def cuda(self) -> str:
        formula = self.formula
        used = dict.fromkeys(self._function(step) for step in formula.steps if step.op in OPS)
        rows, columns = self._numbers(Role.ROW), self._numbers(Role.COLUMN)
        elements = self._numbers(Role.ELEMENT, Role.FETCHED)
        lines = [
            *(_define(name, OPS[op], body) for name, op, body in used),
            "struct Epilogue {",
            f"  using Sum = {(formula.sum_type or FLOAT32).cuda};",
            f"  using Result = {formula.result.cuda};",
            f"  static constexpr int store_width = {self.store_width}, fetched_bytes = {self.fetched_bytes};",
            f"  static constexpr bool has_columns = {str(bool(columns)).lower()};",
            "",
            "  Matrix<Result> result;",
            *(f"  {self._field_type(number)} input{number};" for number in range(len(self.inputs))),
            *(f"  Scalar<{dtype.cuda}> scalar{number};" for number, dtype in enumerate(self.scalars)),
            "",
            *self._loader("Row", rows, "load_row(Batch batch, u32 row)", "{}.load(batch, row, 0)"),
            *self._loader("Column", columns, "load_column(Batch batch, u32 column)", "{}.load(batch, 0, column)"),
            *self._loader("Element", elements, "load_element(Read read)", "read({})", "template <class Read> "),
            "  template <class Visit> TM_DEVICE void for_each_fetched(Visit visit) const {"
            + "".join(f" visit(input{number});" for number in self._numbers(Role.FETCHED))
            + " }",
            "",
            f"  {'TM_OUTLINED' if self.outlined else 'TM_DEVICE'} {formula.steps[formula.value].dtype.compute.cuda} "
            "apply(Sum product, Row row, Column column, Element element) const {",
            *(f"    const {s.dtype.compute.cuda} v{i} = {self._expression(s)};" for i, s in enumerate(formula.steps)),
            f"    return v{formula.value};",
            "  }",
            "};",
        ]
        return "\n".join(lines) + "\n"

    def _numbers(self, *roles: Role) -> list[int]:
        return [number for number, spec in enumerate(self.inputs) if spec.role in roles]

    def _field_type(self, number: int) -> str:
        spec = self.inputs[number]
        if spec.role is Role.FETCHED:
            before = sum(other.dtype.size for other in self.inputs[:number] if other.role is Role.FETCHED)
            return f"Fetched<{spec.dtype.cuda}, {before}>"
        return "Position" if spec.is_position else f"Matrix<{spec.dtype.cuda}>"

    def _loader(self, name: str, numbers: list[int], signature: str, load: str, template: str = "") -> list[str]:
        members = "".join(f" {self.inputs[number].dtype.cuda} input{number};" for number in numbers)
        loads = ", ".join(load.format(f"input{number}") for number in numbers)
        return [f"  struct {name} {{{members} }};", f"  {template}TM_DEVICE {name} {signature} const {{ return {{{loads}}}; }}"]

    def _expression(self, step: Step) -> str:
        args = ", ".join(f"v{arg}" for arg in step.args)
        match step.op:
            case "product":
                return "product"
            case "input":
                role = self.inputs[int(step.detail)].role
                return f"widen({(Role.ELEMENT if role is Role.FETCHED else role).value}.input{step.detail})"
            case "scalar":
                return f"scalar{step.detail}.value"
            case "literal":
                return _literal(str(step.detail), step.dtype)
            case "convert":
                return f"widen(convert<{step.dtype.cuda}>({args}))"
        return f"{self._function(step)[0]}({args})"

    def _operand_type(self, step: Step) -> DType:
        return self.formula.steps[step.args[-1]].dtype.compute

    def _uses_fast(self, step: Step) -> bool:
        return self.fast and self._operand_type(step) is FLOAT32 and OPS[step.op].cuda_fast is not None

    def _function(self, step: Step) -> tuple[str, str, str]:
        """The name, op and body of the function that does this step."""
        op = OPS[step.op]
        if op.cuda_fast and self._uses_fast(step):
            return f"op_{op.name}_fast", op.name, op.cuda_fast
        if op.cuda_integer and self._operand_type(step).kind is not Kind.FLOAT:
            return f"op_{op.name}_integer", op.name, op.cuda_integer
        return f"op_{op.name}", op.name, op.cuda

    def _cost_of(self, step: Step) -> int:
        if step.op not in OPS:
            return {"input": 1, "convert": 4}.get(step.op, 0)
        if self._uses_fast(step):
            return OPS[step.op].fast_cost
        return OPS[step.op].cost * (3 if self._operand_type(step).size == 8 else 1)


def _define(name: str, op: Op, body: str) -> str:
    parameters = ["T x", "T y", "T z"][: op.arity]
    if op.rule is Rule.SELECT:
        parameters[0] = "bool x"
    statements = body if "return" in body else f"return {body};"
    result = "bool" if op.rule is Rule.COMPARE else "T"
    return f"template <class T> TM_DEVICE {result} {name}({', '.join(parameters)}) {{\n  {statements}\n}}\n"


def _literal(text: str, dtype: DType) -> str:
    if dtype is BOOL:
        return str(text == "True").lower()
    if dtype.kind is Kind.INTEGER:
        return f"{dtype.cuda}({int(text) % 2**64}ull)"
    value = float(text)
    if math.isfinite(value):
        return f"{value!r}{'f' if dtype is FLOAT32 else ''}"
    return f"{dtype.cuda}(bit_cast<float>({struct.unpack('I', struct.pack('f', value))[0]:#x}u))"
