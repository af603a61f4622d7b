"""TensorFlow tensors, eager or in a graph. Their memory goes through the general DLPack path.

TensorFlow offers no stream. Exporting a tensor waits for the device, and that path waits for its own launches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import tensorflow as tf

from tilemm.errors import DeviceError, DTypeError, ShapeError, TraceError
from tilemm.frameworks.deferred import Deferred, defer, refuse_out
from tilemm.interop import dlpack
from tilemm.interop.base import Description
from tilemm.interop.foreign_arrays import ForeignAdapter, read_capsule
from tilemm.interop.registry import ADAPTERS
from tilemm.ir.dtypes import BOOL, DType, resolve
from tilemm.ir.shapes import Shape
from tilemm.runtime.dispatch import Dispatcher
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.pytree import leaves, substituted
from tilemm.tracing.trace import ArraySpec

LIBRARY = "TensorFlow"
_SAMPLE_SIZES = (5040, 7560)  # stand in for sizes that a graph does not know yet


@dataclass(frozen=True)
class _Dialect(Dialect):
    def own_dtype(self, dtype: DType) -> Any:
        return tf.as_dtype(dtype.name)


def dialect(arguments: Any) -> Dialect:
    return _Dialect(Library.TENSORFLOW, tf.Tensor)


def describe(value: Any, unknown: int = _SAMPLE_SIZES[0]) -> ArraySpec | None:
    if not isinstance(value, tf.Tensor | tf.Variable):
        return None
    if value.shape.rank is None:
        raise ShapeError("A tensor has an unknown number of dimensions. Give it one with tf.ensure_shape.")
    return ArraySpec(
        _check_type(resolve(value.dtype.name, "A tensor"), "A tensor"),
        tuple(unknown if n is None else n for n in value.shape),
        tf.Variable if isinstance(value, tf.Variable) else tf.Tensor,
    )


def _check_type(dtype: DType, what: str) -> DType:
    if dtype.is_short_float and dtype.size == 1:
        raise DTypeError(
            f"{what} is {dtype}, whose memory TensorFlow cannot share. Use bfloat16, which holds it exactly."
        )
    return dtype


class _Exported:
    """An eager tensor, with its memory. The capsule keeps that alive."""

    def __init__(self, tensor: Any, kind: type | None = tf.Tensor) -> None:
        self.tensor, self.kind, self.capsule = tensor, kind, tf.experimental.dlpack.to_dlpack(tensor)


class _Adapter(ForeignAdapter):
    def memory_of(self, array: _Exported) -> dlpack.Memory:
        return read_capsule(array.capsule)

    def dialect(self, array: Any) -> Dialect:
        return dialect(array)

    def class_of(self, array: Any) -> Any:
        return array.kind

    def describe(self, array: Any, name: str) -> Description:
        description = super().describe(array, name)
        self._homes[description.device] = None, array.tensor.backing_device  # its numbers of GPUs are not CUDA's
        return description

    def allocator(self, shape: Shape, dtype: DType, device: int) -> Callable[[], tuple[Any, int]]:
        """TensorFlow's own allocator gives the alignment that its ops need. tf.zeros could share a constant."""
        _check_type(dtype, "A result")
        # An int32 would be filled on the host, and few types can be filled on every device.
        filled = "bool" if dtype is BOOL else {1: "uint8", 2: "float16", 4: "float32", 8: "float64"}[dtype.size]

        def allocate() -> tuple[Any, int]:
            with tf.device(self._homes[device][1]):
                tensor = tf.fill(shape, tf.zeros((), filled))
                array = _Exported(tensor if filled == dtype.name else tf.bitcast(tensor, dtype.name))
            memory = self.memory_of(array)
            if memory.device != device:
                raise DeviceError(f"TensorFlow put a result of {dtype} on the host. Ask for another out_dtype.")
            return array, memory.address

        return allocate


ADAPTERS[_Exported] = _Adapter(_Exported)


def call(dispatcher: Dispatcher, args: Any, kwargs: Any, out: Any) -> Any:
    refuse_out(out, LIBRARY)
    deferred, shapes = _infer(dispatcher, (args, kwargs))
    types = [deferred.program.nodes[result].dtype for result in deferred.program.results]
    inputs = [tf.convert_to_tensor(array) for array in deferred.arrays]
    floats = tuple(number for number, tensor in enumerate(inputs) if tensor.dtype.is_floating)

    def arguments(tensors: Sequence[Any]) -> Any:
        arrays = iter(tensors)
        return substituted((args, kwargs), lambda x: _Exported(next(arrays), s.kind) if (s := describe(x)) else x)

    def forward(*tensors: Any) -> list[Any]:
        return [result.tensor for result in leaves(dispatcher.call(*arguments(tensors), None))]  # type: ignore[call-arg]

    def backward(*tensors: Any) -> list[Any]:
        given, (*gradients, used) = tensors[: len(inputs)], tensors[len(inputs) :]
        upstream = [_Exported(g) if flag else None for g, flag in zip(gradients, used.numpy(), strict=True)]
        found = dispatcher.gradients(*arguments(given), floats, upstream)  # type: ignore[call-arg]
        return [found[number].tensor if found[number] else tf.zeros_like(given[number]) for number in floats]

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def final(*tensors: Any) -> Any:
        def refuse(*_: Any) -> NoReturn:
            raise TraceError("A fused function has no second derivative. Use TensorFlow's own ops for that part.")

        return _in_python(backward, tensors, [(inputs[i].dtype, inputs[i].shape) for i in floats]), refuse

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def function(*tensors: Any) -> Any:
        results = _in_python(
            forward, tensors, [(dtype.name, shape) for dtype, shape in zip(types, shapes, strict=True)]
        )

        def gradients(*upstream: Any) -> list[Any]:
            given = (
                tf.zeros_like(r) if g is None else tf.convert_to_tensor(g)
                for g, r in zip(upstream, (*results, tf.zeros(len(results))), strict=True)
            )
            found = final(*tensors, *given)
            return list(map(dict(zip(floats, found, strict=True)).get, range(len(tensors))))

        return [*results, tf.zeros(len(results))], gradients

    *results, flags = function(*inputs)
    return deferred.returned([_flagged(result, flags, number) for number, result in enumerate(results)])


def _flagged(result: Any, flags: Any, number: int) -> Any:
    """An unused result's gradient arrives as zeros, which could meet an infinity. So a used one raises a flag."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def identity(result: Any, flags: Any) -> Any:
        return tf.identity(result), lambda gradient: (gradient, tf.one_hot(number, flags.shape[0]))

    return identity(result, flags) if result.dtype.is_floating else result


def _in_python(
    function: Callable[..., list[Any]], tensors: Sequence[Any], forms: Sequence[tuple[Any, Any]]
) -> list[Any]:
    """`forms` has each result's type and shape."""
    if tf.executing_eagerly():
        return function(*tensors)
    results = tf.py_function(
        tf.autograph.experimental.do_not_convert(function), list(tensors), [tf.as_dtype(dtype) for dtype, _ in forms]
    )
    return [tf.ensure_shape(result, shape) for result, (_, shape) in zip(results, forms, strict=True)]


def _infer(dispatcher: Dispatcher, arguments: Any) -> tuple[Deferred, list[list[int | None]]]:
    """The results' shapes. A size is known if it does not change with the sizes that are unknown."""

    def sample(unknown: int) -> tuple[Deferred, list[Shape]]:
        types = dispatcher.options.out_dtype
        deferred = defer(
            dispatcher.binder, arguments, lambda leaf: describe(leaf, unknown), LIBRARY, types, dialect(arguments)
        )
        return deferred, [deferred.shapes[result] for result in deferred.program.results]

    sizes = [size for leaf in leaves(arguments) if describe(leaf) for size in leaf.shape]
    try:
        deferred, first = sample(_SAMPLE_SIZES[0])
        second = sample(_SAMPLE_SIZES[1])[1] if None in sizes else first
        return deferred, [
            [a if a == b else None for a, b in zip(*pair, strict=True)] for pair in zip(first, second, strict=True)
        ]
    except ShapeError:
        for size in (
            dict.fromkeys(filter(None, sizes)) if None in sizes else ()
        ):  # an unknown size must match a known one
            with suppress(ShapeError):
                deferred, first = sample(size)
                return deferred, [[None] * len(shape) for shape in first]
        raise
