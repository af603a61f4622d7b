"""Lowers one ATen op: by the table, as its functional twin with a write, or by running its decomposition."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from tilemm.errors import DTypeError, Error, ShapeError, TraceError
from tilemm.interop.aten.shadows import Shadows
from tilemm.interop.aten.table import NEEDS_SCOPE, TABLE, Unsupported, in_type, type_of
from tilemm.interop.torch_internals import DispatchMode, beneath_autograd, decomposition_of, is_composite, schema_of
from tilemm.ir.builder import user_place
from tilemm.ir.dtypes import Kind
from tilemm.tracing import arranging, functions
from tilemm.tracing.pytree import leaves, substituted
from tilemm.tracing.stand_ins import ArrayStandIn

_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}
_CONVERSIONS = {"to", "_to_copy", "type_as", "prims::convert_element_type"}
# Their results after the first are statistics, which have no gradient.
_NORMS = {"native_layer_norm", "_fused_rms_norm", "native_batch_norm", "_native_batch_norm_legit"}
_DEFAULT_TYPES = {4: torch.int64}  # a schema gives a default type by its number
_FOR_EACH = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}  # where names differ


def lower(scope: Any, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An op's results. Its arguments are as torch's dispatcher gives them, with traced values for the tensors."""
    with apart_from_torchs_modes(scope):
        return Lowering(scope).lower(op, args, kwargs)


@contextmanager
def apart_from_torchs_modes(scope: Any) -> Iterator[None]:
    if is_tracked := scope.dialect.tracks_gradients():
        scope.attach_pending_gradients()  # or the first read inside would, without the modes that this needs
    writes = scope.untracked_writes
    with beneath_autograd():
        yield
    if is_tracked:  # torch's own, such as the clamp in cosine_similarity, are not the user's no_grad
        scope.untracked_writes = writes


class _Recorder(DispatchMode):
    def __init__(self, lowering: Lowering, shadows: Shadows) -> None:
        super().__init__()
        self._lowering, self._shadows = lowering, shadows

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.size.default:  # `run` tries again
            raise RuntimeError("it needs plain sizes")
        return self._shadows.to_torch(self._lowering.lower(op, *self._shadows.to_traced((args, kwargs or {}))))


class Lowering:
    def __init__(self, scope: Any) -> None:
        self._scope = scope
        self._decomposing: list[Any] = []
        self.has_met_an_op = False

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs torch's code, and lowers each op that it calls."""
        storages = [value.memory.storage for value in leaves((args, kwargs)) if isinstance(value, ArrayStandIn)]
        writes = [len(storage.writes) for storage in storages]
        try:
            return self._run(function, args, kwargs, Shadows(self._scope, is_symbolic=True))
        except Error:
            raise
        except Exception:  # much of torch takes plain sizes only
            if writes != [len(storage.writes) for storage in storages]:
                raise
        return self._run(function, args, kwargs, Shadows(self._scope, is_symbolic=False))

    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any, shadows: Shadows) -> Any:
        args, kwargs = shadows.to_torch((args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = shadows.device
        with _Recorder(self, shadows):
            result = function(*args, **kwargs)
        found = shadows.to_traced(result)
        kind: Any = type(result)
        return named_tuple(kind)(*found) if hasattr(result, "n_fields") else found

    def lower(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.has_met_an_op = True
        result = self._lower(op, args, kwargs)
        return (result[0], *map(functions.detach, result[1:])) if _name(op) in _NORMS else result

    def _lower(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, overload = _name(op), schema_of(op).overload_name or "default"
        if kwargs.get("layout") not in (None, torch.strided):
            raise Unsupported("its tensors are dense")
        if function := TABLE.get(f"{name}.{overload}") or (not _outs(op) and TABLE.get(name)):
            positional, named = _by_schema(op, args, kwargs)
            if function in NEEDS_SCOPE:
                positional.insert(0, self._scope)
            result = function(*positional, **named)
            if name in _CONVERSIONS and self._decomposing:
                result = _unrounded(args[0], result)
            if result is not NotImplemented:
                return result if _can_alias(op) else _apart_from(args, result)
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            raise Unsupported(f"{name} changes a shape in place", f"Write x = x.{name.removesuffix('_')}(...).")
        if twin := _functional_twin(op):
            targets = [kwargs[out] for out in _outs(op)] or [args[0]]
            results = self.lower(twin, args, {key: value for key, value in kwargs.items() if key not in _outs(op)})
            for target, result in zip(leaves(targets), leaves(results), strict=True):
                store(result, target)
            return targets[0] if len(targets) == 1 else tuple(targets)
        return self._decomposed(name, op, args, kwargs)

    def _decomposed(self, name: str, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_composite(op):
            function = op.decompose
        elif torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported(f"{name} draws random numbers, which only dropout can", "Pass it as an argument.")
        else:
            function = decomposition_of(op)
        if function is None or op in self._decomposing:
            outermost = _name(self._decomposing[0]) if self._decomposing else name
            raise Unsupported(f"tilemm has no kernel for {outermost if function else name}")
        self._decomposing.append(op)
        try:
            result = self.run(function, args, kwargs)
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            raise Unsupported(f"tilemm has no kernel for {name} with these arguments")
        return result if _can_alias(op) else _apart_from(args, result)

    def _for_each(self, name: str, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        bare, suffix = name.removesuffix("_"), "_" if name.endswith("_") else ""
        function = getattr(torch.ops.aten, _FOR_EACH.get(bare, bare) + suffix)
        if bare in ("addcmul", "addcdiv") and len(args) == 4:
            args, kwargs = args[:3], {"value": args[3]}
        results = []
        for number in range(len(next(arg for arg in args if isinstance(arg, tuple | list)))):
            own = [arg[number] if isinstance(arg, tuple | list) else arg for arg in (*args, *kwargs.values())]
            results.append(self.run(function, own[: len(args)], dict(zip(kwargs, own[len(args) :], strict=True))))
        return results if schema_of(op).returns else None


def store(result: Any, target: Any) -> None:
    """As an in-place op or `out=` does."""
    if not isinstance(target, ArrayStandIn):
        raise TraceError(f"{user_place()}: out is not a tensor of the fused function. Pass it as an argument.")
    if result.type_.kind > target.type_.kind:
        raise DTypeError(
            f"{user_place()}: the result is {result.type_}, and cannot be written into {target.label}, which is "
            f"{target.type_}. Convert one of them first."
        )
    if result.shape != target.shape:
        raise ShapeError(
            f"{user_place()}: the result is {result.sizes}, and cannot be written into {target.label}, which is "
            f"{target.sizes}. Give both one shape."
        )
    target.scope.write(target, in_type(result, target.type_))


def _by_schema(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    positional, named = [], {}
    for number, parameter in enumerate(schema_of(op).arguments):
        if parameter.name in _PLACEMENT:
            continue
        value = args[number] if number < len(args) else kwargs.get(parameter.name, parameter.default_value)
        if "dtype" in parameter.name and isinstance(value, int):
            value = _DEFAULT_TYPES[value]
        value = type_of(value) if isinstance(value, torch.dtype) else value
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    return positional, named


def _unrounded(x: Any, result: Any) -> Any:
    """A decomposition widens short floats and rounds them again, where the user wrote no conversion."""
    if result is x or not (x.type_.kind is result.type_.kind is Kind.FLOAT):
        return result
    return arranging.copied(in_type(x, result.type_))


def _apart_from(args: Sequence[Any], result: Any) -> Any:
    """The results of an op that gives no views, with memories of their own."""
    taken = [value.memory.storage for value in leaves(args) if isinstance(value, ArrayStandIn)]

    def own(value: Any) -> Any:
        if not isinstance(value, ArrayStandIn):
            return value
        value = arranging.copied(value) if value.path or value.memory.storage in taken else value
        taken.append(value.memory.storage)
        return value

    return substituted(result, own)


def _name(op: Any) -> str:
    return str(schema_of(op).name).removeprefix("aten::")


@cache
def _can_alias(op: Any) -> bool:
    return is_composite(op) or any(result.alias_info for result in schema_of(op).returns)


@cache
def _outs(op: Any) -> list[str]:
    return [
        one.name for one in schema_of(op).arguments if one.kwarg_only and one.alias_info and one.alias_info.is_write
    ]


@cache
def _functional_twin(op: Any) -> Any:
    """For an op that writes its result into its first argument, or into `out`."""

    def parameters(one: Any) -> list[str]:
        return [str(p.type) for p in schema_of(one).arguments if p.name not in _outs(one)]

    name = op.overloadpacket.__name__
    if name.startswith("__i"):
        name = "__" + name.removeprefix("__i")
    elif name.endswith("_") and not name.endswith("__"):
        name = name.removesuffix("_")
    elif not _outs(op):
        return None
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    twins = (getattr(packet, overload) for overload in (packet.overloads() if packet else ()))
    return next((twin for twin in twins if not schema_of(twin).is_mutable and parameters(twin) == parameters(op)), None)


@cache
def named_tuple(kind: Any) -> Any:
    """torch's own lose their names when their items are replaced."""
    return namedtuple(kind.__name__, kind.__match_args__)
