"""JAX arrays, eager or traced: from a call's arguments to its Program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tilemm.errors import DeviceError, ShapeError
from tilemm.frameworks.deferred import defer, refuse_out
from tilemm.frameworks.jax.derivatives import differentiable
from tilemm.frameworks.jax.running import ShapedCall, held_as, varying_alike
from tilemm.frameworks.xla.custom_call import CustomCall
from tilemm.interop.base import HOST
from tilemm.interop.jax_dialect import JaxDialect
from tilemm.ir.dtypes import resolve
from tilemm.runtime.dispatch import Dispatcher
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
    return ArraySpec(held_as(resolve(value.dtype, "An array")), tuple(value.shape))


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
    if types != (held := list(map(held_as, types))):
        deferred = defer(dispatcher.binder, (args, kwargs), describe, LIBRARY, tuple(held), own)
    arrays = varying_alike([jax.numpy.asarray(array) for array in deferred.arrays])
    specs = tuple(ArraySpec(resolve(array.dtype, "An array"), array.shape) for array in arrays)
    custom_call = CustomCall(deferred.program, replace(dispatcher.options, out_dtype=None), tuple(deferred.numbers))
    return deferred.returned(differentiable(ShapedCall(custom_call, specs, _device_of(arrays)))(*arrays))


def _device_of(arrays: Sequence[Any]) -> int:
    """A tracer does not tell where it will be, so then this is JAX's default."""
    concrete = (min(a.devices(), key=lambda d: d.id) for a in arrays if not isinstance(a, jax.core.Tracer))
    device = next(concrete, None) or jax.config.jax_default_device or jax.local_devices()[0]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    if device.platform not in ("cpu", "gpu"):
        raise DeviceError(f"The arrays are on {device}. Move them to the CPU or a CUDA device.")
    return HOST if device.platform == "cpu" else int(device.local_hardware_id)
