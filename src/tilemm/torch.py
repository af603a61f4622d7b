"""tilemm in whole torch models.

Importing this registers the compile backend, the op that exported models hold, and the experts for transformers.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from typing import Any

import tilemm.frameworks.torch.op
import tilemm.transformers_experts  # noqa: F401
from tilemm.frameworks.torch.backend.entry import DEFAULT, Backend
from tilemm.interop.torch_internals import register_backend
from tilemm.options import Options
from tilemm.quant import trees
from tilemm.quant.torch import models

__all__ = ["backend", "explain", "load_quantized", "quantize"]


def backend(**options: Any) -> Callable[..., Any]:
    """The backend for `torch.compile`, under tilemm's options. The name "tilemm" stands for `backend()`.

    With `device="cpu"` or `"emulator"`, it takes every region that it can of host tensors, and weighs no cost.
    """
    return Backend(Options().updated(options))


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The regions that the backend takes of this call, the products that it leaves to Inductor, and why.

    It calls the model once, and clears what torch.compile has compiled so far.
    """
    from tilemm.frameworks.torch.backend import report

    return report.explain(model, args, kwargs)


def quantize(model: Any, format: str, *, skip: Collection[str] = (), **options: Any) -> Any:
    """Quantises the weights of a model's linear layers and experts in place, and returns it.

    The options are `tm.quantize`'s. The output head stays dense, and so do tied weights and the modules in `skip`.
    """
    return models.quantize(model, format, skip, options)


def load_quantized(folder: str | os.PathLike[str], *, device: Any = "cpu", dtype: Any = None) -> Any:
    """The transformers model in a folder that has a quantised checkpoint. Its dense weights are never made.

    `dtype` is that of the activations and of what is not quantised. By default it is the config's.
    """
    from tilemm.quant.torch import loading

    return loading.load(folder, device, dtype)


register_backend("tilemm", DEFAULT)
trees.register()
