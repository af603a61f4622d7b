"""Decides, for each product of a graph, which region takes its place, if any."""

from __future__ import annotations

from collections.abc import Hashable, Set
from typing import NamedTuple

from torch.fx import Graph, Node

from tilemm.errors import Error
from tilemm.frameworks.torch.backend import lowering
from tilemm.frameworks.torch.backend.costs import Times, times_of
from tilemm.frameworks.torch.backend.nodes import value_of
from tilemm.frameworks.torch.backend.outline import Outline
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.frameworks.torch.backend.regions import Region, regions_of
from tilemm.frameworks.torch.op import text_of
from tilemm.ir.graph import Program
from tilemm.plan.estimates import microseconds
from tilemm.runtime.lowered import Lowered


class Taken(NamedTuple):
    region: Region
    text: str  # for the op
    times: Times | None  # None where every region is taken


class Left(NamedTuple):
    product: Node
    reason: str


def choices(graph: Graph, policy: Policy) -> list[Taken | Left]:
    """The last product's first. It has the first claim on the maths that it shares with earlier ones."""
    chooser = _Chooser(outline := Outline(graph), policy)
    reasons = {product: policy.refusal(product) for product in outline.products}
    free = {product for product, reason in reasons.items() if not reason}
    found: list[Taken | Left] = []
    for product, reason in reversed(reasons.items()):
        if reason:
            found.append(Left(product, reason))
        elif product in free:
            free.remove(product)
            found.append(choice := chooser.choose(product, free))
            free.difference_update(choice.region.products if isinstance(choice, Taken) else ())
    return found


class _Chooser:
    def __init__(self, outline: Outline, policy: Policy) -> None:
        self._outline, self._policy = outline, policy
        self._known: dict[Hashable, tuple[Program, float | None]] = {}

    def choose(self, product: Node, free: Set[Node]) -> Taken | Left:
        """The largest region that pays, or else why the largest does not."""
        options, target = self._policy.options_for(product), self._policy.target(product)
        reasons = []
        for region in regions_of(product, self._outline, free):
            try:
                program, ours = self._lowered(region)
            except Error as error:
                reasons.append(f"its region cannot be lowered, since {getattr(error, 'cause', error)}")
                continue
            times = times_of(region, ours, self._outline, target, options) if target and ours else None
            if not target or (times and times.pays):
                return Taken(region, text_of(program, options), times)
            if not times:
                reasons.append("there is no cost model for its kernel")
            elif len(region.own) == 1:
                reasons.append("nothing after it gains from fusing")
            else:
                reasons.append(f"it would take {times}")
        return Left(product, reasons[0])

    def _lowered(self, region: Region) -> tuple[Program, float | None]:
        """With the op's microseconds. Identical layers share both."""
        options, target = self._policy.options_for(region.products[0]), self._policy.target(region.products[0])
        if (key := (lowering.signature_of(region), target)) not in self._known:
            program = lowering.program_of(region)
            layouts = [lowering.layout_of(value_of(node)) for node in lowering.arrays_of(region)]
            lowered = Lowered.of(program, layouts)
            ours = microseconds(lowered.chain, lowered.layouts, target, options) if target else None
            self._known[key] = program, ours
        lowering.check_symbols(self._known[key][0], region)
        return self._known[key]
