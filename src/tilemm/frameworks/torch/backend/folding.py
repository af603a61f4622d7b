"""Decides which norms fold into the products around them, by choosing regions with the norms folded and without."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tilemm.frameworks.torch.backend.choosing import Chooser, Taken
from tilemm.frameworks.torch.backend.costs import time_after
from tilemm.frameworks.torch.backend.norms import Norm, move_scale, norms_in
from tilemm.frameworks.torch.backend.outline import Outline
from tilemm.plan.estimates import SHORTEST_KERNEL


def fold_norms(graph: Graph, chooser: Chooser) -> None:
    policy = chooser.policy
    norms = [norm for norm in norms_in(graph) if not any(map(policy.refusal, (norm.before, *norm.after)))]
    if any(policy.target(norm.before) for norm in norms):
        norms = _paying(graph, norms, chooser)
    _fold(graph, norms)


def _paying(graph: Graph, norms: Sequence[Norm], chooser: Chooser) -> list[Norm]:
    twins: dict[Node, Node] = {}
    trial = Graph()
    for node in graph.nodes:
        twins[node] = trial.node_copy(node, twins.__getitem__)
    replaced = _fold(trial, [map_arg(norm, twins.__getitem__) for norm in norms])
    now, then = _Estimate(graph, chooser), _Estimate(trial, chooser)

    def gain(products: Sequence[Node]) -> float:
        return now.of(products) - then.of([replaced.get(twins[node], twins[node]) for node in products])

    return [norm for norm in norms if gain([norm.before]) + gain(norm.after) > SHORTEST_KERNEL]


def _fold(graph: Graph, norms: Sequence[Norm]) -> dict[Node, Node]:
    """Gives the new product for each that has gone. The last norm goes first, since it can read an earlier one's."""
    return {old: new for norm in reversed(norms) for old, new in zip(norm.after, move_scale(graph, norm), strict=True)}


class _Estimate:
    def __init__(self, graph: Graph, chooser: Chooser) -> None:
        self._outline = Outline(graph)
        self._regions = {
            product: (choice.region.products, choice.times.gain)
            for choice in chooser.choices(self._outline)
            if isinstance(choice, Taken) and choice.times
            for product in choice.region.products
        }

    def of(self, products: Collection[Node]) -> float:
        """The microseconds of these products and their maths, above those that cuBLAS needs for them alone."""
        gains = dict(self._regions.get(product, ((product,), 0.0)) for product in products)
        return sum(time_after(together, self._outline) - gain for together, gain in gains.items())
