"""tilemm in whole torch models. Importing this registers the compile backend, and the op that exported models hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilemm.frameworks.torch.op  # noqa: F401
from tilemm.frameworks.torch.backend.entry import DEFAULT, Backend
from tilemm.interop.torch_internals import register_backend
from tilemm.options import Options

__all__ = ["backend", "explain"]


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


register_backend("tilemm", DEFAULT)
