"""Writes a convolution whose windows do not overlap, such as a vision transformer's first layer, as a product.

cuDNN's fast kernels need the channels in multiples of 8. An image has 3, so it pads them and still runs many times
slower than a copy of the patches and one product. This is done in Dynamo's graph, so the gradients are products too.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import functional

from tilemm.frameworks.torch.backend.nodes import value_of
from tilemm.frameworks.torch.backend.policy import Policy

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_CHANNELS_FOR_CUDNN = 8
_ARGUMENTS = inspect.signature(lambda input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1: None)


def rewrite_patch_convolutions(graph: Graph, policy: Policy) -> bool:
    """Whether it found any."""
    found = [node for node in graph.nodes if node.target in _CONVOLUTIONS and _gains(node, policy)]
    for node in found:
        with graph.inserting_before(node):
            product = _as_a_product(node, GraphAppendingTracer(graph)).node
        node.replace_all_uses_with(product, propagate_meta=True)
        graph.erase_node(node)
    return bool(found)


def _arguments(convolution: Node) -> dict[str, Any]:
    bound = _ARGUMENTS.bind(*convolution.args, **convolution.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _gains(convolution: Node, policy: Policy) -> bool:
    """In float32, cuDNN may use TF32 where a product may not. An image's gradient would need a scatter."""
    given, result = _arguments(convolution), value_of(convolution)
    image, weight = value_of(given["input"]), value_of(given["weight"])
    if not all(type(size) is int for size in weight.shape) or image.ndim != weight.ndim or image.requires_grad:
        return False
    _, channels, *window = weight.shape

    def for_each_axis(name: str) -> list[Any]:
        values = list(given[name]) if isinstance(given[name], tuple | list) else [given[name]]
        return values * len(window) if len(values) == 1 else values

    are_patches = for_each_axis("stride") == window and set(for_each_axis("padding")) <= {0, "valid"}
    is_plain = given["groups"] == 1 and set(for_each_axis("dilation")) == {1}
    suits = result.dtype in (torch.float16, torch.bfloat16) and policy.runs_on(convolution)
    return are_patches and is_plain and suits and channels % _CHANNELS_FOR_CUDNN != 0


def _as_a_product(convolution: Node, tracer: GraphAppendingTracer) -> Any:
    given = _arguments(convolution)
    patches, weight, bias = (given[name] and Proxy(given[name], tracer) for name in ("input", "weight", "bias"))
    window = value_of(given["weight"]).shape[2:]
    for axis, size in enumerate(window, start=2):
        patches = patches.unfold(axis, size, size)
    rows = patches.movedim(1, 1 + len(window)).flatten(1 + len(window))
    channels_last = functional.linear(rows, weight.flatten(1), bias).movedim(-1, 1)
    return channels_last.contiguous() if value_of(convolution).is_contiguous() else channels_last
