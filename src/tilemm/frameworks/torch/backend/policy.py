"""Which products the backend may take at all, on which card, and under which options."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from tilemm.backends.cuda import driver
from tilemm.frameworks.torch.backend import torch_compiler
from tilemm.frameworks.torch.backend.nodes import elements_of, has_example, operands_of, value_of
from tilemm.options import Options
from tilemm.plan.target import Target

LEFT_BECAUSE = "tilemm_leaves"  # in a product's meta: a reason that only the joint graph shows
_HOPPER = 90
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Policy:
    options: Options
    instead_of_the_host: Target | None = None  # a card for which host tensors are planned, to explain them
    # Read now, since a backward pass is compiled later.
    allows_tf32: bool = field(default_factory=lambda: torch.backends.cuda.matmul.fp32_precision == "tf32")

    def refusal(self, product: Node) -> str | None:
        """A reason to leave it, whatever is around it."""
        tensor = value_of(product)
        if tensor.dtype not in _FLOATS:
            return "the backend takes only floats"
        if not all(map(has_example, (product, *product.all_input_nodes))):
            return "a size depends on a tensor's values"
        if not all(map(elements_of, (product, *operands_of(product)))):
            return "it is empty"
        if torch_compiler.wraps_in_cpp():
            return "Inductor's C++ wrapper is on"
        if reason := product.meta.get(LEFT_BECAUSE):
            return str(reason)
        if self._takes_all(product):
            return None
        if not (target := self.target(product)):
            return f"the backend does not run on {tensor.device}"
        if target.generation != _HOPPER:
            return f"there is no cost model for the {target.name}"
        if tensor.dtype is torch.float64:
            return "there is no cost model for float64"
        if tensor.dtype is torch.float32 and self.options_for(product).precision in (None, "ieee"):
            return "cuBLAS is faster on exact float32. torch.set_float32_matmul_precision('high') allows TF32"
        return None

    def runs_on(self, node: Node) -> bool:
        """Whether products on this node's device can be taken."""
        target = self.target(node)
        return self._takes_all(node) or bool(target and target.generation == _HOPPER)

    def target(self, product: Node) -> Target | None:
        """The card whose costs decide."""
        device, (kind, _, number) = value_of(product).device, (self.options.device or "cuda").partition(":")
        if device.type == "cuda" and kind == "cuda" and int(number or device.index) == device.index:
            return None if torch.version.hip else driver.device(device.index).target
        return self.instead_of_the_host if device.type == "cpu" else None

    def options_for(self, product: Node) -> Options:
        """torch's TF32 is for its cards alone."""
        is_float32 = value_of(product).dtype is torch.float32
        if is_float32 and self.allows_tf32 and not self.options.precision and self.target(product):
            return replace(self.options, precision="tf32")
        return self.options

    def _takes_all(self, product: Node) -> bool:
        on_the_host = str(self.options.device).partition(":")[0] in ("cpu", "emulator")
        return on_the_host and value_of(product).device.type == "cpu"
