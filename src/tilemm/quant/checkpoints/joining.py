"""Joins the experts of a checkpoint that holds each as layers of its own. No value changes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilemm.errors import ShapeError
from tilemm.quant.checkpoints.layer import Array, Weight


def experts(stacks: list[dict[str, Weight]]) -> Weight:
    """Each stack has every expert's weight, by its name. The stacks, such as gate and up, are joined along N."""
    height = next(iter(stacks[0].values())).op.block[0]
    rows = [len(weight.parts["codes"]) for stack in stacks[:-1] for weight in stack.values()]
    if any(height is None or count % height for count in rows):
        stacks = [{name: _with_scales_for_each_row(weight) for name, weight in stack.items()} for stack in stacks]
    first_name, first = next(iter(stacks[0].items()))
    for stack in stacks:
        for (name, weight), beside in zip(stack.items(), stacks[0].values(), strict=True):
            if _form_of(weight) != _form_of(first) or not np.array_equal(_places(weight), _places(beside)):
                raise ShapeError(
                    f"{name} and {first_name} become one array in the model, but they differ in shape, format or "
                    "activation order. Use a checkpoint that quantises all its experts alike."
                )

    def joined(part: str) -> Array:
        stacked = [np.stack([weight.parts[part] for weight in stack.values()]) for stack in stacks]
        return stacked[0] if part == "places" else np.concatenate(stacked, 1)

    return Weight(first.op, {part: joined(part) for part in first.parts})


def _with_scales_for_each_row(weight: Weight) -> Weight:
    (height, width), rows = weight.op.block, len(weight.parts["codes"])
    blocks = np.arange(rows) // (height or rows)
    repeated = {name: weight.parts[name][blocks] for name in ("scales", "zeros") if name in weight.parts}
    return Weight(replace(weight.op, block=(1, width)), weight.parts | repeated)


def _form_of(weight: Weight) -> object:
    return weight.op, {name: (part.shape, part.dtype) for name, part in weight.parts.items()}


def _places(weight: Weight) -> Array:
    return weight.parts.get("places", np.empty(0))
