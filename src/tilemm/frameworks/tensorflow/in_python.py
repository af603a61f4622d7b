"""Runs a call's passes in Python, where a custom call cannot. Memory goes through the general DLPack path.

TensorFlow offers no stream there. Exporting a tensor waits for the device, and that path waits for its own launches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from tilemm.errors import DeviceError, ShapeError
from tilemm.frameworks.deferred import Deferred
from tilemm.frameworks.tensorflow.tensors import SAMPLE_SIZE, check_type, describe, dialect, traced_at
from tilemm.interop import dlpack
from tilemm.interop.base import Description
from tilemm.interop.foreign_arrays import ForeignAdapter, read_capsule
from tilemm.interop.registry import ADAPTERS
from tilemm.ir.dtypes import DType, Kind
from tilemm.ir.shapes import Shape
from tilemm.runtime.dispatch import Dispatcher
from tilemm.tracing.dialect import Dialect
from tilemm.tracing.pytree import leaves, substituted

_OTHER_SAMPLE_SIZES = 7560, 10_007, 1  # one that most reshapes take too, a prime, and one that cuts slices short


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
        check_type(dtype, "A result")
        # An int32 would be filled on the host, and few types can be filled on every device.
        by_size = {1: "uint8", 2: "float16", 4: "float32", 8: "float64"}
        filled = dtype.name if dtype.kind in (Kind.BOOL, Kind.COMPLEX) else by_size[dtype.size]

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


class PythonCall:
    """It traces again for each run's sizes, and keeps nothing between the passes."""

    def __init__(self, dispatcher: Dispatcher, arguments: Any, deferred: Deferred, samples: Sequence[int]) -> None:
        self._dispatcher, self._arguments, self._deferred, self._samples = dispatcher, arguments, deferred, samples

    def forward(self, tensors: Sequence[Any], wanted: tuple[int, ...]) -> list[Any]:
        def run(*tensors: Any) -> list[Any]:
            args, kwargs = self._with(tensors)
            return [result.tensor for result in leaves(self._dispatcher.call(args, kwargs, None))]

        program = self._deferred.program
        types = [program.nodes[result].dtype.name for result in program.results]
        return _in_python(run, tensors, list(zip(types, self._result_shapes(), strict=True)))

    def backward(self, tensors: Sequence[Any], wanted: tuple[int, ...], upstream: Sequence[Any]) -> list[Any]:
        def run(*values: Any) -> list[Any]:
            arrays, given = values[: len(tensors)], iter(values[len(tensors) :])
            args, kwargs = self._with(arrays)
            exported = [None if one is None else _Exported(next(given)) for one in upstream]
            found = self._dispatcher.gradients(args, kwargs, wanted, exported)
            return [found[number].tensor if found[number] else tf.zeros_like(arrays[number]) for number in wanted]

        values = [*tensors, *(one for one in upstream if one is not None)]
        found = _in_python(run, values, [(tensors[number].dtype, tensors[number].shape) for number in wanted])
        return list(map(dict(zip(wanted, found, strict=True)).get, range(len(tensors))))

    def _with(self, tensors: Sequence[Any]) -> Any:
        arrays = iter(tensors)
        return substituted(self._arguments, lambda x: _Exported(next(arrays), s.kind) if (s := describe(x)) else x)

    def _result_shapes(self) -> list[list[int | None]]:
        """A size is known if it does not change with the sizes that are unknown."""
        traces = [self._deferred]
        for size in _OTHER_SAMPLE_SIZES if self._samples else ():
            with suppress(ShapeError):
                others = [size if sample == SAMPLE_SIZE else sample for sample in self._samples]
                traces.append(traced_at(self._dispatcher, self._arguments, others))
        all_varied = not self._samples or (len(traces) > 1 and set(self._samples) == {SAMPLE_SIZE})
        shapes = zip(*([trace.shapes[result] for result in trace.program.results] for trace in traces), strict=True)
        return [
            [sizes[0] if all_varied and len(set(sizes)) == 1 else None for sizes in zip(*of_result, strict=False)]
            for of_result in shapes
        ]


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
