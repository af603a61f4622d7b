"""Sizes and numbers of a trace as torch's SymInt and SymFloat. Whatever torch asks about one becomes a guard."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cached_property, partialmethod
from typing import Any

import torch
import torch.fx.experimental.sym_node  # gives SymInt its operators

from tilemm.ir.values import NumberValue, Value


class Symbol:
    """What torch expects behind a SymInt, SymFloat or SymBool. It adds no node to the trace until one is needed."""

    def __init__(self, scope: Any, hint: Any, build: Callable[[], Any] | None = None) -> None:
        self.scope, self.hint, self._build = scope, hint, build
        self.is_guarded = True  # and so is all that is worked out from it

    @classmethod
    def of(cls, number: NumberValue) -> Symbol:
        return cls(number.scope, number.scope.values[number.node], lambda: number)

    def wrapped(self) -> Any:
        return {int: torch.SymInt, float: torch.SymFloat}[type(self.hint)](self)

    @cached_property
    def traced(self) -> Any:
        with self.scope.uncounted():
            found = self._build() if self._build else self.hint
            return found if isinstance(found, Value) else self.scope.wrap(self.scope.literal(found))

    def _guard(self, *_: Any) -> Any:
        if self._build and self.is_guarded:
            self.scope.specialise(self.traced.node)
        return self.hint

    guard_int = guard_bool = int_ = expect_true = _guard
    guard_or_false = guard_or_true = guard_size_oblivious = statically_known_true = _guard

    def guard_float(self, *_: Any) -> float:
        return float(self._guard())

    def bool_(self) -> bool:
        return bool((self if self.is_bool() else self._applied(operator.ne, self._constant(0)))._guard())

    def _constant(self, value: Any) -> Symbol:
        return Symbol(self.scope, value)

    wrap_int = wrap_float = wrap_bool = _constant

    def _applied(self, function: Callable[..., Any], *others: Symbol) -> Symbol:
        args = self, *others
        result = Symbol(self.scope, function(*(arg.hint for arg in args)))
        if any(arg._build for arg in args):
            result._build = lambda: function(*(arg.traced for arg in args))
        result.is_guarded = all(arg.is_guarded for arg in args)
        return result

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def is_constant(self) -> bool:
        """It makes torch's Python code take each comparison for a plain bool, through a guard."""
        return self.is_bool()

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return None if self._build else self.hint

    def clone(self) -> Symbol:
        return self

    def _graph_repr(self) -> str:
        return repr(self.hint)

    def _is_dense(self, *_: Any) -> Symbol:
        return self._constant(True)

    def _is_channels_last(self, *_: Any) -> Symbol:
        return self._constant(False)

    is_contiguous = is_non_overlapping_and_dense = _is_dense
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _is_channels_last
    is_channels_last_strides_2d = is_channels_last_strides_3d = _is_channels_last


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod", "neg", "pos", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("truediv", "float_truediv", "int_truediv"), operator.truediv),
    **dict.fromkeys(("floordiv", "int_floordiv"), operator.floordiv),
    **dict.fromkeys(("pow", "float_pow", "pow_by_natural"), operator.pow),
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": lambda truth: truth == 0,
    "sym_ite": lambda truth, then, otherwise: then if truth else otherwise,
    "sym_min": min,
    "sym_max": max,
    "sym_float": lambda number: number * 1.0,
    "sym_sqrt": lambda number: number**0.5,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": int,
}
for _name, _function in _FUNCTIONS.items():
    setattr(Symbol, _name, partialmethod(Symbol._applied, _function))
Symbol.str = Symbol._graph_repr  # type: ignore[attr-defined]
