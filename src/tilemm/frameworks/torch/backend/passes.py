"""Compiles a graph of Dynamo's by Inductor, with the backend's passes among its own."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch.fx import Graph

from tilemm import errors
from tilemm.frameworks.torch.backend import partition, torch_compiler
from tilemm.frameworks.torch.backend.choosing import Taken, choices
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.frameworks.torch.backend.replacing import replace
from tilemm.options import Options


def compile_graph(
    module: Any, examples: Sequence[Any], options: Options, mode: str | None, inductors: dict[str, Any]
) -> Any:
    if unknown := torch_compiler.unknown_settings(inductors):
        raise errors.OptionError(f"Inductor has no option {unknown[0]!r}. Give tilemm's own to tilemm.torch.backend().")
    return torch_compiler.compile_with_inductor(module, examples, settings_for(Policy(options), mode, inductors))


def settings_for(policy: Policy, mode: str | None, inductors: dict[str, Any]) -> dict[str, Any]:
    passes = partial(partition.prepare, policy=policy), partial(_take_regions, policy=policy)
    return torch_compiler.settings_for(mode, inductors, repr((_version(), policy)), *passes)


def _take_regions(graph: Graph, policy: Policy) -> None:
    for choice in choices(graph, policy):
        if isinstance(choice, Taken):
            replace(graph, choice.region, choice.text)
    graph.lint()


@cache
def _version() -> str:
    """Of tilemm, for Inductor's caches. Unlike its number, this also tells one checkout from another."""
    sources = sorted(Path(errors.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
