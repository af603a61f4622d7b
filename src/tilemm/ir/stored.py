"""A Program as versioned JSON. What is read may be damaged, so every node is checked before anything relies on it."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from tilemm.errors import TraceError
from tilemm.ir import primitives
from tilemm.ir.dtypes import ARRAY_TYPES, NUMBER_TYPES
from tilemm.ir.graph import Guard, Node, Program
from tilemm.ir.ops import OPS
from tilemm.ir.primitives import PRECISIONS, PRIMITIVES, Array, Number
from tilemm.ir.rules import Primitive, all_below
from tilemm.ir.subscripts import MAX_AXES

FORMAT_VERSION = 2
_TYPES = ARRAY_TYPES | {dtype.name: dtype for dtype in NUMBER_TYPES.values()}


def to_json(program: Program) -> str:
    nodes = [[n.op.name, n.args, n.dtype.name, n.ndim, vars(n.op)] for n in program.nodes]
    guards = [[guard.node, guard.value] for guard in program.guards]
    return json.dumps({"version": FORMAT_VERSION, "nodes": nodes, "results": program.results, "guards": guards})


def from_json(text: str) -> Program:
    try:
        data = json.loads(text)
        if read := _READERS.get(version := data["version"]):
            nodes = (Node(read(op, more), _tuples(args), _TYPES[t], ndim) for op, args, t, ndim, more in data["nodes"])
            program = Program(tuple(nodes), _tuples(data["results"]), tuple(Guard(*guard) for guard in data["guards"]))
            _check(program)
            return program
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise TraceError(f"This is not a tilemm program ({error!r:.200}). Export it again.") from None
    raise TraceError(
        f"This program has format version {version!r:.20}, and this tilemm reads up to {FORMAT_VERSION}. "
        "Upgrade tilemm."
    )


def _primitive(name: str, attributes: dict[str, Any]) -> Primitive:
    """An attribute that is absent has its default, so a primitive can gain one with no new version."""
    op: Any = PRIMITIVES[name](**{key: _tuples(value) for key, value in attributes.items()})
    if any(type(field.default) is bool and type(getattr(op, field.name)) is not bool for field in fields(op)):
        raise ValueError(f"a flag of {name} is not true or false")
    return op  # type: ignore[no-any-return]


def _primitive_of_version_1(name: str, listed: list[Any]) -> Primitive:
    """Its attributes are a list, whose meaning depends on the op."""
    match name, _tuples(listed):
        case _, () if name in OPS:
            return primitives.Pointwise(name)
        case "matmul" | "gram", tuple(marks) if set(marks) <= {*PRECISIONS, "again"}:
            precision = next((mark for mark in marks if mark in PRECISIONS), None)
            return _primitive(name, {"precision": precision, "recomputed": "again" in marks})
        case "astype", (() | ("streamed",)) as marks:
            return primitives.Convert(chunked=bool(marks))
        case "like", ():
            return primitives.Broadcast()
        case "transpose" | "index" | "assemble", attribute:
            return PRIMITIVES[name](attribute)  # type: ignore[call-arg]
        case "array" | "number" | "literal" | "size" | "position" | "detach" | "reduce", attributes:
            return PRIMITIVES[name](*attributes)
    raise ValueError(f"there is no op {name} with {listed}")


_READERS: dict[int, Callable[[str, Any], Primitive]] = {1: _primitive_of_version_1, 2: _primitive}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _check(program: Program) -> None:
    nodes = program.nodes
    for position, node in enumerate(nodes):
        linked = all_below(node.args, position) and len(node.args) in node.op.arity
        has_rank = all_below((node.ndim,), MAX_AXES + 1)
        if not (linked and has_rank and node.op.accepts(node, [nodes[i] for i in node.args])):
            raise ValueError(f"node {position} does not fit its arguments")
    for kind in (Array, Number):
        numbers = sorted(node.op.number for node in nodes if isinstance(node.op, kind))
        if numbers != list(range(len(numbers))):
            raise ValueError(f"its {kind.name}s are not numbered in order")
    guarded = tuple(guard.node for guard in program.guards)
    if not (program.results and all_below(program.results, len(nodes)) and all_below(guarded, len(nodes))):
        raise ValueError("a result or a guard names no node")
    if any(nodes[result].dtype.is_number for result in program.results) or not program.inputs(Array):
        raise ValueError("it must take arrays and give arrays")
    if not all(nodes[guard.node].dtype.is_number and isinstance(guard.value, str) for guard in program.guards):
        raise ValueError("a guard is not on a number")
