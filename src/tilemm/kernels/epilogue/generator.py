"""Generates the `Epilogue` struct of a kernel from a Formula. epilogue.cuh describes its members.

Only numbers and names of our own reach the text: nothing that a user has named does.
"""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from tilemm.fusion.formula import Step, steps_behind
from tilemm.ir.dtypes import BOOL, FLOAT32, DType, Kind
from tilemm.ir.ops import OPS, Rule
from tilemm.kernels.epilogue.description import PER_ELEMENT, Epilogue, Role


class _Function(NamedTuple):
    """One form of an op, as a template of its own."""

    name: str
    op: str
    body: str


def epilogue_source(epilogue: Epilogue) -> str:
    """The maths inside a main loop is a second struct of the same form: `inner::Epilogue`."""
    steps = epilogue.formula.steps
    functions = dict.fromkeys(_function(epilogue, number) for number, step in enumerate(steps) if step.op in OPS)
    lines = [
        *(_definition(epilogue, function) for function in functions),
        "struct Epilogue {",
        *_constants(epilogue),
        "",
        *(f"  {field}" for fields in epilogue.fields.values() for field in fields),
        *_choosers("result", len(epilogue.formula.outputs)),
        *_choosers("reduction", len(epilogue.reductions)),
        "",
        *_loaders(epilogue),
        *_row_finisher(epilogue),
        "",
        *_values_and_apply(epilogue),
        "};",
    ]
    own = "\n".join(lines) + "\n"
    if epilogue.inner:
        return f"namespace inner {{\n{epilogue_source(epilogue.inner)}}}  // namespace inner\n\n{own}"
    return own


# ---- The struct's members


def _constants(epilogue: Epilogue) -> list[str]:
    formula, roles = epilogue.formula, [spec.role for spec in epilogue.inputs]
    counts = {"products": epilogue.products, "results": len(formula.outputs), "reductions": len(epilogue.reductions)}
    traits = {
        "reduces_down": any(reducer.down and not reducer.across for reducer in epilogue.reductions),
        "mirrors": epilogue.mirrors > 0,
        "sieves": formula.sieves,
        "reduces_rows": bool(formula.row_reductions),
        "has_columns": Role.COLUMN in roles,
    }
    accumulator_type = formula.accumulator_types[0] if epilogue.products else FLOAT32
    return [
        f"  using Accumulator = {accumulator_type.cuda};",
        "  using Accumulators = Vector<Accumulator, 2>;",
        f"  static constexpr int {', '.join(f'{name} = {count}' for name, count in counts.items())};",
        f"  static constexpr int fetched = {roles.count(Role.FETCHED)}, fetched_bytes = {epilogue.fetched_bytes};",
        *(f"  static constexpr bool {name} = {str(value).lower()};" for name, value in traits.items()),
    ]


def _choosers(name: str, count: int) -> list[str]:
    """A function that chooses a field by its Index. It must exist even where there is none to choose."""
    lines = [f"  TM_DEVICE auto {name}(Index<{i}>) const {{ return {name}{i}; }}" for i in range(count)]
    return lines or [f"  template <class Which> void {name}(Which) const;"]


def _loaders(epilogue: Epilogue) -> list[str]:
    def members(*roles: Role) -> dict[str, str]:
        return {f"input{number}": spec.held for number, spec in enumerate(epilogue.inputs) if spec.role in roles}

    merged = {f"partials{i}": reducer.result_type.cuda for i, reducer in enumerate(epilogue.partials)}
    visits = "".join(f" visit({name});" for name in members(Role.FETCHED))
    of_row = {f"of_row{i}": reducer.result_type.cuda for i, reducer in enumerate(epilogue.row_reductions)}
    of_row |= {f"v{number}": _type_of(epilogue, number) for number in epilogue.whole_row_steps}
    return [
        *_loader("Row", members(Role.ROW), "load_row(Batch batch, u32 row)", "{}.load(batch, row, 0)", of_row),
        *_loader("Column", members(Role.COLUMN), "load_column(Batch batch, u32 at)", "{}.load(batch, 0, at)"),
        *_loader("Element", members(*PER_ELEMENT) | merged, "load_element(Read read)", "read({})"),
        f"  template <class Visit> TM_DEVICE void for_each_fetched(Visit visit) const {{{visits} }}",
    ]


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


def _row_finisher(epilogue: Epilogue) -> list[str]:
    """Left in `apply`, the steps that follow from a row's reductions would be done again for many of its elements."""
    if not (reducers := epilogue.row_reductions):
        return []
    visits = "".join(f" visit({r.cuda}{{}}, Index<{i}>{{}}, &Row::of_row{i});" for i, r in enumerate(reducers))
    needed = sorted(steps_behind(epilogue.formula.steps, epilogue.whole_row_steps))
    return [
        f"  template <class Visit> static TM_DEVICE void for_each_row_reduction(Visit visit) {{{visits} }}",
        "  TM_DEVICE void finish_row(Row& row) const {",
        *(_statement(epilogue, number, _expression(epilogue, number)) for number in needed),
        *(f"    row.v{number} = v{number};" for number in epilogue.whole_row_steps),
        "  }",
    ]


def _values_and_apply(epilogue: Epilogue) -> list[str]:
    formula = epilogue.formula
    stored = [output.step for output in formula.outputs]
    reduced = [step for step, _ in (*formula.reductions, *formula.row_reductions)]  # it never has both kinds

    def members(stem: str, numbers: list[int]) -> list[str]:
        fields = [f"    {_type_of(epilogue, number)} {stem}{i};" for i, number in enumerate(numbers)]
        return fields + [f"  {line}" for line in _choosers(stem, len(numbers))]

    def value(number: int) -> str:
        return f"row.v{number}" if number in epilogue.whole_row_steps else _expression(epilogue, number)

    return [
        "  struct Values {",
        *members("result", stored),
        *members("reduction", reduced),
        "  };",
        "",
        f"  {_linkage(epilogue.outlined)} "
        "Values apply(Accumulators products, Row row, Column column, Element element) const {",
        *(_statement(epilogue, number, value(number)) for number in range(len(formula.steps))),
        f"    return {{{', '.join(f'v{number}' for number in stored + reduced)}}};",
        "  }",
    ]


def _linkage(is_call: bool) -> str:
    return "TM_OUTLINED" if is_call else "TM_DEVICE"


# ---- Its steps


def _type_of(epilogue: Epilogue, number: int) -> str:
    return epilogue.formula.steps[number].dtype.compute.cuda


def _statement(epilogue: Epilogue, number: int, value: str) -> str:
    return f"    const {_type_of(epilogue, number)} v{number} = {value};"


def _expression(epilogue: Epilogue, number: int) -> str:
    step = epilogue.formula.steps[number]
    args = ", ".join(f"v{arg}" for arg in step.args)
    match step.op:
        case "product":
            return f"unscale(products.at[{step.detail}], {args})" if args else f"products.at[{step.detail}]"
        case "reduced":
            return f"element.partials{step.detail}"
        case "of_row":
            return f"row.of_row{step.detail}"
        case "input":
            return f"widen({_loaded(epilogue, step)})"
        case "gather":
            missing = _literal("nan" if step.dtype.kind is Kind.FLOAT else "0", step.dtype)
            return f"input{step.detail}.take({_loaded(epilogue, step)}, {args}, {missing})"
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
    return _contracted(epilogue, step) or f"{_function(epilogue, number).name}({args})"


def _loaded(epilogue: Epilogue, step: Step) -> str:
    role = epilogue.inputs[int(step.detail)].role
    return f"{(Role.ELEMENT if role in PER_ELEMENT else role).value}.input{step.detail}"


def _contracted(epilogue: Epilogue, step: Step) -> str | None:
    """`q - 2 * z` as one instruction. Doubling is exact, so the bits are those of two."""
    steps = epilogue.formula.steps
    if step.op not in ("add", "subtract") or step.dtype.kind is not Kind.FLOAT:
        return None
    signs = "", "-" if step.op == "subtract" else ""
    for side, other in ((1, 0), (0, 1)):
        term = steps[step.args[side]]
        if term.op == "multiply" and any(steps[arg].detail in ("2.0", "-2.0") for arg in term.args):
            return f"fma({signs[side]}v{term.args[0]}, v{term.args[1]}, {signs[other]}v{step.args[other]})"
    return None


def _literal(text: str, dtype: DType) -> str:
    if dtype is BOOL:
        return str(text == "True").lower()
    if dtype.kind is Kind.INTEGER:
        return f"{dtype.cuda}({int(text) % 2**64}ull)"
    value = float(text)
    if math.isfinite(value):
        return f"{value!r}{'f' if dtype is FLOAT32 else ''}"
    return f"{dtype.cuda}(bit_cast<float>({struct.unpack('I', struct.pack('f', value))[0]:#x}u))"


# ---- The functions that they call


def _function(epilogue: Epilogue, number: int) -> _Function:
    step = epilogue.formula.steps[number]
    op = OPS[step.op]
    if op.cuda_fast and epilogue.is_approximated(number):
        return _Function(f"op_{op.name}_fast", op.name, op.cuda_fast)
    if op.cuda_integer and epilogue.operand_type(step).kind is not Kind.FLOAT:
        return _Function(f"op_{op.name}_integer", op.name, op.cuda_integer)
    return _Function(f"op_{op.name}", op.name, op.cuda)


def _definition(epilogue: Epilogue, function: _Function) -> str:
    name, op, body = function.name, OPS[function.op], function.body
    parameters = ["T x", "T y", "T z"][: op.arity]
    if op.rule is Rule.SELECT:
        parameters[0] = "bool x"
    statements = body if "return" in body else f"return {body};"
    result = "bool" if op.rule is Rule.COMPARE else "T"
    linkage = _linkage(epilogue.outlines(op))
    return f"template <class T> {linkage} {result} {name}({', '.join(parameters)}) {{\n  {statements}\n}}\n"
