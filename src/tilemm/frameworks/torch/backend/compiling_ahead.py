"""Compiles a graph's kernels into the disk cache while Inductor compiles its own. A first call then only loads them."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch.fx import Graph

from tilemm.backends.cuda import nvrtc
from tilemm.frameworks.torch.backend.arguments import layout_of
from tilemm.frameworks.torch.backend.nodes import has_example, value_of
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.frameworks.torch.op_arguments import loaded
from tilemm.plan.planner import plan
from tilemm.plan.target import Target
from tilemm.plan.tensors import Layout
from tilemm.runtime.lowered import Lowered


def compile_ahead(graph: Graph, policy: Policy) -> list[Future[None]]:
    """Nothing has to wait for these. Whatever fails here fails again in the call, and is raised there."""
    calls = []
    for node in graph.find_nodes(op="call_function", target=torch.ops.tilemm.fused.default):
        arrays, _, _, text = node.args
        if all(map(has_example, arrays)) and (target := policy.target(arrays[0])):
            calls.append((text, tuple(layout_of(value_of(array)) for array in arrays), target))
    pool = ThreadPoolExecutor(os.cpu_count())
    started = [pool.submit(_compile, *call) for call in dict.fromkeys(calls)]
    pool.shutdown(wait=False)
    return started


def _compile(text: str, layouts: tuple[Layout, ...], target: Target) -> None:
    program, dispatcher = loaded(text)
    lowered = Lowered.of(program, layouts)
    for launch in plan(lowered.chain, lowered.layouts, target, dispatcher.options).launches:
        nvrtc.cached_cubin(launch.kernel.source(), target.arch)
