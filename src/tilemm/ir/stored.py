"""A Program as versioned JSON. What is read may be damaged, so every node is checked before anything relies on it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from tilemm.errors import TraceError
from tilemm.ir.dtypes import ARRAY_TYPES, INT32, INT64, NUMBER_TYPES, product_type
from tilemm.ir.graph import (
    AGAIN,
    PRECISIONS,
    STREAMED,
    STRUCTURAL_OPS,
    Guard,
    Node,
    Program,
    literal_value,
)
from tilemm.ir.ops import OPS
from tilemm.ir.reductions import REDUCTIONS

FORMAT_VERSION = 1
_MAX_AXES = 64  # as in NumPy
_TYPES = ARRAY_TYPES | {dtype.name: dtype for dtype in NUMBER_TYPES.values()}


def to_json(program: Program) -> str:
    nodes = [[n.op, n.args, n.dtype.name, n.ndim, n.detail] for n in program.nodes]
    guards = [[guard.node, guard.value] for guard in program.guards]
    return json.dumps({"version": FORMAT_VERSION, "nodes": nodes, "results": program.results, "guards": guards})


def from_json(text: str) -> Program:
    try:
        data = json.loads(text)
        if (version := data["version"]) == FORMAT_VERSION:
            nodes = (
                Node(op, _tuples(args), _TYPES[t], ndim, _tuples(more)) for op, args, t, ndim, more in data["nodes"]
            )
            program = Program(tuple(nodes), _tuples(data["results"]), tuple(Guard(*guard) for guard in data["guards"]))
            _check(program)
            return program
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise TraceError(f"This is not a tilemm program ({error!r:.200}). Export it again.") from None
    raise TraceError(
        f"This program has format version {version!r:.20}, and this tilemm reads {FORMAT_VERSION}. Upgrade tilemm."
    )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _all_below(values: Any, limit: int) -> bool:
    return isinstance(values, tuple) and all(type(value) is int and 0 <= value < limit for value in values)


def _check(program: Program) -> None:
    nodes = program.nodes
    for position, node in enumerate(nodes):
        arity = STRUCTURAL_OPS[node.op] if node.op in STRUCTURAL_OPS else (OPS[node.op].arity,)
        linked = _all_below(node.args, position) and len(node.args) in arity and isinstance(node.detail, tuple)
        if not (linked and _all_below((node.ndim,), _MAX_AXES + 1) and _is_sound(node, [nodes[i] for i in node.args])):
            raise ValueError(f"node {position} does not fit its arguments")
    for op in ("array", "number"):
        if [node.detail for node in program.inputs(op)] != [(number,) for number in range(len(program.inputs(op)))]:
            raise ValueError(f"its {op}s are not numbered in order")
    guarded = tuple(guard.node for guard in program.guards)
    if not (program.results and _all_below(program.results, len(nodes)) and _all_below(guarded, len(nodes))):
        raise ValueError("a result or a guard names no node")
    if any(nodes[result].dtype.is_number for result in program.results) or not program.inputs("array"):
        raise ValueError("it must take arrays and give arrays")
    if not all(nodes[guard.node].dtype.is_number and isinstance(guard.value, str) for guard in program.guards):
        raise ValueError("a guard is not on a number")


def _is_sound(node: Node, args: Sequence[Node]) -> bool:
    detail, numbers = node.detail, [arg.dtype.is_number for arg in args]
    if node.dtype.is_number != (node.op in ("number", "literal", "size") or (node.op in OPS and all(numbers))):
        return False
    if any(numbers[1:] if node.op == "like" else numbers) and node.op not in OPS:
        return False
    match node.op:
        case "array" | "number":
            return len(detail) == 1 and _all_below(detail, 2**31) and (node.op == "array" or node.ndim == 0)
        case "literal":
            return node.ndim == 0 and detail == (repr(literal_value(node)),)
        case "size" | "position":
            ndim, dtype = (0, NUMBER_TYPES[int]) if node.op == "size" else (args[0].ndim, INT64)
            return len(detail) == 1 and _all_below(detail, args[0].ndim) and (node.ndim, node.dtype) == (ndim, dtype)
        case "matmul" | "gram":
            return _is_sound_product(node, *args)
        case "transpose":
            return _all_below(detail, node.ndim) and len(set(detail)) == len(detail) == node.ndim == args[0].ndim
        case "index":
            return _are_subscripts(detail, args[0].ndim, node.ndim)
        case "assemble":
            pieces = zip(detail, args[1:], strict=True)
            return node.ndim == args[0].ndim and all(_are_subscripts(cut, node.ndim, p.ndim) for cut, p in pieces)
        case "reduce":
            kind, axes = REDUCTIONS[detail[0]], detail[1]
            on_axes = _all_below(axes, node.ndim) and list(axes) == sorted(set(axes))
            few = len(axes) <= (1 if kind.gives_position else 2 + (node.ndim - 1 in axes))
            typed = (node.ndim, node.dtype) == (args[0].ndim, kind.result_type(args[0].dtype))
            return len(detail) == 2 and on_axes and few and typed
    return node.ndim == max(arg.ndim for arg in args) and detail in ((), STREAMED * (node.op == "astype"))


def _is_sound_product(node: Node, a: Node, b: Node) -> bool:
    dtype, fewest, most = product_type(a.dtype, b.dtype, "a", "b"), min(a.ndim, b.ndim), max(a.ndim, b.ndim)
    ndim = 2 if node.op == "gram" else most - (fewest == 1)
    marks = set(node.detail) <= {*PRECISIONS, *AGAIN}
    return fewest > 0 and node.ndim == ndim and marks and node.dtype in (dtype, INT64 if dtype is INT32 else dtype)


def _are_subscripts(entries: Any, taken: int, given: int) -> bool:
    def is_slice(entry: Any) -> bool:
        return (
            isinstance(entry, tuple) and len(entry) == 3 and entry[2] != 0 and {*map(type, entry)} <= {int, type(None)}
        )

    slices, ints = sum(map(is_slice, entries)), sum(type(entry) is int for entry in entries)
    added = entries.count(None) if isinstance(entries, tuple) else -1
    return (slices + ints + added, slices + ints, slices + added) == (len(entries), taken, given)
