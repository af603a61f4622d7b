"""Runs a Program on torch's DTensors. Each device runs all that it can as one local Program, fully fused.

The Program is cut only where a sum runs across devices, or a value must be divided another way. There float32
partials go through DTensor's own collectives, so what follows runs once, on the full sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tilemm.autodiff.adjoints import active_nodes
from tilemm.errors import DeviceError, DTypeError, TraceError
from tilemm.frameworks.sharding import Split, axis_maps, local_box, mapped, propagate, settled
from tilemm.frameworks.torch import op as torch_op
from tilemm.frameworks.torch.transforms import FIRST_GRADIENTS_ONLY
from tilemm.fusion.rewrites.rewriting import with_identity
from tilemm.interop.torch_internals import is_in_a_transform
from tilemm.interop.torch_tensors import has_tangent, seed_beside, wants_gradient
from tilemm.ir.dtypes import INT64, resolve
from tilemm.ir.graph import Program, sources
from tilemm.ir.host_numbers import Numbers
from tilemm.ir.primitives import Array, Broadcast, CustomGradient, Literal, Position, Reduce, Reshape, Zeros
from tilemm.ir.shapes import infer_shapes
from tilemm.ir.values import Scope
from tilemm.options import Options
from tilemm.plan.tensors import Layout
from tilemm.tracing import functions, reducing

_EXTREME_BEHIND = {"argmax": "max", "argmin": "min", "exp_sum": "max"}
_BEYOND_ANY_POSITION = 2**63 - 1
_NO_CUSTOM_GRADIENTS = (
    "On DTensors, no gradient passes an autograd.Function or an in-place operator under no_grad inside a fused "
    "function. Do that outside the call."
)


def run(
    program: Program, options: Options, tensors: Sequence[Any], numbers: Sequence[Any], takes_seed: bool
) -> list[Any]:
    if not all(isinstance(tensor, DTensor) for tensor in tensors):
        raise DTypeError(
            "This call has DTensors and plain tensors. Wrap the plain ones with DTensor.from_local, "
            "and make a quantised array from a DTensor."
        )
    if any(tensor.device_mesh != tensors[0].device_mesh for tensor in tensors):
        raise DeviceError("The DTensors of this call are on different meshes. Redistribute them to one.")
    if is_in_a_transform() or any(map(has_tangent, tensors)):
        raise TraceError(FIRST_GRADIENTS_ONLY)
    if any(isinstance(node.op, CustomGradient) for node in program.nodes):
        program = _without_custom_gradients(program, tensors)
    return _Call(program, options, [*tensors, _seed(tensors[0])] if takes_seed else tensors, numbers).results()


def _without_custom_gradients(program: Program, tensors: Sequence[Any]) -> Program:
    """They have no sharding rule, and change nothing unless a gradient would take one."""
    nodes, used = program.nodes, sources(program.nodes, program.results)
    active = active_nodes(nodes, used, [number for number, tensor in enumerate(tensors) if wants_gradient(tensor)])
    for node in (nodes[position] for position in sorted(used)):
        if isinstance(node.op, CustomGradient) and node.args[1] in active:
            raise TraceError(node.op.refusal or _NO_CUSTOM_GRADIENTS)
    return with_identity(program, lambda _, node: node.args[0] if isinstance(node.op, CustomGradient) else None)


def _seed(model: Any) -> Any:
    """Each rank draws one, and all take the largest: copies of a value must get one mask, however ranks are seeded."""
    mesh = model.device_mesh
    return DTensor.from_local(seed_beside(model), mesh, [Partial("max")] * mesh.ndim)


class _Use(NamedTuple):
    """A node, as a local Program needs it."""

    node: int
    split: Split
    # For each dimension of the mesh, whether devices do different things with the same copy of it. Each then has
    # only a share of its gradient.
    shared: tuple[bool, ...]

    def of_argument(self, node: int, split: Split) -> _Use:
        dimensions = zip(split, self.split, self.shared, strict=True)
        shared = (its is None and (own is not None or is_shared) for its, own, is_shared in dimensions)
        return _Use(node, split, tuple(shared))


class _Call:
    def __init__(self, program: Program, options: Options, tensors: Sequence[Any], numbers: Sequence[Any]) -> None:
        self.program, self.nodes, self.options, self.tensors = program, program.nodes, options, tensors
        self.mesh = tensors[0].device_mesh
        self.shapes = infer_shapes(program, [tuple(map(int, tensor.shape)) for tensor in tensors])
        self.values = Numbers.of(program, self.shapes).evaluate(numbers) or {}
        splits = [tuple(p.dim if type(p) is Shard else None for p in tensor.placements) for tensor in tensors]
        self.shardings = propagate(self.nodes, self.shapes, splits, self.mesh.shape)
        self.generated: set[int] = set()  # from positions and scalars alone, so a device can work out any part
        for position, node in enumerate(self.nodes):
            is_made = not isinstance(node.op, Array) and not node.op.sums and self.generated.issuperset(node.reads)
            if is_made or not node.ndim:
                self.generated.add(position)
        self._whole: dict[int, Any] = {}
        self._moved: dict[tuple[int, Split], Any] = {}

    def results(self) -> list[Any]:
        segment, results = _Segment(self), self.program.results
        splits = [settled(self.shardings[result].split) for result in results]
        outputs = segment.run(
            segment.add([self.use(result, split) for result, split in zip(results, splits, strict=True)])
        )
        return [
            self.assembled(*parts) for parts in zip(outputs, (self.shapes[r] for r in results), splits, strict=True)
        ]

    def use(self, node: int, split: Split) -> _Use:
        return _Use(node, split, (False,) * len(split))

    def box(self, node: int, split: Split) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return local_box(self.shapes[node], split, self.mesh.shape, self.mesh.get_coordinate())

    def assembled(self, local: Any, shape: Sequence[int], split: Split) -> Any:
        strides = Layout.contiguous(tuple(shape), INT64).strides
        return DTensor.from_local(local, self.mesh, _placements(split), shape=torch.Size(shape), stride=strides)

    def divided(self, node: int, split: Split) -> Any:
        """The node's unrounded values as a DTensor with this split. Every device asks for the same, in one order."""
        if node not in self._whole:
            self._whole[node] = self._compute(node)
        if (node, split) not in self._moved:
            whole, placements = self._whole[node], _placements(split)
            self._moved[node, split] = (
                whole if whole.placements == placements else whole.redistribute(placements=placements)
            )
        return self._moved[node, split]

    def _compute(self, position: int) -> Any:
        node, split = self.nodes[position], self.shardings[position].split
        if isinstance(node.op, Array):
            return self.tensors[node.op.number]
        if isinstance(node.op, Reduce) and self.shardings[position].is_partial:
            return self._reduce_across_devices(position, node.op.kind, node.op.axes)
        segment = _Segment(self)
        (value,) = segment.add([self.use(position, split)])
        (local,) = segment.run([segment.scope.convert(value, node.dtype.compute)])
        return self.assembled(local, self.shapes[position], split)

    def _reduce_across_devices(self, position: int, kind: str, axes: tuple[int, ...]) -> Any:
        """Each device reduces its part, and then each merges all those partials."""
        node, sharding, segment = self.nodes[position], self.shardings[position], _Segment(self)
        split, scope = sharding.arguments[0], segment.scope
        (part,) = map(scope.wrap, segment.add([self.use(node.args[0], split)]))
        partials = [getattr(reducing, _EXTREME_BEHIND.get(kind, kind))(part, axes, True)]
        if kind == "exp_sum":
            partials = [functions.detach(partials[0]), part.reduced("exp_sum", axes, partials[0])]
        elif kind in _EXTREME_BEHIND:
            start = segment.number(self.box(node.args[0], split)[0][axes[0]])
            partials.append(part.reduced(kind, axes) + scope.wrap(start))

        shape = list(self.shapes[position])
        for axis, count in zip(split, self.mesh.shape, strict=True):
            if axis is not None and axis in axes:
                shape[axis] *= count
        kept, last = settled(sharding.split), _Segment(self)
        divided = [self.assembled(local, shape, split) for local in segment.run([p.node for p in partials])]
        gathered = (one.redistribute(placements=_placements(kept)).to_local() for one in divided)
        result = _merged(kind, axes, *(last.scope.wrap(last.array(one)) for one in gathered))
        return self.assembled(last.run([result.node])[0], self.shapes[position], kept)


def _merged(kind: str, axes: tuple[int, ...], values: Any, beside: Any = None) -> Any:
    """Of all devices' partials. Where the `values` are only the extremes behind it, its own are `beside` them."""
    result = getattr(reducing, _EXTREME_BEHIND.get(kind, kind))(values, axes, True)
    if kind == "exp_sum":
        rescaled = functions.where(values == -torch.inf, 0, beside) * functions.exp(values - result)
        return reducing.sum(rescaled, axes, True)
    if kind in _EXTREME_BEHIND:
        wins = (values == result) | (values != values)  # a NaN beats any number
        return reducing.min(functions.where(wins, beside, _BEYOND_ANY_POSITION), axes, True)
    return result


class _NeverNone(torch.autograd.Function):  # type: ignore[misc]
    """Turns a missing gradient into zeros, since DTensor's collectives cannot take a missing one."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if torch.is_grad_enabled():  # a gradient that is a partial sum would be differentiated as if it were whole
            raise TraceError(FIRST_GRADIENTS_ONLY)
        return gradient


class _Segment:
    """One local Program."""

    def __init__(self, call: _Call) -> None:
        self._call = call
        self.scope = Scope()
        self._arrays: list[Any] = []
        self._numbers: list[Any] = []

    def array(self, tensor: Any) -> int:
        self._arrays.append(_NeverNone.apply(tensor) if tensor.requires_grad else tensor)
        return self.scope.array("a part", resolve(tensor.dtype, "a part"), tuple(map(int, tensor.shape)))

    def number(self, value: Any) -> int:
        self._numbers.append(int(value) if isinstance(value, bool) else value)
        number = self.scope.number("a number", self._numbers[-1])
        return self.scope.pointwise("not_equal", number, self.scope.literal(0)) if isinstance(value, bool) else number

    def run(self, results: Sequence[int]) -> list[Any]:
        if not self._arrays:  # a call needs one, to know its device
            self.array(torch_op.shape_only(self._call.tensors[0].to_local(), (), torch.bool))
        return torch_op.run(self.scope.finish(results), self._call.options, self._arrays, self._numbers)

    def add(self, roots: Sequence[_Use]) -> list[int]:
        wanted: dict[int, dict[_Use, None]] = {}
        for root in roots:
            wanted.setdefault(root.node, {})[root] = None
        for position in range(max(wanted), -1, -1):
            for use in wanted.get(position, ()):
                for argument in self._arguments(use) or ():
                    if argument.node in self._call.nodes[position].needs:
                        wanted.setdefault(argument.node, {})[argument] = None
        made: dict[_Use, int] = {}
        for position in sorted(wanted):
            for use in wanted[position]:
                made[use] = self._make(use, made)
        return [made[root] for root in roots]

    def _arguments(self, use: _Use) -> list[_Use] | None:
        """None for a value that comes from outside this segment."""
        call, node = self._call, self._call.nodes[use.node]
        if node.dtype.is_number or isinstance(node.op, Position | Zeros):
            return []
        needed = call.shardings[use.node].arguments
        if node.op.is_view or (node.ndim and use.node in call.generated):  # its arguments are divided in its stead
            shapes = [call.shapes[arg] for arg in node.args]
            maps = axis_maps(node.op, call.shapes[use.node], shapes, use.split, call.mesh.shape)
            if any(axis is not None and all(axis not in axes for axes in maps) for axis in use.split):
                return None
            needed = tuple(mapped(use.split, axes) for axes in maps)
        elif isinstance(node.op, Array) or use.split != call.shardings[use.node].split:
            return None
        return [use.of_argument(arg, split) for arg, split in zip(node.args, needed, strict=True)]

    def _make(self, use: _Use, made: dict[_Use, int]) -> int:
        call, scope, node = self._call, self.scope, self._call.nodes[use.node]
        if node.dtype.is_number:
            number = call.values[use.node]
            return scope.literal(number, node.op.slot) if isinstance(node.op, Literal) else self.number(number)
        if isinstance(node.op, Position):
            position = scope.add(node.op, (self._shape_of(use),), INT64)
            return scope.pointwise("add", position, self.number(call.box(use.node, use.split)[0][node.op.axis]))
        local_shape = call.box(use.node, settled(use.split))[1]
        if isinstance(node.op, Zeros):
            return scope.add(node.op, scope.size_nodes(local_shape), node.dtype, node.name)
        arguments = self._arguments(use)
        if arguments is None:
            gradient = [Partial() if s else p for p, s in zip(_placements(use.split), use.shared, strict=True)]
            value = self.array(call.divided(use.node, use.split).to_local(grad_placements=gradient))
            return (
                value if scope.nodes[value].dtype is node.dtype else scope.add(Broadcast(), (value, value), node.dtype)
            )
        if isinstance(node.op, Reduce):
            part, others = made[arguments[0]], (call.nodes[arg] for arg in node.args[1:])
            args = [part, *(scope.add(other.op, (part,), other.dtype) for other in others)]
        elif isinstance(node.op, Reshape):
            args = [made[arguments[0]], *scope.size_nodes(local_shape)]
        else:
            args = [made[one] if one.node in node.needs else self._unread(one) for one in arguments]
        return scope.add(node.op, tuple(args), node.dtype, node.name)

    def _unread(self, use: _Use) -> int:
        """It lends its shape, or is the size of an axis that is never divided."""
        values = self._call.values
        return self.scope.literal(values[use.node]) if use.node in values else self._shape_of(use)

    def _shape_of(self, use: _Use) -> int:
        model, shape = self._call.tensors[0].to_local(), self._call.box(use.node, use.split)[1]
        return self.array(torch_op.shape_only(model, shape, torch.bool))


def _placements(split: Split) -> tuple[Any, ...]:
    return tuple(Replicate() if axis is None else Partial() if axis < 0 else Shard(axis) for axis in split)
