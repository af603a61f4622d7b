"""JAX arrays, eager or traced. A Program becomes one XLA custom call, which launches on XLA's own stream."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from tilemm.errors import DeviceError, ShapeError
from tilemm.frameworks.deferred import defer, gradient_of, refuse_out
from tilemm.frameworks.jax.primitive import fused_p
from tilemm.frameworks.xla.custom_call import Batch, CustomCall
from tilemm.frameworks.xla.executables import Buffer, in_halves
from tilemm.interop.base import HOST
from tilemm.interop.jax_dialect import JaxDialect
from tilemm.ir.dtypes import DType, resolve
from tilemm.ir.graph import Program
from tilemm.ir.shapes import infer_shapes
from tilemm.runtime.dispatch import Dispatcher
from tilemm.runtime.passes import Passes
from tilemm.tracing.dialect import Dialect
from tilemm.tracing.pytree import substituted
from tilemm.tracing.trace import ArraySpec

LIBRARY = "JAX"


def dialect(arguments: Any) -> Dialect:
    return JaxDialect.of(arguments)


def describe(value: Any) -> ArraySpec | None:
    """NumPy arrays count too, as everywhere in JAX."""
    if not isinstance(value, jax.Array | np.ndarray):
        return None
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        raise ShapeError(f"An array has the symbolic shape {value.shape}. Export the function for each shape in use.")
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
    own = dialect((args, kwargs))
    deferred = defer(dispatcher.binder, (args, kwargs), describe, LIBRARY, dispatcher.options.out_dtype, own)
    types = [deferred.program.nodes[result].dtype for result in deferred.program.results]
    if types != (held := list(map(_held_as, types))):
        deferred = defer(dispatcher.binder, (args, kwargs), describe, LIBRARY, tuple(held), own)
    arrays = _varying_alike([jax.numpy.asarray(array) for array in deferred.arrays])
    specs = tuple(ArraySpec(resolve(array.dtype, "An array"), array.shape) for array in arrays)
    custom_call = CustomCall(deferred.program, replace(dispatcher.options, out_dtype=None), tuple(deferred.numbers))
    return deferred.returned(_differentiable(_ShapedCall(custom_call, specs, _device_of(arrays)))(*arrays))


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
class _ShapedCall:
    custom_call: CustomCall
    specs: tuple[ArraySpec, ...]  # with no axis of a batch
    device: int

    def run(self, program: Program, specs: Sequence[ArraySpec], arrays: Sequence[Any]) -> list[Any]:
        """Runs a program under the same numbers and options. An array that is None is absent."""
        absent = tuple(number for number, array in enumerate(arrays) if array is None)
        present = [array for array in arrays if array is not None]
        call = _ShapedCall(replace(self.custom_call, program=program, absent=absent), tuple(specs), self.device)
        return _varying_alike(_batchable(call)(*present), present)


class _XlaPasses(Passes):
    def __init__(self, call: _ShapedCall, wanted: Collection[int]) -> None:
        self._call, self._shapes = call, tuple(spec.shape for spec in call.specs)
        program, numbers = call.custom_call.program, call.custom_call.numbers
        super().__init__(gradient_of(program, self._shapes, numbers, tuple(sorted(wanted)), conjugates=False))

    def run_forward(self, arrays: Sequence[Any]) -> list[Any]:
        return self._call.run(self.gradient.forward, self._call.specs, arrays)

    def run_backward(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        forward = self.gradient.forward
        shapes = infer_shapes(forward, self._shapes)
        results = [ArraySpec(forward.nodes[result].dtype, shapes[result]) for result in forward.results]
        return self._call.run(program, self.gradient.backward_inputs([*self._call.specs, *results]), arrays)


@lru_cache(maxsize=1024)
def _differentiable(call: _ShapedCall) -> Callable[..., Any]:
    floats = {number for number, spec in enumerate(call.specs) if spec.dtype.is_inexact and spec.dtype.size > 1}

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

    function = jax.custom_vjp(lambda *arrays: call.run(call.custom_call.program, call.specs, arrays))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return jax.jit(function)  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _batchable(call: _ShapedCall) -> Callable[..., Any]:
    custom_call = call.custom_call

    @jax.custom_batching.custom_vmap  # type: ignore[untyped-decorator]
    def function(*arrays: Any) -> list[Any]:
        operands = list(arrays)
        for number in custom_call.absent:
            operands.insert(number, jax.numpy.zeros((0, *call.specs[number].shape), np.uint8))
        return list(fused_p.bind(*operands, call=custom_call, results=_results(call), device=call.device))

    @function.def_vmap  # type: ignore[untyped-decorator]
    def over_a_batch(size: int, batched: Sequence[bool], *arrays: Any) -> Any:
        flags = iter(batched)
        has_axis = tuple(number not in custom_call.absent and next(flags) for number in range(len(call.specs)))
        batches = *custom_call.batches, Batch(size, has_axis)
        results = _batchable(replace(call, custom_call=replace(custom_call, batches=batches)))(*arrays)
        return results, [True] * len(results)

    return function  # type: ignore[no-any-return]


def _results(call: _ShapedCall) -> tuple[Buffer, ...]:
    program = call.custom_call.program
    shapes = infer_shapes(program, [spec.shape for spec in call.specs])
    batch_sizes = [batch.size for batch in reversed(call.custom_call.batches)]
    results = (Buffer(program.nodes[result].dtype, (*batch_sizes, *shapes[result])) for result in program.results)
    return tuple(result if _held_as(result.dtype) is result.dtype else in_halves(result) for result in results)
