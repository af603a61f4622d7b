"""Loops over the windows of a fusion, in full or as a few samples.

Along one axis, the windows of a loop differ only in where they start. So the planner, which would spend far longer on
thousands of them than the device does, plans a few iterations and extrapolates: see plan/loops.py.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

from tilemm.fusion.chain import ALIGNMENT
from tilemm.fusion.windows import Box
from tilemm.ir.shapes import Shape

FEWEST_SAMPLED = 32  # iterations. Fewer are quick to plan one by one.

# From a fusion's shape and a window's, to windows in their order. Each has its iteration's number if that is a sample.
Loop = Callable[[Shape, Shape], Iterator[tuple[Box, int | None]]]


def every_window(shape: Shape, window: Shape) -> Iterator[tuple[Box, int | None]]:
    return ((box, None) for box in itertools.product(*map(_cuts, shape, window)))


def sampled_windows(shape: Shape, window: Shape) -> Iterator[tuple[Box, int | None]]:
    """Along the axis with most windows, it gives the first and the last iteration, and three samples of the rest.

    Those two are unlike the rest: the first can start what the others continue, and the last can be shorter.
    """
    cuts = list(map(_cuts, shape, window))
    axis = max(range(len(cuts)), key=lambda axis: len(cuts[axis]))
    # An iteration takes so many windows that every array has the same alignment in each.
    together = ALIGNMENT // math.gcd(ALIGNMENT, window[axis])
    iterations = [cuts[axis][first : first + together] for first in range(0, len(cuts[axis]), together)]
    if len(iterations) < FEWEST_SAMPLED:
        yield from every_window(shape, window)
        return
    last = len(iterations) - 1
    for outer in itertools.product(*cuts[:axis]):
        for number in (0, 1, 2, last - 1, last):
            for inner in itertools.product(iterations[number], *cuts[axis + 1 :]):
                yield (*outer, *inner), number if 0 < number < last else None


def _cuts(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]
