"""The cold path: checks a call's arrays, traces the function if need be, and lowers it for these shapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from tilemm.errors import DTypeError, ShapeError, TraceError
from tilemm.fusion.chain import Chain
from tilemm.interop.base import Adapter
from tilemm.interop.registry import ADAPTERS, SUPPORTED
from tilemm.ir.dtypes import INT64, ResultTypes
from tilemm.ir.graph import Program
from tilemm.ir.host_numbers import guards_hold
from tilemm.ir.primitives import Array, Number
from tilemm.ir.shapes import Shape, infer_shapes
from tilemm.ir.values import as_number
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.plan.tensors import Layout
from tilemm.runtime.arguments import Flattened, adapter_of
from tilemm.runtime.lowered import Lowered
from tilemm.runtime.outs import check_no_truncation, check_out, check_types, outs_of, readable_out, requantises
from tilemm.runtime.placement import common_device
from tilemm.tracing.dialect import Dialect
from tilemm.tracing.outside import selects_trace
from tilemm.tracing.pytree import leaves, named_leaves, structure, substituted
from tilemm.tracing.trace import ArraySpec, Trace, argument_names, trace

MAX_VARIANTS = 64  # traces of one function that differ only in the numbers they were specialised to
_SEED = Layout((), (), INT64)


@dataclass(frozen=True)
class Binding:
    """A function, bound to the layouts of one call."""

    adapter: Adapter
    device: int
    names: list[str]  # of the arrays, and then of the outs
    trace: Trace
    lowered: Lowered

    @property
    def chain(self) -> Chain:
        return self.lowered.chain

    @property
    def layouts(self) -> list[Layout]:
        """Of the arrays, and then of the results."""
        return self.lowered.layouts


class Specialised(NamedTuple):
    trace: Trace
    shapes: list[Shape]  # of the program's nodes


class Binder:
    """Holds one function's traces, which all its options share."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._traces: dict[Any, list[Trace]] = {}
        self._argument_names = cache(partial(argument_names, function))

    def bind(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        out: Any,
        dtype: ResultTypes,
        flat: Flattened | None = None,
        dialect: Dialect | None = None,
        batch_invariant: bool = False,
    ) -> Binding:
        """`flat` is the call's own reading of the arguments, whose addresses the plan must suit."""
        flat, asked = flat or Flattened(args, kwargs), dtype
        named = [*zip(self._argument_names(len(args)), args, strict=True), *kwargs.items()]
        names = [name for pair in named for name, leaf in named_leaves(*pair) if type(leaf) in ADAPTERS]
        if not names:
            raise TraceError(f"None of the arguments is an array. Pass {SUPPORTED} arrays, not lists or numbers.")
        outs = outs_of(out)
        arrays = [*flat.arrays, *map(readable_out, outs)]
        names += [f"out[{number}]" if outs is out else "out" for number in range(len(outs))]
        adapter = _common_adapter(names, arrays)
        descriptions = [adapter.describe(array, name) for array, name in zip(arrays, names, strict=True)]
        device = common_device(names, [description.device for description in descriptions])
        layouts = [description.layout for description in descriptions]
        given = layouts[len(flat.arrays) :]
        layouts = [x._replace(misalignment=at % VECTOR_BYTES) for x, at in zip(layouts, flat.addresses, strict=False)]
        if out is not None:
            types = tuple(layout.dtype for layout in given)
            check_types(types, dtype)
            dtype = types[0] if len(types) == 1 else types

        specs = iter(
            [ArraySpec(x.dtype, x.shape, adapter.class_of(array)) for x, array in zip(layouts, arrays, strict=False)]
        )
        args, kwargs = substituted((args, kwargs), lambda leaf: next(specs) if type(leaf) in ADAPTERS else leaf)
        found, shapes = self.trace(args, kwargs, dtype, dialect or adapter.dialect(arrays[0]))
        if not (adapter.truncates_into_out or requantises(found.program)):
            check_no_truncation(found.own_types, given, asked)
        for name, layout, result in zip(names[len(layouts) :], given, found.program.results, strict=False):
            check_out(name, layout, shapes[result])
        lowered = Lowered.of(found.program, [*layouts, _SEED] if found.takes_seed else layouts, given, batch_invariant)
        return Binding(adapter, device, names, found, lowered)

    def trace(self, args: Any, kwargs: Any, dtype: ResultTypes, dialect: Dialect) -> Specialised:
        """For arguments whose arrays are ArraySpecs. It traces only if no known trace holds."""
        key = structure((args, kwargs), _traced_as), dtype, dialect
        array_shapes, supplied = shapes_and_numbers((args, kwargs))
        known = self._traces.get(key, [])
        for found in known:
            try:
                shapes = infer_shapes(found.program, [*array_shapes, _SEED.shape])
            except ShapeError:  # perhaps only on a branch that these sizes do not take: tracing again will tell
                continue
            outside = found.outside_numbers()
            if outside is not None and guards_hold(found.program, shapes, supplied + outside):
                return Specialised(found, shapes)
        found = trace(self.function, args, kwargs, dtype, dialect)
        self._traces[key] = [found, *known[: MAX_VARIANTS - 1]]
        return Specialised(found, infer_shapes(found.program, [*array_shapes, _SEED.shape]))


class ProgramBinder(Binder):
    """For a Program that was traced earlier. Its arguments are its arrays and then its numbers, and it gives a list."""

    def __init__(self, program: Program) -> None:
        super().__init__(lambda *args: None)
        self._trace = Trace(program, list(range(len(program.results))))

    def trace(self, args: Any, kwargs: Any, dtype: ResultTypes, dialect: Dialect) -> Specialised:
        program, (array_shapes, supplied) = self._trace.program, shapes_and_numbers(args)
        traced = [(node.dtype, node.ndim) for node in program.inputs(Array)]
        given = [(spec.dtype, len(spec.shape)) for spec in args if isinstance(spec, ArraySpec)]
        if given != traced or len(supplied) != len(program.inputs(Number)):
            raise TraceError(
                f"This program was traced for arrays of these types and dimensions: {traced}. "
                f"It got {given} and {len(supplied)} numbers. Trace or export it again."
            )
        shapes = infer_shapes(program, array_shapes)
        if not guards_hold(program, shapes, supplied):
            raise TraceError(
                "This program holds only for the sizes and numbers that steered its function when it was traced, "
                f"and not for {array_shapes} and {supplied}. Trace or export it again."
            )
        return Specialised(self._trace, shapes)


def _traced_as(leaf: Any) -> Any:
    """A trace depends neither on an array's sizes, nor on a number's value."""
    if isinstance(leaf, ArraySpec):
        return leaf.dtype, len(leaf.shape), leaf.kind
    return leaf if selects_trace(leaf) else type(leaf)


def shapes_and_numbers(arguments: Any) -> tuple[list[Shape], list[Any]]:
    found = leaves(arguments)
    numbers = (as_number(leaf) for leaf in found if not selects_trace(leaf))
    return [leaf.shape for leaf in found if isinstance(leaf, ArraySpec)], [n for n in numbers if n is not None]


def _common_adapter(names: list[str], arrays: list[Any]) -> Adapter:
    first = adapter_of(arrays[0])
    for name, array in zip(names, arrays, strict=True):
        if (other := adapter_of(array)) is not first:
            raise DTypeError(
                f"{names[0]} is a {first.library} array and {name} is a {other.library} array. Convert them to one "
                "library, so that one stream orders them and one allocator makes the result."
            )
    return first
