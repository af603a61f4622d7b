"""Products with quantised weights. Each is one that its format holds exactly, so the plain function has it dense."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import tilemm as tm
from fuzzer.drafts import Draft, Rejected
from fuzzer.steps.table import as_operand, axis_of, step
from tilemm.ir.formats import FORMATS
from tilemm.quant.blocks import chosen_block

# A format's values that each block must have, for its scale to be the one that is meant, and the scales to choose from.
_ANCHORS = {"int8": 127, "int4": 8, "nf4": 1, "mxfp4": 6, "nvfp4": 6, "float8": 448}
_SCALES = {"int8": (1 / 8,), "float8": (1 / 128, 1 / 64), "nvfp4": (0.875, 0.5, 0.25)}
_BLOCKS = [{}, {"group": "row"}, {"group": "tensor"}, {"group": 16}, {"block": (8, 32)}, {"block": (128, 128)}]


def exact_weight(draft: Draft, *shape: int) -> tuple[str, dict[str, Any]]:
    """A new argument, and the options under which `tm.quantize` changes none of it."""
    rng, name = draft.rng, draft.array(*shape, depth=shape[-1])
    format = rng.choice(list(FORMATS))
    options = {"format": format} | ({} if FORMATS[format].scale_code else rng.choice(_BLOCKS))
    height, width = chosen_block(format, options.get("group"), options.get("block"), False)
    height, width = height or shape[-2], width or shape[-1]
    codes = draft.arguments[name].values * (64 if format == "float8" else 1)
    codes[..., ::height, ::width] = _ANCHORS[format]
    if format == "int4" and (shape[-1] - 1) % width and rng.random() < 0.5:  # each block has a second column
        options["zero_point"], codes[..., ::height, ::width], codes[..., ::height, 1::width] = True, 10, -5
    choices, blocks = _SCALES.get(format, (0.25, 0.5, 1)), codes[..., ::height, ::width].shape
    scales = np.random.default_rng(rng.getrandbits(64)).choice(choices, blocks)
    scales[..., 0, 0] = choices[0]  # nvfp4's largest, which makes the scale of the whole a power of two
    values = codes * scales.repeat(height, -2).repeat(width, -1)[..., : shape[-2], : shape[-1]]
    draft.arguments[name] = draft.arguments[name]._replace(values=values, wants_gradient=False)
    draft.values[name] = draft.library.array(draft.arguments[name], "float64")
    return name, options


@step
def quantized_product(draft: Draft, x: str) -> None:
    rng = draft.rng
    axis_of(draft, x)
    if "float" not in draft.aim.types.product or draft.aim.types.precision != "ieee":
        raise Rejected
    depth, width, x = draft.shape(x)[-1], rng.choice((1, 8, 40, 64)), as_operand(draft, x, draft.array(1))
    shape, views = rng.choice(
        [
            ((width, depth), ["{}.T"]),
            ((depth, width), ["{}"]),
            ((2 * width, depth), [f"{{}}[:{width}].T", f"{{}}.T[:, {width}:]"]),
            ((2 * width, depth), ["{}[0::2].T", "{}[1::2].T"]),
            ((3, width, depth), ["{}[1].T", "{}.mT[-1]"]),
            ((*draft.shape(x)[-3:-2], width, depth), ["{}.mT"]),
        ]
    )
    w, options = exact_weight(draft, *shape)
    if draft.library.name == "jax.numpy" and options.get("block"):
        raise Rejected  # under JAX's own tracer, a slice cannot cut through a block
    if not draft.has_gradients and rng.random() < 0.4:
        w = f"quantize({w}, {', '.join(f'{key}={value!r}' for key, value in options.items())})"
    else:
        draft.arguments[w] = draft.arguments[w]._replace(quantized=options)
    draft.let(" - ".join(f"{x} @ {view.format(w)}" for view in views))


def with_quantized_arguments(draft: Draft, fused: Callable[..., Any]) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        wanted = {name: argument.quantized for name, argument in draft.arguments.items() if argument.quantized}
        return fused(**arguments | {name: tm.quantize(arguments[name], **wanted[name]) for name in wanted})

    return call
