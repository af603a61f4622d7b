"""Compiles a graph of Dynamo's by Inductor, with the backend's passes among its own."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch.fx import Graph

import tilemm.frameworks.torch.op  # noqa: F401 (the entry point alone has not registered it)
from tilemm import errors
from tilemm.frameworks.torch.backend import partition, torch_compiler
from tilemm.frameworks.torch.backend.choosing import Chooser, Left, Taken, TakenHead, chosen_heads
from tilemm.frameworks.torch.backend.compiling_ahead import compile_ahead
from tilemm.frameworks.torch.backend.folding import fold_norms
from tilemm.frameworks.torch.backend.head_calls import Returned, replace_head, with_logits_attached
from tilemm.frameworks.torch.backend.joins import read_parts_in_place
from tilemm.frameworks.torch.backend.outline import Outline, hoist_early_products
from tilemm.frameworks.torch.backend.patches import rewrite_patch_convolutions
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.frameworks.torch.backend.replacing import replace
from tilemm.options import Options


def compile_graph(
    module: Any, examples: Sequence[Any], options: Options, mode: str | None, inductors: dict[str, Any]
) -> Any:
    if unknown := torch_compiler.unknown_settings(inductors):
        raise errors.OptionError(f"Inductor has no option {unknown[0]!r}. Give tilemm's own to tilemm.torch.backend().")
    policy = Policy(options)
    returned = _prepare_dynamos_graph(module, chosen_heads(module.graph, policy), policy)
    compiled = torch_compiler.compile_with_inductor(module, examples, _settings_for(policy, mode, inductors))
    return with_logits_attached(compiled, returned)


def rehearse(module: Any, examples: Sequence[Any], policy: Policy, show: Callable[[str, Sequence[Any]], None]) -> Any:
    """Makes the same choices, and shows those of each graph. What it returns runs uncompiled."""

    def look(graph: Graph, is_backward: bool) -> None:
        show("Backward" if is_backward else "Forward", (found := _choices(graph, policy))[::-1])
        _replace_all(graph, found)

    show("Both passes", heads := chosen_heads(module.graph, policy))
    returned = _prepare_dynamos_graph(module, heads, policy)
    compiled = torch_compiler.rehearse_with_inductor(module, examples, _settings_for(policy, None, {}), look)
    return with_logits_attached(compiled, returned)


def _prepare_dynamos_graph(module: Any, heads: Sequence[TakenHead], policy: Policy) -> list[Returned]:
    returned = [replace_head(module.graph, *taken[:3]) for taken in reversed(heads)]  # one may read another's loss
    if rewrite_patch_convolutions(module.graph, policy) or heads:
        module.recompile()
    return list(filter(None, returned))


def _settings_for(policy: Policy, mode: str | None, inductors: dict[str, Any]) -> dict[str, Any]:
    def take_regions(graph: Graph) -> None:
        _replace_all(graph, _choices(graph, policy))
        compile_ahead(graph, policy)

    key = repr((_version(), policy))
    return torch_compiler.settings_for(mode, inductors, key, partial(partition.prepare, policy=policy), take_regions)


def _choices(graph: Graph, policy: Policy) -> list[Taken | Left]:
    read_parts_in_place(graph, policy)
    hoist_early_products(graph)
    fold_norms(graph, chooser := Chooser(policy))
    return chooser.choices(Outline(graph))


def _replace_all(graph: Graph, found: Sequence[Taken | Left]) -> None:
    for choice in found:
        if isinstance(choice, Taken):
            replace(graph, choice.region, choice.text)
    graph.lint()


@cache
def _version() -> str:
    """Of tilemm, for Inductor's caches. Unlike its number, this also tells one checkout from another."""
    sources = sorted(Path(errors.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
