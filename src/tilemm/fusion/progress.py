"""How far the cut has come: which jobs are done, which are ready, and where the values so far can be had."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import TypeVar

from tilemm.fusion.agenda import Agenda
from tilemm.fusion.buffers import Home
from tilemm.fusion.emitter import Emitter
from tilemm.fusion.jobs import Job, Jobs
from tilemm.fusion.views import Access, View
from tilemm.ir.dtypes import DType
from tilemm.ir.primitives import Array, Convert

Key = TypeVar("Key")


class Progress:
    def __init__(self, jobs: Jobs, chunked_buffers: Collection[int]) -> None:
        self.jobs, self._chunked_buffers = jobs, chunked_buffers
        self.done = 0
        self.ready: list[Job] = []  # the earliest in the program first
        self.waiting = Agenda[Job]()
        self.homes: dict[int, Home] = {}  # the nodes that are in memory unrounded
        self.in_registers: dict[int, tuple[Emitter, View]] = {}  # and those that an earlier launch could store
        self._rounded_due = Agenda[tuple[tuple[int, DType], Home]]()
        self._required_due = Agenda[tuple[int, Home]]()
        self.advance(0)

    def advance(self, finished: int) -> None:
        """Takes note of these finished jobs and of any new ones."""
        jobs = self.jobs
        new = jobs.all[self.waiting.added :]
        finished |= sum(job.bit for job in new if 0 in job.shape)
        self.done |= finished
        for job in new:
            self.waiting.add(job, jobs.needs(job), self.done)
        ready = (*self.ready, *self.waiting.newly_ready(finished, self.done))
        self.ready = sorted((job for job in ready if not job.bit & self.done), key=lambda job: job.node or 0)

        def now_stored(homes: Mapping[Key, Home], due: Agenda[tuple[Key, Home]]) -> list[tuple[Key, Home]]:
            for entry in itertools.islice(homes.items(), due.added, None):
                due.add(entry, entry[1].jobs, self.done)
            return due.newly_ready(finished, self.done)

        for (position, dtype), home in now_stored(jobs.rounded, self._rounded_due):
            node = jobs.nodes[position]
            unrounded = dtype is node.dtype.compute or (isinstance(node.op, Convert) and dtype is node.dtype)
            if unrounded and not isinstance(node.op, Array) and home.access.buffer not in self._chunked_buffers:
                self.homes.setdefault(position, home)
        self.homes.update(now_stored(jobs.required, self._required_due))

    def access_to(self, position: int) -> Access:
        """If the node is only in an earlier launch's registers, that launch now stores it too."""
        if position not in self.homes:
            node, (emitter, view) = self.jobs.nodes[position], self.in_registers[position]
            access = self.jobs.new_buffer(position, node.dtype if isinstance(node.op, Convert) else node.dtype.compute)
            emitter.write((position, view), access.through(view))
            self.homes[position] = Home(access, 0)
        return self.homes[position].access
