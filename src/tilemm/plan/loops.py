"""Fills in the launches of a loop, of which only three iterations were planned: see fusion/loops.py.

From one iteration to the next, each address and each number among the parameters moves by a fixed step. The first two
samples give the steps, and the third checks them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tilemm.plan.launch import Launch
from tilemm.plan.parameters import Parameters


def with_all_iterations(launches: Sequence[Launch], iterations: Sequence[int | None]) -> tuple[Launch, ...] | None:
    """`iterations` has the number of each launch that is part of a sample. None if the steps of a loop vary."""
    pairs = itertools.groupby(zip(iterations, launches, strict=True), key=lambda pair: pair[0])
    groups = ((number, [launch for _, launch in group]) for number, group in pairs)
    found: list[Launch] = []
    for number, first in groups:
        if number is None:
            found += first
            continue
        (_, second), (last_number, last) = next(groups), next(groups)
        assert last_number is not None
        if list(map(_fixed_part, first)) != list(map(_fixed_part, second)):
            return None
        for steps in range(last_number - number + 1):
            latest = [_extrapolated(one, following, steps) for one, following in zip(first, second, strict=True)]
            found += latest
        if latest != last:
            return None
    return tuple(found)


def _fixed_part(launch: Launch) -> Launch:
    data, pointers, maps = launch.parameters.data, launch.parameters.pointers, launch.parameters.maps
    parameters = replace(
        launch.parameters,
        data=bytes(len(data)),
        pointers=tuple((place, buffer, 0) for place, buffer, _ in pointers),
        maps=tuple((place, replace(tensor_map, offset=0)) for place, tensor_map in maps),
    )
    return replace(launch, parameters=parameters)


def _extrapolated(launch: Launch, following: Launch, steps: int) -> Launch:
    own, other = launch.parameters, following.parameters

    def moved(start: int, after_a_step: int) -> int:
        return start + steps * (after_a_step - start)

    data = own.data
    if data != other.data:  # as one long integer, all its fields move at once
        whole = moved(int.from_bytes(data, "little"), int.from_bytes(other.data, "little"))
        data = (whole % (1 << 8 * len(data))).to_bytes(len(data), "little")
    pointers = [
        (place, buffer, moved(offset, next_offset))
        for (place, buffer, offset), (_, _, next_offset) in zip(own.pointers, other.pointers, strict=True)
    ]
    maps = [
        (place, one if one.offset == next_one.offset else replace(one, offset=moved(one.offset, next_one.offset)))
        for (place, one), (_, next_one) in zip(own.maps, other.maps, strict=True)
    ]
    return replace(launch, parameters=Parameters(data, tuple(pointers), tuple(maps), own.scalars))
