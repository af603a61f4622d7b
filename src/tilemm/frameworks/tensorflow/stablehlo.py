"""Writes the StableHLO module that holds one custom call, as TensorFlow's XlaCallModule takes it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from tilemm.frameworks.tensorflow.sizes import Broadcast, Expression, Operation, PartialShape, Sizes, Unknown
from tilemm.frameworks.xla.custom_call import ATTRIBUTE, PORTABLE_TARGET, CustomCall
from tilemm.ir.dtypes import DType, Kind
from tilemm.ir.primitives import Array

_FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
_ARITHMETIC = {operator.add: "add", operator.sub: "subtract", operator.mul: "multiply"}
_SIZE = "tensor<i64>"
_NOT_EQUAL = (
    "tilemm derived this gradient for two sizes that are equal, and they are {0} and {1}. "
    "If one is a 1 that broadcasts, state it in the tensor's static shape."
)


def module_text(call: CustomCall, shapes: Sequence[PartialShape], sizes: Sizes) -> str:
    """XLA folds all that it computes from sizes, and checks their equalities, once it knows the shapes."""
    program, (results, equalities) = call.program, sizes
    operand_types = [_type(node.dtype, shape) for node, shape in zip(program.inputs(Array), shapes, strict=True)]
    result_types = [_type(program.nodes[r].dtype, shape) for r, shape in zip(program.results, results, strict=True)]
    body = _Body(operand_types)
    for equality in equalities:
        body.assert_equal(*equality)

    operands = {f"%array{number}": kind for number, kind in enumerate(operand_types)}
    parameters = ", ".join(f"{name}: {kind}" for name, kind in operands.items())
    ranks, text = [len(shape) for shape in shapes], call.text.replace("\\", "\\5C").replace('"', "\\22")
    attributes = ["api_version = 4 : i32", f'backend_config = {{{ATTRIBUTE} = "{text}"}}']
    if any(not isinstance(size, int) for shape in results for size in shape):
        places = list(range(len(operands), len(operands) + len(results)))
        attributes.append(f"indices_of_shape_operands = dense<{places}> : tensor<{len(places)}xi64>")
        operands |= {body.shape(shape): f"tensor<{len(shape)}xi64>" for shape in results}
        ranks += [1] * len(results)
    attributes += [f"operand_layouts = {_row_major(ranks)}", f"result_layouts = {_row_major(list(map(len, results)))}"]

    is_dynamic = "true" if any(None in shape for shape in shapes) else "false"
    returned, types = ", ".join(f"%result{number}" for number in range(len(results))), ", ".join(result_types)
    return "\n".join(
        [
            f"module attributes {{jax.uses_shape_polymorphism = {is_dynamic}}} {{",
            f"func.func @main(%platform: tensor<i32>, {parameters}) -> ({types}) {{",
            *body.lines,
            f"{returned} = stablehlo.custom_call @{PORTABLE_TARGET}({', '.join(operands)}) {{{', '.join(attributes)}}}"
            f" : ({', '.join(operands.values())}) -> ({types})",
            f"return {returned} : {types}",
            "}}",
        ]
    )


def _type(dtype: DType, shape: Sequence[object]) -> str:
    if dtype.kind is Kind.COMPLEX:
        element = f"complex<{_FLOATS[dtype.real.name]}>"
    elif dtype.kind is Kind.FLOAT:
        element = _FLOATS[dtype.name]
    else:
        element = "i1" if dtype.kind is Kind.BOOL else dtype.name.replace("int", "i")
    return "tensor<" + "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape) + f"{element}>"


def _row_major(ranks: Sequence[int]) -> str:
    layouts = (f"dense<{list(reversed(range(rank))) or ''}> : tensor<{rank}xindex>" for rank in ranks)
    return f"[{', '.join(layouts)}]"


class _Body:
    """The instructions that compute sizes. Each method gives the name of its value."""

    def __init__(self, operand_types: Sequence[str]) -> None:
        self.lines: list[str] = []
        self._operand_types = operand_types

    def _add(self, instruction: str) -> str:
        name = f"%{len(self.lines)}"
        self.lines.append(f"{name} = stablehlo.{instruction}")
        return name

    def size(self, size: Expression) -> str:
        if isinstance(size, Operation):
            return self._operation(size.function, self.size(size.left), self.size(size.right))
        if isinstance(size, Broadcast):
            found = one = self.size(1)
            for part in map(self.size, size.sizes):
                found = self._add(f"select {self._equal(found, one)}, {part}, {found} : tensor<i1>, {_SIZE}")
            return found
        if isinstance(size, Unknown):
            kind = self._operand_types[size.array]
            read = self._add(f"get_dimension_size %array{size.array}, dim = {size.axis} : ({kind}) -> tensor<i32>")
            return self._add(f"convert {read} : (tensor<i32>) -> {_SIZE}")
        return self._add(f"constant dense<{size}> : {_SIZE}")

    def _operation(self, function: Callable[[int, int], int], left: str, right: str) -> str:
        """Python's division rounds down, on which `-(-n // 4)` relies. StableHLO's rounds towards zero."""

        def binary(name: str, first: str, second: str) -> str:
            return self._add(f"{name} {first}, {second} : {_SIZE}")

        if function in _ARITHMETIC:
            return binary(_ARITHMETIC[function], left, right)
        modulus = binary("remainder", binary("add", binary("remainder", left, right), right), right)
        return modulus if function is operator.mod else binary("divide", binary("subtract", left, modulus), right)

    def shape(self, sizes: Sequence[Expression]) -> str:
        if not sizes:
            return self._add("constant dense<> : tensor<0xi64>")
        parts = [self._add(f"reshape {self.size(size)} : ({_SIZE}) -> tensor<1xi64>") for size in sizes]
        types = ", ".join(["tensor<1xi64>"] * len(parts))
        return self._add(f"concatenate {', '.join(parts)}, dim = 0 : ({types}) -> tensor<{len(parts)}xi64>")

    def _equal(self, left: str, right: str) -> str:
        return self._add(f"compare EQ, {left}, {right} : ({_SIZE}, {_SIZE}) -> tensor<i1>")

    def assert_equal(self, left: Expression, right: Expression) -> None:
        sizes = self.size(left), self.size(right)
        operands = ", ".join((self._equal(*sizes), *sizes))
        attributes = f'api_version = 2 : i32, error_message = "{_NOT_EQUAL}", has_side_effect = true'
        signature = f"(tensor<i1>, {_SIZE}, {_SIZE}) -> ()"
        self.lines.append(f"stablehlo.custom_call @shape_assertion({operands}) {{{attributes}}} : {signature}")
