"""JAX arrays, eager or traced. A Program becomes one XLA custom call, which launches on XLA's own stream."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from tilemm.backends.base import Executable
from tilemm.errors import DeviceError
from tilemm.frameworks.deferred import defer, gradient_of, refuse_out
from tilemm.fusion.batching import with_batch
from tilemm.interop import dlpack
from tilemm.interop.base import HOST
from tilemm.ir.dtypes import DType, Kind, resolve
from tilemm.ir.graph import Program
from tilemm.ir.shapes import infer_shapes
from tilemm.kernels.kernel import VECTOR_BYTES
from tilemm.options import Options
from tilemm.plan.tensors import Layout
from tilemm.runtime.dispatch import Dispatcher
from tilemm.runtime.lowered import Lowered
from tilemm.runtime.passes import Passes
from tilemm.runtime.placement import backend_for, device_name
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.pytree import substituted
from tilemm.tracing.trace import ArraySpec

LIBRARY = "JAX"


def dialect(arguments: Any) -> Dialect:
    return Dialect(Library.JAX, jax.Array)


def describe(value: Any) -> ArraySpec | None:
    """NumPy arrays count too, as everywhere in JAX."""
    if not isinstance(value, jax.Array | np.ndarray):
        return None
    return ArraySpec(_held_as(resolve(value.dtype, "An array")), tuple(value.shape))


def _held_as(dtype: DType) -> DType:
    """JAX has no 64-bit types unless they are switched on."""
    return resolve(jax.dtypes.canonicalize_dtype(dtype.numpy), "A type")


def _without_key_type(value: Any) -> Any:
    """A random key is passed as its words, which is how dropout takes it."""
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(value) if is_key else value


def call(dispatcher: Dispatcher, args: Any, kwargs: Any, out: Any) -> Any:
    refuse_out(out, LIBRARY)
    args, kwargs = substituted((args, kwargs), _without_key_type)
    deferred = defer(dispatcher.binder, (args, kwargs), describe, LIBRARY, dispatcher.options.out_dtype, dialect(args))
    types = [deferred.program.nodes[result].dtype for result in deferred.program.results]
    if types != (held := list(map(_held_as, types))):
        deferred = defer(dispatcher.binder, (args, kwargs), describe, LIBRARY, tuple(held), dialect(args))
    arrays = _varying_alike([jax.numpy.asarray(array) for array in deferred.arrays])
    specs = tuple(ArraySpec(resolve(array.dtype, "An array"), array.shape) for array in arrays)
    numbers = tuple((repr(number), number) for number in deferred.numbers)
    options = replace(dispatcher.options, out_dtype=None)
    return deferred.returned(
        _differentiable(_CustomCall(deferred.program, specs, numbers, options, _device_of(arrays)))(*arrays)
    )


def _device_of(arrays: Sequence[Any]) -> int:
    """A tracer does not tell where it will be, so then this is JAX's default."""
    concrete = (min(a.devices(), key=lambda d: d.id) for a in arrays if not isinstance(a, jax.core.Tracer))
    device = next(concrete, None) or jax.config.jax_default_device or jax.local_devices()[0]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    if device.platform not in ("cpu", "gpu"):
        raise DeviceError(f"The arrays are on {device}. Move them to the CPU or a CUDA device.")
    return HOST if device.platform == "cpu" else int(device.local_hardware_id)


def _varying_axes(array: Any) -> frozenset[Any]:
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def _varying_alike(arrays: Sequence[Any], like: Sequence[Any] = ()) -> list[Any]:
    """Under shard_map, marks each as varying over every mesh axis that any does. That sums its gradient."""
    axes = frozenset[Any]().union(*map(_varying_axes, (*arrays, *like)))
    return [jax.lax.pcast(a, tuple(rest), to="varying") if (rest := axes - _varying_axes(a)) else a for a in arrays]


@dataclass(frozen=True)
class _CustomCall:
    program: Program
    specs: tuple[ArraySpec, ...]
    numbers: tuple[tuple[str, Any], ...]  # each with its repr, since 0.0 equals -0.0
    options: Options
    device: int
    absent: tuple[int, ...] = ()  # the arrays that lend only their shapes, and are not passed
    batches: tuple[tuple[int, tuple[bool, ...]], ...] = ()  # for each vmap, innermost first: its size, and what has it

    def run(self, program: Program, specs: Sequence[ArraySpec], arrays: Sequence[Any]) -> list[Any]:
        """Runs a program under the same numbers and options. An array that is None is absent."""
        absent = tuple(number for number, array in enumerate(arrays) if array is None)
        present = [array for array in arrays if array is not None]
        results = _batchable(replace(self, program=program, specs=tuple(specs), absent=absent))(*present)
        return _varying_alike(results, present)


class _XlaPasses(Passes):
    def __init__(self, call: _CustomCall, wanted: Collection[int]) -> None:
        self._call, self._shapes = call, tuple(spec.shape for spec in call.specs)
        numbers = tuple(value for _, value in call.numbers)
        super().__init__(gradient_of(call.program, self._shapes, numbers, tuple(sorted(wanted))))

    def run_forward(self, arrays: Sequence[Any]) -> list[Any]:
        return self._call.run(self.gradient.forward, self._call.specs, arrays)

    def run_backward(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        forward = self.gradient.forward
        shapes = infer_shapes(forward, self._shapes)
        results = [ArraySpec(forward.nodes[result].dtype, shapes[result]) for result in forward.results]
        return self._call.run(program, self.gradient.backward_inputs([*self._call.specs, *results]), arrays)


@lru_cache(maxsize=1024)
def _differentiable(call: _CustomCall) -> Callable[..., Any]:
    floats = {number for number, spec in enumerate(call.specs) if spec.dtype.kind is Kind.FLOAT and spec.dtype.size > 1}

    # JAX keeps one structure of residuals for a traced call, whichever arrays are differentiated. So they are always
    # those for every float array, and the wanted ones travel as bits in the shape of an empty residual.
    def forward(*primals: Any) -> Any:
        arrays, wanted = [p.value for p in primals], {i for i, p in enumerate(primals) if p.perturbed}
        results, residuals = _XlaPasses(call, floats | wanted).forward(arrays)
        return results, (jax.numpy.zeros((0, sum(1 << number for number in wanted)), bool), residuals)

    def backward(saved: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
        marker, residuals = saved
        wanted = {number for number in floats if marker.shape[-1] >> number & 1}
        given = [None if isinstance(one, SymbolicZero) else one for one in upstream]
        return tuple(_XlaPasses(call, floats).backward(residuals, given, wanted))

    function = jax.custom_vjp(lambda *arrays: call.run(call.program, call.specs, arrays))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return jax.jit(function)  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _batchable(call: _CustomCall) -> Callable[..., Any]:
    function = jax.custom_batching.custom_vmap(_callback(call))

    @function.def_vmap  # type: ignore[untyped-decorator]
    def over_a_batch(size: int, batched: Sequence[bool], *arrays: Any) -> Any:
        flags = iter(batched)
        has_axis = tuple(number not in call.absent and next(flags) for number in range(len(call.specs)))
        results = _batchable(replace(call, batches=(*call.batches, (size, has_axis))))(*arrays)
        return results, [True] * len(results)

    return function  # type: ignore[no-any-return]


def _callback(call: _CustomCall) -> Callable[..., Any]:
    lowered = Lowered.of(call.program, [Layout.contiguous(spec.shape, spec.dtype) for spec in call.specs])
    chain, array_shapes = lowered.chain, [spec.shape for spec in call.specs]
    for size, batched in call.batches:
        chain = with_batch(chain, size, batched)
        array_shapes = [(size, *shape) if has else shape for shape, has in zip(array_shapes, batched, strict=True)]
    layouts = [Layout.contiguous(shape, spec.dtype) for shape, spec in zip(array_shapes, call.specs, strict=True)]
    layouts += [Layout.contiguous(result.shape, result.dtype) for result in chain.results]
    scalars = lowered.scalars([value for _, value in call.numbers])

    @cache
    def executable(device: int) -> Executable:
        return backend_for(call.options.device, device).prepare(chain, layouts, call.options)

    workspace_bytes = executable(call.device).workspace_bytes
    not_empty = [number for number, layout in enumerate(layouts) if 0 not in layout.shape]

    def run(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        places = [dlpack.locate(buffer.__dlpack__()) for buffer in (*inputs, *outputs)]
        addresses, device = [address for address, _ in places], places[-1][1]
        if (device == HOST) != (call.device == HOST) or executable(device).workspace_bytes > workspace_bytes:
            raise DeviceError(
                f"This call was traced for {device_name(call.device)}, and XLA runs it on {device_name(device)}. "
                "Trace it under jax.default_device."
            )
        for number in call.absent:
            addresses.insert(number, 0)
        if any(addresses[number] % VECTOR_BYTES for number in not_empty):
            raise DeviceError("XLA passed a buffer that is not on 16 bytes. Copy the array inside JAX first.")
        executable(device).run(addresses, scalars, 0 if device == HOST else context.stream)

    # A saved position is an int64 even where JAX has none, so it travels as two halves.
    outputs = [_struct(result.shape, result.dtype) for result in chain.results]
    callback = buffer_callback(run, [*outputs, jax.ShapeDtypeStruct((max(1, workspace_bytes),), np.uint8)])
    return lambda *arrays: list(callback(*arrays)[:-1])


def _struct(shape: tuple[int, ...], dtype: DType) -> Any:
    if _held_as(dtype) is dtype:
        return jax.ShapeDtypeStruct(shape, dtype.numpy)
    return jax.ShapeDtypeStruct((*shape, 2), np.uint32)
