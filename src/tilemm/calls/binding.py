"""The cold path: checks a call's arrays, traces the function if need be, and lowers it for these shapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilemm.calls.arguments import Flattened, adapter_of, array_names, structure, with_specs
from tilemm.calls.overlap import overlaps_itself
from tilemm.calls.placement import common_device
from tilemm.errors import DTypeError, ShapeError, TraceError
from tilemm.interop.base import Adapter
from tilemm.interop.registry import SUPPORTED
from tilemm.plan.problem import Layout
from tilemm.program.dtypes import DType
from tilemm.program.host_numbers import Numbers
from tilemm.program.shapes import Shape, infer_shapes
from tilemm.program.stages import Stage, lower
from tilemm.program.trace import ArraySpec, Trace, argument_names, trace

MAX_VARIANTS = 64  # traces of one function that differ only in the numbers they were specialised to


@dataclass(frozen=True)
class Binding:
    """A function, bound to the layouts of one call."""

    adapter: Adapter
    device: int
    names: list[str]  # of the arrays, and then `out`
    arrays: list[Layout]
    result: Layout
    trace: Trace
    numbers: Numbers
    stage: Stage


class Binder:
    """Holds one function's traces, which all its options share."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._traces: dict[Any, list[Trace]] = {}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, dtype: DType | None) -> Binding:
        flat = Flattened(args, kwargs)
        named = [*zip(argument_names(self.function, len(args)), args, strict=True), *kwargs.items()]
        names = [found for name, value in named for found in array_names(name, value)]
        if not names:
            raise TraceError(f"None of the arguments is an array. Pass {SUPPORTED} arrays, not lists or numbers.")
        arrays = flat.arrays if out is None else [*flat.arrays, _readable_out(out)]
        names += ["out"] * (out is not None)
        adapter = _common_adapter(names, arrays)
        descriptions = [adapter.describe(array, name) for array, name in zip(arrays, names, strict=True)]
        device = common_device(names, [description.device for description in descriptions])
        layouts = [description.layout for description in descriptions]
        given = layouts.pop() if out is not None else None
        if given and dtype and given.dtype is not dtype:
            raise DTypeError(f"out is {given.dtype}, but out_dtype is {dtype}. Make them agree, or leave out_dtype away.")

        specs = iter([ArraySpec(layout.dtype, layout.shape) for layout in layouts])
        found, numbers, shapes = self._trace(*with_specs((args, kwargs), specs), given.dtype if given else dtype, flat, layouts)
        stage = lower(found.program, shapes)
        if given:
            _check_out(given, stage.shape)
        result = given or Layout.contiguous(stage.shape, stage.formula.result)
        return Binding(adapter, device, names, layouts, result, found, numbers, stage)

    def _trace(
        self, args: Any, kwargs: Any, dtype: DType | None, flat: Flattened, layouts: list[Layout]
    ) -> tuple[Trace, Numbers, list[Shape]]:  # fmt: skip
        key = structure((args, kwargs)), dtype
        array_shapes = [layout.shape for layout in layouts]
        known = self._traces.get(key, [])
        for found in known:
            try:
                shapes = infer_shapes(found.program, array_shapes)
            except ShapeError:  # perhaps only on a branch that these sizes do not take: tracing again will tell
                continue
            numbers, outside = Numbers(found.program, shapes), found.outside_numbers()
            if numbers.possible and outside is not None and numbers.evaluate(flat.numbers + outside) is not None:
                return found, numbers, shapes
        found = trace(self.function, args, kwargs, dtype)
        self._traces[key] = [found, *known[: MAX_VARIANTS - 1]]
        shapes = infer_shapes(found.program, array_shapes)
        return found, Numbers(found.program, shapes), shapes


def _readable_out(out: Any) -> Any:
    adapter = adapter_of(out)
    if not adapter:
        raise DTypeError(f"out is a {type(out).__name__}. Pass one {SUPPORTED} array with the result's shape.")
    return adapter.read(out)[0]


def _common_adapter(names: list[str], arrays: list[Any]) -> Adapter:
    first = adapter_of(arrays[0])
    for name, array in zip(names, arrays, strict=True):
        if (other := adapter_of(array)) is not first:
            raise DTypeError(
                f"{names[0]} is a {first.library} array and {name} is a {other.library} array. Convert them to one "
                "library, so that one stream orders them and one allocator makes the result."
            )
    return first


def _check_out(out: Layout, shape: Shape) -> None:
    if out.shape != shape:
        raise ShapeError(f"out is {out.shape}, but the result is {shape}. Pass an out of that shape.")
    if overlaps_itself(out):
        raise ShapeError(
            f"out has shape {out.shape} and strides {out.strides}, so some of its elements share memory. "
            "Pass an array that is not broadcast or expanded."
        )
