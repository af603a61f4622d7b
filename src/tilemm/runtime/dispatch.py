"""The warm path: a dictionary look-up, an allocation, and a launch.

There are two ways to the same Ready. The general one reads the arguments in Python. Once it has taken a call, the
library's quick reader, if it has one, finds the Ready for later calls like it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilemm.autodiff.passes import Gradient
from tilemm.errors import ShapeError, TraceError
from tilemm.interop.base import QuickReader
from tilemm.interop.registry import ADAPTERS
from tilemm.ir.primitives import Number
from tilemm.options import Options
from tilemm.plan.planner import plan
from tilemm.plan.target import Target
from tilemm.runtime.arguments import Flattened, InsideTrace, adapter_of
from tilemm.runtime.binding import MAX_VARIANTS, Binder, Binding, ProgramBinder
from tilemm.runtime.eager_passes import EagerPasses, PreparedPasses
from tilemm.runtime.effects import Effects
from tilemm.runtime.lowered import Lowered
from tilemm.runtime.outs import outs_of
from tilemm.runtime.overlap import Hazards, any_overlap
from tilemm.runtime.placement import backend_for
from tilemm.runtime.runner import Runner
from tilemm.tracing.dialect import Dialect
from tilemm.tracing.outside import changed_while_traced
from tilemm.tracing.pytree import leaves
from tilemm.tracing.trace import Trace, inline

_MAX_SIGNATURES = 4096
_ONE_ARRAY = 0  # as a trace's form, which has each result's number in its place
_NO_READER = QuickReader(lambda args, kwargs, out: None, lambda: None)


def _returning(trace: Trace) -> Callable[[Sequence[Any]], Any]:
    """From the results to what the function returns: `trace.returned`, or for the usual forms something quicker."""
    form = trace.form
    if form == _ONE_ARRAY:
        return operator.itemgetter(0)
    is_flat = type(form) in (list, tuple) and list(form) == list(range(len(trace.program.results)))
    return type(form) if is_flat else trace.returned


class Ready:
    """Everything that calls with the same key share."""

    def __init__(self, binding: Binding, options: Options, passes: PreparedPasses | None, has_out: bool) -> None:
        self.binding, self.passes, trace = binding, passes, binding.trace
        self.returned = _returning(trace)
        self.effects = None
        if trace.writes or trace.enables_gradients or trace.takes_seed:
            bare = Dispatcher(ProgramBinder(trace.program), replace(options, out_dtype=None), heeds_modes=False)
            self.effects = Effects(binding, bare.call)
        elif passes is None:
            self.runner = Runner(binding.adapter, binding.device, binding.lowered, options)
            if has_out:
                self.hazards = Hazards(binding.chain, binding.layouts)
        self._watches = trace.watches
        self._latest: tuple[list[Any], list[Any]] | None = None  # numbers, and their scalars
        self._fixed_scalars: list[Any] | None = None
        if not trace.program.inputs(Number):
            self._fixed_scalars = self.scalars([])
        self.at_once: Callable[[list[int]], Any] | None = None  # the whole call, where only its addresses vary
        is_plain = trace.form == _ONE_ARRAY and not (self.effects or passes or has_out or self._watches)
        if is_plain and self._fixed_scalars is not None:
            self.at_once = self.runner.bound_to(self._fixed_scalars)

    def scalars(self, numbers: list[Any]) -> list[Any] | None:
        """What the runner takes for this call's numbers, or else those. None if the call needs another trace."""
        if self._fixed_scalars is not None:
            for watch in self._watches:
                if not watch.holds():
                    return None
            return self._fixed_scalars
        if (outside := self.binding.trace.outside_numbers()) is None:
            return None
        numbers, latest = numbers + outside, self._latest
        if latest and all(map(operator.is_, numbers, latest[0])):  # not ==, by which -0.0 is 0.0
            return latest[1]
        if (values := self.binding.lowered.numbers.evaluate(numbers)) is None:
            return None
        scalars = numbers if self.passes or self.effects else self.binding.lowered.scalars_from(values)
        self._latest = numbers, scalars
        return scalars


class Dispatcher:
    """Calls one function under one set of options."""

    def __init__(self, binder: Binder, options: Options, heeds_modes: bool = True) -> None:
        """Beneath a framework's own dispatcher, its modes have had their say already."""
        self.binder, self.options, self._heeds_modes = binder, options, heeds_modes
        self.variables: list[Any] = []  # that torch.compile must watch: see frameworks/torch/dynamo.py
        self._ready: dict[tuple[Any, ...], list[Ready]] = {}
        self._quick_reader = _NO_READER
        self._quickly_ready: dict[tuple[bytes, Any], Ready] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        read, mode = self._quick_reader
        ready = scalars = None
        if (found := read(args, kwargs, out)) and (ready := self._quickly_ready.get((found[0], mode()))):
            _, arrays, addresses, numbers = found
            if at_once := ready.at_once:
                return at_once(addresses)
            scalars = ready.scalars(numbers)
        if ready is None or scalars is None:
            try:
                flat = Flattened(args, kwargs)
            except InsideTrace:
                if out is not None:
                    raise TraceError("out= cannot be used inside a fused function. Return the value instead.") from None
                return inline(self.binder.function, args, kwargs, self.options.out_dtype, self.options.precision)
            ready, scalars, arrays, addresses = self._find(args, kwargs, out, flat)

        # The arrays and their addresses are the arguments', and then the outs'.
        if ready.effects:
            given = [leaf for leaf in leaves((args, kwargs)) if type(leaf) in ADAPTERS]
            results = ready.effects.call(given, addresses, scalars, outs_of(out))
        elif out is not None:
            results = self._run_into(ready, arrays, addresses, scalars, outs_of(out), (args, kwargs))
        elif ready.passes:
            results = ready.binding.adapter.record(EagerPasses(ready.passes, addresses, scalars), arrays)
        else:
            results = ready.runner.run(addresses, scalars)
        return ready.returned(results)

    def bind(
        self, args: Any, kwargs: Any, out: Any, flat: Flattened | None = None, dialect: Dialect | None = None
    ) -> Binding:
        return self.binder.bind(args, kwargs, out, self.options.out_dtype, flat, dialect, self.options.batch_invariant)

    def explain(
        self, args: Any, kwargs: Any, out: Any, dialect: Dialect | None = None, target: Target | None = None
    ) -> str:
        binding, options = self.bind(args, kwargs, out, dialect=dialect), self.options

        def launches(lowered: Lowered) -> str:
            if target:
                return str(plan(lowered.chain, lowered.layouts, target, options))
            return backend_for(options.device, binding.device).explain(lowered.chain, lowered.layouts, options)

        if passes := self._passes(binding, Flattened(args, kwargs), out):
            return "\n".join(f"{name}: {launches(lowered)}" for name, lowered in passes.lowered().items())
        return launches(binding.lowered)

    def gradients(self, args: Any, kwargs: Any, wanted: tuple[int, ...], upstream: Sequence[Any]) -> list[Any]:
        """Both passes at once, for a library that keeps nothing between them. One entry for each array."""
        flat = Flattened(args, kwargs)
        flat.key.append(("gradients", wanted))
        ready, numbers = self._look_up(args, kwargs, None, flat, wanted)
        assert ready.passes
        passes = EagerPasses(ready.passes, flat.addresses, numbers)
        return passes.backward(passes.forward(flat.arrays)[1], upstream)

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, flat: Flattened
    ) -> tuple[Ready, list[Any], list[Any], list[int]]:
        """The general way. It also gives the call's scalars, arrays and addresses."""
        if self._heeds_modes and flat.adapter:
            flat.key.append(flat.adapter.mode())
        arrays, addresses = flat.arrays, flat.addresses
        if out is not None:
            targets = [adapter.read(one) if (adapter := adapter_of(one)) else (None, 0, None) for one in outs_of(out)]
            flat.key.append(("out", *[target[2] for target in targets]))
            arrays = arrays + [target[0] for target in targets]
            addresses = addresses + [target[1] for target in targets]
        quick_key = None
        if flat.adapter and (quick := flat.adapter.quick_reader(self._heeds_modes)):
            self._quick_reader = quick
            if (mode := quick.mode()) is not None and (found := quick.read(args, kwargs, out)):
                quick_key = found[0], mode  # now, since tracing runs the user's code
        ready, scalars = self._look_up(args, kwargs, out, flat)
        if quick_key and not ready.binding.lowered.has_complex_arrays:  # that key misses a lazy conjugate
            self._quickly_ready[quick_key] = ready
        return ready, scalars, arrays, addresses

    def _run_into(
        self,
        ready: Ready,
        arrays: list[Any],
        addresses: list[int],
        scalars: list[Any],
        outs: Sequence[Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
    ) -> Sequence[Any]:
        adapter, first = ready.binding.adapter, len(arrays) - len(outs)
        targets = arrays[first:]  # each is its out, or else a copy
        for out in outs:
            adapter.check_writable(out)
        if len(outs) > 1 and any_overlap(addresses[first:], ready.binding.layouts[first:]):
            raise ShapeError("Two of the arrays in out share memory. Give each result an array of its own.")

        if all(map(operator.is_, targets, outs)) and not ready.hazards(addresses):
            ready.runner.run(addresses, scalars, has_outs=True)
            for out in outs:
                adapter.note_write(out)
            return outs
        # An out overlaps an input, or cannot be written through its address.
        temporaries = [allocate()[0] for allocate in ready.runner.allocators]
        self.call(*arguments, temporaries)
        for out, target, temporary in zip(outs, targets, temporaries, strict=True):
            if target is out:
                _COPY.call((temporary,), {}, out)
            else:
                out[...] = temporary
        return outs

    def _look_up(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, flat: Flattened, wanted: Sequence[int] = ()
    ) -> tuple[Ready, list[Any]]:
        for ready in self._ready.get(key := tuple(flat.key), ()):
            if (scalars := ready.scalars(flat.numbers)) is not None:
                return ready, scalars
        binding = self.bind(args, kwargs, out, flat)
        ready = Ready(binding, self.options, self._passes(binding, flat, out, wanted), out is not None)
        if (scalars := ready.scalars(flat.numbers)) is None:
            raise changed_while_traced()
        if len(self._ready) >= _MAX_SIGNATURES:
            self._ready.clear()
            self._quickly_ready.clear()
        self._ready[key] = [ready, *self._ready.get(key, [])[: MAX_VARIANTS - 1]]
        return ready, scalars

    def _passes(self, binding: Binding, flat: Flattened, out: Any, wanted: Sequence[int] = ()) -> PreparedPasses | None:
        """None unless an array wants a gradient."""
        named = enumerate(zip([*flat.arrays, *outs_of(out)], binding.names, strict=True))
        wanted = wanted or [number for number, (array, name) in named if binding.adapter.wants_gradient(array, name)]
        if not wanted:
            return None
        if out is not None:
            raise TraceError(
                f"{binding.names[wanted[0]]} requires a gradient, and a call with out= records none. "
                "Omit out=, or call under torch.no_grad()."
            )
        outside = binding.trace.outside_numbers()
        if outside is None or binding.lowered.numbers.evaluate(numbers := flat.numbers + outside) is None:
            raise changed_while_traced()
        shapes = [layout.shape for layout in binding.lowered.arrays]
        return PreparedPasses(binding, self.options, Gradient(binding.trace.program, shapes, numbers, wanted))


_COPY = Dispatcher(Binder(lambda values: values), Options())
