"""Makes a custom call ready for one device and one set of buffers, and checks that those are the ones it needs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tilemm.backends.base import Executable
from tilemm.errors import TraceError
from tilemm.frameworks.xla.custom_call import CustomCall
from tilemm.ir.dtypes import UINT32, DType
from tilemm.ir.host_numbers import guards_hold
from tilemm.ir.primitives import Array
from tilemm.ir.shapes import Shape, infer_shapes
from tilemm.plan.tensors import Layout
from tilemm.runtime.lowered import Lowered
from tilemm.runtime.placement import backend_for


class Buffer(NamedTuple):
    """One of XLA's, which are dense and row-major."""

    dtype: DType
    shape: Shape
    misalignment: int = 0

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class BoundCall(NamedTuple):
    executable: Executable
    scalars: list[Any]


@lru_cache(maxsize=1024)
def bound_to(call: CustomCall, operands: tuple[Buffer, ...], results: tuple[Buffer, ...], device: int) -> BoundCall:
    """`results` has no workspace. A stored call can come with any buffers, so nothing about them is trusted."""
    shapes = _program_shapes(call, operands)
    if not guards_hold(call.program, infer_shapes(call.program, shapes), call.numbers):
        raise TraceError(
            "This call holds only for the sizes that steered its function when it was traced, "
            f"and not for {shapes}. Trace it for these."
        )
    types = [node.dtype for node in call.program.inputs(Array)]
    for size, has_axis in call.batches:
        shapes = [(size, *shape) if has else shape for shape, has in zip(shapes, has_axis, strict=True)]
    dense, batches = list(map(Layout.contiguous, shapes, types)), [batch.arrays for batch in call.batches]
    lowered = Lowered.over_batches(call.program, dense, batches, call.options.batch_invariant)
    arrays, needed = list(map(Buffer, types, shapes)), [Buffer(x.dtype, x.shape) for x in lowered.results]
    passed = [number for number in range(len(arrays)) if number not in call.absent]
    _check("operands", [arrays[number] for number in passed], [operands[number] for number in passed])
    _check("results", needed, results)
    given = zip(lowered.layouts, (*operands, *results), strict=True)
    layouts = [layout._replace(misalignment=buffer.misalignment) for layout, buffer in given]
    executable = backend_for(call.options.device, device).prepare(lowered.chain, layouts, call.options)
    return BoundCall(executable, lowered.scalars(call.numbers))


def in_halves(buffer: Buffer) -> Buffer:
    """A saved position is an int64 even where JAX has no such type, so it travels as two uint32."""
    return Buffer(UINT32, (*buffer.shape, buffer.dtype.size // UINT32.size))


def _program_shapes(call: CustomCall, operands: Sequence[Buffer]) -> list[Shape]:
    """Of the arrays as the program sees them, with no axis of a batch."""
    nodes = call.program.inputs(Array)
    if len(operands) != len(nodes):
        raise _misfit("operands", f"{len(nodes)} of them", operands)
    shapes = []
    for number, (node, operand) in enumerate(zip(nodes, operands, strict=True)):
        first = 1 if number in call.absent else sum(batch.arrays[number] for batch in call.batches)
        shapes.append(operand.shape[first : first + node.ndim])
        if len(shapes[-1]) != node.ndim:
            raise _misfit("operands", f"{first + node.ndim} dimensions in number {number}", operands)
    return shapes


def _check(what: str, needed: Sequence[Buffer], given: Sequence[Buffer]) -> None:
    def fits(own: Buffer, other: Buffer) -> bool:
        other = other._replace(misalignment=0)
        return other == own or (own.dtype.size > UINT32.size and other == in_halves(own))

    if len(needed) != len(given) or not all(map(fits, needed, given)):
        raise _misfit(what, str(list(needed)), given)


def _misfit(what: str, needed: str, given: Sequence[Buffer]) -> TraceError:
    return TraceError(
        f"This call's {what} are {list(given)}, and its program needs {needed}. Trace or export it again, "
        "for these sizes."
    )
