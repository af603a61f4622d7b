"""A fused function inside torch.compile.

Dynamo reads `call`, and puts `_opaque` in its graph unread. torch then runs that on fake tensors, which leaves our
op in the graph. Only the function's key and plain data pass between them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch

from tilemm.frameworks.torch import calls as torch_calls
from tilemm.frameworks.torch.dynamo_guards import Guards, Readable, readable
from tilemm.runtime.outs import outs_of
from tilemm.runtime.registry import DISPATCHERS, dispatcher_of
from tilemm.tracing.outside import named_variables, names_in
from tilemm.tracing.pytree import as_plain, filled, from_plain
from tilemm.tracing.trace import Trace
from tilemm.tracing.watches import Reading, Watch

_traces: dict[str, Trace] = {}  # of the latest call that was traced. Dynamo traces one frame at a time.


class _Found:
    """Holds forms and guards. Dynamo can walk its attributes, but not a nest that a constant function returns."""


def call(key: str, variables: list[Readable], args: Any, kwargs: Any, out: Any) -> Any:
    """`variables` is the dispatcher's list, which Dynamo has not looked into yet."""
    _find_variables(key)
    values = [variable.read() for variable in variables]  # Dynamo guards what it sees being read
    outs = list(outs_of(out))
    results = _opaque(key, as_plain(args), as_plain(kwargs), outs, values)
    form, guards = getattr(_Found, _latest_findings(key))
    guards.check()
    return None if form is None else filled(form, iter(torch_calls.copied_into(outs, results) if outs else results))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_variables(key: str) -> None:
    """Those of the function, and of the fused functions that it names. Dynamo has symbols only for ints and floats."""
    functions = [DISPATCHERS[key].binder.function]
    for function in functions:
        named = (dispatcher_of(variable.read()) for variable in names_in(function))
        functions += {inner.binder.function for inner in named if inner} - set(functions)
    found = (variable for function in functions for variable in named_variables(function))
    DISPATCHERS[key].variables[:] = [readable(variable) for variable in found if type(variable.read()) in (int, float)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _latest_findings(key: str) -> str:
    trace, read = _traces[key], {variable.identity for variable in DISPATCHERS[key].variables}
    unread = [variable for variable, _ in trace.variables if variable.identity not in read]
    watches = [*trace.watches, *(Watch(Reading.VARIABLE, variable, None, variable.read(), True) for variable in unread)]
    findings = trace.form, Guards(watches)
    setattr(_Found, name := f"findings{id(findings)}", findings)
    return name


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _opaque(key: str, args: Any, kwargs: Any, outs: list[Any], values: list[Any]) -> tuple[Any, ...]:
    variables = dict(zip((variable.identity for variable in DISPATCHERS[key].variables), values, strict=True))
    deferred, results = torch_calls.compute(DISPATCHERS[key], from_plain((args, kwargs)), outs, variables)
    _traces[key] = deferred.trace
    return tuple(results)


# ---- A function that a call is given, as a mixture is its expert


def holds_for_real(function: Callable[..., Any]) -> bool:
    """Whether Dynamo can hand it to us. It cannot make a partial, or a closure over values that it is tracing."""
    if not isinstance(function, FunctionType):
        return not isinstance(function, partial)
    id(function)  # so that Dynamo guards the object, and not only its code
    return hasattr(function, "__get__")  # which it answers by making the function


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="The expert is a partial, or a closure made in compiled code. Use a method, or a function defined outside."
)
def past_the_graph(work: Callable[..., Any], *args: Any) -> Any:
    return work(*args)
