"""A Program as one XLA custom call, which launches on XLA's own stream, also under vmap and shard_map."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from tilemm.frameworks.jax.primitive import fused_p
from tilemm.frameworks.xla.custom_call import Batch, CustomCall
from tilemm.frameworks.xla.executables import Buffer, in_halves
from tilemm.ir.dtypes import DType, resolve
from tilemm.ir.graph import Program
from tilemm.ir.shapes import infer_shapes
from tilemm.tracing.trace import ArraySpec


def held_as(dtype: DType) -> DType:
    """JAX has no 64-bit types unless they are switched on."""
    return resolve(jax.dtypes.canonicalize_dtype(dtype.numpy), "A type")


def _varying_axes(array: Any) -> frozenset[Any]:
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def varying_alike(arrays: Sequence[Any], like: Sequence[Any] = ()) -> list[Any]:
    """Under shard_map, marks each as varying over every mesh axis that any does. That sums its gradient."""
    axes = frozenset[Any]().union(*map(_varying_axes, (*arrays, *like)))
    return [jax.lax.pcast(a, tuple(rest), to="varying") if (rest := axes - _varying_axes(a)) else a for a in arrays]


@dataclass(frozen=True)
class ShapedCall:
    custom_call: CustomCall
    specs: tuple[ArraySpec, ...]  # with no axis of a batch
    device: int

    @property
    def result_specs(self) -> list[ArraySpec]:
        program = self.custom_call.program
        shapes = infer_shapes(program, [spec.shape for spec in self.specs])
        return [ArraySpec(program.nodes[result].dtype, shapes[result]) for result in program.results]

    def of(self, program: Program, specs: Sequence[ArraySpec] = ()) -> ShapedCall:
        """Another program under the same numbers and options, for these arrays or else the same."""
        return ShapedCall(replace(self.custom_call, program=program), tuple(specs) or self.specs, self.device)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """An array that is None is absent."""
        absent = tuple(number for number, array in enumerate(arrays) if array is None)
        present = [array for array in arrays if array is not None]
        call = replace(self, custom_call=replace(self.custom_call, absent=absent))
        return varying_alike(_batchable(call)(*present), present)

    def zeros(self, result: int, arrays: Sequence[Any]) -> Any:
        """In the place of one result of a call with these arrays."""
        spec = self.result_specs[result]
        return varying_alike([jax.numpy.zeros(spec.shape, spec.dtype.numpy)], arrays)[0]


@lru_cache(maxsize=1024)
def _batchable(call: ShapedCall) -> Callable[..., Any]:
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


def _results(call: ShapedCall) -> tuple[Buffer, ...]:
    batch_sizes = [batch.size for batch in reversed(call.custom_call.batches)]
    results = (Buffer(spec.dtype, (*batch_sizes, *spec.shape)) for spec in call.result_specs)
    return tuple(result if held_as(result.dtype) is result.dtype else in_halves(result) for result in results)
