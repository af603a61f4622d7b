"""A call whose function does more than return: it changes arguments in place, switches gradients on, or draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from tilemm.errors import ShapeError, TraceError
from tilemm.runtime.binding import Binding
from tilemm.runtime.overlap import any_overlap, overlaps_itself


class Effects:
    def __init__(self, binding: Binding, run: Callable[[tuple[Any, ...], dict[str, Any], Any], Any]) -> None:
        """`run` calls the bare Program, with its arrays and numbers, no keywords, and an `out`."""
        self._binding, self._run = binding, run
        results = binding.lowered.results
        self._allocators = [binding.adapter.allocator(result.shape, result.dtype, binding.device) for result in results]
        for write in binding.trace.writes:
            name, layout = binding.names[write.array], binding.lowered.arrays[write.array]
            if overlaps_itself(layout):
                raise ShapeError(f"The function changes {name} in place, but its elements share memory. Pass a copy.")
            if (shape := results[write.result].shape) != layout.shape:
                raise ShapeError(f"The function changes {name} in place, to {shape}, but {name} is {layout.shape}.")

    def call(self, arrays: Sequence[Any], addresses: Sequence[int], numbers: list[Any], outs: Sequence[Any]) -> Any:
        """`arrays` are the caller's own objects."""
        binding = self._binding
        adapter, trace = binding.adapter, binding.trace
        self._check(arrays, addresses)
        rest = [adapter.seed(arrays[0]), *numbers] if trace.takes_seed else numbers
        with adapter.enabling_gradients() if trace.enables_gradients else nullcontext():
            if not outs and any(map(adapter.wants_gradient, arrays, binding.names)):
                return adapter.run_and_write(trace.writes, lambda given: self._run((*given, *rest), {}, None), arrays)
            targets = dict(enumerate(outs)) | {write.result: arrays[write.array] for write in trace.writes}
            every = [targets[i] if i in targets else allocate()[0] for i, allocate in enumerate(self._allocators)]
            return self._run((*arrays, *rest), {}, every)

    def _check(self, arrays: Sequence[Any], addresses: Sequence[int]) -> None:
        names, layouts = self._binding.names, self._binding.layouts
        for array, _, _, read_later in self._binding.trace.writes:
            try:
                self._binding.adapter.check_writable(arrays[array])
            except ShapeError:
                raise ShapeError(
                    f"The function changes {names[array]} in place, but it is read-only. Pass a copy."
                ) from None
            for other in read_later:
                if any_overlap((addresses[array], addresses[other]), (layouts[array], layouts[other])):
                    raise shared_memory(names[array], names[other])


def shared_memory(written: str, other: str) -> TraceError:
    return TraceError(
        f"The function changes {written} in place and then uses {other}, which shares its memory. "
        "Pass one array, and take both views of it inside the function."
    )
