"""Decides, for each product of a graph, which region takes its place, if any."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from tilemm.backends.cuda import driver
from tilemm.errors import Error
from tilemm.frameworks.torch.backend import lowering, torch_compiler
from tilemm.frameworks.torch.backend.costs import Times, times_of
from tilemm.frameworks.torch.backend.nodes import elements_of, has_example, operands_of, value_of
from tilemm.frameworks.torch.backend.outline import Outline
from tilemm.frameworks.torch.backend.regions import Region, regions_of
from tilemm.frameworks.torch.op import text_of
from tilemm.ir.graph import Program
from tilemm.options import Options
from tilemm.plan.estimates import microseconds
from tilemm.plan.target import Target
from tilemm.runtime.lowered import Lowered

LEFT_BECAUSE = "tilemm_leaves"  # in a product's meta: a reason that only the joint graph shows
_HOPPER = 90
_LEAST_GAIN = 0.01  # of Inductor's time. The cost model cannot tell a smaller one from a loss.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Taken(NamedTuple):
    region: Region
    text: str  # for the op
    times: Times | None  # None where every region is taken


class Left(NamedTuple):
    product: Node
    reason: str


class _Lowered(NamedTuple):
    program: Program
    microseconds: float | None


@dataclass(frozen=True)
class Chooser:
    options: Options
    instead_of_the_host: Target | None = None  # a card for which host tensors are planned, to explain them
    # Read now, since a backward pass is compiled later.
    allows_tf32: bool = field(default_factory=lambda: torch.backends.cuda.matmul.fp32_precision == "tf32")

    def choices(self, graph: Graph) -> list[Taken | Left]:
        """The last product's first. It has the first claim on the maths that it shares with earlier ones."""
        outline = Outline(graph)
        reasons = {product: self.refusal(product) for product in outline.products}
        free = {product for product, reason in reasons.items() if not reason}
        known: dict[Hashable, _Lowered | str] = {}
        found: list[Taken | Left] = []
        for product, reason in reversed(reasons.items()):
            if reason:
                found.append(Left(product, reason))
            elif product in free:
                free.remove(product)
                found.append(choice := self._best(product, outline, free, known))
                free.difference_update(choice.region.products if isinstance(choice, Taken) else ())
        return found

    def refusal(self, product: Node) -> str | None:
        """A reason to leave it, whatever is around it."""
        tensor, nodes = value_of(product), (product, *product.all_input_nodes)
        if tensor.dtype not in _FLOATS:
            return f"it is {tensor.dtype}, and the backend takes floats"
        if not all(map(has_example, nodes)):
            return "a size depends on a tensor's values"
        if not all(map(elements_of, (product, *operands_of(product)))):
            return "it is empty"
        if torch_compiler.wraps_in_cpp():
            return "Inductor's C++ wrapper is on"
        if reason := product.meta.get(LEFT_BECAUSE):
            return str(reason)
        if self._takes_all(product):
            return None
        if not (target := self._target(product)):
            return f"it is on {tensor.device}, where the backend does not run"
        if target.generation != _HOPPER:
            return f"there is no cost model for {target.name}"
        if tensor.dtype.itemsize > 2 and not self._options_for(product).precision:
            return f"cuBLAS is faster on exact {str(tensor.dtype).removeprefix('torch.')}"
        return None

    def _takes_all(self, product: Node) -> bool:
        on_the_host = str(self.options.device).partition(":")[0] in ("cpu", "emulator")
        return on_the_host and value_of(product).device.type == "cpu"

    def _target(self, product: Node) -> Target | None:
        device, (kind, _, number) = value_of(product).device, (self.options.device or "cuda").partition(":")
        if device.type == "cuda" and kind == "cuda" and int(number or device.index) == device.index:
            return None if torch.version.hip else driver.device(device.index).target
        return self.instead_of_the_host if device.type == "cpu" else None

    def _options_for(self, product: Node) -> Options:
        if value_of(product).dtype is not torch.float32:
            return replace(self.options, precision=None)
        follows_torch = not self.options.precision and not self._takes_all(product)
        return replace(self.options, precision="tf32") if follows_torch and self.allows_tf32 else self.options

    def _best(
        self, product: Node, outline: Outline, free: set[Node], known: dict[Hashable, _Lowered | str]
    ) -> Taken | Left:
        options, target = self._options_for(product), None if self._takes_all(product) else self._target(product)
        alike = {other for other in free if _are_alike(other, product)}
        weighed, refusal = [], "there is no cost model for its kernel"
        for region in regions_of(product, outline, alike):
            lowered = _lowered(region, target, options, known)
            if isinstance(lowered, str):
                refusal = f"its region cannot be lowered: {lowered}"
            elif not target:
                return Taken(region, text_of(lowered.program, options), None)
            elif lowered.microseconds and (times := times_of(region, lowered.microseconds, outline, target, options)):
                weighed.append((times, region, lowered.program))
        if not weighed:
            return Left(product, refusal)
        times, region, program = max(weighed, key=lambda one: one[0].gain)
        if times.gain > _LEAST_GAIN * times.inductors:
            return Taken(region, text_of(program, options), times)
        if len(region.own) == 1:
            return Left(product, "nothing after it gains from fusing")
        return Left(product, f"it would take {times.ours:.1f} us, against Inductor's {times.inductors:.1f}")


def _are_alike(one: Node, other: Node) -> bool:
    return bool(value_of(one).dtype is value_of(other).dtype and value_of(one).device == value_of(other).device)


def _lowered(
    region: Region, target: Target | None, options: Options, known: dict[Hashable, _Lowered | str]
) -> _Lowered | str:
    """Or else why it cannot be."""
    key = None
    try:
        if (key := (lowering.signature_of(region), target)) not in known:
            program = lowering.program_of(region)
            layouts = [lowering.layout_of(value_of(node)) for node in lowering.arrays_of(region)]
            chain, layouts, _ = Lowered.of(program, layouts)
            known[key] = _Lowered(program, target and microseconds(chain, layouts, target, options))
        if isinstance(found := known[key], _Lowered):
            lowering.check_symbols(found.program, region)
        return found
    except Error as error:
        reason = getattr(error, "cause", str(error))
        known.setdefault(key, reason)
        return reason
