"""torch tensors, in eager mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from tilemm.errors import DeviceError, ShapeError, TraceError
from tilemm.interop.base import HOST, Adapter, Description, Differentiable, Diverted, Form, QuickReader, Run, framework
from tilemm.interop.torch_dialect import TorchDialect, class_of, current_modes
from tilemm.interop.torch_internals import (
    are_gradients_batched,
    bare_apply,
    count_dispatch_modes,
    current_cuda_device,
    current_raw_stream,
    inductors_allocator,
    is_in_a_transform,
    is_jit_tracing,
)
from tilemm.ir.dtypes import DType, resolve
from tilemm.ir.graph import Program
from tilemm.ir.shapes import Shape
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.native.loading import tensor_reader_class
from tilemm.options import Options
from tilemm.plan.tensors import Layout
from tilemm.tracing.dialect import Dialect
from tilemm.tracing.trace import Write

_NOT_DENSE = "A tensor has no dense memory to read, as a sparse one has none. Pass an ordinary dense tensor."
_NO_MEMORY = (
    "A tensor has no memory to read, or less than its shape needs. Its storage was freed or resized, or it comes from "
    "torch.func.functionalize or is a subclass that wraps another. Pass an ordinary dense tensor."
)
_is_grad_enabled = torch.is_grad_enabled


def wants_gradient(tensor: Any) -> bool:
    return bool(tensor.requires_grad and _is_grad_enabled())


def has_tangent(tensor: Any) -> bool:
    return bool(forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None)


def run_and_write(writes: Sequence[Write], run: Run, tensors: Sequence[Any]) -> list[Any]:
    """With torch's own copies, which its autograd and its compiler follow."""
    given, tracking = list(tensors), torch.is_grad_enabled()
    for write in writes:
        target = tensors[write.array]
        if tracking and write.tracked and _base_of(target).is_leaf and target.requires_grad:
            raise TraceError(
                "The function changes an argument in place, and that is a leaf which requires a gradient. torch "
                "refuses that too. Write x = x + y, or do it under torch.no_grad()."
            )
        given[write.array] = target.clone()  # the backward pass may need it as it was
    results = list(run(given))
    for write in writes:
        with torch.set_grad_enabled(tracking and write.tracked):
            results[write.result] = tensors[write.array].copy_(results[write.result])
    return results


def _base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def seed_beside(tensor: Any) -> Any:
    """Drawn by torch on the device, so seeding, checkpoints and graph replay work as for its own dropout."""
    return torch.randint(2**62, (), device=tensor.device)


def _with_memory(tensor: Any) -> Any:
    """For one with no address. A lazy tensor has its values once it is copied."""
    if tensor.is_meta or not tensor.numel():
        return tensor
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if (is_wrapper or tensor._is_zerotensor()) and (copy := tensor.clone()).data_ptr():
        return copy
    raise TraceError(_NO_MEMORY)


@cache
def _tensor_reader() -> Any:
    make, exchange = tensor_reader_class(), getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    return make((torch.Tensor, torch.nn.Parameter), exchange) if make else None


def _quick_mode() -> Any:
    return None if forward_ad._current_level >= 0 or count_dispatch_modes() or is_jit_tracing() else current_modes()


def _quick_gradient_mode() -> bool | None:
    return None if forward_ad._current_level >= 0 else _is_grad_enabled()


def _maker(shape: Shape, dtype: DType, device: int) -> Callable[[], Any]:
    """Of contiguous tensors. Inductor's allocator is quicker than the public one."""
    sizes, strides = tuple(map(int, shape)), tuple(map(int, Layout.contiguous(shape, dtype).strides))
    own_type, place = getattr(torch, dtype.name), torch.device("cpu" if device == HOST else f"cuda:{device}")
    anywhere = partial(torch.empty_strided, sizes, strides, dtype=own_type, device=place)
    if not (inductors := inductors_allocator(place.type)):
        return anywhere
    on_current_device = partial(inductors, sizes, strides, own_type)
    if device == HOST or torch.cuda.device_count() == 1:
        return on_current_device
    return lambda: on_current_device() if current_cuda_device() == device else anywhere()


class Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, passes: Differentiable, *tensors: Any) -> tuple[Any, ...]:
        ctx.passes = passes
        results, residuals = passes.forward(tensors)
        ctx.save_for_backward(*residuals)
        ctx.set_materialize_grads(False)  # a gradient of zeros would cost work, and could meet an infinity
        if not all(passes.differentiable):
            ctx.mark_non_differentiable(
                *(r for r, wanted in zip(results, passes.differentiable, strict=True) if not wanted)
            )
        # A second derivative reaches the arguments through what was saved, so autograd must know that as results.
        return *results, *map(residuals.__getitem__, passes.hidden)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        passes, count = ctx.passes, len(ctx.passes.differentiable)
        is_watched = (
            _is_grad_enabled() or forward_ad._current_level >= 0 or is_in_a_transform() or are_gradients_batched()
        )
        if is_watched or (passes.hidden and any(one is not None for one in upstream[count:])):
            return None, *passes.recorded_backward(ctx.saved_tensors, upstream)
        return None, *passes.backward(ctx.saved_tensors, upstream[:count])


_record = bare_apply(Recorded)


class TorchAdapter(Adapter):
    library = "torch"

    def read(self, array: Any) -> tuple[Any, int, tuple[Any, ...]]:
        if array.is_neg():  # a lazy negation is not in the memory
            array = array.resolve_neg()
        try:
            address = array.data_ptr()
            if not address or address == array.storage_offset() * array.itemsize:  # as it is once its memory is freed
                array = _with_memory(array)
                address = array.data_ptr()
            key = (
                type(array),
                array.shape,
                array.stride(),
                array.dtype,
                array.device,
                address % VECTOR_BYTES,
                array.is_conj(),
                array.requires_grad and _is_grad_enabled(),
            )
        except RuntimeError:
            raise (Diverted("torch.calls") if is_in_a_transform() else TraceError(_NOT_DENSE)) from None
        if has_tangent(array):
            raise Diverted("torch.calls")
        return array, address, key

    def describe(self, array: Any, name: str) -> Description:
        if array.is_meta:
            raise Diverted("torch.calls")
        if array.device.type not in ("cpu", "cuda"):
            raise DeviceError(f"{name} is on {array.device}. Move it to the CPU or a CUDA device.")
        misalignment = array.data_ptr() % VECTOR_BYTES
        layout = Layout(tuple(array.shape), array.stride(), resolve(array.dtype, name), misalignment, array.is_conj())
        end = array.storage_offset() * layout.dtype.size + layout.span[1]
        if 0 not in layout.shape and end > array.untyped_storage().nbytes():
            raise TraceError(f"{name}: {_NO_MEMORY}")
        return Description(layout, array.device.index if array.is_cuda else HOST)

    def quick_reader(self, heeds_modes: bool) -> QuickReader | None:
        reader = _tensor_reader()
        return QuickReader(reader.read, _quick_mode if heeds_modes else _quick_gradient_mode) if reader else None

    def check_type(self, kind: Any) -> None:
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # such as a fake tensor
            raise Diverted("torch.calls")

    def mode(self) -> Any:
        if count_dispatch_modes() or is_jit_tracing():  # they see only what goes through the dispatcher
            raise Diverted("torch.calls")
        return current_modes()

    def dialect(self, array: Any) -> Dialect:
        return TorchDialect(device=array.device, modes=current_modes())

    def class_of(self, array: Any) -> type:
        return class_of(array)

    def seed(self, array: Any) -> Any:
        return seed_beside(array)

    def enabling_gradients(self) -> AbstractContextManager[Any]:
        return torch.enable_grad()  # type: ignore[no-any-return]

    def run_and_write(self, writes: Sequence[Write], run: Run, arrays: Sequence[Any]) -> list[Any]:
        return run_and_write(writes, run, arrays)

    def wants_gradient(self, array: Any, name: str) -> bool:
        return wants_gradient(array)

    def record(self, passes: Differentiable, arrays: list[Any]) -> Sequence[Any]:
        if is_in_a_transform():
            raise Diverted("torch.calls")
        results: Sequence[Any] = _record(passes, *arrays)[: len(passes.differentiable)]
        return results

    def call_program(
        self, program: Program, options: Options, arrays: Sequence[Any], forms: Sequence[Form], numbers: Sequence[Any]
    ) -> list[Any]:
        own = [(shape, getattr(torch, dtype.name)) for shape, dtype in forms]
        return list(framework("torch.op").run_backward(program, options, arrays, own, numbers))

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        make = _maker(shape, dtype, device)

        def allocate() -> tuple[Any, int]:
            tensor = make()
            return tensor, tensor.data_ptr()

        return allocate

    def stream_getter(self, device: int) -> Callable[[], int]:
        if device == HOST:
            return super().stream_getter(device)
        if current_raw_stream:
            return partial(current_raw_stream, device)
        return lambda: int(torch.cuda.current_stream(device).cuda_stream)

    def check_writable(self, out: Any) -> None:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ShapeError(
                "out was made under torch.inference_mode(), and is read-only outside it. Pass out.clone()."
            )

    def note_write(self, out: Any) -> None:
        torch.autograd.graph.increment_version(out)
