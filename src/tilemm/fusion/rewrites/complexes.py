"""A program with complex values as one of real values, which is all that the cut and the kernels know.

A complex array or result becomes a real one with one more axis, of size 2, over the same memory. Gradients are derived
before this, so a backward pass is rewritten like any other program.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilemm.errors import DTypeError
from tilemm.fusion.rewrites.complex_products import Wish, complex_product
from tilemm.fusion.rewrites.complex_values import Complex, doubled, signed, spread, stored
from tilemm.ir import primitives
from tilemm.ir.dtypes import BOOL, COMPLEX128, PLAIN_TYPES, DType, Kind
from tilemm.ir.graph import Guard, Node, Program, sources
from tilemm.ir.host_numbers import Numbers
from tilemm.ir.ops import OPS
from tilemm.ir.ops.on_parts import FORMULAS, Parts, whole_power
from tilemm.ir.primitives import Array, Broadcast, Literal, Pointwise, Transpose
from tilemm.ir.shapes import Shape, infer_shapes
from tilemm.ir.values import NumberValue, Scope, Value

_LARGEST_WHOLE_POWER = 100  # as in NumPy
# Each treats both parts alike. The others of its arguments are real, and must not vary within a pair.
_LINEAR_IN = {"add": (0, 1), "subtract": (0, 1), "negative": (0,), "divide": (0,), "where": (1, 2)}
_ON_EACH_PART = (
    *(primitives.Assemble, primitives.Take, primitives.Scatter, primitives.Zeros, primitives.Upstream),
    *(primitives.Dispatch, primitives.Combine),
)


class Strided(NamedTuple):
    """How one of a call's arrays or results lies in memory."""

    shape: Shape
    strides: tuple[int, ...]
    conjugated: bool


def has_complex_values(program: Program) -> bool:
    return any(node.dtype.kind is Kind.COMPLEX for node in program.nodes)


def in_real_arithmetic(
    program: Program, arrays: Sequence[Strided], outs: Sequence[Strided], batch_invariant: bool
) -> Program:
    """For these layouts alone. Under `batch_invariant` the order of summing does not depend on the sizes."""
    wishes: dict[int, Wish] = defaultdict(lambda: Wish.INTERLEAVED_ROWS)
    while True:
        rewrite = _Rewrite(program, arrays, wishes, batch_invariant)
        found = rewrite.finish(outs)
        if not (unmet := rewrite.unmet_wishes(found)):
            return found
        wishes.update({position: Wish(wishes[position] + 1) for position in unmet})


class _Rewrite:
    def __init__(
        self, program: Program, arrays: Sequence[Strided], wishes: Mapping[int, Wish], batch_invariant: bool
    ) -> None:
        self._program, self._wishes, self._batch_invariant = program, wishes, batch_invariant
        self._shapes = infer_shapes(program, [array.shape for array in arrays])
        self._fixed = Numbers.of(program, self._shapes).fixed
        self._scope = Scope()
        self._arrays = [self._array(node, array) for node, array in zip(program.inputs(Array), arrays, strict=True)]
        self._values: list[Any] = []  # for each of the program's nodes, a Complex or a real value
        for position, node in enumerate(program.nodes):
            self._values.append(self._rewritten(position, node))

    def finish(self, outs: Sequence[Strided]) -> Program:
        results = [
            self._result(self._values[result], outs[number] if number < len(outs) else None).node
            for number, result in enumerate(self._program.results)
        ]
        guards = (Guard(self._values[guard.node].node, guard.value) for guard in self._program.guards)
        return Program(tuple(self._scope.nodes), tuple(results), tuple(guards))

    def unmet_wishes(self, found: Program) -> list[int]:
        """The products whose parts are read although they were to be interleaved, which could compute them twice."""
        live, nodes = sources(found.nodes, found.results), self._program.nodes
        return [
            position
            for position, value in enumerate(self._values)
            if isinstance(nodes[position].op, primitives.Product) and isinstance(value, Complex)
            if value.interleaved is not None and not live.isdisjoint(map(self._product_beneath, value.parts[:2]))
        ]

    def _product_beneath(self, value: Any) -> int:
        position: int = value.node
        while not self._scope.nodes[position].op.sums:
            position = self._scope.nodes[position].args[0]
        return position

    # ---- The call's arrays and results

    def _array(self, node: Node, array: Strided) -> Any:
        scope, is_complex = self._scope, node.dtype.kind is Kind.COMPLEX
        value = scope.wrap(scope.array(node.name, node.dtype.real, (*array.shape, 2) if is_complex else array.shape))
        if not is_complex:
            return value
        found = Complex.of(Parts(value[..., 0], value[..., 1]))
        if (axis := _dense_axis(array)) is not None:
            order = (*range(axis + 1), node.ndim, *range(axis + 1, node.ndim))
            found = Complex(found.parts, axis, value.derived(Transpose(order)).reshaped(doubled(array.shape, axis)))
        return found.conjugate() if array.conjugated else found

    def _result(self, value: Any, out: Strided | None) -> Any:
        if not isinstance(value, Complex):
            return value
        value = value.conjugate() if out and out.conjugated else value
        is_dense = out is None or _dense_axis(out) == value.ndim - 1
        if is_dense and value.is_interleaved_along(-1):
            return signed(value.interleaved, 1, -1 if value.is_conjugated else 1).reshaped((*value.sizes, 2))
        real, imag = value.together()
        return stored((*value.sizes, 2), {((0, 1, None),): real[..., None], ((1, 2, None),): imag[..., None]})

    # ---- Nodes

    def _rewritten(self, position: int, node: Node) -> Any:
        op, args, shape = node.op, [self._values[arg] for arg in node.args], self._shapes[position]
        if isinstance(op, Array):
            return self._arrays[op.number]
        if node.dtype.is_number:
            return self._number(position, node, args)
        if Kind.COMPLEX not in (node.dtype.kind, *(self._program.nodes[arg].dtype.kind for arg in node.reads)):
            return self._remade(node, args, node.dtype)
        if isinstance(op, Pointwise):
            return self._pointwise(node, args, shape)
        if isinstance(op, primitives.Convert | Broadcast):
            return self._converted(args[0], node.dtype, shape)
        if isinstance(op, primitives.Detach | primitives.CustomGradient):
            return args[0]
        if isinstance(op, _ON_EACH_PART):
            return self._on_each_part(node, args)
        x = self._as_complex(args[0], node.dtype)
        if isinstance(op, Transpose):
            return x.transposed(op)
        if isinstance(op, primitives.Index):
            return x.indexed(op)
        if isinstance(op, primitives.Reshape):
            return x.reshaped(shape)
        if isinstance(op, primitives.Reduce) and op.kind == "sum":
            return _summed(x, op.axes)
        if isinstance(op, primitives.Matmul | primitives.Gram):
            y = self._as_complex(args[1], node.dtype)
            return complex_product(op, x, y, self._wishes[position], self._batch_invariant)
        if isinstance(op, primitives.GroupedMatmul | primitives.GroupedGram):
            return self._in_groups(node, x, self._as_complex(args[1], node.dtype), args[2])
        raise DTypeError(f"{node.place}: {op} does not take complex values. Apply it to their .real and .imag.")

    def _remade(self, node: Node, args: Sequence[Any], dtype: DType) -> Any:
        """A complex argument lends only its shape."""
        nodes = tuple((arg.parts.real if isinstance(arg, Complex) else arg).node for arg in args)
        return self._scope.wrap(self._scope.add(node.op, nodes, dtype, node.name))

    def _number(self, position: int, node: Node, args: Sequence[Any]) -> Any:
        """It stays on the host, complex or not. No rewrite looks at the value of one that a call supplies."""
        made = self._remade(node, args, node.dtype).node
        self._scope.values[made] = self._fixed.get(position, PLAIN_TYPES[node.dtype.kind](1))
        return self._scope.wrap(made)

    def _as_complex(self, value: Any, dtype: DType) -> Complex:
        """With parts of the type that goes with this one."""
        scope, part_type = self._scope, dtype.complex.real
        if isinstance(value, Complex):
            real, imag, is_real = value.parts
            parts = Parts(real.converted(part_type), imag.converted(part_type), is_real)
            return value._replace(
                parts=parts, interleaved=None if value.interleaved is None else value.interleaved.converted(part_type)
            )
        if not isinstance(value, NumberValue):
            return Complex.from_real(
                value.retyped(part_type) if value.type_.compute is part_type else value.converted(part_type)
            )
        # As arrays, so that no formula runs on the host, where a division by zero raises.
        zeros = scope.zeros((), part_type)
        if value.type_.kind is not Kind.COMPLEX:
            return Complex.from_real(zeros.sibling(Broadcast(), value, zeros))
        real, imag = (
            zeros.sibling(Broadcast(), part, zeros) for part in (value.ops.real(value), value.ops.imag(value))
        )
        return Complex.of(Parts(real, imag))

    def _converted(self, value: Any, dtype: DType, shape: Shape) -> Any:
        if dtype.kind is not Kind.COMPLEX:
            real, imag, _ = (value if isinstance(value, Complex) else self._as_complex(value, COMPLEX128)).parts
            return spread((real != 0) | (imag != 0) if dtype is BOOL else real.converted(dtype), shape)
        x = self._as_complex(value, dtype)
        if x.sizes == shape:
            return x
        return Complex.of(Parts(spread(x.parts.real, shape), spread(x.parts.imag, shape), x.parts.is_real))

    def _on_each_part(self, node: Node, args: Sequence[Any]) -> Complex:
        """The values that it moves are its first argument, or all that an Assemble reads."""
        moved = range(1, len(args)) if isinstance(node.op, primitives.Assemble) else range(len(node.reads[:1]))
        pairs = [
            self._as_complex(arg, node.dtype).together() if number in moved else (arg, arg)
            for number, arg in enumerate(args)
        ]
        real, imag = (self._remade(node, [pair[part] for pair in pairs], node.dtype.real) for part in (0, 1))
        return Complex.of(Parts(real, imag))

    def _in_groups(self, node: Node, x: Complex, y: Complex, sizes: Any) -> Complex:
        """Four real grouped products, or two if an operand is real."""
        (a, b), (c, d) = x.together(), y.together()

        def product(left: Any, right: Any) -> Any:
            return self._remade(node, [left, right, sizes], node.dtype.real)

        if x.parts.is_real or y.parts.is_real:
            return Complex.of(Parts(product(a, c), product(a, d) if x.parts.is_real else product(b, c)))
        return Complex.of(Parts(product(a, c) - product(b, d), product(a, d) + product(b, c)))

    def _pointwise(self, node: Node, args: Sequence[Any], shape: Shape) -> Any:
        name, nodes = str(node.op), self._program.nodes
        types, _ = OPS[name].types([(nodes[arg].dtype, nodes[arg].ndim) for arg in node.args])
        operands = [
            self._condition(x) if t is BOOL else self._as_complex(x, t) for x, t in zip(args, types, strict=True)
        ]
        if name == "conj":
            return operands[0].conjugate()
        given = [x.parts if isinstance(x, Complex) else x for x in operands]
        exponent = self._whole_exponent(node) if name == "power" else 0
        result = whole_power(Value.ops, given[0], exponent) if exponent else FORMULAS[name](Value.ops, *given)
        if not isinstance(result, Parts):
            return spread(result, shape)
        return _pointwise_result(name, operands, Parts(spread(result.real, shape), spread(result.imag, shape)))

    def _condition(self, value: Any) -> Any:
        return self._converted(value, BOOL, value.sizes) if isinstance(value, Complex) else value

    def _whole_exponent(self, power: Node) -> int:
        """0 unless it is a small whole number that the function spells out or derives from such numbers."""
        behind = (self._program.nodes[position].op for position in sources(self._program.nodes, power.args[1:]))
        if not all(isinstance(op, Pointwise | Literal) for op in behind):
            return 0
        exponent = complex(self._fixed[power.args[1]])
        is_whole = abs(exponent) <= _LARGEST_WHOLE_POWER and exponent == int(exponent.real)
        return int(exponent.real) if is_whole else 0


def _dense_axis(array: Strided) -> int | None:
    axes = [axis for axis, size in enumerate(array.shape) if size > 1 and array.strides[axis] == 1]
    if axes:
        return axes[-1]
    return len(array.shape) - 1 if array.shape[-1:] == (1,) else None


def _summed(x: Complex, axes: tuple[int, ...]) -> Complex:
    found = Complex.of(Parts(*(part.reduced("sum", axes) for part in x.together())))
    if x.interleaved is None or x.axis in axes:
        return found
    return x._replace(parts=found.parts, interleaved=x.interleaved.reduced("sum", axes))


def _pointwise_result(name: str, operands: Sequence[Any], parts: Parts) -> Complex:
    """It lies as its first whole operand does, and stays interleaved if the op treats both parts alike."""
    shape = parts.real.sizes
    whole = [x for x in operands if isinstance(x, Complex) and x.sizes == shape and not x.parts.is_real]
    if not (whole and shape):
        return Complex.of(parts)
    model = whole[0]
    from_end = model.axis - len(shape)
    linear = (int(operands[0].parts.is_real),) if name == "multiply" else _LINEAR_IN.get(name, ())

    def form(number: int, x: Any) -> Any:
        """What stands for it beside the interleaved operands, if anything can."""
        if number in linear:
            is_alike = x.sizes[from_end:][:1] == shape[from_end:][:1] and x.is_conjugated == model.is_conjugated
            return x.interleaved if x.ndim >= -from_end and is_alike and x.is_interleaved_along(from_end) else None
        if isinstance(x, Complex) and not x.parts.is_real:
            return None
        real = x.parts.real if isinstance(x, Complex) else x
        sizes = getattr(real, "sizes", ())
        return real if len(sizes) < -from_end or sizes[from_end] == 1 else None

    forms = [form(number, x) for number, x in enumerate(operands)]
    if not linear or any(one is None for one in forms):
        return Complex(parts, model.axis)
    return Complex(parts, model.axis, getattr(Value.ops, name)(*forms), model.is_conjugated)
