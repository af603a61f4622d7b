"""What a function receives while it is traced: values that also answer to NumPy's and torch's names."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from tilemm.errors import TraceError
from tilemm.ir.builder import user_place
from tilemm.ir.ops import OPS, Rule
from tilemm.ir.values import ArrayValue, NumberValue, Value
from tilemm.tracing import functions, spellings


class StandIn(Value):
    __array_priority__ = 1000

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        # `np.float32(1) < z` arrives with the scalar as an array of no dimensions.
        if name in OPS and OPS[name].rule is Rule.COMPARE and type(args[0]) is np.ndarray and not args[0].ndim:
            args = (args[0][()], args[1])
        return spellings.call("np", name, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return spellings.call("np", function.__name__, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return spellings.call("torch", function.__name__, args, kwargs or {})


class NumberStandIn(StandIn, NumberValue):
    pass


class ArrayStandIn(StandIn, ArrayValue):
    # `z.max(-1)` is an array in NumPy and a pair in torch. It has the pair's attributes, but what both could mean is
    # refused.
    pair: spellings.TorchPair | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type_.numpy

    def astype(self, dtype: object) -> Any:
        return functions.astype(self, dtype)

    def __getitem__(self, key: Any) -> Any:
        if self.pair and isinstance(key, int):
            raise self.pair.ambiguity()
        return super().__getitem__(key)

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if self.pair:
            raise self.pair.ambiguity()
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.type_} array of shape {self.sizes}>"

    def __bool__(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            f"{user_place()}: Python needs the value of {self.label} here, but arrays have no values while a "
            "function is traced. Use tm.where(condition, x, y) in place of `if`, and & or | for `and` or `or`."
        )

    __float__ = __int__ = __array__ = __bool__

    def __setitem__(self, *_: Any) -> NoReturn:
        raise TraceError(f"{user_place()}: a fused function cannot assign into {self.label}. Use tm.where.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self.pair and name in ("values", "indices"):
            return getattr(self.pair, name)
        return spellings.method(self, name)
