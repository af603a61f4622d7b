"""What the backend knows of one node of an FX graph: its role, and the tensor that it stands for."""

from __future__ import annotations

import math
import operator
from enum import Enum, auto
from typing import Any

import torch
from torch.fx import Node

from tilemm.frameworks.torch.backend import torch_compiler
from tilemm.frameworks.torch.examples import example

aten, prims = torch.ops.aten, torch.ops.prims


class Role(Enum):
    PRODUCT = auto()
    VIEW = auto()
    POINTWISE = auto()
    REDUCTION = auto()
    NUMBER = auto()
    SEEDS = auto()  # for random numbers. They can be drawn at any time.
    OPAQUE = auto()  # it reads and writes memory, and is not ours: attention, a collective, an input, the output

    @property
    def is_fusible(self) -> bool:
        return self not in (Role.PRODUCT, Role.OPAQUE)


CONVERT = prims.convert_element_type.default
MAKERS = {aten.full.default, aten.scalar_tensor.default, prims.iota.default}
EXTREMES = {aten.amax.default, aten.amin.default, aten.max.default, aten.min.default}
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)

_VIEWS = (
    *(*RESHAPES, aten.expand.default, aten.alias.default),
    *(aten.permute.default, aten.t.default, aten.transpose.int, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.slice.Tensor, aten.select.int),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
)
_UNTAGGED_POINTWISE = (
    *(CONVERT, aten.clone.default, aten.cat.default, aten.slice_scatter.default, aten.select_scatter.default),
    *(*MAKERS, torch_compiler.SEED, torch_compiler.RANDOM),
)
_REDUCTIONS = (
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim, aten.var.correction),
    *(aten.var_mean.correction, aten.argmax.default, aten.argmin.default, *EXTREMES),
)
_ROLES = {
    **dict.fromkeys((aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default), Role.PRODUCT),
    **dict.fromkeys(_VIEWS, Role.VIEW),
    **dict.fromkeys(_UNTAGGED_POINTWISE, Role.POINTWISE),
    **dict.fromkeys(_REDUCTIONS, Role.REDUCTION),
    torch_compiler.SEEDS: Role.SEEDS,
}


def role_of(node: Node) -> Role:
    value = node.meta.get("val")
    if node.op != "call_function" or value is None:
        return Role.OPAQUE
    if node.target is operator.getitem:
        return Role.VIEW if role_of(node.args[0]).is_fusible else Role.OPAQUE
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
        return Role.NUMBER
    if not isinstance(op := node.target, torch_compiler.Op) or torch_compiler.mutates(node):
        return Role.OPAQUE
    is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return _ROLES.get(op, Role.POINTWISE if is_pointwise else Role.OPAQUE)


def operands_of(product: Node) -> tuple[Node, Node]:
    """Of `linear`, the second is transposed."""
    a, b = product.args[:2] if product.target is torch.nn.functional.linear else product.args[-2:]
    return a, b


def value_of(node: Node) -> Any:
    """A fake tensor, a list of them, or a number."""
    return node.meta.get("val", node.meta.get("example_value"))  # as Inductor names it, or Dynamo


def tensors_of(node: Node) -> list[Any]:
    value = value_of(node)
    return [one for one in (value if isinstance(value, tuple | list) else [value]) if isinstance(one, torch.Tensor)]


def has_example(node: Node) -> bool:
    """False where a size depends on a tensor's values."""
    numbers = [value_of(node), *(n for tensor in tensors_of(node) for n in (*tensor.shape, *tensor.stride()))]
    return all(number.node.hint is not None for number in numbers if isinstance(number, torch.SymInt))


def shape_of(tensor: Any) -> tuple[int, ...]:
    """In the call that is being compiled, as all that follow."""
    return tuple(int(example(size)) for size in tensor.shape)


def strides_of(tensor: Any) -> tuple[int, ...]:
    return tuple(int(example(stride)) for stride in tensor.stride())


def elements_of(node: Node) -> int:
    return sum(math.prod(shape_of(tensor)) for tensor in tensors_of(node))


def bytes_of(node: Node) -> int:
    """What reading it moves, so a broadcast axis does not count."""
    return sum(
        math.prod(size for size, stride in zip(shape_of(tensor), strides_of(tensor), strict=True) if stride)
        * tensor.element_size()
        for tensor in tensors_of(node)
    )


def is_widening(node: Node) -> bool:
    if node.target is not CONVERT:
        return False
    source, result = value_of(node.args[0]), value_of(node)
    return bool(source.is_floating_point() and result.is_floating_point() and source.itemsize < result.itemsize)
