"""The torch op `tilemm::fused`, which runs a Program. Compiled graphs and exported models hold it, with its text.

torch.compile would fix the value of a float that `fused` takes. So where one varies, `tilemm::fused_varying` takes each
float as a tensor on the host. Under vmap the op is `tilemm::fused_batches`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from tilemm.autodiff.passes import Gradient
from tilemm.errors import DeviceError
from tilemm.frameworks.deferred import gradient_of
from tilemm.frameworks.torch.examples import check_guards, examples_of
from tilemm.frameworks.torch.flops import register_flops
from tilemm.frameworks.torch.inductor_calls import offer_direct_call, use_direct_call
from tilemm.frameworks.torch.named_results import register_named_results
from tilemm.frameworks.torch.op_arguments import ints_and_floats, loaded, numbers_of, text_of
from tilemm.frameworks.torch.transforms import Batches, Call
from tilemm.interop.torch_internals import (
    count_dispatch_modes,
    is_a_batch_of_gradients,
    is_in_a_transform,
    leads_to_a_device,
    over_a_batch_of_gradients,
    without_autograd,
)
from tilemm.interop.torch_tensors import Recorded, has_tangent, wants_gradient
from tilemm.ir.graph import Program
from tilemm.ir.shapes import Shape, infer_shapes
from tilemm.options import Options
from tilemm.runtime.batches import BatchedProgram
from tilemm.runtime.lowered import batch_sizes
from tilemm.runtime.passes import Passes

_library = torch.library.Library("tilemm", "DEF")
_TAGS = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
_library.define("fused(Tensor[] arrays, SymInt[] ints, float[] floats, str text) -> Tensor[]", tags=_TAGS)
_library.define(
    "fused_varying(Tensor[] arrays, SymInt[] ints, Tensor[] floats, str text) -> Tensor[]",
    tags=[*_TAGS, torch.Tag.cudagraph_unsafe],  # a replay would keep the floats that it was captured with
)
_library.define(
    "fused_batches(Tensor[] arrays, SymInt[] ints, float[] floats, str text, bool[] has_axis) -> Tensor[]", tags=_TAGS
)
_is_grad_enabled = torch.is_grad_enabled


def run(program: Program, options: Options, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    ints, floats = ints_and_floats(numbers)
    text = text_of(program, options := replace(options, out_dtype=None))
    if any(map(is_a_batch_of_gradients, arrays)):
        return _over_batched_gradients(_transformable(text, numbers), arrays)
    # The exporter cannot record an autograd.Function under a transform. The op finds its own way there.
    if (is_in_a_transform() and not torch.compiler.is_exporting()) or any(map(has_tangent, arrays)):
        return _transformable(text, numbers)(arrays)
    if not any(isinstance(number, torch.SymFloat) for number in floats):
        return list(torch.ops.tilemm.fused(list(arrays), ints, floats, text))
    if wanted := _wanted(arrays):  # here, since the derivative needs the floats' examples
        return _recorded(program, options, arrays, numbers, wanted)
    # Multiplying is one of the few uses of a float that the compiler can do without its value.
    tensors = [torch.ones((), dtype=torch.float64, device="cpu") * number for number in floats]
    with torch.no_grad():
        return list(torch.ops.tilemm.fused_varying(list(arrays), ints, tensors, text))


def _real(arrays: list[Any], ints: list[int], floats: list[float], text: str) -> Any:
    program, dispatcher = loaded(text)
    arguments = (*arrays, *numbers_of(program, ints, floats))
    with torch.no_grad():
        return dispatcher.call(arguments, {}, None)


def _real_varying(arrays: list[Any], ints: list[int], floats: list[Any], text: str) -> Any:
    return _real(arrays, ints, [number.item() for number in floats], text)


def _direct(arrays: list[Any], ints: list[int], floats: list[float], text: str) -> Any:
    """What Inductor's code calls. Autograd has had its say by then."""
    if _is_grad_enabled() or count_dispatch_modes():
        return torch.ops.tilemm.fused.default(arrays, ints, floats, text)
    program, dispatcher = loaded(text)
    return dispatcher.call((*arrays, *numbers_of(program, ints, floats)) if ints or floats else tuple(arrays), {}, None)


def _direct_varying(arrays: list[Any], ints: list[int], floats: list[Any], text: str) -> Any:
    return _direct(arrays, ints, [number.item() for number in floats], text)


def _fake(name: str, arrays: list[Any], ints: list[Any], floats: list[Any], text: str) -> list[Any]:
    use_direct_call(name)
    program, _ = loaded(text)
    if len(devices := {str(array.device) for array in arrays}) > 1:
        raise DeviceError(f"The arrays are on {' and '.join(sorted(devices))}. Move them to one device.")
    return _empty_results(program, arrays[0], [tuple(array.shape) for array in arrays])


def _empty_results(program: Program, model: Any, array_shapes: Sequence[Shape], batch: Sequence[int] = ()) -> list[Any]:
    shapes, nodes = infer_shapes(program, array_shapes), program.nodes
    return [model.new_empty((*batch, *shapes[r]), dtype=getattr(torch, nodes[r].dtype.name)) for r in program.results]


def _differentiable(keys: Any, arrays: list[Any], ints: list[Any], floats: list[float], text: str) -> Any:
    """Our own autograd kernel: the one that torch would generate answers forward mode with zeros."""
    program, dispatcher = loaded(text)
    numbers = numbers_of(program, ints, floats)
    if any(map(has_tangent, arrays)):
        return _under_a_transform(arrays, ints, floats, text)
    if wanted := _wanted(arrays):
        return _recorded(program, dispatcher.options, arrays, numbers, wanted)
    if leads_to_a_device(keys):  # a second way through the dispatcher would cost more than the call
        return dispatcher.call((*arrays, *numbers), {}, None)
    with without_autograd():
        return list(torch.ops.tilemm.fused(arrays, ints, floats, text))


def _wanted(arrays: Sequence[Any]) -> tuple[int, ...]:
    return tuple(number for number, array in enumerate(arrays) if wants_gradient(array))


def _recorded(
    program: Program, options: Options, arrays: Sequence[Any], numbers: Sequence[Any], wanted: tuple[int, ...]
) -> list[Any]:
    shapes = [tuple(array.shape) for array in arrays]
    gradient = gradient_of(program, *examples_of(program, shapes, numbers), wanted)
    check_guards(gradient.forward, shapes, numbers)
    return list(Recorded.apply(_OpPasses(gradient, options, numbers), *arrays)[: len(program.results)])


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
        return run_backward(program, self._options, arrays, self._forms, self._numbers)

    run_recorded = run_backward


def run_backward(
    program: Program, options: Options, arrays: Sequence[Any], forms: Sequence[Any], numbers: Sequence[Any]
) -> list[Any]:
    """An array that is None lends only its shape and type, which `forms` has in its place."""
    model = next(array for array in arrays if array is not None)
    tensors = [shape_only(model, *forms[number]) if array is None else array for number, array in enumerate(arrays)]
    return run(program, options, tensors, numbers)


def shape_only(model: Any, shape: Shape, dtype: Any) -> Any:
    """For an array that a program does not read. It is on the model's device, and takes no memory."""
    return model.new_empty((), dtype=dtype).expand(shape)


# ---- Transforms


def _transformable(text: str, numbers: Sequence[Any], batches: Batches = ()) -> Call:
    program, dispatcher = loaded(text)
    return Call(program, numbers, partial(_run_plainly, dispatcher.options), batches)


def _run_plainly(options: Options, call: Call, arrays: Sequence[Any]) -> list[Any]:
    if any(map(is_a_batch_of_gradients, arrays)):
        return _over_batched_gradients(call, arrays)
    if not call.batches:
        return run(call.program, options, arrays, call.numbers)
    flags, text = [has for batch in call.batches for has in batch], text_of(call.program, options)
    with without_autograd():
        return list(torch.ops.tilemm.fused_batches(list(arrays), *ints_and_floats(call.numbers), text, flags))


def _over_batched_gradients(call: Call, arrays: Sequence[Any]) -> list[Any]:
    return over_a_batch_of_gradients(lambda bare, has: replace(call, batches=(*call.batches, has))(bare), arrays)


def _under_a_transform(
    arrays: list[Any], ints: list[Any], floats: list[float], text: str, flags: Sequence[bool] = ()
) -> list[Any]:
    return _transformable(text, numbers_of(loaded(text)[0], ints, floats), _batches(flags, len(arrays)))(arrays)


def _batches(flags: Sequence[bool], arrays: int) -> Batches:
    return tuple(tuple(flags[start : start + arrays]) for start in range(0, len(flags), arrays))


@lru_cache(maxsize=1024)
def _batched_program(text: str, batches: Batches) -> BatchedProgram:
    program, dispatcher = loaded(text)
    return BatchedProgram(program, dispatcher.options, batches)


def _real_batches(arrays: list[Any], ints: list[int], floats: list[float], text: str, flags: list[bool]) -> Any:
    numbers = numbers_of(loaded(text)[0], ints, floats)
    return _batched_program(text, _batches(flags, len(arrays))).call(tuple(arrays), numbers)


def _fake_batches(arrays: list[Any], ints: list[Any], floats: list[Any], text: str, flags: list[bool]) -> list[Any]:
    call = _transformable(text, (), _batches(flags, len(arrays)))
    sizes = batch_sizes([tuple(array.shape) for array in arrays], call.batches)
    return _empty_results(call.program, arrays[0], call.own_shapes(arrays), sizes)


def _register(name: str, real: Callable[..., Any], direct: Callable[..., Any]) -> None:
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Conjugate")  # or torch would copy a conjugate view
    torch.library.register_fake(f"tilemm::{name}", partial(_fake, name), lib=_library)
    register_flops(getattr(torch.ops.tilemm, name), lambda text: loaded(text)[0])
    offer_direct_call(name, direct)


register_named_results()
_register("fused", _real, _direct)
_register("fused_varying", _real_varying, _direct_varying)
_library.impl("fused", _differentiable, "Autograd", with_keyset=True)
_library.impl("fused_batches", _real_batches, "CompositeExplicitAutograd")
_library.impl("fused_batches", _under_a_transform, "Autograd")
torch.library.register_fake("tilemm::fused_batches", _fake_batches, lib=_library)
for _name in ("fused", "fused_batches"):  # as an exported model calls them
    _library.impl(_name, _under_a_transform, "FuncTorchDynamicLayerFrontMode")
