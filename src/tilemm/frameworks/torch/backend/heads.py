"""Finds, in Dynamo's graph, each product whose result goes into a loss.

Its gradient is not torch's with the maths fused: tilemm saves other values, and multiplies them in another way. So such
a head is taken before torch differentiates anything, and brings its own backward pass.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from tilemm.frameworks.torch.backend.nodes import elements_of, has_example, operands_of, shape_of, tensors_of, value_of

_PRODUCTS = (functional.linear, torch.matmul, torch.mm, torch.addmm, operator.matmul, "matmul", "mm")
_SOFTMAXES = ("cross_entropy", "log_softmax", "logsumexp")
_DIFFERENTIATING = ("grad", "_make_dual", "make_dual")  # they may ask for derivatives that the op does not have
_PLAIN_MODULES = ("torch", "torch._C._nn", "torch.nn.functional", "torch.functional", "_operator", "builtins", "math")
_WRITING = {getattr(operator, name) for name in dir(operator) if name.startswith("i") and hasattr(operator, name[1:])}


class Head(NamedTuple):
    product: Node
    nodes: tuple[Node, ...]  # the product, and all that reads its result or another value of that width
    inputs: tuple[Node, ...]
    losses: tuple[Node, ...]  # the narrow values that the rest of the graph reads
    logits: tuple[Node, ...]  # the wide ones that it returns


def heads_in(graph: Graph) -> Iterator[Head]:
    if any(_name(node) in _DIFFERENTIATING for node in graph.nodes):
        return
    taken: set[Node] = set()
    for node in graph.nodes:
        if node.target in _PRODUCTS and _is_pure(node) and (head := _head_of(node)) and taken.isdisjoint(head.nodes):
            taken.update(head.nodes)
            yield head


def _head_of(product: Node) -> Head | None:
    if product.kwargs or not has_example(product) or len(shape := shape_of(value_of(product))) < 2 or shape[-1] < 2:
        return None
    if value_of(operands_of(product)[1]).ndim != 2:
        return None
    rows, nodes, wide, waiting = elements_of(product) // shape[-1], {product}, set[Node](), [product]
    while waiting:
        if not (_is_pure(node := waiting.pop()) and has_example(node)) or (node.target in _PRODUCTS and wide):
            return None
        if elements_of(node) > rows or isinstance(value_of(node), tuple):
            wide.add(node)
            waiting += (new := {user for user in node.users if user.op != "output"} - nodes)
            nodes |= new
    ordered = sorted(nodes)
    inputs = sorted({arg for node in nodes for arg in node.all_input_nodes} - nodes)
    outputs = [node for node in ordered if not nodes.issuperset(node.users)]
    if not any(_name(node) in _SOFTMAXES for node in nodes) or not _can_run_last(ordered, outputs, inputs):
        return None
    logits = tuple(node for node in outputs if node in wide)
    if len(logits) > 1 or not all(value_of(node).is_contiguous() for node in outputs):  # two could be views of one
        return None
    return Head(product, tuple(ordered), tuple(inputs), tuple(node for node in outputs if node not in wide), logits)


def _can_run_last(nodes: list[Node], outputs: list[Node], inputs: list[Node]) -> bool:
    """Whether all of it can wait for its last node. Only the labels may be worked on meanwhile."""
    if not all(isinstance(value_of(node), torch.Tensor) for node in outputs):
        return False
    if not all(isinstance(value_of(node), torch.Tensor | torch.SymInt) and has_example(node) for node in inputs):
        return False
    if len({tensor.device for node in (*inputs, *nodes) for tensor in tensors_of(node)}) > 1:
        return False
    node = nodes[0]
    while (node := node.next) is not nodes[-1]:
        reads = [tensor for arg in node.all_input_nodes for tensor in tensors_of(arg)]
        is_harmless = _is_pure(node) and not any(tensor.is_floating_point() for tensor in reads)
        if node not in nodes and not (is_harmless and set(node.all_input_nodes).isdisjoint(nodes)):
            return False
    return True


def _is_pure(node: Node) -> bool:
    """Whether it only gives a value. Dynamo's graph also holds writes, changes of mode, and calls of other graphs."""
    is_plain = node.op == "call_function" and getattr(node.target, "__module__", None) in _PLAIN_MODULES
    if not (is_plain or node.op == "call_method") or not _is_plain_value(value_of(node)):
        return False
    if _name(node).endswith("_") or node.target in _WRITING or node.kwargs.get("out") is not None:
        return False
    with suppress(TypeError, ValueError):  # it has no signature, and then no such parameter
        return not inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace")
    return True


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain_value, value))
    is_tensor = isinstance(value, torch.Tensor) and hasattr(value, "fake_mode")  # and no subclass around a fake one
    return is_tensor or isinstance(value, torch.SymInt | int)


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
