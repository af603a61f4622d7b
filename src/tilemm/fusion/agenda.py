"""Tells what has become ready as jobs are done, without looking at everything that still waits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


def numbers_in(jobs: int) -> Iterator[int]:
    """A set of jobs is an int, in which bit n stands for job n."""
    while jobs:
        lowest = jobs & -jobs
        yield lowest.bit_length() - 1
        jobs ^= lowest


class Agenda(Generic[Item]):
    """Each item waits for a set of jobs, and is filed under one of them that is not done."""

    def __init__(self) -> None:
        self.added = 0
        self._ready: list[Item] = []
        self._filed: dict[int, list[tuple[Item, int]]] = {}

    def add(self, item: Item, jobs: int, done: int) -> None:
        self.added += 1
        self._file(item, jobs & ~done)

    def filed_under(self, jobs: int) -> list[Item]:
        """Among them is every item that waits for these jobs alone."""
        return [item for number in numbers_in(jobs) for item, _ in self._filed.get(number, ())]

    def newly_ready(self, finished: int, done: int) -> list[Item]:
        for number in numbers_in(finished):
            for item, jobs in self._filed.pop(number, ()):
                self._file(item, jobs & ~done)
        ready, self._ready = self._ready, []
        return ready

    def _file(self, item: Item, jobs: int) -> None:
        if jobs:
            self._filed.setdefault(next(numbers_in(jobs)), []).append((item, jobs))
        else:
            self._ready.append(item)
