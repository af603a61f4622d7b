"""Moves column slices from a product's result to its operand, ahead of differentiation.

`(x @ w)[:, :n]` becomes `x @ w[:, :n]`. So the halves of a gated unit are products of their own, which the forward
kernel can save and the backward pass can write straight into the halves of the weight's gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilemm.program.builder import Builder
from tilemm.program.graph import Node
from tilemm.program.ops import OPS

WHOLE = (None, None, None)
Columns = tuple[Any, ...]  # (start, stop, step)


def push_slices(builder: Builder, results: Sequence[int]) -> list[int]:
    """Adds the rewritten nodes to the builder, and returns the new results."""
    nodes, shapes = list(builder.nodes), builder.shapes
    wanted: dict[int, dict[Columns, None]] = {result: {WHOLE: None} for result in results}

    def arguments(position: int, columns: Columns) -> list[tuple[int, Columns]]:
        node = nodes[position]
        if _takes_columns(node):
            return [(node.args[0], node.detail[-1])]
        if node.op == "matmul":
            return [(node.args[0], WHOLE), (node.args[1], columns)]
        return [(arg, columns if shapes[arg][-1:] == shapes[position][-1:] else WHOLE) for arg in node.args]

    def passes_on(position: int) -> bool:
        node = nodes[position]
        pointwise = node.op in OPS or node.op in ("astype", "detach")
        return WHOLE not in wanted[position] and (pointwise or (node.op == "matmul" and nodes[node.args[1]].ndim > 1))

    def keeps(position: int, arg: int) -> bool:
        """Numbers, and nodes that only lend their shape, stay as they are."""
        return nodes[arg].dtype.is_number or (arg not in nodes[position].reads and nodes[position].op != "reduce")

    for position in reversed(range(len(nodes))):
        if position in wanted:
            for columns in wanted[position] if passes_on(position) else [WHOLE]:
                for arg, arg_columns in arguments(position, columns):
                    if not keeps(position, arg):
                        wanted.setdefault(arg, {})[arg_columns] = None

    made: dict[tuple[int, Columns], int] = {}

    def remade(position: int, columns: Columns) -> int:
        node = nodes[position]
        args = tuple(arg if keeps(position, arg) else made[arg, part] for arg, part in arguments(position, columns))
        return args[0] if _takes_columns(node) else builder.add(node.op, args, node.dtype, node.detail, node.name)

    for position in sorted(wanted):
        node = nodes[position]
        for columns in wanted[position]:
            if columns == WHOLE or passes_on(position):
                made[position, columns] = remade(position, columns)
            else:
                subscripts = (*[WHOLE] * (node.ndim - 1), columns)
                made[position, columns] = builder.add("index", (remade(position, WHOLE),), node.dtype, subscripts)
    return [made[result, WHOLE] for result in results]


def _takes_columns(node: Node) -> bool:
    if node.op != "index" or not node.detail:
        return False
    return isinstance(node.detail[-1], tuple) and set(node.detail[:-1]) <= {WHOLE}
