"""The torch op `tilemm::fused`, which runs a Program. Compiled graphs and exported models hold it, with its text.

torch.compile would fix the value of a float that `fused` takes. So where one varies, `tilemm::fused_varying` takes each
float as a tensor on the host.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any

import torch

from tilemm.autodiff.passes import Gradient
from tilemm.errors import DeviceError, TraceError
from tilemm.frameworks.deferred import gradient_of
from tilemm.frameworks.torch.flops import register_flops
from tilemm.frameworks.torch.inductor_calls import offer_direct_call, use_direct_call
from tilemm.interop.torch_internals import count_dispatch_modes, is_in_a_transform, leads_to_a_device, without_autograd
from tilemm.interop.torch_tensors import NO_TRANSFORMS, Recorded, wants_gradient
from tilemm.ir.dtypes import Kind
from tilemm.ir.graph import Program
from tilemm.ir.host_numbers import guards_hold
from tilemm.ir.primitives import Number
from tilemm.ir.shapes import Shape, infer_shapes
from tilemm.ir.stored import from_json, to_json
from tilemm.options import Config, Options
from tilemm.runtime.binding import ProgramBinder
from tilemm.runtime.dispatch import Dispatcher
from tilemm.runtime.passes import Passes

FORMAT_VERSION = 1
_STORED_OPTIONS = ("device", "precision", "batch_invariant", "tune")

_library = torch.library.Library("tilemm", "DEF")
_TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
_library.define("fused(Tensor[] arrays, SymInt[] ints, float[] floats, str text) -> Tensor[]", tags=_TAGS)
_library.define(
    "fused_varying(Tensor[] arrays, SymInt[] ints, Tensor[] floats, str text) -> Tensor[]",
    tags=[*_TAGS, torch.Tag.cudagraph_unsafe],  # a replay would keep the floats that it was captured with
)
_is_grad_enabled = torch.is_grad_enabled


def run(program: Program, options: Options, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    reals = [part for n in numbers for part in ((n.real, n.imag) if isinstance(n, complex) else (n,))]
    floats = [number for number in reals if isinstance(number, float | torch.SymFloat)]
    ints = [number for number in reals if not isinstance(number, float | torch.SymFloat)]
    text = text_of(program, options := replace(options, out_dtype=None))
    if not any(isinstance(number, torch.SymFloat) for number in floats):
        return list(torch.ops.tilemm.fused(list(arrays), ints, floats, text))
    if wanted := _wanted(arrays):  # here, since the derivative needs the floats' examples
        return _recorded(program, options, arrays, numbers, wanted)
    # Multiplying is one of the few uses of a float that the compiler can do without its value.
    tensors = [torch.ones((), dtype=torch.float64, device="cpu") * number for number in floats]
    with torch.no_grad():
        return list(torch.ops.tilemm.fused_varying(list(arrays), ints, tensors, text))


def example(value: Any) -> Any:
    """A symbol's value in the call that is being traced. Unlike `int`, this does not fix it."""
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    if value.node.hint is None:
        raise TraceError("A size depends on a tensor's values, so it cannot be traced. Call tilemm outside that graph.")
    return value.node.hint


@lru_cache(maxsize=1024)
def text_of(program: Program, options: Options) -> str:
    stored = {name: getattr(options, name) for name in _STORED_OPTIONS} | {"kernel": asdict(options.kernel)}
    return json.dumps({"version": FORMAT_VERSION, "options": stored, "program": json.loads(to_json(program))})


@lru_cache(maxsize=1024)
def loaded(text: str) -> tuple[Program, Dispatcher]:
    try:
        data = json.loads(text)
        version, options, program = data["version"], data["options"], json.dumps(data["program"])
        if version == FORMAT_VERSION:
            options = Options().updated(options | {"kernel": Config(**options["kernel"])})
    except (KeyError, TypeError, ValueError) as error:
        raise TraceError(f"This is not a tilemm program ({error!r}). Export it again.") from None
    if version != FORMAT_VERSION:
        raise TraceError(
            f"This model has format version {version}, and this tilemm reads {FORMAT_VERSION}. Upgrade it."
        )
    read = from_json(program)
    return read, Dispatcher(ProgramBinder(read), options, heeds_modes=False)


def _numbers(program: Program, ints: Sequence[Any], floats: Sequence[float]) -> list[Any]:
    if not ints and not floats:
        return []
    sources: dict[Kind, Any] = {Kind.INTEGER: iter(ints), Kind.FLOAT: iter(floats)}
    sources[Kind.COMPLEX] = map(complex, sources[Kind.FLOAT], sources[Kind.FLOAT])
    return [next(sources[node.dtype.kind], None) for node in program.inputs(Number)]


def _real(arrays: list[Any], ints: list[int], floats: list[float], text: str) -> Any:
    program, dispatcher = loaded(text)
    arguments = (*arrays, *_numbers(program, ints, floats))
    with torch.no_grad():
        return dispatcher.call(arguments, {}, None)


def _real_varying(arrays: list[Any], ints: list[int], floats: list[Any], text: str) -> Any:
    return _real(arrays, ints, [number.item() for number in floats], text)


def _direct(arrays: list[Any], ints: list[int], floats: list[float], text: str) -> Any:
    """What Inductor's code calls. Autograd has had its say by then."""
    if _is_grad_enabled() or count_dispatch_modes():
        return torch.ops.tilemm.fused.default(arrays, ints, floats, text)
    program, dispatcher = loaded(text)
    return dispatcher.call((*arrays, *_numbers(program, ints, floats)) if ints or floats else tuple(arrays), {}, None)


def _direct_varying(arrays: list[Any], ints: list[int], floats: list[Any], text: str) -> Any:
    return _direct(arrays, ints, [number.item() for number in floats], text)


def _fake(name: str, arrays: list[Any], ints: list[Any], floats: list[Any], text: str) -> list[Any]:
    use_direct_call(name)
    program, _ = loaded(text)
    if len(devices := {str(array.device) for array in arrays}) > 1:
        raise DeviceError(f"The arrays are on {' and '.join(sorted(devices))}. Move them to one device.")
    shapes = infer_shapes(program, [tuple(array.shape) for array in arrays])
    return [arrays[0].new_empty(shapes[r], dtype=getattr(torch, program.nodes[r].dtype.name)) for r in program.results]


def _differentiable(keys: Any, arrays: list[Any], ints: list[Any], floats: list[float], text: str) -> Any:
    """Our own autograd kernel: the one that torch would generate answers forward mode with zeros."""
    program, dispatcher = loaded(text)
    numbers = _numbers(program, ints, floats)
    if wanted := _wanted(arrays):
        return _recorded(program, dispatcher.options, arrays, numbers, wanted)
    if leads_to_a_device(keys):  # a second way through the dispatcher would cost more than the call
        return dispatcher.call((*arrays, *numbers), {}, None)
    with without_autograd():
        return list(torch.ops.tilemm.fused(arrays, ints, floats, text))


def _wanted(arrays: Sequence[Any]) -> tuple[int, ...]:
    if is_in_a_transform():
        raise TraceError(NO_TRANSFORMS)
    return tuple(number for number, array in enumerate(arrays) if wants_gradient(array, "An array"))


def _recorded(
    program: Program, options: Options, arrays: Sequence[Any], numbers: Sequence[Any], wanted: tuple[int, ...]
) -> list[Any]:
    shapes = [tuple(array.shape) for array in arrays]
    if is_symbolic := any(isinstance(size, torch.SymInt) for shape in shapes for size in shape):
        for shape in infer_shapes(program, shapes):
            for size in shape:  # the derivative depends on this, and asking makes torch check it
                bool(size > 1 or size == 1)
    examples = tuple(tuple(map(example, shape)) for shape in shapes), tuple(map(example, numbers))
    gradient = gradient_of(program, *examples, wanted)
    if is_symbolic or any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers):
        guards_hold(gradient.forward, infer_shapes(gradient.forward, shapes), numbers)
    return list(Recorded.apply(_OpPasses(gradient, options, numbers), *arrays))


class _OpPasses(Passes):
    """Each pass is the op again, so that torch can trace it."""

    def __init__(self, gradient: Gradient, options: Options, numbers: Sequence[Any]) -> None:
        super().__init__(gradient)
        self._options, self._numbers = options, numbers

    def run_forward(self, arrays: Sequence[Any]) -> list[Any]:
        returned = run(self.gradient.forward, self._options, arrays, self._numbers)
        self._forms = self.gradient.backward_inputs([(tuple(t.shape), t.dtype) for t in (*arrays, *returned)])
        return returned

    def run_backward(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        model = next(array for array in arrays if array is not None)
        forms = zip(arrays, self._forms, strict=True)
        tensors = [shape_only(model, *form) if array is None else array for array, form in forms]
        return run(program, self._options, tensors, self._numbers)


def shape_only(model: Any, shape: Shape, dtype: Any) -> Any:
    """For an array that a program does not read. It is on the model's device, and takes no memory."""
    return model.new_empty((), dtype=dtype).expand(shape)


def _register(name: str, real: Callable[..., Any], direct: Callable[..., Any]) -> None:
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Conjugate")  # or torch would copy a conjugate view
    torch.library.register_fake(f"tilemm::{name}", partial(_fake, name), lib=_library)
    register_flops(getattr(torch.ops.tilemm, name), lambda text: loaded(text)[0])
    offer_direct_call(name, direct)


_register("fused", _real, _direct)
_register("fused_varying", _real_varying, _direct_varying)
_library.impl("fused", _differentiable, "Autograd", with_keyset=True)
