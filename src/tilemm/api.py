"""`fuse`, and the two products that come ready made. built_ins.py has the other such functions."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast, overload

from tilemm.errors import TraceError
from tilemm.frameworks.deferred import with_host_arrays
from tilemm.interop.base import Diverted, framework
from tilemm.ir.values import multiply_matrices
from tilemm.options import Options
from tilemm.pickled import make_picklable
from tilemm.plan.planner import plan
from tilemm.plan.target import typical_target
from tilemm.runtime.binding import Binder
from tilemm.runtime.dispatch import Dispatcher
from tilemm.runtime.registry import DISPATCHERS, register
from tilemm.tracing import functions
from tilemm.tracing.trace import call_own, result_type
from tilemm.tracing.watches import FUSED_ATTRIBUTE

Function = TypeVar("Function", bound=Callable[..., Any])


class Fused(Protocol):
    """What `fuse` returns: a plain function, with these methods attached."""

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Runs the function. Its results are arrays of the arguments' library, or those given as `out`."""

    def with_options(self, **options: Any) -> Fused:
        """The same function under other options."""

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """Each launch that this call would make, and why. Nothing is compiled or run.

        With `arch="sm_90a"` or the like it plans for a typical card, unless the function has a parameter of that name.
        """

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
        name = getattr(fn, "__name__", "The function")
        raise TraceError(f"{name} has a parameter named `out`, which every call reserves for the result. Rename it.")
    fused = _fused(Binder(fn), checked)
    make_picklable(fused, functools.partial(fuse, **options), fn)
    return fused


def _parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):
        return []


class _Imported:
    """`sys.modules` as attributes. To read one item of that dict, Dynamo walks them all, which can take a second."""

    def __init__(self) -> None:
        self.__dict__ = sys.modules


_IMPORTED = _Imported()


def under_dynamo() -> bool:
    torch = getattr(_IMPORTED, "torch", None)
    return torch is not None and torch.compiler.is_dynamo_compiling()


def kept_from_autograph(function: Function) -> Function:
    """tf.function would rewrite the source of the function, and of all that it calls."""
    vars(function)["autograph_info__"] = None
    return function


def _call_through_framework(module: Any, dispatcher: Dispatcher, args: Any, kwargs: Any, out: Any) -> Any:
    """If the framework is tracing another fused function for us, this call becomes a part of that."""
    result = call_own(lambda *args, **kwargs: dispatcher.call(args, kwargs, out), args, kwargs)
    return module.call(dispatcher, args, kwargs, out) if result is NotImplemented else result


def _on_plain_arrays(work: Callable[..., Any], args: Any, kwargs: Any, out: Any) -> Any:
    """A framework's arrays that have no memory yet are described as dense host arrays."""
    try:
        return work(args, kwargs, out)
    except Diverted as diverted:
        module = framework(diverted.args[0])
    return work(
        *with_host_arrays((args, kwargs, out), module.describe, module.LIBRARY), dialect=module.dialect((args, kwargs))
    )


def _fused(binder: Binder, options: Options) -> Fused:
    dispatcher = Dispatcher(binder, options)
    dispatch, key = dispatcher.call, register(dispatcher)

    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if under_dynamo():
            from tilemm.frameworks.torch import dynamo

            return dynamo.call(key, dispatcher.variables, args, kwargs, out)
        try:
            return dispatch(args, kwargs, out)
        except Diverted as diverted:
            module = framework(diverted.args[0])
        return _call_through_framework(module, dispatcher, args, kwargs, out)

    def explain(*args: Any, out: Any = None, **kwargs: Any) -> str:
        arch = None if "arch" in _parameters(binder.function) else kwargs.pop("arch", None)
        work = functools.partial(dispatcher.explain, target=None if arch is None else typical_target(arch))
        return str(_on_plain_arrays(work, args, kwargs, out))

    def source(*args: Any, arch: str = "sm_90a", out: Any = None, **kwargs: Any) -> str:
        target = typical_target(arch)
        bound = _on_plain_arrays(dispatcher.bind, args, kwargs, out)
        return plan(bound.chain, bound.layouts, target, options).source()

    def with_options(**changes: Any) -> Fused:
        variant = _fused(binder, options.updated(changes))
        make_picklable(variant, operator.methodcaller("with_options", **changes), call)
        return variant

    # Dynamo keeps what it compiles on the code object, and stops after 8 variants of one.
    call.__code__ = call.__code__.replace(co_name=getattr(binder.function, "__name__", "fused"))
    functools.update_wrapper(call, binder.function, updated=())
    vars(call).update(with_options=with_options, explain=explain, source=source)
    vars(call)[FUSED_ATTRIBUTE] = key
    return cast(Fused, kept_from_autograph(call))


def _product(a: Any, b: Any) -> Any:
    return multiply_matrices(a, b, result_type())


def _gemm(a: Any, b: Any, c: Any, alpha: Any, beta: Any) -> Any:
    return functions.scaled_sum(_product(a, b), c, alpha, beta)


class Variants:
    """A built-in function under each set of options that calls have given."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._plain = fuse(function)
        self._variants: dict[Any, Fused] = {}
        self._dispatcher = DISPATCHERS[getattr(self._plain, FUSED_ATTRIBUTE)]

    def call(self, args: tuple[Any, ...], out: Any, options: dict[str, Any]) -> Any:
        if options:
            return self._under(options)(*args, out=out)
        try:
            return self._dispatcher.call(args, {}, out)
        except Diverted as diverted:
            module = framework(diverted.args[0])
        return _call_through_framework(module, self._dispatcher, args, {}, out)

    def key(self, options: dict[str, Any]) -> str:
        """By which torch.compile's graph finds that variant."""
        return str(getattr(self._under(options), FUSED_ATTRIBUTE))

    def _under(self, options: dict[str, Any]) -> Fused:
        if not options:
            return self._plain
        try:
            key = tuple((name, type(value), value) for name, value in options.items())
            if key not in self._variants:
                self._variants[key] = self._plain.with_options(**options)
            return self._variants[key]
        except TypeError:  # unhashable: a list of types, or a bad value, which gets its own error here
            return self._plain.with_options(**options)


_BUILT_IN: dict[str, Variants] = {}


def built_in(traced: Callable[..., Any]) -> Callable[[Function], Function]:
    """Marks a public function whose body is `call_built_in` with its own name. That runs `traced`, fused."""

    def register_under_its_name(public: Function) -> Function:
        _BUILT_IN[public.__name__] = Variants(traced)
        return kept_from_autograph(public)

    return register_under_its_name


def _key_of(name: str, **options: Any) -> str:
    return _BUILT_IN[name].key(options)


vars(_key_of)["_dynamo_marked_constant"] = True  # Dynamo calls it, and does not read it


def call_built_in(name: str, args: tuple[Any, ...], out: Any, options: dict[str, Any]) -> Any:
    if under_dynamo():
        from tilemm.frameworks.torch import dynamo

        return dynamo.call(_key_of(name, **options), [], args, {}, out)
    return _BUILT_IN[name].call(args, out, options)


@built_in(_product)
def matmul(a: Any, b: Any, out: Any = None, **options: Any) -> Any:
    """a @ b, with `numpy.matmul`'s shape rules. In a fused function it is `@` with `out_dtype` or `precision`."""
    return call_built_in("matmul", (a, b), out, options)


@built_in(_gemm)
def gemm(a: Any, b: Any, c: Any = None, *, alpha: Any = 1, beta: Any = 1, out: Any = None, **options: Any) -> Any:
    """alpha * (a @ b) + beta * c, rounded once. With `beta=0`, c is not read."""
    return call_built_in("gemm", (a, b, c, alpha, beta), out, options)
