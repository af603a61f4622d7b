"""Makes the code that Inductor writes call a plain function in place of an op.

torch's dispatcher would convert the arguments to C++ and back, which takes longer than all the rest of a call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

_HOOKS = "torch._inductor.codegen.custom_extern_kernel_codegen"


def offer_direct_call(op_name: str, function: Callable[..., Any]) -> None:
    """The function goes beside the op, where cached code finds it too, with no import of its own."""
    setattr(torch.ops.tilemm, _direct_name(op_name), function)


def use_direct_call(op_name: str) -> None:
    """For while the op is being traced. Inductor is slow to import, and has been by then if it is compiling."""
    if hooks := sys.modules.get(_HOOKS):
        hooks.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.tilemm.{op_name}.default"] = hooks.CustomCodegen(python=_write)


def _direct_name(op_name: str) -> str:
    return f"{op_name}_directly"


def _write(node: Any, write_line: Callable[[Any], None]) -> None:
    from torch._inductor.virtualized import V

    op_name = node.python_kernel_name.split(".")[-2]
    node.python_kernel_name = f"torch.ops.tilemm.{_direct_name(op_name)}"
    V.graph.wrapper_code.generate_fallback_kernel(node)  # which has no hook for that name
