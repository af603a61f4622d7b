"""Decides, for each product of a graph, which region takes its place, if any."""

from __future__ import annotations

from collections.abc import Hashable, Set
from contextlib import suppress
from typing import NamedTuple

from torch.fx import Graph, Node

from tilemm.errors import Error
from tilemm.frameworks.deferred import gradient_of
from tilemm.frameworks.torch.backend import lowering
from tilemm.frameworks.torch.backend.arguments import Arguments
from tilemm.frameworks.torch.backend.costs import Times, times_of, times_of_head
from tilemm.frameworks.torch.backend.head_calls import programs_of
from tilemm.frameworks.torch.backend.heads import Head, heads_in
from tilemm.frameworks.torch.backend.nodes import value_of
from tilemm.frameworks.torch.backend.outline import Outline
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.frameworks.torch.backend.regions import Region, regions_of
from tilemm.frameworks.torch.op_arguments import text_of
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


class Chooser:
    """Identical layers share a program and its estimate, for as long as one of these lives."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._known: dict[Hashable, tuple[Program, float | None]] = {}

    def choices(self, outline: Outline) -> list[Taken | Left]:
        """The last product's first. It has the first claim on the maths that it shares with earlier ones."""
        reasons = {product: self.policy.refusal(product) for product in outline.products}
        free = {product for product, reason in reasons.items() if not reason}
        found: list[Taken | Left] = []
        for product, reason in reversed(reasons.items()):
            if reason:
                found.append(Left(product, reason))
            elif product in free:
                free.remove(product)
                found.append(choice := self._choose(product, outline, free))
                free.difference_update(choice.region.products if isinstance(choice, Taken) else ())
        return found

    def _choose(self, product: Node, outline: Outline, free: Set[Node]) -> Taken | Left:
        """The largest region that pays, or else why the largest does not."""
        options, target = self.policy.options_for(product), self.policy.target(product)
        reasons = []
        for region in regions_of(product, outline, free):
            try:
                program, ours = self._lowered(region)
            except Error as error:
                reasons.append(f"its region cannot be lowered, since {getattr(error, 'cause', error)}")
                continue
            times = times_of(region, ours, outline, target, options) if target and ours else None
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
        """With the op's microseconds."""
        options, target = self.policy.options_for(region.products[0]), self.policy.target(region.products[0])
        arguments = Arguments(region.inputs)
        if (key := (lowering.signature_of(region), target)) not in self._known:
            arguments.check(program := lowering.program_of(region, arguments))
            lowered = Lowered.of(program, arguments.layouts)
            ours = microseconds(lowered.chain, lowered.layouts, target, options) if target else None
            self._known[key] = program, ours
        return self._known[key]


class TakenHead(NamedTuple):
    head: Head
    text: str
    text_of_logits: str
    times: Times | None


def chosen_heads(graph: Graph, policy: Policy) -> list[TakenHead]:
    """Of Dynamo's graph. The product of a head that is left can still have a region."""
    found = []
    for head in heads_in(graph):
        with suppress(Error):
            if not policy.refusal(head.product) and (taken := _weighed_head(head, policy)):
                found.append(taken)
    return found


def _weighed_head(head: Head, policy: Policy) -> TakenHead | None:
    options, target = policy.options_for(head.product), policy.target(head.product)
    arguments = Arguments(head.inputs)
    program, of_logits = programs_of(head, arguments)
    gradient = None
    if any(value_of(loss).requires_grad for loss in head.losses):
        wanted = tuple(number for number, node in enumerate(arguments.tensors) if value_of(node).requires_grad)
        gradient = gradient_of(program, tuple(layout.shape for layout in arguments.layouts), (), wanted)
    arguments.check(program)
    if gradient:
        arguments.check(gradient.forward, may_be_bounded=True)  # by the memory budget
    times = times_of_head(head, program, gradient, target, options) if target else None
    if target and not (times and times.pays):
        return None
    return TakenHead(head, text_of(program, options), text_of(of_logits, options), times)
