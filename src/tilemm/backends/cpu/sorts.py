"""The sort of a mixture's ids, and a top-k."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilemm.backends.cpu.blocks import PART_ELEMENTS, blocks_of, view_of, whole
from tilemm.fusion.chain import Selection
from tilemm.ir.primitives.ranks import first_in_order
from tilemm.ir.primitives.routing import sorted_parts
from tilemm.plan.problem import Problem


def sort_by_expert(problem: Problem, experts: int, addresses: Sequence[int]) -> None:
    ids = view_of(problem.inputs[0], problem.sizes, addresses)[0, 0]
    for result, part in zip(problem.results, sorted_parts(ids, experts).values(), strict=True):
        view_of(result._replace(strides=(1,)), (part.size,), addresses)[:] = part.ravel()


def select(problem: Problem, selection: Selection, addresses: Sequence[int]) -> None:
    rows = view_of(problem.inputs[0], problem.sizes, addresses)
    results = [view_of(result, (*problem.sizes[:3], 1), addresses)[:, :, :, 0] for result in problem.results]
    columns = selection.first + np.arange(problem.n)
    for part in blocks_of(whole(problem.sizes[:3]), (1, 1, max(1, PART_ELEMENTS // problem.n))):
        own = {"values": rows[part], "indices": np.broadcast_to(columns, rows[part].shape)}
        if selection.first:  # equal values must be in the order of their indices
            in_order = (..., slice(None, None, -1 if selection.last_wins else 1))
            pairs = zip(own.items(), results, strict=True)
            own = {name: np.concatenate([so_far[part][in_order], new], -1) for (name, new), so_far in pairs}
        winners = first_in_order(own["values"], selection.kept, selection.descends, selection.last_wins)
        for name, result in zip(selection.parts, results, strict=True):
            result[part] = np.take_along_axis(own[name], winners, -1)
