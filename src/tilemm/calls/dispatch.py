"""The warm path: a dictionary look-up, an allocation, and a launch."""

from __future__ import annotations

from typing import Any

from tilemm.calls.arguments import Flattened, InsideTrace, adapter_of
from tilemm.calls.binding import MAX_VARIANTS, Binder, Binding
from tilemm.calls.overlap import Hazards
from tilemm.calls.placement import backend_for
from tilemm.errors import TraceError
from tilemm.plan.options import Options
from tilemm.program.dtypes import UINT8
from tilemm.program.rounding import convert_number
from tilemm.program.trace import inline

_MAX_SIGNATURES = 4096


class Ready:
    """Everything that calls with the same key share."""

    def __init__(self, binding: Binding, options: Options, has_out: bool) -> None:
        self.adapter = adapter = binding.adapter
        backend = backend_for(options.device, binding.device)
        self.executable = backend.prepare(binding.stage, binding.arrays, binding.result, options)
        self.hazards = Hazards(binding.stage, binding.arrays, binding.result) if has_out else None
        self.allocate = adapter.allocator(binding.result.shape, binding.result.dtype, binding.device)
        workspace = self.executable.workspace_bytes
        self.allocate_workspace = adapter.allocator((workspace,), UINT8, binding.device) if workspace else None
        self.stream = adapter.stream_getter(binding.device)
        self.binding = binding
        trace = binding.trace
        self.reads_outside = bool(trace.variables or trace.selectors)
        varies = self.reads_outside or any(node.op == "number" for node in trace.program.nodes)
        self.fixed_scalars: list[Any] | None = None
        if not varies:
            self.fixed_scalars = self.scalars([])

    def scalars(self, numbers: list[Any]) -> list[Any] | None:
        """The kernel's scalars for this call, or None if its numbers need another trace."""
        if self.fixed_scalars is not None:
            return self.fixed_scalars
        if self.reads_outside:
            if (outside := self.binding.trace.outside_numbers()) is None:
                return None
            numbers = numbers + outside
        values = self.binding.numbers.evaluate(numbers)
        return None if values is None else [convert_number(values[node], dtype) for node, dtype in self.binding.stage.scalars]


class Dispatcher:
    """Calls one function under one set of options."""

    def __init__(self, binder: Binder, options: Options) -> None:
        self.binder, self.options = binder, options
        self._ready: dict[tuple[Any, ...], list[Ready]] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        try:
            flat = Flattened(args, kwargs)
        except InsideTrace:
            if out is not None:
                raise TraceError("out= cannot be used inside a fused function. Return the value instead.") from None
            return inline(self.binder.function, args, kwargs, self.options.out_dtype)
        target = out_address = None
        if out is not None:
            adapter = adapter_of(out)
            target, out_address, out_key = adapter.read(out) if adapter else (None, 0, None)
            flat.key.append(("out", out_key))

        for ready in self._ready.get(tuple(flat.key), ()):
            if (scalars := ready.scalars(flat.numbers)) is not None:
                break
        else:
            ready, scalars = self._prepare(args, kwargs, out, flat)

        addresses = flat.addresses
        if out is None:
            result, out_address = ready.allocate()
        else:
            ready.adapter.check_writable(out)
            if target is not out or ready.hazards(addresses, out_address):  # type: ignore[misc, arg-type]
                return self._call_through_copy(args, kwargs, out, target, ready)
            result = out
        addresses.append(out_address)  # type: ignore[arg-type]
        if ready.allocate_workspace:
            # The allocator keeps it from other streams' use until this stream's work is done.
            _workspace, address = ready.allocate_workspace()
            addresses.append(address)
        ready.executable.run(addresses, scalars, ready.stream())
        if out is not None:
            ready.adapter.note_write(out)
        return result

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, flat: Flattened) -> tuple[Ready, list[Any]]:
        binding = self.binder.bind(args, kwargs, out, self.options.out_dtype)
        for array, name in zip([*flat.arrays, out], binding.names, strict=False):
            binding.adapter.check_inputs(array, name)
        ready = Ready(binding, self.options, out is not None)
        scalars = ready.scalars(flat.numbers)
        if scalars is None:
            raise TraceError("A global or closure variable of this function changed while it was traced. Pass it as an argument.")
        if len(self._ready) >= _MAX_SIGNATURES:
            self._ready.clear()
        key = tuple(flat.key)
        self._ready[key] = [ready, *self._ready.get(key, [])[: MAX_VARIANTS - 1]]
        return ready, scalars

    def _call_through_copy(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, target: Any, ready: Ready) -> Any:
        """For an `out` that overlaps an input, or that cannot be written through its address."""
        temporary = self.call(args, kwargs, ready.allocate()[0])
        if target is out:
            _COPY.call((temporary,), {}, out)
        else:
            out[...] = temporary
        return out


_COPY = Dispatcher(Binder(lambda values: values), Options())
