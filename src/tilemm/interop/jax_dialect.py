"""JAX's functions take no stand-ins. So a function that fails on those is traced by JAX, and its jaxpr is lowered."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import jax
import numpy as np

from tilemm.errors import Error
from tilemm.ir.dtypes import DType, resolve
from tilemm.tracing.dialect import Dialect, Library
from tilemm.tracing.pytree import leaves
from tilemm.tracing.watches import is_library

_SETTINGS = "jax_enable_x64", "jax_numpy_dtype_promotion", "jax_numpy_rank_promotion", "jax_default_matmul_precision"


@dataclass(frozen=True)
class JaxDialect(Dialect):
    library: Library = Library.JAX
    array_class: type = jax.Array
    weak_types: tuple[bool, ...] = ()  # of each of the call's arrays
    settings: tuple[Any, ...] = ()  # those that change a jaxpr

    @staticmethod
    def of(arguments: Any) -> JaxDialect:
        arrays = (leaf for leaf in leaves(arguments) if isinstance(leaf, jax.Array | np.ndarray))
        weak_types = tuple(getattr(array, "weak_type", False) for array in arrays)
        return JaxDialect(weak_types=weak_types, settings=tuple(getattr(jax.config, name) for name in _SETTINGS))

    def common_operand_type(self, a: DType, b: DType) -> DType | None:
        try:
            return resolve(jax.numpy.result_type(a.numpy, b.numpy), "The operands' common type")
        except jax.dtypes.TypePromotionError:
            return None

    def trace_again(self, scope: Any, error: Exception, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        from tilemm.interop import jaxpr

        if isinstance(function, jaxpr.OwnCall):  # JAX's tracer would only lead back to it
            raise error
        try:
            staged = jaxpr.Staged(scope, function, args, kwargs, self.weak_types)
        except Exception as second:
            raise (error if _tells_more(error, second) else second) from None
        return staged.lowered()

    def call_own(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # Until a function needs it, it is not imported, and nothing is being staged.
        staged_call = getattr(sys.modules.get("tilemm.interop.jaxpr"), "staged_call", None)
        return staged_call(replace(self, weak_types=()), function, args, kwargs) if staged_call else NotImplemented


def _tells_more(ours: Exception, theirs: Exception) -> bool:
    """Whether the first error is about the user's mistake, and not about what stand-ins lack."""
    if not isinstance(ours, Error) or any(module == "jax" for module, _, _ in _frames(ours)):
        return False
    places = [[entry for entry in _frames(error) if not is_library(entry[0])][-1:] for error in (ours, theirs)]
    return places[0] == places[1] or isinstance(theirs, jax.errors.TracerArrayConversionError)


def _frames(error: Exception) -> Iterator[tuple[str, str, int]]:
    """The package, the file and the line of each."""
    frame: FrameType
    for frame, line in traceback.walk_tb(error.__traceback__):
        yield str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename, line
