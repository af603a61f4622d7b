"""Turns the trace of one expert into that of all, each on its own group of the rows.

The expert has run on all the rows, with stand-ins for one expert's parameters. Its nodes are made again here. A value
that follows from the parameters alone gets an axis of experts. One that follows from the rows keeps its shape, and
where the two meet, a product becomes a grouped one, and other maths reads each row's own expert.
"""

from __future__ import annotations

import math
from typing import Any

from tilemm.errors import TraceError
from tilemm.ir import primitives
from tilemm.ir.builder import user_place
from tilemm.ir.graph import Node
from tilemm.ir.primitives import GroupedMatmul, Index, OneExpert, Take, Transpose
from tilemm.ir.subscripts import WHOLE
from tilemm.ir.values import ArrayValue
from tilemm.tracing.arranging import along

_NEED_ALL_THEIR_ARGUMENTS = primitives.CustomGradient | primitives.Upstream | primitives.Reduce  # for a derivative


def one_expert(param: Any) -> Any:
    if any(isinstance(param.scope.nodes[position].op, OneExpert) for position in _needed(param)):
        raise TraceError(
            f"{user_place()}: an expert cannot be a mixture itself. Stack all the inner experts along one axis, "
            "and give each token their ids and the products of its weights."
        )
    return param.sibling(OneExpert((0, *[WHOLE] * (param.ndim - 1))), param, name=param.label)


def for_all_experts(result: Any, rows: ArrayValue, sizes: Any, expert_of_row: Any) -> Any:
    if not isinstance(result, ArrayValue):
        raise TraceError(f"{user_place()}: an expert must return one array, and this returns {type(result).__name__}.")
    lifting = _Lifting(rows, sizes, expert_of_row)
    for position in _needed(result):
        lifting.remake(position)
    if result.ndim != 2 or lifting.row_axis.get(result.node) != 0:
        raise TraceError(
            f"{user_place()}: an expert must return a matrix with a row for each row that it gets, and computed from "
            f"those. For {rows.sizes} this returns {result.sizes}."
        )
    return lifting.of_rows[result.node]


def _followed(node: Node) -> tuple[int, ...]:
    return node.args if isinstance(node.op, _NEED_ALL_THEIR_ARGUMENTS) else node.reads


def _needed(result: ArrayValue) -> list[int]:
    found = {result.node}
    for position in reversed(range(result.node + 1)):
        if position in found:
            found.update(_followed(result.scope.nodes[position]))
    return sorted(found)


class _Lifting:
    def __init__(self, rows: ArrayValue, sizes: Any, expert_of_row: Any) -> None:
        self._scope, self._sizes, self._expert_of_row = rows.scope, sizes, expert_of_row
        self.of_rows: dict[int, Any] = {rows.node: rows}
        self.row_axis = {rows.node: 0}
        self._of_experts: dict[int, Any] = {}

    def remake(self, position: int) -> None:
        node = self._scope.nodes[position]
        if isinstance(node.op, OneExpert):
            self._of_experts[position] = self._scope.wrap(node.args[0])
        elif not self.of_rows.keys().isdisjoint(_followed(node)):
            self.row_axis[position] = self._row_axis_of(position, node)
            self.of_rows[position] = self._on_rows(node, self.row_axis[position])
        elif not self._of_experts.keys().isdisjoint(_followed(node)):
            self._of_experts[position] = self._on_experts(position, node)

    def _made(self, node: Node, op: Any, *args: Any) -> Any:
        return self._scope.wrap(self._scope.add(op, tuple(arg.node for arg in args), node.dtype, node.name))

    # ---- What follows from the rows

    def _row_axis_of(self, position: int, node: Node) -> int:
        """A node that mixes no rows is one that could be divided among devices along them."""
        shape, shapes = self._scope.shapes[position], [self._scope.shapes[arg] for arg in node.args]
        if isinstance(node.op, primitives.Reshape):
            old = self.row_axis[node.args[0]]
            before, rows = math.prod(shapes[0][:old]), shapes[0][old]
            axes = {next((i for i, n in enumerate(shape) if (math.prod(shape[:i]), n) == (before, rows)), -1)}
        else:
            maps = [{theirs: own for own, theirs in one.items()} for one in node.op.axis_maps(shape, *shapes)]
            pairs = list(zip(node.args, maps, strict=True))
            if isinstance(node.op, primitives.CustomGradient):  # its values are its first argument's
                pairs = pairs[:1]
            axes = {of_arg.get(self.row_axis[arg], -1) for arg, of_arg in pairs if arg in self.row_axis}
        if len(axes) != 1 or min(axes) < 0:
            raise TraceError(
                f"{node.place}: this expert mixes its rows, in {node.op}. Each row is a token, and the others that an "
                "expert gets are not defined. Work along the other axes, and do the rest outside the mixture."
            )
        return axes.pop()

    def _on_rows(self, node: Node, row_axis: int) -> Any:
        args = [self.of_rows.get(arg, self._scope.wrap(arg)) for arg in node.args]
        params = [number for number, arg in enumerate(node.args) if arg in self._of_experts and arg in _followed(node)]
        if params and isinstance(node.op, primitives.Matmul):
            return self._grouped(node, args[1 - params[0]], params[0])
        if params and not isinstance(node.op, primitives.Elementwise):
            raise _unsupported(node)
        for number in params:
            args[number] = self._of_each_row(node, self._of_experts[node.args[number]], row_axis)
        return self._made(node, node.op, *args)

    def _grouped(self, node: Node, rows: Any, side: int) -> Any:
        """The parameter is operand number `side`."""
        matrices, is_on_the_left = self._of_experts[node.args[side]], side == 0
        if rows.ndim != 2 or matrices.ndim > 3:
            raise _unsupported(node)
        is_vector, op = matrices.ndim == 2, GroupedMatmul(node.op.precision)  # type: ignore[attr-defined]
        if is_vector:
            matrices = matrices[..., None]
        elif is_on_the_left:
            matrices = matrices.mT
        product = self._made(node, op, rows.T if is_on_the_left else rows, matrices, self._sizes)
        if is_vector:
            return product[:, 0]
        return product.T if is_on_the_left else product

    def _of_each_row(self, node: Node, param: Any, row_axis: int) -> Any:
        param = _with_rank(param, node.ndim)
        if param.shape[1 + row_axis] != 1:
            raise _unsupported(node)
        param = along(param, 1 + row_axis, 0)
        index = self._expert_of_row[(..., *[None] * (param.ndim - 1))]
        # Rows with no expert must stay finite, since their zero gradients still meet them.
        taken = param.ops.where(index < param.shape[0], param.sibling(Take(0), param, index), False)
        return taken.derived(Transpose((*range(1, row_axis + 1), 0, *range(row_axis + 1, node.ndim))))

    # ---- What follows from the parameters alone

    def _on_experts(self, position: int, node: Node) -> Any:
        op, scope, count = node.op, self._scope, self._sizes.shape[0]
        lifted = {arg: self._of_experts[arg] for arg in _followed(node) if arg in self._of_experts}
        args = [lifted.get(arg, scope.wrap(arg)) for arg in node.args]
        if isinstance(op, Transpose):
            return self._made(node, Transpose((0, *(axis + 1 for axis in op.axes))), args[0])
        if isinstance(op, Index):
            return self._made(node, Index((WHOLE, *op.subscripts)), args[0])
        if isinstance(op, primitives.Reshape):
            return args[0].reshaped((count, *scope.wrap(position).shape))
        if isinstance(op, primitives.Reduce):
            return args[0].reduced(op.kind, tuple(axis + 1 for axis in op.axes), *args[1:])
        if isinstance(op, primitives.Assemble) and lifted.keys() >= set(node.reads):
            whole = scope.zeros((count, *scope.wrap(position).shape), node.dtype)
            return self._made(
                node, primitives.Assemble(tuple((WHOLE, *place) for place in op.places)), whole, *args[1:]
            )
        of_matrices = isinstance(op, primitives.Matmul) and all(scope.nodes[arg].ndim > 1 for arg in node.args)
        if not (of_matrices or isinstance(op, primitives.Elementwise)):
            raise _unsupported(node)
        aligned = (_with_rank(x, node.ndim) if arg in lifted else x for arg, x in zip(node.args, args, strict=True))
        return self._made(node, op, *aligned)


def _with_rank(param: Any, ndim: int) -> Any:
    """After its axis of experts."""
    return param[(slice(None), *[None] * (ndim + 1 - param.ndim))] if param.ndim <= ndim else param


def _unsupported(node: Node) -> TraceError:
    return TraceError(
        f"{node.place}: an expert cannot use a parameter in this {node.op}. It can multiply its rows, as a matrix, "
        "by a matrix or a vector, and broadcast a parameter over them. Prepare the stacked parameter outside it."
    )
