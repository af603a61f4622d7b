"""`fuse`, and the two fused functions that come ready made."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol, cast, overload

from tilemm.calls.binding import Binder
from tilemm.calls.dispatch import Dispatcher
from tilemm.errors import TraceError
from tilemm.plan.options import Options
from tilemm.plan.planner import plan
from tilemm.plan.target import typical_target
from tilemm.program import functions
from tilemm.program.trace import result_type
from tilemm.program.tracer import multiply_matrices


class Fused(Protocol):
    """What `fuse` returns: a plain function, with these methods attached."""

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Runs the function. Its results are arrays of the arguments' library, or those given as `out`."""

    def with_options(self, **options: Any) -> Fused:
        """The same function under other options."""

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """Each launch that this call would make, and why. Nothing is compiled or run."""

    def source(self, *args: Any, arch: str = "sm_90a", **kwargs: Any) -> str:
        """The CUDA source of this call's kernels on a typical card of that architecture. It needs no GPU."""


@overload
def fuse(fn: Callable[..., Any], **options: Any) -> Fused: ...
@overload
def fuse(**options: Any) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Turns a function into one kernel for each matrix product. Use it as `@fuse` or `@fuse(**options)`.

    The options are `out_dtype`, `device`, `kernel`, `precision`, `batch_invariant` and `tune`.
    """
    checked = Options().updated(options)
    if fn is None:
        return lambda function: fuse(function, **options)
    if not callable(fn):
        raise TraceError(f"fuse needs a function, and got {type(fn).__name__}. Options go by keyword.")
    if "out" in _parameters(fn):
        raise TraceError(
            f"{fn.__name__} has a parameter named `out`, which every call reserves for the result. Rename it."
        )
    return _fused(Binder(fn), checked)


def _parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):
        return []


def _fused(binder: Binder, options: Options) -> Fused:
    dispatcher = Dispatcher(binder, options)
    dispatch = dispatcher.call

    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        return dispatch(args, kwargs, out)

    def explain(*args: Any, out: Any = None, **kwargs: Any) -> str:
        return dispatcher.explain(args, kwargs, out)

    def source(*args: Any, arch: str = "sm_90a", out: Any = None, **kwargs: Any) -> str:
        target, bound = typical_target(arch), binder.bind(args, kwargs, out, options.out_dtype)
        launches = plan(bound.chain, bound.layouts, target, options).launches
        kernels = dict.fromkeys(launch.kernel for launch in launches)
        return "\n".join(
            f"// ======== {kernel.name}: a translation unit of its own\n{kernel.source()}" for kernel in kernels
        )

    functools.update_wrapper(call, binder.function, updated=())
    vars(call).update(
        with_options=lambda **changes: _fused(binder, options.updated(changes)),
        explain=explain,
        source=source,
    )
    return cast(Fused, call)


def _product(a: Any, b: Any) -> Any:
    return multiply_matrices(a, b, result_type())


def _gemm(a: Any, b: Any, c: Any, alpha: Any, beta: Any) -> Any:
    return functions.scaled_sum(_product(a, b), c, alpha, beta)


class _WithOptions:
    """A built-in function under each set of options that calls have given."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._plain = fuse(function)
        self._variants: dict[Any, Fused] = {}

    def __call__(self, options: dict[str, Any]) -> Fused:
        if not options:
            return self._plain
        try:
            key = tuple((name, type(value), value) for name, value in options.items())
            if key not in self._variants:
                self._variants[key] = self._plain.with_options(**options)
            return self._variants[key]
        except TypeError:  # no valid option is unhashable, so this raises the proper error
            return self._plain.with_options(**options)


_matmul_with, _gemm_with = _WithOptions(_product), _WithOptions(_gemm)


def matmul(a: Any, b: Any, *, out: Any = None, **options: Any) -> Any:
    """a @ b, with `numpy.matmul`'s shape rules. Inside a fused function it is `@` with an `out_dtype`."""
    return _matmul_with(options)(a, b, out=out)


def gemm(a: Any, b: Any, c: Any = None, *, alpha: Any = 1, beta: Any = 1, out: Any = None, **options: Any) -> Any:
    """alpha * (a @ b) + beta * c, rounded once. With `beta=0`, c is not read."""
    return _gemm_with(options)(a, b, c, alpha, beta, out=out)
