"""Runs the compile backend's passes without Inductor's code generation, which takes most of a compile's time."""

from collections import Counter
from functools import partial

import torch

from tilemm.frameworks.torch.backend.choosing import Left, Taken
from tilemm.frameworks.torch.backend.passes import rehearse
from tilemm.frameworks.torch.backend.policy import Policy
from tilemm.options import Options


class Rehearsed:
    """A compiled function, which keeps what the backend chose for each kind of graph."""

    def __init__(self, function, device="cpu", dynamic=None, fullgraph=True, **options):
        torch.compiler.reset()
        self.regions, self.reasons, self.graphs = {"Forward": [], "Backward": []}, [], Counter()
        backend = partial(rehearse, policy=Policy(Options(device=device).updated(options)), show=self._note)
        self._compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=fullgraph)

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    def _note(self, name, choices):
        self.graphs[name] += 1
        for choice in choices:
            if isinstance(choice, Left):
                self.reasons.append(choice.reason)
            elif isinstance(choice, Taken):
                self.regions[name].append(_summary(choice.region))
            else:
                self.graphs["heads"] += 1


def _summary(region):
    """Its count of products and of outputs, and the ops that it owns."""
    ops = {node.target.__name__.partition(".")[0] for node in region.own if node not in region.products}
    return len(region.products), len(region.outputs), ops - {"convert_element_type"}
