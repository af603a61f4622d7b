"""The JAX primitive of a custom call. Its lowering knows the platform, and whether the call is to be stored."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tilemm.frameworks.xla.custom_call import ATTRIBUTE, PORTABLE_TARGET, RESERVING_TARGET, CustomCall
from tilemm.frameworks.xla.executables import BoundCall, Buffer, bound_to
from tilemm.frameworks.xla.handler import entry_points, launcher_of
from tilemm.interop import dlpack
from tilemm.interop.base import HOST
from tilemm.ir.dtypes import resolve
from tilemm.native.loading import is_usable, launcher_class

# Its parameters are the `call`, its `results` as Buffers, and the `device` on which it is expected to run.
fused_p = Primitive(PORTABLE_TARGET)
fused_p.multiple_results = True


@cache
def register_targets() -> None:
    """JAX keeps those for CUDA until its plugin is loaded, if ever."""
    for (target, on_gpu), address in entry_points().items():
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(address), platform="CUDA" if on_gpu else "cpu")
    atexit.register(jax.effects_barrier)  # JAX's own wait for pending effects comes after the handler has left Python


@fused_p.def_abstract_eval  # type: ignore[untyped-decorator]
def _abstract(*operands: Any, results: Sequence[Buffer], **_: Any) -> list[Any]:
    return [jax.core.ShapedArray(result.shape, result.dtype.numpy) for result in results]


@fused_p.def_impl  # type: ignore[untyped-decorator]
def _eagerly(*operands: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(**parameters)(*operands)


@lru_cache(maxsize=1024)
def _jitted(**parameters: Any) -> Any:
    return jax.jit(partial(fused_p.bind, **parameters))


def _lower(context: Any, *operands: Any, call: CustomCall, results: tuple[Buffer, ...], device: int | None) -> Any:
    """`device` is None where the GPU is not known."""
    if context.module_context.lowering_parameters.for_export or device is None:
        return _custom_call(PORTABLE_TARGET, context, operands, call)

    # Preparing it now keeps compiling out of XLA's run, and lets an error keep its type.
    buffers = tuple(Buffer(resolve(aval.dtype, "An array"), aval.shape) for aval in context.avals_in)
    bound = bound_to(call, buffers, results, device)
    if device != HOST and launcher_of(bound.executable) is None:  # a CUDA graph would keep the untuned kernels
        return _custom_call(PORTABLE_TARGET, context, operands, call)
    workspace = jax.core.ShapedArray((max(1, bound.executable.workspace_bytes),), np.uint8)
    avals = [*context.avals_out, workspace]
    if not is_usable():
        return mlir.lower_fun(_as_callback(bound, avals))(context, *operands)
    return _custom_call(RESERVING_TARGET, context.replace(avals_out=avals), operands, call)[:-1]


def _custom_call(target: str, context: Any, operands: Sequence[Any], call: CustomCall) -> list[Any]:
    register_targets()
    return list(jax.ffi.ffi_lowering(target)(context, *operands, **{ATTRIBUTE: call.text}))


def _lower_for_host(context: Any, *operands: Any, device: int, **parameters: Any) -> Any:
    return _lower(context, *operands, device=HOST, **parameters)


def _lower_for_gpu(context: Any, *operands: Any, device: int, **parameters: Any) -> Any:
    launcher_class()  # which says what is missing, if anything is
    return _lower(context, *operands, device=None if device == HOST else device, **parameters)


def _as_callback(bound: BoundCall, avals: Sequence[Any]) -> Callable[..., Any]:
    """For the CPU, where the extension was not built. It gives the same results, and only cannot be stored."""

    def run(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        buffers = *inputs, *outputs
        addresses = [0 if 0 in buffer.shape else dlpack.locate(buffer.__dlpack__())[0] for buffer in buffers]
        bound.executable.run(addresses, bound.scalars, 0)

    callback = buffer_callback(run, [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])
    return lambda *operands: callback(*operands)[:-1]


mlir.register_lowering(fused_p, _lower_for_host, platform="cpu")
mlir.register_lowering(fused_p, _lower_for_gpu, platform="cuda")
