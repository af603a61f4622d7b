"""A chain that is ready to run on one set of layouts, with the allocators and the stream of the arrays' library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tilemm.backends.cuda import driver
from tilemm.interop.base import HOST, Adapter
from tilemm.options import Options
from tilemm.runtime.lowered import Lowered
from tilemm.runtime.placement import backend_for


class Runner:
    def __init__(self, adapter: Adapter, device: int, lowered: Lowered, options: Options) -> None:
        self.lowered, chain = lowered, lowered.chain
        executable = backend_for(options.device, device).prepare(chain, lowered.layouts, options)
        self._run = executable.run
        self.allocators = [adapter.allocator(result.shape, result.dtype, device) for result in lowered.results]
        workspace = executable.workspace_bytes
        self._allocate_workspace = adapter.workspace_allocator(workspace, device) if workspace else None
        self._stream = adapter.stream_getter(device)
        self._awaited = driver.device(device) if adapter.waits and device != HOST else None

    def scalars(self, numbers: Sequence[Any]) -> list[Any]:
        return self.lowered.scalars(numbers) if numbers else self._constants

    @cached_property
    def _constants(self) -> list[Any]:
        return self.lowered.scalars(())

    def run(self, addresses: list[int], scalars: Sequence[Any], has_outs: bool = False) -> list[Any]:
        """Appends to `addresses`. It returns the results that it allocates, which with outs is none."""
        results = []
        if not has_outs:
            for allocate in self.allocators:
                result, address = allocate()
                results.append(result)
                addresses.append(address)
        if self._allocate_workspace:
            # The allocator keeps it from other streams' use until this stream's work is done.
            _workspace, address = self._allocate_workspace()
            addresses.append(address)
        self._run(addresses, scalars, self._stream())
        if self._awaited:
            self._awaited.synchronize(self._stream())
        return results

    def bound_to(self, scalars: Sequence[Any]) -> Callable[[list[int]], Any] | None:
        """`run` for one result, with its choices made beforehand. None where it has more to do."""
        if len(self.allocators) != 1 or self._allocate_workspace or self._awaited:
            return None
        (allocate,), launch, stream = self.allocators, self._run, self._stream

        def run(addresses: list[int]) -> Any:
            result, address = allocate()
            addresses.append(address)
            launch(addresses, scalars, stream())
            return result

        return run
