"""`tilemm.torch.explain`: the regions that the backend takes, the products that it leaves, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from tilemm.errors import counted
from tilemm.frameworks.torch.backend import torch_compiler
from tilemm.frameworks.torch.backend.choosing import Left, Taken, choices
from tilemm.frameworks.torch.backend.nodes import CONVERT, Role, operands_of, role_of, tensors_of, value_of
from tilemm.frameworks.torch.backend.passes import settings_for
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.options import Options
from tilemm.plan.target import typical_target

_CARD = typical_target("sm_90a")


def explain(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    policy = Policy(Options(), instead_of_the_host=_CARD)
    sections: list[str] = []
    devices: set[str] = set()

    def look(graph: Graph, is_backward: bool) -> None:
        if found := choices(graph, policy)[::-1]:
            sections.append(_section("Backward" if is_backward else "Forward", found))
            devices.update(value_of(_products(choice)[0]).device.type for choice in found)

    def backend(module: Any, examples: Sequence[Any]) -> Any:
        return torch_compiler.rehearse_with_inductor(module, examples, settings_for(policy, None, {}), look)

    torch.compiler.reset()  # each backend that a function has met counts towards Dynamo's limit of compiles
    try:
        torch.compile(model, backend=backend)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    if "cpu" in devices:
        sections.insert(0, f"The backend leaves host tensors to Inductor. On an {_CARD.name} it would choose these.")
    return "\n\n".join(sections) or "torch.compile found no product."


def _section(name: str, found: list[Taken | Left]) -> str:
    counts = Counter(isinstance(choice, Taken) for choice in found for _ in _products(choice))
    gain = sum(choice.times.gain for choice in found if isinstance(choice, Taken) and choice.times)
    lines = [f"{name} graph: {counted(counts[True], 'product')} taken and {counts[False]} left, to gain {gain:.0f} us"]
    for line, count in Counter(map(_line, found)).items():
        lines.append(f"{count:4} x {line}")
    return "\n".join(lines)


def _products(choice: Taken | Left) -> Sequence[Node]:
    return choice.region.products if isinstance(choice, Taken) else [choice.product]


def _line(choice: Taken | Left) -> str:
    products = " and ".join(map(_described, _products(choice)))
    if isinstance(choice, Left):
        return f"left   {products}: {choice.reason}"
    maths = [node for node in choice.region.nodes if role_of(node) in (Role.POINTWISE, Role.REDUCTION)]
    names = dict.fromkeys(_origin(node) for node in maths if node.target is not CONVERT)
    return f"taken  {products}{' with ' if names else ''}{', '.join(names)}: {choice.times}"


def _described(product: Node) -> str:
    (a,), (b,) = map(tensors_of, operands_of(product))
    sizes = "x".join(str(size) for size in (*a.shape[:-1], b.shape[-1], a.shape[-1]))
    return f"{sizes} {str(a.dtype).removeprefix('torch.')}"


def _origin(node: Node) -> str:
    """The op that the model called, before torch decomposed it."""
    return str(node.meta.get("original_aten") or node.target).split(".")[1].removeprefix("native_")
