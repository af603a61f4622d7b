"""`tilemm.torch.explain`: the regions that the backend takes, the products that it leaves, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from tilemm.errors import counted
from tilemm.frameworks.torch.backend.choosing import Left, Taken, TakenHead
from tilemm.frameworks.torch.backend.nodes import CONVERT, Role, operands_of, role_of, value_of
from tilemm.frameworks.torch.backend.passes import rehearse
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.options import Options
from tilemm.plan.target import typical_target

_CARD = typical_target("sm_90a")
Choice = Taken | TakenHead | Left


def explain(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    sections: list[str] = []
    devices: set[str] = set()

    def show(name: str, choices: Sequence[Choice]) -> None:
        if choices:
            sections.append(_section(name, choices))
            devices.update(value_of(_products(choice)[0]).device.type for choice in choices)

    torch.compiler.reset()  # each backend that a function has met counts towards Dynamo's limit of compiles
    try:
        torch.compile(model, backend=partial(rehearse, policy=Policy(Options(), _CARD), show=show))(*args, **kwargs)
    finally:
        torch.compiler.reset()
    if "cpu" in devices:
        sections.insert(0, f"The backend leaves host tensors to Inductor. On an {_CARD.name} it would choose so:")
    return "\n\n".join(sections) or "torch.compile found no product."


def _section(name: str, choices: Sequence[Choice]) -> str:
    taken = [choice for choice in choices if not isinstance(choice, Left)]
    products = counted(sum(len(_products(choice)) for choice in taken), "product")
    gain = sum(choice.times.gain for choice in taken if choice.times)
    lines = [f"{count:4} x {line}" for line, count in Counter(map(_line, choices)).items()]
    return "\n".join([f"{name}: {products} taken and {len(choices) - len(taken)} left, to gain {gain:.0f} us", *lines])


def _products(choice: Choice) -> Sequence[Node]:
    if isinstance(choice, Taken):
        return choice.region.products
    return [choice.product if isinstance(choice, Left) else choice.head.product]


def _line(choice: Choice) -> str:
    products = " and ".join(map(_described, _products(choice)))
    if isinstance(choice, Left):
        return f"left   {products}: {choice.reason}"
    if isinstance(choice, TakenHead):
        return f"taken  {products} with its loss: {choice.times}"
    maths = [node for node in choice.region.nodes if role_of(node) in (Role.POINTWISE, Role.REDUCTION)]
    names = dict.fromkeys(_origin(node) for node in maths if node.target is not CONVERT)
    return f"taken  {products}{' with ' if names else ''}{', '.join(names)}: {choice.times}"


def _described(product: Node) -> str:
    """As M x N x K, after any batch."""
    result, depth = value_of(product), value_of(operands_of(product)[0]).shape[-1]
    return f"{'x'.join(map(str, (*result.shape, depth)))} {str(result.dtype).removeprefix('torch.')}"


def _origin(node: Node) -> str:
    """The op that the model called, before torch decomposed it."""
    return str(node.meta.get("original_aten") or node.target).split(".")[1].removeprefix("native_")
