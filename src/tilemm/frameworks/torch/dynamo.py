"""A fused function inside torch.compile.

Dynamo reads `call`, and puts `_opaque` in its graph unread. torch then runs that on fake tensors, which leaves our
op in the graph. Only the function's key and plain data pass between them.
"""

from __future__ import annotations

from typing import Any

import torch

from tilemm.frameworks.torch import calls as torch_calls
from tilemm.runtime.binding import outs_of
from tilemm.runtime.registry import DISPATCHERS, dispatcher_of
from tilemm.tracing.outside import Variable, named_variables, names_in
from tilemm.tracing.pytree import filled

_forms: dict[str, Any] = {}  # of the latest call that was traced. Dynamo traces one frame at a time.


class _Forms:
    """Holds results' forms as attributes. Dynamo can walk those, but not a nest that a constant function returns."""


def call(key: str, variables: list[Variable], args: Any, kwargs: Any, out: Any) -> Any:
    """`variables` is the dispatcher's list, which Dynamo has not looked into yet."""
    _find_variables(key)
    values = [variable.read() for variable in variables]  # Dynamo guards what it sees being read
    outs = list(outs_of(out))
    results = _opaque(key, args, kwargs, outs, values)
    return filled(getattr(_Forms, _latest_form(key)), iter(torch_calls.copied_into(outs, results) if outs else results))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_variables(key: str) -> None:
    """Those of the function, and of the fused functions that it names."""
    functions = [DISPATCHERS[key].binder.function]
    for function in functions:
        named = (dispatcher_of(variable.read()) for variable in names_in(function))
        functions += {inner.binder.function for inner in named if inner} - set(functions)
    DISPATCHERS[key].variables[:] = [variable for function in functions for variable in named_variables(function)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _latest_form(key: str) -> str:
    setattr(_Forms, name := f"form{id(_forms[key])}", _forms[key])
    return name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _opaque(key: str, args: Any, kwargs: Any, outs: list[Any], values: list[Any]) -> tuple[Any, ...]:
    variables = dict(zip(map(torch_calls.identity, DISPATCHERS[key].variables), values, strict=True))
    deferred, results = torch_calls.compute(DISPATCHERS[key], (args, kwargs), outs, variables)
    _forms[key] = deferred.trace.form
    return tuple(results)
